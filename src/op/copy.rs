//! ggml's CPY, SET and SET_ROWS.

use super::check::{Accepts, check_no_self_overlap, is_same_view};
use super::setters::setters;
use super::{Addressing, Call, Heads, Lane, Memory, Op, Operand, Role, Stages, Validate};
use crate::device::Device;
use crate::error::{Error, LayoutError, Result};
use crate::format::DType;
use crate::tensor::{Layout, Tensor};

/// Copies and converts: element `n` of `src`, in row-major order, becomes element `n` of `dst`.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Cpy<'t, 'm> {
    /// What is read. Any dtype can be copied to itself.
    pub src: &'t Tensor<'m>,
    /// It has as many elements as `src`, and may be `src`. The shapes must be equal too with a
    /// transform, or if a side has scales in a tensor, a quantiser or runs.
    pub dst: &'t Tensor<'m>,
    /// A [`Stages::hadamard`] on the way.
    pub hadamard: Option<u32>,
}

impl<'t, 'm> Cpy<'t, 'm> {
    /// A copy with no transform.
    pub fn new(src: &'t Tensor<'m>, dst: &'t Tensor<'m>) -> Self {
        Self { src, dst, hadamard: None }
    }

    setters! {
        hadamard(hadamard: u32);
    }
}

impl<'m> Validate<'m> for Cpy<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let only_moves = self.src.dtype() == self.dst.dtype() && self.hadamard.is_none();
        let accepts = if only_moves { Accepts::Any } else { Accepts::CacheTypesAndI32 };
        let src = memory.add_side(Role::Src, self.src, accepts)?;
        let accepts = match src.dtype {
            _ if only_moves => Accepts::Any,
            DType::I32 => Accepts::FloatsAndI32,
            float if float.is_float() => Accepts::CacheTypesAndI32,
            _ => Accepts::CacheTypes,
        };
        let dst = memory.add_side(Role::Dst, self.dst, accepts)?;
        let op = if self.hadamard.is_some()
            || self.src.has_scales_or_runs()
            || self.dst.has_scales_or_runs()
        {
            let stages = Stages::new().then(self.hadamard);
            let lane = Lane { out: Some(dst), ..memory.lane(src, stages)? };
            memory.same_shape(&dst, &src)?;
            Op::Heads(Heads::of(lane))
        } else if src.len() == dst.len() {
            Op::Cpy { src, dst }
        } else {
            let expected = format!("hold {} elements, like `src`", src.len());
            return Err(memory.wrong_shape(Role::Dst, expected));
        };
        memory.finish(device, op, &[(Role::Src, Role::Dst), (Role::SrcScales, Role::DstScales)])
    }
}

/// Writes `src` over one region of a contiguous tensor, in place or into a copy.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Set<'t, 'm> {
    /// What the region gets, and its shape.
    pub src: &'t Tensor<'m>,
    /// A contiguous tensor of `src`'s dtype.
    pub dst: &'t Tensor<'m>,
    /// Where the region starts in `dst`, in bytes.
    pub offset: u64,
    /// The region's strides, in bytes.
    pub strides: &'t [u64],
    /// What fills the rest of `dst`, whose shape it has.
    pub base: Option<&'t Tensor<'m>>,
}

impl<'t, 'm> Set<'t, 'm> {
    /// Leaves the rest of `dst` as it is.
    pub fn new(src: &'t Tensor<'m>, dst: &'t Tensor<'m>, offset: u64, strides: &'t [u64]) -> Self {
        Self { base: None, src, dst, offset, strides }
    }

    setters! {
        base(base: &'t Tensor<'m>);
    }

    fn region(&self) -> Result<Operand> {
        let region = Layout::strided(self.src.dtype(), self.src.shape(), self.strides, self.offset)
            .map_err(|error| match error {
                Error::Layout(cause) => Error::Region(cause),
                other => other,
            })?;
        let (end, available) = (region.required_bytes(), self.dst.layout().extent());
        if end > available {
            return Err(Error::Region(LayoutError::OutOfBounds { end, available }));
        }
        check_no_self_overlap("region", &region)?;
        Ok(Operand::with_layout(Role::Dst, &region, self.dst.address().wrapping_add(self.offset)))
    }
}

impl<'m> Validate<'m> for Set<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let dst = memory.add(Role::Dst, self.dst, Accepts::FloatsAndI32)?;
        let src = memory.add(Role::Src, self.src, Accepts::Only(dst.dtype))?;
        if !self.dst.layout().is_contiguous() {
            let expected = format!("be contiguous, not strided {:?}", self.dst.layout().strides());
            return Err(memory.wrong_shape(Role::Dst, expected));
        }
        let mut base = None;
        if let Some(tensor) = self.base {
            let view = memory.add(Role::Base, tensor, Accepts::Only(dst.dtype))?;
            memory.same_shape(&view, &dst)?;
            base = (!is_same_view(tensor, self.dst)).then_some(view);
        }
        let op = Op::Set { base, src, dst, region: self.region()? };
        memory.finish(device, op, &[(Role::Base, Role::Dst)])
    }
}

