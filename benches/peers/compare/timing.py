"""The one way in which every library is checked and timed. This runs in a worker process."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

import torch

import check
import drivers
import interface
import plain
from contests import Contest, Peer
from layers import Launch, Layer
from results import (
    BACK_TO_BACK,
    CHAINED,
    KVROPE,
    LARGEST_CHAINED,
    VULKAN,
    ByteCount,
    Entry,
    Problem,
    Timing,
    spread,
)

T = TypeVar("T")

REPLAYS, SAMPLES, WARM_UPS = 10, 9, 3
LARGE = 4096
DEFAULT = Peer(KVROPE, "", interface.bind)
EARLY = Peer(KVROPE, "", functools.partial(interface.bind, early_release=True), early_release=True)


@functools.cache
def enter_card() -> None:
    """Makes the card, and a stream that can be captured, this process's defaults."""
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())


def build(contest: Contest, size: int, count: int) -> list[Layer]:
    """Seeded, so that every library gets the same values."""
    enter_card()
    torch.manual_seed(0)
    return [contest.build(size) for _ in range(count)]


def capture(launches: Sequence[Launch]) -> Launch:
    for launch in launches:
        launch()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for launch in launches:
        launch()
    graph.capture_end()
    return lambda: graph.replay()


def run_once(contest: Contest, size: int, peer: Peer) -> Layer:
    """A layer after one replay of its graph, from fresh inputs and caches."""
    (layer,), (fresh,) = build(contest, size, 1), build(contest, size, 1)
    launch = peer.bind(layer)
    replay = capture([launch])
    for name in layer.outputs:
        layer[name].untyped_storage().copy_(fresh[name].untyped_storage())
    replay()
    torch.cuda.synchronize()
    return layer


def micros_per_layer(launches: Sequence[Launch], layers: int) -> list[float]:
    replay = capture(launches)
    for _ in range(WARM_UPS):
        replay()
    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()  # keeps the card busy while the first timed replay is enqueued
        start.record()
        for _ in range(REPLAYS):
            replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / (REPLAYS * layers))
    return samples


def back_to_back(launches: Sequence[Launch]) -> list[float]:
    return micros_per_layer(launches, len(launches))


def chained(launches: Sequence[Launch]) -> list[float]:
    """An ordinary kernel of one block comes before each layer, and its own time is taken off."""
    spacer = functools.partial(torch.zeros(1).add_, 1)
    alone = statistics.median(back_to_back([spacer] * len(launches)))
    both = [step for launch in launches for step in (spacer, launch)]
    return [micros - alone for micros in micros_per_layer(both, len(launches))]


def time(contest: Contest, size: int, peer: Peer) -> list[Entry]:
    stack = build(contest, size, 32 if size < LARGE else 8)
    launches = [peer.bind(layer) for layer in stack]
    methods: dict[str, Callable[[Sequence[Launch]], list[float]]] = {BACK_TO_BACK: back_to_back}
    if size <= LARGEST_CHAINED and peer is not EARLY:
        methods[CHAINED] = chained
    key, moved = (contest.workload(size), peer.library, peer.setting), stack[0].bytes_moved()
    return [
        Timing(*key, name, peer.early_release, moved, *spread(method(launches)))
        for name, method in methods.items()
    ]


def time_kvrope(contest: Contest, size: int) -> list[Entry]:
    early = any(peer.early_release for peer in contest.peers)
    return time(contest, size, DEFAULT) + (time(contest, size, EARLY) if early else [])


def check_and_time(contest: Contest, size: int, peer: Peer) -> list[Entry]:
    key = (contest.workload(size), peer.library, peer.setting)
    ours, theirs = run_once(contest, size, DEFAULT), run_once(contest, size, peer)
    faults, counts = check.compare(ours, theirs, contest.exact)
    if wrong := counts.wrong + (0 if peer.approximate else counts.code_ties + counts.scale_ties):
        faults.append(f"{wrong} codes and scales differ")
    entries: list[Entry] = [Problem(*key, f"disagrees with kvrope: {fault}") for fault in faults]
    if contest.exact:
        entries.append(ByteCount(*key, asdict(counts)))
    return entries + time(contest, size, peer)


def check_and_time_vulkan(contest: Contest, size: int) -> list[Entry]:
    key = (contest.workload(size), "ggml-vulkan", "")
    ours = run_once(contest, size, DEFAULT)
    # The driver fetches the last layer's outputs. Two large layers leave the card's cache.
    stack = build(contest, size, 32 if size < LARGE else 2)[::-1]
    device, micros = drivers.ggml_vulkan(stack, WARM_UPS + SAMPLES)
    faults, _ = check.compare(ours, stack[-1], exact="")
    if device != torch.cuda.get_device_name():
        faults.append(f"it ran on {device}")
    samples = [total / len(stack) for total in micros[WARM_UPS:]]
    timing = Timing(*key, VULKAN, False, ours.bytes_moved(), *spread(samples))
    return [timing, *(Problem(*key, fault) for fault in faults)]


def compile_kernels(contest: Contest, peer: Peer) -> None:
    """Only saves time, so a failure waits until its workload is measured."""
    for size in contest.sizes:
        (layer,) = build(contest, size, 1)
        interface.bind(layer)
        peer.bind(layer)()
    torch.cuda.synchronize()


def describe_card() -> tuple[str, str, float]:
    """The card, the software, and the GB/s read plus written of a device-to-device copy."""
    enter_card()
    stack = [plain.cpy(16384, "f32", "f32") for _ in range(8)]
    copies = [functools.partial(layer["dst"].copy_, layer["src"]) for layer in stack]
    bandwidth = stack[0].bytes_moved() / statistics.median(back_to_back(copies)) / 1e3
    software = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    return torch.cuda.get_device_name(), software, bandwidth


def released(task: Callable[..., T], *arguments: object) -> T:
    """Gives a task's memory back to the card, which other workers share."""
    try:
        return task(*arguments)
    finally:
        torch.cuda.empty_cache()
