//! The stages of Q, K or V as C lays them out.

use std::mem::offset_of;

use kvrope::PositionScale;

use super::fields::{Field, Pointer, stray};
use crate::argument::{Growing, nonzero, read};
use crate::status::{Failure, Result};
use crate::tensor::{Tensor, View};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Stages {
    pub size: u32,
    pub norm: u32,
    pub eps: f32,
    pub hadamard: u32,
    pub norm_weight: *const Tensor,
    pub norm_bias: *const Tensor,
    pub layer_norm: u32,
    pub norm_after_rope: u32,
    pub norm_weight_offset: f32,
    pub position_beta: f32,
    pub position_period: u32,
    pub position_shift: u32,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for Stages {
    const FIRST_SIZE: usize = offset_of!(Self, norm_weight) + size_of::<usize>();
}

impl Stages {
    /// It is there if any of its numbers is set.
    fn position_scale(&self) -> Option<PositionScale> {
        let numbers = nonzero((self.position_beta, self.position_period, self.position_shift));
        numbers.map(|(beta, period, shift)| PositionScale { beta, period, shift })
    }

    /// The first field that is set, of those that belong to a norm.
    fn norm_field(&self) -> Option<&'static str> {
        let fields = [
            ("eps", self.eps != 0.0),
            ("layer_norm", self.layer_norm != 0),
            ("norm_after_rope", self.norm_after_rope != 0),
            ("norm_weight_offset", self.norm_weight_offset != 0.0),
        ];
        fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
    }
}

/// Owns what a [`kvrope::Stages`] borrows.
pub(super) struct OwnedStages {
    given: Stages,
    weight: Option<View>,
    bias: Option<View>,
}

impl OwnedStages {
    pub fn borrowed(&self) -> kvrope::Stages<'_, 'static> {
        let (given, mut stages) = (&self.given, kvrope::Stages::new());
        stages.norm = (given.norm != 0).then_some(given.eps);
        stages.layer_norm = given.layer_norm != 0;
        stages.norm_weight = self.weight.as_ref();
        stages.norm_weight_offset = nonzero(given.norm_weight_offset);
        stages.norm_bias = self.bias.as_ref();
        stages.norm_after_rope = given.norm_after_rope != 0;
        stages.position_scale = given.position_scale();
        stages.hadamard = nonzero(given.hadamard);
        stages
    }
}

impl Field<'_, *const Stages> {
    pub fn owned(&self) -> Result<OwnedStages> {
        if self.value().is_null() {
            return Ok(OwnedStages { given: Stages::default(), weight: None, bias: None });
        }
        // SAFETY: a field keeps the contract.
        let given = unsafe { read(self.name, self.value()) }?;
        if let (0, Some(field)) = (given.norm, given.norm_field()) {
            let message = format!("`{field}` is set, but `norm` is not");
            return Err(Failure::argument(message).within(self.name));
        }
        let view = |name, tensor: *const Tensor| {
            // SAFETY: the contract covers the pointers in a struct too.
            unsafe { self.inner(name, tensor) }
                .optional()
                .map_err(|failure| failure.within(self.name))
        };
        let weight = view("norm_weight", given.norm_weight)?;
        Ok(OwnedStages { given, weight, bias: view("norm_bias", given.norm_bias)? })
    }

    /// For the operations that have no other stage.
    pub fn hadamard(&self) -> Result<Option<u32>> {
        let OwnedStages { given, weight, bias } = self.owned()?;
        if given.norm != 0 || weight.is_some() || bias.is_some() {
            return Err(stray("norm").within(self.name));
        }
        if given.position_scale().is_some() {
            return Err(stray("position_period").within(self.name));
        }
        Ok(nonzero(given.hadamard))
    }
}
