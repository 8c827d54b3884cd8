"""Tiny models of any family with random weights, and ways to run them."""

import copy
from typing import Any

import torch
import transformers
from torch.testing import assert_close

from kvrope.transformers import StaticCache

# Every family takes those of these that its config knows.
SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 96),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim"], 32),
    **dict.fromkeys(["decoder_ffn_dim", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "global_head_dim", "v_head_dim", "qk_nope_head_dim"], 32),
    **dict.fromkeys(["qk_rope_head_dim", "kv_lora_rank", "q_lora_rank"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "rotary_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["mamba_n_heads", "mamba_d_state", "mamba_chunk_size"], 4),
    **dict.fromkeys(["num_key_value_heads", "n_group", "topk_group"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], 6),
    **{"num_experts_per_tok": 2, "initializer_range": 0.1, "is_decoder": True},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 2}
SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CHANGES: dict[str, dict[str, Any]] = {
    "qwen2": {"use_sliding_window": True, **WINDOW},
    "gemma2": {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": WINDOW,
    "gemma4_text": SHARED,
    "exaone4": WINDOW,
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}
GREEDY = {
    **{"max_new_tokens": 8, "do_sample": False, "disable_compile": True},
    **{"return_dict_in_generate": True, "output_logits": True},
}


def small(family: str, device: str, **changes: Any) -> Any:
    default = transformers.AutoConfig.for_model(family)
    fields = {name: size for name, size in SIZES.items() if is_setting(default, name)}
    if "kv_lora_rank" in fields:
        fields.update(LATENT)
    fields = copy.deepcopy({**fields, **CHANGES.get(family, {}), **changes})
    config = transformers.AutoConfig.for_model(family, **fields)
    with torch.device("meta"):
        sketch: Any = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if sketch.num_parameters() > 30e6:
        raise MemoryError(f"{family} has sizes of its own")
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name or "sinks" in name:
            weight.data += torch.randn_like(weight) / 4
    return model.to(device).eval()


def is_setting(config: Any, name: str) -> bool:
    name = config.attribute_map.get(name, name)
    return name in vars(config) and not isinstance(getattr(type(config), name, None), property)


def tokens(model: Any, batch_size: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, 90, (batch_size, length), generator=generator).to(model.device)


def generated(model: Any, length: int = 9, batch_size: int = 2, **options: Any) -> Any:
    """Continues some prompts, of which the second is padded."""
    ids = tokens(model, batch_size, length)
    ids[1:2, :2] = 0
    return model.generate(input_ids=ids, attention_mask=(ids != 0).long(), **{**GREEDY, **options})


def assert_same(found: Any, expected: Any) -> None:
    assert isinstance(found.past_key_values, StaticCache)
    assert_close(found.logits, expected.logits, atol=2e-4, rtol=2e-4)
    assert torch.equal(found.sequences, expected.sequences)
