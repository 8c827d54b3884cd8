//! Every pass over heads, a round of tokens at a time. A token's sines serve all its heads, which go
//! through the stages a tile at a time, each head a row.

mod angles;
mod bundles;
mod lane;
mod remedied;

use std::ops::Range;

use angles::Angles;
use arrayvec::ArrayVec;
use bundles::{Capacity, MOST_PACKED_BYTES};
use lane::Lane;

use super::Context;
use super::kernels::{LANES, Scratch, Sink, Turn};
use super::side::Place;
use super::tile::{Input, TILE, Tile};
use crate::MAX_HEAD_SIZE;
use crate::op::{Heads, Memory, Operand};

/// The most tokens that are located together: some cache lines of a transposed cache.
const ROUND: usize = 128;
/// Fewer tokens don't repay the scratch that a round needs.
const SHORTEST_ROUND: u64 = 8;
/// The f32 numbers for the turns of several tokens.
const TURNS: usize = 4 * TILE;
/// The most scratch that rounds take, whose heads fit in a tile.
const ROUND_FLOATS: usize = TURNS + 3 * TILE + 3 * MOST_PACKED_BYTES / 4;

pub(super) struct Pass<'a> {
    context: Context<'a>,
    /// Those that aren't empty.
    lanes: ArrayVec<Lane<'a>, 3>,
    positions: Option<List<'a>>,
    angles: Option<Angles<'a>>,
    rows: Option<List<'a>>,
    /// The tokens in a row that share an entry of `rows`.
    sharers: u64,
    reserved_slot: Option<u64>,
    shifts: bool,
    tokens: u64,
    /// What each token is cut into, and how many such parts there are in all.
    parts: u64,
    units: u64,
    /// The most tokens in a round, and the most that have their turns at a time.
    round: usize,
    turning: usize,
    /// The f32 numbers that scratch has for each head, for a tile, for a second tile, and for what
    /// each side packs.
    room: [usize; 4],
}

/// Positions or indices, `[1, A, B, T]`.
struct List<'a> {
    /// A row for each of `A`.
    first: Input<'a>,
    shape: [u64; 4],
    strides: [u64; 4],
}

struct Token {
    place: Place,
    positions: [i32; 4],
    /// Whether a shift leaves it where it is.
    is_still: bool,
}

/// Tokens that follow each other.
struct Round<'a> {
    pass: &'a Pass<'a>,
    tokens: &'a [Token],
    /// Those of each token, for a lane that rotates.
    turns: &'a [Turn],
    turns_a_token: usize,
}

impl<'a> Round<'a> {
    #[inline]
    fn part(&self, tokens: Range<usize>) -> Self {
        Self { turns: self.turns_of(tokens.start), tokens: &self.tokens[tokens], ..*self }
    }

    /// They run on into those of the next tokens.
    #[inline]
    fn turns_of(&self, token: usize) -> &'a [Turn] {
        &self.turns[token * self.turns_a_token..]
    }
}

/// One thread's scratch.
#[derive(Clone, Copy)]
struct Room<'a> {
    /// For one head.
    weight: Sink<'a>,
    values: Sink<'a>,
    /// As large as `values`, for a pass that needs it.
    spare: Sink<'a>,
    /// For a lane's source and its two outputs.
    packed: [Sink<'a>; 3],
}

impl<'a> Pass<'a> {
    pub fn new(context: Context<'a>, memory: &Memory<'a, '_>, op: &Heads) -> Self {
        let lanes = || op.lanes.iter().filter(|lane| op.elements(lane) > 0);
        let (mut token_bytes, mut widest) = (0_u64, 0);
        for lane in lanes() {
            let [.., heads, width] = lane.src.shape;
            for side in lane.outputs().chain([&lane.src]) {
                let bytes = side.dtype.bytes(width).saturating_mul(heads);
                token_bytes = token_bytes.saturating_add(bytes);
            }
            if lane.needs_whole_heads() {
                widest = widest.max(width as usize);
            }
        }
        let tokens = op.batches * op.tokens;
        let context = context.sized(tokens.saturating_mul(token_bytes));
        // A large matrix can come as the heads of one token, which is then shared too.
        let parts = token_bytes.div_ceil(4 * context.sharing.least_part);
        // The angles serve the keys' heads too when only the queries have any.
        let widest = widest.max(op.rotation.map_or(0, |turn| turn.pairing.end() as usize));
        let head = widest.next_multiple_of(2 * LANES);
        let list = |list: &Operand| List {
            first: Tile { pitch: list.strides[1] as usize, ..context.heads(memory, list) },
            shape: list.shape,
            strides: list.strides,
        };
        let has_rounds = tokens >= SHORTEST_ROUND && parts == 1 && head <= TILE;
        let round = if has_rounds { tokens.min(ROUND as u64) as usize } else { 1 };
        let turning =
            op.rotation.map_or(1, |_| round.min(1 << (TURNS / (2 * head).max(1)).max(1).ilog2()));
        let mut pass = Self {
            context,
            lanes: ArrayVec::new(),
            positions: op.positions.as_ref().map(list),
            angles: op.rotation.as_ref().map(|rotation| Angles::new(context, memory, rotation)),
            rows: op.rows.as_ref().map(list),
            sharers: op.lanes[0].src.tokens_an_index(),
            reserved_slot: op.reserved_slot,
            shifts: op.shifts,
            tokens: op.tokens,
            parts,
            units: tokens.saturating_mul(parts),
            round,
            turning,
            room: [head, head.max(TILE), 0, 0],
        };
        pass.lanes.extend(lanes().map(|lane| Lane::new(context, memory, lane, op.pairing(lane))));
        if pass.lanes.iter().any(Lane::needs_spare) {
            pass.room[2] = pass.room[1];
        }
        for lane in pass.lanes.iter_mut().filter(|_| has_rounds) {
            lane.capacity = Capacity::of(lane, if lane.rotates() { turning } else { round });
            pass.room[3] =
                pass.room[3].max(lane.capacity.bytes.div_ceil(4).next_multiple_of(2 * LANES));
        }
        // Between tokens that go alone, the angles' arithmetic hides the wait for memory.
        if pass.lanes.iter().all(|lane| !lane.rotates() || lane.capacity.bytes == 0) {
            pass.turning = 1;
        }
        pass
    }

