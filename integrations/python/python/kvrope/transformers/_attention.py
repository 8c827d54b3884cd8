"""Attention under names that transformers looks up, each of which stands in for one of its own.

It reads a `StaticCache` where it lies in short steps. Long steps, and keys from anywhere else, go
to the attention that it stands in for. The masks are always that one's.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kvrope.transformers._layer import SHORT_STEP, Layer
from kvrope.transformers._stock import register

# Any other tensor among the arguments may change the scores in a way that only the model knows.
_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")

# What a step has worked out, with what that was given, whose `id` is in the key.
Memo = dict[tuple[Any, ...], tuple[Any, Any]]


class Stored:
    """A step's `[B, H, T, D]` that a layer has stored. `update` gives it for keys and values.

    It is no tensor, so a model that computes with it fails, and can't get a wrong result.
    """

    def __init__(self, layer: Layer, keys: Tensor, values: Tensor, memo: Memo) -> None:
        self.layer, self.tokens, self.memo = layer, keys.shape[2], memo
        self.given = keys, values
        self.slots: Tensor | None = layer.extend(keys, values, self.once_a_step)
        # Only the mask tells a prompt's first tokens, which are kept exact, from its padding.
        if self.tokens == 1 or not layer.is_exact:
            self.write(None)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Layers that share another's keys ask for them on their own device."""
        return self

    def once_a_step(self, work: Callable[[Any], Any], given: Any) -> Any:
        """An eager step does `work` once for all layers that are alike."""
        if is_compiling() or self.tokens > SHORT_STEP:
            return work(given)
        layer = self.layer
        kind = layer.window, layer.host_length, layer.capacity, layer.device
        key = (work.__name__, id(given), *kind)
        if key not in self.memo:
            self.memo[key] = given, work(given)
        return self.memo[key][1]

    def write(self, mask: Any) -> None:
        layer = self.layer
        if self.slots is None:
            return
        if isinstance(mask, Tensor) and mask.ndim == 4:
            first_seen = _added(mask[:, 0, -1]).isfinite().byte().argmax(-1)
            layer.start_at(first_seen.to(layer.device), self.tokens)
        layer.write(*self.given, self.slots)
        self.slots = None

    def decoded(self, mask: Any, *, is_padded: bool = False) -> tuple[Tensor, Tensor, Any]:
        """Keys, values and their mask. They end at the latest token, unless they are padded."""
        self.write(mask)
        layer = self.layer
        if is_padded or is_compiling() or layer.is_capturing:
            return *layer.read(self.tokens, layer.mask_length(self.tokens), self.given), mask
        keys, values = layer.read_written(self.tokens, self.given)
        return keys, values, None if mask is None else mask[..., : keys.shape[2]]

    def can_attend(self, query: Tensor, mask: Any, options: dict[str, Any]) -> bool:
        if query.shape[2] > SHORT_STEP or options.get("dropout"):
            return False
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _UNDERSTOOD:
                return False
        return isinstance(mask, Tensor) and mask.ndim == 4 and not options.get("output_attentions")

    def attend(self, query: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
        self.write(mask)
        layer, q = self.layer, query.transpose(1, 2)
        out = q.new_empty((*q.shape[:-1], layer.value_size))
        mask, lengths = self.once_a_step(self.entries, mask)
        scores = {"scale": options.get("scaling"), "soft_cap": options.get("softcap")}
        entries = {"mask": mask, "lengths": lengths, "sinks": options.get("s_aux")}
        return layer.store.attend(q, out, **entries, **scores)

    def entries(self, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """The mask of the layer's slots, and the lengths."""
        layer, mask = self.layer, _added(mask)
        # Lengths spare the reading of unused slots, but would make several tokens causal.
        has_lengths = mask.shape[2] == 1 and not layer.is_sliding
        lengths = layer.length.expand(layer.batch_size) if has_lengths else None
        if mask.shape[-1] != layer.capacity:
            mask = torch.constant_pad_nd(mask, (0, layer.capacity - mask.shape[-1]), -torch.inf)
        if layer.is_sliding:
            first = layer.first_visible(layer.length - self.tokens)
            mask = mask.index_select(-1, layer.positions(-first, layer.capacity) % layer.capacity)
        return mask.transpose(1, 2), lengths


def _added(mask: Tensor) -> Tensor:
    """A mask as what is added to the scores, where only `-inf` hides."""
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -torch.inf)
    return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)


def _attention(
    stock: Any,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    **options: Any,
) -> Any:
    if isinstance(key, Stored):
        if key.can_attend(query, attention_mask, options):
            return key.attend(query, attention_mask, options), None
        key, value, attention_mask = key.decoded(attention_mask)
    return stock(module, query, key, value, attention_mask, **options)


def _compared(
    stock: Any,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """Stock's attention, which kvrope's must equal in f32, where rounding hides nothing."""
    if isinstance(stored := key, Stored):
        key, value, mask = stored.decoded(attention_mask)
        if stored.can_attend(query, attention_mask, options):
            # The last token is no padding.
            found = stored.attend(query.float(), attention_mask, options)[:, -1]
            heads = (each.float() for each in (query, key, value))
            expected = stock(module, *heads, mask, **options)[0][:, -1]
            if not (found - expected).norm() <= 5e-3 * expected.norm():
                raise ValueError(f"{type(module).__name__} computes another attention")
        attention_mask = mask
    return stock(module, query, key, value, attention_mask, **options)


register("kvrope_{}", _attention)
register("kvrope_{}_trial", _compared)
