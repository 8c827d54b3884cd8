"""`append_kv` under torch.compile, written two ways and tuned two ways; the fastest counts."""

import fcntl
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from layers import Launch, Layer, Tensor

Rotation = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def by_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat(((a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)), -1)


def by_flipping(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    halves = x.float().view(*x.shape[:-1], 2, -1)
    sign = 2 * torch.arange(2, device=x.device)[:, None] - 1
    turned = halves * cos[:, :, None] + halves.flip(-2) * sign * sin[:, :, None]
    return turned.flatten(-2).to(x.dtype)


ROTATIONS: dict[str, Rotation] = {"halves": by_halves, "flip": by_flipping}
COMMON_OPTIONS = {"max_autotune": True, "assert_indirect_indexing": False, "compile_threads": 1}
TUNINGS = {
    "descent": {"coordinate_descent_tuning": True},
    "combo": {"combo_kernels": True},
}
SETTINGS = [f"{rotation}+{tuning}" for rotation in ROTATIONS for tuning in TUNINGS]
INPUTS = ("q", "k", "v", "k_cache", "v_cache", "positions", "rows", "table")


@functools.cache
def compile_append(setting: str) -> Callable[..., torch.Tensor]:
    take_turns_tuning()
    rotation, tuning = setting.split("+")
    rotate = ROTATIONS[rotation]

    def append(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        cos, sin = tensors["table"][tensors["positions"]][:, None].chunk(2, -1)
        tensors["k_cache"][tensors["rows"]] = rotate(tensors["k"], cos, sin)
        tensors["v_cache"][tensors["rows"]] = tensors["v"]
        return rotate(tensors["q"], cos, sin)

    options = COMMON_OPTIONS | TUNINGS[tuning]
    compiled: Callable[..., torch.Tensor]
    compiled = torch.compile(append, fullgraph=True, dynamic=False, options=options)
    return compiled


def bind(setting: str, layer: Layer) -> Launch:
    append, tensors = compile_append(setting), {name: layer[name] for name in INPUTS}

    def launch() -> None:
        layer.operands["q_out"] = Tensor(layer.operands["q"].dtype, append(tensors))

    return launch


@functools.cache
def take_turns_tuning() -> None:
    """Processes compile side by side, but each times its candidate kernels alone on the card."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    bench = CachingAutotuner.bench

    def bench_alone(*args: object, **kwargs: object) -> object:
        with Path(__file__).open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return bench(*args, **kwargs)

    CachingAutotuner.bench = bench_alone
