//! The layers that go without RoPE, in a model whose other layers have it.

use serde::Deserialize;

use super::field::Field;
use super::model::Model;
use super::{ConfigError, Result};

/// Each layer is looked at when the caller names none, so a file can't be allowed any number.
pub(super) const MAX_LAYERS: u32 = 1 << 16;
/// Hybrid models list these among their layer types, and they have no keys to rotate.
const WITHOUT_KEYS: [&str; 3] = ["linear_attention", "mamba", "conv"];

/// How a family says which layers rotate.
///
/// Where the file has no list, every n-th layer goes without, and n is the family's `skip_period`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Skipping {
    /// The field with an entry for each layer.
    pub list: String,
    /// The entry of a layer that rotates. Without it, that is any but 0.
    keeps: Option<String>,
    /// Whether the period counts back from the last layer, which goes without.
    from_last: bool,
    /// Whether the layers with a dense MLP rotate too.
    dense_rotate: bool,
}

/// Refuses a choice of layers unless all of them rotate.
pub(super) fn require_rotation(model: &Model) -> Result<()> {
    if model.layer_type.is_some_and(|name| WITHOUT_KEYS.contains(&name)) {
        return Err(ConfigError::NoRope { field: model.file.get("layer_types").path() });
    }
    let Some(rule) = &model.family.skipping else { return Ok(()) };
    let field = model.file.get(&rule.list).path();
    let (mut rotating, mut skips) = (None, false);
    for (layer, rotates) in rule.chosen_layers(model)? {
        rotating = rotating.or(rotates.then_some(layer));
        skips |= !rotates;
    }
    match rotating {
        _ if !skips => Ok(()),
        Some(rotating) => Err(ConfigError::LayerNeeded { field, rotating }),
        None => Err(ConfigError::NoRope { field }),
    }
}

/// The number of layers, if the file or its family says.
pub(super) fn layer_count(model: &Model) -> Result<Option<usize>> {
    let count = model.field("num_hidden_layers").optional(|count| count.count(1, MAX_LAYERS))?;
    Ok(count.map(|count| count as usize))
}

impl Skipping {
    /// Each layer that the caller can mean, and whether it rotates.
    fn chosen_layers(&self, model: &Model) -> Result<Vec<(usize, bool)>> {
        let list = model.file.get(&self.list);
        if !list.is_empty() {
            let count = list.list()?.len().max(model.layer_number.map_or(0, |layer| layer + 1));
            let chosen = (0..count.min(MAX_LAYERS as usize)).filter(|&layer| model.has_type(layer));
            let rotates = |layer| Ok((layer, self.is_listed(model, &list.entry(layer), layer)?));
            let layers: Vec<_> = chosen.map(rotates).collect::<Result<_>>()?;
            if !layers.is_empty() {
                return Ok(layers);
            }
        }
        if let Some((name, keeps)) = model.layer_type.zip(self.keeps.as_deref())
            && (name == keeps || !self.dense_rotate)
        {
            return Ok(vec![(0, name == keeps)]);
        }
        let period = model.special("skip_period").optional(|period| period.count(1, MAX_LAYERS))?;
        match (period, &self.keeps) {
            (Some(period), _) => self.by_period(model, period as usize),
            (None, None) => Ok(Vec::new()),
            (None, Some(keeps)) if model.layer_number.is_none() && model.layer_type.is_none() => {
                Err(ConfigError::LayerTypeNeeded { known: vec![keeps.clone()] })
            }
            (None, Some(_)) => Err(list.unexpected("an entry for each layer")),
        }
    }

    fn is_listed(&self, model: &Model, entry: &Field, layer: usize) -> Result<bool> {
        let Some(keeps) = &self.keeps else {
            // Some files have flags in place of 0 and 1.
            return entry.flag().or_else(|_| Ok(!entry.is_zero() && entry.positive()? > 0.0));
        };
        Ok(entry.text()? == keeps || self.dense_rotate && is_dense(model, layer)?)
    }

    fn by_period(&self, model: &Model, period: usize) -> Result<Vec<(usize, bool)>> {
        let count = layer_count(model)?.unwrap_or(MAX_LAYERS as usize);
        let place = |layer: usize| if self.from_last { count - 1 - layer } else { layer + 1 };
        let chosen = (0..count).filter(|&layer| model.has_type(layer));
        Ok(chosen.map(|layer| (layer, !place(layer).is_multiple_of(period))).collect())
    }
}

/// Whether it is one of the dense layers that Cohere 2 MoE starts with, and those have no window.
fn is_dense(model: &Model, layer: usize) -> Result<bool> {
    let number = |name| model.file.get(name).optional(|field| field.count(0, MAX_LAYERS));
    let is_dense = match model.file.get("mlp_layer_types").entry(layer).optional(Field::text)? {
        Some(kind) => kind == "dense",
        None => layer < number("first_k_dense_replace")?.unwrap_or(0) as usize,
    };
    Ok(is_dense && number("prefix_dense_sliding_window_pattern")?.unwrap_or(1) == 1)
}
