//! Deals a lane's elements out to the threads of the heads family. `kernels/common/families/seat.h` draws
//! the results.
//!
//! The plain way is a thread for each element. Each choice here improves on that:
//!
//! 1. A thread takes a *chunk* of 4 or 8 neighbouring elements, so that its loads are wide.
//! 2. It takes that chunk of several heads, which share its angles.
//! 3. A rotation pairs two elements, and the *partner* is the cheapest way to the other one: the same
//!    chunk, another of the thread's own, a shuffle, or shared memory.
//! 4. A head that is summed or exchanged through shared memory stays within one group of threads.
//! 5. In a transposed cache, neighbouring threads take neighbouring tokens.
//! 6. Neighbouring threads pool their blocks, and store whole aligned words.

use super::heads::strided_lane;
use super::launch::{ADJACENT, HEADS_THREADS, LaneSpec, OWN, Output, SHARED, SHUFFLED, UNROTATED};
use super::{Size, Target, best_width, chunk_alignment, common_power_of_two};
use crate::MAX_HEAD_SIZE;
use crate::format::BLOCK;
use crate::op::{Lane, Operand};
use crate::rope::Pairing;

/// The bytes that memory is written in.
const SECTOR: u64 = 32;

/// The fastest spec for `lane` in a call of this size, if the family suits it.
pub(super) fn best(
    lane: &Lane,
    pairing: Option<Pairing>,
    size: Size,
    target: &Target,
) -> Option<LaneSpec> {
    // A decoding batch scatters a transposed cache's elements, which should spread over the device.
    let spreads = !size.is_large && operands(lane).any(Operand::is_transposed);
    let chunks = if spreads { target.chunk_counts[0] } else { size.chunks };
    let with_width = |width| with_width(lane, pairing, width, chunks, target);
    if lane.outputs().any(|output| output.dtype.is_block()) {
        return with_width(8);
    }
    let (best, other) = if is_best_wide(lane, size, target) { (8, 4) } else { (4, 8) };
    // Narrower chunks can fit the rotated span and the alignment, where wide ones only get by.
    let is_bytes = lane.src.dtype.block_bytes() == 1;
    let fits = |spec: &LaneSpec| (spec.src_word == 0 || is_bytes) && !is_ragged(spec, pairing);
    let first = with_width(best);
    first.filter(fits).or_else(|| with_width(4)).or(first).or_else(|| with_width(other))
}

/// Chunks of four halve a thread's angles, which a small call waits for. That pays unless threads
/// then have more to exchange or to scatter.
fn is_best_wide(lane: &Lane, size: Size, target: &Target) -> bool {
    let is_light = (lane.rotates && !size.is_large)
        && lane.src.shape[3] <= 4 * u64::from(target.subgroup)
        && !(quantises(lane)
            || lane.hadamard_size().is_some()
            || operands(lane).any(Operand::is_transposed));
    !is_light && best_width(operands(lane).map(|operand| operand.dtype), quantises(lane)) == 8
}

fn with_width(
    lane: &Lane,
    pairing: Option<Pairing>,
    width: u32,
    chunks: u32,
    target: &Target,
) -> Option<LaneSpec> {
    let head_size = lane.src.shape[3];
    if !(1..=MAX_HEAD_SIZE).contains(&head_size)
        || !head_size.is_multiple_of(width.into())
        || lane.weight.iter().chain(&lane.bias).any(|columns| !is_dense(columns, width))
        || operands(lane).any(|operand| (2..width).contains(&operand.run))
    {
        return None;
    }
    let src_word = word(&lane.src, width).filter(|word| word.is_multiple_of(4)).unwrap_or(1);
    let mut spec =
        LaneSpec { head_size: head_size as u32, src_word, width, chunks, ..strided_lane(lane) };
    let pairs = pairing.map_or(0, |pairing| pairing.pairs);
    if let Some(pairing) = pairing {
        (spec.partner, spec.offset) = (partner(lane, &spec, pairing, target)?, pairing.offset);
    }
    (spec.parts, spec.chunks) = parts_and_chunks(lane, &spec, pairs, target);

    spec.busy_threads = busy_threads(lane, &spec, target);
    if spec.busy_threads == 0 || spec.hadamard > width * HEADS_THREADS {
        return None;
    }
    spec.abreast = abreast(lane, &spec);
    if let Some(view) = &lane.out {
        spec.out = stores(view, spec.out, &spec, pairs, target);
    }
    if let Some(view) = &lane.cache {
        spec.cache = stores(view, spec.cache, &spec, pairs, target);
    }
    Some(spec)
}

