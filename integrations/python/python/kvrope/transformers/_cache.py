"""A model's cache, in any of kvrope's formats."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import cache_utils

import kvrope
from kvrope._cache import remedies_of
from kvrope._settings import amended, spec_of
from kvrope.transformers._attention import Memo, Stored
from kvrope.transformers._balance import balances_of
from kvrope.transformers._layer import Layer, Settings
from kvrope.transformers._stock import STOCK_NAMES

FormatName = kvrope.Format | str | None


class StaticCache(cache_utils.Cache):
    """A cache to call a model with. After `enable`, `generate` makes its own.

    Args:
        model: Gives the kinds of layers. Memory is taken at the first call.
        format: As in `enable`.
        batch_size: The number of sequences, counting each beam. By default it is the first call's.
        max_cache_len: A fixed number of positions, which a CUDA graph or `fullgraph=True` of your
            own needs. Without it the cache grows. A sliding layer keeps about its window.
        hadamard: As in `enable`.
    """

    layers: list[Any]

    def __init__(
        self,
        model: Any,
        format: FormatName = None,
        *,
        batch_size: int | None = None,
        max_cache_len: int | None = None,
        hadamard: int | None = None,
    ) -> None:
        if any(size is not None and size < 1 for size in (batch_size, max_cache_len)):
            raise ValueError("`batch_size` and `max_cache_len` must be positive")
        spec = spec_of(format)
        if spec is not None:
            # This refuses a format that suits no model. Each layer gives its own sizes later.
            spec = amended(
                spec, {"for_model": (8, 8)} | ({"hadamard": hadamard} if hadamard else {})
            )
        super().__init__(layers=[])
        self.settings = Settings(spec, batch_size, max_cache_len)
        self.balances = balances_of(model) if remedies_of(spec)[0] else {}
        self.config = model.config.get_text_config(decoder=True)
        self.memo: Memo = {}
        self.latest_layer = 0
        self.take_layers(cache_utils.DynamicCache(config=model.config))

    def take_layers(self, stock: cache_utils.DynamicCache) -> None:
        """Follows an empty cache of transformers' own, and keeps those layers that hold no keys."""
        self.layers = []
        for number, layer in enumerate(stock.layers):
            if type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
                window = getattr(layer, "sliding_window", None)
                record_past = getattr(layer, "record_past", False)
                layer = Layer(self.settings, window, record_past, self.balances.get(number, ()))
            elif isinstance(layer, cache_utils.CacheLayerMixin):
                raise ValueError(f"its cache has a {type(layer).__name__}")
            self.layers.append(layer)
        self.own_layers = [layer for layer in self.layers if isinstance(layer, Layer)]
        if not self.own_layers:
            raise ValueError("no layer of it caches keys and values")

    @property
    def nbytes(self) -> int:
        """The memory of all keys, values and scales, with their remedies."""
        return sum(layer.nbytes for layer in self.own_layers)

    @property
    def is_compileable(self) -> bool:
        # This is also what makes transformers give every step of one token a mask.
        return True

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, Any]:
        # A mask is made before each step, and outside its graph, so this is when all layers grow.
        for layer in self.own_layers:
            layer.reserve(query_length)
        sizes: tuple[int, Any] = super().get_mask_sizes(query_length, layer_idx)
        return sizes

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[layer_idx]
        if not isinstance(layer, Layer):
            return layer.update(key_states, value_states, *args, **kwargs)
        if not is_compiling():
            if layer_idx <= self.latest_layer:
                self.memo.clear()
            self.latest_layer = layer_idx
        stored = Stored(layer, key_states, value_states, self.memo)
        if self.config._attn_implementation in STOCK_NAMES:
            return stored, stored
        return stored.decoded(None, is_padded=True)[:2]

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back `-tokens_to_remove` tokens from every layer, or raises and changes none."""
        tokens_to_remove = int(tokens_to_remove)
        if tokens_to_remove > 0:
            raise ValueError(f"to take back {tokens_to_remove} tokens, pass -{tokens_to_remove}")
        for layer in self.own_layers:
            layer.check_crop(-tokens_to_remove)
        # Only transformers' own layers can still refuse, so they go first.
        for layer in sorted(self.layers, key=lambda layer: isinstance(layer, Layer)):
            layer.crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keeps the sequences that these indices, or this mask, select."""
        if not any(layer.is_initialized for layer in self.own_layers):
            return
        first = self.own_layers[0]
        if not (is_compiling() or first.is_capturing):
            # On the host, a wrong index is an error that leaves the cache and the GPU alone.
            indices = torch.as_tensor(beam_idx).cpu()
            beam_idx = torch.arange(first.batch_size, device="cpu")[indices].to(first.device)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))
