//! The language model's fields, found where transformers looks for them.

use serde_json::Value;

use super::family::Family;
use super::json::Field;
use super::{ConfigError, Result};
use crate::MAX_HEAD_SIZE;

/// Names that GPT-NeoX brought in and others copied; tried for a family that isn't known.
const OLDER_NAMES: [(&str, &str); 2] =
    [("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")];

/// The language model's part of a file, seen from one layer type.
#[derive(Clone, Debug)]
pub(super) struct Model<'a> {
    pub file: Field<'a>,
    pub family: Option<&'a Family>,
    pub layer_type: Option<&'a str>,
    is_nested: bool,
}

impl<'a> Model<'a> {
    pub(super) fn new(file: &'a Value, family: Option<&'a Family>) -> Self {
        let root = Field::root(file);
        let text_config = root.get("text_config");
        Self {
            is_nested: text_config.is_set(),
            file: text_config.or(root),
            family,
            layer_type: None,
        }
    }

    pub(super) fn of_layer_type(&self, name: &'a str) -> Self {
        Self { layer_type: Some(name), ..self.clone() }
    }

    /// The field as the file has it, under the name that the family uses.
    pub(super) fn stated(&self, name: &str) -> Field<'a> {
        match self.family {
            Some(family) => self.file.get(family.names.get(name).map_or(name, String::as_str)),
            None => OLDER_NAMES
                .iter()
                .filter(|(usual, _)| *usual == name)
                .fold(self.file.get(name), |field, (_, older)| field.or(self.file.get(older))),
        }
    }

    pub(super) fn default(&self, name: &str) -> Field<'a> {
        Field::root(self.family.map_or(&Value::Null, |family| &family.defaults)).get(name)
    }

    pub(super) fn field(&self, name: &str) -> Field<'a> {
        self.stated(name).or(self.default(name))
    }

    /// Whether the family has this field at all. An unknown family's file is taken at its word.
    fn reads(&self, name: &str) -> bool {
        self.family.is_none_or(|family| family.defaults.get(name).is_some())
    }

    /// A field that only some families read.
    pub(super) fn special(&self, name: &str) -> Field<'a> {
        if self.reads(name) { self.field(name) } else { self.default(name) }
    }

    pub(super) fn special_flag(&self, name: &str) -> Result<Option<bool>> {
        self.special(name).optional(Field::flag)
    }

    /// A size that every whole file states. Only `text_config` is saved without its defaults.
    fn size(&self, name: &str) -> Result<usize> {
        let field = if self.is_nested { self.field(name) } else { self.stated(name) };
        count(&field)
    }

    /// A size that may differ between layer types, and that null asks to derive from the others.
    fn layer_size(&self, name: &str, global_name: Option<&str>) -> Result<Field<'a>> {
        let stated = self.stated(name);
        let shared = if stated.is_null() { stated } else { self.field(name) };
        let Some(layer_type) = self.layer_type else { return Ok(shared) };

        let per_layer = self.file.get("per_layer_config");
        if let Some(overrides) = per_layer.optional(Field::object)? {
            let types = self.file.get("layer_types").list()?;
            let is_of_type = |key: &&String| {
                key.parse().ok().and_then(|i: usize| types.get(i)).is_some_and(|t| t == layer_type)
            };
            let own = overrides.keys().find(is_of_type).map(|key| per_layer.get(key).get(name));
            return Ok(own.filter(Field::is_set).unwrap_or(shared));
        }
        let has_global_sizes = self.special("global_head_dim").is_set();
        Ok(match global_name {
            Some(global) if has_global_sizes && layer_type == "full_attention" => {
                self.field(global).or(shared)
            }
            _ => shared,
        })
    }

    pub(super) fn heads(&self) -> Result<usize> {
        self.size("num_attention_heads")
    }

    pub(super) fn kv_heads(&self) -> Result<usize> {
        let is_on = |name| Ok(self.file.get(name).optional(Field::flag)? == Some(true));
        let is_multi_query =
            self.special_flag("multi_query")? == Some(true) && !is_on("new_decoder_architecture")?;
        if is_multi_query || self.special("qk_rope_head_dim").is_set() {
            return Ok(1);
        }
        if !self.reads("num_key_value_heads") {
            return self.heads();
        }
        let global_name = is_on("attention_k_eq_v")?.then_some("num_global_key_value_heads");
        let stated = self.layer_size("num_key_value_heads", global_name)?.optional(count)?;
        stated.map_or_else(|| self.heads(), Ok)
    }

    pub(super) fn head_dim(&self) -> Result<usize> {
        let stated = self
            .special("qk_rope_head_dim")
            .or(self.layer_size("head_dim", Some("global_head_dim"))?);
        if stated.is_set() {
            return Ok(stated.count(2, MAX_HEAD_SIZE as u32)? as usize);
        }
        let (hidden_size, heads) = (self.size("hidden_size")?, self.heads()?);
        let head_dim = hidden_size / heads;
        if !(2..=MAX_HEAD_SIZE as usize).contains(&head_dim) {
            return Err(ConfigError::Invalid {
                field: self.stated("hidden_size").path(),
                found: hidden_size.to_string(),
                expected: format!("2 to {MAX_HEAD_SIZE} elements for each of {heads} heads"),
            });
        }
        Ok(head_dim)
    }
}

fn count(field: &Field) -> Result<usize> {
    Ok(field.count(1, u32::MAX)? as usize)
}
