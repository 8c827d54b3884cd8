//! From an operation to jobs: copies, a pass over heads, or attention.

use arrayvec::ArrayVec;

use super::{Axis, Walk};
use crate::op::{Attention, Heads, Move, Op, Operand, Role, Rows};

/// Below this many bytes, writing a region twice costs less than the launches that avoid it.
const SMALL_REGION: u64 = 4 << 20;
/// Shorter runs leave gaps that share memory transactions with them.
const SHORT_RUN: u64 = 256;

/// Work for one kernel family. Jobs run in order.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Job<'a> {
    Copy(&'a CopyJob),
    /// At least one lane is not empty.
    Heads(&'a Heads),
    /// Its output is not empty.
    Attention(&'a Attention),
}

/// Element `n` of `src` becomes element `n` of `dst`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CopyJob {
    /// Elements; never 0.
    pub count: u64,
    pub src: Walk,
    pub dst: Walk,
    /// Picks the source's rows. Only a job that scatters has one.
    pub gather: Option<Index>,
    /// Picks the destination's rows.
    pub scatter: Option<Index>,
    /// Where moves are in order, the job is the first of them, and each thread makes its part of it
    /// this many times, with the next pair of indices each time.
    pub turns: Option<u64>,
    /// Bits move unchanged. Both dtypes are then `u8`, `u16` or `u32`.
    pub verbatim: bool,
}

/// Moves each address of a walk, which stays in row 0, on to the row that an index picks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Index {
    /// From the number of an element, not of a block, to the address of its index.
    pub entries: Walk,
    /// Bytes from a turn's index to the next turn's.
    pub turn_stride: u64,
    /// Elements in a row.
    pub width: u64,
    pub rows: Rows,
}

impl Index {
    /// The bitwise or of all that adds up to a row's offset.
    pub fn address_bits(&self) -> u64 {
        self.rows.stride | self.rows.page_gap
    }
}

/// An indexed operand as `shape` elements that all lie in its row 0, and its rows.
fn first_row(operand: &Operand, shape: [u64; 4]) -> (Operand, Rows) {
    // Without rows, the address and strides were never checked, and sums of them can overflow.
    let nowhere =
        Operand { address: 0, strides: [0, 0, 0, operand.dtype.block_bytes()], ..*operand };
    let operand = if operand.is_empty() { &nowhere } else { operand };
    (Operand { shape, strides: operand.direct_strides(), ..*operand }, operand.rows())
}

