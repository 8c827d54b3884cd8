//! From an operation to jobs: copies, and at most one pass over heads.

use arrayvec::ArrayVec;

use super::{Axis, Walk};
use crate::DType;
use crate::op::{Heads, Op, View};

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
}

/// Element `n` of `src` becomes element `n` of `dst`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CopyJob {
    /// Elements; never 0.
    pub count: u64,
    pub src: Walk,
    pub dst: Walk,
    pub scatter: Option<Scatter>,
    /// Bits move unchanged. Both dtypes are then `i32`, `f16` or `f8e4m3`, standing for their size.
    pub verbatim: bool,
}

/// Adds `stride` times a row index to each address of a destination.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scatter {
    /// From the number of an element, not of a block, to its row index.
    pub rows: Walk,
    /// Elements in a row.
    pub width: u64,
    /// The number of rows in the destination, possibly 0.
    pub limit: u64,
    pub stride: u64,
}

/// Calls `visit` with each job of `op`, and with none if there is nothing to do.
pub(crate) fn lower<E>(op: &Op, mut visit: impl FnMut(Job<'_>) -> Result<(), E>) -> Result<(), E> {
    let mut copy = |job: Option<CopyJob>| job.map_or(Ok(()), |job| visit(Job::Copy(&job)));
    match op {
        Op::Cpy { src, dst } => copy(CopyJob::between(src, dst)),
        Op::SetRows { src, rows, dst } => copy(CopyJob::scatter(src, rows, dst)),
        Op::Set { base, src, dst, region } => {
            if let Some(base) = base {
                match around_region(base, dst, region) {
                    Some(parts) => parts.iter().try_for_each(|part| {
                        let address = base.address + (part.address - dst.address);
                        copy(CopyJob::between(&View { role: base.role, address, ..*part }, part))
                    })?,
                    None => copy(CopyJob::between(base, dst))?,
                }
            }
            copy(CopyJob::between(src, region))
        }
        Op::Heads(heads) if heads.lanes.iter().all(|lane| lane.src.is_empty()) => Ok(()),
        Op::Heads(heads) => visit(Job::Heads(heads)),
    }
}

impl CopyJob {
    /// A job with the dtypes of every copy that `op` can lower to, even if `op` itself is empty.
    pub fn sample(op: &Op) -> Option<Self> {
        let one_block = |view: &View| {
            let strides = [0, 0, 0, view.dtype.block_bytes()];
            View { shape: [1, 1, 1, 32], strides, address: 0, ..*view }
        };
        match op {
            Op::Cpy { src, dst } | Op::Set { src, dst, .. } => {
                Self::between(&one_block(src), &one_block(dst))
            }
            Op::SetRows { src, rows, dst } => {
                let rows = View { shape: [1; 4], ..one_block(rows) };
                Self::scatter(&one_block(src), &rows, &one_block(dst))
            }
            Op::Heads(_) => None,
        }
    }

    fn between(src: &View, dst: &View) -> Option<Self> {
        (!src.is_empty()).then(|| Self::new(src, Walk::of(dst), None))
    }

    fn scatter(src: &View, rows: &View, dst: &View) -> Option<Self> {
        if src.is_empty() {
            return None;
        }
        let [outer, inner, tokens, width] = src.shape;
        let ([_, rows_outer, rows_inner, _], steps) = (rows.shape, rows.strides);
        let rows = Walk::along(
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
        // Without rows, the address and strides were never checked, and sums of them can overflow.
        let nowhere = View { address: 0, strides: [0, 0, 0, dst.dtype.block_bytes()], ..*dst };
        let dst = if dst.shape[2] == 0 { &nowhere } else { dst };
        let scatter = Scatter { rows, width, limit: dst.shape[2], stride: dst.strides[2] };
        let [outer_stride, inner_stride, _, step] = dst.strides;
        let row_zero =
            View { shape: src.shape, strides: [outer_stride, inner_stride, 0, step], ..*dst };
        Some(Self::new(src, Walk::of(&row_zero), Some(scatter)))
    }

    fn new(view: &View, dst: Walk, scatter: Option<Scatter>) -> Self {
        let (count, src) = (view.len(), Walk::of(view));
        if (src.dtype, src.scale) != (dst.dtype, dst.scale) {
            return Self { count, src, dst, scatter, verbatim: false };
        }
        let unit = match src.dtype.alignment() {
            1 => DType::F8E4M3,
            2 => DType::F16,
            _ => DType::I32,
        };
        let count = match src.dtype.is_block() {
            true => src.dtype.bytes(count) / unit.block_bytes(),
            false => count,
        };
        Self { count, src: src.retyped(unit), dst: dst.retyped(unit), scatter, verbatim: true }
    }
}

/// The parts of `dst` outside a large `region`, so that a copying `set` moves each byte once: what
/// lies before it, after it, and between its neighbours on each axis. Some can be empty.
fn around_region(base: &View, dst: &View, region: &View) -> Option<ArrayVec<View, 5>> {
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
        let mut view = View { address, shape, strides, ..*dst };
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
