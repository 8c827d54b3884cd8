"""Wrong arguments are refused by name, and nothing is written."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch.autograd import forward_ad

import kvrope
from kvrope import Format, Rope, Stages

Spoil = Callable[[Any], Any]

# The argument to spoil, how, and the error.
SPOILT: list[tuple[str, Spoil, type[Exception]]] = [
    ("k", lambda k: k.tolist(), TypeError),
    ("k", lambda k: k.double(), TypeError),
    ("k", lambda k: k.int(), TypeError),
    ("k", lambda k: k.to_sparse(), TypeError),
    ("k", lambda k: k.flatten(1), ValueError),
    ("k", lambda k: k[None, None, None], ValueError),
    ("k", lambda k: k.requires_grad_(), ValueError),
    ("k", lambda k: torch.complex(k, k).conj().imag, ValueError),
    ("v", lambda v: v[:1], ValueError),
    ("v", lambda v: v.to("meta"), TypeError),
    ("q", lambda q: q[:1].expand(2, -1, -1), ValueError),
    ("k_cache", lambda cache: cache.float(), TypeError),
    ("k_cache", lambda cache: cache[..., :-1], ValueError),
    ("k_cache", lambda cache: cache[:, :1], ValueError),
    ("v_cache", lambda cache: cache[:3], ValueError),
    ("v_cache", lambda cache: None, TypeError),
    ("slots", lambda slots: slots.float(), TypeError),
    ("slots", lambda slots: slots[:1], ValueError),
    ("positions", lambda positions: positions[:1], ValueError),
    ("positions", lambda positions: None, TypeError),
    ("rope", lambda rope: Rope(128), ValueError),
    ("rope", lambda rope: 64, TypeError),
    ("rope", lambda rope: Stages(), TypeError),
    ("format", lambda name: "q3_k", ValueError),
    ("format", lambda name: None, TypeError),
    ("k_weight", lambda weight: weight[:32], ValueError),
    ("q_format", lambda name: "f8e4m3", ValueError),
    ("reserved_slot", lambda slot: "0", TypeError),
]


def layer(device: str) -> dict[str, Any]:
    return {
        **{name: torch.ones(2, 2, 64, device=device) for name in "qkv"},
        **{f"{name}_cache": kvrope.zeros((4, 2, 64), "q8_0", device=device) for name in "kv"},
        "slots": torch.tensor([1, 2], device=device),
        "positions": torch.tensor([1, 2], device=device),
        "rope": Rope(64),
        "format": "q8_0",
        "k_stages": Stages(rms_norm=1e-6),
        "k_weight": torch.ones(64, device=device),
    }


@pytest.mark.parametrize(("name", "spoil", "error"), SPOILT)
def test_a_wrong_argument(device: str, name: str, spoil: Spoil, error: type[Exception]) -> None:
    good = layer(device)
    with pytest.raises(error, match=f"`{name}`"):
        kvrope.append_kv(**{**good, name: spoil(good.get(name))})
    assert not good["k_cache"].any() and not good["v_cache"].any() and good["q"].eq(1).all()


def test_the_unspoilt_call_writes(device: str) -> None:
    good = layer(device)
    kvrope.append_kv(**good)
    assert good["k_cache"].any() and good["v_cache"].any() and good["q"].ne(1).any()


def test_a_view_under_functionalize(device: str) -> None:
    at = torch.tensor([1], device=device)
    rotate = torch.func.functionalize(lambda q: kvrope.rope(q[1:], at, Rope(8)))
    with pytest.raises(ValueError, match=r"`q` comes from torch\.func\.functionalize"):
        rotate(torch.ones(2, 1, 8, device=device))


def test_a_tangent(device: str) -> None:
    q, at = torch.ones(1, 1, 8, device=device), torch.tensor([1], device=device)
    with forward_ad.dual_level():
        kvrope.rope(q, at, Rope(8))
        with pytest.raises(ValueError, match="`q` has a tangent"):
            kvrope.rope(forward_ad.make_dual(q, q + 1), at, Rope(8))


def test_overlapping_caches(device: str) -> None:
    good = layer(device)
    with pytest.raises(ValueError, match=r"`v_cache`.* overlaps `k_cache`"):
        kvrope.append_kv(**{**good, "v_cache": good["k_cache"]})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs two devices")
def test_a_tensor_on_another_device() -> None:
    with pytest.raises(ValueError, match="`slots` must be on cuda:0, like `k`"):
        kvrope.append_kv(**{**layer("cuda"), "slots": torch.tensor([1, 2])})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rope(63), "`dims`"),
        (lambda: Rope(8, frequencies=[1.0]), "`frequencies`"),
        (lambda: Rope.from_config({"model_type": "gpt2"}), "model_type"),
        (lambda: Format("q3_k"), "q8_0.*mxfp4"),
        (lambda: Stages(rms_norm=1, layer_norm=1), "not both"),
        (lambda: kvrope.zeros((4, 2, 48), "q4_0"), "32"),
        (lambda: kvrope.Cache.zeros((4, 1, 64), "deepseek_v32"), "576"),
        (lambda: kvrope.zeros((4, 16, 1, 64), "mxfp4"), "Cache.zeros"),
        (lambda: Format("q8_0", page=(16, 1, 64)), "`page`"),
        (lambda: kvrope.take_row_fault("meta"), "`device`"),
        (lambda: kvrope.zeros((64,), "f16"), "`shape`"),
    ],
)
def test_a_wrong_setting(make: Callable[[], object], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        make()
