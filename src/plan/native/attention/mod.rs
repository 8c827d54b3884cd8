//! Plans attention: one launch on the tensor cores or of the portable kernel, and a second that
//! merges partial results if sequences are cut. `kernels/common/attention/schedule.h` shows how.

pub(crate) mod args;
mod planes;
mod tensor_cores;

use args::{
    ATTENTION_THREADS, AttentionArgs, AttentionSpec, CacheArgs, CacheSpec, PORTABLE_QUERIES,
    PORTABLE_STEP, TILE,
};
use tensor_cores::{Shape, Workload};

use super::heads::{coding, dtype_of};
use super::heads_args::{indices, operand_args, remedy_args, scales_args};
use super::launch::{ABSENT, Args, Indices, OperandArgs, Rows};
use super::seating::is_dense;
use super::{Kernel, Launch, Target};
use crate::error::Result;
use crate::op::{Addressing, Attention, LINES, Operand};
use crate::plan::Divisor;

/// The same for every call, so that a prepared one never needs more. Few calls fill half of it.
pub(crate) const SCRATCH_BYTES: u64 = 8 << 20;

/// The groups of the portable kernel that a multiprocessor runs at once.
const PORTABLE_GROUPS: u32 = 2;

/// Setting a sequence up, or merging, takes about as long as so many rounds of tiles.
const FEW_ROUNDS: u32 = 4;

/// How a kernel's groups divide the work.
struct Grid {
    /// A group takes `width` of the queries of each of `heads` heads of the caches.
    heads: u32,
    width: u32,
    /// The tiles that a group works on at once.
    tiles_abreast: u32,
    resident_groups: u32,
}

pub(super) fn plan(
    op: &Attention,
    target: &Target,
    has: impl Fn(&Kernel) -> bool,
    emit: &mut impl FnMut(&Launch) -> Result<()>,
) -> Result<()> {
    let mut args = arguments(op, target)?;
    let tuned = Shape::best(op, Workload::of(op, target), target);
    let (kernel, grid) = match tuned.filter(|shape| has(&Kernel::TensorAttention(shape.spec))) {
        Some(Shape { spec, planes, resident_groups }) => {
            args.planes = planes;
            let (heads, width) = (spec.heads, spec.slice_width());
            let grid = Grid { heads, width, tiles_abreast: spec.teams, resident_groups };
            (Kernel::TensorAttention(spec), grid)
        }
        None => {
            let dense = Some(portable_kernel(op, true, target)).filter(has);
            let grid = Grid {
                heads: 1,
                width: PORTABLE_QUERIES,
                tiles_abreast: PORTABLE_STEP / TILE,
                resident_groups: PORTABLE_GROUPS,
            };
            (dense.unwrap_or_else(|| portable_kernel(op, false, target)), grid)
        }
    };
    let merge = merge_spec(op, target);
    let groups = share_out(&mut args, &grid, &merge, target);
    emit(&Launch { kernel, args: Args::Attention(args), groups })?;
    if args.shares == 0 {
        return Ok(());
    }
    // Many sequences have few partial results each, so a group of the merge takes several queries.
    let (jobs, queries) = (args.batches.min(args.shares - 1), args.tokens * args.heads.value);
    args.merged_queries =
        (jobs * queries).div_ceil(target.multiprocessors).min(merge.merge_width());
    let groups = jobs * queries.div_ceil(args.merged_queries);
    emit(&Launch { kernel: Kernel::MergeAttention(merge), args: Args::Attention(args), groups })
}

pub(super) fn kernels(op: &Attention, target: &Target) -> impl Iterator<Item = Kernel> {
    let tuned = Workload::ALL.map(|workload| Shape::best(op, workload, target));
    let dense = tuned.iter().any(Option::is_none).then(|| portable_kernel(op, true, target));
    let tuned = tuned.into_iter().flatten().map(|shape| Kernel::TensorAttention(shape.spec));
    let general = portable_kernel(op, false, target);
    tuned.chain(dense).chain([general, Kernel::MergeAttention(merge_spec(op, target))])
}

/// Cuts the work into one share for each set of slices that the device runs at once, and gives the
/// number of groups.
fn share_out(args: &mut AttentionArgs, grid: &Grid, merge: &AttentionSpec, target: &Target) -> u32 {
    let siblings = (args.tokens * args.group_size.value).div_ceil(grid.width);
    let slices = args.heads.value / args.group_size.value / grid.heads * siblings;
    (args.slices, args.sibling_slices) =
        (Divisor::new(slices.into()), Divisor::new(siblings.into()));
    args.least_share = grid.tiles_abreast;
    args.start_cost = if args.batches > 1 { FEW_ROUNDS * grid.tiles_abreast } else { 1 };

    let tiles = args.entries.div_ceil(TILE);
    let cost = u64::from(args.batches) * u64::from(args.start_cost + tiles);
    let parts = 2 * u64::from(args.tokens * args.heads.value) * u64::from(merge.partial_bytes());
    let shares = u64::from(target.multiprocessors * grid.resident_groups / slices)
        .min(SCRATCH_BYTES / parts)
        .min(cost / u64::from(args.least_share));
    // A merge takes the exact copies while it waits, which repays its launch on an idle device.
    let hides_copies = merge.has_copies != 0 && shares > 4 * u64::from(args.batches - 1);
    let pays = tiles > FEW_ROUNDS * grid.tiles_abreast || hides_copies;
    let is_cut = shares > 1 && pays && cost < Divisor::LIMIT;
    args.shares = if is_cut { shares as u32 } else { 0 };
    slices * if is_cut { args.shares } else { args.batches }
}

