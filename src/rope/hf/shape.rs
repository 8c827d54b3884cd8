//! The sizes of an attention layer.

use super::field::Field;
use super::model::Model;
use super::{ConfigError, Result};
use crate::tensor::MAX_HEAD_SIZE;

impl Model<'_> {
    /// A size that every whole file states. Only a nested model is saved without its defaults.
    fn size(&self, name: &str) -> Result<usize> {
        let may_be_absent = self.place.is_nested || self.has_own_default(name);
        count(&if may_be_absent { self.field(name) } else { self.stated(name) })
    }

    pub(super) fn is_latent(&self) -> bool {
        self.special("qk_rope_head_dim").is_set()
    }

    pub(super) fn heads(&self) -> Result<usize> {
        self.size("num_attention_heads")
    }

    pub(super) fn kv_heads(&self) -> Result<usize> {
        let is_multi_query = self.special_flag("multi_query")? == Some(true)
            && self.file.get("new_decoder_architecture").optional(Field::flag)? != Some(true);
        if is_multi_query || self.is_latent() {
            return Ok(1);
        }
        if !self.reads("num_key_value_heads") {
            return self.heads();
        }
        self.derivable("num_key_value_heads").optional(count)?.map_or_else(|| self.heads(), Ok)
    }

    pub(super) fn head_dim(&self) -> Result<usize> {
        let stated = self.special("qk_rope_head_dim").or(self.derivable("head_dim"));
        if stated.is_set() {
            return width(&stated);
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

    pub(super) fn value_dim(&self) -> Result<usize> {
        let stated = self.special("v_head_dim");
        if stated.is_set() || self.is_latent() { width(&stated) } else { self.head_dim() }
    }

    pub(super) fn latent_dim(&self) -> Result<Option<usize>> {
        self.is_latent().then(|| width(&self.field("kv_lora_rank"))).transpose()
    }
}

fn count(field: &Field) -> Result<usize> {
    Ok(field.count(1, u32::MAX)? as usize)
}

fn width(field: &Field) -> Result<usize> {
    Ok(field.count(2, MAX_HEAD_SIZE as u32)? as usize)
}
