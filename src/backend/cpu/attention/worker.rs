//! What one thread does with a block.

use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::{Pod, cast_slice_mut};

use super::Attender;
use super::blocks::{Block, Blocks, TOKENS};
use super::entries::Listing;
use crate::DType;
use crate::backend::cpu::convert::convert;
use crate::backend::cpu::kernels::{
    Ahead, ENTRIES, LANES, Matrix, STRIP, Scores, Scoring, Sink, Softmax, Source, Vector, fetches,
};
use crate::backend::cpu::tile::{Output, Size, Tile};

/// How a worker's scratch is laid out. It lies on the stack, which bounds it.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// The vectors in a row of queries or keys, and in one of values or sums.
    key: usize,
    value: usize,
    /// The entries in a whole tile.
    pub rows: usize,
}

impl Room {
    pub const MOST_FLOATS: usize = 40 << 10;
    const MOST_IN_A_TILE: usize = 16 << 10;
    const SOFTMAX: usize = size_of::<Softmax>() / 4;

    pub fn new(key: usize, value: usize) -> Self {
        let (key, value) = (key.div_ceil(LANES), value.div_ceil(LANES).next_multiple_of(STRIP));
        let rows = Self::MOST_IN_A_TILE / (LANES * key.max(value));
        Self { key, value, rows: ENTRIES.min(rows / STRIP * STRIP) }
    }

    fn tile(&self) -> usize {
        self.rows * self.key.max(self.value)
    }

    pub fn most_queries(&self) -> usize {
        let each = LANES * (self.key + self.value) + Self::SOFTMAX + 2 * ENTRIES;
        (Self::MOST_FLOATS - LANES * self.tile()) / each
    }

    pub fn floats(&self, blocks: &Blocks) -> usize {
        let each = LANES * (self.key + self.value) + Self::SOFTMAX;
        LANES * self.tile() + blocks.queries() * each + blocks.queries_a_head() * 2 * ENTRIES
    }

    /// A split's result has a row for each query: its mean value, and then a vector with its `lse`.
    fn result_width(&self) -> usize {
        LANES * (self.value + 1)
    }

    pub fn slot_bytes(&self, queries: usize) -> usize {
        4 * queries * self.result_width()
    }
}

pub(super) struct Worker<'a> {
    job: &'a Attender<'a>,
    /// One head's keys, and then its values.
    tile: &'a mut [Vector],
    /// These three are for all of a block's queries.
    queries: &'a mut [Vector],
    sums: &'a mut [Vector],
    softmaxes: &'a mut [Softmax],
    /// These two are for those of one KV head.
    scores: &'a mut [Scores],
    mask: &'a mut [Scores],
    ahead: Ahead,
}

fn carve<'a, T: Pod>(floats: &mut &'a mut [f32], len: usize) -> &'a mut [T] {
    let (own, rest) = std::mem::take(floats).split_at_mut(len * size_of::<T>() / 4);
    *floats = rest;
    cast_slice_mut(own)
}

/// As a tile of f32, with `width` items in a row.
fn as_tile<T: Pod>(items: &mut [T], width: usize) -> Output<'_> {
    Tile::dense(DType::F32, cast_slice_mut(items).into(), width * size_of::<T>() / 4)
}

impl<'a> Worker<'a> {
    pub fn new(job: &'a Attender<'a>, mut floats: &'a mut [f32]) -> Self {
        let (Attender { room, blocks, .. }, floats) = (job, &mut floats);
        Self {
            job,
            tile: carve(floats, room.tile()),
            queries: carve(floats, blocks.queries() * room.key),
            sums: carve(floats, blocks.queries() * room.value),
            scores: carve(floats, blocks.queries_a_head()),
            mask: carve(floats, blocks.queries_a_head()),
            softmaxes: carve(floats, blocks.queries()),
            ahead: Ahead::default(),
        }
    }

    /// Leaves the result in `slot` if the entries are only a split.
    pub fn attend(&mut self, block: &Block, entries: Range<usize>, slot: Option<Sink<'_>>) {
        let job = self.job;
        let seen = block.tokens.clone().map(|n| job.sight.seen(&job.context, block.batch, n));
        let seen = ArrayVec::<_, TOKENS>::from_iter(seen);
        for kv_head in block.kv_heads.clone() {
            self.start(block, kv_head, slot.is_none());
            self.load_queries(block, kv_head);
        }
        job.for_each_tile(block, &seen, entries, |tile, next| self.take(block, &seen, tile, next));
        block.kv_heads.clone().for_each(|kv_head| self.finish(block, kv_head, slot));
    }