/// What a group with so many `threads` and `queries` needs to know of `op`, whatever its layout.
fn spec(op: &Attention, threads: u32, queries: u32, target: &Target) -> AttentionSpec {
    let cache = |cache: &Operand, hadamard: Option<u32>| CacheSpec {
        dtype: cache.dtype as u32,
        coding: coding(cache, false),
        head_size: cache.shape[3] as u32,
        hadamard: hadamard.unwrap_or(0),
        dense: cache.dtype.is_block().into(),
    };
    let exchanges = op.key_hadamard.max(op.value_hadamard) > Some(8 * target.subgroup);
    let shows_scores = op.soft_cap.is_some() || op.sinks.or(op.lse).is_some();
    let restores_means = op.balance().is_some() && shows_scores;
    let mean_products = if restores_means { op.k.shape[3] as u32 / 8 } else { 0 };
    let copy_scores = if op.copies().is_some() { LINES } else { 0 };
    // What follows starts at a line of 128 bytes.
    let remedy_words = (queries * (mean_products + copy_scores)).next_multiple_of(32);
    AttentionSpec {
        k: cache(&op.k, op.key_hadamard),
        v: cache(&op.v, op.value_hadamard),
        q: op.q.dtype as u32,
        out: op.out.dtype as u32,
        indices: dtype_of(op.indices.as_ref()),
        lengths: dtype_of(op.lengths.as_ref()),
        starts: dtype_of(op.starts.as_ref()),
        mask: dtype_of(op.mask.as_ref()),
        sinks: dtype_of(op.sinks.as_ref()),
        caps_scores: op.soft_cap.is_some().into(),
        is_balanced: op.balance().is_some().into(),
        restores_means: restores_means.into(),
        has_copies: op.copies().is_some().into(),
        reserved_words: remedy_words + if exchanges { 8 * threads } else { 0 },
    }
}

/// Unless it `is_fitted` to the caches' layout, it takes any.
fn portable_kernel(op: &Attention, is_fitted: bool, target: &Target) -> Kernel {
    let mut spec = spec(op, ATTENTION_THREADS, PORTABLE_QUERIES, target);
    for (spec, cache) in [(&mut spec.k, &op.k), (&mut spec.v, &op.v)] {
        spec.dense |=
            u32::from(is_fitted && cache.shape[3].is_multiple_of(8) && is_dense(cache, 8));
    }
    Kernel::PortableAttention(spec)
}

/// The merge reads no codes, so all formats share its kernels. It reads queries only for the copies.
fn merge_spec(op: &Attention, target: &Target) -> AttentionSpec {
    let with_room = |queries| spec(op, ATTENTION_THREADS, queries, target);
    let spec = with_room(0);
    let [k, v] = [spec.k, spec.v].map(|CacheSpec { head_size, hadamard, .. }| CacheSpec {
        head_size,
        hadamard,
        ..CacheSpec::default()
    });
    if op.copies().is_some() {
        return AttentionSpec { k, v, ..with_room(spec.merge_width()) };
    }
    let AttentionSpec { out, lengths, starts, mask, sinks, reserved_words, .. } = spec;
    let rest = AttentionSpec { q: ABSENT, indices: ABSENT, ..AttentionSpec::default() };
    AttentionSpec { v, out, lengths, starts, mask, sinks, reserved_words, ..rest }
}

/// Kernels turn a page into slots, and take an entry of a dense cache as its row.
fn by_row(cache: &Operand) -> Operand {
    cache.addressed(if cache.is_indexed() {
        Addressing::Slots
    } else {
        Addressing::Rows { axis: 1 }
    })
}

/// All but what depends on the kernel.
fn arguments(op: &Attention, target: &Target) -> Result<AttentionArgs> {
    let cache = |cache: &Operand, remedies| -> Result<_> {
        let (cache, remedies) = (by_row(cache), remedy_args(remedies));
        let (codes, scales) = (operand_args(&cache, false), scales_args(&cache)?);
        Ok(CacheArgs { codes, scales, rows: Rows::of(cache.rows())?, remedies })
    };
    let optional = |view: Option<Operand>| {
        view.map_or_else(OperandArgs::default, |view| operand_args(&view, false))
    };
    let list = |view: Option<Operand>| view.map_or_else(Indices::default, |view| indices(&view));
    let (lengths, lse) = (list(op.lengths), optional(op.lse));
    let [batches, tokens, heads, _] = op.q.shape.map(|size| size as u32);
    Ok(AttentionArgs {
        q: operand_args(&op.q, false),
        out: operand_args(&op.out, true),
        mask: optional(op.mask),
        sinks: optional(op.sinks),
        // These two lack a last axis, so their own come one later.
        lse: OperandArgs { batch: lse.token, token: lse.head, head: lse.element, ..lse },
        lengths: Indices { batch: lengths.token, ..lengths },
        k: cache(&op.k, op.remedies[0])?,
        v: cache(&op.v, op.remedies[1])?,
        indices: list(op.indices),
        starts: list(op.starts),
        index_limit: op.k.rows().count.min(i64::MAX as u64),
        window: op.window.unwrap_or(u64::MAX).min(1 << 62),
        scratch: op.scratch,
        fault: target.fault,
        page_size: Divisor::new(op.k.tokens_an_index()),
        group_size: Divisor::new(op.group_size()),
        batches,
        tokens,
        heads: Divisor::new(heads.into()),
        entries: op.entries as u32,
        scale: op.scale,
        soft_cap: op.soft_cap.unwrap_or(0.0),
        ..AttentionArgs::default()
    })
}
