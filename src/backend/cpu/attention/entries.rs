//! Which entries a block sees, and where they lie.
//!
//! Entries that none of its queries sees never enter a tile, so they cost nothing and may hold NaN.

use std::mem::swap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;

use super::Attender;
use super::blocks::Block;
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::convert::convert;
use crate::backend::cpu::kernels::{ENTRIES, Region, Scratch};
use crate::backend::cpu::side::{Offsets, Place, Side, View};
use crate::backend::cpu::tile::{Input, Size, Tile};
use crate::op::{Addressing, Attention, LINES, Memory, Operand};

/// K or V, whose tiles have one head of an entry in each row.
pub(super) struct Cache<'a> {
    side: Side<'a, false>,
    entry_strides: Offsets,
    head_strides: Offsets,
    /// Of one head of the first entry, as [`View::extents`] gives them.
    extents: [Option<(usize, usize)>; 2],
    pub width: usize,
    pub hadamard: Option<u32>,
}

impl<'a> Cache<'a> {
    pub fn new(
        context: Context<'a>,
        memory: &Memory<'a, '_>,
        cache: &Operand,
        hadamard: Option<u32>,
    ) -> Self {
        let stride = |of: Operand| of.strides[usize::from(of.shape[1] > 1)];
        let entry_strides = [stride(*cache), cache.scales_view().map_or(0, stride)];
        let mut side = Side::new(context, memory, cache);
        let head_strides = side.replace_pitches(entry_strides);
        let width = cache.shape[3] as usize;
        let extents = if cache.is_empty() { [None; 2] } else { side.view([0; 2]).extents(width) };
        Self { side, entry_strides, head_strides, extents, width, hadamard }
    }

    /// One head of the entries that start at `first`.
    pub fn head(&self, first: Offsets, head: usize) -> View<'_, false> {
        self.side.view(advanced(first, self.head_strides, head))
    }

    /// The memory of some heads of those entries, in the codes and in the scales.
    pub fn regions(
        &self,
        first: Offsets,
        entries: usize,
        heads: Range<usize>,
    ) -> impl Iterator<Item = Region> {
        let first = advanced(first, self.head_strides, heads.start);
        (0..2).filter_map(move |n| {
            let (address, bytes) = self.extents[n]?;
            let mut axes = [
                (self.entry_strides[n] as usize, entries),
                (self.head_strides[n] as usize, heads.len()),
            ];
            if axes[0].0 > axes[1].0 && axes[1].1 > 1 {
                axes.swap(0, 1);
            }
            let mut region = Region {
                address: address.wrapping_add(first[n] as usize),
                bytes,
                pitch: 0,
                rows: 1,
            };
            for (stride, size) in axes {
                if region.rows == 1 && stride <= 2 * region.bytes {
                    region.bytes += (size - 1) * stride;
                } else if region.rows == 1 {
                    (region.pitch, region.rows) = (stride, size);
                }
            }
            // The rows of a transposed cache reach over far more than they hold.
            (region.bytes <= 16 * self.width * entries * heads.len()).then_some(region)
        })
    }
}

fn advanced(first: Offsets, strides: Offsets, steps: usize) -> Offsets {
    [0, 1].map(|n| first[n].wrapping_add(strides[n].wrapping_mul(steps as u64)))
}

/// What hides entries, apart from the mask. The lists have a row for each sequence or token.
pub(super) struct Sight<'a> {
    entries: i64,
    tokens: i64,
    window: Option<i64>,
    lengths: Option<Input<'a>>,
    starts: Option<Input<'a>>,
    indices: Option<Input<'a>>,
    /// The entries in a row that lie at one stride.
    page_size: usize,
}

impl<'a> Sight<'a> {
    pub fn new(context: Context<'a>, memory: &Memory<'a, '_>, op: &Attention) -> Self {
        let list = |list: Option<Operand>| list.map(|list| context.heads(memory, &list));
        let is_direct = op.k.addressing == Addressing::Direct;
        Self {
            entries: op.entries as i64,
            tokens: op.q.shape[1] as i64,
            window: op.window.map(|window| window.try_into().unwrap_or(i64::MAX)),
            lengths: list(op.lengths),
            starts: list(op.starts),
            indices: list(op.indices),
            page_size: if is_direct { op.entries } else { op.k.tokens_an_index() } as usize,
        }
    }

    /// The entries that the lengths, the window and the starts leave a token.
    pub fn seen(&self, context: &Context<'_>, batch: usize, token: usize) -> Range<usize> {
        let (mut first, mut end) = (0, self.entries);
        if let Some(lengths) = &self.lengths {
            let length = lengths.at(0, batch).number(0);
            if length > self.entries {
                context.row_fault.store(true, Relaxed);
            }
            end = length.saturating_sub(self.tokens - 1 - token as i64);
            first = self.window.map_or(0, |window| end.saturating_sub(window));
        }
        if let Some(starts) = &self.starts {
            first = first.max(starts.at(batch, token).number(0));
        }
        first.clamp(0, self.entries) as usize..end.clamp(0, self.entries) as usize
    }

