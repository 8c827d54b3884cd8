//! Rotary position embeddings: their parameters, and the table that kernels read.

mod formula;
mod hf;
mod table;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

#[cfg(feature = "bench")]
pub(crate) use hf::model_types;
pub use hf::{ConfigAdvice, ConfigError, HfConfig};
pub(crate) use table::Pairing;
pub use table::RopeTable;

use crate::error::{Error, Result, parse_name};
use crate::tensor::MAX_HEAD_SIZE;
use formula::Formula;

/// Which elements of a head form a pair, and which position rotates it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RopeMode {
    /// Adjacent elements, as in GPT-J and in GGUF's permuted Llama weights.
    Normal,
    /// Element `i` with element `i + dims / 2`, as in most Hugging Face models.
    Neox,
    /// `Neox` pairs in consecutive sections, each with its own position axis (Qwen2-VL).
    Mrope,
    /// `Neox` pairs that alternate between the position axes (Qwen3-VL).
    Imrope,
    /// `Mrope` over the whole head, whose frequencies restart in each section. `dims` is half the
    /// head.
    Vision,
}

impl RopeMode {
    /// Every mode.
    pub const ALL: &'static [Self] =
        &[Self::Normal, Self::Neox, Self::Mrope, Self::Imrope, Self::Vision];

    /// Whether the mode reads [`Rope::sections`], and so positions with several axes.
    pub(crate) const fn has_sections(self) -> bool {
        !matches!(self, Self::Normal | Self::Neox)
    }
}

impl fmt::Display for RopeMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Normal => "normal",
            Self::Neox => "neox",
            Self::Mrope => "mrope",
            Self::Imrope => "imrope",
            Self::Vision => "vision",
        })
    }
}

impl FromStr for RopeMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        parse_name("RoPE mode", Self::ALL, name)
    }
}

/// A rotation's parameters, under ggml's names. [`Device::rope`](crate::Device::rope) checks them
/// and builds the table.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    mode: RopeMode,
    dims: u32,
    offset: u32,
    sections: [u32; 4],
    pub(crate) axes: Option<Vec<u8>>,
    pub(crate) inverse: bool,
    attn_factor: f64,
    formula: Formula,
    given: Option<Vec<f64>>,
}

impl Rope {
    /// Rotates `dims` elements of each head, with frequencies that fall from 1 towards `1 / base`.
    pub fn new(mode: RopeMode, dims: u32, base: f64) -> Self {
        Self {
            mode,
            dims,
            offset: 0,
            sections: [0; 4],
            axes: None,
            inverse: false,
            attn_factor: 1.0,
            formula: Formula::new(base),
            given: None,
        }
    }

    /// Rotates one pair for each of `frequencies`, which are in radians per position.
    pub fn from_frequencies(mode: RopeMode, frequencies: impl Into<Vec<f64>>) -> Self {
        let frequencies = frequencies.into();
        let pairs = u32::try_from(frequencies.len()).unwrap_or(u32::MAX);
        let dims = if mode == RopeMode::Vision { pairs } else { pairs.saturating_mul(2) };
        Self { given: Some(frequencies), ..Self::new(mode, dims, 1.0) }
    }

    /// Sets how many elements of each head are rotated.
    pub fn dims(self, dims: u32) -> Self {
        Self { dims, ..self }
    }

    /// Starts the rotated elements `offset` into the head. The default is 0.
    pub fn offset(self, offset: u32) -> Self {
        Self { offset, ..self }
    }

    /// Sets the number of pairs on each position axis, in the modes that have sections.
    pub fn sections(self, sections: [u32; 4]) -> Self {
        Self { sections, ..self }
    }

    /// Gives each pair its position axis, from 0 to 3, in `Normal` or `Neox` mode. Positions then
    /// have axes, as in the modes with sections.
    pub fn axes(self, axes: impl Into<Vec<u8>>) -> Self {
        Self { axes: Some(axes.into()), ..self }
    }

    /// Rotates the other way, like ggml's `ROPE_BACK`.
    pub fn inverse(self, inverse: bool) -> Self {
        Self { inverse, ..self }
    }

    /// Multiplies every rotated pair. The default is 1.
    pub fn attn_factor(self, attn_factor: f64) -> Self {
        Self { attn_factor, ..self }
    }

    /// Divides each pair's frequency by its factor.
    pub fn freq_factors(mut self, factors: impl Into<Vec<f64>>) -> Self {
        self.formula.freq_factors = Some(factors.into());
        self
    }

    /// Multiplies the interpolated frequencies: 1 over the context's growth. The default is 1.
    pub fn freq_scale(mut self, freq_scale: f64) -> Self {
        self.formula.freq_scale = freq_scale;
        self
    }

    /// Switches YaRN on, usually with 1. It needs [`orig_ctx`](Self::orig_ctx). The default is 0.
    pub fn ext_factor(mut self, ext_factor: f64) -> Self {
        self.formula.ext_factor = ext_factor;
        self
    }

    /// Sets the context length that the model was trained with, for YaRN.
    ///
    /// With 0, as in ggml, every pair but the first is interpolated fully.
    pub fn orig_ctx(mut self, orig_ctx: u64) -> Self {
        self.formula.orig_ctx = Some(orig_ctx);
        self
    }

