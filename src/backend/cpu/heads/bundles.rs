//! Which of a batch's tokens a lane takes as one tile.
//!
//! Tokens that every side has a place for go together, in *bundles* that fit the room for
//! [packing](crate::backend::cpu::packing). The others go alone, and are never packed.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::lane::{Lane, Tiles};
use super::{BATCH, Batch, Room};
use crate::backend::cpu::Context;
use crate::backend::cpu::side::{Bundle, Offsets, Side};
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

/// The offsets of tokens that follow each other, in one side's codes and in its scales.
#[derive(Default)]
struct Trail([ArrayVec<u64, BATCH>; 2]);

impl Trail {
    #[inline]
    fn push(&mut self, [codes, scales]: Offsets) {
        self.0[0].push(codes);
        self.0[1].push(scales);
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
    /// Takes some `heads` of each token.
    pub fn run(
        &self,
        context: &Context<'_>,
        batch: &Batch<'_>,
        room: &Room<'_>,
        heads: Range<usize>,
    ) {
        let (mut trails, mut first) = (<[Trail; 3]>::default(), 0);
        for (n, token) in batch.tokens.iter().enumerate() {
            let src = self.src.offsets(context, &token.place);
            let locate = |out: &Option<Side<'_, true>>| match out {
                Some(out) => out.offsets(context, &token.place),
                None => Some([0; 2]),
            };
            let outputs = [locate(&self.outputs[0]), locate(&self.outputs[1])];
            let copies =
                self.remedied.as_ref().map_or((None, None), |own| own.copies(batch, token));
            if let (Some(src), [Some(out), Some(cache)], (None, None)) = (src, outputs, &copies)
                && !token.is_still
                && batch.tokens.len() > 1
            {
                trails.iter_mut().zip([src, out, cache]).for_each(|(trail, own)| trail.push(own));
                continue;
            }
            if first < n {
                self.run_together(context, &batch.part(first..n), room, &trails);
                trails = Default::default();
            }
            first = n + 1;
            if !token.is_still {
                let tiles = Tiles { copies, ..self.in_place(src, outputs, heads.clone()) };
                self.process(context.kernels, &batch.part(n..n + 1), room, &tiles);
            }
        }
        if first < batch.tokens.len() {
            self.run_together(context, &batch.part(first..batch.tokens.len()), room, &trails);
        }
    }

    /// Some heads of one token.
    #[inline]
    fn in_place(
        &self,
        src: Option<Offsets>,
        outputs: [Option<Offsets>; 2],
        heads: Range<usize>,
    ) -> Tiles<'_> {
        let output =
            |n: usize| Some(self.outputs[n].as_ref()?.view(outputs[n]?).at(heads.start, 0));
        let src = src.map(|src| self.src.view(src).at(heads.start, 0));
        Tiles { src, outputs: [output(0), output(1)], copies: (None, None), heads }
    }

    /// Takes whole tokens, which lie where the `trails` of the source and the outputs say.
    fn run_together(
        &self,
        context: &Context<'_>,
        batch: &Batch<'_>,
        room: &Room<'_>,
        trails: &[Trail; 3],
    ) {
        let (kernels, count, Size { rows: all, width }) =
            (context.kernels, batch.tokens.len(), self.size);
        let bundle = |side: usize, tokens: &Range<usize>, heads: &Range<usize>| Bundle {
            offsets: trails[side].0.each_ref().map(|offsets| &offsets[tokens.clone()]),
            heads: heads.clone(),
            width,
        };
        let outputs = || (1..).zip(&self.outputs).filter_map(|(n, out)| Some((n, out.as_ref()?)));
        let needs_no_room = self.src.lies_as_rows(&bundle(0, &(0..count), &(0..all)))
            && outputs().all(|(n, out)| out.lies_as_rows(&bundle(n, &(0..count), &(0..all))));
        let most = match needs_no_room {
            true => Size { rows: count, width: all },
            false => Size { rows: self.capacity.tokens, width: self.capacity.heads.min(all) },
        };
        for (token, head, size) in (Size { rows: count, width: all }).pieces(most) {
            let (tokens, heads) = (token..token + size.rows, head..head + size.width);
            let batch = batch.part(tokens.clone());
            if tokens.len() == 1 {
                let [src, out, cache] =
                    trails.each_ref().map(|own| Some([own.0[0][token], own.0[1][token]]));
                self.process(kernels, &batch, room, &self.in_place(src, [out, cache], heads));
                continue;
            }
            let bundle = |side| bundle(side, &tokens, &heads);
            let src = self.src.gathered(kernels, &bundle(0), room.packed[0]);
            let target = |n: usize| {
                Some(self.outputs[n - 1].as_ref()?.target(kernels, &bundle(n), room.packed[n]))
            };
            let targets = [target(1), target(2)];
            let tiles = Tiles {
                src: Some(src.view()),
                outputs: targets.each_ref().map(|own| Some(own.as_ref()?.view())),
                copies: (None, None),
                heads: heads.clone(),
            };
            self.process(kernels, &batch, room, &tiles);
            outputs().for_each(|(n, out)| out.scatter(kernels, &bundle(n), room.packed[n]));
        }
    }
}