    /// From the first entry that they leave any token of a block to the last.
    pub fn span(&self, context: &Context<'_>, block: &Block) -> Range<usize> {
        block.tokens.clone().map(|token| self.seen(context, block.batch, token)).fold(0..0, hull)
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b,
        (_, true) => a,
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// How many of `entries` come before `bound`.
fn before(bound: usize, entries: &Range<usize>) -> usize {
    bound.saturating_sub(entries.start).min(entries.len())
}

/// Entries that follow each other, in their sequence and in both caches.
pub(super) struct Stretch {
    pub entries: Range<usize>,
    /// The first one's in the tile.
    pub row: usize,
    /// In K and in V.
    pub offsets: [Offsets; 2],
}

/// The entries of a tile, in order.
#[derive(Default)]
pub(super) struct Listing {
    pub stretches: ArrayVec<Stretch, ENTRIES>,
    pub rows: usize,
    /// Whether they come from their exact copies.
    pub are_copies: bool,
    /// The block's other tokens, counted from its first, see none of them.
    pub tokens: Range<usize>,
}

impl Listing {
    fn clear(&mut self) {
        self.stretches.clear();
        (self.rows, self.are_copies, self.tokens) = (0, false, 0..0);
    }

    #[inline]
    fn append(
        &mut self,
        caches: [&Cache<'_>; 2],
        entries: Range<usize>,
        offsets: [Offsets; 2],
        tokens: &Range<usize>,
    ) {
        let row = self.rows;
        (self.rows, self.tokens) = (row + entries.len(), hull(self.tokens.clone(), tokens.clone()));
        if let Some(last) = self.stretches.last_mut()
            && last.entries.end == entries.start
            && later(caches, last.offsets, last.entries.len()) == offsets
        {
            last.entries.end = entries.end;
        } else {
            self.stretches.push(Stretch { entries, row, offsets });
        }
    }

    /// The rows that hold some of `entries`.
    pub fn rows_of(&self, entries: &Range<usize>) -> Range<usize> {
        let rows = |bound| self.stretches.iter().map(|own| before(bound, &own.entries)).sum();
        rows(entries.start)..rows(entries.end)
    }
}

/// Up to [`ENTRIES`] entries in a row, with a bit for each.
struct Chunk {
    first: usize,
    /// Those that `Sight` leaves some token, whose indices count even if the mask hides them.
    seen: u32,
    unmasked: u32,
    tokens: Range<usize>,
}

fn bits(range: Range<usize>) -> u32 {
    (((1_u64 << range.len()) - 1) << range.start) as u32
}

/// Each run of set bits.
fn ones(mut set: u32) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let first = set.trailing_zeros();
        let run = first as usize..(first + set.checked_shr(first)?.trailing_ones()) as usize;
        set &= !bits(run.clone());
        Some(run)
    })
}

