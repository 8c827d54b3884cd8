//! What happens to a lane between its source and its outputs, the rotation aside.

use super::check::Accepts;
use super::heads::check_head_size;
use super::setters::setters;
use super::{Lane, Memory, Operand, Role};
use crate::error::{Error, Result};
use crate::tensor::Tensor;

const MAX_HADAMARD: u32 = 1024;

/// What else happens to the heads of Q, K or V. Each goes norm → rotate → Hadamard → convert, and is
/// rounded once, at the end.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[non_exhaustive]
pub struct Stages<'t, 'm> {
    /// The eps of an RMS norm: each head becomes `x / sqrt(mean(x²) + eps)`.
    pub norm: Option<f32>,
    /// Whether the norm is a LayerNorm, which is that of `x − mean(x)`.
    pub layer_norm: bool,
    /// Floats, `[D]`, that multiply each head after its norm.
    pub norm_weight: Option<&'t Tensor<'m>>,
    /// What is added to the weight, in f32. Gemma and Qwen3.5 add 1.
    pub norm_weight_offset: Option<f32>,
    /// Floats, `[D]`, that are added to each head after its norm and weight.
    pub norm_bias: Option<&'t Tensor<'m>>,
    /// Whether the norm follows the rotation, as in Hunyuan and Llama 4.
    pub norm_after_rope: bool,
    /// What multiplies each head after the norm and the rotation.
    pub position_scale: Option<PositionScale>,
    /// Each block of so many elements is multiplied by the orthonormal Hadamard matrix, which is its
    /// own inverse. It is a power of two from 2 to 1,024 that divides the last axis.
    pub hadamard: Option<u32>,
}

/// How a norm differs from an RMS norm before the rotation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NormStyle {
    /// Whether the mean is subtracted first.
    pub layer_norm: bool,
    pub after_rope: bool,
    pub weight_offset: Option<f32>,
}

/// Which stages a lane has, without their numbers. That is all that a compiled kernel fixes of them,
/// and so all that a prepared call must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StageFlags {
    pub norms: bool,
    pub layer_norm: bool,
    pub norm_after_rope: bool,
    pub offsets_weight: bool,
    pub rotates: bool,
    pub scales_by_position: bool,
    pub hadamard_size: Option<u32>,
    /// Whether that transform comes before the other stages, and whether after them.
    pub hadamard_first: bool,
    pub hadamard_last: bool,
    pub unbalances: bool,
    pub balances: bool,
    pub reads_copies: bool,
    pub writes_copies: bool,
    pub claims_lines: bool,
}

impl StageFlags {
    pub fn has_remedies(&self) -> bool {
        self.unbalances || self.balances || self.reads_copies || self.writes_copies
    }
}

impl Lane {
    #[inline]
    pub fn stage_flags(&self) -> StageFlags {
        let copies = self.remedies.and_then(|remedies| remedies.copies);
        StageFlags {
            norms: self.norm.is_some(),
            layer_norm: self.style.layer_norm,
            norm_after_rope: self.style.after_rope,
            offsets_weight: self.style.weight_offset.is_some(),
            rotates: self.rotates,
            scales_by_position: self.position_scale.is_some(),
            hadamard_size: self.hadamard_size(),
            hadamard_first: self.src_hadamard.is_some(),
            hadamard_last: self.hadamard.is_some(),
            unbalances: self.src_remedies.is_some_and(|remedies| remedies.balance.is_some()),
            balances: self.remedies.is_some_and(|remedies| remedies.balance.is_some()),
            reads_copies: self.src_remedies.is_some_and(|remedies| remedies.copies.is_some()),
            writes_copies: copies.is_some(),
            claims_lines: copies.is_some_and(|copies| copies.claims),
        }
    }
}

/// The factor `1 + beta × ln(1 + floor((position + shift) / period))`.
///
/// The position is that on the first axis, and counts as 0 if it is negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositionScale {
    /// How fast it grows.
    pub beta: f32,
    /// Positive, and like `shift` below 2³¹.
    pub period: u32,
    /// It is 0 in Ministral 3 and 1 in Llama 4.
    pub shift: u32,
}

impl PositionScale {
    pub(crate) fn at(self, position: i32) -> f64 {
        let periods = (position.max(0) as u32 + self.shift) / self.period;
        1.0 + f64::from(self.beta) * f64::from(periods).ln_1p()
    }
}

impl<'t, 'm> Stages<'t, 'm> {
    /// No stages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets an RMS [`norm`](#structfield.norm).
    pub fn norm(self, eps: f32) -> Self {
        Self { norm: Some(eps), layer_norm: false, ..self }
    }

