//! Picks the variant of the heads or the strided family.

use super::launch::{
    ABSENT, BALANCES, BY_WAY_OF_BF16, BY_WAY_OF_F16, CENTRES, CLAIMS_LINES, Coding, DIVIDES,
    HeadsSpec, LaneSpec, NORMS_LATE, OFFSETS_WEIGHT, Output, POWERS_OF_TWO, READS_COPIES,
    SCALES_BY_POSITION, SHARED, STRIDED_THREADS, UNBALANCES, UNROTATED, WRITES_COPIES,
};
use super::seating::{self, is_dense, quantises};
use super::{Kernel, Launch, Size, Target, heads_args};
use crate::error::Result;
use crate::op::{Heads, Lane, Operand};
use crate::{DType, MAX_HEAD_SIZE};

/// Elements that a group of the strided family covers in one pass.
pub(super) const SWEEP: u64 = STRIDED_THREADS as u64 * 8;

pub(super) fn plan(
    op: &Heads,
    target: &Target,
    has: impl Fn(&Kernel) -> bool,
    emit: &mut impl FnMut(&Launch) -> Result<()>,
) -> Result<()> {
    let elements = op.lanes.iter().fold(0_u64, |sum, lane| sum.saturating_add(op.elements(lane)));
    let size = target.size_for(elements, op.lanes.iter().any(quantises));
    let tuned = tuned_kernel(op, size, target).filter(has);
    if let Some(kernel) = tuned
        && let Ok(launch) = &heads_args::launch(op, kernel, target)
    {
        return emit(launch);
    }
    emit(&heads_args::launch(op, strided_kernel(op), target)?)
}

pub(super) fn kernels(op: &Heads, target: &Target) -> impl Iterator<Item = Kernel> {
    let tuned = target.sizes().filter_map(|size| tuned_kernel(op, size, target));
    tuned.chain([strided_kernel(op)])
}

pub(super) fn dtype_of(operand: Option<&Operand>) -> u32 {
    operand.map_or(ABSENT, |operand| operand.dtype as u32)
}

fn bits<const N: usize>(flags: [(bool, u32); N]) -> u32 {
    flags.into_iter().map(|(is_set, bit)| if is_set { bit } else { 0 }).sum()
}

/// A source's quantiser doesn't count.
pub(super) fn coding(side: &Operand, is_written: bool) -> Coding {
    let quantiser = side.quantiser;
    let rule = bits([
        (quantiser.divides, DIVIDES),
        (quantiser.powers_of_two, POWERS_OF_TWO),
        (quantiser.rounds_to == Some(DType::F16), BY_WAY_OF_F16),
        (quantiser.rounds_to == Some(DType::Bf16), BY_WAY_OF_BF16),
    ]);
    Coding {
        run: side.run,
        scales: side.scales.map_or(ABSENT, |scales| scales.dtype as u32),
        group: side.group().unwrap_or(0),
        rule: if is_written { rule } else { 0 },
    }
}

fn spec(op: &Heads, lane_spec: impl Fn(&Lane) -> Option<LaneSpec>) -> Option<HeadsSpec> {
    let absent = LaneSpec { src: ABSENT, ..LaneSpec::default() };
    let mut spec = HeadsSpec {
        lanes: [absent; 3],
        rows: dtype_of(op.rows.as_ref()),
        screens_rows: (op.allows_fewer_rows || op.reserved_slot.is_some()).into(),
        cos_sin: dtype_of(op.cos_sin()),
        shifts: op.shifts.into(),
        ..HeadsSpec::default()
    };
    for (spec, lane) in spec.lanes.iter_mut().zip(&op.lanes) {
        *spec = lane_spec(lane)?;
    }
    Some(spec)
}

fn strided_kernel(op: &Heads) -> Kernel {
    Kernel::Strided(spec(op, |lane| Some(strided_lane(lane))).unwrap_or_default())
}

pub(super) fn strided_lane(lane: &Lane) -> LaneSpec {
    let output = |view: Option<&Operand>| {
        view.map_or(Output::ABSENT, |view| Output {
            keeps_bits: lane.keeps_bits(view).into(),
            ..Output::direct(view.dtype as u32, false)
        })
    };
    let written =
        |view: &Option<Operand>| view.as_ref().map_or(Coding::PLAIN, |view| coding(view, true));
    let stages = lane.stage_flags();
    let is_long = lane.needs_whole_heads() && lane.src.shape[3] > SWEEP;
    LaneSpec {
        src: lane.src.dtype as u32,
        weight: dtype_of(lane.weight.as_ref()),
        bias: dtype_of(lane.bias.as_ref()),
        out: output(lane.out.as_ref()),
        cache: output(lane.cache.as_ref()),
        codings: [coding(&lane.src, false), written(&lane.out), written(&lane.cache)],
        norm: stages.norms.into(),
        style: bits([
            (stages.layer_norm, CENTRES),
            (stages.norm_after_rope, NORMS_LATE),
            (stages.offsets_weight, OFFSETS_WEIGHT),
            (stages.scales_by_position, SCALES_BY_POSITION),
            (stages.unbalances, UNBALANCES),
            (stages.balances, BALANCES),
            (stages.reads_copies, READS_COPIES),
            (stages.writes_copies, WRITES_COPIES),
            (stages.claims_lines, CLAIMS_LINES),
        ]),
        hadamard: stages.hadamard_size.unwrap_or(0),
        hadamard_first: stages.hadamard_first.into(),
        hadamard_last: stages.hadamard_last.into(),
        gathers: lane.src.is_indexed().into(),
        scatters: lane.cache.as_ref().is_some_and(Operand::is_indexed).into(),
        partner: if lane.rotates { SHARED } else { UNROTATED },
        width: 8,
        parts: 1,
        chunks: if is_long { (MAX_HEAD_SIZE / SWEEP) as u32 } else { 1 },
        ..LaneSpec::default()
    }
}

fn tuned_kernel(op: &Heads, size: Size, target: &Target) -> Option<Kernel> {
    let mut spec = spec(op, |lane| seating::best(lane, op.pairing(lane), size, target))?;
    if let Some(pairing) = op.rotation.as_ref().map(|rotation| rotation.pairing) {
        (spec.sections, spec.pairs) = (pairing.has_axes.into(), pairing.pairs);
        let is_dense_for = |table: &Operand, lane: &LaneSpec| {
            let count = if pairing.is_adjacent() { lane.width / 2 } else { lane.width };
            (pairing.pairs | if pairing.is_adjacent() { 0 } else { lane.offset })
                .is_multiple_of(count)
                && is_dense(table, count)
        };
        let mut rotating = spec.lanes.iter().filter(|lane| lane.partner != UNROTATED);
        let is_dense = |table| !pairing.has_axes && rotating.all(|lane| is_dense_for(table, lane));
        spec.dense_cos_sin = op.cos_sin().is_some_and(is_dense).into();
    }
    Some(Kernel::Heads(spec))
}
