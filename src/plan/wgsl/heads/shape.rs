//! What a kernel of the `heads` family fixes, and which pieces it then suits.

use super::piece::{HeadsPiece, granule};
use crate::format::BLOCK;
use crate::op::{Addressing, Lane, Operand, StageFlags};
use crate::plan::wgsl::growth::Share;
use crate::plan::wgsl::{Access, LANES, LaneOperands, REMEDIES, STRIP, Scaling, Table};
use crate::rope::Pairing;
use crate::{DType, MAX_HEAD_SIZE};

/// A longer head that no stage needs whole is cut into parts.
const LONGEST_UNCUT: u64 = 512;
/// The halves of a longer head's words would take too much workgroup memory.
const LONGEST_JOINED: u32 = 1024;
/// The most heads that a thread takes, which share its angles, or else pairs of vectors of one head.
const DEPTH: u32 = 4;

/// Below this eps, squares that are too small for f32 can change a norm.
const FAINT_EPS: f32 = 1e-30;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadsShape {
    pub lanes: [Option<LaneShape>; LANES],
    pub table: Option<Table>,
    /// Whether pairs can read different position axes.
    pub has_sections: bool,
    pub addressing: Addressing,
    pub allows_fewer_rows: bool,
    pub reserves_slot: bool,
    pub shifts: bool,
    pub in_order: bool,
    /// Whether threads take several heads or parts of one, which only pays in a large call.
    pub is_deep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LaneShape {
    /// Elements in a vector.
    pub width: u32,
    /// Of a head, or of each part of one if `is_cut`.
    pub head_size: u32,
    pub is_cut: bool,
    /// Heads that a thread takes.
    pub depth: u32,
    /// Whether some of those can lie past the last.
    pub is_ragged: bool,
    /// The threads that share a head, if it has too few neighbours for them to take several.
    pub fewer_members: Option<u32>,
    /// The tokens that share a word of its cache, if its threads store across tokens.
    pub across: Option<u32>,
    /// Whether it reads or writes a transposed cache.
    pub is_transposed: bool,
    /// The operand that holds the indices of its source, if it gathers.
    pub source_rows: Option<usize>,
    /// Whether its second output is indexed.
    pub scatters: bool,
    pub stages: StageFlags,
    /// Whether the norm holds for values whose squares are too small for f32.
    pub magnifies: bool,
    /// Whether every element is in a pair.
    pub rotates_all: bool,
    /// Whether both elements of a pair are in one vector.
    pub holds_pairs: bool,
    pub uses_tile: bool,
    /// Whether neighbouring threads join their 4-bit codes into words, which needs no tile.
    pub joins_halves: bool,
    /// Whether an output has dynamic scales.
    pub finds_scales: bool,
    /// For `out` and for the cache, if it has them.
    pub keeps_bits: [Option<bool>; 2],
}

/// Which calls a fitted shape is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fit {
    /// Large ones.
    Deep,
    Shallow,
    /// Those that rotate other elements than the prepared one.
    AnySpan,
}

/// How threads share the heads of a lane.
pub(crate) struct Team {
    /// Pairs of vectors in a head.
    pub head_vector_pairs: u32,
    pub members: u32,
    /// Whether the members are fewer than those pairs, so that each takes several.
    pub is_wide: bool,
    pub heads: u32,
    /// Pairs of vectors that a thread holds.
    pub vector_pairs: u32,
    /// Teams in a workgroup, if they cooperate.
    pub per_group: u32,
    /// Times that a workgroup's elements fill the tile.
    pub tiles: u32,
}

impl LaneShape {
    /// Says whether a team's members exchange values, and so have to be in one workgroup.
    pub fn cooperates(&self) -> bool {
        self.stages.norms || self.uses_tile || self.joins_halves || self.finds_scales
    }

    pub fn team(&self, threads: u32) -> Team {
        let head_vector_pairs = self.head_size.div_ceil(2 * self.width);
        let most = if self.cooperates() { threads } else { u32::MAX };
        let members = self.fewer_members.unwrap_or(head_vector_pairs).min(most);
        let is_wide = members < head_vector_pairs;
        let (heads, vector_pairs) = if is_wide {
            (1, head_vector_pairs.div_ceil(members))
        } else {
            (self.depth, self.depth)
        };
        let per_group = (threads / members).max(1);
        let tiles = (per_group * heads * self.head_size).div_ceil(threads * BLOCK as u32);
        Team { head_vector_pairs, members, is_wide, heads, vector_pairs, per_group, tiles }
    }

    /// Gives the members that lie side by side in a transposed lane: a whole team if it cooperates,
    /// and otherwise enough to fill a sector of the operand that isn't transposed.
    pub fn abreast(&self, threads: u32) -> u32 {
        let members = self.team(threads).members;
        if self.cooperates() { members } else { common_power_of_two(&[members.into(), 4]) }
    }