    pub fn run(&self) {
        // Scratch is on the stack, and clearing the largest would take longer than a token does.
        let [head, tile, spare, packed] = self.room;
        let run = match (2 * self.turning + 1) * head + tile + spare + 3 * packed {
            ..=1792 => Self::run_within::<1792>,
            1793..=4096 => Self::run_within::<4096>,
            4097..=16_384 => Self::run_within::<16_384>,
            16_385..=ROUND_FLOATS => Self::run_within::<ROUND_FLOATS>,
            _ => Self::run_within::<{ 5 * MAX_HEAD_SIZE as usize }>,
        };
        self.context.share(self.units, |range| run(self, range));
    }

    #[inline(never)]
    fn run_within<const FLOATS: usize>(&self, range: Range<u64>) {
        self.run_parts(range, &mut Scratch::<FLOATS>::new().0);
    }

    fn run_parts(&self, range: Range<u64>, scratch: &mut [f32]) {
        let [head, tile, spare, packed] = self.room;
        let (turns, mut rest) = scratch.split_at_mut(2 * head * self.turning);
        let mut take = |floats| {
            let own;
            (own, rest) = std::mem::take(&mut rest).split_at_mut(floats);
            Sink::from(bytemuck::cast_slice_mut(own))
        };
        let (weight, values, spare) = (take(head), take(tile), take(spare));
        let room =
            Room { weight, values, spare, packed: [take(packed), take(packed), take(packed)] };
        let (mut unit, mut tokens) = (range.start, ArrayVec::<_, ROUND>::new());
        while unit < range.end {
            let (first, part) = (unit / self.parts, unit % self.parts);
            let (batch, number) = (first / self.tokens, first % self.tokens);
            // Ending at a multiple keeps the following rounds aligned with pages and lines.
            let most = self.round as u64 - number % self.round as u64;
            let count = most.min(range.end - unit).min(self.tokens - number);
            tokens.clear();
            (number..number + count).for_each(|number| tokens.push(self.token(batch, number)));
            self.run_round(&tokens, part, &room, bytemuck::cast_slice_mut(turns));
            unit += count;
        }
    }

    /// Takes one `part` of each token's heads.
    fn run_round(&self, tokens: &[Token], part: u64, room: &Room<'_>, turns: &mut [Turn]) {
        let run = |rotates: bool, round: Round<'_>| {
            for lane in self.lanes.iter().filter(|lane| lane.rotates() == rotates) {
                let (all, part) = (lane.size.rows, part as usize);
                let share = all.div_ceil(self.parts as usize);
                lane.run(
                    &self.context,
                    &round,
                    room,
                    all.min(part * share)..all.min((part + 1) * share),
                );
            }
        };
        if let Some(angles) = &self.angles {
            let turns_a_token = self.room[0] / LANES;
            for tokens in tokens.chunks(self.turning) {
                for (n, token) in tokens.iter().enumerate().filter(|(_, token)| !token.is_still) {
                    angles.fill(
                        &self.context,
                        token.positions,
                        room,
                        &mut turns[n * turns_a_token..],
                    );
                }
                run(true, Round { pass: self, tokens, turns, turns_a_token });
            }
        }
        run(false, Round { pass: self, tokens, turns: &[], turns_a_token: 0 });
    }

    #[inline]
    fn token(&self, batch: u64, number: u64) -> Token {
        let positions =
            self.positions.as_ref().map_or([0; 4], |list| list.positions(batch, number));
        let place = Place { batch, number, index: self.index(batch, number) };
        Token { place, positions, is_still: self.shifts && positions[0] == 0 }
    }

    #[inline]
    fn index(&self, batch: u64, number: u64) -> Option<u64> {
        let index = self.rows.as_ref()?.index(batch, number / self.sharers);
        index.filter(|&index| Some(index) != self.reserved_slot)
    }
}

impl List<'_> {
    fn entries(&self, batch: u64, entry: u64) -> Input<'_> {
        self.first.moved(batch * self.strides[2] + entry * self.strides[3])
    }

    /// Tokens past the end of a short list are padding.
    fn index(&self, batch: u64, entry: u64) -> Option<u64> {
        (entry < self.shape[3]).then(|| self.entries(batch, entry).index(0))?
    }

    fn positions(&self, batch: u64, token: u64) -> [i32; 4] {
        let (entries, axes) = (self.entries(batch, token), self.shape[1] as usize);
        let first = entries.position(0);
        [0, 1, 2, 3].map(|axis| if axis < axes { entries.position(axis) } else { first })
    }
}
