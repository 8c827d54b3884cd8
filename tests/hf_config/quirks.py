"""What transformers does in code and not in fields, in the words of src/rope/hf/family.rs."""

from probe import Json

FULL, SLIDING = "full_attention", "sliding_attention"
BOTH_TYPES: Json = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}

# Fields without which transformers can't build the family's model, or gives it no RoPE.
NEEDED: dict[str, Json] = {
    "bamba": {"attn_layer_indices": [0]},
    "chameleon": {"vocabulary_map": {}},
    "cohere_compass_text": BOTH_TYPES
    | {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 5e4}, FULL: None}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8}},
    "deepseek_ocr2_text": {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]},
    "deepseek_v4": {"num_hidden_layers": 2, "compress_ratios": [0, 4]},
    "diffusion_gemma_text": {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "position_embedding_type": "rotary"},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "granitemoehybrid": {
        "position_embedding_type": "rope",
        "num_hidden_layers": 1,
        "layer_types": ["attention"],
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_scaling": {"mrope_section": [24, 20, 20]}},
    "laguna": BOTH_TYPES,
    "lfm2_moe": {"num_hidden_layers": 1, "layer_types": [FULL]},
    "mellum": BOTH_TYPES,
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "indexer_n_heads": 1,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 1,
    },
    "solar_open": {"partial_rotary_factor": 1.0},
    "t5_gemma_module": {"dropout_rate": 0.0, "is_decoder": False},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "zamba2": {"use_mem_rope": True},
    "zaya": {
        "num_hidden_layers": 2,
        "layer_types": ["hybrid", "hybrid_sliding"],
        "sliding_window": 8,
    },
}
QUERY_SCALING = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 2048}
NEEDED_PARAMETERS: dict[str, Json] = {
    "cosmos3_edge_text": {"mrope_section": [24, 20, 20]},
    "ministral3": QUERY_SCALING,
    "mistral4": QUERY_SCALING,
}


def layer(theta: list[str], default: float, scaled: bool, **defaults: float) -> Json:
    """A layer type whose base a file without `rope_parameters` keeps in one of these fields."""
    names = {"rope_theta": theta}
    return {"scaled": scaled, "names": names, "defaults": {"rope_theta": default} | defaults}


def sliding_sizes(entry: Json, **defaults: int) -> Json:
    """The layer type, with sizes of its own under names that start with `swa_`."""
    names = {name: [f"swa_{name}"] for name in defaults}
    return entry | {"names": entry["names"] | names, "defaults": entry["defaults"] | defaults}


def only_when(field: str, value: object) -> Json:
    return {"no_rope": True, "variants": [{"when": {field: value}, "no_rope": False}]}


def global_layers(kv_heads: list[str] | None = None, **defaults: int) -> Json:
    """Gemma 4's full layers have wider heads, and may have fewer."""
    names = {"head_dim": ["global_head_dim"]} | (
        {"num_key_value_heads": kv_heads} if kv_heads else {}
    )
    return {"layers": {FULL: {"names": names, "defaults": {"head_dim": 512} | defaults}}}


def skipping(rule: Json, period: int | None, field: str | None = None, **defaults: int) -> Json:
    """Without the rule's list, every n-th layer has no RoPE, where n is `field` or `period`."""
    names = {"skip_period": [field] if field else []} if period else {}
    pattern = {"skip_period": period} if period else {}
    return {"skipping": rule, "names": names, "defaults": pattern | defaults}