/// Calls `visit` with each job of `op`, and with none if there is nothing to do.
pub(crate) fn lower<E>(op: &Op, mut visit: impl FnMut(Job<'_>) -> Result<(), E>) -> Result<(), E> {
    op.try_passes(|pass| lower_pass(pass, &mut visit))
}

fn lower_pass<E>(op: &Op, visit: &mut impl FnMut(Job<'_>) -> Result<(), E>) -> Result<(), E> {
    let mut copy = |job: Option<CopyJob>| job.map_or(Ok(()), |job| visit(Job::Copy(&job)));
    match op {
        Op::Cpy { src, dst } => copy(CopyJob::between(src, dst)),
        Op::SetRows { src, rows, dst } => copy(CopyJob::scatter(src, rows, dst)),
        Op::Set { base, src, dst, region } => {
            if let Some(base) = base {
                match around_region(base, dst, region) {
                    Some(parts) => parts.iter().try_for_each(|part| {
                        let address = base.address + (part.address - dst.address);
                        copy(CopyJob::between(&Operand { role: base.role, address, ..*part }, part))
                    })?,
                    None => copy(CopyJob::between(base, dst))?,
                }
            }
            copy(CopyJob::between(src, region))
        }
        Op::Move(op) => copy(CopyJob::moves(op)),
        Op::Heads(heads) if heads.lanes.iter().all(|lane| heads.elements(lane) == 0) => Ok(()),
        Op::Heads(heads) => visit(Job::Heads(heads)),
        Op::Attention(op) if op.out.is_empty() => Ok(()),
        Op::Attention(op) => visit(Job::Attention(op)),
    }
}

impl CopyJob {
    /// A job with the dtypes of every copy that the pass `op` can lower to, even if it is empty.
    pub fn sample(op: &Op) -> Option<Self> {
        let one_block = |view: &Operand| {
            let strides = [0, 0, 0, view.dtype.block_bytes()];
            Operand { shape: [1, 1, 1, 32], strides, address: 0, ..*view }
        };
        match op {
            Op::Cpy { src, dst } | Op::Set { src, dst, .. } => {
                Self::between(&one_block(src), &one_block(dst))
            }
            Op::SetRows { src, rows, dst } => {
                let rows = Operand { shape: [1; 4], ..one_block(rows) };
                Self::scatter(&one_block(src), &rows, &one_block(dst))
            }
            Op::Move(op) => {
                let [from, to] =
                    [&op.from, &op.to].map(|list| Operand { shape: [1; 4], ..one_block(list) });
                let [src, dst] = [&op.src, &op.dst].map(one_block);
                Self::moves(&Move { src, from, dst, to, ..*op })
            }
            Op::Heads(_) | Op::Attention(_) => None,
        }
    }

    fn between(src: &Operand, dst: &Operand) -> Option<Self> {
        (!src.is_empty()).then(|| Self::new(src, dst))
    }

    fn scatter(src: &Operand, rows: &Operand, dst: &Operand) -> Option<Self> {
        if src.is_empty() {
            return None;
        }
        let [outer, inner, tokens, width] = src.shape;
        let ([_, rows_outer, rows_inner, _], steps) = (rows.shape, rows.strides);
        let entries = Walk::along(
            rows,
            [
                (width, 0),
                (tokens, steps[3]),
                (rows_inner, steps[2]),
                (inner / rows_inner, 0),
                (rows_outer, steps[1]),
                (outer / rows_outer, 0),
            ],
        );
        let (dst, rows) = first_row(dst, src.shape);
        let scatter = Some(Index { entries, turn_stride: 0, width, rows });
        Some(Self { scatter, ..Self::new(src, &dst) })
    }

    /// A move is a scatter whose source has an index too.
    fn moves(op: &Move) -> Option<Self> {
        let &Move { ref src, ref from, ref dst, ref to, in_order, .. } = op;
        let ([.., heads, head_size], pairs) = (src.shape, from.shape[3]);
        let shape =
            [if in_order { pairs.min(1) } else { pairs }, src.tokens_an_index(), heads, head_size];
        if shape.contains(&0) {
            return None;
        }
        // In scratch the walk goes from pair to pair by itself, and the index adds nothing.
        let side = |own: &Operand, other: &Operand| match own.role {
            Role::Scratch => (*own, Rows { stride: 0, page_gap: 0, ..other.rows() }),
            _ => first_row(own, shape),
        };
        let ((src, src_rows), (dst, dst_rows)) = (side(src, dst), side(dst, src));
        let job = Self::new(&src, &dst);
        let index = |list: &Operand, rows| {
            let (width, turn_stride) = (job.count / shape[0], list.strides[3]);
            let entries = Walk::along(list, [(width, 0), (shape[0], turn_stride)]);
            Some(Index { entries, turn_stride, width, rows })
        };
        let (gather, scatter) = (index(from, src_rows), index(to, dst_rows));
        Some(Self { gather, scatter, turns: in_order.then_some(pairs), ..job })
    }

    fn new(from: &Operand, to: &Operand) -> Self {
        let (mut count, mut src, mut dst) = (from.len(), Walk::of(from), Walk::of(to));
        let verbatim = from.same_encoding(to);
        if verbatim {
            let carrier = from.dtype.carrier();
            count = from.dtype.blocks(count) * (from.dtype.block_bytes() / carrier.block_bytes());
            (src, dst) = (src.retyped(carrier), dst.retyped(carrier));
        }
        Self { count, src, dst, gather: None, scatter: None, turns: None, verbatim }
    }
}

/// The parts of `dst` outside a large `region`, so that a copying `set` moves each byte once: what
/// lies before it, after it, and between its neighbours on each axis. Some can be empty.
fn around_region(base: &Operand, dst: &Operand, region: &Operand) -> Option<ArrayVec<Operand, 5>> {
    let size = dst.dtype.block_bytes();
    if region.len() * size < SMALL_REGION || base.strides != dst.strides {
        return None;
    }
    let walk = Walk::of(region);
    let (mut covered, outer) = (walk.run() * size, &walk.axes[1..]);
    if covered < SHORT_RUN {
        return None;
    }
    let part = |address: u64, bytes: u64, axes: &[Axis]| {
        let (shape, strides) = ([1, 1, 1, bytes / size], [0, 0, 0, size]);
        let mut view = Operand { address, shape, strides, ..*dst };
        for (index, axis) in axes.iter().enumerate() {
            (view.shape[2 - index], view.strides[2 - index]) = (axis.size, axis.stride);
        }
        view
    };
    let mut parts = ArrayVec::new();
    parts.push(part(dst.address, region.address - dst.address, &[]));
    for (index, axis) in outer.iter().enumerate() {
        let mut gaps: ArrayVec<Axis, 3> = outer[index..].iter().copied().collect();
        gaps[0].size -= 1;
        parts.push(part(region.address + covered, axis.stride.checked_sub(covered)?, &gaps));
        covered += axis.stride * (axis.size - 1);
    }
    let end = region.address + covered;
    parts.push(part(end, dst.address + dst.len() * size - end, &[]));
    Some(parts)
}
