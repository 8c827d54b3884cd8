//! What a cache's bytes mean.

use std::fmt;
use std::str::FromStr;

use super::Preset;
use crate::error::{Error, Result, parse_name};
use crate::format::{DType, Quantiser};
use crate::tensor::{Layout, Tensor};

/// The longest transform that a model gets unasked. A longer one costs more and spreads no better.
const LONGEST_DEFAULT_HADAMARD: u32 = 128;

/// How keys or values are stored: a dtype or a [`Preset`], its scale and its transform.
///
/// A [`DType`] and a [`Preset`] convert into one. It is parsed from their names, to which
/// `+scale=0.125`, `+hadamard=64`, `+balanced`, `+exact` and `+plain` add those settings, and it
/// prints the same way.
///
/// ```
/// use kvrope::{DType, Format};
///
/// assert_eq!("q4_0+hadamard=64".parse(), Ok(Format::new(DType::Q4_0).hadamard(64)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Format {
    /// The dtype of the codes.
    pub dtype: DType,
    /// The engine's format whose dynamic scales go with the codes.
    pub preset: Option<Preset>,
    /// A constant that multiplies fp8, `i8` and `e2m1` codes.
    pub scale: f32,
    /// The arithmetic that decides those codes. It is no part of the name.
    pub quantiser: Quantiser,
    /// The size of the Hadamard transform that heads get before they are stored.
    pub hadamard: Option<u32>,
    /// Whether keys are evened out by a [`Balance`](super::Balance) before that. Values never are.
    pub balanced: bool,
    /// Whether the first 4 and the latest 44 tokens of each sequence are also kept in bf16, keys and
    /// values alike. A sequence is then one page, and its tokens are neighbours in a call's slots.
    pub exact: bool,
    /// Whether a model gets it as it is, with no [remedies](Self::takes_remedies).
    pub plain: bool,
}

impl Format {
    /// A float, fp8, `i8`, `e2m1` or a block type.
    pub const fn new(dtype: DType) -> Self {
        let (quantiser, balanced, exact, plain) = (Quantiser::new(), false, false, false);
        Self { dtype, preset: None, scale: 1.0, quantiser, hadamard: None, balanced, exact, plain }
    }

    /// The codes, the dynamic scales and the arithmetic of an engine's format.
    pub const fn preset(preset: Preset) -> Self {
        Self { preset: Some(preset), quantiser: preset.quantiser(), ..Self::new(preset.codes()) }
    }

    /// Every cache type and every preset, with no further settings.
    pub fn all() -> impl Iterator<Item = Self> {
        let dtypes = DType::ALL.iter().copied().filter(|dtype| dtype.is_cache_type());
        dtypes.map(Self::new).chain(Preset::ALL.iter().copied().map(Self::preset))
    }

    /// Sets the constant [`scale`](#structfield.scale).
    pub const fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets the [`quantiser`](#structfield.quantiser).
    pub const fn quantiser(self, quantiser: Quantiser) -> Self {
        Self { quantiser, ..self }
    }

    /// Stores each `n` elements after a [Hadamard transform](crate::Stages::hadamard), which
    /// spreads an outlier over its block. Whatever reads the cache undoes it.
    pub const fn hadamard(self, n: u32) -> Self {
        Self { hadamard: Some(n), ..self }
    }

    /// Sets [`balanced`](#structfield.balanced).
    pub const fn balanced(self) -> Self {
        Self { balanced: true, ..self }
    }

    /// Sets [`exact`](#structfield.exact).
    pub const fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    /// Sets [`plain`](#structfield.plain).
    pub const fn plain(self) -> Self {
        Self { plain: true, ..self }
    }

    /// The name of its dtype or preset.
    pub const fn name(self) -> &'static str {
        match self.preset {
            Some(preset) => preset.name(),
            None => self.dtype.name(),
        }
    }

