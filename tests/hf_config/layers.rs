//! What the file can't know: which layer is meant, and how long the sequence is.

use kvrope::ConfigError;
use serde_json::{Value, json};

use crate::{llama, parse, refusal};

const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";

fn family(name: &str, mut fields: Value) -> Value {
    fields["model_type"] = name.into();
    llama(fields)
}

/// A letter for each layer: `r` if it rotates, and `-` if it has no RoPE.
fn pattern(file: &Value, layers: usize) -> String {
    let letter = |layer| match parse(file).layer(layer).rope() {
        Ok(_) => 'r',
        Err(kvrope::Error::Config(ConfigError::NoRope { .. })) => '-',
        Err(error) => panic!("layer {layer} of {file}: {error}"),
    };
    (0..layers).map(letter).collect()
}

#[test]
fn global_layers_have_no_rope_in_these_families() {
    for name in "afmoe cohere2 exaone4 exaone_moe flint kolibri1 kolibri1_1 lara_mini".split(' ') {
        let listed = family(name, json!({"layer_types": [FULL, SLIDING, FULL]}));
        assert_eq!(pattern(&listed, 3), "-r-", "{name}");
        assert!(matches!(refusal(&parse(&listed)), ConfigError::LayerNeeded { rotating: 1, .. }));
        for file in [listed, family(name, json!({}))] {
            let error = refusal(&parse(&file).layer_type(FULL));
            assert!(matches!(error, ConfigError::NoRope { .. }), "{name}: {error}");
            assert!(parse(&file).layer_type(SLIDING).rope().is_ok(), "{name}");
        }
    }
}

#[test]
fn each_layer_answers_as_in_transformers() {
    let all_full = [FULL; 3];
    for (name, fields, expected) in [
        ("llama4_text", json!({"no_rope_layers": []}), "rrr-rrr-"),
        ("smollm3", json!({"no_rope_layer_interval": 3}), "rr-rr-"),
        ("smollm3", json!({"no_rope_layers": [1, 0, 1], "layer_types": all_full}), "r-r"),
        ("muse_glimmer_text", json!({"layer_rope_theta": [0, 5e5, 5e5, 0]}), "-rr-"),
        ("muse_spark_text", json!({"num_hidden_layers": 6}), "r-rrr-"),
        ("granite_swa", json!({"layer_rope_theta": [0, 1e4, 1e4]}), "-rr"),
        ("afmoe", json!({"global_attn_every_n_layers": 2}), "r-r-"),
        ("cohere2", json!({"sliding_window_pattern": 3}), "rr-rr-"),
        ("cohere2_moe", json!({"layer_types": all_full, "first_k_dense_replace": 1}), "r--"),
        ("kolibri1", json!({}), "rrrr-r"),
        ("exaone4", json!({"layer_types": all_full, "sliding_window": null}), "rrr"),
        ("qwen3_next", json!({"layer_types": ["linear_attention", FULL]}), "-r"),
    ] {
        assert_eq!(pattern(&family(name, fields), expected.len()), expected, "{name}");
    }
}

#[test]
fn a_type_whose_layers_differ_asks_for_the_layer() {
    let file = family("smollm3", json!({"no_rope_layers": [0, 1], "layer_types": [FULL, FULL]}));
    let error = refusal(&parse(&file).layer_type(FULL));
    assert!(matches!(error, ConfigError::LayerNeeded { rotating: 1, .. }), "{error}");
    assert!(refusal(&parse(&file).layer(2)).to_string().contains("num_hidden_layers"));
}

#[test]
fn a_layer_has_the_rotation_of_its_type() {
    let config = parse(&family("gemma3_text", json!({"layer_types": [SLIDING, FULL]})));
    let by_number = [0, 1].map(|layer| config.clone().layer(layer).rope().unwrap());
    assert_eq!(
        by_number,
        [SLIDING, FULL].map(|name| config.clone().layer_type(name).rope().unwrap())
    );
    assert_ne!(by_number[0], by_number[1]);
}

#[test]
fn a_scaling_that_follows_the_length_needs_one() {
    let longrope = |long: f64| json!({"type": "longrope", "short_factor": vec![1; 4], "long_factor": vec![long; 4]});
    for (scaling, needs_length) in [
        (longrope(8.0), true),
        (json!({"type": "dynamic", "factor": 2}), true),
        (longrope(1.0), false),
        (json!({"type": "dynamic", "alpha": 1000}), false),
    ] {
        let config = parse(&llama(json!({"rope_scaling": scaling})));
        let [short, long] = [1, 5000].map(|tokens| config.clone().seq_len(tokens).rope().unwrap());
        assert_eq!(short != long, needs_length, "{scaling}");
        match needs_length {
            true => assert_eq!(refusal(&config), ConfigError::SeqLenNeeded),
            false => assert_eq!(config.rope().unwrap(), short),
        }
    }
}