/// The threads that cover one head, or one part of it.
fn team_size(spec: &LaneSpec) -> u32 {
    spec.head_size / spec.width / spec.parts
}

/// All of a group, unless a team needs shared memory and would straddle two groups.
fn busy_threads(lane: &Lane, spec: &LaneSpec, target: &Target) -> u32 {
    let team = team_size(spec);
    let threads_of = |group: u32| if group == spec.head_size { team } else { group / spec.width };
    let groups = lane.outputs().filter_map(|output| output.group().map(threads_of));
    let mut folds = lane.norm.map(|_| team).into_iter().chain(groups);
    let needs_whole_team = spec.partner == SHARED
        || folds.any(|size| !size.is_power_of_two() || size > target.subgroup);
    HEADS_THREADS - if needs_whole_team { HEADS_THREADS % team } else { 0 }
}

/// The threads of one token that lie side by side, or 0 for all of them.
fn abreast(lane: &Lane, spec: &LaneSpec) -> u32 {
    if !operands(lane).any(Operand::is_transposed) {
        return 0;
    }
    let cooperates = [SHUFFLED, SHARED].contains(&spec.partner)
        || (quantises(lane) || lane.norm.is_some() || spec.hadamard > spec.width);
    // In the operand that isn't transposed, two chunks fill a sector, which is enough to load.
    let (team, most) = (team_size(spec), if lane.src.is_transposed() { 4 } else { 2 });
    if cooperates { team } else { common_power_of_two([team.into(), most]) as u32 }
}

/// `output` with the widest stores that `view` allows.
fn stores(view: &Operand, output: Output, spec: &LaneSpec, pairs: u32, target: &Target) -> Output {
    if !view.dtype.is_block() {
        let word = word(view, spec.width).filter(|word| word.is_multiple_of(4));
        return Output { dense: word.is_some().into(), word: word.unwrap_or(0), ..output };
    }
    // The bitwise or of the lengths of the runs that neighbouring threads hold.
    let halves = if spec.partner == OWN { spec.offset | pairs } else { 0 };
    let runs = (team_size(spec) * spec.width) | halves;
    Output::pooled(view.dtype, u64::from(runs) / BLOCK, address_bits(view), target)
}

/// The cheapest way to a pair's other element, if there is one.
fn partner(lane: &Lane, spec: &LaneSpec, pairing: Pairing, target: &Target) -> Option<u32> {
    let (Pairing { offset, pairs, .. }, LaneSpec { head_size, width, .. }) = (pairing, *spec);
    if pairing.is_adjacent() {
        return (offset | (2 * pairs)).is_multiple_of(width).then_some(ADJACENT);
    }
    if !(offset | pairs).is_multiple_of(width) {
        return Some(SHARED);
    }
    let shuffles = pairs.is_power_of_two()
        && pairs / width < target.subgroup
        && (offset | head_size).is_multiple_of(2 * pairs);
    // A Hadamard run must not straddle the two halves.
    let keeps_runs = |n| 2 * pairs == head_size && (n == head_size || pairs.is_multiple_of(n));
    let halves = [offset, pairs, head_size / 2].into_iter().all(|run| can_cut(lane, width, run))
        && lane.hadamard_size().is_none_or(keeps_runs);
    Some(match (halves, shuffles) {
        (true, true) if spec.chunks == 1 => SHUFFLED,
        (true, _) => OWN,
        (false, true) => SHUFFLED,
        (false, false) => SHARED,
    })
}

