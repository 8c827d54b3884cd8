"""A model's cache through all that `generate` and its callers do with one."""

import copy
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor
from torch.testing import assert_close

from formulas import relative_error
from kvrope.transformers import StaticCache, _balance, _cache, _layer, enable
from models import GREEDY, assert_same, generated, small, tokens


@pytest.fixture(autouse=True)
def grow_often(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_layer, "HEADROOM", 2)


@pytest.fixture
def stock(device: str) -> Any:
    """It has a sliding layer with a window of 6, and a full one."""
    return small("qwen2", device).requires_grad_(False)


@pytest.fixture(params=["as it is", "balanced"])
def model(stock: Any, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Any:
    """A balance must change nothing in a cache of floats, which is otherwise spared it."""
    if request.param == "balanced":
        monkeypatch.setattr(_cache, "spec_of", lambda format: format or "f32+balanced")
        monkeypatch.setattr(_balance, "BALANCE_SPANS", (10, 30, 200))
    return enable(copy.deepcopy(stock))


def feed(model: Any, cache: Any, ids: Tensor, step: int = 1) -> Tensor:
    return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(step, 1)], 1)


def assert_near(found: Tensor, expected: Tensor) -> None:
    assert_close(found, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 3, "max_new_tokens": 40},
        {"length": 60},
        {"num_beams": 3},
        {"prefill_chunk_size": 4},
        {"length": 60, "prefill_chunk_size": 25},
        {"length": 80, "batch_size": 1, "prompt_lookup_num_tokens": 4, "max_new_tokens": 30},
    ],
    ids=["short", "long", "beams", "short chunks", "long chunks", "lookup"],
)
def test_generate_gives_stocks_logits(stock: Any, model: Any, options: dict[str, Any]) -> None:
    assert_same(generated(model, **options), generated(stock, **options))
    assert generated(enable(model, "q8_0"), **options).logits[-1].isfinite().all()


def test_an_assistant_and_its_target_take_tokens_back(stock: Any, model: Any) -> None:
    assistant = copy.deepcopy(stock)
    assistant.lm_head.weight += torch.randn_like(assistant.lm_head.weight) / 30
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=20)
    options = {"batch_size": 1, "max_new_tokens": 30}
    found = generated(model, assistant_model=enable(assistant, "q8_0"), **options)
    assert_same(found, generated(stock, **options))


def test_further_turns_from_a_copy(stock: Any, model: Any) -> None:
    def chat(model: Any) -> Any:
        turn = generated(model, batch_size=1)
        for length in 30, 2:
            ids = torch.cat([turn.sequences, tokens(model, 1, length)], 1)
            cache = copy.deepcopy(turn.past_key_values)
            turn = model.generate(ids, attention_mask=ids * 0 + 1, past_key_values=cache, **GREEDY)
        return turn

    assert_same(chat(model), chat(stock))


def test_memory_follows_the_tokens_held(stock: Any) -> None:
    model = enable(stock)
    generated(model, 400)
    stop = [lambda ids, scores, **_: torch.full_like(ids[:, 0], ids.shape[1] >= 12).bool()]
    cache = generated(model, max_new_tokens=4096, stopping_criteria=stop).past_key_values
    a_token = 2 * 2 * 32 * 4
    assert 11 * a_token < cache.nbytes <= 2 * 16 * a_token
    assert generated(model, 400).past_key_values.nbytes < (408 + 24) * a_token


@pytest.mark.parametrize(
    ("format", "hadamard", "bits", "bound"),
    [
        ("bf16", None, 16, 0.02),
        ("q8_0", None, 8.5, 0.03),
        ("q8_0/q4_0+plain", 32, 6.5, 0.2),
        ("fp8_per_head+plain", None, 9, 0.1),
        ("mxfp4+plain", None, 4.25, 0.4),
    ],
)
def test_a_quantised_cache(
    stock: Any, format: str, hadamard: int | None, bits: float, bound: float
) -> None:
    model = enable(stock)
    ids = tokens(model, 2, 12)
    cache = StaticCache(model, format, batch_size=2, max_cache_len=12, hadamard=hadamard)
    first = feed(model, cache, ids[:, :8], 8)
    cache.reorder_cache(torch.tensor([1, 0]))
    rest = feed(model, cache, ids.flip(0)[:, 8:]).flip(0)
    assert 1e-4 < relative_error(torch.cat([first, rest], 1), model(ids).logits) < bound
    balance = 2 * 32 * 4 if format.startswith("q8_0") else 0
    assert cache.nbytes == 2 * (12 * 2 * 2 * 32 * bits / 8 + balance)


