//! Which of a round's tokens a lane takes as one tile.
//!
//! Tokens that every side has a place for go together, in *bundles* that fit the room for
//! [packing](crate::backend::cpu::packing). The others go alone, and are never packed.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::lane::{Lane, Tiles};
use super::remedied::ExactCopies;
use super::{ROUND, Room, Round, Token};
use crate::backend::cpu::Context;
use crate::backend::cpu::kernels::{Ahead, Region};
use crate::backend::cpu::side::{Bundle, Offsets, Side};
use crate::backend::cpu::tile::{Size, TILE};

/// The bytes that one side packs, which stay in the first-level cache.
const PACKED_BYTES: usize = 8 << 10;
/// Head-major memory takes more, to be visited by whole lines and several at a time.
const HEAD_MAJOR_BYTES: usize = 32 << 10;
pub(super) const MOST_PACKED_BYTES: usize = HEAD_MAJOR_BYTES;
/// The tokens that a scattered source is fetched ahead by.
const AHEAD: usize = 8;
/// The processor's own prefetcher follows a run of bytes from there on.
const MOST_FETCHED: usize = 256;

/// The most that a lane packs at a time.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    tokens: usize,
    heads: usize,
    /// For each side.
    pub bytes: usize,
}

/// Where tokens lie in one side's codes and in its scales. It is empty if there is no such side.
#[derive(Default)]
struct Trail {
    offsets: [ArrayVec<u64, ROUND>; 2],
    /// From a token to its neighbour.
    strides: Offsets,
}

impl Trail {
    /// For a token whose index is padding or past the end. No buffer is so long.
    const NOWHERE: u64 = u64::MAX;

    #[inline]
    fn fill<const W: bool>(&mut self, context: &Context<'_>, side: &Side<'_, W>, tokens: &[Token]) {
        for (plane, route) in side.routes().iter().enumerate() {
            self.strides[plane] = route.neighbour_stride;
            for token in tokens {
                self.offsets[plane]
                    .push(route.offset(context, &token.place).unwrap_or(Self::NOWHERE));
            }
        }
    }

    fn skips(&self, token: usize) -> bool {
        self.offsets[0].get(token) == Some(&Self::NOWHERE)
    }

    /// Whether a token is the neighbour of the one before it.
    fn runs_on_to(&self, token: usize) -> bool {
        let mut planes = self.offsets.iter().zip(self.strides);
        planes.all(|(all, stride)| {
            all.is_empty() || all[token].wrapping_sub(all[token - 1]) == stride
        })
    }
}

impl Capacity {
    pub const NONE: Self = Self { tokens: 1, heads: usize::MAX, bytes: 0 };

    /// For rounds of up to so many `tokens`.
    pub fn of(lane: &Lane<'_>, tokens: usize) -> Self {
        let (outputs, Size { rows: all, width }) = (|| lane.outputs.iter().flatten(), lane.size);
        let head =
            outputs().map(|out| out.head_bytes(width)).fold(lane.src.head_bytes(width), usize::max);
        let (bytes, heads) = match lane.src.is_head_major() || outputs().any(Side::is_head_major) {
            true => (HEAD_MAJOR_BYTES, (HEAD_MAJOR_BYTES / (tokens * head)).clamp(1, all)),
            false if lane.is_wide() => return Self::NONE,
            false => (PACKED_BYTES, all),
        };
        // A power of two of tokens ends where pages and cache lines do.
        match (bytes / head / heads).checked_ilog2().map(|log| tokens.min(1 << log)) {
            Some(tokens @ 2..) => Self { tokens, heads, bytes: tokens * heads * head },
            _ => Self::NONE,
        }
    }
}

impl Lane<'_> {
    /// Takes some `heads` of each token, which are all of them unless there is just one token.
    #[inline]
    pub fn run(
        &self,
        context: &Context<'_>,
        round: &Round<'_>,
        room: &Room<'_>,
        heads: Range<usize>,
    ) {
        match round.tokens {
            [token] => {
                self.run_alone(context, round, room, heads, self.copies(round, token).as_ref())
            }
            _ => self.run_several(context, round, room),
        }
    }

    /// Whether a token fills half a tile by itself. Packing keeps reads and writes from overlapping, so it
    /// then pays only for neighbours in head-major memory.
    fn is_wide(&self) -> bool {
        self.size.rows * self.size.width >= TILE / 2
    }

    #[inline]
    fn copies(&self, round: &Round<'_>, token: &Token) -> Option<ExactCopies<'_>> {
        let copies = self.remedied.as_ref()?.copies(round, token);
        (copies.0.is_some() || copies.1.is_some()).then_some(copies)
    }

    /// Takes a round of one token where it lies.
    fn run_alone(
        &self,
        context: &Context<'_>,
        round: &Round<'_>,
        room: &Room<'_>,
        heads: Range<usize>,
        copies: Option<&ExactCopies<'_>>,
    ) {
        let Token { place, is_still, .. } = &round.tokens[0];
        let locate = |n: usize| self.outputs[n].as_ref()?.locate(context, place);
        let (src, outputs) = (self.src.locate(context, place), [locate(0), locate(1)]);
        if !is_still {
            let first_row = heads.start;
            self.process(
                context.kernels,
                round,
                room,
                &Tiles { src: src.as_ref(), outputs: &outputs, first_row, copies, heads },
            );
        }
    }

    #[inline(never)]
    fn run_several(&self, context: &Context<'_>, round: &Round<'_>, room: &Room<'_>) {
        let mut trails = [Trail::default(), Trail::default(), Trail::default()];
        trails[0].fill(context, &self.src, round.tokens);
        self.each_output().for_each(|(side, out)| trails[side].fill(context, out, round.tokens));
        let (located, mut first) =
            (Located { lane: self, context, round, room, trails: &trails }, 0);
        for (n, token) in round.tokens.iter().enumerate() {
            let is_skipped = trails.iter().any(|own| own.skips(n));
            let copies = self.copies(round, token);
            if token.is_still || is_skipped || copies.is_some() {
                located.run_together(first..n);
                self.run_alone(
                    context,
                    &round.part(n..n + 1),
                    room,
                    0..self.size.rows,
                    copies.as_ref(),
                );
                first = n + 1;
            }
        }
        located.run_together(first..round.tokens.len());
    }

    /// With the number of its side. The source's is 0.
    fn each_output(&self) -> impl Iterator<Item = (usize, &Side<'_, true>)> {
        (1..).zip(&self.outputs).filter_map(|(side, out)| Some((side, out.as_ref()?)))
    }
}