/// How many chunks a thread takes of each head, and how many in all.
fn parts_and_chunks(lane: &Lane, spec: &LaneSpec, pairs: u32, target: &Target) -> (u32, u32) {
    let heads = lane.src.shape[2].clamp(1, 64).next_power_of_two() as u32;
    // Too few heads would leave registers empty. With no stages, their parts can stand in.
    let fills = |&parts: &u32| {
        parts * heads <= spec.chunks
            && spec.head_size.is_multiple_of(parts)
            && can_cut(lane, BLOCK as u32, spec.head_size / parts)
    };
    let parts = match spec.partner {
        OWN => 2,
        UNROTATED if lane.norm.is_none() && lane.hadamard_size().is_none() => {
            [4, 2].into_iter().find(fills).unwrap_or(1)
        }
        _ => 1,
    };
    if !(lane.rotates || lane.cache.is_some() || lane.src.is_indexed()) {
        return (parts, spec.chunks);
    }
    // Stores that share a sector should follow each other closely: those of a span's two halves,
    // and those of codes and scales.
    let shares_sectors = |view: &Operand| match view.group() {
        Some(_) => !address_bits(view).is_multiple_of(SECTOR),
        None if view.dtype.is_block() => false,
        None => spec.partner == OWN && !view.dtype.bytes(pairs.into()).is_multiple_of(SECTOR),
    };
    let most = if lane.outputs().any(shares_sectors) { spec.chunks.min(2) } else { spec.chunks };
    (parts, most.min(heads * parts).max(target.chunk_counts[0]).max(parts))
}

/// Whether a cut after every `run` elements leaves pieces of `width` whole, and the outputs' blocks,
/// and their groups that are less than a head.
fn can_cut(lane: &Lane, width: u32, run: u32) -> bool {
    let keeps = |output: &Operand| {
        let group = output.group().map(u64::from).filter(|&group| group < lane.src.shape[3]);
        let block = if output.dtype.is_block() { BLOCK } else { 1 };
        [group.unwrap_or(1), block].into_iter().all(|unit| u64::from(run).is_multiple_of(unit))
    };
    run.is_multiple_of(width) && lane.outputs().all(keeps)
}

/// Whether neighbouring threads encode together, by blocks or by groups.
pub(super) fn quantises(lane: &Lane) -> bool {
    lane.outputs().any(|output| output.dtype.is_block() || output.group().is_some())
}

fn operands(lane: &Lane) -> impl Iterator<Item = &Operand> {
    lane.outputs().chain([&lane.src])
}

/// Whether a chunk can hold elements from both halves of the rotated span, or from outside it too.
fn is_ragged(spec: &LaneSpec, pairing: Option<Pairing>) -> bool {
    let splits = |pairing: Pairing| !(pairing.offset | pairing.pairs).is_multiple_of(spec.width);
    spec.partner == SHARED && pairing.is_some_and(splits)
}

/// The bitwise or of all that adds up to a head's address.
fn address_bits(view: &Operand) -> u64 {
    view.address | view.strides[0] | view.strides[1] | view.strides[2]
}

/// If each chunk is one run of bytes: 0 where it is aligned as a whole, and otherwise the bytes, up
/// to 4, that it is aligned to.
fn word(view: &Operand, width: u32) -> Option<u32> {
    let (is_adjacent, step) = match view.run {
        1 => (view.strides[3] == view.dtype.block_bytes(), 0),
        run => (run >= width, view.strides[3]),
    };
    let bits = address_bits(view) | step;
    let is_aligned = bits & (chunk_alignment(view.dtype, width) - 1) == 0;
    is_adjacent.then(|| if is_aligned { 0 } else { common_power_of_two([bits, 4]) as u32 })
}

pub(super) fn is_dense(view: &Operand, width: u32) -> bool {
    word(view, width) == Some(0)
}