impl Attender<'_> {
    /// Visits the tiles that a block makes of `entries`, given what each of its tokens has `seen`.
    /// With each comes the next, so the first and the last visit have an empty one.
    pub(super) fn for_each_tile(
        &self,
        block: &Block,
        seen: &[Range<usize>],
        entries: Range<usize>,
        mut visit: impl FnMut(&Listing, &Listing),
    ) {
        // The tile that is due, and the one that is being filled.
        let mut tiles = [&mut Listing::default(), &mut Listing::default()];
        let mut hand_over = |[due, tile]: &mut [&mut Listing; 2]| {
            visit(due, tile);
            swap(due, tile);
            tile.clear();
        };
        let caches = self.caches(false);
        let mut copied = self.copied(block, &entries).into_iter().peekable();
        let mut shown_copies = ArrayVec::<_, { LINES as usize }>::new();
        for first in entries.clone().step_by(ENTRIES) {
            let mut chunk = self.chunk(block, seen, first..entries.end.min(first + ENTRIES));
            while let Some((entry, offsets)) = copied.next_if(|own| own.0 < first + ENTRIES) {
                if chunk.unmasked >> (entry - first) & 1 == 1 {
                    shown_copies.push((entry, offsets, chunk.tokens.clone()));
                }
                chunk.unmasked &= !(1 << (entry - first));
            }
            self.for_each_stretch(block, &chunk, |mut entries, mut offsets| {
                while !entries.is_empty() {
                    let len = entries.len().min(self.room.rows - tiles[1].rows);
                    tiles[1].append(
                        caches,
                        entries.start..entries.start + len,
                        offsets,
                        &chunk.tokens,
                    );
                    (entries.start, offsets) = (entries.start + len, later(caches, offsets, len));
                    if tiles[1].rows == self.room.rows {
                        hand_over(&mut tiles);
                    }
                }
            });
        }
        for copies in shown_copies.chunks(self.room.rows) {
            hand_over(&mut tiles);
            tiles[1].are_copies = true;
            for &(entry, offsets, ref tokens) in copies {
                tiles[1].append(self.caches(true), entry..entry + 1, offsets, tokens);
            }
        }
        hand_over(&mut tiles);
        hand_over(&mut tiles);
    }

    /// K and V, or their exact copies.
    pub(super) fn caches(&self, are_copies: bool) -> [&Cache<'_>; 2] {
        match self.copies.as_ref().filter(|_| are_copies) {
            Some([(_, k), (_, v)]) => [k, v],
            None => [&self.k, &self.v],
        }
    }

    /// Those of `entries` that have copies, in order, and the offsets of those in K and in V.
    fn copied(
        &self,
        block: &Block,
        entries: &Range<usize>,
    ) -> ArrayVec<(usize, [Offsets; 2]), { LINES as usize }> {
        let Some([(k, _), (v, _)]) = &self.copies else { return ArrayVec::new() };
        let sequence = block.batch as u64;
        let held = k.held(sequence).filter(|(entry, _)| entries.contains(entry));
        let located = |(entry, line)| (entry, [k, v].map(|own| [own.offset(sequence, line), 0]));
        let mut copied = ArrayVec::from_iter(held.map(located));
        copied.sort_unstable();
        copied
    }

    fn chunk(&self, block: &Block, seen: &[Range<usize>], entries: Range<usize>) -> Chunk {
        let mut chunk = Chunk { first: entries.start, seen: 0, unmasked: 0, tokens: 0..0 };
        for (n, seen) in seen.iter().enumerate() {
            let own = bits(before(seen.start, &entries)..before(seen.end, &entries));
            if own == 0 {
                continue;
            }
            let unmasked = own & self.unmasked(block, block.tokens.start + n, &entries);
            (chunk.seen, chunk.unmasked) = (chunk.seen | own, chunk.unmasked | unmasked);
            if unmasked != 0 {
                chunk.tokens = hull(chunk.tokens, n..n + 1);
            }
        }
        chunk
    }

    /// The entries that the mask leaves any of a token's heads in the block.
    fn unmasked(&self, block: &Block, token: usize, entries: &Range<usize>) -> u32 {
        let Some(mask) = &self.mask else { return u32::MAX };
        let (kernels, size) = (self.context.kernels, Size { rows: 1, width: entries.len() });
        let (mut row, mut unmasked) = (Scratch::<ENTRIES>::new(), 0);
        for kv_head in block.kv_heads.clone() {
            for member in 0..block.members.len() {
                let own = mask.at(block.first_member(kv_head, token)).at(member, entries.start);
                convert(kernels, &own, &Tile::dense(DType::F32, row.sink(), 0), size);
                unmasked |= kernels.unmasked(&row.0);
                if unmasked == u32::MAX || own.pitch == 0 {
                    return unmasked;
                }
            }
        }
        unmasked
    }

    /// Visits what is left of a chunk, a page at a time, with its offsets in K and in V.
    fn for_each_stretch(
        &self,
        block: &Block,
        chunk: &Chunk,
        mut visit: impl FnMut(Range<usize>, [Offsets; 2]),
    ) {
        let (Sight { indices, page_size, .. }, mut left) = (&self.sight, chunk.seen);
        while left != 0 {
            let skipped = left.trailing_zeros() as usize;
            let entry = chunk.first + skipped;
            let page = bits(skipped..ENTRIES.min(skipped + page_size - entry % page_size));
            left &= !page;
            let index = indices.and_then(|all| all.at(block.batch, entry / page_size).index(0));
            let place = Place { batch: block.batch as u64, number: entry as u64, index };
            let offsets = |cache: &Cache<'_>| cache.side.offsets(&self.context, &place);
            let Some((k, v)) = offsets(&self.k).zip(offsets(&self.v)) else { continue };
            for run in ones(chunk.unmasked & page) {
                let offsets = later(self.caches(false), [k, v], run.start - skipped);
                visit(chunk.first + run.start..chunk.first + run.end, offsets);
            }
        }
    }
}

/// The offsets in K and in V of the entry that comes so many later.
#[inline]
fn later(caches: [&Cache<'_>; 2], [k, v]: [Offsets; 2], entries: usize) -> [Offsets; 2] {
    [advanced(k, caches[0].entry_strides, entries), advanced(v, caches[1].entry_strides, entries)]
}
