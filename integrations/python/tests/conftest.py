"""Every test that takes `device` runs on the CPU, and on CUDA where there is one.

`KVROPE_REQUIRE=cuda` makes a missing GPU an error.
"""

import os
from collections.abc import Iterator

import pytest
import torch

import kvrope


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    torch.manual_seed(0)
    yield request.param
    assert not kvrope.take_row_fault(request.param)


@pytest.fixture
def backend(device: str, request: pytest.FixtureRequest) -> str:
    """The compiler to test under. Inductor takes minutes on a small CPU."""
    torch.compiler.reset()
    return "inductor" if device == "cuda" or request.config.getoption("inductor") else "aot_eager"


def pytest_configure() -> None:
    if "cuda" in os.environ.get("KVROPE_REQUIRE", "").split(",") and not torch.cuda.is_available():
        raise pytest.UsageError("KVROPE_REQUIRE names cuda, but PyTorch finds no GPU")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--inductor", action="store_true", help="compile with Inductor on the CPU too")
