//! Plans the copy family.

use super::launch::{
    self, ABSENT, Args, COPY_THREADS, CopyArgs, CopySpec, Output, Rows, Side, WalkArgs,
};
use super::{Kernel, Launch, Target, below_limit, best_width, chunk_alignment};
use crate::DType;
use crate::error::Result;
use crate::format::BLOCK;
use crate::plan::{Axis, CopyJob, Divisor, Index, Walk};

const GENERAL_CHUNKS: u32 = 4;

/// Where moved rows are no multiple of 16 bytes, as those of a few blocks, chunks have so many words.
const NARROW_WORDS: [u32; 2] = [2, 1];

/// From this many elements on, a dense copy's ragged end is worth a launch of its own.
const WORTH_A_TAIL: u64 = 1 << 16;

pub(super) fn plan(
    job: &CopyJob,
    target: &Target,
    has: impl Fn(&Kernel) -> bool,
    emit: &mut impl FnMut(&Launch) -> Result<()>,
) -> Result<()> {
    let mut launch = |job: &CopyJob| {
        let chunks = target.chunks_for(job.count, job.dst.dtype.is_block());
        let specs = [vector_spec(job, chunks)].into_iter().chain(narrow_specs(job));
        let tuned = specs
            .filter_map(|spec| fitted(job, spec, target))
            .find(|&spec| has(&Kernel::Copy(spec)));
        emit(&launch(job, tuned.unwrap_or_else(|| general_spec(job)), target)?)
    };
    match split_tail(job) {
        Some(parts) => parts.iter().try_for_each(launch),
        None => launch(job),
    }
}

pub(super) fn kernels(job: &CopyJob, target: &Target) -> impl Iterator<Item = Kernel> {
    let vectors = target.chunk_counts.iter().map(|&chunks| vector_spec(job, chunks));
    let dtype = job.dst.dtype;
    let pool = move |vector| CopySpec { dst: Output::pooled(dtype, 4, 0, target), ..vector };
    let pooled = vectors.clone().filter(move |_| dtype.is_block()).map(pool);
    vectors.chain(pooled).chain(narrow_specs(job)).chain([general_spec(job)]).map(Kernel::Copy)
}

/// Takes any strides and any count: element by element, or eight at a time into blocks.
fn general_spec(job: &CopyJob) -> CopySpec {
    let quantises = job.dst.dtype.is_block();
    let dtype =
        |index: &Option<Index>| index.as_ref().map_or(ABSENT, |index| index.entries.dtype as u32);
    CopySpec {
        src: job.src.dtype as u32,
        dst: Output::direct(job.dst.dtype as u32, true),
        src_index: dtype(&job.gather),
        dst_index: dtype(&job.scatter),
        in_order: job.turns.is_some().into(),
        width: if quantises { 8 } else { 1 },
        chunks: if quantises { 1 } else { GENERAL_CHUNKS },
        piecemeal: (quantises && !job.src.dtype.is_block()).into(),
        general: 1,
    }
}

fn vector_spec(job: &CopyJob, chunks: u32) -> CopySpec {
    let spec = CopySpec { piecemeal: 0, general: 0, ..general_spec(job) };
    if job.verbatim {
        // With no arithmetic to hide and 16 bytes on both sides, shorter threads are faster.
        let word = DType::U32 as u32;
        return CopySpec {
            src: word,
            dst: Output::direct(word, true),
            width: 4,
            chunks: chunks.min(2),
            ..spec
        };
    }
    let width = best_width([job.src.dtype, job.dst.dtype], job.dst.dtype.is_block());
    CopySpec { chunks, width, ..spec }
}

fn narrow_specs(job: &CopyJob) -> impl Iterator<Item = CopySpec> {
    let specs = job.gather.is_some().then(|| vector_spec(job, 1)).into_iter();
    specs.flat_map(|spec| {
        NARROW_WORDS.map(|width| CopySpec { width, chunks: GENERAL_CHUNKS, ..spec })
    })
}

/// The job's elements in one chunk.
fn chunk_elements(job: &CopyJob, spec: &CopySpec) -> u32 {
    let is_words = job.verbatim && spec.general == 0;
    if is_words { spec.width * 4 / job.src.dtype.block_bytes() as u32 } else { spec.width }
}

