//! Every family of transformers, against what its attention layer did.

use kvrope::{ApplyRope, ConfigAdvice, ConfigError, Device, Error, HfConfig, Rope, RopeMode};
use serde::Deserialize;
use serde_json::Value;

use crate::{parse, refusal};

/// What one attention layer did in transformers; written by `generate.py`.
#[derive(Clone, Deserialize)]
struct Measured {
    name: String,
    config: Value,
    /// The same model, as transformers saves it.
    saved: Option<Value>,
    layer_type: Option<String>,
    seq_len: Option<u64>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    latent_dim: Option<usize>,
    #[serde(default)]
    values_are_keys: bool,
    #[serde(default)]
    norm_adds_one: bool,
    magnitude: f64,
    offset: u64,
    /// Between the two elements of a pair.
    distance: usize,
    /// How many pairs turn. `frequencies` has every `step`-th of them.
    turning: usize,
    step: usize,
    frequencies: Vec<f64>,
    /// Each pair's position axis, where there are several. Empty if the axes split pairs.
    axes: Option<Vec<usize>>,
}

impl Measured {
    fn all() -> impl Iterator<Item = Self> {
        let lines = include_str!("expected.jsonl").lines();
        lines.flat_map(|line| {
            let case: Self = serde_json::from_str(line).unwrap();
            let name = format!("{}/saved", case.name);
            let saved = case.saved.clone().map(|config| Self { name, config, ..case.clone() });
            [case].into_iter().chain(saved)
        })
    }

    fn config(&self) -> HfConfig {
        let mut config = parse(&self.config);
        if let Some(layer_type) = &self.layer_type {
            config = config.layer_type(layer_type);
        }
        // Without a length, transformers starts from the short context.
        config.seq_len(self.seq_len.unwrap_or(1))
    }
}

#[test]
fn sizes_equal_those_of_transformers() {
    for case in Measured::all() {
        let (config, name) = (case.config(), &case.name);
        let sizes = [config.heads(), config.kv_heads(), config.head_dim(), config.value_dim()];
        let sizes = sizes.map(|size| size.unwrap_or_else(|error| panic!("{name}: {error}")));
        assert_eq!(sizes, [case.heads, case.kv_heads, case.head_dim, case.value_dim], "{name}");
        assert_eq!(config.latent_dim().unwrap(), case.latent_dim, "{name}");
        assert_eq!(config.values_are_keys().unwrap(), case.values_are_keys, "{name}");
        assert_eq!(config.norm_adds_one().unwrap(), case.norm_adds_one, "{name}");
    }
}

#[test]
fn rotations_equal_those_of_transformers() {
    for case in Measured::all() {
        let name = format!("{} {:?} {:?}", case.name, case.layer_type, case.seq_len);
        let mut config = case.config();
        let mut axes = case.axes.as_deref();
        if case.name.starts_with("mistral_large4") {
            // The generator's model has the weights that leave the frequencies as they are.
            assert!(matches!(refusal(&config), ConfigError::Unsupported { .. }), "{name}");
            config = config.ignore("model_type");
        }
        if axes.take_if(|axes| axes.is_empty()).is_some() {
            let Some(ConfigAdvice::Mode { for_text: Some(mode) }) = refusal(&config).advice()
            else {
                panic!("{name} names no mode for text")
            };
            config = config.mode(mode);
        }
        // The generator measures a layer that rotates.
        if let Err(Error::Config(error)) = config.rope() {
            config = match error.advice() {
                Some(ConfigAdvice::Layer { rotating }) => config.layer(rotating),
                Some(ConfigAdvice::LayerType([only])) => config.layer_type(only),
                _ => config,
            };
        }
        let rope = config.rope().unwrap_or_else(|error| panic!("{name}: {error}"));

        let frequencies = rope.frequencies().unwrap();
        let distance = if rope.mode() == RopeMode::Normal { 1 } else { frequencies.len() };
        assert_eq!((rope.span().start, distance), (case.offset, case.distance), "{name}");
        assert_eq!(frequencies.iter().filter(|&&f| f != 0.0).count(), case.turning, "{name}");
        for (ours, theirs) in frequencies.iter().step_by(case.step).zip(&case.frequencies) {
            assert!(
                (ours - theirs).abs() < 1e-9 * theirs.abs() + 1e-14,
                "{name}: {ours} ≠ {theirs}"
            );
        }
        assert!((rope.magnitude() - case.magnitude).abs() < 1e-12, "{name}");
        match axes {
            Some(axes) => assert_eq!(position_axes(&rope), axes, "{name}"),
            None => assert!(!rope.has_axes(), "{name}"),
        }
    }
}

/// Finds the axis that turns each pair, by rotating three tokens that each move along one.
fn position_axes(rope: &Rope) -> Vec<usize> {
    let device = Device::cpu();
    let pairs = rope.frequencies().unwrap().len();
    let ones = vec![1.0_f32; 3 * 2 * pairs];
    let heads = device.tensor(&ones, &[3, 1, 2 * pairs as u64]).unwrap();
    let far = 1 << 20;
    let positions = device.tensor(&[far, 0, 0, 0, far, 0, 0, 0, far], &[3, 3]).unwrap();
    let table = device.rope(&rope.clone().attn_factor(1.0).offset(0)).unwrap();
    device.run(&ApplyRope::new(&heads, &positions, &heads, &table)).unwrap();
    let turned = heads.to_vec::<f32>().unwrap();
    let axis = |first| turned.chunks(2 * pairs).position(|token| token[first] != 1.0).unwrap();
    let step = if rope.mode() == RopeMode::Normal { 2 } else { 1 };
    (0..pairs).map(|pair| axis(step * pair)).collect()
}
