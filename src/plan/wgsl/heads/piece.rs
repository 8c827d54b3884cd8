//! A part of a pass over heads.
//!
//! A move is such a pass too, with one lane that has no stage and an index on both sides.

use std::ops::Range;

use crate::error::Result;
use crate::op::{Addressing, Heads, Lane, Move, Op, Operand, Role, Rotation};
use crate::plan::wgsl::{
    COS_SIN, LANES, LaneOperands, OPERANDS, POSITIONS, PerOperand, REMEDIES, ROWS, SOURCE_ROWS,
    check_rows,
};

use crate::{DType, MAX_HEAD_SIZE};

/// The bytes that a GPU's memory reads or writes at the least.
const SECTOR: u64 = 32;

#[derive(Clone)]
pub(crate) struct HeadsPiece {
    /// By their numbers, and narrowed to the piece.
    pub(super) operands: PerOperand<Operand>,
    /// For the operands that are indexed.
    pub(super) windows: PerOperand<Window>,
    pub(super) lanes: [Option<LanePiece>; LANES],
    pub(super) batches: u64,
    pub(super) first_batch: u64,
    /// The call's tokens that it covers.
    pub(super) tokens: Range<u64>,
    pub(super) rotation: Option<Rotation>,
    /// The first row of the caller's angles that it has bound.
    pub(super) first_angles: u64,
    pub(super) allows_fewer_rows: bool,
    pub(super) reserved_slot: Option<u64>,
    /// All its indexed operands have this one.
    pub(super) addressing: Addressing,
    pub(super) tokens_per_index: u64,
    pub(super) shifts: bool,
    pub(super) in_order: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LanePiece {
    /// The whole lane, for its stages and encodings. Only its remedies are narrowed.
    pub stages: Lane,
    pub is_active: bool,
    /// Of the pieces that differ only in the window of a cache that they write, the last writes
    /// `out`, which may be the source of them all.
    pub writes_out: bool,
}

/// Where a narrowed operand lies in its whole cache.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// The operand that holds its indices.
    pub index: usize,
    /// Its first page and entry.
    pub start: [u64; 2],
    pub page_size: u64,
    /// The least index that is past the end of the whole.
    pub limit: u64,
}

impl HeadsPiece {
    /// Gives the passes of `op`, which has none if the copy families run it.
    pub fn of(op: &Op) -> Result<Vec<Self>> {
        let piece = |pass: Op| match pass {
            Op::Heads(heads) => Some(Self::new(&heads, None)),
            Op::Move(op) => Some(Self::of_move(&op)),
            Op::Cpy { .. } | Op::Set { .. } | Op::SetRows { .. } | Op::Attention(_) => None,
        };
        op.passes().into_iter().filter_map(piece).collect()
    }

    fn of_move(&Move { src, from, dst, to, in_order, .. }: &Move) -> Result<Self> {
        let tokens = from.shape[3].saturating_mul(src.tokens_an_index());
        let heads = Heads { batches: 1, tokens, rows: Some(to), ..Heads::of(moving(src, dst)) };
        let mut piece = Self { in_order, ..Self::new(&heads, Some(from))? };
        // The list of a side in scratch is checked against the cache.
        let LaneOperands { src: source, cache, .. } = LaneOperands::of(0);
        for (op, own, other) in [(source, src, dst), (cache, dst, src)] {
            if let Some(window) = piece.windows[op].as_mut().filter(|_| own.role == Role::Scratch) {
                window.limit = other.rows().count;
            }
        }
        Ok(piece)
    }

    /// An indexed source takes the call's `rows`, unless it has `source_rows` of its own.
    fn new(op: &Heads, source_rows: Option<Operand>) -> Result<Self> {
        let mut piece = Self {
            operands: [None; OPERANDS],
            windows: [None; OPERANDS],
            lanes: [None; LANES],
            batches: op.batches,
            first_batch: 0,
            tokens: 0..op.tokens,
            rotation: op.rotation,
            first_angles: 0,
            allows_fewer_rows: op.allows_fewer_rows,
            reserved_slot: op.reserved_slot,
            addressing: Addressing::Direct,
            tokens_per_index: 1,
            shifts: op.shifts,
            in_order: false,
        };
        piece.operands[POSITIONS] = op.positions;
        piece.operands[COS_SIN] = op.rotation.and_then(|rotation| Some(rotation.cos_sin?.table));
        (piece.operands[ROWS], piece.operands[SOURCE_ROWS]) = (op.rows, source_rows);
        let source_index = source_rows.map_or(ROWS, |_| SOURCE_ROWS);
        for (number, lane) in op.lanes.iter().enumerate() {
            let (ops, is_active) = (LaneOperands::of(number), op.elements(lane) > 0);
            let lane = in_words(&with_whole_sectors(lane).unwrap_or(*lane));
            piece.lanes[number] = Some(LanePiece { stages: lane, is_active, writes_out: true });
            if let Some(remedies) = lane.all_remedies() {
                piece.operands[REMEDIES] = Some(remedies.plane());
            }
            (piece.operands[ops.weight], piece.operands[ops.bias]) = (lane.weight, lane.bias);
            for (own, side) in ops.sides().into_iter().zip([Some(lane.src), lane.out, lane.cache]) {
                piece.operands[own] = side;
                piece.operands[own + LaneOperands::TO_SCALES] = side.and_then(|s| scales(op, &s));
            }
            for op in ops.all() {
                let is_source = LaneOperands::codes_of(op).unwrap_or(op) == ops.src;
                let index = if is_source { source_index } else { ROWS };
                let Some(cache) = piece.operands[op].filter(Operand::is_indexed) else { continue };
                let (page_size, limit) = (cache.shape[1], cache.rows().count);
                if is_active {
                    check_rows(limit.max(cache.tokens_an_index()))?;
                }
                piece.windows[op] = Some(Window { index, start: [0; 2], page_size, limit });
                piece.addressing = cache.addressing;
                piece.tokens_per_index = cache.tokens_an_index().max(1);
            }
        }
        Ok(piece)
    }

