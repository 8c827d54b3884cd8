"""Attention under names that transformers looks up, each of which stands in for one of its own.

It reads a `StaticCache` where it lies in short steps. Long steps, and keys from anywhere else, go
to the attention that it stands in for. The masks are always that one's.
"""

import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvrope.transformers._layer import SHORT_STEP, Layer

# Each of kvrope's names, with transformers' own. A trial also compares the two.
STOCK_NAMES = {
    f"kvrope_{stock}{trial}": stock for stock in ("sdpa", "eager") for trial in ("", "_trial")
}
# Any other tensor among the arguments may change the scores in a way that only the model knows.
_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")

Masks = dict[tuple[int, int | None], tuple[Tensor, Tensor]]


class Stored:
    """What `update` gives in place of keys and values.

    It is no tensor, so a model that computes with it fails, and can't get a wrong result.
    """

    def __init__(self, layer: Layer, tokens: int, masks: Masks) -> None:
        self.layer, self.tokens, self.masks = layer, tokens, masks

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Layers that share another's keys ask for them on their own device."""
        return self

    def decoded(self, mask: Any) -> tuple[Tensor, Tensor, Any]:
        layer = self.layer
        if is_compiling() or layer.is_capturing:
            return *layer.read(self.tokens, layer.mask_length(self.tokens)), mask
        keys, values = layer.read_written(self.tokens)
        return keys, values, None if mask is None else mask[..., : keys.shape[2]]

    def can_attend(self, query: Tensor, mask: Any, options: dict[str, Any]) -> bool:
        if query.shape[2] > SHORT_STEP or options.get("dropout"):
            return False
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _UNDERSTOOD:
                return False
        return isinstance(mask, Tensor) and mask.ndim == 4 and not options.get("output_attentions")

    def attend(self, query: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
        layer = self.layer
        # Lengths spare the reading of unused slots, but would make several tokens causal.
        has_lengths = query.shape[2] == 1 and not layer.is_sliding
        return layer.store.attend(
            query.transpose(1, 2),
            mask=self.mask_by_slots(mask),
            lengths=layer.length.expand(layer.batch_size) if has_lengths else None,
            sinks=options.get("s_aux"),
            scale=options.get("scaling"),
            soft_cap=options.get("softcap"),
        )

    def mask_by_slots(self, mask: Tensor) -> Tensor:
        """The mask as `attend` takes it, which an eager step works out once for all its layers."""
        if is_compiling():
            return self.converted(mask)
        key = (id(mask), self.layer.window)
        if key not in self.masks:
            self.masks[key] = mask, self.converted(mask)
        return self.masks[key][1]

    def converted(self, mask: Tensor) -> Tensor:
        layer = self.layer
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        else:
            mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
        if mask.shape[-1] != layer.capacity:
            mask = torch.constant_pad_nd(mask, (0, layer.capacity - mask.shape[-1]), -torch.inf)
        if layer.is_sliding:
            first = layer.first_visible(layer.length - self.tokens)
            mask = mask.index_select(-1, layer.positions(-first, layer.capacity) % layer.capacity)
        return mask.transpose(1, 2)


def _stock_attention(name: str, module: Any) -> Any:
    if name == "eager":
        return sys.modules[type(module).__module__].eager_attention_forward
    return ALL_ATTENTION_FUNCTIONS[name]


def _attention(stock_name: str, is_trial: bool) -> Callable[..., Any]:
    def attention(
        module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> Any:
        if isinstance(key, Stored):
            if key.can_attend(query, attention_mask, options):
                if not is_trial:
                    return key.attend(query, attention_mask, options), None
                compare(module, query.float(), key, attention_mask, options)
            key, value, attention_mask = key.decoded(attention_mask)
        stock = _stock_attention(stock_name, module)
        return stock(module, query, key, value, attention_mask, **options)

    def compare(
        module: Any, query: Tensor, stored: Stored, mask: Tensor, options: dict[str, Any]
    ) -> None:
        """Compares the last token, which is no padding, in f32, where rounding hides nothing."""
        found = stored.attend(query, mask, options)[:, -1]
        keys, values, mask = stored.decoded(mask)
        stock = _stock_attention(stock_name, module)
        expected = stock(module, query, keys.float(), values.float(), mask, **options)[0][:, -1]
        if not (found - expected).norm() <= 5e-3 * expected.norm():
            raise ValueError(f"{type(module).__name__} computes another attention")

    return attention


def _mask(stock_name: str) -> Callable[..., Any]:
    def mask(**arguments: Any) -> Any:
        # Layers that share keys skip the first queries unless the attention is named "sdpa".
        # Without a mask, PyTorch would align the rest with the first keys.
        if getattr(arguments.get("config"), "num_kv_shared_layers", 0):
            arguments["allow_is_causal_skip"] = False
        return ALL_MASK_ATTENTION_FUNCTIONS[stock_name](**arguments)

    return mask


for _name, _stock in STOCK_NAMES.items():
    AttentionInterface.register(_name, _attention(_stock, _name.endswith("_trial")))
    AttentionMaskInterface.register(_name, _mask(_stock))
