//! Shapes the tensor-core kernel: its teams, and their rings in shared memory.

use std::cmp::Reverse;

use super::args::{PlaneArgs, TensorCoreSpec};
use super::planes::Planes;
use crate::DType;
use crate::op::{Attention, Operand};
use crate::plan::native::Target;

/// A multiprocessor's registers, and the warps that it runs at a time.
const REGISTERS: u32 = 1 << 16;
const SCHEDULERS: u32 = 4;
/// The bytes that memory delivers at least.
const SECTOR: u32 = 32;

/// A group of the merge ends half a microsecond sooner if it can wait beside attention's. It takes
/// as many registers as so many of attention's warps, and so much shared memory.
const MERGE_WARPS: u32 = 4;
const MERGE_BYTES: u32 = 11 << 10;

/// A ring of three stages keeps a tile in flight while the next is awaited.
const STAGES: u32 = 3;
/// Rings of so many bytes in all keep memory busy. More only take longer to fill and to drain.
const RING_BYTES: u32 = 112 << 10;

/// The kinds of call that get a kernel of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Workload {
    /// Setting up takes about as long as reading, so groups are small and hide each other's waits.
    Short,
    Long,
    /// A long one with more than eight queries a head, which reads a tile once for sixteen.
    Wide,
}

impl Workload {
    pub const ALL: [Self; 3] = [Self::Short, Self::Long, Self::Wide];
    /// A call is short if each sequence, or each multiprocessor, has at most so much to read.
    const SHORT_ENTRIES: u64 = 512;
    const SHORT_BYTES: u64 = 160 << 10;

    pub fn of(op: &Attention, target: &Target) -> Self {
        let [batches, tokens, ..] = op.q.shape;
        let octets = batches * op.k.shape[2] * (tokens * op.group_size()).div_ceil(8);
        let head_bytes = op.k.dtype.bytes(op.k.shape[3]) + op.v.dtype.bytes(op.v.shape[3]);
        let bytes = (octets * head_bytes).saturating_mul(op.entries);
        // With a mask the tokens are often of different sequences, and then share no tile.
        let sharing_tokens = if op.mask.is_some() { 1 } else { tokens };
        let is_short = op.entries <= Self::SHORT_ENTRIES
            || bytes <= Self::SHORT_BYTES * u64::from(target.multiprocessors);
        if is_short && target.tensor_cores.is_some_and(|cores| cores.has_short_calls) {
            Self::Short
        } else if sharing_tokens * op.group_size() > 8 {
            Self::Wide
        } else {
            Self::Long
        }
    }
}

/// What the registers allow.
#[derive(Clone, Copy)]
struct Warps {
    /// Each warp has so many times eight queries, and so many warps read one head.
    octets: u32,
    a_head: u32,
    /// The warps that a multiprocessor has registers for.
    fitting: u32,
}

impl Warps {
    fn of(op: &Attention, workload: Workload) -> Option<Self> {
        // A thread holds its part of eight queries, of their sums and of their softmax.
        let octet = (op.k.shape[3] / 8 + op.v.shape[3] / 4) as u32 + 24;
        // Offsets and fifth bits take more to decode.
        let is_hard =
            |cache: &Operand| matches!(cache.dtype, DType::Q4_1 | DType::Q5_0 | DType::Q5_1);
        let working = if is_hard(&op.k) || is_hard(&op.v) { 72 } else { 56 };
        let (octets, a_head) = match workload {
            Workload::Wide if 2 * octet + working <= 256 => (2, 1),
            Workload::Wide => (1, 2),
            _ => (1, 1),
        };
        // A thread has 255 registers, and can make do with 32 of them for its work.
        let fitting = (REGISTERS / 32 / (octets * octet + working)).clamp(8, 20);
        (octet + 32 <= 256).then_some(Self { octets, a_head, fitting })
    }
}

/// A kernel, and what goes with it.
pub(super) struct Shape {
    pub spec: TensorCoreSpec,
    pub planes: [PlaneArgs; 4],
    /// The groups that a multiprocessor is given at once.
    pub resident_groups: u32,
}

