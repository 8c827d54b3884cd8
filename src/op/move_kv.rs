//! Moving slots or pages, within a cache or between two.

use super::check::{Accepts, is_same_view};
use super::setters::setters;
use super::{Call, Half, Memory, Move, Op, Operand, Remedies, RemedyPlane, Role, Validate};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// Copies slots or whole pages from `src` to `dst`, bits unchanged. The result is that of
/// `dst[to] = src[from]`: every read comes before every write.
///
/// Both are caches as in [`AppendKv`](crate::AppendKv), with one dtype, scale, `H` and `D`. They
/// are either exactly one view or share no byte. To move all layers of one allocation at once, view
/// the layers as heads. Dynamic scales move with their codes.
///
/// A pair with padding on either side is skipped. Any other pair with an index past the end is
/// skipped too, and raises the [row fault](Error::RowFault).
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct MoveKv<'t, 'm> {
    /// The cache that is read.
    pub src: &'t Tensor<'m>,
    /// Its slots or pages, `[N]`, which may repeat.
    pub from: &'t Tensor<'m>,
    /// The cache that is written. It may differ in size, and for slots in paging.
    pub dst: &'t Tensor<'m>,
    /// Where each of `from` goes, `[N]`.
    pub to: &'t Tensor<'m>,
    /// Whether the lists name pages, and not slots.
    pub by_pages: bool,
    /// The caller's promise that no destination is also a source. A move within one cache is then
    /// up to twice as fast, since it needn't pass through scratch memory.
    pub disjoint: bool,
    /// Whether the moves are instead made one after another, so that each sees those before it. That
    /// is slow for long lists.
    pub in_order: bool,
    /// Those of `dst`, whose copies of the destinations are renewed.
    pub(crate) remedies: Option<(&'t RemedyPlane<'m>, Half)>,
}

impl<'t, 'm> MoveKv<'t, 'm> {
    /// Slot `from[n]` of `src` goes to slot `to[n]` of `dst`.
    pub fn slots(
        src: &'t Tensor<'m>,
        from: &'t Tensor<'m>,
        dst: &'t Tensor<'m>,
        to: &'t Tensor<'m>,
    ) -> Self {
        Self {
            src,
            from,
            dst,
            to,
            by_pages: false,
            disjoint: false,
            in_order: false,
            remedies: None,
        }
    }

    /// Page `from[n]` of `src` goes to page `to[n]` of `dst`, whose pages are as long.
    pub fn pages(
        src: &'t Tensor<'m>,
        from: &'t Tensor<'m>,
        dst: &'t Tensor<'m>,
        to: &'t Tensor<'m>,
    ) -> Self {
        Self { by_pages: true, ..Self::slots(src, from, dst, to) }
    }

    setters! {
        disjoint(disjoint: bool);
        in_order(in_order: bool);
    }
}

impl<'m> Validate<'m> for MoveKv<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let src = memory.add_heads(Role::Src, self.src, Accepts::CacheTypes)?;
        let mut dst = memory.add_cache(Role::Dst, self.dst, &src)?;
        memory.add_side(Role::Dst, self.dst, Accepts::Only(src.dtype))?;
        if src.scale != dst.scale {
            let expected = format!("{}, like that of `src`", src.scale.value());
            return Err(Error::parameter("the scale of dst", dst.scale.value().into(), expected));
        }
        let mut src = src.addressed(dst.addressing);
        if self.by_pages {
            (src, dst) = (memory.paged(src, self.src)?, memory.paged(dst, self.dst)?);
            if src.shape[1] != dst.shape[1] {
                let expected = format!("have pages of {} slots, like `src`", src.shape[1]);
                return Err(memory.wrong_shape(Role::Dst, expected));
            }
        }
        let (from, to) =
            (memory.add_list(Role::From, self.from)?, memory.add_list(Role::To, self.to)?);
        memory.same_shape(&to, &from)?;
        // Zero strides make a list of any length, and no tensor's size bounds the elements moved.
        let [.., heads, width] = src.shape;
        let sizes = [from.shape[3], src.tokens_an_index(), heads, width];
        let elements = sizes.into_iter().fold(1, u64::saturating_mul);
        Error::check_limit("the number of elements to move", elements, 1 << 60)?;
        let scales = dynamic_scales(&memory, &src, &dst)?;
        let remedies =
            self.remedies.map(|(plane, half)| memory.add_remedies(Some(plane), half, &dst));
        let copies = remedies.transpose()?.flatten().and_then(Remedies::only_copies);
        let renewal = copies.map(|copies| (dst, copies));
        let [src, dst] = runs_as_heads(&memory, [src.codes(), dst.codes()])?;
        let both_scales = self.src.scales().zip(self.dst.scales()).filter(|_| scales.is_some());
        let is_in_place = is_same_view(self.src, self.dst)
            || both_scales.is_some_and(|(a, b)| is_same_view(a, b));
        let staging = (is_in_place && !self.disjoint && !self.in_order).then_some(0);
        let in_order = self.in_order;
        let op = Op::Move(Move { src, from, dst, to, in_order, scales, staging, renewal });
        memory.finish(device, op, &[(Role::Src, Role::Dst), (Role::SrcScales, Role::DstScales)])
    }
}

fn dynamic_scales(
    memory: &Memory<'_, '_>,
    src: &Operand,
    dst: &Operand,
) -> Result<Option<[Operand; 2]>> {
    let kind = |side: &Operand| side.scales.map(|scales| (scales.dtype, scales.group));
    if kind(src) != kind(dst) {
        return Err(memory.wrong_shape(Role::Dst, "have the kind of scales that `src` has".into()));
    }
    Ok(src.group().and(src.scales_view().zip(dst.scales_view())).map(Into::into))
}

/// Bits only move, so each run can count as a head.
fn runs_as_heads(memory: &Memory<'_, '_>, mut sides: [Operand; 2]) -> Result<[Operand; 2]> {
    let run = u64::from(sides[0].run.max(sides[1].run));
    for side in sides.iter_mut().filter(|_| run > 1) {
        let ([.., heads, width], [.., head, step]) = (side.shape, side.strides);
        let (runs, size) = (width / run, side.dtype.block_bytes());
        let (between, within) =
            if side.run == 1 { (step.wrapping_mul(run), step) } else { (step, size) };
        let follows = heads <= 1 || runs <= 1 || between.wrapping_mul(runs) == head;
        if !follows || ![1, run].contains(&side.run.into()) {
            let expected = format!("lie in evenly spaced runs of {run}, through all its heads");
            return Err(memory.wrong_shape(side.role, expected));
        }
        side.shape[2..].copy_from_slice(&[heads.saturating_mul(runs), run]);
        side.strides[2..].copy_from_slice(&[if runs > 1 { between } else { head }, within]);
        side.run = 1;
    }
    Ok(sides)
}
