//! What a cache's bytes mean.

use crate::{CacheType, Preset};

/// How keys and values are stored. A [`CacheType`] or a [`Preset`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Format {
    pub(crate) dtype: CacheType,
    pub(crate) preset: Option<Preset>,
    pub(crate) scale: f32,
    pub(crate) hadamard: Option<u32>,
}

impl Format {
    /// A float, fp8, `i8` or a block type.
    pub fn new(dtype: CacheType) -> Self {
        Self { dtype, preset: None, scale: 1.0, hadamard: None }
    }

    /// The codes, the dynamic scales and the arithmetic of an engine's format. The scales have
    /// tensors of their own, and its group must divide the head.
    pub fn preset(preset: Preset) -> Self {
        Self { preset: Some(preset), ..Self::new(preset.codes()) }
    }

    /// Gives fp8, `i8`, `e2m1` or a preset's codes a constant scale other than 1.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Mixes each run of `n` elements before it is stored, which spreads outliers over a block.
    /// Reading undoes it, so attention stays as it is.
    pub fn hadamard(self, n: u32) -> Self {
        Self { hadamard: Some(n), ..self }
    }
}

impl From<CacheType> for Format {
    fn from(dtype: CacheType) -> Self {
        Self::new(dtype)
    }
}

impl From<Preset> for Format {
    fn from(preset: Preset) -> Self {
        Self::preset(preset)
    }
}
