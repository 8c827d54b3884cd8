//! Shapes the tensor-core kernel: its teams, and their rings in shared memory.

use super::args::{PlaneArgs, TensorCoreSpec};
use super::planes::Planes;
use crate::DType;
use crate::op::{Attention, Operand};
use crate::plan::native::Target;

/// What a multiprocessor has, and the most that one thread can take.
const REGISTERS: u32 = 1 << 16;
const THREAD_REGISTERS: u32 = 255;
/// What a thread needs beside its queries and their sums.
const WORKING_REGISTERS: u32 = 56;
/// Shared memory that is left for the merge, whose groups wait beside attention's.
const SPARED_BYTES: u32 = 11 << 10;

/// The kernel for `op` if the tensor cores can take it, with 16 queries a head if it `is_wide`.
pub(super) fn best(
    op: &Attention,
    is_wide: bool,
    target: &Target,
) -> Option<(TensorCoreSpec, [PlaneArgs; 4])> {
    let shared_bytes = target.tensor_core_bytes?.saturating_sub(SPARED_BYTES);
    if !takes(&op.k) || !takes(&op.v) {
        return None;
    }
    let octet_registers = (op.k.shape[3] / 8 + op.v.shape[3] / 4) as u32;
    // One warp decodes a tile once for 16 queries, if its registers hold them.
    let octets = if is_wide && octet_registers <= 64 { 2 } else { 1 };
    let warps_a_head = if is_wide { 2 / octets } else { 1 };
    let registers = octets * (octet_registers + 16) + WORKING_REGISTERS;
    if octet_registers + WORKING_REGISTERS > THREAD_REGISTERS + 1 {
        return None;
    }
    let most_warps = (REGISTERS / 32 / registers / 4 * 4).clamp(8, 16);

    let shape = |heads: u32| {
        let planes = Planes::new(op, heads.into())?;
        let with = |teams, stages| TensorCoreSpec {
            attention: super::spec(op, teams * heads * warps_a_head * 32, target),
            planes: planes.specs,
            codes: planes.codes,
            scales: planes.scales,
            heads,
            warps_a_head,
            octets,
            teams,
            stages,
            stage_bytes: planes.stage_bytes,
            row_lanes: 8,
            resident_groups: 1,
        };
        // Three stages keep a tile in flight while the next is awaited, and more warps then beat more stages.
        let teams = (1..=most_warps / (heads * warps_a_head)).rev();
        let fits = |spec: &TensorCoreSpec| spec.shared_bytes() <= shared_bytes;
        let mut shapes = teams.flat_map(|teams| [4, 3].map(|stages| with(teams, stages)));
        let spec = shapes.find(fits).or(Some(with(1, 2)).filter(fits))?;
        Some((planes, spec))
    };
    // The fewest heads whose copies are widest, and long enough to fill whole sectors.
    let candidates = (1..=8).filter(|&heads| op.k.shape[2].is_multiple_of(heads.into()));
    let rank = |(planes, spec): &(Planes, TensorCoreSpec)| {
        let (copies, bytes) = planes.copies();
        (
            std::cmp::Reverse(bytes / copies),
            bytes < 512,
            if bytes < 512 { 8 - spec.heads } else { spec.heads },
        )
    };
    candidates.filter_map(shape).min_by_key(rank).map(|(planes, spec)| (spec, planes.args))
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
