//! A case's rotation.

use serde::{Deserialize, Serialize};

use super::case::{by_name, optional_fields, with};
use crate::{ConfigError, Error, HfConfig, Rope, RopeMode};

optional_fields! {
    /// A rotation: ggml's parameters, given frequencies, or a `config.json`.
    RopeSpec {
        #[serde(serialize_with = "by_name::serialize_some")]
        #[serde(deserialize_with = "by_name::deserialize_some")]
        mode: RopeMode,
        dims: u32,
        offset: u32,
        sections: [u32; 4],
        axes: Vec<u8>,
        inverse: bool,
        attn_factor: f64,
        base: f64,
        freq_factors: Vec<f64>,
        freq_scale: f64,
        ext_factor: f64,
        orig_ctx: u64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        frequencies: Vec<f64>,
        config: serde_json::Value,
        seq_len: u64,
        layer_type: String,
    }
}

impl RopeSpec {
    /// `rope` by its frequencies.
    pub(crate) fn of(rope: &Rope) -> crate::Result<Self> {
        let (frequencies, mode) = (rope.frequencies()?, rope.mode());
        let pairs = frequencies.len() as u32;
        Ok(Self {
            mode: Some(mode),
            dims: Some(if mode == RopeMode::Vision { pairs } else { 2 * pairs }),
            offset: Some(rope.span().start as u32),
            sections: rope.section_sizes(),
            axes: rope.axes.clone(),
            inverse: Some(rope.inverse),
            attn_factor: Some(rope.magnitude()),
            frequencies: Some(frequencies),
            ..Self::default()
        })
    }

    /// Whether the keys make up one of the three forms.
    pub(super) fn is_complete(&self) -> bool {
        match &self.config {
            Some(_) => {
                let (config, seq_len) = (self.config.clone(), self.seq_len);
                let layer_type = self.layer_type.clone();
                *self == Self { config, seq_len, layer_type, ..Self::default() }
            }
            None => {
                self.mode.is_some()
                    && self.dims.is_some()
                    && self.base.is_some() != self.frequencies.is_some()
                    && self.seq_len.is_none()
                    && self.layer_type.is_none()
            }
        }
    }

    /// Whether positions may have a leading axis, for pairs to choose from.
    pub(super) fn has_axes(&self) -> bool {
        self.axes.is_some() || self.mode.is_some_and(RopeMode::has_sections)
    }

    /// The library's description of this rotation.
    pub fn to_rope(&self) -> crate::Result<Rope> {
        if let Some(config) = &self.config {
            let config = HfConfig::parse(&config.to_string())?;
            let config = with(config, self.layer_type.as_deref(), HfConfig::layer_type);
            // A case means the short context, and a layer that rotates, unless it says otherwise.
            let config = config.seq_len(self.seq_len.unwrap_or(0));
            return match self.layer_type.as_ref().map(|_| config.rope()) {
                Some(Err(none @ Error::Config(ConfigError::NoRope { .. }))) => Err(none),
                _ => config.rope_where_rotated(),
            };
        }
        let (mode, dims) = (self.mode.unwrap_or(RopeMode::Normal), self.dims.unwrap_or(0));
        let mut rope = match &self.frequencies {
            Some(frequencies) => Rope::from_frequencies(mode, frequencies.clone()).dims(dims),
            None => Rope::new(mode, dims, self.base.unwrap_or(0.0)),
        };
        rope = with(rope, self.offset, Rope::offset);
        rope = with(rope, self.sections, Rope::sections);
        rope = with(rope, self.axes.clone(), Rope::axes);
        rope = with(rope, self.inverse, Rope::inverse);
        rope = with(rope, self.attn_factor, Rope::attn_factor);
        rope = with(rope, self.freq_factors.clone(), Rope::freq_factors);
        rope = with(rope, self.freq_scale, Rope::freq_scale);
        rope = with(rope, self.ext_factor, Rope::ext_factor);
        rope = with(rope, self.orig_ctx, Rope::orig_ctx);
        rope = with(rope, self.beta_fast, Rope::beta_fast);
        rope = with(rope, self.truncate, Rope::truncate);
        Ok(with(rope, self.beta_slow, Rope::beta_slow))
    }
}
