"""Families of models with an exact cache, against the same models without kvrope."""

import os
import sys
from typing import Any

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from formulas import relative_error
from kvrope.transformers import StaticCache, enable
from models import assert_same, generated, small

# Each with the attention that it gets.
SAMPLE = {
    "llama": "kvrope_sdpa",
    "gpt2": "kvrope_sdpa",
    "exaone4": "kvrope_sdpa",  # A window in some layers
    "gemma2": "kvrope_eager",  # A soft cap
    "gpt_oss": "kvrope_eager",  # Sinks
    "gemma4_text": "kvrope_sdpa",  # Layers that share keys
    "qwen3_5_text": "kvrope_sdpa",  # Layers of linear attention
    "deepseek_v3": "sdpa",  # Latents that it expands itself
}
PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
RUNS = [{"length": 9, "batch_size": 2}, {"length": 20, "batch_size": 1}]


@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_gives_stocks_logits(device: str, family: str) -> None:
    model = small(family, device)
    expected = [generated(model, **run) for run in RUNS]
    assert_same(generated(model, **RUNS[0], past_key_values=StaticCache(model)), expected[0])
    assert enable(model).config._attn_implementation == SAMPLE[family]
    for run, stock in zip(RUNS, expected, strict=True):
        assert_same(generated(model, **run), stock)
    assert_exact_while_short(model, expected[0])


def assert_exact_while_short(model: Any, stock: Any) -> None:
    """A 4-bit cache keeps so few tokens in bf16, so it loses about what a cache of bf16 does."""
    runs = (generated(enable(model, name), **RUNS[0], use_cache=True) for name in ("q4_0", "bf16"))
    found, least = (relative_error(run.logits[1], stock.logits[1]) for run in runs)
    assert found <= 3 * least


@pytest.mark.skipif(not os.environ.get("KVROPE_WHOLE"), reason="takes minutes; set KVROPE_WHOLE")
def test_no_family_is_wrong_and_nearly_all_plain_ones_work() -> None:
    plain, refused = set(), set()
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = small(family, "cpu")
            expected = [generated(model, **run, use_cache=True) for run in RUNS]
        except Exception:
            continue
        cache: Any = getattr(expected[0], "past_key_values", None)
        if (
            hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS")
            and type(cache) is transformers.DynamicCache
            and {type(layer).__name__ for layer in cache.layers} <= PLAIN_LAYERS
        ):
            plain.add(family)
        try:
            enable(model)
        except ValueError:
            refused.add(family)
            continue
        for run, stock in zip(RUNS, expected, strict=True):
            assert_same(generated(model, **run, use_cache=True), stock)
        try:
            assert_exact_while_short(model, expected[0])
        except ValueError as error:
            assert "doesn't fit its heads" in str(error)
    assert len(plain) > 80 and len(plain & refused) < len(plain) / 20, plain & refused
