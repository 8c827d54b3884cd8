//! The operations that take several passes over a cache, as plain ones that follow each other.
//!
//! Threads run in no order, so within one launch a slot can be overwritten before it is read. Where
//! the lists allow that, the listed slots are *staged*: one pass gathers them all into scratch
//! memory, and the next scatters them from there. Columns don't depend on each other, so a large
//! call does this for one slice of them at a time, and the scratch stays small:
//!
//! ```text
//! slot     cache           scratch      cache
//! 0        a a | A A       b b          b b | A A
//! 1        b b | B B   →   c c      →   c c | B B      and then the same for the slice A B C
//! 2        c c | C C                    c c | C C
//! ```

use std::convert::Infallible;

use super::read_kv::carry_blocks;
use super::{Addressing, Heads, Lane, Move, Op, Operand, Remedies, Scale};
use crate::format::DType;

/// The most scratch that staging takes, unless the slices would get too narrow.
pub(crate) const STAGING_BYTES: u64 = 32 << 20;
/// Shorter pieces of scattered slots waste the memory's bandwidth.
const NARROWEST_SLICE: u64 = 256;

impl Op {
    /// Visits its passes in order. None of them is staged, or moves scales beside its codes.
    #[inline]
    pub fn try_passes<E>(&self, mut visit: impl FnMut(&Self) -> Result<(), E>) -> Result<(), E> {
        match self {
            Self::Move(op) => {
                op.planes().try_for_each(|plane| plane.try_passes(&mut visit))?;
                op.renewing_pass().map_or(Ok(()), |pass| visit(&Self::Heads(pass)))
            }
            Self::Heads(op @ Heads { staging: Some(address), .. }) => {
                let mut first_head = 0;
                Slices::of_shift(op).each().try_for_each(|cache| {
                    let lane = Lane { src: cache, ..op.lanes[0].of_heads(first_head) };
                    first_head += cache.shape[2];
                    shift_passes(op, &lane, *address).iter().try_for_each(&mut visit)
                })
            }
            _ => visit(self),
        }
    }

    /// The same as a list. An empty call has passes too, so that its kernels can be prepared.
    pub fn passes(&self) -> Vec<Self> {
        let mut passes = Vec::new();
        let Ok(()) = self.try_passes(|pass| {
            passes.push(pass.clone());
            Ok::<_, Infallible>(())
        });
        passes
    }

    /// The scratch that its passes need. Fewer tokens never need more.
    #[inline]
    pub fn staging_bytes(&self) -> u64 {
        match self {
            Self::Move(op @ Move { staging: Some(_), .. }) => {
                op.planes().map(|plane| Slices::of_move(&plane).bytes()).fold(0, u64::max)
            }
            Self::Heads(op @ Heads { staging: Some(_), .. }) => Slices::of_shift(op).bytes(),
            _ => 0,
        }
    }
}

impl Move {
    /// The move of its codes, and that of its scales.
    fn planes(&self) -> impl Iterator<Item = Self> {
        [[self.src, self.dst]].into_iter().chain(self.scales).map(|sides| {
            let has_slots = !sides.iter().any(Operand::is_empty);
            let [src, dst] =
                if has_slots { in_memory_order(sides) } else { sides.map(only_for_faults) };
            let staging = self.staging.filter(|_| has_slots);
            Self { src, dst, scales: None, staging, renewal: None, ..*self }
        })
    }

    /// Decodes the destinations into their copies.
    pub fn renewing_pass(&self) -> Option<Heads> {
        let (dst, copies) = self.renewal?;
        let lane = Lane { remedies: Some(copies), ..Lane::of(dst) };
        let (tokens, rows) = (self.to.shape[3], Some(self.to));
        Some(Heads { batches: 1, tokens, rows, ..Heads::of(lane) })
    }

    fn try_passes<E>(self, visit: &mut impl FnMut(&Op) -> Result<(), E>) -> Result<(), E> {
        let Some(address) = self.staging else { return visit(&Op::Move(self)) };
        let plain = Self { staging: None, ..self };
        let sources = Slices::of_move(&self);
        let destinations = Slices { cache: self.dst, ..sources };
        sources.each().zip(destinations.each()).try_for_each(|(src, dst)| {
            let [.., heads, width] = src.shape;
            let rows =
                src.staged(address, [self.from.shape[3], src.tokens_an_index(), heads, width]);
            visit(&Op::Move(Self { src, dst: rows, ..plain }))?;
            visit(&Op::Move(Self { src: rows, dst, ..plain }))
        })
    }
}