    /// The queries make up for the balance and the Hadamard transform of all the keys.
    fn load_queries(&mut self, block: &Block, kv_head: usize) {
        let Attender { context, q, k, balance, scale, room, .. } = self.job;
        let size = Size { rows: block.members.len(), width: k.width };
        for (at, queries) in block.groups(kv_head) {
            let rows = &mut self.queries[queries.start * room.key..];
            convert(context.kernels, &q.at(at), &as_tile(rows, room.key), size);
            if let Some(numbers) = balance.map(|all| all.row(kv_head, all.pitch)) {
                for (query, softmax) in rows.chunks_mut(room.key).zip(&mut self.softmaxes[queries])
                {
                    softmax.mean_score = scale * context.kernels.balance_query(query, numbers);
                }
            }
            if let Some(n) = k.hadamard {
                let own = as_tile(rows, room.key);
                context.kernels.hadamard(&own.input(), &own, size, n as usize);
            }
        }
    }

    fn start(&mut self, block: &Block, kv_head: usize, has_sinks: bool) {
        let Attender { context, sinks, room, .. } = self.job;
        for ([.., head], queries) in block.groups(kv_head) {
            self.sums[queries.start * room.value..queries.end * room.value].fill([0.0; LANES]);
            for (member, softmax) in self.softmaxes[queries].iter_mut().enumerate() {
                let mut sink = [f32::NEG_INFINITY];
                if let Some(sinks) = sinks.as_ref().filter(|_| has_sinks) {
                    let (own, size) = (sinks.at(0, head + member), Size { rows: 1, width: 1 });
                    convert(context.kernels, &own, &as_tile(&mut sink, 1), size);
                }
                *softmax = Softmax::new(sink[0]);
            }
        }
    }

    /// Takes a tile, and fetches the next meanwhile.
    fn take(&mut self, block: &Block, seen: &[Range<usize>], tile: &Listing, next: &Listing) {
        let (Attender { context, room, .. }, heads) = (self.job, &block.kv_heads);
        let caches = self.job.caches(next.are_copies);
        let regions = caches.into_iter().enumerate().flat_map(|(n, cache)| {
            let all = next.stretches.iter();
            all.flat_map(move |own| cache.regions(own.offsets[n], own.entries.len(), heads.clone()))
        });
        if tile.rows == 0 {
            self.ahead.plan(regions, 1);
            return context.kernels.fetch(&mut self.ahead);
        }
        let queries = tile.tokens.len() * block.members.len();
        self.ahead.plan(regions, heads.len() * fetches(queries, tile.rows, room.value));
        heads.clone().for_each(|kv_head| self.step(block, seen, tile, kv_head));
    }

    /// Takes one head of a tile's entries.
    fn step(&mut self, block: &Block, seen: &[Range<usize>], tile: &Listing, kv_head: usize) {
        let (job, members) = (self.job, block.members.len());
        let (kernels, Room { key, value, .. }) = (job.context.kernels, job.room);
        let first = block.first_query(kv_head) + tile.tokens.start * members;
        let rows = tile.tokens.len() * members;

        self.decode_keys(tile, kv_head);
        let keys = Matrix { vectors: self.tile, rows: tile.rows, width: key };
        kernels.score(
            &self.queries[first * key..],
            keys,
            &mut self.scores[..rows],
            &mut self.ahead,
        );

        for (n, token) in tile.tokens.clone().enumerate() {
            let at = block.first_member(kv_head, block.tokens.start + token);
            let mask_rows = self.load_mask(tile, at, members);
            let (mask, seen) = (&self.mask[..mask_rows], tile.rows_of(&seen[token]));
            let scoring = Scoring { scale: job.scale, soft_cap: job.soft_cap, mask, seen };
            let scores = &mut self.scores[n * members..][..members];
            kernels.weigh(scores, &mut self.softmaxes[first + n * members..], &scoring);
        }

        self.decode(tile, kv_head, 1, value);
        self.accumulate(first..first + rows, tile.rows);
    }

    fn decode_keys(&mut self, tile: &Listing, kv_head: usize) {
        let (key, used) = (self.job.room.key, self.job.k.width % LANES);
        self.decode(tile, kv_head, 0, key);
        if used > 0 {
            // What the values left there could be infinite.
            self.tile.chunks_exact_mut(key).for_each(|row| row[key - 1][used..].fill(0.0));
        }
    }