def test_sequences_are_repeated_and_selected(model: Any) -> None:
    ids, cache = tokens(model, 2, 12), StaticCache(model)
    feed(model, cache, ids[:, :9], 9)
    cache.batch_repeat_interleave(2)
    with pytest.raises(IndexError):
        cache.batch_select_indices(torch.tensor([4], device=model.device))
    cache.batch_select_indices(torch.tensor([3, 0, -2], device=model.device))
    with pytest.raises(ValueError, match="batch of 3, not 2"):
        feed(model, cache, ids)
    assert_near(feed(model, cache, ids[[1, 0, 1], 9:]), model(ids[[1, 0, 1]]).logits[:, 9:])


def test_crop_takes_from_every_layer_or_from_none(model: Any) -> None:
    ids, cache = tokens(model, 1, 60), StaticCache(model)
    feed(model, cache, ids[:, :50], 5)
    for count, message in (51, "holds 50"), (30, "sliding window"), (-3, "pass -3"):
        with pytest.raises(ValueError, match=message):
            cache.crop(-count)
    assert [layer.get_seq_length() for layer in cache.layers] == [50, 50]
    cache.crop(-4)
    assert_near(feed(model, cache, ids[:, 46:]), model(ids).logits[:, 46:])
    cache.reset()
    assert_near(feed(model, cache, ids[:, :9], 3), model(ids).logits[:, :9])


def test_a_full_cache_is_an_error_that_changes_nothing(model: Any) -> None:
    ids, cache = tokens(model, 2, 13), StaticCache(model, max_cache_len=12)
    feed(model, cache, ids[:, :11], 11)
    with pytest.raises(RuntimeError, match="the cache is full"):
        feed(model, cache, ids[:, 11:], 2)
    assert_near(feed(model, cache, ids[:, 11:12]), model(ids).logits[:, 11:12])


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("model", ["as it is"], indirect=True)
def test_one_graph_decodes_while_the_cache_grows(model: Any, backend: str, format: str) -> None:
    options = {"length": 24, "max_new_tokens": 24}
    expected = generated(enable(model, format), **options)
    mode = "reduce-overhead" if model.device.type == "cuda" else None
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    for _ in range(2):
        found = generated(model, **options, compile_config=config, disable_compile=False)
        assert torch.equal(found.sequences, expected.sequences)
        assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 0.01
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_fixed_cache_in_graphs_of_the_callers(model: Any, backend: str) -> None:
    ids, order = tokens(model, 3, 11), torch.tensor([2, 0, 1], device=model.device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    cache = StaticCache(model, max_cache_len=11)
    feed(model, cache, ids[:, :8], 8)
    torch.compile(cache.reorder_cache, fullgraph=True, backend=backend)(order)
    steps = [compiled(step.clone(), past_key_values=cache) for step in ids[order, 8:].T[..., None]]
    assert_near(torch.cat([step.logits for step in steps], 1), model(ids[order]).logits[:, 8:])
    assert cache.get_seq_length() == 11


@pytest.mark.parametrize("model", ["balanced"], indirect=True)
def test_a_compiled_model_grows_its_cache_between_graphs(model: Any) -> None:
    torch.compiler.reset()
    ids, compiled = tokens(model, 1, 12), torch.compile(model, backend="eager")
    assert_near(feed(compiled, StaticCache(model), ids, 4), model(ids).logits)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("device", ["cuda"])
def test_a_step_in_a_cuda_graph_of_the_callers(model: Any) -> None:
    ids, cache = tokens(model, 2, 12), StaticCache(model, max_cache_len=12)
    feed(model, cache, ids[:, :8], 7)
    token, expected = ids[:, 8:9].clone(), model(ids).logits
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(token, past_key_values=cache).logits
    for position in range(8, 12):
        token.copy_(ids[:, position, None])
        graph.replay()
        assert_near(logits[:, 0], expected[:, position])
        assert cache.get_seq_length() == position + 1
