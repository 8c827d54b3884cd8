"""What a model's quantised cache gains from balanced keys and exact tokens."""

from typing import Any

import pytest
import torch
from quality import add_outliers, predictions
from torch import Tensor

from formulas import relative_error
from kvrope.transformers import StaticCache, _layer, enable
from models import assert_same, generated, small, tokens


@pytest.fixture
def model(device: str) -> Any:
    return small("llama", device, rope_theta=1e7, head_dim=64).requires_grad_(False)


def loss(model: Any, format: str, ids: Tensor) -> float:
    """The KL divergence of a cache of `format` from one of floats."""
    exact, found = (predictions(model, StaticCache(model, f), ids, 80, 4) for f in (None, format))
    return float((exact.exp() * (exact - found)).sum(-1).mean())


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("format", ["q4_0", "q8_0", "fp8_per_head", "q4_0/f16"])
def test_outliers_in_keys_cost_little(model: Any, format: str, is_enabled: bool) -> None:
    add_outliers(model)
    model, ids = enable(model) if is_enabled else model, tokens(model, 2, 120)
    assert (
        0
        < 30 * loss(model, format, ids)
        < loss(model, format.replace("/", "+plain/") + "+plain", ids)
    )


def test_a_second_enable_sees_new_weights(model: Any) -> None:
    ids = tokens(model, 1, 120)
    before = loss(enable(model, "q4_0"), "q4_0", ids)
    add_outliers(model)
    assert loss(enable(model, "q4_0"), "q4_0", ids) < 3 * before


def test_the_first_tokens_behind_padding_and_the_latest_are_exact(model: Any) -> None:
    ids = tokens(model, 2, 101)
    mask = torch.ones_like(ids)
    mask[1, :30] = 0
    caches = [StaticCache(enable(model), format) for format in (None, "q4_0")]
    for cache in caches:
        for first, end in (0, 20), (20, 32), (32, 100), (100, 101):
            model(ids[:, first:end], attention_mask=mask[:, :end], past_key_values=cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        cache.crop(-3)
    expected, found = (cache.layers[0].values for cache in caches)
    is_exact = (found - expected).norm(dim=-1) < 2**-8 * expected.norm(dim=-1)
    exact = [row.nonzero().flatten().tolist() for row in is_exact[:, 0]]
    assert exact == [[*range(30, 34), *range(57, 98)], [*range(4), *range(57, 98)]]


@pytest.mark.parametrize(
    "options",
    [
        {"length": 9, "max_new_tokens": 70},
        {"length": 60, "num_beams": 3, "prefill_chunk_size": 7},
        {"length": 12, "batch_size": 1, "prompt_lookup_num_tokens": 4, "max_new_tokens": 70},
    ],
    ids=["padding", "beams", "lookup"],
)
@pytest.mark.parametrize("window", [6, 50])
def test_no_copy_is_stale(device: str, options: Any, window: int, monkeypatch: Any) -> None:
    """Copies of bf16 have the bits of their slots, through growth, windows and drafts."""
    monkeypatch.setattr(_layer, "HEADROOM", 2)
    # An exact cache would otherwise read a prompt as it was given, in f32.
    read = _layer.Layer.read
    monkeypatch.setattr(_layer.Layer, "read", lambda *arguments: read(*arguments[:3]))
    model = small("qwen2", device, sliding_window=window).requires_grad_(False)
    assert_same(*(generated(enable(model, name), **options) for name in ("bf16+exact", "bf16")))


def test_a_prompt_is_read_as_stock_reads_it(model: Any) -> None:
    ids = tokens(model, 1, 100)
    found = enable(model)(ids, past_key_values=StaticCache(model, "q4_0")).logits
    assert relative_error(found, model(ids).logits) < 1e-5


def test_4_bits_take_at_most_6_at_4000_tokens(model: Any) -> None:
    cache, heads = StaticCache(model, "q4_0"), torch.ones(1, 1, 4000, 64, device=model.device)
    cache.update(heads, heads, 0)
    assert 4.5 < 8 * cache.nbytes / (2 * heads.numel()) <= 6
