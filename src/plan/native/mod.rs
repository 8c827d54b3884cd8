//! From jobs to launches of the kernels in `kernels/common`, which CUDA and SYCL share.
//!
//! Each job has a best kernel, and a general one that depends on nothing that may change after
//! preparing. The general one takes over when the best wasn't compiled.

pub(crate) mod attention;
mod copy;
mod heads;
mod heads_args;
pub(crate) mod launch;
mod seating;
pub(crate) mod source;
mod transpose;

use std::collections::HashSet;

pub(crate) use launch::{Kernel, Launch};

use super::{CopyJob, Divisor, Job, lower};
use crate::DType;
use crate::error::{Error, Result};
use crate::op::{self, Op};
use launch::{Output, Rows};

/// The widest memory access, in bytes.
const ACCESS: u64 = 16;

/// What the planner knows of a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Threads that can shuffle among themselves: 8, 16 or 32.
    pub subgroup: u32,
    /// Threads that the device runs at once.
    pub resident_threads: u64,
    pub multiprocessors: u32,
    pub tensor_cores: Option<TensorCores>,
    /// How many chunks a thread of a tuned kernel can take, the fewest first.
    pub chunk_counts: &'static [u32],
    /// The address of the row fault's word.
    pub fault: u64,
}

/// What attention's tensor-core kernel can count on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorCores {
    /// The most that a group can have.
    pub shared_bytes: u32,
    /// Whether short calls get a kernel of their own.
    pub has_short_calls: bool,
}

/// What the size of a call decides about its tuned kernel.
#[derive(Clone, Copy, Debug)]
struct Size {
    chunks: u32,
    /// Whether it waits for memory's bandwidth, and not for its longest thread.
    is_large: bool,
}

impl Target {
    /// What the kernels were tuned on. Other CUDA devices differ from it only in their size.
    pub const H100: Self = Self {
        subgroup: 32,
        resident_threads: 132 * 2048,
        multiprocessors: 132,
        tensor_cores: Some(TensorCores { shared_bytes: 227 << 10, has_short_calls: true }),
        chunk_counts: &[1, 2, 4],
        fault: 0,
    };

    /// More chunks a thread keep more loads in flight and share more angles, but lengthen each
    /// thread. Among floats that pays once every multiprocessor has a sub-group. Quantising makes a
    /// thread so long that it pays only when the device is nearly full.
    fn chunks_for(&self, elements: u64, quantises: bool) -> u32 {
        let pays = |&chunks: &u32| {
            // The share of the device's threads that must stay busy: 1/64 among floats, and for
            // quantising 1/4 with two chunks a thread and all of them with four.
            let (width, sixty_fourths) = if quantises { (8, 4 * chunks * chunks) } else { (4, 1) };
            elements / width >= u64::from(chunks * sixty_fourths) * self.resident_threads / 64
        };
        self.chunk_counts.iter().copied().rfind(pays).unwrap_or(self.chunk_counts[0])
    }

    /// A call is large once it fills a sixth of the device with threads of 32 elements.
    fn size_for(&self, elements: u64, quantises: bool) -> Size {
        let chunks = self.chunks_for(elements, quantises);
        let is_full = elements / 32 >= self.resident_threads / 6;
        Size { chunks, is_large: is_full && self.chunk_counts.last() == Some(&chunks) }
    }

    /// All that [`size_for`](Self::size_for) can give.
    fn sizes(&self) -> impl Iterator<Item = Size> {
        let small = self.chunk_counts.iter().filter(|_| self.resident_threads / 6 > 0);
        let large = self.chunk_counts.last().map(|&chunks| Size { chunks, is_large: true });
        small.map(|&chunks| Size { chunks, is_large: false }).chain(large)
    }
}

