"""kvrope's C interface, whose description of an operation the peers' drivers read too."""

import ctypes
import functools
import os
from ctypes import POINTER, byref, c_double, c_float, c_int32, c_uint32, c_uint64, c_void_p, pointer
from pathlib import Path
from typing import Any

import torch

from layers import NORM_EPS, ROPE_BASE, Launch, Layer, Norm, Tensor

BUILD = Path(__file__).resolve().parent.parent / "build"


def constants(names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), 1)}


DTYPES = constants(
    "f32 f16 bf16 f8e4m3 f8e5m2 q8_0 q4_0 q4_1 q5_0 q5_1 iq4_nl i32 u32 i64 u8 u16 i8 e2m1"
)
PRESETS = constants(
    "fp8_per_head int8_per_head deepseek_v32 deepseek_indexer deepseek_v4 mxfp8 mxfp4 nvfp4"
)
OPS = constants("cpy set set_rows rope rope_set_rows append_kv shift read_kv move_kv attend")
MODES = constants("normal neox")
CUDA, EARLY_RELEASE = 1, 2
Axes = c_uint64 * 6


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(ctypes.Structure):
    def __init__(self, **values: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **values)


class View(Sized):
    pass


View._fields_ = (
    *fields(c_uint32, "size dtype rank"),
    ("scale", c_float),
    *fields(Axes, "shape strides"),
    *fields(c_void_p, "data buffer"),
    *fields(c_uint64, "offset run"),
    *fields(POINTER(View), "static_scales dynamic_scales"),
    *fields(c_uint32, "preset divide round_first powers_of_two"),
    *fields(c_float, "least_peak least_scale"),
)


class Rope(Sized):
    _fields_ = (
        *fields(c_uint32, "size mode dims offset"),
        ("sections", c_uint32 * 4),
        *fields(c_uint32, "inverse truncate"),
        ("orig_ctx", ctypes.c_int64),
        *fields(c_double, "base freq_scale ext_factor attn_factor beta_fast beta_slow"),
        *fields(c_uint64, "freq_factors freq_factor_count frequencies frequency_count"),
    )


class Stages(Sized):
    _fields_ = (
        *fields(c_uint32, "size norm"),
        ("eps", c_float),
        ("hadamard", c_uint32),
        *fields(POINTER(View), "norm_weight norm_bias"),
        *fields(c_uint32, "layer_norm norm_after_rope"),
        *fields(c_float, "norm_weight_offset position_beta"),
        *fields(c_uint32, "position_period position_shift"),
    )


class Op(Sized):
    _fields_ = (
        *fields(c_uint32, "size kind"),
        *fields(POINTER(View), "src dst base cache q q_out k k_out k_cache v v_out v_cache"),
        *fields(POINTER(View), "positions deltas rows pages from to from_pages to_pages"),
        ("rope", c_void_p),
        *fields(POINTER(Stages), "stages q_stages k_stages v_stages"),
        ("region_offset", c_uint64),
        ("region_strides", Axes),
        ("in_order", c_uint64),
        *fields(POINTER(View), "cos_sin q_copy"),
        *fields(c_uint32, "query_prefix allow_fewer_rows"),
        *fields(c_uint64, "reserve_slot reserved_slot"),
        *fields(POINTER(View), "out lse lengths starts mask sinks"),
    )


@functools.cache
def load(name: str) -> ctypes.CDLL:
    # ctypes binds every symbol at once, and the peers' subsets have some that they never call.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = c_void_p
    libc.dlerror.restype = ctypes.c_char_p
    dlerror, path = libc.dlerror, BUILD / "lib" / f"{name}.so"
    handle = libc.dlopen(os.fsencode(path), os.RTLD_LAZY)
    if not handle:
        raise OSError(f"{dlerror().decode()}; `make -C benches/peers` builds it")
    return ctypes.CDLL(str(path), handle=handle)


def stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def view(tensor: Tensor | None) -> Any:
    """A pointer that keeps its structure alive, or null."""
    return tensor and pointer(
        View(
            dtype=DTYPES[tensor.dtype],
            rank=len(tensor.shape),
            shape=Axes(*tensor.shape),
            strides=Axes(*tensor.byte_strides),
            data=address(tensor.data),
            run=tensor.run,
            scale=tensor.scale,
            static_scales=view(tensor.static_scales),
            dynamic_scales=view(tensor.dynamic_scales),
            divide=tensor.divide,
            round_first=DTYPES.get(tensor.round_first or "", 0),
        )
    )


def stages(norm: Norm) -> Any:
    weight, offset = view(norm.weight), norm.weight_offset
    return pointer(Stages(norm=1, eps=NORM_EPS, norm_weight=weight, norm_weight_offset=offset))


def describe(layer: Layer) -> Op:
    operands = {name: view(tensor) for name, tensor in layer.operands.items()}
    norms = {f"{lane}_stages": stages(norm) for lane, norm in layer.norms.items()}
    op = Op(kind=OPS[layer.op], **operands, **norms)
    if layer.op == "set":
        op.region_strides = op.dst.contents.strides
    return op


def call(function: str, *arguments: object) -> None:
    library = load("kvrope")
    if library[f"kvrope_{function}"](*arguments):
        library.kvrope_last_error.restype = ctypes.c_char_p
        raise RuntimeError(library.kvrope_last_error().decode())


def make(function: str, *arguments: object) -> c_void_p:
    """The handle, which lives as long as the process."""
    handle = c_void_p()
    call(function, *arguments, byref(handle))
    return handle


@functools.cache
def device() -> c_void_p:
    return make("device_adopt", CUDA, stream())


@functools.cache
def table(mode: str, dims: int) -> c_void_p:
    defaults = {"truncate": 1, "orig_ctx": -1, "freq_scale": 1, "attn_factor": 1}
    rope = Rope(mode=MODES[mode], dims=dims, base=ROPE_BASE, beta_fast=32, beta_slow=1, **defaults)
    return make("table_create", device(), byref(rope))


def bind(layer: Layer, early_release: bool = False) -> Launch:
    call("device_set", device(), EARLY_RELEASE, c_int32(early_release))
    op = describe(layer)
    op.rope = layer.rope and table(*layer.rope)
    if pool := layer.pool:
        k, _, v, _ = found = [View() for _ in range(4)]
        pages = view(Tensor("u8", pool.data.flatten(1)))
        sizes = map(c_uint64, (pool.data.shape[1], pool.heads, pool.head_size))
        call("preset_caches", PRESETS[pool.preset], pages, *sizes, *map(byref, found))
        for name, cache in (("k_cache", k), ("v_cache", v)):
            if name in layer.operands:
                cache.scale = layer.operands[name].scale
                setattr(op, name, pointer(cache))
    bound = make("bind", make("prepare", device(), byref(op)), byref(op))
    return lambda: call("bound_launch", bound, stream())
