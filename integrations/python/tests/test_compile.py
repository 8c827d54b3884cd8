"""The operations under `torch.library`'s checks, tracing and `torch.compile`."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import kvrope
from calls import FUNCTIONS, ROPE, are_equal, arguments, eager_result


@pytest.mark.parametrize("name", FUNCTIONS)
def test_opcheck(device: str, name: str) -> None:
    given = {key: getattr(value, "spec", value) for key, value in arguments(name, device).items()}
    verdicts = torch.library.opcheck(getattr(torch.ops.kvrope, name).default, (), given)
    assert set(verdicts.values()) == {"SUCCESS"}


def test_one_graph_of_every_operation(device: str, backend: str) -> None:
    def run(every: dict[str, dict[str, Any]]) -> None:
        for name, given in every.items():
            FUNCTIONS[name](**given)

    every = {name: arguments(name, device) for name in FUNCTIONS}
    torch.compile(run, fullgraph=True, backend=backend)(every)
    assert [name for name in every if not are_equal(every[name], eager_result(name, device))] == []


def test_views_settings_and_sizes_that_change(device: str, backend: str) -> None:
    def layer(x: Tensor, cache: Tensor, at: Tensor) -> Tensor:
        q, k, v = (2 * x).split([4, 2, 2], dim=1)
        norm, fp8 = kvrope.Stages(rms_norm=1e-6), kvrope.Format("f8e4m3", scale=0.5)
        lanes = {"q": q, "v": v, "v_cache": cache[1], "q_stages": norm, "format": fp8}
        kvrope.append_kv(k, cache[0], at, positions=at, rope=ROPE, **lanes)
        return q + 1

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    found, expected = torch.zeros(2, 2, 16, 2, 64, dtype=torch.uint8, device=device)
    for tokens in 3, 5, 9:
        x, at = torch.randn(tokens, 8, 64, device=device), torch.arange(tokens, device=device)
        assert torch.equal(compiled(x, found, at), layer(x, expected, at))
        assert torch.equal(found, expected)


def test_a_move_from_a_clone_that_inductor_drops(device: str, backend: str) -> None:
    cache, order = torch.randn(3, 1, 8, device=device), torch.tensor([2, 0, 1], device=device)
    expected = cache[order]

    def reorder(cache: Tensor) -> None:
        kvrope.move_kv(cache, torch.arange(3, device=device), order, src=cache.clone())

    torch.compile(reorder, fullgraph=True, backend=backend)(cache)
    assert torch.equal(cache, expected)


def test_a_tracer_sees_the_call(device: str) -> None:
    given = arguments("rope", device)
    graph = make_fx(lambda q, at: kvrope.rope(q, at, ROPE))(given["q"], given["positions"])
    assert "kvrope.rope" in graph.code


def test_gradients_are_refused_on_every_route(device: str, backend: str) -> None:
    q = torch.ones(1, 1, 64, device=device, requires_grad=True) * 2
    at = torch.tensor([1], device=device)
    with pytest.raises(ValueError, match="`q` requires grad"):
        torch.ops.kvrope.rope(q, at, ROPE.spec)
    with pytest.raises(RuntimeError, match="`q` requires grad"):
        torch.compile(lambda: kvrope.rope(q * 2, at, ROPE), fullgraph=True, backend=backend)()