    /// Whether a model's cache may change heads before it quantises them, to lose less.
    ///
    /// It may not if the format is [`plain`](#structfield.plain), or has a scale or an arithmetic
    /// that was chosen for the heads as they are.
    pub fn takes_remedies(self) -> bool {
        let is_quantised = self.dtype.is_block() || self.dtype.takes_scale();
        let is_chosen = self.plain || self.scale != 1.0 || !self.has_usual_quantiser();
        is_quantised && !is_chosen && !self.preset.is_some_and(Preset::splits_keys)
    }

    /// The format that a model with heads of `head_size` gets when its user names this one.
    ///
    /// One that [takes remedies](Self::takes_remedies) is balanced. It gets a Hadamard transform, but
    /// for fp8, whose exponents keep an outlier from its neighbours better. It is exact, but for
    /// integers of 8 bits, which lose too little. `i8` and `e2m1` without a scale are refused, since
    /// their range is too small.
    pub fn for_model(self, head_size: u64) -> Result<Self> {
        let is_bare = self.preset.is_none() && self.scale == 1.0;
        let preset = match self.dtype {
            DType::I8 if is_bare => Preset::Int8PerHead,
            DType::E2M1 if is_bare => Preset::NvFp4,
            _ if self.takes_remedies() => return Ok(self.remedied(head_size)),
            _ => return Ok(self),
        };
        let expected = format!("the preset {preset}, or have a scale, to keep a model's answers");
        Err(Error::DType { operand: "format", found: self.dtype, expected })
    }

    fn remedied(self, head_size: u64) -> Self {
        let n = 1 << head_size.trailing_zeros().min(LONGEST_DEFAULT_HADAMARD.ilog2());
        let is_fp8 = matches!(self.dtype, DType::F8E4M3 | DType::F8E5M2);
        let is_fine = matches!(self.dtype, DType::Q8_0 | DType::I8);
        Self {
            hadamard: self.hadamard.or((n > 1 && !is_fp8).then_some(n)),
            balanced: self.balanced || n >= 8,
            exact: self.exact || n >= 8 && !is_fine,
            ..self
        }
    }

    fn has_usual_quantiser(self) -> bool {
        self.quantiser == self.preset.map_or_else(Quantiser::new, Preset::quantiser)
    }

    /// The dense layouts of the codes of heads of `shape`, and of a preset's scales.
    pub(super) fn layouts(self, shape: [u64; 4]) -> Result<impl Iterator<Item = Layout>> {
        if !self.dtype.is_cache_type() {
            let cache_types = DType::ALL.iter().copied().filter(|dtype| dtype.is_cache_type());
            return Err(Error::dtype("format", self.dtype, cache_types));
        }
        let [a, b, c, width] = shape;
        let scales = self.preset.map(|preset| {
            preset.require_groups(width, preset.group(width))?;
            Layout::contiguous(preset.scales(), &[a, b, c, width / preset.group(width)])
        });
        let scales = scales.transpose()?;
        let codes = Layout::contiguous(self.dtype, &shape)?.with_scale(self.scale)?;
        Ok([codes].into_iter().chain(scales))
    }

    /// Gives `codes` the scale and the arithmetic that this format sets, and leaves them any other.
    pub(super) fn apply<'m>(self, operand: &'static str, codes: Tensor<'m>) -> Result<Tensor<'m>> {
        if codes.dtype() == DType::Bf16 && self.preset.is_some_and(Preset::splits_keys) {
            return Ok(codes);
        }
        if codes.dtype() != self.dtype {
            return Err(Error::dtype(operand, codes.dtype(), [self.dtype]));
        }
        let keeps_own = self.has_usual_quantiser() && codes.quantiser() != Quantiser::new();
        let quantiser = if keeps_own { codes.quantiser() } else { self.quantiser };
        let mut codes = if self.scale == 1.0 { codes } else { codes.with_scale(self.scale)? };
        if let Some(preset) = self.preset {
            let missing = Error::Missing { given: preset.name(), missing: "scales" };
            codes = preset.scaled(&codes, codes.scales().ok_or(missing)?)?;
        }
        if quantiser == codes.quantiser() { Ok(codes) } else { codes.with_quantiser(quantiser) }
    }

