//! Context shift.

use super::check::Accepts;
use super::setters::setters;
use super::{
    Addressing, Call, Half, Heads, Lane, Memory, Op, Operand, RemedyPlane, Role, Rotation, Validate,
};
use crate::device::Device;
use crate::error::Result;
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// Moves cached keys to other positions, in place.
///
/// Each slot is decoded, rotated by its delta on every position axis, and encoded again. The
/// table's magnitude is left out, since the keys already carry it. A slot whose delta is 0 is not
/// touched.
///
/// **Every shift rounds or quantises again, and the errors add up.** After 256 shifts by −1, one
/// set of keys was off by 2% in f16, 29% in `q8_0` and 206% in `q4_0`, and others fare worse. To
/// slide a context often, leave the cache alone and rotate on read, with
/// [`ReadKv::rope`](crate::ReadKv::rope).
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Shift<'t, 'm> {
    /// `[R, H, D]` or `[pages, page_size, H, D]`.
    pub cache: &'t Tensor<'m>,
    /// One for each slot, or for each of `rows`.
    pub deltas: &'t Tensor<'m>,
    /// The rotation.
    pub rope: &'t RopeTable,
    /// The only slots that are touched, `[N]`, indexed as in [`SetRows`](crate::SetRows). All are read
    /// before any is written, so a slot that two sequences list with one delta is rotated once.
    pub rows: Option<&'t Tensor<'m>>,
    /// The caller's promise that `rows` lists no slot twice, which saves a pass through scratch memory.
    pub disjoint: bool,
    /// The [`Stages::hadamard`](crate::Stages::hadamard) that the cache was written with.
    pub hadamard: Option<u32>,
    pub(crate) remedies: Option<&'t RemedyPlane<'m>>,
}

impl<'t, 'm> Shift<'t, 'm> {
    /// Shifts a whole cache.
    pub fn new(cache: &'t Tensor<'m>, deltas: &'t Tensor<'m>, rope: &'t RopeTable) -> Self {
        Self { cache, deltas, rope, rows: None, disjoint: false, hadamard: None, remedies: None }
    }

    setters! {
        rows(rows: &'t Tensor<'m>);
        disjoint(disjoint: bool);
        hadamard(hadamard: u32);
    }
}

impl<'m> Validate<'m> for Shift<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let cache = memory.add_heads(Role::Cache, self.cache, Accepts::CacheTypes)?;
        let lane = memory.decoding_lane(cache, self.hadamard)?;
        let remedies = memory.add_remedies(self.remedies, Half::Keys, &cache)?;
        let lane = Lane {
            src_remedies: remedies,
            rotates: true,
            hadamard: self.hadamard,
            remedies,
            ..lane
        };
        let deltas = memory.add(Role::Deltas, self.deltas, Accepts::Indices)?;
        let (heads, deltas) = match self.rows {
            // Listed slots are gathered, and scattered to where they came from.
            Some(rows) => {
                let rows = memory.add_list(Role::Rows, rows)?;
                memory.same_shape(&deltas, &rows)?;
                let mut slots = cache.addressed(Addressing::Slots);
                // With no slots there is only the fault to raise, and one head does that.
                if slots.rows().count == 0 {
                    slots.shape[2] = slots.shape[2].min(1);
                }
                let heads = Heads::of(Lane { src: slots, cache: Some(slots), ..lane });
                let (tokens, staging) = (rows.shape[3], (!self.disjoint).then_some(0));
                (Heads { batches: 1, tokens, rows: Some(rows), staging, ..heads }, deltas)
            }
            // A whole cache is rotated in place, with its pages as batches.
            None => {
                (Heads::of(Lane { out: Some(cache), ..lane }), by_page(&memory, deltas, &cache)?)
            }
        };
        let rotation = Rotation { magnitude: 1.0, ..memory.rotation(self.rope, &cache)? };
        let heads =
            Heads { positions: Some(deltas), rotation: Some(rotation), shifts: true, ..heads };
        memory.finish(device, Op::Heads(heads), &[])
    }
}

/// Views one delta a slot as `[1, 1, pages, page_size]`.
fn by_page(memory: &Memory<'_, '_>, deltas: Operand, cache: &Operand) -> Result<Operand> {
    let [pages, page_size, ..] = cache.shape;
    let (shape, slots) = ([1, 1, pages, page_size], pages.saturating_mul(page_size));
    if deltas.shape == shape {
        Ok(deltas)
    } else if deltas.shape == [1, 1, 1, slots] {
        let step = deltas.strides[3];
        Ok(Operand { shape, strides: [0, 0, step.wrapping_mul(page_size), step], ..deltas })
    } else {
        Err(memory.wrong_shape(Role::Deltas, format!("be [{slots}], one a slot of `cache`")))
    }
}
