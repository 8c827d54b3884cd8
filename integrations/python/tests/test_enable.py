"""What `enable` takes and refuses, and what it leaves as it was."""

import copy
import gc
import importlib
import pickle
import sys
import weakref
from typing import Any

import pytest
import torch
import transformers
from torch.testing import assert_close

from kvrope.transformers import StaticCache, disable, enable
from models import GREEDY, SIZES, WINDOW, assert_same, generated, small, tokens


def state(model: Any) -> Any:
    modules = [(type(module), set(vars(module)), module.training) for module in model.modules()]
    return modules, model.config._attn_implementation, model.config.to_dict()


def is_quantised(output: Any) -> bool:
    return bool(output.past_key_values.layers[0].store.tensors["k_cache"].dtype == torch.uint8)


@pytest.mark.parametrize(
    ("family", "changes", "format", "message"),
    [
        ("bloom", {}, None, "BloomForCausalLM"),
        ("moshi", {"sliding_window": 3000}, None, "MoshiForCausalLM: .* its logits differ"),
        ("mamba", {}, None, "no layer of it caches keys"),
        ("llama", {"attn_implementation": "flex_attention"}, None, "flex_attention"),
        ("llama", {"head_dim": 48}, "q8_0", "heads of 48"),
        ("llama", {}, "q3_k", "`q3_k`"),
        ("llama", {}, "i8", "int8_per_head"),
        ("llama", {}, "q8_0/e2m1", "nvfp4"),
        ("llama", {"dtype": torch.float64}, None, "dtype"),
    ],
)
def test_a_refused_model_is_left_alone(
    family: str, changes: dict[str, Any], format: str | None, message: str
) -> None:
    model = small(family, "cpu", **changes).train()
    before = state(model)
    with pytest.raises(ValueError, match=message):
        enable(model, format)
    assert state(model) == before


def test_an_attention_that_differs_is_not_replaced(monkeypatch: pytest.MonkeyPatch) -> None:
    model = small("llama", "cpu", attn_implementation="eager")
    module: Any = sys.modules[type(model).__module__]
    stock = module.eager_attention_forward
    monkeypatch.setattr(
        module, "eager_attention_forward", lambda m, q, *args, **kw: stock(m, 1.1 * q, *args, **kw)
    )
    expected = generated(model)
    assert_same(generated(enable(model)), expected)


def test_disable_and_a_second_enable() -> None:
    model = small("qwen2", "cpu")
    before, expected = state(model), generated(model)
    with pytest.raises(ValueError, match="q3_k"):
        enable(enable(enable(model, "f16"), "q4_0"), "q3_k")
    assert is_quantised(generated(model))
    assert state(disable(model)) == before
    assert all(map(torch.equal, generated(model).logits, expected.logits))


@pytest.mark.parametrize("family", ["qwen3", "gemma4_text"])
def test_other_caches_and_training_are_stocks(device: str, family: str) -> None:
    model = small(family, device)
    ids = tokens(model, 1, 5)

    def logits() -> Any:
        cache = transformers.DynamicCache(config=model.config)
        return generated(model, past_key_values=cache).logits, model(ids, logits_to_keep=3).logits

    expected = logits()
    enable(model, "q4_0")
    assert_close(logits(), expected)
    model(ids, labels=ids).loss.backward()
    assert model.model.layers[0].self_attn.k_norm.weight.grad.any()


def test_edits_and_hooks_after_enable_count(device: str) -> None:
    stock = small("qwen3", device)
    model = enable(copy.deepcopy(stock))
    for each in stock, model:
        each.model.rotary_emb.inv_freq *= 3
        each.model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, __, out: -out)
    assert_same(generated(model), generated(stock))


@pytest.mark.parametrize("wrapper", ["compile", "peft"])
def test_a_wrapped_model_gets_the_cache(wrapper: str) -> None:
    model = small("llama", "cpu")
    if wrapper == "peft":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    else:
        model = torch.compile(model, backend="eager")
    assert is_quantised(generated(enable(model, "q4_0")))


def test_a_generation_config_cant_bypass_the_cache() -> None:
    model = small("llama", "cpu")
    model.generation_config.cache_implementation = "dynamic"
    assert is_quantised(generated(enable(model, "q4_0")))
    with pytest.raises(ValueError, match="'offloaded' would bypass"):
        generated(model, cache_implementation="offloaded")


def test_del_frees_a_model_and_its_copies_live_on() -> None:
    generated(enable(small("llama", "cpu")))  # Lazy imports may hold on to the first model.
    gc.disable()
    try:
        model = enable(small("llama", "cpu"), "q8_0")
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        expected, weight = generated(model), weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    for each in copies:
        assert_same(generated(each), expected)


def test_gemma_3_with_a_vision_tower(device: str) -> None:
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    fields: dict[str, Any] = {"text_config": {**SIZES, **WINDOW}, "vision_config": vision}
    fields.update(mm_tokens_per_image=4, image_token_index=95)
    config = transformers.AutoConfig.for_model("gemma3", **fields)
    model: Any = transformers.AutoModelForImageTextToText.from_config(config)
    ids = torch.tensor([[5, 6, 7, 95, 95, 95, 95, 8, 9]], device=device)
    pixels = torch.randn(1, 3, 32, 32, device=device)
    inputs = {"input_ids": ids, "token_type_ids": (ids == 95).long(), "pixel_values": pixels}
    expected = model.to(device).eval().generate(**inputs, **GREEDY)
    assert_same(enable(model).generate(**inputs, **GREEDY), expected)
    assert model.config.text_config._attn_implementation == "kvrope_sdpa"


def test_attention_weights_are_still_given() -> None:
    model = small("llama", "cpu", attn_implementation="eager")
    expected = generated(model, batch_size=1, output_attentions=True).attentions
    assert_close(
        generated(enable(model), batch_size=1, output_attentions=True).attentions, expected
    )


def test_another_version_is_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    monkeypatch.delitem(sys.modules, "kvrope.transformers")
    with pytest.raises(ImportError, match=r"not 4\.57\.1"):
        importlib.import_module("kvrope.transformers")


def test_smollm2_gives_stocks_greedy_tokens_over_three_turns(device: str) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def chat() -> tuple[str, Any]:
        ids, cache = torch.empty(1, 0, dtype=torch.int64, device=device), None
        for text in "The capital of France is", " And that of Italy is", " Their rivers are":
            ids = torch.cat([ids, tokenizer(text, return_tensors="pt").input_ids.to(device)], 1)
            turn = model.generate(ids, attention_mask=ids * 0 + 1, past_key_values=cache, **GREEDY)
            ids, cache = turn.sequences, turn.past_key_values
        return tokenizer.decode(ids[0]), cache

    model.to(device)
    expected, _ = chat()
    enable(model, "f32")
    found, cache = chat()
    assert isinstance(cache, StaticCache) and found == expected and "Paris" in found