    pub fn is_empty(&self) -> bool {
        self.active_lanes().next().is_none()
    }

    pub(super) fn token_count(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    pub(super) fn active_lanes(&self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..LANES).filter(|&lane| self.lanes[lane].is_some_and(|lane| lane.is_active))
    }

    /// Gives the number of a lane's heads, and the elements in each.
    pub(super) fn heads(&self, lane: usize) -> [u64; 2] {
        self.operands[LaneOperands::of(lane).src].map_or([0; 2], |src| [src.shape[2], src.shape[3]])
    }

    pub(super) fn elements(&self) -> u64 {
        let sizes = |lane| [[self.batches, self.token_count()], self.heads(lane)].concat();
        let elements = |lane| sizes(lane).into_iter().fold(1, u64::saturating_mul);
        self.active_lanes().map(elements).fold(0, u64::saturating_add)
    }

    /// Gives everything that one lane reads or writes, each with its number.
    pub(super) fn lane_operands(&self, lane: usize) -> impl Iterator<Item = (usize, Operand)> {
        let (ops, stages) = (LaneOperands::of(lane), self.lanes[lane].as_ref().map(|l| &l.stages));
        let rotates = stages.is_some_and(|stages| stages.rotates);
        let has_positions = rotates || stages.is_some_and(|stages| stages.position_scale.is_some());
        let indices = [ops.src, ops.cache].map(|op| Some(self.windows[op]?.index));
        let remedies = stages.is_some_and(Lane::has_remedies).then_some(REMEDIES);
        let shared = [has_positions.then_some(POSITIONS), rotates.then_some(COS_SIN), remedies];
        let all = shared.into_iter().chain(indices).flatten().chain(ops.all());
        all.filter_map(|op| Some((op, self.operands[op]?)))
    }

    /// Gives the operands that it reads or writes. An index or the positions can come repeatedly.
    pub(super) fn touched(&self) -> impl Iterator<Item = (usize, Operand)> {
        self.active_lanes().flat_map(move |lane| {
            let writes_out = self.lanes[lane].is_some_and(|lane| lane.writes_out);
            self.lane_operands(lane).filter(move |(op, operand)| {
                let side = LaneOperands::codes_of(*op).unwrap_or(*op);
                !operand.is_empty() && (writes_out || side != LaneOperands::of(lane).out)
            })
        })
    }
}

/// Gives the lane of a move, in which blocks go as their bytes.
fn moving(src: Operand, dst: Operand) -> Lane {
    let [src, dst] =
        [src, dst].map(|side| if side.dtype.is_block() { side.as_bits() } else { side });
    Lane { cache: Some(dst), ..Lane::of(src) }
}

/// Gives the scales of a lane's `side`. Static ones repeat for every token and column, so that they
/// are cut as it is.
fn scales(op: &Heads, side: &Operand) -> Option<Operand> {
    let (scales, [.., heads, size]) = (side.scales_view()?, side.shape);
    let (shape, strides) = ([op.batches, op.tokens, heads, size], [0, 0, scales.strides[2], 0]);
    Some(if side.group().is_some() { scales } else { Operand { shape, strides, ..scales } })
}

/// Elements of 64 bits only move, and go as runs of two words.
fn in_words(lane: &Lane) -> Lane {
    let split = |side: Operand| {
        let [a, b, heads, size] = side.shape;
        let (shape, run) = ([a, b, heads, size.saturating_mul(2)], 2 * side.run);
        if side.dtype == DType::I64 {
            Operand { dtype: DType::U32, shape, run, ..side }
        } else {
            side
        }
    };
    Lane { src: split(lane.src), out: lane.out.map(split), ..*lane }
}

/// A store that covers part of a memory sector costs far more than its bytes, and a head of blocks
/// seldom fills whole ones. So where bits are only gathered, a token's heads go as one if they can.
fn with_whole_sectors(lane: &Lane) -> Option<Lane> {
    let (src, [.., heads, size]) = (lane.src, lane.src.shape);
    let only_gathers =
        src.is_indexed() && !lane.rotates && lane.outputs().all(|out| lane.keeps_bits(out));
    if !only_gathers
        || lane.has_remedies()
        || heads.saturating_mul(size) > MAX_HEAD_SIZE
        || size.wrapping_mul(src.dtype.block_bytes()).is_multiple_of(SECTOR)
    {
        return None;
    }
    let join = |side: Option<Operand>| {
        side.map_or(Some(None), |side| side.with_joined_heads(heads).map(Some))
    };
    Some(Lane {
        src: src.with_joined_heads(heads)?,
        out: join(lane.out)?,
        cache: join(lane.cache)?,
        ..*lane
    })
}

/// Gives the least number of a head's elements that can be handled apart from the others, or `None`
/// if a stage needs the whole head.
pub(super) fn granule(lane: &Lane) -> Option<u64> {
    let blocks = lane.outputs().chain([&lane.src]).map(|operand| operand.dtype.block_len());
    let needs_whole = lane.needs_whole_heads() && lane.src.shape[3] > 0;
    blocks.chain(lane.hadamard_size().map(u64::from)).max().filter(|_| !needs_whole)
}
