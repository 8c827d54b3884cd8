//! From jobs to dispatches. Nothing here touches a device.
//!
//! A job starts as one [`Piece`], which is halved until its operands fit the device's bindings and
//! its work fits a grid. Each piece then takes the first kernel that suits it from a list that goes
//! from the most specialised to the general one, which suits every piece of its signature.

mod access;
mod attention;
mod bindings;
mod copy;
mod growth;
mod heads;
mod kernel;
mod operands;
mod params;
mod planner;
mod source;
#[cfg(all(test, feature = "conformance"))]
mod tests;

use arrayvec::ArrayVec;

pub(crate) use access::{Access, Scaling};
pub(crate) use attention::{Chunking, Sharing, SplitShape};
pub(crate) use bindings::Span;
pub(crate) use growth::Growth;
pub(crate) use heads::{HeadsShape, LaneShape};
pub(crate) use kernel::*;
pub(crate) use operands::*;
pub(crate) use source::{Dialect, source};

use crate::error::{Error, Result};
use crate::op::{Call, Op};
use crate::plan::{CopyJob, Job, lower};
use copy::CopyPiece;
use heads::HeadsPiece;
use planner::{Piece, Planner};

/// Shaders count elements in 32 bits, with room for the threads past the end.
const MAX_ELEMENTS: u64 = 1 << 31;
/// Shaders keep the last 32-bit value for a row that is skipped.
const MAX_ROWS: u64 = u32::MAX as u64;

/// What a device allows, and what it likes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// At most 2³¹.
    pub binding_bytes: u64,
    /// Of a storage binding's offset; at least 16.
    pub binding_alignment: u64,
    pub storage_bindings: usize,
    pub uniform_bytes: u64,
    pub groups_per_axis: u32,
    /// From this many elements on, there is work for every core with several heads a thread.
    pub deep_elements: u64,
    /// The workgroups of attention that keep every core busy. Registers allow three on a core, and a
    /// few more than the largest GPUs hold at once would run on their own at the end.
    pub busy_groups: u64,
    /// The entries that one of them takes at most, on average.
    pub entries_a_group: u64,
}

impl Limits {
    /// WebGPU's defaults, on a GPU.
    pub const WEBGPU: Self = Self {
        binding_bytes: 128 << 20,
        binding_alignment: 256,
        storage_bindings: 8,
        uniform_bytes: 64 << 10,
        groups_per_axis: 65_535,
        deep_elements: 1 << 20,
        busy_groups: 384,
        entries_a_group: 1 << 18,
    };
}

pub(crate) struct Dispatch {
    pub kernel: Kernel,
    /// For each of the kernel's bindings, the range that it touches, if any.
    pub spans: ArrayVec<Option<Span>, OPERANDS>,
    pub params: Vec<u8>,
    pub grid: [u32; 2],
    /// `None` if no counted kernel can do its work.
    pub growth: Option<Growth>,
}

/// Gives the dispatches for `call`, on `prepared` kernels or else on those that are best for it.
pub(crate) fn plan(
    call: &Call<'_, '_>,
    limits: &Limits,
    prepared: Option<&[Kernel]>,
) -> Result<Vec<Dispatch>> {
    let planner = Planner::new(&call.memory, limits);
    let mut dispatches = Vec::new();
    for piece in HeadsPiece::of(&call.op)?.iter().filter(|piece| !piece.is_empty()) {
        planner.cover_job(piece, prepared, &mut dispatches)?;
    }
    each_copy(&call.op, |piece| planner.cover_job(piece, prepared, &mut dispatches))?;
    if let Op::Attention(op) = &call.op {
        attention::plan(op, &planner, prepared, &mut dispatches)?;
    }
    check_table(call, &dispatches, limits)?;
    Ok(dispatches)
}

/// Operands are cut to fit a binding, but the table of a rotation is bound whole.
fn check_table(call: &Call<'_, '_>, dispatches: &[Dispatch], limits: &Limits) -> Result<()> {
    let requested = call.memory.table.map_or(0, |table| table.0.steps.len());
    let binds_table = |dispatch: &Dispatch| dispatch.kernel.table() == Some(Table::Storage);
    if requested > limits.binding_bytes && dispatches.iter().any(binds_table) {
        let what = "the binding that the table of `rope` needs, in bytes,";
        return Err(Error::Limit { what, requested, limit: limits.binding_bytes });
    }
    Ok(())
}

/// Gives the scratch memory that the dispatches for `op` need.
pub(crate) fn scratch_bytes(op: &Op, limits: &Limits) -> u64 {
    match op {
        Op::Attention(op) => attention::scratch_bytes(op, limits),
        _ => 0,
    }
}

fn each_copy(op: &Op, mut visit: impl FnMut(&CopyPiece) -> Result<()>) -> Result<()> {
    lower(op, |job| match job {
        // A move is a pass over heads here.
        Job::Copy(job) if job.gather.is_none() => {
            CopyPiece::of(job)?.iter().try_for_each(&mut visit)
        }
        _ => Ok(()),
    })
}

/// Gives dispatches on counted kernels, which can run any number of `call`'s first tokens, or `None`
/// if some dispatch can't count. If `is_deep`, they are the best for all the tokens, and else for few.
pub(crate) fn plan_counted(
    call: &Call<'_, '_>,
    limits: &Limits,
    is_deep: bool,
) -> Result<Option<Vec<(Dispatch, Growth)>>> {
    // A copy counts elements, and the first tokens are its first elements only in a single batch.
    if matches!(&call.op, Op::SetRows { src, .. } if src.shape[..2] != [1, 1]) {
        return Ok(None);
    }
    let deep_elements = if is_deep { limits.deep_elements } else { u64::MAX };
    let counted = |mut dispatch: Dispatch| {
        dispatch.kernel.is_counted = true;
        let growth = dispatch.growth.take().filter(|growth| growth.fits(limits.groups_per_axis))?;
        Some((dispatch, growth))
    };
    Ok(plan(call, &Limits { deep_elements, ..*limits }, None)?.into_iter().map(counted).collect())
}

/// Lists kernels that can run every call with this one's signature, and calls laid out like it fast.
pub(crate) fn kernels_to_prepare(call: &Call<'_, '_>, limits: &Limits) -> Result<Vec<Kernel>> {
    let planner = Planner::new(&call.memory, limits);
    let passes = HeadsPiece::of(&call.op)?;
    let mut found = Vec::from_iter(passes.iter().flat_map(|piece| piece.kernels(&planner)));
    match &call.op {
        Op::Attention(op) => found.extend(attention::kernels(op, &planner)?),
        op if passes.is_empty() => found.extend(copy_kernels(op, &planner)?),
        _ => {}
    }
    found.sort_by_key(Kernel::is_general);
    let mut kernels = Vec::new();
    for kernel in found {
        if !kernels.contains(&kernel) {
            kernels.push(kernel);
        }
    }
    Ok(kernels)
}

fn copy_kernels(op: &Op, planner: &Planner<'_>) -> Result<Vec<Kernel>> {
    let mut found = Vec::new();
    each_copy(op, |piece| {
        found.extend(piece.kernels(planner));
        Ok(())
    })?;
    if let Some(sample) = CopyJob::sample(op).filter(|_| found.is_empty()) {
        found.extend(CopyPiece::of(&sample)?.iter().flat_map(|piece| piece.kernels(planner)));
    }
    Ok(found)
}

fn check_rows(requested: u64) -> Result<()> {
    if requested > MAX_ROWS {
        return Err(Error::Limit { what: "the number of rows", requested, limit: MAX_ROWS });
    }
    Ok(())
}