    /// Gives the elements that a workgroup holds, if its teams cooperate.
    pub fn workgroup_elements(&self, threads: u32) -> u32 {
        let team = self.team(threads);
        team.per_group * team.heads * self.head_size
    }

    /// Says whether it only moves bits, and so needs no codec.
    pub fn is_verbatim(&self) -> bool {
        let has_stage = self.stages.rotates || self.stages.has_remedies();
        self.keeps_bits.iter().flatten().all(|&keeps| keeps) && !has_stage
    }

    /// Gives the shape that works for any layout and pairing, and any head size that the signature
    /// allows.
    pub(super) fn general(piece: &HeadsPiece, number: usize) -> Option<Self> {
        let (lane, src) = (piece.lanes[number]?.stages, LaneOperands::of(number).src);
        Some(Self {
            width: 1,
            head_size: granule(&lane).unwrap_or(lane.src.shape[3]) as u32,
            is_cut: granule(&lane).is_some(),
            depth: 1,
            is_ragged: false,
            fewer_members: None,
            across: None,
            is_transposed: false,
            source_rows: piece.windows[src].map(|window| window.index),
            scatters: lane.cache.is_some_and(|cache| cache.is_indexed()),
            stages: lane.stage_flags(),
            magnifies: lane.norm.is_some(),
            rotates_all: false,
            holds_pairs: false,
            uses_tile: lane.hadamard_size().is_some()
                || lane.outputs().any(|out| out.dtype.is_block()),
            joins_halves: false,
            finds_scales: lane.outputs().any(|out| out.group().is_some()),
            keeps_bits: [lane.out, lane.cache].map(|out| Some(lane.keeps_bits(&out?))),
        })
    }

    /// Gives the fastest shape for this lane of `piece`.
    pub(super) fn fitted(piece: &HeadsPiece, number: usize, fit: Fit) -> Option<Self> {
        let (lane, [heads, size]) = (piece.lanes[number]?.stages, piece.heads(number));
        let mut shape = Self { magnifies: has_faint_eps(&lane), ..Self::general(piece, number)? };
        // The joined heads of a token's blocks have few factors of two to be cut by.
        let only_gathers = shape.is_verbatim() && shape.source_rows.is_some();
        if (1..=if only_gathers { MAX_HEAD_SIZE } else { LONGEST_UNCUT }).contains(&size) {
            (shape.head_size, shape.is_cut) = (size as u32, false);
        } else if shape.is_cut {
            shape.head_size = shape.head_size.max(common_power_of_two(&[size, LONGEST_UNCUT]));
        }
        // No vector may straddle the end of the head or of either half of the pairs.
        let pairing = piece.lane_pairing(number);
        let [offset, pairs] = pairing.map_or([0; 2], |pairing| [pairing.offset, pairing.pairs]);
        shape.width = common_power_of_two(&[shape.head_size, offset, pairs, 4].map(u64::from));
        shape.holds_pairs = shape.width > 1 && pairing.is_some_and(Pairing::is_adjacent);
        shape.rotates_all = fit != Fit::AnySpan
            && pairing.is_some_and(|pairing| 2 * pairing.pairs == shape.head_size);
        if only_gathers {
            shape = shape.widened(piece, number, &lane).unwrap_or(shape);
        }
        if shape.can_join_halves(piece, number, &lane) {
            (shape.joins_halves, shape.uses_tile) = (true, false);
        }
        shape.across = shape.tokens_a_word(&lane);
        if fit == Fit::Deep && shape.across.is_none() {
            // Few of a team's heads may lie past the last.
            let heads = heads.saturating_mul(size / u64::from(shape.head_size));
            let fits =
                |&depth: &u32| heads.is_multiple_of(depth.into()) || heads > 4 * u64::from(depth);
            shape.depth = (1..=DEPTH).rev().find(fits).unwrap_or(1);
            shape.is_ragged = !heads.is_multiple_of(shape.depth.into());
            let has_room = shape.depth == 1 && (shape.finds_scales || shape.uses_tile);
            shape.fewer_members = shape.fewest_members().filter(|_| has_room);
        }
        shape.is_transposed = lane.outputs().chain([&lane.src]).any(Operand::is_transposed);
        Some(shape)
    }

    /// Gives the members that take up to `DEPTH` pairs of vectors each, if that is more than one.
    /// Together they still fill whole sectors with codes, or for the tile with floats.
    fn fewest_members(&self) -> Option<u32> {
        let head_vector_pairs = self.head_size.div_ceil(2 * self.width);
        let least = if self.finds_scales { 8 } else { 4 };
        let members = head_vector_pairs.div_ceil(DEPTH).next_multiple_of(least);
        (2 * members <= head_vector_pairs).then_some(members)
    }

