"""The operations. Each is one launch on its tensors' device and the current stream."""

import torch
from torch import Tensor

from kvrope import _native
from kvrope._library import operation
from kvrope._settings import Format, Rope, Stages


def take_row_fault(device: torch.device | str) -> bool:
    """Whether a call on `device` has skipped an index past the end that none has reported yet.

    It waits for the current stream. On CUDA, a later call would raise `IndexError` otherwise.
    """
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"`device` is {device}, but must be the CPU or a CUDA device")
    return _native.take_row_fault(torch.empty(0, device=device))


@operation(
    mutates="k_cache v_cache k_group_scales v_group_scales remedies k_out "
    "q q_out q_copy q_group_scales"
)
def append_kv(
    k: Tensor,
    k_cache: Tensor,
    slots: Tensor,
    *,
    v: Tensor | None = None,
    v_cache: Tensor | None = None,
    q: Tensor | None = None,
    positions: Tensor | None = None,
    rope: Rope | None = None,
    format: Format | str | None = None,
    v_format: Format | str | None = None,
    cos_sin: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_stages: Stages | None = None,
    k_stages: Stages | None = None,
    v_stages: Stages | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_group_scales: Tensor | None = None,
    v_group_scales: Tensor | None = None,
    q_copy: Tensor | None = None,
    q_format: Format | str | None = None,
    q_scale: Tensor | None = None,
    q_group_scales: Tensor | None = None,
    query_prefix: int = 0,
    allow_fewer_slots: bool = False,
    reserved_slot: int | None = None,
    remedies: Tensor | None = None,
) -> None:
    """A layer's whole write: norms and rotates Q and K, and encodes and stores K and V.

    Args:
        k, v, q: `[B, T, H, D]` at any strides, with `B` optional. Q changes in place.
        k_cache, v_cache: `[R, H, D]`, `[pages, page_size, H, D]`, or for keys
            `[pages, H, D / x, page_size, x]`. A format with a `page` holds both in `k_cache`.
        slots: `[B, T]`. A negative one is skipped. So is one past the end, which raises
            `IndexError`: at once on the CPU, and at a later call on CUDA.
        positions, rope: Rotate Q and K. Positions are `[T]` or `[B, T]`, behind an axis of 3 or 4
            if the rotation has several.
        format: The caches' type, where their dtype doesn't say it. V's may be `v_format`.
        cos_sin: `[N, 2 * pairs]`, cosines and then sines, in place of `rope`'s exact angles.
        q_out: Gets Q instead of `q`.
        k_out: Also gets K.
        q_stages, k_stages, v_stages: Each lane's norm and transform.
        q_weight, k_weight, v_weight, q_bias, k_bias, v_bias: `[D]`, for those norms.
        k_scale, v_scale: Static scales in f32, one or one a head.
        k_group_scales, v_group_scales: Get a scale for each group of a head. Each has its
            cache's shape, with one entry a group on the last axis.
        q_copy: Also gets Q, encoded by `q_format`, `q_scale` and `q_group_scales` as a cache is.
        query_prefix: Q's heads have this many more elements than K's, in front.
        allow_fewer_slots: Tokens past the end of `slots` are padding.
        reserved_slot: This slot is padding too.
        remedies: What a `+balanced` or `+exact` format keeps. `Cache.zeros` allocates it.
    """
    _native.append_kv(locals())


@operation(mutates="q k q_out k_out")
def rope(
    q: Tensor,
    positions: Tensor,
    rope: Rope,
    *,
    k: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    cos_sin: Tensor | None = None,
    q_stages: Stages | None = None,
    k_stages: Stages | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
) -> None:
    """Rotates `q`, and `k` with it, in place or into `q_out` and `k_out`.

    The arguments are those of `append_kv`.
    """
    _native.rope(locals())


@operation(mutates="k_out v_out")
def read_kv(
    k_cache: Tensor,
    k_out: Tensor,
    *,
    v_cache: Tensor | None = None,
    v_out: Tensor | None = None,
    slots: Tensor | None = None,
    pages: Tensor | None = None,
    format: Format | str | None = None,
    v_format: Format | str | None = None,
    deltas: Tensor | None = None,
    rope: Rope | None = None,
    k_hadamard: int | None = None,
    v_hadamard: int | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_group_scales: Tensor | None = None,
    v_group_scales: Tensor | None = None,
    remedies: Tensor | None = None,
) -> None:
    """Gathers and decodes K and V. Caches, formats and scales are as in `append_kv`.

    Args:
        k_out, v_out: `[B, T, H, D]`, with `B` optional. A token that is skipped gets zeros.
        slots: `[B, T]`, the slot of each token.
        pages: `[B, P]` instead, the pages of each sequence.
        deltas, rope: Turn each key by so many positions, `[T]` or `[B, T]`.
        k_hadamard, v_hadamard: Undo the transform that a cache was written with.
    """
    _native.read_kv(locals())


