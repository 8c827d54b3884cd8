//! ggml's ROPE, alone and fused with SET_ROWS.

use super::check::Accepts;
use super::setters::setters;
use super::{Addressing, Call, Heads, Lane, Memory, Op, Role, Stages, Validate};
use crate::device::Device;
use crate::error::Result;
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// Rotates every head by its token's position.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct ApplyRope<'t, 'm> {
    /// Floats, `[B, T, H, D]`, with `B` optional.
    pub src: &'t Tensor<'m>,
    /// `[T]` or `[B, T]`, behind a leading axis of 3 or 4 in the modes that have sections. There, a
    /// plain `[T]` gives a token the same position on every axis, as text has. A `[3 or 4, T]` is
    /// refused if it could be `[B, T]` too; give it an axis of 1 for the batch.
    pub positions: &'t Tensor<'m>,
    /// It has `src`'s shape, and may be `src`.
    pub dst: &'t Tensor<'m>,
    /// The rotation.
    pub rope: &'t RopeTable,
    /// The caller's angles: floats, `[N, 2 × pairs]`, with a row of cosines and then sines for each
    /// position. Of the `Rope`, only the pairs, their axes and `inverse` then count.
    ///
    /// A position outside the table reads its nearest row, and raises the
    /// [row fault](crate::Error::RowFault).
    pub cos_sin: Option<&'t Tensor<'m>>,
    /// A norm before the rotation, or a Hadamard transform after it.
    pub stages: Stages<'t, 'm>,
}

impl<'t, 'm> ApplyRope<'t, 'm> {
    /// A rotation with no other stage.
    pub fn new(
        src: &'t Tensor<'m>,
        positions: &'t Tensor<'m>,
        dst: &'t Tensor<'m>,
        rope: &'t RopeTable,
    ) -> Self {
        Self { src, positions, dst, rope, cos_sin: None, stages: Stages::new() }
    }

    setters! {
        stages(stages: Stages<'t, 'm>);
        cos_sin(cos_sin: &'t Tensor<'m>);
    }

    /// The rotating lane, with no output yet.
    fn heads(&self, memory: &mut Memory<'t, 'm>) -> Result<Heads> {
        let src = memory.add_heads(Role::Src, self.src, Accepts::Floats)?;
        let mut op = Heads::of(Lane { rotates: true, ..memory.lane(src, self.stages)? });
        memory.add_rotation(&mut op, (self.positions, self.rope), self.cos_sin)?;
        Ok(op)
    }
}

impl<'m> Validate<'m> for ApplyRope<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let mut heads = self.heads(&mut memory)?;
        let lane = &mut heads.lanes[0];
        lane.out = Some(memory.add_out(Role::Dst, self.dst, &lane.src)?);
        memory.finish(device, Op::Heads(heads), &[(Role::Src, Role::Dst)])
    }
}

/// [`ApplyRope`] and then [`SetRows`](crate::SetRows), in one launch and with one rounding.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct RopeSetRows<'t, 'm> {
    /// Floats, `[B, T, H, D]`, with `B` optional.
    pub src: &'t Tensor<'m>,
    /// As in [`ApplyRope`], like `rope`, `cos_sin` and `stages`.
    pub positions: &'t Tensor<'m>,
    /// Each token's row: `[T]` or `[B, T]`.
    pub rows: &'t Tensor<'m>,
    /// `[B, R, H, D]`.
    pub dst: &'t Tensor<'m>,
    /// The rotation.
    pub rope: &'t RopeTable,
    /// The caller's angles.
    pub cos_sin: Option<&'t Tensor<'m>>,
    /// The other stages.
    pub stages: Stages<'t, 'm>,
}

impl<'t, 'm> RopeSetRows<'t, 'm> {
    /// A rotation with no other stage.
    pub fn new(
        src: &'t Tensor<'m>,
        positions: &'t Tensor<'m>,
        rows: &'t Tensor<'m>,
        dst: &'t Tensor<'m>,
        rope: &'t RopeTable,
    ) -> Self {
        Self { src, positions, rows, dst, rope, cos_sin: None, stages: Stages::new() }
    }

    setters! {
        stages(stages: Stages<'t, 'm>);
        cos_sin(cos_sin: &'t Tensor<'m>);
    }
}

impl<'m> Validate<'m> for RopeSetRows<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let Self { src, positions, dst, rope, cos_sin, stages, .. } = *self;
        let mut op = ApplyRope { src, positions, dst, rope, cos_sin, stages }.heads(&mut memory)?;
        let lane = &mut op.lanes[0];
        let view = memory.add_heads(Role::Dst, dst, Accepts::CacheTypes)?;
        let [batches, _, heads, width] = lane.src.shape;
        if view.shape != [batches, view.shape[1], heads, width] {
            let expected = format!("be [{batches}, R, {heads}, {width}]");
            return Err(memory.wrong_shape(Role::Dst, expected));
        }
        lane.cache = Some(view.addressed(Addressing::Rows { axis: 1 }));
        op.rows = Some(memory.add_indices(Role::Rows, self.rows, &lane.src, true)?);
        memory.finish(device, Op::Heads(op), &[])
    }
}
