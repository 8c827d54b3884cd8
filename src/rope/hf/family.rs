//! What a `config.json` leaves unsaid, because transformers has it in the model's code.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// One family a line, measured on transformers by `tests/hf_config/generate.py`.
const FAMILIES: &str = include_str!("families.jsonl");

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Family {
    /// The language model's `model_type`, and that of the multimodal model built around it.
    model_types: Vec<String>,
    /// Whether a pair is two neighbours, rather than one element from each half.
    pub adjacent: bool,
    /// Whether `partial_rotary_factor` also counts when there is no scaling.
    pub partial: bool,
    /// For positions with three axes, whether the axes take turns rather than a section each.
    pub interleaved_axes: Option<bool>,
    /// The family's own names for the usual fields.
    #[serde(default)]
    pub names: BTreeMap<String, String>,
    /// Layer types that differ even in a file from before `rope_parameters`.
    #[serde(default)]
    pub layers: BTreeMap<String, LayerType>,
    /// Phi-3's first files called LongRoPE "yarn".
    #[serde(default)]
    pub yarn_is_longrope: bool,
    /// Values for the fields that the file leaves out, under their usual names. Null marks a field
    /// that the family reads but has no default for.
    pub defaults: Value,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LayerType {
    /// The field that holds this layer type's base.
    pub theta_field: Option<String>,
    /// The base if no field does.
    pub theta: Value,
    /// Whether `rope_scaling` applies to this layer type.
    pub scaled: bool,
}

impl Family {
    pub(super) fn find(model_type: &str) -> Option<Self> {
        FAMILIES
            .lines()
            .filter(|line| line.contains(model_type))
            .filter_map(|line| serde_json::from_str::<Self>(line).ok())
            .find(|family| family.model_types.iter().any(|name| name == model_type))
    }
}
