//! Every pass over heads, token by token. A token's sines serve all its heads, which go through the
//! stages a tile at a time, each head a row. Narrow tokens would spend most of their time being found, so
//! those that lie side by side and have no positions go as one, and scattered ones are fetched ahead.

mod angles;
mod lane;
mod remedied;

use std::ops::Range;

use angles::Angles;
use arrayvec::ArrayVec;
use lane::Lane;

use super::Context;
use super::kernels::{Ahead, LANES, Scratch, Sink, Turn};
use super::side::Place;
use super::tile::{Input, TILE, Tile};
use crate::MAX_HEAD_SIZE;
use crate::op::{Heads, Memory, Operand};

/// The tokens that a scattered source is fetched ahead by.
const AHEAD: u64 = 8;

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
    gathers: bool,
    shifts: bool,
    tokens: u64,
    /// What each token is cut into, and how many such parts there are in all.
    parts: u64,
    units: u64,
    /// The f32 numbers that scratch has for each head, for a tile, and for a second tile.
    room: [usize; 3],
}

/// Positions or indices, `[1, A, B, T]`.
struct List<'a> {
    /// A row for each of `A`.
    first: Input<'a>,
    shape: [u64; 4],
    strides: [u64; 4],
}

struct Token<'a> {
    place: Place,
    /// It stands for so many neighbours.
    count: u64,
    /// On the first axis.
    position: i32,
    /// Whether a shift leaves it where it is.
    is_still: bool,
    turns: &'a [Turn],
    /// The tokens after it in its row of the batch, and the index of each by its distance.
    later: (u64, &'a dyn Fn(u64) -> Option<u64>),
}

/// One thread's scratch.
#[derive(Clone, Copy)]
struct Room<'a> {
    /// For one head.
    weight: Sink<'a>,
    values: Sink<'a>,
    /// As large as `values`, for a pass that needs it.
    spare: Sink<'a>,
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
        let mut pass = Self {
            context,
            lanes: ArrayVec::new(),
            positions: op.positions.as_ref().map(list),
            angles: op.rotation.as_ref().map(|rotation| Angles::new(context, memory, rotation)),
            rows: op.rows.as_ref().map(list),
            sharers: op.lanes[0].src.tokens_an_index(),
            reserved_slot: op.reserved_slot,
            gathers: op.lanes[0].src.is_indexed(),
            shifts: op.shifts,
            tokens: op.tokens,
            parts,
            units: tokens.saturating_mul(parts),
            room: [head, head.max(TILE), 0],
        };
        pass.lanes.extend(lanes().map(|lane| Lane::new(context, memory, lane, op.pairing(lane))));
        if pass.lanes.iter().any(Lane::needs_spare) {
            pass.room[2] = pass.room[1];
        }
        pass
    }

    pub fn run(&self) {
        // Scratch is on the stack, and clearing the largest would take longer than a token does.
        let [head, tile, spare] = self.room;
        let run = match 3 * head + tile + spare {
            ..=1792 => Self::run_within::<1792>,
            1793..=4096 => Self::run_within::<4096>,
            4097..=16_384 => Self::run_within::<16_384>,
            _ => Self::run_within::<{ 5 * MAX_HEAD_SIZE as usize }>,
        };
        self.context.share(self.units, |range| run(self, range));
    }

    #[inline(never)]
    fn run_within<const FLOATS: usize>(&self, range: Range<u64>) {
        self.run_parts(range, &mut Scratch::<FLOATS>::new().0);
    }

    fn run_parts(&self, range: Range<u64>, scratch: &mut [f32]) {
        let [head, tile, _] = self.room;
        let (turns, rest) = scratch.split_at_mut(2 * head);
        let (weight, rest) = rest.split_at_mut(head);
        let (values, spare) = rest.split_at_mut(tile);
        let turns: &mut [Turn] = bytemuck::cast_slice_mut(turns);
        let [weight, values, spare] =
            [weight, values, spare].map(|floats| bytemuck::cast_slice_mut(floats).into());
        let room = Room { weight, values, spare };
        let (mut unit, mut ahead) = (range.start, Ahead::default());
        while unit < range.end {
            let (place, part) = (self.place(unit), unit % self.parts);
            let (Place { batch, number, .. }, count) =
                (place, self.neighbours(&place, range.end - unit));
            let later = unit + count.max(AHEAD);
            if self.gathers && later < range.end {
                let later = self.place(later);
                let heads =
                    self.lanes.iter().filter_map(|lane| lane.first_head(&self.context, &later));
                ahead.plan(heads, 1);
                self.context.kernels.fetch(&mut ahead);
            }
            let at = self.positions.as_ref().map_or([0; 4], |list| list.positions(batch, number));
            let is_still = self.shifts && at[0] == 0;
            if let Some(angles) = self.angles.as_ref().filter(|_| !is_still) {
                angles.fill(&self.context, at, &room, turns);
            }
            let later_index = |distance| self.index(batch, number + distance);
            let later = (self.tokens - 1 - number, &later_index as _);
            let token = Token { place, count, position: at[0], is_still, turns, later };
            for lane in &self.lanes {
                lane.run(&self.context, &token, &room, (part, self.parts));
            }
            unit += count;
        }
    }

    fn place(&self, unit: u64) -> Place {
        let token = unit / self.parts;
        let (batch, number) = (token / self.tokens, token % self.tokens);
        Place { batch, number, index: self.index(batch, number) }
    }

    fn index(&self, batch: u64, number: u64) -> Option<u64> {
        let index = self.rows.as_ref()?.index(batch, number / self.sharers);
        index.filter(|&index| Some(index) != self.reserved_slot)
    }

    /// The tokens from `first` on that go as one, of at most `left`.
    fn neighbours(&self, first: &Place, left: u64) -> u64 {
        if self.positions.is_some() || self.parts > 1 {
            return 1;
        }
        let rooms = self.lanes.iter().map(|lane| lane.room(first));
        let most = rooms.fold(left.min(self.tokens - first.number).min(TILE as u64), u64::min);
        let counts_up = |&later: &u64| {
            self.index(first.batch, first.number + later) == first.index.map(|index| index + later)
        };
        match self.sharers {
            1 => 1 + (1..most).take_while(counts_up).count() as u64,
            _ => most,
        }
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