/// Calls `emit` with each launch of `op`, using tuned kernels only where `has` them.
pub(crate) fn plan(
    op: &Op,
    target: &Target,
    has: impl Fn(&Kernel) -> bool,
    mut emit: impl FnMut(&Launch) -> Result<()>,
) -> Result<()> {
    lower(op, |job| match job {
        Job::Copy(job) => match transpose::plan(job).filter(|launch| has(&launch.kernel)) {
            Some(launch) => emit(&launch),
            None => copy::plan(job, target, &has, &mut emit),
        },
        Job::Heads(op) => heads::plan(op, target, &has, &mut emit),
        Job::Attention(op) => attention::plan(op, target, &has, &mut emit),
    })
}

/// The kernels to compile for `op`, so that [`plan`] serves any op with its signature.
pub(crate) fn reachable(op: &Op, target: &Target) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for pass in op.passes() {
        if let Op::Heads(op) = &pass {
            kernels.extend(heads::kernels(op, target));
        }
        if let Some(job) = CopyJob::sample(&pass) {
            kernels.extend(copy::kernels(&job, target).chain(transpose::kernels(&job)));
        }
    }
    if let Op::Attention(op) = op {
        kernels.extend(attention::kernels(op, target));
    }
    let mut seen = HashSet::new();
    kernels.retain(|kernel| seen.insert(*kernel));
    kernels
}

/// Elements in a chunk: as many as make the widest operand's access 16 bytes, and 8 to quantise.
fn best_width(dtypes: impl IntoIterator<Item = DType>, quantises: bool) -> u32 {
    if !quantises && dtypes.into_iter().any(|dtype| dtype.block_bytes() == 4) { 4 } else { 8 }
}

/// What the address of a chunk of `width` elements must be a multiple of.
fn chunk_alignment(dtype: DType, width: u32) -> u64 {
    if dtype.is_block() { 2 } else { ACCESS.min(dtype.block_bytes() * u64::from(width)) }
}

impl Output {
    const ABSENT: Self = Self { dtype: launch::ABSENT, dense: 0, team: 0, word: 0, keeps_bits: 0 };

    fn direct(dtype: u32, dense: bool) -> Self {
        Self { dtype, dense: dense.into(), ..Self::ABSENT }
    }

    /// Blocks stored by the largest team that a run of `blocks` allows, if any. `address_bits` is
    /// the bitwise or of all that adds up to a run's address.
    fn pooled(dtype: DType, blocks: u64, address_bits: u64, target: &Target) -> Self {
        // A team has four threads a block, fits in a sub-group, and never straddles two runs.
        let pooled = common_power_of_two([blocks, u64::from(target.subgroup.min(16)) / 4]);
        // A word divides both where a team's bytes start and how many they are. Four `q8_0` blocks
        // are 136 bytes, which go as words of 8; a single one goes as it is, two bytes at a time.
        let word = common_power_of_two([address_bits, pooled * dtype.block_bytes(), 8]) as u32;
        let direct = Self::direct(dtype as u32, true);
        match word {
            ..4 => direct,
            // Without a header, each thread's codes are a word of their own.
            _ if dtype.format().header_bytes() == 0 => Self { word: 4, ..direct },
            _ => Self { team: 4 * pooled as u32, word, ..direct },
        }
    }
}

impl Rows {
    fn of(rows: op::Rows) -> Result<Self> {
        let op::Rows { count, stride, page_size, page_gap } = rows;
        if page_gap != 0 {
            below_limit("the number of slots in a paged cache", count)?;
        }
        // Kernels compare signed indices with the count.
        let count = count.min(i64::MAX as u64);
        Ok(Self { count, stride, page_gap, page_size: Divisor::new(page_size), padding: 0 })
    }
}

/// The largest power of two that divides all of `numbers`: the lowest bit that any of them has set.
fn common_power_of_two<const N: usize>(numbers: [u64; N]) -> u64 {
    1 << numbers.into_iter().fold(0, |bits, number| bits | number).trailing_zeros()
}

/// Refuses a count that kernels can't divide.
fn below_limit(what: &'static str, requested: u64) -> Result<u32> {
    let limit = Divisor::LIMIT - 1;
    if requested > limit {
        Err(Error::Limit { what, requested, limit })
    } else {
        Ok(requested as u32)
    }
}