    /// A transposed cache is dense from slot to slot, which a lane with no stages can follow.
    fn tokens_a_word(&self, lane: &Lane) -> Option<u32> {
        let cache = lane.cache.filter(|cache| cache.is_indexed() && lane.out.is_none())?;
        let size = cache.dtype.block_bytes();
        let is_transposed = cache.strides[1] == size && cache.strides[3] != size;
        let has_stages = self.cooperates()
            || self.stages.rotates
            || self.stages.scales_by_position
            || self.stages.has_remedies();
        let is_plain =
            self.source_rows.is_none() && cache.run == 1 && Scaling::of(&cache, true).is_none();
        let fits = !self.is_cut && self.head_size.is_multiple_of(8);
        (is_transposed && is_plain && fits && !has_stages).then(|| 4 / size as u32)
    }

    /// Gives its share of the grid, where a token has this many teams.
    pub(in crate::plan::wgsl) fn share(&self, teams: u64, threads: u32) -> Share {
        let team = self.team(threads);
        let members = teams * u64::from(team.members);
        match self.across {
            // Words start up to a word before the first token.
            Some(tokens) => Share {
                step: (STRIP * tokens).into(),
                spare: (tokens - 1).into(),
                ..Share::of(members, (threads / STRIP).into())
            },
            None if self.cooperates() => Share::of(teams, team.per_group.into()),
            None => Share::of(members, threads.into()),
        }
    }

    fn can_join_halves(&self, piece: &HeadsPiece, number: usize, lane: &Lane) -> bool {
        let op = LaneOperands::of(number).out;
        let fills_words =
            |out: &Operand| out.dtype == DType::E2M1 && self.widest_access(piece, op, out).packed;
        let is_simple = self.width == 4 && self.stages.hadamard_size.is_none();
        (self.uses_tile && is_simple && self.head_size <= LONGEST_JOINED)
            && lane.outputs().filter(|out| out.dtype.is_block()).all(fills_words)
    }

    /// Bits that only move needn't fit four floats, so they go 16 bytes at a time if both sides allow.
    fn widened(self, piece: &HeadsPiece, number: usize, lane: &Lane) -> Option<Self> {
        let wide = Self { width: 16 / lane.src.dtype.block_bytes() as u32, ..self };
        let mut data =
            piece.lane_operands(number).filter(|&(op, _)| LaneOperands::lane_of(op).is_some());
        data.all(|(op, operand)| wide.widest_access(piece, op, &operand).unit == 16).then_some(wide)
    }

    pub(super) fn suits(&self, piece: &HeadsPiece, number: usize) -> bool {
        let ([heads, size], own) = (piece.heads(number), u64::from(self.head_size));
        let rotates = |pairing: Pairing| {
            (pairing.offset | pairing.pairs).is_multiple_of(self.width)
                && (self.width == 1 || self.holds_pairs == pairing.is_adjacent())
                && (!self.rotates_all || 2 * pairing.pairs == self.head_size)
        };
        (size == own || self.is_cut && size.is_multiple_of(own))
            && (self.is_ragged || (heads * (size / own)).is_multiple_of(self.depth.into()))
            && piece.lane_pairing(number).is_none_or(rotates)
            && (self.magnifies
                || !piece.lanes[number].is_some_and(|lane| has_faint_eps(&lane.stages)))
    }

    pub(super) fn widest_access(&self, piece: &HeadsPiece, op: usize, operand: &Operand) -> Access {
        let Operand { dtype, address, strides: [a, b, c, step], .. } = *operand;
        if op == REMEDIES {
            // Tags are single words, so nothing is wider.
            return Access::widest(dtype, self.width.min(2), self.stages.writes_copies, 8, 0);
        }
        let Some(lane) = LaneOperands::lane_of(op) else { return Access::scalar(dtype, 1, false) };
        let codes = LaneOperands::codes_of(op);
        let is_written = LaneOperands::of(lane).outputs().contains(&codes.unwrap_or(op));
        if let Some(codes) = codes.and_then(|codes| piece.operands[codes].as_ref()) {
            let is_stored = is_written && codes.group().is_some();
            let loading = Access::scalar(dtype, 1, false);
            return if is_stored { Access::storing_scales(operand) } else { loading };
        }
        let (run, bits) = (operand.run, address | a | b | c);
        let access = match run {
            1 if step != dtype.block_bytes() => Access::scalar(dtype, self.width, is_written),
            1 => Access::widest(dtype, self.width, is_written, self.head_size.into(), bits),
            _ => Access::widest(dtype, self.width, is_written, run.into(), bits | step),
        };
        let scaling = Scaling::of(operand, is_written).filter(|_| !self.is_verbatim());
        Access { run, scaling, ..access }
    }
}

fn has_faint_eps(lane: &Lane) -> bool {
    lane.norm.is_some_and(|eps| eps < FAINT_EPS)
}

/// Gives the largest power of two that divides all of `numbers`: the lowest bit that any has set.
fn common_power_of_two(numbers: &[u64]) -> u32 {
    1 << numbers.iter().fold(0, |bits, number| bits | number).trailing_zeros()
}
