"""Streams, graphs and NVRTC."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import kvrope
from calls import FUNCTIONS, are_equal, arguments, eager_result, tensors
from formulas import rotated

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

FIRST_USE = """
import torch, kvrope
q, at = torch.ones(1, 1, 2, device="cuda"), torch.tensor([1], device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kvrope.rope(q, at, kvrope.Rope(2))
graph.replay()
print([round(x, 3) for x in q.flatten().tolist()])
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc.so" in line})
"""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_of_two_streams_keeps_its_order(name: str) -> None:
    expected = [eager_result(name, "cuda", seed) for seed in (1, 2)]
    inputs = [arguments(name, "cuda", seed) for seed in (1, 2)]
    found = [arguments(name, "cuda") for _ in inputs]
    torch.cuda.synchronize()
    for given, late in zip(found, inputs, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            # A launch on any other stream would overtake its inputs.
            torch.cuda._sleep(20_000_000)
            for tensor, value in zip(tensors(given), tensors(late), strict=True):
                tensor.copy_(value)
            FUNCTIONS[name](**given)
    torch.cuda.synchronize()
    assert all(map(are_equal, found, expected))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_reads_the_latest_values(name: str) -> None:
    given = arguments(name, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        FUNCTIONS[name](**given)
    assert are_equal(given, arguments(name, "cuda"))
    for seed in 1, 2:
        for tensor, value in zip(
            tensors(given), tensors(arguments(name, "cuda", seed)), strict=True
        ):
            tensor.copy_(value)
        graph.replay()
        assert are_equal(given, eager_result(name, "cuda", seed))


def test_a_graph_keeps_its_rotation_while_others_come_and_go() -> None:
    q, at = torch.ones(1, 1, 4, device="cuda"), torch.tensor([7], device="cuda")
    out, rope = torch.empty_like(q), kvrope.Rope(4, 3.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kvrope.rope(q, at, rope, q_out=out)
    for base in range(10, 400):
        kvrope.rope(q, at, kvrope.Rope(4, base), q_out=out)
    graph.replay()
    torch.testing.assert_close(out, rotated(q, at, 3.0))


@pytest.mark.skipif(sys.platform != "linux" or not find_spec("nvidia"), reason="needs pip's NVRTC")
def test_a_first_call_in_a_capture_with_pytorchs_nvrtc(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("KVROPE_CACHE_DIR", "")
    printed = subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True)
    values, libraries = printed.splitlines()
    assert values == "[-0.301, 1.382]"
    assert all("-packages/nvidia/" in library for library in libraries.split(" "))