    /// Cache 0 is K, and cache 1 is V.
    fn decode(&mut self, tile: &Listing, kv_head: usize, cache: usize, width: usize) {
        let (own, to) = (self.job.caches(tile.are_copies)[cache], as_tile(self.tile, width));
        for stretch in &tile.stretches {
            let size = Size { rows: stretch.entries.len(), width: own.width };
            let from = own.head(stretch.offsets[cache], kv_head);
            from.decode(self.job.context.kernels, &to.at(stretch.row, 0), size);
        }
    }

    /// Says how many rows it has filled.
    fn load_mask(&mut self, tile: &Listing, at: [usize; 3], members: usize) -> usize {
        let Some(mask) = self.job.mask.as_ref().map(|mask| mask.at(at)) else { return 0 };
        let (rows, to) = (if mask.pitch == 0 { 1 } else { members }, as_tile(self.mask, 1));
        for stretch in &tile.stretches {
            let (from, width) = (mask.at(0, stretch.entries.start), stretch.entries.len());
            convert(self.job.context.kernels, &from, &to.at(0, stretch.row), Size { rows, width });
        }
        rows
    }

    fn accumulate(&mut self, queries: Range<usize>, rows: usize) {
        let values = Matrix { vectors: self.tile, rows, width: self.job.room.value };
        let (weights, sums) = (&self.scores[..queries.len()], queries.start * values.width);
        let kernels = self.job.context.kernels;
        kernels.accumulate(
            weights,
            &self.softmaxes[queries],
            values,
            &mut self.sums[sums..],
            &mut self.ahead,
        );
    }

    fn finish(&mut self, block: &Block, kv_head: usize, slot: Option<Sink<'_>>) {
        let Attender { context, room, v, out, lse, .. } = self.job;
        let size = Size { rows: block.members.len(), width: v.width };
        for (at, queries) in block.groups(kv_head) {
            let (out, lse, hadamard) = match slot {
                Some(slot) => {
                    let rows = Tile::dense(DType::F32, slot, room.result_width());
                    let first = queries.start;
                    (rows.at(first, 0), Some(rows.at(first, LANES * room.value)), None)
                }
                None => (out.at(at), lse.map(|lse| lse.at(at)), v.hadamard),
            };
            let sums = &mut self.sums[queries.start * room.value..];
            let rows = sums.chunks_exact_mut(room.value).zip(&self.softmaxes[queries]);
            for (member, (sums, softmax)) in rows.enumerate() {
                let normaliser = softmax.normaliser();
                sums.as_flattened_mut().iter_mut().for_each(|sum| *sum *= normaliser);
                if let Some(lse) = &lse {
                    lse.row(member, 4).set_word::<4>(0, softmax.lse().to_bits().into());
                }
            }
            let means = as_tile(sums, room.value);
            if let Some(n) = hadamard {
                context.kernels.hadamard(&means.input(), &means, size, n as usize);
            }
            convert(context.kernels, &means.input(), &out, size);
        }
    }

    /// Merging is attention too: a split is an entry, whose score is its `lse`. This takes the
    /// block's `n`th KV head, if it has so many.
    pub fn merge(&mut self, block: &Block, n: usize, results: Source<'_>, slot_bytes: usize) {
        let Some(kv_head) = block.kv_heads.clone().nth(n) else { return };
        let Attender { context, room, v, .. } = self.job;
        let (splits, first) = (results.len() / slot_bytes, block.first_query(kv_head));
        self.start(block, kv_head, true);
        for query in first..first + block.queries_a_head() {
            let own = Tile::dense(DType::F32, results, room.result_width()).at(query, 0);
            for split in (0..splits).step_by(room.rows) {
                let from = Tile { pitch: slot_bytes, ..own }.at(split, 0);
                let rows = room.rows.min(splits - split);
                for (row, score) in self.scores[0][..rows].iter_mut().enumerate() {
                    let lse = from.at(row, LANES * room.value).row(0, 4);
                    *score = f32::from_bits(lse.word::<4>(0) as u32);
                }
                let scoring = Scoring { scale: 1.0, soft_cap: None, mask: &[], seen: 0..rows };
                let softmax = &mut self.softmaxes[query..=query];
                context.kernels.weigh(&mut self.scores[..1], softmax, &scoring);
                let size = Size { rows, width: v.width };
                convert(context.kernels, &from, &as_tile(self.tile, room.value), size);
                self.accumulate(query..query + 1, rows);
            }
        }
        self.finish(block, kv_head, None);
    }
}
