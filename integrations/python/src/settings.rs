//! Python's `Rope` and `Stages`. Each travels as a *spec*, a string of JSON, since an operation's
//! schema takes strings and no objects.

use kvrope::{ConfigAdvice, ConfigError, Device, Error, HfConfig, Rope, Stages, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{OrRaise, refuse};
use crate::memo::Memo;

pub fn from_json<T: DeserializeOwned>(class: &str, spec: &str) -> PyResult<T> {
    serde_json::from_str(spec).map_err(|error| PyTypeError::new_err(format!("`{class}`: {error}")))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum RopeSpec {
    Config {
        json: String,
        mode: Option<String>,
        layer_type: Option<String>,
        layer: Option<usize>,
        seq_len: Option<u64>,
    },
    Given {
        dims: u32,
        base: f64,
        mode: String,
        offset: u32,
        inverse: bool,
        frequencies: Option<Vec<f64>>,
        magnitude: Option<f64>,
        sections: Option<[u32; 4]>,
        axes: Option<Vec<u8>>,
    },
}

/// Applies a builder's method if its argument was given.
pub fn with<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl RopeSpec {
    fn build(self) -> kvrope::Result<Rope> {
        match self {
            Self::Config { json, mode, layer_type, layer, seq_len } => {
                let mode = mode.as_deref().map(str::parse).transpose()?;
                let config = with(HfConfig::parse(&json)?, mode, HfConfig::mode);
                let config = with(config, layer_type, HfConfig::layer_type);
                with(with(config, layer, HfConfig::layer), seq_len, HfConfig::seq_len).rope()
            }
            Self::Given {
                dims,
                base,
                mode,
                offset,
                inverse,
                frequencies,
                magnitude,
                sections,
                axes,
            } => {
                let rope = match frequencies {
                    Some(given) => Rope::from_frequencies(mode.parse()?, given).dims(dims),
                    None => Rope::new(mode.parse()?, dims, base),
                };
                let rope = with(rope.offset(offset).inverse(inverse), magnitude, Rope::attn_factor);
                Ok(with(with(rope, sections, Rope::sections), axes, Rope::axes))
            }
        }
    }
}

pub fn parse_rope(spec: &str) -> PyResult<Rope> {
    let rope = from_json::<RopeSpec>("rope", spec)?.build();
    if let Err(Error::Config(error)) = &rope {
        let advice = match error.advice() {
            Some(ConfigAdvice::SeqLen) => "pass the most tokens that it will have as `seq_len`",
            Some(ConfigAdvice::Layer { .. }) => "ask for each layer's with `Rope.for_layers`",
            _ => return rope.or_raise(&[]),
        };
        refuse!("{}; {advice}", error.problem());
    }
    rope.or_raise(&[])
}

/// Whether this is the config of a layer that rotates nothing.
#[pyfunction]
pub fn lacks_rope(spec: &str) -> PyResult<bool> {
    let rope = from_json::<RopeSpec>("rope", spec)?.build();
    Ok(matches!(rope, Err(Error::Config(ConfigError::NoRope { .. }))))
}

#[pyfunction]
pub fn check_rope(spec: &str) -> PyResult<()> {
    Device::reference().rope(&parse_rope(spec)?).map(drop).or_raise(&[])
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StagesSpec {
    rms_norm: Option<f32>,
    layer_norm: Option<f32>,
    weight_offset: Option<f32>,
    norm_after_rope: bool,
    position_scale: Option<(f32, u32, u32)>,
    hadamard: Option<u32>,
}

impl StagesSpec {
    pub fn get(spec: &str) -> PyResult<Self> {
        static SPECS: Memo<StagesSpec> = Memo::new();
        SPECS.get(spec, || from_json("stages", spec))
    }
}

#[pyfunction]
pub fn check_stages(spec: &str) -> PyResult<()> {
    StagesSpec::get(spec).map(drop)
}

/// One lane's stages, with the tensors that they borrow.
pub struct LaneStages {
    pub spec: Option<StagesSpec>,
    pub weight: Option<Tensor<'static>>,
    pub bias: Option<Tensor<'static>>,
}

impl LaneStages {
    pub fn get(&self) -> Stages<'_, 'static> {
        let (spec, mut stages) = (self.spec.unwrap_or_default(), Stages::new());
        if let Some((beta, period, shift)) = spec.position_scale {
            stages = stages.scale_by_position(beta, period, shift);
        }
        stages.norm = spec.layer_norm.or(spec.rms_norm);
        stages.layer_norm = spec.layer_norm.is_some();
        stages.norm_weight = self.weight.as_ref();
        stages.norm_weight_offset = spec.weight_offset;
        stages.norm_bias = self.bias.as_ref();
        stages.norm_after_rope = spec.norm_after_rope;
        stages.hadamard = spec.hadamard;
        stages
    }
}