/// Where a page is one run of bytes that is laid out alike on both sides, the order of its axes doesn't
/// matter. So it moves as a page of dense slots, which every back end copies straight through.
fn in_memory_order(sides @ [src, dst]: [Operand; 2]) -> [Operand; 2] {
    let ([_, slots, heads, width], [_, slot, head, step]) = (src.shape, src.strides);
    let mut axes = [(slot, slots), (head, heads), (step, src.dtype.blocks(width))];
    axes.sort_unstable();
    let follows = |bytes: u64, &(stride, size): &(u64, u64)| {
        bytes.checked_mul(size).filter(|_| size == 1 || stride == bytes)
    };
    let is_one_run = axes.iter().try_fold(src.dtype.block_bytes(), follows).is_some();
    if src.addressing != Addressing::Pages || !is_one_run || src.strides[1..] != dst.strides[1..] {
        return sides;
    }
    let [_, slot, head, step] = src.staged(0, src.shape).strides;
    sides.map(|side| Operand { strides: [side.strides[0], slot, head, step], ..side })
}

/// Where a cache has no slots, all that is left to do is to raise the fault, and one block a pair
/// does that. No memory bounds such a cache's other sizes.
fn only_for_faults(cache: Operand) -> Operand {
    let [pages, page_size, heads, width] = cache.shape;
    let page_size =
        if cache.addressing == Addressing::Pages { page_size.min(1) } else { page_size };
    Operand { shape: [pages, page_size, heads.min(1), width.min(cache.dtype.block_len())], ..cache }
}

/// What a shift's keys are staged as: their own bits, or f32 where those don't say everything.
fn staged_keys(lane: &Lane) -> Operand {
    match lane.src.scales.is_some() || lane.stage_flags().reads_copies {
        true => Operand { dtype: DType::F32, scale: Scale::None, ..lane.src },
        false => lane.src,
    }
}

/// Reads the listed slots of `lane`, which is a slice of `op`'s, and shifts them on their way back.
fn shift_passes(op: &Heads, lane: &Lane, address: u64) -> [Op; 2] {
    let (cache, [.., heads, width]) = (lane.src, lane.src.shape);
    let keys = staged_keys(lane).staged(address, [1, op.tokens, heads, width]);
    let keys = keys.addressed(Addressing::Direct);
    let src_remedies = lane.src_remedies.and_then(Remedies::only_copies);
    let mut gather = Lane { src_remedies, out: Some(keys), ..Lane::of(cache) };
    carry_blocks(&mut gather);
    let gather = Heads { batches: 1, tokens: op.tokens, rows: op.rows, ..Heads::of(gather) };
    let mut scatter = Heads { staging: None, ..op.clone() };
    let src_remedies = lane.src_remedies.and_then(Remedies::only_balance);
    scatter.lanes[0] = Lane { src: keys, src_remedies, cache: Some(cache), ..*lane };
    [gather, scatter].map(Op::Heads)
}

/// How a cache is cut along its heads, and if need be along their columns.
#[derive(Clone, Copy)]
struct Slices {
    cache: Operand,
    /// What each slice stages: so many slots, in this dtype.
    slots: u64,
    dtype: DType,
    needs_whole_heads: bool,
}

impl Slices {
    fn of_move(Move { src, from, .. }: &Move) -> Self {
        let slots = from.shape[3].saturating_mul(src.tokens_an_index());
        Self { cache: *src, slots, dtype: src.dtype, needs_whole_heads: false }
    }

    fn of_shift(op: &Heads) -> Self {
        let (cache, dtype) = (op.lanes[0].src, staged_keys(&op.lanes[0]).dtype);
        Self { cache, slots: op.tokens, dtype, needs_whole_heads: true }
    }

    fn head_bytes(&self) -> u64 {
        self.dtype.bytes(self.cache.shape[3])
    }

    /// The most bytes of a slot that are in one slice.
    fn widest(&self) -> u64 {
        let least = if self.needs_whole_heads { self.head_bytes() } else { 0 };
        (STAGING_BYTES / self.slots.max(1)).max(2 * NARROWEST_SLICE).max(least)
    }

    fn bytes(&self) -> u64 {
        let all = [self.slots, self.cache.shape[2], self.head_bytes()];
        let most = self.slots.saturating_mul(self.widest()).max(STAGING_BYTES);
        all.into_iter().fold(1, u64::saturating_mul).min(most)
    }

    /// Gives at least one. Sizes that are powers of two keep every slice aligned.
    fn each(self) -> impl Iterator<Item = Operand> {
        let (Self { cache, dtype, .. }, [.., heads, width]) = (self, self.cache.shape);
        let fitting = |bytes: u64| 1 << (self.widest() / bytes).max(1).ilog2();
        let is_whole = cache.is_empty()
            || self.slots == 0
            || heads.saturating_mul(self.head_bytes()) <= self.widest();
        let steps: [u64; 2] = match is_whole {
            true => [heads.max(1), width.max(1)],
            false if self.head_bytes() <= self.widest() => [fitting(self.head_bytes()), width],
            false => [1, fitting(dtype.block_bytes()) * dtype.block_len()],
        };
        let along = move |whole: Operand, axis: usize| {
            let (size, step) = (whole.shape[axis], steps[axis - 2]);
            (0..size.div_ceil(step).max(1))
                .map(move |part| whole.narrowed(axis, part * step, step.min(size - part * step)))
        };
        along(cache, 2).flat_map(move |heads| along(heads, 3))
    }
}
