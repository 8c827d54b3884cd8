//! Files that are untidy, wrong, or leave a choice to the caller.

use kvrope::{ConfigAdvice, ConfigError, HfConfig, MAX_HEAD_SIZE, Rope, RopeMode};
use serde_json::{Value, json};

use crate::{config_error, llama, parse, refusal};

#[test]
fn untidy_files_read_as_the_clean_one() {
    let scaling = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512});
    let clean = format!("{:#}", llama(json!({"rope_theta": 50000.0, "rope_scaling": scaling})));
    let with = |fields: &str| clean.replacen('{', &format!("{{{fields},"), 1);
    let expected = Rope::from_hf_config(&clean).unwrap();
    for untidy in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace(".0", ""),
        clean.replace("50000.0", "5E+4"),
        clean.replace("64", "64.0").replace("512", "512.0"),
        clean.replace(
            r#""type""#,
            r#""rope_type": null, "beta_fast": null, "truncate": null, "type""#,
        ),
        with(r#""head_dim": null, "text_config": null, "rope_parameters": null"#),
        with(r#""partial_rotary_factor": null, "original_max_position_embeddings": null"#),
        with(r#""note": "a \"NaN\" \\", "time_step_limit": [-Infinity, Infinity, NaN]"#),
    ] {
        assert_ne!(untidy, clean);
        assert_eq!(Rope::from_hf_config(&untidy).unwrap(), expected, "{untidy}");
    }
}

#[test]
fn a_missing_field_is_named() {
    let scaled = |scaling| llama(json!({"rope_scaling": scaling}));
    for (config, name) in [
        (llama(json!({"hidden_size": null})), "hidden_size"),
        (json!({"model_type": "llama", "hidden_size": 64}), "num_attention_heads"),
        (scaled(json!({"type": "linear"})), "rope_scaling.factor"),
        (scaled(json!({"type": "yarn"})), "rope_scaling.factor"),
        (scaled(json!({"factor": 2})), "rope_scaling.rope_type"),
        (scaled(json!({"type": "llama3", "factor": 8})), "rope_scaling.low_freq_factor"),
        (
            json!({"text_config": scaled(json!({"type": "longrope", "short_factor": [1, 1, 1, 1]}))}),
            "text_config.rope_scaling.long_factor",
        ),
    ] {
        let error = refusal(&parse(&config));
        assert!(matches!(&error, ConfigError::Missing { field, .. } if field == name), "{error}");
    }
}

#[test]
fn a_bad_value_is_named() {
    let longrope = |long| json!({"type": "su", "short_factor": [1, 1, 1, 1], "long_factor": long});
    for (fields, name) in [
        (json!({"rope_theta": "1e6"}), "rope_theta"),
        (json!({"rope_theta": 0}), "rope_theta"),
        (json!({"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2}}), "rope_theta"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_attention_heads": 64}), "hidden_size"),
        (json!({"hidden_size": 4_000_000_000u32}), "hidden_size"),
        (json!({"head_dim": 7}), "head_dim"),
        (json!({"head_dim": 64.5}), "head_dim"),
        (json!({"head_dim": MAX_HEAD_SIZE + 2}), "head_dim"),
        (json!({"head_dim": 1e300}), "head_dim"),
        (json!({"model_type": "phi", "partial_rotary_factor": 1.5}), "partial_rotary_factor"),
        (json!({"model_type": "gpt_neox", "rotary_pct": 0.01}), "rotary_pct"),
        (json!({"rope_scaling": "linear"}), "rope_scaling"),
        (json!({"rope_scaling": {"type": "linear", "factor": -2}}), "rope_scaling.factor"),
        (json!({"rope_scaling": {"type": "linear", "factor": 1e-320}}), "rope_scaling"),
        (json!({"rope_scaling": longrope(json!([1, 1]))}), "rope_scaling.long_factor"),
        (json!({"rope_scaling": longrope(json!([1, 1, 0, 1]))}), "rope_scaling.long_factor[2]"),
        (json!({"rope_parameters": {"mrope_section": [1, 1, 1]}}), "rope_parameters.mrope_section"),
        (json!({"model_type": "olmo3", "rope_parameters": {"rope_theta": 5}}), "rope_parameters"),
    ] {
        let error = refusal(&parse(&llama(fields)));
        assert!(matches!(&error, ConfigError::Invalid { field, .. } if field == name), "{error}");
    }
}

#[test]
fn an_unknown_scaling_is_named() {
    let error = refusal(&parse(&llama(json!({"rope_scaling": {"type": "spiral", "factor": 2}}))));
    assert!(matches!(error, ConfigError::UnknownScaling { .. }));
    assert!(
        error
            .to_string()
            .contains(r#"`rope_scaling.type` in config.json is the unknown scaling "spiral""#)
    );
}

#[test]
fn an_unknown_family_needs_its_mode_and_has_no_defaults() {
    let bare = parse(&llama(json!({"model_type": "my_model"})));
    assert!(
        matches!(refusal(&bare), ConfigError::ModeNeeded { field, .. } if field == "model_type")
    );
    let error = refusal(&bare.mode(RopeMode::Neox));
    assert!(matches!(error, ConfigError::Missing { field, .. } if field == "rope_theta"));

    let stated =
        llama(json!({"model_type": "my_model", "rotary_emb_base": 100, "rotary_pct": 0.5}));
    let rope = parse(&stated).mode(RopeMode::Normal).rope().unwrap();
    assert_eq!(rope, Rope::from_frequencies(RopeMode::Normal, [1.0, 0.1]));
}

#[test]
fn the_caller_overrides_the_pairing() {
    let config = parse(&llama(json!({})));
    let permuted = config.clone().mode(RopeMode::Normal).rope().unwrap();
    assert_eq!(permuted.mode(), RopeMode::Normal);
    assert_eq!(permuted.frequencies(), config.rope().unwrap().frequencies());
    assert!(matches!(refusal(&config.clone().mode(RopeMode::Mrope)), ConfigError::Missing { .. }));
    assert_eq!(refusal(&config.mode(RopeMode::Vision)), ConfigError::VisionMode);
}

#[test]
fn mrope_interleaved_chooses_the_mode_unless_it_contradicts_the_family() {
    let woven = json!({"mrope_section": [2, 1, 1], "mrope_interleaved": true});
    let of = |family| parse(&llama(json!({"model_type": family, "rope_parameters": woven})));
    assert_eq!(of("qwen2").rope().unwrap().mode(), RopeMode::Imrope);
    assert!(matches!(refusal(&of("qwen2_vl")), ConfigError::ModeNeeded { .. }));
}

#[test]
fn adjacent_pairs_have_axes_only_in_a_family_that_says_how() {
    let of = |family, sizes: [u32; 3]| {
        parse(&llama(json!({"model_type": family, "rope_parameters": {"mrope_section": sizes}})))
    };
    assert!(of("glm4v", [2, 1, 1]).rope().unwrap().has_axes());
    assert!(!of("glm4v", [2, 1, 1]).mode(RopeMode::Normal).rope().unwrap().has_axes());
    for wrong in [of("glm4v", [2, 2, 1]), of("ernie4_5_vl_moe", [2, 1, 1])] {
        assert!(matches!(refusal(&wrong), ConfigError::Invalid { .. }));
    }
    let for_text = Some(RopeMode::Normal);
    assert_eq!(refusal(&of("cohere", [2, 1, 1])).advice(), Some(ConfigAdvice::Mode { for_text }));
}

#[test]
fn a_problem_names_no_rust_and_its_advice_gets_past_it() {
    let strange = llama(json!({"model_type": "my_model", "rope_theta": 9, "yarn": 1}));
    let woven =
        llama(json!({"model_type": "cohere", "rope_scaling": {"mrope_section": [2, 1, 1]}}));
    let layered = llama(json!({"model_type": "gemma3_text"}));
    let dynamic = json!({"type": "dynamic", "factor": 2});
    let skipping = llama(json!({"model_type": "smollm3", "rope_scaling": dynamic}));
    for (file, steps) in [(strange, 2), (woven, 1), (layered, 1), (skipping, 2)] {
        let mut config = parse(&file);
        for _ in 0..steps {
            let error = refusal(&config);
            assert!(error.to_string().contains("HfConfig::") && !error.problem().contains("::"));
            config = match error.advice().unwrap() {
                ConfigAdvice::Mode { for_text } => config.mode(for_text.unwrap_or(RopeMode::Neox)),
                ConfigAdvice::LayerType(known) => config.layer_type(&known[0]),
                ConfigAdvice::Layer { rotating } => config.layer(rotating),
                ConfigAdvice::SeqLen => config.seq_len(1),
                ConfigAdvice::Ignore(field) => config.ignore(field),
                other => panic!("{other:?}"),
            };
        }
        assert!(config.rope().is_ok(), "{file}");
    }
    let error = refusal(&parse(&llama(json!({"rope_theta": "9"}))));
    assert_eq!((error.problem(), error.advice()), (error.to_string(), None));
}

#[test]
fn a_layer_type_is_needed_only_where_they_differ() {
    let gemma = parse(&llama(json!({"model_type": "gemma3_text"})));
    assert_eq!(gemma.head_dim().unwrap(), 256);
    for config in [gemma.clone(), gemma.layer_type("global")] {
        let ConfigError::LayerTypeNeeded { known, .. } = refusal(&config) else { panic!() };
        assert_eq!(known, ["full_attention", "sliding_attention"]);
    }
    let uniform = parse(&llama(json!({"model_type": "olmo3"})));
    assert_eq!(uniform.rope().unwrap(), uniform.layer_type("full_attention").rope().unwrap());
}

#[test]
fn layers_without_rope_get_none() {
    let layers = json!({"sliding_attention": {"rope_theta": 100}, "full_attention": null});
    let unrotated = parse(&llama(json!({"rope_parameters": layers}))).layer_type("full_attention");
    let alibi = parse(&llama(json!({"model_type": "falcon", "alibi": true})));
    for config in [unrotated, alibi] {
        assert!(matches!(refusal(&config), ConfigError::NoRope { .. }));
    }
}

#[test]
fn limits_hold_on_both_sides() {
    let clean = llama(json!({"head_dim": MAX_HEAD_SIZE})).to_string();
    let padded = |bytes: usize| clean.clone() + &" ".repeat(bytes - clean.len());
    let widest = Rope::from_hf_config(&padded(4 << 20)).unwrap();
    assert_eq!(widest.frequencies().unwrap().len() as u64, MAX_HEAD_SIZE / 2);
    let error = config_error(HfConfig::parse(&padded((4 << 20) + 1)));
    assert!(matches!(error, ConfigError::TooLarge { .. }));

    let nested = |levels: usize| format!("{}0{}", r#"{"a":"#.repeat(levels), "}".repeat(levels));
    assert!(HfConfig::parse(&nested(127)).is_ok());
    for text in [&nested(128), &nested(100_000), "", "[]", r#"{"model_type": "#] {
        assert!(matches!(config_error(HfConfig::parse(text)), ConfigError::Syntax { .. }));
    }

    let with_layer_types = |count: usize| {
        let layers: Value = (0..count).map(|i| (i.to_string(), json!({}))).collect();
        parse(&llama(json!({"rope_parameters": layers})))
    };
    assert!(with_layer_types(64).rope().is_ok());
    assert!(matches!(refusal(&with_layer_types(65)), ConfigError::Invalid { .. }));
}