    /// Adds a setting such as `scale=0.5`.
    fn with_setting(self, setting: &str) -> Option<Self> {
        match (setting, setting.split_once('=')) {
            ("balanced", _) => Some(self.balanced()),
            ("exact", _) => Some(self.exact()),
            ("plain", _) => Some(self.plain()),
            (_, Some(("scale", scale))) => Some(self.scale(scale.parse().ok()?)),
            (_, Some(("hadamard", n))) => Some(self.hadamard(n.parse().ok()?)),
            _ => None,
        }
    }
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self::new(dtype)
    }
}

impl From<Preset> for Format {
    fn from(preset: Preset) -> Self {
        Self::preset(preset)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.scale != 1.0 {
            write!(f, "+scale={}", self.scale)?;
        }
        if let Some(n) = self.hadamard {
            write!(f, "+hadamard={n}")?;
        }
        let flags = [(self.balanced, "+balanced"), (self.exact, "+exact"), (self.plain, "+plain")];
        flags.into_iter().filter(|&(is_set, _)| is_set).try_for_each(|(_, name)| f.write_str(name))
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split('+');
        let named = parse_name("format", &Vec::from_iter(Self::all()), parts.next().unwrap_or(""))?;
        parts.try_fold(named, |format, setting| {
            format.with_setting(setting).ok_or_else(|| Error::UnknownName {
                what: "setting of a format",
                name: setting.into(),
                known: "scale=NUMBER, hadamard=LENGTH, balanced, exact, plain".into(),
            })
        })
    }
}

/// The formats of a cache's keys and values.
///
/// One format converts into the same for both, and a pair into one for each. As text they are
/// `q8_0`, or `q8_0/q4_0` with the keys' first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Formats {
    /// That of the keys.
    pub keys: Format,
    /// That of the values.
    pub values: Format,
}

impl Formats {
    /// [`Format::for_model`], for keys and values with heads of these sizes.
    pub fn for_model(self, key_size: u64, value_size: u64) -> Result<Self> {
        let (keys, values) = (self.keys.for_model(key_size)?, self.values.for_model(value_size)?);
        if (key_size | value_size).is_multiple_of(8) {
            // Outliers would cost float keys more in their exact copies than they do in the cache.
            let balanced = keys.balanced || values.exact && keys.dtype.is_float() && !keys.plain;
            return Ok(Self { keys: Format { balanced, ..keys }, values });
        }
        // Keys and values share the memory of those remedies, so both sizes must suit them.
        let given = |own: Format, Format { balanced, exact, .. }| Format { balanced, exact, ..own };
        Ok(Self { keys: given(keys, self.keys), values: given(values, self.values) })
    }

    /// Says whether a cache keeps [exact](Format::exact) copies, which either format can ask for.
    pub const fn is_exact(self) -> bool {
        self.keys.exact || self.values.exact
    }
}

impl<F: Into<Format>> From<F> for Formats {
    fn from(format: F) -> Self {
        let format = format.into();
        Self { keys: format, values: format }
    }
}

impl<K: Into<Format>, V: Into<Format>> From<(K, V)> for Formats {
    fn from((keys, values): (K, V)) -> Self {
        Self { keys: keys.into(), values: values.into() }
    }
}

impl fmt::Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { keys, values } = self;
        if keys == values { write!(f, "{keys}") } else { write!(f, "{keys}/{values}") }
    }
}

impl FromStr for Formats {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (keys, values) = text.split_once('/').unwrap_or((text, text));
        Ok(Self { keys: keys.parse()?, values: values.parse()? })
    }
}
