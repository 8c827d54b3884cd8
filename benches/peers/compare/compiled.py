"""`append_kv` under torch.compile, written two ways and tuned two ways; the fastest counts."""

import fcntl
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from layers import Layer, Tensor
from workloads import HEAD_SIZE, ROPE_BASE

Rotation = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def by_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat(((a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)), -1)


def by_flipping(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    halves = x.float().unflatten(-1, (2, -1))
    sign = 2 * torch.arange(2, device=x.device)[:, None] - 1
    turned = halves * cos[:, :, None] + halves.flip(-2) * sign * sin[:, :, None]
    return turned.flatten(-2).to(x.dtype)


ROTATIONS: dict[str, Rotation] = {"halves": by_halves, "flip": by_flipping}
COMMON_OPTIONS = {"max_autotune": True, "assert_indirect_indexing": False, "compile_threads": 1}
TUNINGS = {
    "descent": {"coordinate_descent_tuning": True},
    "combo": {"combo_kernels": True},
}


@functools.cache
def compile_append(setting: str) -> Callable[..., torch.Tensor]:
    rotation, tuning = setting.split("+")
    rotate = ROTATIONS[rotation]

    def append(tensors: dict[str, torch.Tensor], table: torch.Tensor) -> torch.Tensor:
        cos, sin = table[tensors["positions"]][:, None].chunk(2, -1)
        tensors["dst"][tensors["rows"]] = rotate(tensors["src"], cos, sin)
        tensors["v_cache"][tensors["rows"]] = tensors["v"]
        return rotate(tensors["q"], cos, sin)

    options = COMMON_OPTIONS | TUNINGS[tuning]
    compiled: Callable[..., torch.Tensor]
    compiled = torch.compile(append, fullgraph=True, dynamic=False, options=options)
    return compiled


def prepare(setting: str, layers: list[Layer]) -> Callable[[], None]:
    """Returns a function that enqueues every layer's call, and leaves its Q in `q_out`."""
    frequencies = ROPE_BASE ** (-torch.arange(0, HEAD_SIZE, 2).double() / HEAD_SIZE)
    positions = layers[0]["positions"].data
    angles = torch.arange(int(positions.max()) + 1)[:, None] * frequencies
    table = torch.cat((angles.cos(), angles.sin()), -1).float().to(positions.device)
    append = compile_append(setting)

    def launch() -> None:
        for layer in layers:
            tensors = {name: tensor.data for name, tensor in layer.items() if name != "q_out"}
            layer["q_out"] = Tensor(layer["q"].dtype, append(tensors, table))

    return launch


def take_turns_tuning(lock: Path) -> None:
    """Processes compile side by side, but each times its candidate kernels alone on the card."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    bench = CachingAutotuner.bench

    def bench_alone(*args: object, **kwargs: object) -> object:
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return bench(*args, **kwargs)

    CachingAutotuner.bench = bench_alone