/// A lane's work on a round.
#[derive(Clone, Copy)]
struct Located<'a> {
    lane: &'a Lane<'a>,
    context: &'a Context<'a>,
    round: &'a Round<'a>,
    room: &'a Room<'a>,
    trails: &'a [Trail; 3],
}

impl Located<'_> {
    fn run_together(&self, mut tokens: Range<usize>) {
        let Self { lane, context, round, room, trails } = *self;
        let (all, Capacity { tokens: most, heads: most_heads, .. }) =
            (lane.size.rows, lane.capacity);
        let joins_tokens = lane.src.joins_tokens(lane.size)
            && lane.each_output().all(|(_, out)| out.joins_tokens(lane.size));
        while !tokens.is_empty() {
            let runs_on = |&n: &usize| trails.iter().all(|own| own.runs_on_to(n));
            let later = tokens.start + 1..tokens.end;
            let as_they_lie = 1 + later.clone().take_while(|n| joins_tokens && runs_on(n)).count();
            let gains_nothing = lane.is_wide() && !later.take(1).any(|n| runs_on(&n));
            let (count, heads) = match gains_nothing || as_they_lie >= most.min(tokens.len()) {
                true => (as_they_lie, all),
                false => (most.min(tokens.len()), most_heads),
            };
            self.fetch(tokens.clone().nth(count.max(AHEAD)));
            let own = tokens.start..tokens.start + count;
            for heads in (0..all).step_by(heads).map(|first| first..all.min(first + heads)) {
                match count {
                    1 => lane.run_alone(context, &round.part(own.clone()), room, heads, None),
                    _ => self.run_bundle(own.clone(), heads),
                }
            }
            tokens.start = own.end;
        }
    }

    /// Asks for the start of a token's source, unless that follows from the one before.
    fn fetch(&self, token: Option<usize>) {
        let Self { lane, context, trails: [src, ..], .. } = *self;
        let Some(token) = token.filter(|&token| !src.runs_on_to(token)) else { return };
        let [codes, _] =
            lane.src.view(src.offsets.each_ref().map(|all| all[token])).extents(lane.size.width);
        let first_head = codes.map(|(address, bytes)| Region {
            address,
            bytes: bytes.min(MOST_FETCHED),
            pitch: 0,
            rows: 1,
        });
        let mut ahead = Ahead::default();
        ahead.plan(first_head.into_iter(), 1);
        context.kernels.fetch(&mut ahead);
    }

    fn run_bundle(&self, tokens: Range<usize>, heads: Range<usize>) {
        let (Self { lane, round, room, .. }, kernels) = (*self, self.context.kernels);
        let bundle = |side| self.bundle(side, &tokens, &heads);
        let target = |side: usize| {
            Some(lane.outputs[side - 1].as_ref()?.target(kernels, &bundle(side), room.packed[side]))
        };
        let src = lane.src.gathered(kernels, &bundle(0), room.packed[0]);
        let targets = [target(1), target(2)];
        let (src, outputs) = (src.view(), targets.each_ref().map(|own| Some(own.as_ref()?.view())));
        let tiles = Tiles {
            src: Some(&src),
            outputs: &outputs,
            first_row: 0,
            copies: None,
            heads: heads.clone(),
        };
        lane.process(kernels, &round.part(tokens.clone()), room, &tiles);
        lane.each_output()
            .for_each(|(side, out)| out.scatter(kernels, &bundle(side), room.packed[side]));
    }

    fn bundle(&self, side: usize, tokens: &Range<usize>, heads: &Range<usize>) -> Bundle<'_> {
        let offsets = self.trails[side].offsets.each_ref().map(|all| &all[tokens.clone()]);
        Bundle { offsets, heads: heads.clone(), width: self.lane.size.width }
    }
}
