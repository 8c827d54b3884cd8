//! The families whose code isn't in transformers, against the formulas in that code.

use kvrope::RopeMode::{self, Neox, Normal};
use kvrope::{ConfigError, HfConfig, Rope};
use serde_json::{Value, json};

use crate::{config_error, llama, parse, refusal};

/// Eight heads of eight elements.
fn family(name: &str, mut fields: Value) -> HfConfig {
    fields["model_type"] = json!(name);
    parse(&llama(fields))
}

#[track_caller]
fn assert_rotates(config: &HfConfig, expected: &Rope) {
    let rope = config.rope().unwrap();
    assert_eq!((rope.mode(), rope.span()), (expected.mode(), expected.span()));
    assert_eq!(rope.magnitude(), expected.magnitude());
    let (ours, theirs) = (rope.frequencies().unwrap(), expected.frequencies().unwrap());
    assert!(ours.iter().zip(&theirs).all(|(a, b)| (a / b - 1.0).abs() < 1e-12), "{ours:?}");
}

/// NTK scaling of a whole head.
fn stretched(stretch: f64) -> Rope {
    Rope::new(Neox, 8, 1e4 * stretch.powf(8.0 / 6.0))
}

#[test]
fn each_family_finds_its_base_and_its_pairs() {
    let rows: [(_, _, RopeMode, u32, f64); 12] = [
        ("baichuan", json!({"max_position_embeddings": 4096}), Neox, 8, 1e4),
        ("chatglm", json!({}), Normal, 64, 1e4),
        ("chatglm", json!({"kv_channels": 16, "rope_ratio": 500}), Normal, 8, 5e6),
        ("chatglm", json!({"original_rope": false}), Neox, 64, 1e4),
        ("deepseek_vl_v2", json!({"use_mla": false, "qk_rope_head_dim": 0}), Neox, 8, 1e4),
        ("hunyuan", json!({"attention_head_dim": 16}), Neox, 16, 1e4),
        ("internlm", json!({"rotary": {"base": 500, "type": "origin"}}), Neox, 8, 500.0),
        ("kimi_k2", json!({"rope_theta": 5e4}), Normal, 64, 5e4),
        ("minimax_text_01", json!({"rotary_dim": 4, "rope_theta": 1e7}), Neox, 4, 1e7),
        ("molmo", json!({"rope_impl": "interleave"}), Normal, 8, 1e4),
        ("phi-msft", json!({"n_embd": 160, "n_head": 2}), Neox, 32, 1e4),
        (
            "qwen",
            json!({"rotary_pct": 0.5, "rotary_emb_base": 1e6, "seq_length": 8}),
            Neox,
            64,
            1e6,
        ),
    ];
    for (name, fields, mode, dims, base) in rows {
        assert_rotates(&family(name, fields).seq_len(1), &Rope::new(mode, dims, base));
    }
}

#[test]
fn some_scale_their_positions() {
    let chatglm2 = family("chatglm", json!({"rope_ratio": 16, "seq_length": 32768}));
    assert_rotates(&chatglm2, &Rope::new(Normal, 64, 1e4).freq_scale(1.0 / 16.0));
    let phi = family("phi3small", json!({"rope_embedding_base": 100, "rope_position_scale": 0.5}));
    assert_rotates(&phi, &Rope::new(Neox, 8, 100.0).freq_scale(0.5));
}

#[test]
fn qwen_stretches_in_steps_and_internlm_smoothly() {
    let qwen =
        |on| family("qwen", json!({"kv_channels": 8, "seq_length": 64, "use_dynamic_ntk": on}));
    for (tokens, stretch) in [(1, 1.0), (64, 1.0), (65, 3.0), (128, 3.0), (129, 7.0), (512, 15.0)] {
        assert_rotates(&qwen(true).seq_len(tokens), &stretched(stretch));
        assert_rotates(&qwen(false).seq_len(tokens), &stretched(1.0));
    }
    let internlm = family("internlm", json!({"rotary": {"base": 10000, "type": "dynamic"}}));
    assert_rotates(&internlm.seq_len(5 * 2048), &stretched(5.0));
}

#[test]
fn key_heads_come_from_each_familys_own_fields() {
    let blocks = |groups: [Option<u32>; 3]| {
        let blocks = groups.map(|heads| json!({"attention": {"n_heads_in_group": heads}}));
        family("nemotron-nas", json!({"block_configs": blocks, "num_key_value_heads": null}))
    };
    let chatglm =
        |on| family("chatglm", json!({"multi_query_attention": on, "multi_query_group_num": 2}));
    let mimo = family("mimo_v2_flash", json!({"swa_num_key_value_heads": 1}));
    for (config, kv_heads) in [
        (blocks([None, Some(4), Some(4)]), 2),
        (family("deci", json!({"num_key_value_heads_per_layer": [4, 4]})), 4),
        (chatglm(true), 2),
        (chatglm(false), 8),
        (mimo.layer_type("sliding_attention"), 1),
    ] {
        assert_eq!(config.kv_heads().unwrap(), kv_heads);
    }
    let error = config_error(blocks([None, Some(4), Some(8)]).kv_heads());
    assert!(matches!(error, ConfigError::Invalid { field, .. } if field == "block_configs"));
}

#[test]
fn the_language_model_is_found_however_deep() {
    let inner = llama(json!({"rope_theta": 77}));
    let outer =
        json!({"model_type": "x", "thinker_config": {"language_config": {"llm_config": inner}}});
    assert_rotates(&parse(&outer), &Rope::new(Neox, 8, 77.0));
    let decoder = json!({"model_type": "t5gemma", "decoder": {"head_dim": 4}});
    assert_rotates(&parse(&decoder), &Rope::new(Neox, 4, 1e4));
    let no_wrapper = family("llama", json!({"decoder": {"head_dim": 4}}));
    assert_rotates(&no_wrapper, &Rope::new(Neox, 8, 1e4));
    let unnamed = json!({"model_type": "kimi_k25", "text_config": {"rope_theta": 5e4}});
    assert_rotates(&parse(&unnamed), &Rope::new(Normal, 64, 5e4));
}

#[test]
fn what_the_file_leaves_open_is_refused() {
    let first_chatglm = family("chatglm", json!({"position_encoding_2d": true}));
    assert!(matches!(refusal(&first_chatglm), ConfigError::Unsupported { .. }));
    let several = family("blt", json!({"decoder_config": llama(json!({}))}));
    assert!(matches!(refusal(&several), ConfigError::Unsupported { .. }));
    let error = refusal(&family("minicpmv", json!({})));
    assert!(matches!(error, ConfigError::Missing { field, .. } if field == "rope_theta"));
    let error =
        config_error(Rope::from_hf_config(r#"{"model_type": "chatglm", "rope_ratio": "2"}"#));
    assert!(matches!(error, ConfigError::Invalid { field, .. } if field == "rope_ratio"));
}
