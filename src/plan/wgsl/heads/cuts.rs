//! How a piece of a pass over heads is halved.
//!
//! A cut goes along whichever axis adds most to the excess. The host doesn't know which slots the
//! indices name, so a cut through a cache leaves all the tokens in both halves. Each dispatch then
//! skips the tokens whose slot it hasn't bound. With 4 tokens and 8 slots, of which a binding holds
//! 2 and 4:
//!
//! ```text
//! token       0  1  2  3
//! its slot    6  1  3  7
//!
//! dispatch    tokens    slots    does the tokens
//! 0           0..2      0..4     1
//! 1           0..2      4..8     0
//! 2           2..4      0..4     2
//! 3           2..4      4..8     3
//! ```
//!
//! The caller's table of angles is cut in the same way, by the tokens' positions.
//!
//! A move has a window on each side, and so a dispatch for each pair of windows. Those would take
//! its pairs out of turn, so moves in order are first cut down to one pair a piece.

use super::piece::{HeadsPiece, granule};
use crate::op::Addressing;
use crate::plan::wgsl::planner::{Excess, cut_point, reach};
use crate::plan::wgsl::{COS_SIN, LaneOperands, OPERANDS, POSITIONS, REMEDIES};

/// The most moves that a thread makes in one dispatch. A long chain of dependent loads can outlast a
/// watchdog, and lavapipe silently ends a shader's loops after 65,535 rounds in all.
const MAX_TURNS: u64 = 1024;

const BATCHES: usize = 0;
const TOKENS: usize = 1;
const HEADS: usize = 2;
const COLUMNS: usize = 3;

/// An axis to cut along.
#[derive(Clone, Copy)]
enum Cut {
    /// The batches or the tokens of every lane.
    Shared(usize),
    /// The heads or the columns of one lane.
    Lane { lane: usize, axis: usize },
    /// The pages (0) or the entries (1) of the caches in one lane that operand `index` picks from.
    Cache { lane: usize, index: usize, axis: usize },
    /// The rows of the caller's angles.
    Angles,
}

impl HeadsPiece {
    pub(super) fn has_too_many_turns(&self) -> bool {
        self.in_order && self.token_count().div_ceil(self.tokens_per_index) > MAX_TURNS
    }

    pub(super) fn cut(&self, excess: Excess) -> Option<[Self; 2]> {
        let cut = match excess {
            Excess::Bindings => return self.peel_lane(),
            Excess::Work if self.has_too_many_turns() => Cut::Shared(TOKENS),
            _ => self.heaviest_cut(excess)?,
        };
        match cut {
            // Tokens that go to different entries of their pages are independent.
            Cut::Cache { .. } if self.in_order && self.token_count() > self.tokens_per_index => {
                Some(self.halve(Cut::Shared(TOKENS)))
            }
            Cut::Shared(_) => Some(self.halve(cut)),
            // The other lanes would be done once for each half.
            _ => self.peel_lane().or_else(|| Some(self.halve(cut))),
        }
    }

    fn heaviest_cut(&self, excess: Excess) -> Option<Cut> {
        let mut cuts = vec![Cut::Shared(BATCHES), Cut::Shared(TOKENS)];
        // With positions on several axes, one head could need rows from every window.
        if matches!(excess, Excess::Bytes(..)) && !self.has_sections() {
            cuts.push(Cut::Angles);
        }
        for lane in self.active_lanes() {
            cuts.push(Cut::Lane { lane, axis: HEADS });
            if granule(&self.lanes[lane]?.stages).is_some_and(|least| self.heads(lane)[1] > least) {
                cuts.push(Cut::Lane { lane, axis: COLUMNS });
            }
            let windows = self.lane_operands(lane).filter_map(|(op, _)| self.windows[op]);
            for window in windows.filter(|_| matches!(excess, Excess::Bytes(..))) {
                let axes = usize::from(self.is_per_batch())..2;
                cuts.extend(axes.map(|axis| Cut::Cache { lane, index: window.index, axis }));
            }
        }
        let weighed = cuts.into_iter().map(|cut| (self.weight(cut, excess), cut));
        let heaviest = weighed.filter(|&(weight, _)| weight > 0).max_by_key(|&(weight, _)| weight);
        heaviest.map(|(_, cut)| cut)
    }

    /// Says whether each batch has a cache of its own, in place of a page.
    pub(super) fn is_per_batch(&self) -> bool {
        matches!(self.addressing, Addressing::Rows { .. })
    }

