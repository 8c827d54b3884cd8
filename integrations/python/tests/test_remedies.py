"""What a model's quantised cache gains from balanced keys and exact tokens."""

from typing import Any

import pytest
import torch
from quality import add_outliers, predictions
from torch import Tensor

import kvrope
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
    # Tensor cores would round the queries of slots, and not of copies. They take no heads of 24.
    model = small("qwen2", device, sliding_window=window, head_dim=24).requires_grad_(False)
    assert_same(
        *(generated(enable(model, name), **options) for name in ("bf16+exact+plain", "bf16"))
    )


@pytest.mark.parametrize("window", [6, 32])
def test_steps_as_long_as_a_window_revive_no_copy(device: str, window: int) -> None:
    model = enable(small("qwen2", device, sliding_window=window).requires_grad_(False))
    steps = [40, 1, 7, 1, 35, 2, 1, 9, 33, 1, 1, 12, 1, 38, 3, 1]
    parts = tokens(model, 2, sum(steps)).split(steps, 1)
    caches = [StaticCache(model, format) for format in ("f32+exact", None)]
    for part in parts:
        assert relative_error(*(model(part, past_key_values=own).logits for own in caches)) < 0.02


def test_a_window_keeps_its_latest_tokens_exact_after_a_long_prompt(device: str) -> None:
    model = enable(small("qwen2", device, sliding_window=64).requires_grad_(False))
    caches = [StaticCache(model, format) for format in ("q4_0", None)]
    for cache in caches:
        for part in tokens(model, 1, 501).split(500, 1):
            model(part, past_key_values=cache)
    assert relative_error(*(cache.layers[0].values[:, :, -20:] for cache in caches)) < 2**-8


def test_an_empty_cache_takes_its_shape_early(model: Any) -> None:
    cache, ids = StaticCache(enable(model), "q4_0"), tokens(model, 2, 9)
    cache.early_initialization(2, 1, 64, torch.float32, model.device)
    assert relative_error(model(ids, past_key_values=cache).logits, model(ids).logits) < 0.02


def test_one_graph_makes_caches_for_any_batch(model: Any, backend: str) -> None:
    compiled = torch.compile(enable(model), fullgraph=True, backend=backend)
    for batch_size in 2, 3:
        ids, cache = tokens(model, batch_size, 9), StaticCache(model, "q4_0", max_cache_len=32)
        mask = torch.ones_like(ids)
        mask[0, :2] = 0
        found = compiled(ids, attention_mask=mask, past_key_values=cache).logits[:, 2:]
        assert relative_error(found, model(ids, attention_mask=mask).logits[:, 2:]) < 0.02
        assert cache.layers[0].store.starts.tolist() == [2, 0, 0][:batch_size]


def test_a_moved_slot_keeps_its_static_scale(device: str) -> None:
    cache = kvrope.Cache.zeros((1, 8, 1, 32), "f8e4m3+exact", device=device)
    cache.tensors["k_scale"] = torch.tensor([0.05], device=device)
    heads, slots = torch.randn(2, 1, 32, device=device), torch.arange(2, device=device)
    cache.append(heads, heads, slots)
    cache.move(slots[:1], slots[1:])
    cache.read(found := torch.empty_like(heads), slots=slots)
    assert relative_error(found[0], heads[1]) < 0.06


def test_a_prompt_is_read_as_stock_reads_it(model: Any) -> None:
    ids = tokens(model, 1, 100)
    found = enable(model)(ids, past_key_values=StaticCache(model, "q4_0")).logits
    assert relative_error(found, model(ids).logits) < 1e-5


def test_4_bits_take_at_most_6_at_4000_tokens(model: Any) -> None:
    cache, heads = StaticCache(model, "q4_0"), torch.ones(1, 1, 4000, 64, device=model.device)
    cache.update(heads, heads, 0)
    assert 4.5 < 8 * cache.nbytes / (2 * heads.numel()) <= 6
