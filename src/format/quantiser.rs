//! From values to codes and scales, in the ways that serving engines have.

use half::{bf16, f16};

use super::{DType, codec};
use crate::error::{Error, Result};

/// The arithmetic that decides a scaled cache's bytes: see [`Tensor::with_quantiser`].
///
/// A code is `x × (1 / s)`, rounded. A dynamic scale `s` is its group's largest magnitude over the
/// largest code.
///
/// [`Tensor::with_quantiser`]: crate::Tensor::with_quantiser
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Quantiser {
    pub(crate) divides: bool,
    pub(crate) rounds_to: Option<DType>,
    pub(crate) powers_of_two: bool,
    pub(crate) least_peak: f32,
    pub(crate) least_scale: f32,
}

impl Default for Quantiser {
    fn default() -> Self {
        Self::new()
    }
}

impl Quantiser {
    /// The arithmetic of a tensor that has been given none.
    pub const fn new() -> Self {
        Self {
            divides: false,
            rounds_to: None,
            powers_of_two: false,
            least_peak: 0.0,
            least_scale: f32::MIN_POSITIVE,
        }
    }

    /// Divides by the scale, as vLLM's static fp8 does, instead of multiplying by its reciprocal.
    pub const fn divide(self, divides: bool) -> Self {
        Self { divides, ..self }
    }

    /// Rounds each value to the model's float `dtype` first, as an engine that doesn't fuse has.
    pub const fn round_first(self, dtype: DType) -> Self {
        Self { rounds_to: if matches!(dtype, DType::F32) { None } else { Some(dtype) }, ..self }
    }

    /// Takes a group's largest magnitude to be at least this.
    pub const fn least_peak(self, least_peak: f32) -> Self {
        Self { least_peak, ..self }
    }

    /// Keeps dynamic scales from falling below this, which is 2⁻¹²⁶ or more.
    pub const fn least_scale(self, least_scale: f32) -> Self {
        Self { least_scale, ..self }
    }

    /// Rounds dynamic scales up to powers of two. Those in `u8` always are.
    pub const fn powers_of_two(self, powers_of_two: bool) -> Self {
        Self { powers_of_two, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(found) = self.rounds_to.filter(|dtype| !dtype.is_float()) {
            let expected = "f32 or f16 or bf16".into();
            return Err(Error::DType { operand: "round_first", found, expected });
        }
        if !(0.0..=f32::MAX).contains(&self.least_peak) {
            let expected = "finite and not negative";
            return Err(Error::parameter("least_peak", self.least_peak.into(), expected));
        }
        if !(f32::MIN_POSITIVE..=1.0 / f32::MIN_POSITIVE).contains(&self.least_scale) {
            let expected = "from 2^-126 to 2^126";
            return Err(Error::parameter("least_scale", self.least_scale.into(), expected));
        }
        Ok(())
    }

    pub(crate) fn rounded(&self, x: f32) -> f32 {
        match self.rounds_to {
            None => x,
            Some(DType::F16) => f16::from_f32(x).to_f32(),
            Some(_) => bf16::from_f32(x).to_f32(),
        }
    }

    /// The scale to store for a group. `range` is the largest code times the layout's scale.
    pub(crate) fn scale_for(&self, peak: f32, range: f32) -> f32 {
        let scale = (peak.max(self.least_peak) / range).max(self.least_scale);
        // Any bit of the mantissa carries into the exponent.
        let power = f32::from_bits((scale.to_bits() + 0x7f_ffff) & f32::INFINITY.to_bits());
        if self.powers_of_two { power } else { scale }
    }

    /// What is left to round to a code. A subnormal scale counts as 0, since its reciprocal can be
    /// infinite.
    pub(crate) fn unscaled(&self, x: f32, scale: f32) -> f32 {
        match (scale.abs() < f32::MIN_POSITIVE, self.divides) {
            (true, _) => x * 0.0,
            (false, true) => x / scale,
            (false, false) => x * (1.0 / scale),
        }
    }
}

/// The scale in `bytes`. A `u8` is the exponent of an f32.
pub(crate) fn decode_scale(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::U8 => f32::from_bits(u32::from(bytes[0]) << 23),
        _ => codec::decode(dtype, 1.0, bytes)[0],
    }
}

pub(crate) fn encode_scale(dtype: DType, scale: f32) -> Vec<u8> {
    match dtype {
        DType::U8 => vec![(scale.to_bits() >> 23) as u8],
        _ => codec::encode(dtype, 1.0, &[scale]),
    }
}
