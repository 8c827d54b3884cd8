"""Calls a shared library that implements drivers/driver.h."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

from layers import Layer, Tensor
from workloads import NORM_EPS, ROPE_BASE, Workload

Axes = ctypes.c_uint64 * 4


class View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_uint64),
        ("shape", Axes),
        ("strides", Axes),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        *((name, View) for name in ("src", "dst", "base", "positions", "rows", "q", "q_out")),
        *((name, View) for name in ("v", "v_cache", "q_norm", "k_norm", "scratch")),
        ("rope_base", ctypes.c_double),
        ("norm_eps", ctypes.c_float),
    )


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    # ctypes binds every symbol at once, and the subset of ggml has some that it never calls.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    libc.dlerror.restype = ctypes.c_char_p
    dlerror = libc.dlerror
    handle = libc.dlopen(os.fsencode(path), os.RTLD_LAZY)
    if not handle:
        raise OSError(f"{dlerror().decode()}; `make -C benches/peers` builds it")
    library = ctypes.CDLL(str(path), handle=handle)
    library.driver_prepare.argtypes = (ctypes.POINTER(Call), ctypes.c_uint64, ctypes.c_void_p)
    library.driver_prepare.restype = library.driver_launch.restype = ctypes.c_char_p
    return library


def view(tensor: Tensor) -> View:
    shape, strides = Axes(*tensor.shape), Axes(*tensor.byte_strides)
    return View(tensor.data.data_ptr(), tensor.dtype.encode(), len(tensor.shape), shape, strides)


def check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(message.decode())


def prepare(path: Path, workload: Workload, layers: list[Layer], stream: int) -> Callable[[], None]:
    """Returns a function that enqueues every layer's call on `stream`."""
    library = load(path)
    settings = {"op": workload.op.encode(), "rope_base": ROPE_BASE, "norm_eps": NORM_EPS}
    calls = (Call * len(layers))(
        *(Call(**settings, **{name: view(t) for name, t in layer.items()}) for layer in layers)
    )
    check(library.driver_prepare(calls, len(calls), stream))
    return lambda: check(library.driver_launch())