ONLY_SLIDING: Json = {"list": "layer_types", "keeps": SLIDING}
UNLESS_NO_WINDOW = {"variants": [{"when": {"sliding_window": None}, "skipping": None}]}
NONE_WITHOUT_WINDOW = {"variants": [{"when": {"sliding_window": None}, "no_rope": True}]}
EXAONE4 = skipping(ONLY_SLIDING, 4, "sliding_window_pattern") | UNLESS_NO_WINDOW
LLAMA4 = skipping({"list": "no_rope_layers"}, 4, "no_rope_layer_interval")
MUSE: Json = {"list": "layer_rope_theta", "from_last": True}
GLOBAL_HEADS = ["num_global_key_value_heads", "num_key_value_heads"]
GEMMA3 = {
    "layers": {
        FULL: layer(["rope_theta"], 1e6, True),
        SLIDING: layer(["rope_local_base_freq"], 1e4, False),
    }
}
GEMMA4 = global_layers() | {
    "variants": [{"when": {"attention_k_eq_v": True}} | global_layers(GLOBAL_HEADS)]
}
MODERNBERT = {
    "layers": {
        FULL: layer(["global_rope_theta"], 160000.0, True),
        SLIDING: layer(["local_rope_theta"], 1e4, True),
    }
}
NEOX = {"names": {"rope_theta": ["rotary_emb_base"], "partial_rotary_factor": ["rotary_pct"]}}
GPTJ = {"defaults": {"rope_theta": 10000.0}}
PHI3 = {"scalings": {"yarn": "longrope"}}
GRANITE_SWA = {
    "skipping": {"list": "layer_rope_theta"},
    "names": {"layer_theta": ["layer_rope_theta.#"]},
}
DERIVED_HEAD: Json = {"names": {"head_dim": []}}
LISTED_THETA = ["rope_theta.#", "rope_theta"]
ANY_THETA = ["rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta"]
MIMO_SLIDING = layer(["swa_rope_theta"], 1e4, True)
MIMO_SLIDING["names"] |= {
    name: [f"swa_{name}", name] for name in ("num_attention_heads", "head_dim", "v_head_dim")
} | {"num_key_value_heads": ["swa_num_key_value_heads", "num_key_value_heads*2"]}
STEP_SLIDING = layer(LISTED_THETA, 1e4, False)
STEP_SLIDING["names"]["num_attention_heads"] = [
    "num_sliding_attention_heads",
    "attention_other_setting.num_attention_heads",
    "num_attention_heads",
]