@operation(mutates="out lse")
def attend(
    q: Tensor,
    k_cache: Tensor,
    out: Tensor,
    *,
    v_cache: Tensor | None = None,
    format: Format | str | None = None,
    v_format: Format | str | None = None,
    pages: Tensor | None = None,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    window: int | None = None,
    starts: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    lse: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_group_scales: Tensor | None = None,
    v_group_scales: Tensor | None = None,
    remedies: Tensor | None = None,
) -> None:
    """Attention for decoding, straight from caches. Those are as in `append_kv`.

    Args:
        q, out: `[B, T, Hq, D]` and `[B, T, Hq, Dv]`. `T` from 1 to 16 is fast.
        pages: `[B, P]`, the pages of each sequence.
        slots: `[B, N]` instead, the slot of each entry. With neither, caches are `[B, N, Hk, D]`.
        lengths: `[B]`. Query `t` is entry `lengths[b] - T + t`, and sees no later one.
        window: A query sees only so many entries, its own included. It needs `lengths`.
        starts: `[B]` or `[B, T]`, the first entry that is seen.
        mask: Floats of `[B, T, Hq, N]` that are added to the scores, where `-inf` hides an entry.
            Each axis but the last may have size 1.
        sinks: `[Hq]`, each head's score of an entry that has no value.
        lse: Gets the logarithm of each softmax's denominator, as f32 `[B, T, Hq]`.
        scale: Multiplies the scores. By default it is `1 / sqrt(D)`.
        soft_cap: A score `s` becomes `soft_cap * tanh(s / soft_cap)`, before the mask is added.
    """
    _native.attend(locals())


@operation(mutates="dst dst_group_scales dst_v dst_v_group_scales dst_remedies")
def move_kv(
    dst: Tensor,
    dst_slots: Tensor,
    src_slots: Tensor,
    *,
    src: Tensor | None = None,
    format: Format | str | None = None,
    by_pages: bool = False,
    in_order: bool = False,
    disjoint: bool = False,
    dst_group_scales: Tensor | None = None,
    src_group_scales: Tensor | None = None,
    dst_v: Tensor | None = None,
    src_v: Tensor | None = None,
    dst_v_group_scales: Tensor | None = None,
    src_v_group_scales: Tensor | None = None,
    dst_remedies: Tensor | None = None,
    src_remedies: Tensor | None = None,
    dst_scale: Tensor | None = None,
    src_scale: Tensor | None = None,
    dst_v_scale: Tensor | None = None,
    src_v_scale: Tensor | None = None,
) -> None:
    """Copies slot `src_slots[n]` of `src` to slot `dst_slots[n]` of `dst`, bits unchanged.

    Every slot is read before any is written. Scales and values take further launches.

    Args:
        src: A cache like `dst`, with the same balance. It is `dst` by default.
        by_pages: The indices count whole pages.
        in_order: Makes the moves within `dst` one after another instead.
        disjoint: Promises that no destination is also a source, for up to twice the speed.
        dst_v, src_v: The values that go with those keys.
        dst_scale, src_scale, dst_v_scale, src_v_scale: Static scales, which only an `+exact`
            format needs here.
    """
    _native.move_kv(locals())


@operation(mutates="k_cache k_group_scales remedies")
def shift(
    k_cache: Tensor,
    deltas: Tensor,
    rope: Rope,
    *,
    slots: Tensor | None = None,
    format: Format | str | None = None,
    hadamard: int | None = None,
    k_scale: Tensor | None = None,
    k_group_scales: Tensor | None = None,
    remedies: Tensor | None = None,
) -> None:
    """Moves cached keys to other positions, in place.

    Each shift rounds again, and the errors add up. `read_kv` can turn keys without that.

    Args:
        deltas: One for each slot of the cache, or for each of `slots`.
        hadamard: The transform that the cache was written with.
    """
    _native.shift(locals())