    /// Sets a [`layer_norm`](#structfield.layer_norm).
    pub fn layer_norm(self, eps: f32) -> Self {
        Self { norm: Some(eps), layer_norm: true, ..self }
    }

    /// Sets the [`PositionScale`].
    pub fn scale_by_position(self, beta: f32, period: u32, shift: u32) -> Self {
        Self { position_scale: Some(PositionScale { beta, period, shift }), ..self }
    }

    setters! {
        norm_weight(norm_weight: &'t Tensor<'m>);
        norm_weight_offset(norm_weight_offset: f32);
        norm_bias(norm_bias: &'t Tensor<'m>);
        norm_after_rope(norm_after_rope: bool);
        hadamard(hadamard: u32);
    }

    /// Ends with a cache's own transform, if it has one.
    pub(super) fn then(self, hadamard: Option<u32>) -> Self {
        Self { hadamard: hadamard.or(self.hadamard), ..self }
    }

    pub(super) fn is_empty(&self) -> bool {
        let has_norm = self.norm.is_some() || self.norm_weight.or(self.norm_bias).is_some();
        let is_plain = self.style() == NormStyle::default();
        !has_norm && is_plain && self.position_scale.is_none() && self.hadamard.is_none()
    }

    fn style(&self) -> NormStyle {
        let Self { layer_norm, norm_after_rope, norm_weight_offset, .. } = *self;
        NormStyle { layer_norm, after_rope: norm_after_rope, weight_offset: norm_weight_offset }
    }

    fn check(&self, src: &Operand) -> Result<()> {
        let width = src.shape[3];
        let require = |holds: bool, name, value: f64, expected| match holds {
            true => Ok(()),
            false => Err(Error::parameter(name, value, expected)),
        };
        if let Some(eps) = self.norm {
            require(eps.is_finite() && eps >= 0.0, "eps", eps.into(), "finite and not negative")?;
            check_head_size(width)?;
        } else if self.norm_after_rope {
            return Err(Error::Missing { given: "norm_after_rope", missing: "eps" });
        } else if self.layer_norm {
            return Err(Error::Missing { given: "layer_norm", missing: "eps" });
        }
        if let Some(offset) = self.norm_weight_offset {
            require(offset.is_finite(), "norm_weight_offset", offset.into(), "finite")?;
            if self.norm_weight.is_none() {
                return Err(Error::Missing { given: "norm_weight_offset", missing: "norm_weight" });
            }
        }
        if let Some(PositionScale { beta, period, shift }) = self.position_scale {
            require(beta.is_finite(), "beta", beta.into(), "finite")?;
            require(period as i32 > 0, "period", period.into(), "positive and below 2^31")?;
            require(shift as i32 >= 0, "shift", shift.into(), "below 2^31")?;
        }
        if let Some(n) = self.hadamard
            && !(n.is_power_of_two()
                && (2..=MAX_HADAMARD).contains(&n)
                && width.is_multiple_of(n.into()))
        {
            let expected = format!(
                "a power of two from 2 to {MAX_HADAMARD} that divides {width}, the last axis of `{}`",
                src.role.name()
            );
            return Err(Error::parameter("hadamard", n.into(), expected));
        }
        Ok(())
    }
}

impl<'t, 'm> Memory<'t, 'm> {
    /// A lane with its stages, which doesn't rotate and has no outputs yet.
    #[inline]
    pub(super) fn lane(&mut self, src: Operand, stages: Stages<'t, 'm>) -> Result<Lane> {
        stages.check(&src)?;
        let Stages { norm, position_scale, hadamard, .. } = stages;
        let [weight_role, bias_role] = src.role.norm_roles();
        let mut per_element = |role: Role, tensor| {
            if norm.is_none() {
                return Err(Error::Missing { given: role.name(), missing: "eps" });
            }
            let (view, width) = (self.add(role, tensor, Accepts::Floats)?, src.shape[3]);
            match view.shape == [1, 1, 1, width] {
                true => Ok(view),
                false => Err(self.wrong_shape(role, format!("be [{width}]"))),
            }
        };
        let weight =
            stages.norm_weight.map(|weight| per_element(weight_role, weight)).transpose()?;
        let bias = stages.norm_bias.map(|bias| per_element(bias_role, bias)).transpose()?;
        Ok(Lane {
            norm,
            style: stages.style(),
            weight,
            bias,
            position_scale,
            hadamard,
            ..Lane::of(src)
        })
    }

    /// A lane that decodes `cache`, which was written with a Hadamard transform of `hadamard`.
    pub(super) fn decoding_lane(&mut self, cache: Operand, hadamard: Option<u32>) -> Result<Lane> {
        Stages { hadamard, ..Stages::new() }.check(&cache)?;
        Ok(Lane { src_hadamard: hadamard, ..Lane::of(cache) })
    }
}
