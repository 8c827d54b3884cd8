//! Context shift.

use super::check::Accepts;
use super::{Call, Heads, Lane, Memory, Op, Role, Rotation, Stages, Validate, View};
use crate::error::Result;
use crate::{Device, RopeTable, Tensor};

/// Moves cached keys to other positions, in place and with no scratch memory.
///
/// Each slot is decoded, rotated by its delta on every position axis, and encoded again. The
/// table's magnitude is left out, since the keys already carry it. A slot whose delta is 0 is not
/// touched.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Shift<'t, 'm> {
    cache: &'t Tensor<'m>,
    deltas: &'t Tensor<'m>,
    rope: &'t RopeTable,
    stages: Stages<'t, 'm>,
}

impl<'t, 'm> Shift<'t, 'm> {
    /// `cache` is `[R, H, D]` or `[pages, page_size, H, D]`, and `deltas` has one entry a slot.
    pub fn new(cache: &'t Tensor<'m>, deltas: &'t Tensor<'m>, rope: &'t RopeTable) -> Self {
        Self { cache, deltas, rope, stages: Stages::new() }
    }

    /// Says that the cache was written with [`Stages::hadamard`] of `n`.
    pub fn hadamard(self, n: u32) -> Self {
        Self { stages: self.stages.hadamard(n), ..self }
    }
}

impl<'m> Validate<'m> for Shift<'_, 'm> {
    /// A shift is a rotation in place whose batches are pages and whose tokens are their slots.
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let cache = memory.add_heads(Role::Cache, self.cache, Accepts::CacheTypes)?;
        let deltas = memory.add(Role::Deltas, self.deltas, Accepts::Indices)?;
        let [pages, page_size, ..] = cache.shape;
        let (shape, slots) = ([1, 1, pages, page_size], pages.saturating_mul(page_size));
        let positions = if deltas.shape == shape {
            deltas
        } else if deltas.shape == [1, 1, 1, slots] {
            let step = deltas.strides[3];
            View { shape, strides: [0, 0, step.wrapping_mul(page_size), step], ..deltas }
        } else {
            let expected = format!("be [{slots}], one a slot of `cache`");
            return Err(memory.wrong_shape(Role::Deltas, expected));
        };
        let rotation =
            Rotation { magnitude: 1.0, ..memory.rotation(self.rope, &cache, positions)? };
        let lane = memory.lane(cache, self.stages, Role::SrcNorm)?;
        let heads = Heads {
            rotation: Some(rotation),
            shifts: true,
            ..Heads::of(Lane { rotates: true, out: Some(cache), ..lane })
        };
        memory.finish(device, Op::Heads(heads), &[])
    }
}
