"""The one method by which every library is timed. These functions run in a worker process."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

import compiled
import layers
import native
from results import Measured
from workloads import GGML, KVROPE, LARGE, TORCH, Workload

REPLAYS, SAMPLES, WARM_UPS = 10, 9, 3


@functools.cache
def stream() -> torch.cuda.Stream:
    """Makes a stream that can be captured this process's default."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.current_stream()


def on_card(workload: Workload, count: int) -> list[layers.Layer]:
    with torch.device("cuda"):
        stack = layers.build(workload, count)
    torch.cuda.synchronize()
    return stack


def capture(launch: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    launch()
    graph.capture_end()
    return lambda: graph.replay()


def micros_per_layer(replay: Callable[[], None], layer_count: int) -> list[float]:
    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()  # keeps the card busy while the first timed replay is enqueued
        start.record()
        for _ in range(REPLAYS):
            replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / (REPLAYS * layer_count))
    return samples


def measure(library: str, setting: str, workload: Workload, folder: Path) -> Measured:
    handle = stream().cuda_stream
    stack = on_card(workload, workload.layers)
    if library == TORCH:
        launch = compiled.prepare(setting, stack)
    else:
        launch = native.prepare(folder / f"{library.lower()}.so", workload, stack, handle)
    for _ in range(WARM_UPS):
        launch()
    # By now ggml has captured a CUDA graph of its own, and replays it on each launch.
    replay = launch if library == GGML else capture(launch)
    layers.clear_outputs(stack[-1])
    micros = micros_per_layer(replay, len(stack))
    moved = layers.bytes_moved(workload, stack[-1])
    return Measured(moved, micros, layers.sample_outputs(stack[-1]))


def compile_kvrope(workloads: list[Workload], folder: Path) -> None:
    """Leaves the kernels in kvrope's disk cache."""
    handle = stream().cuda_stream
    for workload in workloads:
        native.prepare(folder / f"{KVROPE}.so", workload, on_card(workload, 1), handle)


def compile_torch(setting: str, workload: Workload, lock: Path) -> None:
    stream()
    compiled.take_turns_tuning(lock)
    compiled.prepare(setting, on_card(workload, 1))()
    torch.cuda.synchronize()


def describe_card() -> tuple[str, str, float]:
    """The card, the software, and the GB/s read plus written of a device-to-device copy."""
    stream()
    workload = Workload("cpy", "f32", "f32", "", LARGE)
    stack = on_card(workload, workload.layers)

    def copy() -> None:
        for layer in stack:
            layer["dst"].data.copy_(layer["src"].data)

    copy()
    micros = sorted(micros_per_layer(capture(copy), len(stack)))[SAMPLES // 2]
    software = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    bandwidth = layers.bytes_moved(workload, stack[0]) / micros / 1e3
    return torch.cuda.get_device_name(), software, bandwidth