    /// Parts the last lane from the others, if there are others.
    fn peel_lane(&self) -> Option<[Self; 2]> {
        let mut lanes = self.active_lanes();
        let (last, _) = lanes.next_back().zip(lanes.next())?;
        Some([last..last + 1, 0..last].map(|dropped| {
            let mut half = self.clone();
            half.lanes[dropped].iter_mut().flatten().for_each(|lane| lane.is_active = false);
            half
        }))
    }

    fn halve(&self, cut: Cut) -> [Self; 2] {
        let (size, mut halves) = (self.size(cut), [self.clone(), self.clone()]);
        halves[0].narrow(cut, 0, cut_point(size));
        halves[1].narrow(cut, cut_point(size), size - cut_point(size));
        // A gather writes `out` from every window, since each has other tokens.
        if let Cut::Cache { lane, .. } = cut
            && let Some(first) = &mut halves[0].lanes[lane]
        {
            first.writes_out = first.stages.src.is_indexed();
        }
        halves
    }

    fn size(&self, cut: Cut) -> u64 {
        match cut {
            Cut::Shared(axis) => [self.batches, self.token_count()][axis],
            _ => {
                let size = |op: usize| Some(self.operands[op]?.shape[self.axis(cut, op)?]);
                (0..OPERANDS).find_map(size).unwrap_or(0)
            }
        }
    }

    /// Finds the axis of operand `op` that `cut` goes along, if any.
    fn axis(&self, cut: Cut, op: usize) -> Option<usize> {
        if op == COS_SIN || op == REMEDIES {
            return matches!((op, cut), (COS_SIN, Cut::Angles)).then_some(2);
        }
        let Some(own) = LaneOperands::lane_of(op) else {
            // Positions and indices have batches and tokens as their last two axes.
            return if let Cut::Shared(axis) = cut { Some(axis + 2) } else { None };
        };
        let (window, LaneOperands { weight, bias, .. }) = (self.windows[op], LaneOperands::of(own));
        match cut {
            _ if op == weight || op == bias => None,
            Cut::Angles => None,
            Cut::Shared(axis) if window.is_some() => {
                (self.is_per_batch() && axis == BATCHES).then_some(axis)
            }
            Cut::Shared(axis) => Some(axis),
            Cut::Lane { lane, axis } => (lane == own).then_some(axis),
            Cut::Cache { lane, index, axis } => {
                (lane == own && window?.index == index).then_some(axis)
            }
        }
    }

    /// Says how much the axis adds to the excess.
    fn weight(&self, cut: Cut, excess: Excess) -> u64 {
        let Excess::Bytes(operands, _) = excess else { return self.size(cut) - 1 };
        let guilty = self.touched().filter(|&(op, _)| operands.contains(op));
        let reaches = guilty.filter_map(|(op, operand)| Some(reach(&operand, self.axis(cut, op)?)));
        reaches.max().unwrap_or(0)
    }

    /// Keeps `len` steps along the axis, from `start` on.
    fn narrow(&mut self, cut: Cut, start: u64, len: u64) {
        let (first, sharers) = (self.tokens.start + start, self.tokens_per_index);
        for op in 0..OPERANDS {
            let (Some(axis), Some(operand)) = (self.axis(cut, op), &mut self.operands[op]) else {
                continue;
            };
            let is_index = op != POSITIONS && LaneOperands::lane_of(op).is_none();
            let (steps, size) = match cut {
                // Tokens share the index of their page, so both halves can keep the one that is cut.
                Cut::Shared(TOKENS) if is_index => {
                    let skipped = first / sharers - self.tokens.start / sharers;
                    let needed = (first + len).div_ceil(sharers) - first / sharers;
                    (skipped, needed.min(operand.shape[axis].saturating_sub(skipped)))
                }
                Cut::Lane { axis: COLUMNS, .. } => (operand.dtype.blocks(start), len),
                _ => (start, len),
            };
            operand.address =
                operand.address.wrapping_add(steps.wrapping_mul(operand.strides[axis]));
            operand.shape[axis] = size;
            if let (Cut::Cache { .. }, Some(window)) = (cut, &mut self.windows[op]) {
                window.start[axis] += start;
            }
        }
        match cut {
            Cut::Shared(BATCHES) => {
                (self.first_batch, self.batches) = (self.first_batch + start, len)
            }
            Cut::Lane { lane, axis: HEADS } => {
                self.lanes[lane].iter_mut().for_each(|own| own.stages = own.stages.of_heads(start));
            }
            Cut::Shared(_) => self.tokens = first..first + len,
            Cut::Angles => self.first_angles += start,
            _ => {}
        }
    }
}
