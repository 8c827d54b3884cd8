//! Sketches of `attend`.
//!
//! Every slot that no query sees is filled with NaN, its scales too, and the indices that no query
//! reaches are often past the end.

use std::fmt;

use super::hiding::{Lengths, Mask, Starts};
use super::indices::cache_shape;
use super::{
    Arrangement, Draft, Rows, Scales, Scheme, Sketch, mention, mention_flags, sizes, word,
};
use crate::DType;
use crate::conformance::coding::{DYNAMIC, largest_code};
use crate::conformance::model::Sight;
use crate::conformance::{AttentionSpec, OpName};
use crate::format::BLOCK;

/// No value is larger than this, times its cache's magnitude.
const PEAK: f32 = 1.5;
/// Gives scores a standard deviation of about 2. A few entries then carry each result, however many
/// there are, so that a wrong one shows.
const QUERY_SIZE: f32 = 6.0;

#[derive(Clone, Debug)]
pub(in crate::tools::conformance) struct Attention {
    /// `[B, T, Hk, Hq / Hk]`.
    pub shape: [u64; 4],
    /// The least that a sequence has room for.
    pub entries: u64,
    pub addressing: Addressing,
    /// The caches have no more pages, or slots of a list, than this. Entries then share them.
    pub most_indices: u64,
    pub rows: Rows,
    pub k: AttendedCache,
    pub v: AttendedCache,
    /// Whether V is the start of each key, as in latent attention.
    pub is_latent: bool,
    pub q: (DType, Arrangement),
    pub out: (DType, Arrangement),
    pub lengths: Lengths,
    pub window: Option<u64>,
    pub starts: Starts,
    pub mask: Mask,
    pub has_sinks: bool,
    pub has_lse: bool,
    pub scale: Option<f32>,
    pub soft_cap: Option<f32>,
    /// What the usual scores are multiplied by.
    pub sharpness: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Addressing {
    Dense,
    /// By a table of pages of this size.
    Pages(u64),
    /// By a list of slots, in caches that may have pages.
    Rows(Option<u64>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::tools::conformance) struct AttendedCache {
    pub dtype: DType,
    pub scheme: Scheme,
    pub width: u64,
    pub arrangement: Arrangement,
    pub hadamard: Option<u32>,
    pub magnitude: f32,
    /// Each row is smaller than the magnitude by up to this many powers of two.
    pub octaves: i32,
}

impl AttendedCache {
    pub fn new(dtype: DType, scales: impl Into<Scheme>, width: u64) -> Self {
        let (scheme, arrangement) = (scales.into(), Arrangement::Dense);
        Self { dtype, scheme, width, arrangement, hadamard: None, magnitude: 1.0, octaves: 0 }
    }

    fn draw(&self, draft: &mut Draft, name: &str, shape: &[u64]) {
        let mut cache = draft.add_scaled(name, self.dtype, shape, self.arrangement, self.scheme);
        if let Some(top) = largest_code(self.dtype) {
            // The constant scale makes the values fill the codes' range, beside any other scales.
            let others = match self.scheme.scales {
                Scales::Constant => Some(1.0),
                Scales::One | Scales::PerHead => Some(0.2),
                _ => (draft.case.coding(name).dynamic)
                    .and_then(|scales| (scales.dtype == DType::F8E4M3).then_some(100.0)),
            };
            let fitted = others.map(|others| (PEAK * self.magnitude / top / others).into());
            cache.scale = fitted.or(cache.scale);
            draft.bind(name, &cache);
        }
        let mut values = Vec::with_capacity(cache.len());
        while values.len() < cache.len() {
            let size = self.magnitude * 0.5_f32.powi(draft.rng.i32(0..=self.octaves));
            values.extend(draft.even_values(self.width, size));
        }
        draft.case.store(name, &values);
    }
}

impl Draft {
    /// Values with no outliers, which would widen the tolerance. Each block has a size of its own.
    fn even_values(&mut self, count: u64, size: f32) -> Vec<f32> {
        let mut block_size = 0.0;
        let value = |n| {
            if n % BLOCK == 0 {
                block_size = size * (PEAK - self.rng.f32());
            }
            block_size * (2.0 * self.rng.f32() - 1.0)
        };
        (0..count).map(value).collect()
    }

    /// Sets every bit of the slots that no query sees, which is NaN in each dtype that has one.
    fn spoil_unseen_slots(&mut self) {
        let [pages, page_size, ..] = self.case.tensors["k_cache"].sizes();
        let mut is_seen = vec![false; pages * page_size];
        self.case.seen_entries().0.iter().flatten().for_each(|entry| is_seen[entry.slot] = true);
        for name in ["k_cache", "v_cache"].map(|name| [name.into(), format!("{name}{DYNAMIC}")]) {
            for name in name {
                let Some(tensor) = self.case.tensors.get(&name) else { continue };
                let mut dense = self.case.initial(&name);
                let slots = dense.chunks_mut(tensor.sizes()[2].max(1) * tensor.row_bytes());
                slots.zip(&is_seen).filter(|slot| !slot.1).for_each(|slot| slot.0.fill(u8::MAX));
                self.case.write(&name, &dense);
            }
        }
    }
}

impl Attention {
    /// Ragged sequences in pages of 16, with K and V alike.
    pub fn new(shape: [u64; 4], entries: u64, cache: AttendedCache) -> Self {
        Self {
            shape,
            entries,
            addressing: Addressing::Pages(16),
            most_indices: u64::MAX,
            rows: Rows::Valid,
            k: cache,
            v: cache,
            is_latent: false,
            q: (DType::F32, Arrangement::Dense),
            out: (DType::F32, Arrangement::Dense),
            lengths: Lengths::Ragged,
            window: None,
            starts: Starts::None,
            mask: Mask::None,
            has_sinks: false,
            has_lse: true,
            scale: None,
            soft_cap: None,
            sharpness: 1.0,
        }
    }

    fn draw_queries(&self, draft: &mut Draft) {
        let [batches, tokens, kv_heads, group] = self.shape;
        let queries = [batches, tokens, kv_heads * group];
        // One sequence needs no axis.
        let queries = &queries[usize::from(batches == 1 && draft.dice.one_in(3))..];
        let q = draft.add("q", self.q.0, &[queries, &[self.k.width]].concat(), self.q.1);
        let scale = self.scale.map_or(1.0, |scale| scale.abs() * (self.k.width as f32).sqrt());
        let size = QUERY_SIZE * self.sharpness / (self.k.magnitude * scale);
        let values = draft.even_values(q.len() as u64, size);
        draft.case.store("q", &values);
        draft.add("out", self.out.0, &[queries, &[self.v.width]].concat(), self.out.1);
        if self.has_lse {
            draft.add("lse", DType::F32, queries, self.out.1);
        }
        if self.has_sinks {
            let dtype = draft.dice.pick(&[DType::F32, self.q.0]);
            let sinks = draft.add("sinks", dtype, &[kv_heads * group], self.q.1);
            let values = Vec::from_iter((0..sinks.len()).map(|_| 9.0 * draft.rng.f32() - 1.0));
            draft.case.store("sinks", &values);
        }
    }

    /// Adds the list `name`, whose indices each stand for `run` entries. Gives how many there are
    /// to choose from.
    fn draw_indices(&self, draft: &mut Draft, name: &str, run: u64) -> u64 {
        let ([batches, tokens, ..], listed) = (self.shape, self.entries.div_ceil(run));
        let sight = Sight::of(&draft.case, (listed * run) as usize);
        let mut is_reached = vec![false; (batches * listed) as usize];
        for (batch, list) in is_reached.chunks_mut(listed.max(1) as usize).enumerate() {
            for entry in (0..tokens as usize).flat_map(|token| sight.seen(batch, token)) {
                list[entry / run as usize] = true;
            }
        }
        let reached = is_reached.iter().filter(|&&is_reached| is_reached).count() as u64;
        // A list of slots names some twice.
        let wanted = if name == "rows" { reached - reached / 8 } else { reached + 2 };
        let limit = wanted.clamp(1, self.most_indices);
        draft.add_picks(name, &[batches, listed], limit, self.rows, |dice| {
            let mut picks = dice.distinct(limit, limit).into_iter().cycle();
            let index = |is_reached| match is_reached {
                true => picks.next().unwrap_or(0),
                false => dice.pick(&[0, u64::MAX, limit + 16, 1 << 30]),
            };
            is_reached.into_iter().map(index).collect()
        });
        limit
    }
}

impl Sketch for Attention {
    fn op(&self) -> OpName {
        OpName::Attend
    }

    fn draw(&self, draft: &mut Draft) {
        let [batches, tokens, kv_heads, group] = self.shape;
        let run = if let Addressing::Pages(size) = self.addressing { size } else { 1 };
        let entries = self.entries.next_multiple_of(run);
        let (scale, soft_cap) = (self.scale.map(f64::from), self.soft_cap.map(f64::from));
        draft.case.attention = Some(AttentionSpec { scale, soft_cap, window: self.window });
        self.draw_queries(draft);
        let lengths = draft.add_lengths(self.lengths, [batches, tokens], self.entries, entries);
        draft.add_starts(self.starts, &lengths, tokens);
        draft.add_mask(self.mask, [batches, tokens, kv_heads * group, entries]);

        let slots = match self.addressing {
            Addressing::Dense => vec![batches, entries],
            Addressing::Pages(size) => vec![self.draw_indices(draft, "pages", size), size],
            Addressing::Rows(page_size) => {
                let slots = self.draw_indices(draft, "rows", 1);
                let slots = slots.next_multiple_of(page_size.unwrap_or(1));
                let shape = cache_shape(slots, page_size, [0, 0]);
                shape[..shape.len() - 2].to_vec()
            }
        };
        let shape = |cache: &AttendedCache| [&slots[..], &[kv_heads, cache.width]].concat();
        self.k.draw(draft, "k_cache", &shape(&self.k));
        if self.is_latent {
            draft.alias("v_cache", "k_cache");
            for name in ["v_cache".into(), format!("v_cache{DYNAMIC}")] {
                let Some(whole) = draft.case.tensors.get(&name) else { continue };
                let kept = whole.sizes()[3] as u64 * self.v.width / self.k.width;
                draft.bind(&name, &whole.slice(0, 0, kept));
            }
        } else {
            self.v.draw(draft, "v_cache", &shape(&self.v));
        }
        for (side, cache) in [("k", self.k), ("v", self.v)] {
            draft.case.hadamard.extend(cache.hadamard.map(|n| (side.into(), n)));
        }
        draft.spoil_unseen_slots();
    }
}

impl fmt::Display for AttendedCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}-{}", self.dtype, self.scheme, self.width)?;
        mention(f, self.arrangement)?;
        self.hadamard.iter().try_for_each(|n| write!(f, "-hadamard{n}"))?;
        if self.magnitude != 1.0 {
            write!(f, "-times{:e}", self.magnitude)?;
        }
        mention_flags(f, &[(self.octaves > 0, "-uneven")])
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, entries, addressing, k, v, q, out, .. } = self;
        write!(f, "{}-of{entries}-{}-{k}", sizes(shape), word(addressing))?;
        match self.is_latent {
            true => write!(f, "-latent{}", v.width)?,
            false if v != k => write!(f, "-v-{v}")?,
            false => {}
        }
        for (name, (dtype, arrangement)) in [("q", q), ("out", out)] {
            write!(f, "-{name}{dtype}")?;
            mention(f, *arrangement)?;
        }
        mention(f, self.lengths)?;
        self.window.iter().try_for_each(|window| write!(f, "-window{window}"))?;
        mention(f, self.starts)?;
        mention(f, self.mask)?;
        mention(f, self.rows)?;
        let flags = [
            (self.has_sinks, "-sinks"),
            (self.scale.is_some(), "-scale"),
            (self.soft_cap.is_some(), "-softcap"),
            (self.sharpness > 1.0, "-sharp"),
            (self.has_lse, "-lse"),
        ];
        mention_flags(f, &flags)
    }
}