/// `spec` with its blocks pooled where they can be, if its chunks fit the job's layout.
fn fitted(job: &CopyJob, mut spec: CopySpec, target: &Target) -> Option<CopySpec> {
    let (elements, dtype) = (chunk_elements(job, &spec), job.dst.dtype);
    let row_width = job.scatter.as_ref().map_or(0, |index| index.width);
    let bits = |walk: &Walk, index: &Option<Index>| {
        walk.address_bits() | index.as_ref().map_or(0, Index::address_bits)
    };
    // Chunks and teams are powers of two, so one remainder tests the run and the row together.
    let (dst_run, dst_bits) = (job.dst.run() | row_width, bits(&job.dst, &job.scatter));
    let fits = (job.src.run() | dst_run).is_multiple_of(elements.into())
        && bits(&job.src, &job.gather).is_multiple_of(chunk_alignment(job.src.dtype, elements))
        && dst_bits.is_multiple_of(chunk_alignment(dtype, elements))
        && job.count / u64::from(elements) < Divisor::LIMIT;
    if dtype.is_block() && dst_run.is_multiple_of(4 * BLOCK) && dst_bits.is_multiple_of(8) {
        spec.dst = Output::pooled(dtype, 4, 0, target);
    }
    fits.then_some(spec)
}

/// A long dense copy as whole chunks, and the few elements after them.
fn split_tail(job: &CopyJob) -> Option<[CopyJob; 2]> {
    let tail = job.count % u64::from(chunk_elements(job, &vector_spec(job, 1)));
    let is_dense = job.src.run() == job.count && job.dst.run() == job.count;
    if tail == 0 || job.count < WORTH_A_TAIL || !is_dense || job.scatter.is_some() {
        return None;
    }
    let part = |first: u64, count: u64| {
        let mut part = CopyJob { count, ..job.clone() };
        for walk in [&mut part.src, &mut part.dst] {
            walk.address += walk.dtype.bytes(first);
            walk.axes[0].size = count;
        }
        part
    };
    Some([part(0, job.count - tail), part(job.count - tail, tail)])
}

fn launch(job: &CopyJob, spec: CopySpec, target: &Target) -> Result<Launch> {
    let elements = u64::from(chunk_elements(job, &spec));
    let chunks = job.count / elements;
    let src_step = if spec.piecemeal == 0 { elements } else { 1 };
    let args = CopyArgs {
        chunks,
        turns: job.turns.unwrap_or(1),
        fault: target.fault,
        wide: (job.count >= Divisor::LIMIT).into(),
        src: side(&job.src, &job.gather, src_step, false)?,
        dst: side(&job.dst, &job.scatter, elements, true)?,
    };
    let groups = chunks.div_ceil((spec.chunks * COPY_THREADS).into());
    let groups = below_limit("the number of thread groups", groups)?;
    Ok(Launch { kernel: Kernel::Copy(spec), args: Args::Copy(args), groups })
}

fn side(walk: &Walk, index: &Option<Index>, elements: u64, is_written: bool) -> Result<Side> {
    let (walk, factor) = (in_chunks(walk, elements), walk.scale.factor(is_written));
    let mut side = Side { walk, factor, ..Side::default() };
    if let Some(index) = index {
        (side.index, side.turn_stride) = (in_chunks(&index.entries, elements), index.turn_stride);
        side.rows = Rows::of(index.rows)?;
    }
    Ok(side)
}

/// `walk` in steps of `elements`, which divides its innermost axis. Blocks stay blocks.
fn in_chunks(walk: &Walk, elements: u64) -> WalkArgs {
    let step = if walk.dtype.is_block() { 1 } else { elements };
    let inner = Axis { size: walk.axes[0].size / step, stride: walk.axes[0].stride * step };
    WalkArgs::new(walk.address, [inner].into_iter().chain(walk.axes[1..].iter().copied()))
}

impl WalkArgs {
    /// `axes` go innermost first, and there are at most [`MAX_AXES`](crate::plan::MAX_AXES).
    pub(super) fn new(address: u64, axes: impl Iterator<Item = Axis>) -> Self {
        let mut walk = Self { address, ..Self::default() };
        let mut axes = axes.filter(|axis| axis.size > 1).peekable();
        while let Some(Axis { size, stride }) = axes.next() {
            if axes.peek().is_none() {
                walk.outer_stride = stride;
                break;
            }
            let Divisor { multiplier, shift, .. } = Divisor::new(size);
            walk.inner[walk.inner_count as usize] =
                launch::Axis { size, stride, multiplier, shift };
            walk.inner_count += 1;
        }
        walk
    }
}