    /// Sets the revolutions per context above which YaRN keeps a frequency. The default is 32.
    pub fn beta_fast(mut self, beta_fast: f64) -> Self {
        self.formula.beta_fast = beta_fast;
        self
    }

    /// Sets the revolutions per context below which YaRN interpolates fully. The default is 1.
    pub fn beta_slow(mut self, beta_slow: f64) -> Self {
        self.formula.beta_slow = beta_slow;
        self
    }

    /// Rounds the ends of YaRN's ramp outwards to whole pairs. The default is true; gpt-oss needs
    /// false.
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.formula.truncate = truncate;
        self
    }

    /// The mode.
    pub fn mode(&self) -> RopeMode {
        self.mode
    }

    /// The elements of each head that are rotated.
    pub fn span(&self) -> Range<u64> {
        let start = u64::from(self.offset);
        start..start + 2 * u64::from(self.pairs())
    }

    /// The number of pairs on each position axis, if the mode has [sections](Self::sections).
    pub fn section_sizes(&self) -> Option<[u32; 4]> {
        self.mode.has_sections().then_some(self.sections)
    }

    /// Whether its positions have several axes, by [sections](Self::sections) or by [`axes`](Self::axes).
    pub fn has_axes(&self) -> bool {
        self.mode.has_sections() || self.axes.is_some()
    }

    /// Each pair's frequency in radians per position, before [`inverse`](Self::inverse).
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        self.check_geometry()?;
        let pairs = self.pairs();
        let frequencies = match &self.given {
            None => {
                let exponents = (0..pairs).map(|pair| self.exponent(pair));
                self.formula.frequencies(self.dims, exponents)?
            }
            Some(_) if self.formula.is_scaled() => {
                return Err(Error::Missing { given: "a frequency scaling", missing: "base" });
            }
            Some(given) if given.len() != pairs as usize => {
                let (found, expected) = (vec![given.len() as u64], format!("be [{pairs}]"));
                return Err(Error::Shape { operand: "frequencies", found, expected });
            }
            Some(given) => given.clone(),
        };
        match frequencies.iter().find(|frequency| !frequency.is_finite()) {
            Some(&frequency) => Err(Error::parameter("frequencies", frequency, "finite")),
            None => Ok(frequencies),
        }
    }

    /// What every rotated pair is multiplied by: `attn_factor`, and YaRN's correction.
    pub fn magnitude(&self) -> f64 {
        self.attn_factor * self.formula.magnitude()
    }

    fn pairs(&self) -> u32 {
        if self.mode == RopeMode::Vision { self.dims } else { self.dims / 2 }
    }

    fn check_geometry(&self) -> Result<()> {
        let is_vision = self.mode == RopeMode::Vision;
        if self.dims == 0 || self.dims % 2 == 1 && !is_vision {
            return Err(Error::parameter("dims", self.dims.into(), "positive and even"));
        }
        if self.offset % 2 == 1 || is_vision && self.offset != 0 {
            let expected = if is_vision { "0 in vision mode" } else { "even" };
            return Err(Error::parameter("offset", self.offset.into(), expected));
        }
        if self.mode.has_sections() && self.sections == [0; 4] {
            let expected = format!("positive in sum in {} mode", self.mode);
            return Err(Error::parameter("sections", 0.0, expected));
        }
        Error::check_limit("the rotated span", self.span().end, MAX_HEAD_SIZE)?;
        self.axes.as_deref().map_or(Ok(()), |axes| self.check_axes(axes))
    }

    fn check_axes(&self, axes: &[u8]) -> Result<()> {
        if self.mode.has_sections() {
            return Err(Error::Missing { given: "axes", missing: "normal or neox mode" });
        }
        if axes.len() != self.pairs() as usize {
            let (found, expected) = (vec![axes.len() as u64], format!("be [{}]", self.pairs()));
            return Err(Error::Shape { operand: "axes", found, expected });
        }
        match axes.iter().find(|&&axis| axis > 3) {
            Some(&axis) => Err(Error::parameter("axes", axis.into(), "from 0 to 3")),
            None => Ok(()),
        }
    }

    /// The position axis that rotates `pair`.
    fn axis(&self, pair: u32) -> u8 {
        match self.mode {
            RopeMode::Normal | RopeMode::Neox => {
                self.axes.as_ref().map_or(0, |axes| axes[pair as usize])
            }
            RopeMode::Mrope | RopeMode::Vision => self.section(pair).0,
            RopeMode::Imrope => {
                let place = self.place_in_sections(pair);
                let axis = (place % 3) as u8;
                if place < 3 * u64::from(self.sections[usize::from(axis)]) { axis } else { 3 }
            }
        }
    }

    fn exponent(&self, pair: u32) -> u64 {
        if self.mode == RopeMode::Vision { self.section(pair).1 } else { pair.into() }
    }

    fn place_in_sections(&self, pair: u32) -> u64 {
        u64::from(pair) % self.sections.iter().copied().map(u64::from).sum::<u64>()
    }

    /// The section that holds `pair`, and the pair's place in it.
    fn section(&self, pair: u32) -> (u8, u64) {
        let mut place = self.place_in_sections(pair);
        for (section, &len) in (0..3).zip(&self.sections) {
            match place.checked_sub(len.into()) {
                Some(later) => place = later,
                None => return (section, place),
            }
        }
        (3, place)
    }
}
