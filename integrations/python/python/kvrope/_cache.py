"""A layer's keys and values, which know how they are stored."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvrope import _native
from kvrope._operations import append_kv, attend, move_kv, read_kv, shift
from kvrope._settings import Format, Rope, amended, spec_of

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "u8": torch.uint8,
}

# src/op/remedies.rs has the layout of `remedies`.
_HEADER_WORDS = 64

# What `move_kv` calls each tensor, behind `src` or `dst`.
_MOVED = {
    "k_cache": "",
    "k_group_scales": "_group_scales",
    "v_cache": "_v",
    "v_group_scales": "_v_group_scales",
    "k_scale": "_scale",
    "v_scale": "_v_scale",
    "remedies": "_remedies",
}


@torch.compiler.assume_constant_result
def _planes(spec: str, head_size: int, value_size: int | None) -> tuple[tuple[str, str, int], ...]:
    return tuple(_native.planes(spec, head_size, value_size))


@torch.compiler.assume_constant_result
def _remedy_words(spec: str, heads: int, head_size: int, value_size: int | None) -> tuple[int, int]:
    return _native.remedy_words(spec, heads, head_size, value_size)


@torch.compiler.assume_constant_result
def remedies_of(spec: str | None) -> tuple[bool, bool]:
    """Whether a format is balanced, and whether it is exact."""
    return _native.remedies(spec or "f32")


def measure_balance(q: Tensor, k: Tensor) -> Tensor:
    """The balance for a sample of rotated queries and keys, `[T, Hq, D]` and `[T, H, D]`.

    A few dozen tokens are enough. Leave out a sequence's first, and spread the rest over the
    positions that the cache will hold. It waits for their device.
    """
    numbers = _native.measure_balance({"q": q.detach().cpu(), "k": k.detach().cpu()})
    return k.new_tensor(numbers, dtype=torch.float32).view(k.shape[1], 2, -1)


class Cache:
    """One layer's keys and values, with their format and scales.

    `Cache.zeros` allocates one, and this lays one over an engine's own tensors. Each method takes
    the further arguments of the function that it calls.

    Args:
        k_cache, v_cache, format: As in `append_kv`.
        value_size: The size of a head of values, if it isn't that of the queries.
        scales: `k_scale`, `v_scale`, `k_group_scales`, `v_group_scales` and `remedies`, as in
            `append_kv`.
    """

    def __init__(
        self,
        k_cache: Tensor,
        v_cache: Tensor | None = None,
        format: Format | str | None = None,
        *,
        value_size: int | None = None,
        **scales: Tensor,
    ) -> None:
        for name in scales:
            if name not in ("k_scale", "v_scale", "k_group_scales", "v_group_scales", "remedies"):
                raise TypeError(f"a cache has no `{name}`")
        self.format: str | None = spec_of(format)
        self.value_size = value_size
        self.tensors: dict[str, Any] = {"k_cache": k_cache, **scales}
        if v_cache is not None:
            self.tensors["v_cache"] = v_cache

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        format: Format | str,
        *,
        value_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Allocates keys and values of `[R, H, D]` or `[pages, page_size, H, D]`.

        A `value_size` of 0 gives keys alone.
        """
        if len(shape) not in (3, 4) or min(shape) < 0:
            raise ValueError(f"`shape` is {shape}, not [R, H, D] or [pages, page_size, H, D]")
        *slots, heads, head_size = shape
        spec = spec_of(format)
        tensors: dict[str, Any] = {}
        if any(remedies_of(spec)):
            balance, each = _remedy_words(spec, heads, head_size, value_size)
            words = balance + each * (slots[0] if len(slots) > 1 else 1)
            tensors["remedies"] = torch.zeros(words, dtype=torch.int32, device=device)
        for name, dtype, width in _planes(spec, head_size, value_size):
            if name == "pages":
                page_size = slots[1] if len(slots) > 1 else 1
                spec = amended(spec, {"page": (page_size, heads, head_size)})
                name, sizes = "k_cache", [slots[0], page_size * heads * width]
            else:
                sizes = [*slots, heads, width]
            tensors[name] = torch.zeros(sizes, dtype=DTYPES[dtype], device=device)
        return cls(format=spec, value_size=value_size, **tensors)

    @property
    def nbytes(self) -> int:
        """The memory of its keys, values, scales and remedies."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def set_balance(self, balance: Tensor) -> None:
        """Gives a `+balanced` cache the result of `measure_balance`, before it holds any keys."""
        words = self._balance_words()
        if balance.dtype != torch.float32 or balance.numel() != words or words == 0:
            raise ValueError(f"a cache of {self.format} takes a balance of {words} float32 numbers")
        self.tensors["remedies"][:words] = balance.flatten().view(torch.int32)

    @property
    def starts(self) -> Tensor:
        """In an `+exact` cache, the entry of each sequence's first token, which is at first 0."""
        return self._headers()[:, 0].clone()

    def set_starts(self, starts: Tensor) -> None:
        """Says where left padding ends, before those tokens are written.

        A sequence whose start changes drops its exact copies.
        """
        headers, starts = self._headers(), starts[:, None].int()
        headers.copy_(headers.where(headers[:, :1] == starts, pad(starts, (0, _HEADER_WORDS - 1))))

    def append(self, k: Tensor, v: Tensor | None, slots: Tensor, **options: Any) -> None:
        """Stores `k` and `v` in `slots`, by `append_kv`."""
        tensors = self._keys() if v is None else self.tensors
        append_kv(k, slots=slots, v=v, format=self.format, **tensors, **options)

    def attend(self, q: Tensor, out: Tensor | None = None, **options: Any) -> Tensor:
        """Gives the attention of `q` over the cache, by `attend`."""
        if out is None:
            out = q.new_empty((*q.shape[:-1], self.value_size or q.shape[-1]))
        attend(q, out=out, format=self.format, **self.tensors, **options)
        return out

    def read(self, k_out: Tensor, v_out: Tensor | None = None, **options: Any) -> None:
        """Gathers and decodes the `slots` or the `pages` among the options, by `read_kv`."""
        tensors = self._keys() if v_out is None else self.tensors
        read_kv(k_out=k_out, v_out=v_out, format=self.format, **tensors, **options)

    def move(
        self, dst_slots: Tensor, src_slots: Tensor, *, src: Self | None = None, **options: Any
    ) -> None:
        """Copies slots of this cache, or of `src`, to `dst_slots` of this one, by `move_kv`."""
        tensors = self._moved("dst")
        if src is not None and src is not self:
            if src.format != self.format:
                raise ValueError(f"`src` is {src.format}, but must be {self.format}")
            tensors.update(src._moved("src"))
        move_kv(dst_slots=dst_slots, src_slots=src_slots, format=self.format, **tensors, **options)

    def shift(self, deltas: Tensor, rope: Rope, **options: Any) -> None:
        """Moves the keys to other positions, by `shift`."""
        shift(deltas=deltas, rope=rope, format=self.format, **self._keys(), **options)

    def _headers(self) -> Tensor:
        """Each sequence's start, and then the tags of its copies."""
        if not remedies_of(self.format)[1]:
            raise ValueError(f"a cache of {self.format} keeps no tokens exact")
        codes = self.tensors["k_cache"]
        sequences = self.tensors["remedies"][self._balance_words() :]
        return sequences.view(len(codes) if codes.ndim > 3 else 1, -1)[:, :_HEADER_WORDS]

    def _balance_words(self) -> int:
        if not remedies_of(self.format)[0]:
            return 0
        *_, heads, width = self.tensors["k_cache"].shape
        # Every format can have a head of 128, whose width tells that of an element.
        return int(2 * heads * width * 128 // _planes(self.format, 128, None)[0][2])

    def _keys(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in self.tensors.items() if name[0] != "v"}

    def _moved(self, side: str) -> dict[str, Any]:
        return {side + _MOVED[name]: self.tensors[name] for name in _MOVED if name in self.tensors}


def zeros(
    shape: Sequence[int], format: Format | str, *, device: torch.device | str | None = None
) -> Tensor:
    """Allocates one tensor of `[R, H, D]` or `[pages, page_size, H, D]`, which reads as zeros.

    For a block type it is `uint8`, with a head's bytes on the last axis, and calls must be given
    the same `format`. A preset has scales too, so only `Cache.zeros` allocates it.
    """
    cache = Cache.zeros(shape, format, value_size=0, device=device)
    codes: Tensor = cache.tensors["k_cache"]
    if len(cache.tensors) > 1 or codes.ndim != len(shape):
        raise ValueError(f"`format` is {format}, so allocate it with kvrope.Cache.zeros")
    return codes
