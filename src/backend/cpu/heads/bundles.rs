//! Which of a batch's tokens a lane takes as one tile.
//!
//! Tokens that every side has a place for go together, in *bundles* that fit the room for
//! [packing](crate::backend::cpu::packing). The others go alone, and are never packed.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::lane::{Lane, Tiles};
use super::remedied::ExactCopies;
use super::{BATCH, Batch, Room, Token};
use crate::backend::cpu::Context;
use crate::backend::cpu::kernels::Kernels;
use crate::backend::cpu::side::{Bundle, Side, View};
use crate::backend::cpu::tile::Size;

/// The bytes that one side packs, which stay in the first-level cache.
const PACKED_BYTES: usize = 8 << 10;
/// Head-major memory takes more, to be visited by whole lines and several at a time.
const HEAD_MAJOR_BYTES: usize = 32 << 10;
pub(super) const MOST_PACKED_BYTES: usize = HEAD_MAJOR_BYTES;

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
struct Trail([ArrayVec<u64, BATCH>; 2]);

impl Trail {
    /// For a token whose index is padding or past the end. No buffer is so long.
    const NOWHERE: u64 = u64::MAX;

    #[inline]
    fn fill<const W: bool>(&mut self, context: &Context<'_>, side: &Side<'_, W>, tokens: &[Token]) {
        for (offsets, route) in self.0.iter_mut().zip(side.routes()) {
            let offset = |token: &Token| route.offset(context, &token.place);
            offsets.extend(tokens.iter().map(|token| offset(token).unwrap_or(Self::NOWHERE)));
        }
    }

    #[inline]
    fn skips(&self, token: usize) -> bool {
        self.0[0].get(token) == Some(&Self::NOWHERE)
    }

    /// One token's heads, from `head` on.
    #[inline(always)]
    fn view<'s, const W: bool>(
        &self,
        side: &'s Side<'_, W>,
        token: usize,
        head: usize,
    ) -> Option<View<'s, W>> {
        (!self.skips(token)).then(|| side.view([self.0[0][token], self.0[1][token]]).at(head, 0))
    }
}

impl Capacity {
    pub const NONE: Self = Self { tokens: 1, heads: usize::MAX, bytes: 0 };

    /// For batches of up to so many `tokens`.
    pub fn of(lane: &Lane<'_>, tokens: usize) -> Self {
        let (outputs, Size { rows: all, width }) = (|| lane.outputs.iter().flatten(), lane.size);
        let head =
            outputs().map(|out| out.head_bytes(width)).fold(lane.src.head_bytes(width), usize::max);
        let (bytes, heads) = match lane.src.is_head_major() || outputs().any(Side::is_head_major) {
            true => (HEAD_MAJOR_BYTES, (HEAD_MAJOR_BYTES / (tokens * head)).clamp(1, all)),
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
    pub fn run(
        &self,
        context: &Context<'_>,
        batch: &Batch<'_>,
        room: &Room<'_>,
        heads: Range<usize>,
    ) {
        let mut trails = [Trail::default(), Trail::default(), Trail::default()];
        trails[0].fill(context, &self.src, batch.tokens);
        self.each_output().for_each(|(side, out)| trails[side].fill(context, out, batch.tokens));
        let located =
            Located { lane: self, kernels: context.kernels, batch, room, trails: &trails };
        let (count, mut first) = (batch.tokens.len(), 0);
        for (n, token) in batch.tokens.iter().enumerate() {
            let copies = self.remedied.as_ref().map(|own| own.copies(batch, token));
            let copies = copies.as_ref().filter(|(from, to)| from.is_some() || to.is_some());
            let is_skipped = trails.iter().any(|trail| trail.skips(n));
            if count == 1 || token.is_still || is_skipped || copies.is_some() {
                if first < n {
                    located.run_together(first..n);
                }
                if !token.is_still {
                    located.run_alone(n, heads.clone(), copies);
                }
                first = n + 1;
            }
        }
        if first < count {
            located.run_together(first..count);
        }
    }

    /// With the number of its side. The source's is 0.
    fn each_output(&self) -> impl Iterator<Item = (usize, &Side<'_, true>)> {
        (1..).zip(&self.outputs).filter_map(|(side, out)| Some((side, out.as_ref()?)))
    }
}

/// A lane's work on a batch.
struct Located<'a> {
    lane: &'a Lane<'a>,
    kernels: &'a dyn Kernels,
    batch: &'a Batch<'a>,
    room: &'a Room<'a>,
    trails: &'a [Trail; 3],
}

impl Located<'_> {
    #[inline]
    fn run_alone(&self, token: usize, heads: Range<usize>, copies: Option<&ExactCopies<'_>>) {
        let Self { lane, kernels, batch, room, trails } = *self;
        let output =
            |side: usize| trails[side].view(lane.outputs[side - 1].as_ref()?, token, heads.start);
        let (src, outputs) =
            (trails[0].view(&lane.src, token, heads.start), [output(1), output(2)]);
        lane.process(
            kernels,
            &batch.part(token..token + 1),
            room,
            &Tiles { src, outputs, copies, heads },
        );
    }

    fn run_together(&self, tokens: Range<usize>) {
        let (lane, heads) = (self.lane, 0..self.lane.size.rows);
        let bundle = |side| self.bundle(side, &tokens, &heads);
        let needs_no_room = lane.src.lies_as_rows(&bundle(0))
            && lane.each_output().all(|(side, out)| out.lies_as_rows(&bundle(side)));
        // A row of these is a token, and a column a head.
        let all = Size { rows: tokens.len(), width: heads.len() };
        let most = Size { rows: lane.capacity.tokens, width: lane.capacity.heads };
        for (row, head, size) in all.pieces(if needs_no_room { all } else { most }) {
            let (token, heads) = (tokens.start + row, head..head + size.width);
            match size.rows {
                1 => self.run_alone(token, heads, None),
                count => self.run_bundle(token..token + count, heads),
            }
        }
    }

    fn run_bundle(&self, tokens: Range<usize>, heads: Range<usize>) {
        let Self { lane, kernels, batch, room, .. } = *self;
        let bundle = |side| self.bundle(side, &tokens, &heads);
        let target = |side: usize| {
            Some(lane.outputs[side - 1].as_ref()?.target(kernels, &bundle(side), room.packed[side]))
        };
        let src = lane.src.gathered(kernels, &bundle(0), room.packed[0]);
        let targets = [target(1), target(2)];
        let outputs = targets.each_ref().map(|own| Some(own.as_ref()?.view()));
        let tiles = Tiles { src: Some(src.view()), outputs, copies: None, heads: heads.clone() };
        lane.process(kernels, &batch.part(tokens.clone()), room, &tiles);
        lane.each_output()
            .for_each(|(side, out)| out.scatter(kernels, &bundle(side), room.packed[side]));
    }

    fn bundle(&self, side: usize, tokens: &Range<usize>, heads: &Range<usize>) -> Bundle<'_> {
        let offsets = self.trails[side].0.each_ref().map(|all| &all[tokens.clone()]);
        Bundle { offsets, heads: heads.clone(), width: self.lane.size.width }
    }
}