QUIRKS: dict[str, Json] = {
    "afmoe": skipping(ONLY_SLIDING, 4, "global_attn_every_n_layers"),
    "codegen": GPTJ,
    "cohere2": skipping(ONLY_SLIDING, 4, "sliding_window_pattern") | NONE_WITHOUT_WINDOW,
    "cohere2_moe": skipping(ONLY_SLIDING | {"dense_rotate": True}, None),
    "cohere_compass_text": DERIVED_HEAD,
    "dbrx": {
        "names": {
            "num_key_value_heads": ["attn_config.kv_n_heads"],
            "rope_theta": ["rope_theta", "attn_config.rope_theta"],
        },
        "defaults": {"num_key_value_heads": 1},
    },
    "deepseek_ocr2_text": DERIVED_HEAD,
    "deepseek_v2": {"variants": [{"when": {"use_mla": False}, "like": "llama"}]},
    "deepseek_v4": {
        "flat_parameters": True,
        "names": {"rotary_dim": ["qk_rope_head_dim"], "num_key_value_heads": []},
        "defaults": {"partial_rotary_factor": 0.125, "scaling.attention_factor": 1.0},
        "layers": {
            "main": layer(["rope_theta"], 1e4, False),
            "compress": layer(["compress_rope_theta"], 160000.0, True),
        },
    },
    "diffusion_gemma_text": global_layers(GLOBAL_HEADS)
    | {
        "variants": [{"when": {"attention_k_eq_v": False}} | global_layers(["num_key_value_heads"])]
    },
    "dots3_note_text": {
        "layers": {
            FULL: layer(["rope_theta"], 8e7, True),
            "indexed_attention": layer(["rope_theta"], 8e7, True),
            SLIDING: sliding_sizes(
                layer(["swa_rope_theta"], 5e4, True),
                num_attention_heads=64,
                kv_lora_rank=1024,
                qk_rope_head_dim=64,
                v_head_dim=128,
            ),
        },
        "variants": [
            {"when": {"rope_scaling": "*"}, "layers": {SLIDING: layer(["rope_theta"], 8e7, True)}}
        ],
    },
    "embedding_gemma2_text": global_layers(GLOBAL_HEADS[:1], num_key_value_heads=1),
    "esm": only_when("position_embedding_type", "rotary"),
    "exaone4": EXAONE4,
    "exaone_moe": EXAONE4,
    "falcon": {
        "names": {"num_key_value_heads": ["num_kv_heads"]},
        "variants": [{"when": {"alibi": True}, "no_rope": True}],
    },
    "flint": skipping(ONLY_SLIDING, None) | NONE_WITHOUT_WINDOW,
    "gemma3_text": GEMMA3,
    "gemma3n_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "gpt_neox": NEOX,
    "gpt_neox_japanese": NEOX,
    "gptj": GPTJ,
    "granite_swa": GRANITE_SWA,
    "granitemoe_swa": GRANITE_SWA,
    "granitemoehybrid": only_when("position_embedding_type", "rope"),
    "hunyuan_vl_text": {"scalings": {"xdrope": "dynamic"}},
    "jetmoe": {
        "names": {
            "num_attention_heads": [
                "num_attention_heads",
                "num_key_value_heads*num_experts_per_tok",
            ]
        },
        "defaults": {"num_experts_per_tok": 2},
    },
    "kolibri1": skipping(ONLY_SLIDING, 5) | UNLESS_NO_WINDOW,
    "kolibri1_1": skipping(ONLY_SLIDING, 5),
    "laguna": {
        "names": {"num_attention_heads": ["num_attention_heads_per_layer.#", "num_attention_heads"]}
    },
    "lara_mini": skipping(ONLY_SLIDING, None),
    "llama4_text": LLAMA4,
    "mimo_v2_flash": {
        "defaults": {"partial_rotary_factor": 0.334},
        "layers": {FULL: layer(["rope_theta"], 5e6, True), SLIDING: MIMO_SLIDING},
    },
    "minicpm3": {"names": {"v_head_dim": ["v_head_dim", "hidden_size/num_attention_heads"]}},
    "minimax_m2": {"defaults": {"rotary_dim": None}},
    "minimax_m3_vl_text": {"names": {"rotary_dim": []}, "defaults": {"rotary_dim": None}},
    "mistral_large4_text": LLAMA4
    | {"unsupported": "names a family whose weights hold a factor for each frequency"},
    "modernbert": MODERNBERT,
    "modernbert-decoder": MODERNBERT,
    "molmo2_text": {
        "variants": [
            {
                "when": {"rope_scaling_layers": "*"},
                "flat_parameters": True,
                "layers": {
                    "scaled": {"scaled": True, "names": {"rope_theta": ANY_THETA}},
                    "unscaled": {"scaled": False, "names": {"rope_theta": ANY_THETA}},
                },
            }
        ]
    },
    "muse_glimmer_text": skipping(MUSE, 4, num_hidden_layers=52),
    "muse_spark_text": skipping(MUSE, 4, num_hidden_layers=62),
    "neomme": {
        "names": {"partial_rotary_factor": []},
        "layers": {
            FULL: layer(["rope_theta"], 1e6, False, partial_rotary_factor=0.25),
            SLIDING: layer(["rope_theta"], 1e4, False),
        },
    },
    "olmo3": {"layers": {FULL: layer(["rope_theta"], 5e5, True), SLIDING: layer([], 5e5, False)}},
    # A null base, which in other families is an absent one, switches RoPE off.
    "olmo_hybrid": {
        "variants": [
            {"when": {field: None}, "no_rope": True}
            for field in ("rope_theta", "rope_parameters.rope_theta")
        ]
    },
    "phi3": PHI3,
    "phi4_multimodal": PHI3,
    "recurrent_gemma": DERIVED_HEAD,
    "sarvam_mla": {"scalings": {"deepseek_yarn": "yarn"}},
    "smollm3": LLAMA4,
    "step3p5": {
        "names": {"partial_rotary_factor": ["partial_rotary_factors.#"]},
        "layers": {FULL: layer(LISTED_THETA, 1e4, True), SLIDING: STEP_SLIDING},
    },
    "t5gemma2_text": GEMMA3,
    "ultrabert": {
        "layers": {
            FULL: layer(["rope_theta.#"], 2560000.0, False),
            SLIDING: layer(["rope_theta.#"], 1e4, False),
        }
    },
    "unlimited_ocr_text": DERIVED_HEAD,
    "zamba2": only_when("use_mem_rope", True)
    | {"names": {"head_dim": ["head_dim", "hidden_size*2/num_attention_heads"]}},
}
