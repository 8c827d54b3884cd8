//! One layer type's RoPE parameters, gathered from the new and the old places in the file.

use serde_json::Value;

use super::json::Field;
use super::model::Model;
use super::{ConfigError, Result};

/// Each one is evaluated when the caller names none, so a file can't be allowed any number.
const MAX_LAYER_TYPES: usize = 64;

pub(super) struct Parameters<'a> {
    pub model: &'a Model<'a>,
    /// `rope_scaling`, `rope_parameters`, or the layer type's entry in it.
    own: Field<'a>,
    /// What `own` is laid over, where a family merges `rope_scaling` into a layer type's entry.
    beneath: Option<Field<'a>>,
    /// The base, unless the parameters hold one.
    outer_theta: Field<'a>,
}

/// The object that holds the parameters. The old name wins, as in transformers.
fn source<'a>(model: &Model<'a>) -> Result<Field<'a>> {
    let scaling = model.file.get("rope_scaling");
    if scaling.optional(Field::object)?.is_some_and(|entries| !entries.is_empty()) {
        return Ok(scaling);
    }
    let parameters = model.field("rope_parameters");
    parameters.optional(Field::object)?;
    Ok(parameters)
}

/// The keys of an object that has an entry for each layer type; none for plain parameters.
fn nested_keys<'a>(field: &Field<'a>) -> Vec<&'a str> {
    let entries = field.object().into_iter().filter(|map| map.values().any(Value::is_object));
    let layers = entries.flatten().filter(|(_, value)| value.is_object() || value.is_null());
    layers.map(|(key, _)| key.as_str()).collect()
}

/// The layer types that have parameters of their own.
pub(super) fn layer_types<'a>(model: &Model<'a>) -> Result<Vec<&'a str>> {
    match model.family {
        Some(family) if !family.layers.is_empty() => {
            Ok(family.layers.keys().map(String::as_str).collect())
        }
        _ => {
            let source = source(model)?;
            let names = nested_keys(&source);
            if names.len() > MAX_LAYER_TYPES {
                return Err(source.unexpected(format!("at most {MAX_LAYER_TYPES} layer types")));
            }
            Ok(names)
        }
    }
}

impl<'a> Parameters<'a> {
    /// `model.layer_type` is set only if it is one of [`layer_types`].
    pub(super) fn new(model: &'a Model<'a>) -> Result<Self> {
        let source = source(model)?;
        let outer_theta = model.field("rope_theta");
        let Some(layer_type) = model.layer_type else {
            return Ok(Self { model, own: source, beneath: None, outer_theta });
        };
        let Some(layer) = model.family.and_then(|family| family.layers.get(layer_type)) else {
            let own = source.get(layer_type);
            if !own.is_set() {
                return Err(ConfigError::NoRope { field: own.path() });
            }
            return Ok(Self { model, own, beneath: None, outer_theta });
        };

        let is_nested = !nested_keys(&source).is_empty();
        let entries = if is_nested { source.clone() } else { model.file.get("rope_parameters") };
        if entries.is_set() && nested_keys(&entries).is_empty() {
            return Err(entries.unexpected("an object for each layer type"));
        }
        let entry = entries.get(layer_type);
        entry.optional(Field::object)?;
        let default = Field::root(&layer.theta);
        let stated = layer.theta_field.as_ref().map(|name| model.file.get(name));
        let outer_theta = stated.filter(Field::is_set).unwrap_or(default);
        Ok(if layer.scaled && !is_nested {
            Self { model, own: source, beneath: Some(entry), outer_theta }
        } else {
            Self { model, own: entry, beneath: None, outer_theta }
        })
    }

    pub(super) fn get(&self, name: &str) -> Field<'a> {
        self.beneath.iter().fold(self.own.get(name), |own, beneath| own.or(beneath.get(name)))
    }

    pub(super) fn scaling_name(&self) -> Field<'a> {
        self.own.get("rope_type").or(self.own.get("type")).or(self.get("rope_type"))
    }

    pub(super) fn theta(&self) -> Field<'a> {
        let inner = self.get("rope_theta");
        if inner.is_set() { inner } else { self.outer_theta.clone() }
    }

    /// The share of each head that rotates.
    pub(super) fn fraction(&self) -> Field<'a> {
        self.get("partial_rotary_factor").or(self.model.field("partial_rotary_factor"))
    }

    /// The longest context of the scaled model.
    pub(super) fn context(&self) -> Result<f64> {
        self.model.field("max_position_embeddings").length()
    }

    /// The longest context before scaling. Phi-3 keeps it outside the parameters, where it wins.
    pub(super) fn original_context(&self) -> Result<f64> {
        const NAME: &str = "original_max_position_embeddings";
        let outer = self.model.field(NAME);
        if outer.is_set() && self.model.layer_type.is_none() {
            return outer.length();
        }
        self.get(NAME).or(self.model.field("max_position_embeddings")).length()
    }

    /// The error for parameters that are each in range, but together give no finite rotation.
    pub(super) fn not_finite(&self) -> ConfigError {
        self.own.clone().or(self.theta()).unexpected("values that give finite frequencies")
    }
}
