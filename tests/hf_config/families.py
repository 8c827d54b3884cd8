"""The model families that kvrope knows, and their rows in src/rope/hf/families.jsonl."""

import dataclasses

import transformers

from probe import Json, measure, text_config, weightless_model

FAMILIES = """
    afmoe apertus arcee bamba bitnet codegen cohere cohere2 cwm deepseek_v2 deepseek_v3 deepseek_v32
    dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma gemma2
    gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text
    glm_moe_dsa gpt_neox gpt_oss gptj granite granitemoe helium hunyuan_v1_dense hunyuan_v1_moe lfm2
    lfm2_moe llama llama4_text minicpm3 minimax minimax_m2 ministral ministral3 mistral mixtral
    mllama_text_model modernbert nemotron olmo olmo2 olmo3 olmoe persimmon phi phi3 phi4_multimodal
    phimoe qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text qwen4_moe_text qwen4_text seed_oss smollm3
    solar_open stablelm starcoder2 vaultgemma
""".split()  # noqa: SIM905 (a list literal would take a line for each name)

# Fields without which transformers can't build the family's model.
NEEDED: dict[str, Json] = {
    "bamba": {"attn_layer_indices": [0]},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "solar_open": {"partial_rotary_factor": 1.0},
}
NEEDED_PARAMETERS: dict[str, Json] = {
    "ministral3": {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 2048},
}

CLASS_FIELDS = """
    hidden_size num_attention_heads num_key_value_heads head_dim max_position_embeddings
    original_max_position_embeddings qk_rope_head_dim rope_interleave rotary_dim multi_query alibi
""".split()  # noqa: SIM905 (as above)


def layers(full: str, sliding: str | None, scale_sliding: bool = False) -> Json:
    """Where a file from before `rope_parameters` keeps each layer type's base."""
    return {
        "layers": {
            "full_attention": {"theta_field": full, "scaled": True},
            "sliding_attention": {"theta_field": sliding, "scaled": scale_sliding},
        }
    }


# What the configuration classes do in code and not in fields. cases.py has cases for each.
QUIRKS: dict[str, Json] = {
    "codegen": {"defaults": {"rope_theta": 10000.0}},
    "falcon": {"names": {"num_key_value_heads": "num_kv_heads"}},
    "gemma3_text": layers("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": layers("rope_theta", "rope_local_base_freq"),
    "gemma4_text": {"defaults": {"global_head_dim": 512}},
    "gpt_neox": {"names": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}},
    "gptj": {"defaults": {"rope_theta": 10000.0}},
    "minimax_m2": {"defaults": {"rotary_dim": None}},
    "modernbert": layers("global_rope_theta", "local_rope_theta", scale_sliding=True),
    "olmo3": layers("rope_theta", None),
    "phi3": {"yarn_is_longrope": True},
    "phi4_multimodal": {"yarn_is_longrope": True},
}


def layer_types(model_type: str) -> list[str | None]:
    """The layer types with rotations of their own, or just `None`."""
    parameters = getattr(text_config({"model_type": model_type}), "rope_parameters", {})
    return [name for name, value in parameters.items() if isinstance(value, dict)] or [None]


def rope_defaults(model_type: str) -> Json:
    """What the class fills in for a file that leaves out the base, or all the parameters."""
    absent = getattr(text_config({"model_type": model_type}), "rope_parameters", None)
    if absent is None or "layers" in QUIRKS.get(model_type, {}):
        return {}
    if "rope_type" not in absent:
        return {"rope_parameters": absent}
    plain = text_config({"model_type": model_type, "rope_parameters": {"rope_type": "default"}})
    defaults = {k: v for k, v in plain.rope_parameters.items() if k != "rope_type"}
    return defaults | ({"rope_parameters": absent} if absent["rope_type"] != "default" else {})


def describe(model_type: str) -> Json:
    """The family's row: defaults from its configuration class, the rest from running it."""
    quirks = QUIRKS.get(model_type, {})
    cls = transformers.CONFIG_MAPPING[model_type]
    names = {k: v for k, v in cls.attribute_map.items() if k in CLASS_FIELDS and k != "head_dim"}
    names |= quirks.get("names", {})
    fields = {field.name: field.default for field in dataclasses.fields(cls)}
    own_names = {name: names.get(name, name) for name in CLASS_FIELDS}
    defaults = {name: fields[own] for name, own in own_names.items() if own in fields}
    defaults |= rope_defaults(model_type) | quirks.get("defaults", {})

    config = {"model_type": model_type} | NEEDED.get(model_type, {})
    layer_type = layer_types(model_type)[0]
    rotation = measure(config, layer_type)
    partial = 2 * len(rotation.frequencies) < rotation.head_dim
    if not (partial or layer_type or "qk_rope_head_dim" in defaults):
        plain = {"rope_type": "default"} | NEEDED_PARAMETERS.get(model_type, {})
        halved = measure({"partial_rotary_factor": 0.5, "rope_scaling": plain} | config)
        partial = len(halved.frequencies) < len(rotation.frequencies)

    wrapper = model_type.removesuffix("_model").removesuffix("_text")
    row: Json = {
        "model_types": sorted({model_type, wrapper}),
        "adjacent": rotation.distance == 1,
        "partial": partial,
    }
    if rotation.axes:
        row["interleaved_axes"] = rotation.axes != sorted(rotation.axes)
        model = weightless_model(text_config(config))
        defaults["mrope_section"] = model.rotary_emb.mrope_section
    if names:
        row["names"] = names
    if "layers" in quirks:
        parameters = text_config(config).rope_parameters
        row["layers"] = {
            name: layer | {"theta": parameters[name]["rope_theta"]}
            for name, layer in quirks["layers"].items()
        }
    if "yarn_is_longrope" in quirks:
        row["yarn_is_longrope"] = True
    return row | {"defaults": defaults}
