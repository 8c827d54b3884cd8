"""What the package does to the process around it: its threads, its forks and its memory."""

import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import kvrope

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def keep_thread_count() -> Iterator[None]:
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def large_call(q: torch.Tensor, at: torch.Tensor) -> int:
    """Gives the number of threads that the call has started."""
    before = set(Path("/proc/self/task").iterdir())
    kvrope.rope(q, at, kvrope.Rope(128))
    return len(set(Path("/proc/self/task").iterdir()) - before)


def test_pytorchs_thread_count_is_followed() -> None:
    q, at = torch.ones(1024, 8, 128), torch.arange(1024)
    for count, started in (1, 0), (5, 5), (5, 0):
        torch.set_num_threads(count)
        assert large_call(q, at) == started


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_does_not_hang() -> None:
    q, at = torch.ones(1024, 8, 128), torch.arange(1024)
    torch.set_num_threads(2)
    large_call(q, at)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        torch.set_num_threads(2)
        os._exit(large_call(q, at))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_rotations_that_are_out_of_use_are_freed() -> None:
    q, at = torch.ones(0, 1, 8192), torch.arange(0)

    def resident_bytes_after(bases: range) -> int:
        for base in bases:
            kvrope.rope(q, at, kvrope.Rope(8192, base))
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    # Each takes 96 KiB.
    first = resident_bytes_after(range(2, 300))
    assert resident_bytes_after(range(300, 600)) - first < 10 << 20
