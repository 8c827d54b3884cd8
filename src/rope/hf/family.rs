//! What a `config.json` leaves unsaid, because the model's code has it.
//!
//! A family is one line of JSON with the fields of [`Family`]. Two more keys save repeating them:
//! `like` names a line that this one is laid over, and each of `variants` is laid over the line
//! for a file that has the values in the variant's `when`. There `"*"` stands for any value.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::field::Field;
use super::skipping::Skipping;
use super::{ConfigError, Result};

/// Measured on transformers by `tests/hf_config/generate.py`.
const MEASURED: &str = include_str!("families.jsonl");
/// Written from the code that models publish beside their weights.
const WRITTEN: &str = include_str!("written.jsonl");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Family {
    model_types: Vec<String>,
    /// Multimodal models whose nested language model is of this family unless it names another.
    wrappers: Vec<String>,
    /// Why the line is as it is.
    note: String,
    /// Whether a pair is two neighbours, rather than one element from each half. Only a family
    /// whose attention is known has it.
    pub adjacent: Option<bool>,
    /// Whether `partial_rotary_factor` also counts when there is no scaling.
    pub partial: bool,
    pub inverse: bool,
    /// Whether the rotated elements end the head, rather than start it.
    pub rotates_last: bool,
    pub axes: Option<Axes>,
    /// Whether a pair's two elements follow different axes, which is no rotation.
    pub splits_pairs: bool,
    pub values_are_keys: bool,
    pub norm_adds_one: bool,
    pub no_rope: bool,
    /// Which layers go without RoPE, if only some can.
    pub skipping: Option<Skipping>,
    /// Why the file can't give the rotation.
    pub unsupported: Option<String>,
    /// The family's own names for scalings.
    pub scalings: BTreeMap<String, String>,
    /// Where the family keeps the usual fields, as [sources](super::source). The first that is
    /// set wins.
    pub names: Names,
    /// Values for the fields that the file leaves out, under their usual names. Null marks a field
    /// that the family reads but has no default for. `scaling.x` is `x` among the parameters.
    pub defaults: Value,
    pub layers: BTreeMap<String, LayerType>,
    /// Whether a `rope_parameters` without layer types is read as `rope_scaling`, less its base.
    pub flat_parameters: bool,
    /// The fields that chose among the variants.
    #[serde(skip)]
    pub switches: Vec<String>,
    /// The field that `no_rope` or `unsupported` follows from, if it isn't `model_type`.
    #[serde(skip)]
    pub reason: Option<String>,
}

type Names = BTreeMap<String, Vec<String>>;

/// How the pairs are shared among the axes of a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Axes {
    /// Time's pairs, then height's, then width's.
    Sections,
    /// The three alternate while their sections last, and time has the rest.
    Interleaved,
    /// Height and width alternate, and time has the last section.
    TimeLast,
    /// There are no sections, and only two axes, which alternate.
    Grid,
}

/// What a layer type has in place of the family's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LayerType {
    pub names: Names,
    pub defaults: Value,
    /// Whether `rope_scaling` applies to it. Only layer types that differ even in a file without
    /// `rope_parameters` have this.
    pub scaled: Option<bool>,
}