/// Scatters and converts rows: row `t` of `src` goes to row `rows[t]` of `dst`.
///
/// A negative index, or a `u32` of all ones, is padding, and its row is skipped. An index past the
/// end is skipped too, and raises the [row fault](Error::RowFault).
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct SetRows<'t, 'm> {
    /// `[B2, B1, T, C]`. Leading axes may be left out, here and in the next two.
    pub src: &'t Tensor<'m>,
    /// `[b2, b1, T]`, repeated over the batches.
    pub rows: &'t Tensor<'m>,
    /// `[B2, B1, R, C]`.
    pub dst: &'t Tensor<'m>,
    /// Whether the three are instead `[T, H, D]`, `[T]` and `[R, H, D]`.
    pub by_tokens: bool,
}

impl<'t, 'm> SetRows<'t, 'm> {
    /// ggml's form, which scatters along the last axis but one.
    pub fn new(src: &'t Tensor<'m>, rows: &'t Tensor<'m>, dst: &'t Tensor<'m>) -> Self {
        Self { src, rows, dst, by_tokens: false }
    }

    /// Scatters the tokens of `src`, `[T, H, D]`, to the slots `rows`, `[T]`, of `dst`, `[R, H, D]`.
    pub fn tokens(src: &'t Tensor<'m>, rows: &'t Tensor<'m>, dst: &'t Tensor<'m>) -> Self {
        Self { by_tokens: true, ..Self::new(src, rows, dst) }
    }

    /// Refuses what isn't of the form of [`tokens`](Self::tokens).
    fn check_tokens(&self, memory: &Memory<'_, '_>) -> Result<()> {
        let (role, expected) = match *self.src.shape() {
            [tokens, _, _] if self.rows.shape() != [tokens] => {
                (Role::Rows, format!("be [{tokens}]"))
            }
            [_, heads, width] if self.dst.shape()[1..] != [heads, width] => {
                (Role::Dst, format!("be [R, {heads}, {width}]"))
            }
            [_, _, _] => return Ok(()),
            _ => (Role::Src, "be [T, H, D]".into()),
        };
        Err(memory.wrong_shape(role, expected))
    }
}

impl<'m> Validate<'m> for SetRows<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let src = memory.add(Role::Src, self.src, Accepts::FloatsAndI32)?;
        let accepts =
            if src.dtype.is_float() { Accepts::CacheTypes } else { Accepts::Only(src.dtype) };
        let dst = memory.add_side(Role::Dst, self.dst, accepts)?;
        let rows = memory.add(Role::Rows, self.rows, Accepts::Indices)?;
        let [src, dst] = match self.by_tokens {
            true => self.check_tokens(&memory).map(|()| heads_as_batches([src, dst]))?,
            false => [src, dst],
        };
        let hint = || match self.check_tokens(&memory) {
            Ok(()) => {
                "; to scatter [T, H, D] by tokens, use `SetRows::tokens`, or `by_tokens` in C"
            }
            Err(_) => "",
        };
        let [b2, b1, tokens, width] = src.shape;
        if dst.shape != [b2, b1, dst.shape[2], width] {
            let expected = format!("be [{b2}, {b1}, R, {width}]{}", hint());
            return Err(memory.wrong_shape(Role::Dst, expected));
        }
        let [one, rows_b2, rows_b1, count] = rows.shape;
        if (one, count) != (1, tokens) || !b2.is_multiple_of(rows_b2) || !b1.is_multiple_of(rows_b1)
        {
            let expected = format!("be [a divisor of {b2}, a divisor of {b1}, {tokens}]{}", hint());
            return Err(memory.wrong_shape(Role::Rows, expected));
        }
        let op = match self.dst.has_scales_or_runs() {
            true => Op::Heads(batches_as_heads(&memory, src, rows, dst)?),
            false => Op::SetRows { src, rows, dst: dst.addressed(Addressing::Rows { axis: 2 }) },
        };
        memory.finish(device, op, &[])
    }
}

/// The same scatter as a pass over heads, which are the inner batches and so share their rows.
fn batches_as_heads(
    memory: &Memory<'_, '_>,
    mut src: Operand,
    mut rows: Operand,
    mut dst: Operand,
) -> Result<Heads> {
    let [batches, _, tokens, _] = src.shape;
    if rows.shape[2] != 1 || ![1, batches].contains(&rows.shape[1]) {
        let expected = format!("be [{tokens}] or [{batches}, 1, {tokens}], for this `dst`");
        return Err(memory.wrong_shape(Role::Rows, expected));
    }
    [&mut src, &mut rows, &mut dst].into_iter().for_each(|operand| operand.swap_axes(1, 2));
    if dst.scales.is_some_and(|scales| scales.group == 0 && scales.strides[1] != 0) {
        return Err(
            memory.wrong_shape(Role::DstScales, "be [1], or go along heads and not rows".into())
        );
    }
    rows.shape[2] = batches;
    let cache = Some(dst.addressed(Addressing::Rows { axis: 1 }));
    Ok(Heads { rows: Some(rows), ..Heads::of(Lane { cache, ..Lane::of(src) }) })
}

/// Views `[T, H, D]` as `[H, T, D]`, and with one long head if both sides allow.
fn heads_as_batches(sides: [Operand; 2]) -> [Operand; 2] {
    let [src, dst] = sides.map(|side| side.with_joined_heads(side.shape[2]));
    src.zip(dst).map_or(sides, Into::into).map(|mut side: Operand| {
        side.swap_axes(1, 2);
        side
    })
}