impl Shape {
    /// The fastest for `op`, if the tensor cores can take it.
    pub fn best(op: &Attention, workload: Workload, target: &Target) -> Option<Self> {
        if !takes(&op.k) || !takes(&op.v) {
            return None;
        }
        let warps = Warps::of(op, workload)?;
        // Fewer heads leave fewer partial results, so more are taken only to copy faster.
        (1..=8)
            .filter(|&heads| op.k.shape[2].is_multiple_of(heads.into()))
            .filter_map(|heads| Self::with_heads(op, heads, warps, workload, target))
            .min_by_key(|shape| (workload != Workload::Short).then(|| shape.slowness()))
    }

    fn with_heads(
        op: &Attention,
        heads: u32,
        warps: Warps,
        workload: Workload,
        target: &Target,
    ) -> Option<Self> {
        let shared_bytes = target.tensor_cores?.shared_bytes.saturating_sub(MERGE_BYTES);
        let team_warps = heads * warps.a_head;
        let planes = Planes::new(op, heads.into()).filter(|_| team_warps <= warps.fitting)?;

        // The schedulers get equally many warps, since the slowest sets the pace.
        let evenly = |warps: u32| (warps / SCHEDULERS).max(1) * SCHEDULERS;
        let in_rings = RING_BYTES.min(shared_bytes) * team_warps / (STAGES * planes.stage_bytes);
        let resident_warps = evenly(in_rings.min((warps.fitting - 1).max(8)));
        let group_warps = if workload == Workload::Short { SCHEDULERS } else { resident_warps };
        let budgeted_warps =
            (resident_warps.max(team_warps) + MERGE_WARPS).min(evenly(warps.fitting));

        let with = |teams, stages| TensorCoreSpec {
            attention: super::spec(
                op,
                teams * team_warps * 32,
                team_warps * warps.octets * 8,
                target,
            ),
            planes: planes.specs,
            codes: planes.codes,
            scales: planes.scales,
            heads,
            warps_a_head: warps.a_head,
            octets: warps.octets,
            teams,
            stages,
            stage_bytes: planes.stage_bytes,
            row_lanes: (2 * team_warps).next_power_of_two().clamp(8, 32),
            budgeted_threads: 32 * budgeted_warps.max(team_warps),
        };
        let spec = (1..=(group_warps / team_warps).max(1))
            .rev()
            .flat_map(|teams| [with(teams, STAGES), with(teams, 2)])
            .find(|spec| spec.shared_bytes() <= shared_bytes)?;
        let resident_groups = (resident_warps / group_warps.max(team_warps)).max(1);
        Some(Self { spec, planes: planes.args, resident_groups })
    }

    /// What slows its copies, worst first.
    fn slowness(&self) -> impl Ord + use<> {
        let planes = || self.spec.planes.iter().filter(|plane| plane.bytes != 0);
        let bytes: u32 = planes().map(|plane| plane.bytes).sum();
        let copies: u32 = planes().map(|plane| plane.bytes / plane.width).sum();
        let fetched: u32 = planes().map(|plane| plane.bytes.next_multiple_of(SECTOR)).sum();
        let (is_narrow, is_wasteful) = (bytes < 8 * copies, fetched > bytes + bytes / 32);
        (is_narrow, self.spec.heads > SCHEDULERS, is_wasteful, Reverse(bytes.min(512)))
    }
}

/// Whether a cache is whole steps of 16 elements that are exact in 16 bits, with no scale inside a step.
fn takes(cache: &Operand) -> bool {
    let splits_steps = cache.dtype == DType::E2M1
        && cache.scales.is_some_and(|scales| {
            scales.dtype != DType::F8E4M3 && !scales.group.is_multiple_of(32)
        });
    cache.dtype != DType::F32
        && cache.shape[3].is_multiple_of(16)
        && !cache.is_empty()
        && !splits_steps
}