impl Family {
    /// The family with this name, or the unknown one, as it is for the language model in `file`.
    pub(super) fn new(name: Option<&str>, file: &Field, is_nested: bool) -> Result<Self> {
        let mut row = name.and_then(find).or_else(|| find("unknown")).unwrap_or_default();
        let (mut switches, mut reason) = (Vec::new(), None);
        let variants = row.remove("variants").unwrap_or_default();
        for mut variant in Vec::<Row>::deserialize(variants).unwrap_or_default() {
            let when = Row::deserialize(variant.remove("when").unwrap_or_default());
            let when = when.unwrap_or_default();
            let holds = when.iter().try_fold(true, |all, (key, value)| {
                Ok::<_, ConfigError>(file.at(key).is(value)? && all)
            })?;
            // The field that a variant asks about is why it refuses, or why it didn't lift that.
            let refuses = variant.get("no_rope").and_then(Value::as_bool);
            let refuses = refuses.or(variant.get("unsupported").map(Value::is_string));
            let key = when.keys().next().filter(|_| refuses == Some(holds));
            if holds || key.is_some_and(|key| file.at(key).is_set()) {
                reason = key.cloned().or(reason);
            }
            switches.extend(when.into_iter().filter(|w| holds || w.1.is_boolean()).map(|w| w.0));
            if holds {
                row = lay_over(row, variant);
            }
        }
        row.remove("variants");
        let mut family = Self::deserialize(row).unwrap_or_default();
        // A wrapper with no nested model is older than the wrapper's class, and its defaults.
        if !is_nested && family.wrappers.iter().any(|wrapper| Some(wrapper.as_str()) == name) {
            let layers = family.layers.values_mut().map(|layer| &mut layer.defaults);
            for defaults in layers.chain([&mut family.defaults]).filter_map(Value::as_object_mut) {
                defaults.retain(|name, _| name != "rope_theta" && name != "rope_parameters");
            }
        }
        Ok(Self { switches, reason, ..family })
    }

    pub(super) fn is_known(&self) -> bool {
        self.adjacent.is_some()
    }
}

pub(super) fn is_wrapper(name: &str) -> bool {
    find(name).is_some_and(|row| lists(&row, "wrappers", name))
}

/// One name for each family that was measured.
#[cfg(feature = "bench")]
pub(crate) fn model_types() -> impl Iterator<Item = String> {
    let rows = MEASURED.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    rows.filter_map(|row| Some(row["model_types"][0].as_str()?.into()))
}

type Row = Map<String, Value>;

fn lines() -> impl Iterator<Item = &'static str> {
    WRITTEN.lines().chain(MEASURED.lines())
}

fn lists(row: &Row, key: &str, name: &str) -> bool {
    row.get(key).and_then(Value::as_array).is_some_and(|all| all.iter().any(|one| one == name))
}

fn find(name: &str) -> Option<Row> {
    let quoted = format!("\"{name}\"");
    lines()
        .filter(|line| line.contains(&quoted))
        .filter_map(|line| serde_json::from_str(line).ok())
        .find(|row| lists(row, "model_types", name) || lists(row, "wrappers", name))
        .map(|row| lay_over(Row::new(), row))
}

/// `top` laid over the line that it is `like`, or else over `beneath`.
fn lay_over(beneath: Row, mut top: Row) -> Row {
    let mut row = match top.remove("like") {
        Some(like) => like.as_str().and_then(find).unwrap_or_default(),
        None => beneath,
    };
    if top.contains_key("model_types") {
        row.remove("wrappers");
    }
    for (key, value) in top {
        let merged = match (row.remove(&key), value) {
            (Some(Value::Object(old)), Value::Object(new)) => Value::Object(lay_over(old, new)),
            (_, value) => value,
        };
        row.insert(key, merged);
    }
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A slip in the tables would otherwise read as an unknown family.
    #[test]
    fn every_line_and_variant_is_a_family() {
        for line in lines() {
            let row: Row = serde_json::from_str(line).unwrap();
            let variants = row.get("variants").cloned().unwrap_or(Value::Array(Vec::new()));
            for mut variant in
                Vec::<Row>::deserialize(variants).unwrap().into_iter().chain([Row::new()])
            {
                variant.remove("when");
                for like in [&row, &variant].map(|part| part.get("like")).into_iter().flatten() {
                    assert!(find(like.as_str().unwrap()).is_some(), "{line}");
                }
                let mut whole = lay_over(lay_over(Row::new(), row.clone()), variant);
                whole.remove("variants");
                Family::deserialize(whole).unwrap_or_else(|error| panic!("{error}: {line}"));
            }
        }
    }
}
