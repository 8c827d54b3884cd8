//! Attention in f64, with all of a query's scores at hand, and the error that its contract allows.

use std::ops::Range;

use super::stages::{Noisy, Stages};
use super::{Modelled, rounding::Bounds};
use crate::DType;
use crate::conformance::coding::Stored;
use crate::conformance::{AttentionSpec, Case};
use crate::format::codec;

/// The rounding of `lse` itself, relative to it: four steps of an f32.
const LSE_ROUNDING: f64 = 4.0 * f32::EPSILON as f64;

/// Which of a sequence's entries its queries see, before any index or mask is read.
pub(in crate::tools::conformance) struct Sight {
    entries: usize,
    tokens: usize,
    lengths: Option<Vec<i64>>,
    window: Option<u64>,
    starts: Option<Vec<i64>>,
    has_a_start_a_token: bool,
}

impl Sight {
    pub fn of(case: &Case, entries: usize) -> Self {
        let numbers = |name| case.tensors.contains_key(name).then(|| case.integers(name));
        Self {
            entries,
            tokens: case.tensors["q"].sizes()[1],
            lengths: numbers("lengths"),
            window: case.attention.as_ref().and_then(|attention| attention.window),
            starts: numbers("starts"),
            has_a_start_a_token: case.tensors.get("starts").is_some_and(|t| t.shape.len() > 1),
        }
    }

    pub fn seen(&self, batch: usize, token: usize) -> Range<usize> {
        let (mut first, mut last) = (0, i128::MAX - 1);
        if let Some(lengths) = &self.lengths {
            last = i128::from(lengths[batch]) - (self.tokens - token) as i128;
            first = self.window.map_or(0, |window| last - i128::from(window) + 1);
        }
        if let Some(starts) = &self.starts {
            let at = if self.has_a_start_a_token { batch * self.tokens + token } else { batch };
            first = first.max(starts[at].into());
        }
        let within = |entry: i128| entry.clamp(0, self.entries as i128) as usize;
        within(first)..within(last + 1)
    }

    fn has_a_length_past_the_end(&self) -> bool {
        self.lengths.iter().flatten().any(|&length| length > self.entries as i64)
    }
}

/// An entry that a query sees, and the slot that holds it.
#[derive(Clone, Copy)]
pub(in crate::tools::conformance) struct Entry {
    number: usize,
    pub slot: usize,
}

impl Case {
    /// What each token of the batch sees, and whether finding that out faults.
    pub(in crate::tools::conformance) fn seen_entries(&self) -> (Vec<Vec<Entry>>, bool) {
        let [batches, tokens, ..] = self.tensors["q"].sizes();
        let [pages, page_size, ..] = self.tensors["k_cache"].sizes();
        // Each index stands for `run` slots. A dense cache is one page for each sequence.
        let (indices, run, limit) = match () {
            () if self.tensors.contains_key("pages") => (self.indices("pages"), page_size, pages),
            () if self.tensors.contains_key("rows") => (self.indices("rows"), 1, pages * page_size),
            () => ((0..batches as u64).map(Some).collect(), page_size, pages),
        };
        let listed = indices.len() / batches.max(1);
        let sight = Sight::of(self, listed * run);
        let mut faults = sight.has_a_length_past_the_end();
        let seen = (0..batches * tokens).map(|token| {
            let batch = token / tokens;
            let entries = sight.seen(batch, token % tokens).filter_map(|number| {
                let index = indices[batch * listed + number / run]?;
                faults |= index >= limit as u64;
                let slot = || index as usize * run + number % run;
                (index < limit as u64).then(|| Entry { number, slot: slot() })
            });
            entries.collect()
        });
        (seen.collect(), faults)
    }

    /// `out` and `lse`, and whether the call faults.
    pub(super) fn model_attention(&self) -> ([Modelled; 2], bool) {
        let (mut out, mut lse) = (Vec::new(), Vec::new());
        let (seen, faults) = match self.tensors["out"].len() {
            0 => Default::default(),
            _ => self.seen_entries(),
        };
        let model = Model::of(self);
        for (token, entries) in seen.iter().enumerate() {
            for head in 0..model.heads {
                let (values, logarithm) = model.attend(token, head, entries);
                out.extend(values);
                lse.push(logarithm);
            }
        }
        let dtype = self.tensors["out"].dtype;
        let (step, least) = match dtype {
            DType::F16 => (2_f64.powi(-10), 2_f64.powi(-24)),
            DType::Bf16 => (2_f64.powi(-7), f32::MIN_POSITIVE.into()),
            _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        };
        let out = stored(dtype, &out, |x| x.noise + step * x.value.abs() + least);
        let lse = stored(DType::F32, &lse, |x| match x.value.is_finite() {
            true => x.noise + LSE_ROUNDING * x.value.abs(),
            false => 0.0,
        });
        ([out, lse], faults)
    }
}

fn stored(dtype: DType, values: &[Noisy], bound: impl Fn(&Noisy) -> f64) -> Modelled {
    let exact = Vec::from_iter(values.iter().map(|x| x.value as f32));
    let codes = values.iter().map(|x| bound(x) as f32).collect();
    let stored = Stored { codes: codec::encode(dtype, 1.0, &exact), scales: Vec::new() };
    (stored, Bounds { codes, scales: Vec::new() })
}

struct Model {
    tokens: usize,
    heads: usize,
    q: Vec<f32>,
    k: Decoded,
    v: Decoded,
    mask: Option<(Vec<f32>, [usize; 4])>,
    sinks: Option<Vec<f32>>,
    scale: f64,
    soft_cap: Option<f64>,
    /// The relative error that the caches' dtypes allow, the contract's `u`.
    precision: f64,
}

impl Model {
    fn of(case: &Case) -> Self {
        let floats = |name| Some(case.tensors.get(name)?.decode(&case.initial(name)));
        let [_, tokens, heads, width] = case.tensors["q"].sizes();
        let AttentionSpec { scale, soft_cap, .. } = case.attention.clone().unwrap_or_default();
        let bits = match ["k_cache", "v_cache"].map(|name| case.tensors[name].dtype) {
            [DType::F32, DType::F32] => 19,
            [DType::Bf16, _] | [_, DType::Bf16] => 7,
            _ => 10,
        };
        Self {
            tokens,
            heads,
            q: floats("q").unwrap_or_default(),
            k: Decoded::of(case, "k"),
            v: Decoded::of(case, "v"),
            mask: floats("mask").map(|mask| (mask, case.tensors["mask"].sizes())),
            sinks: floats("sinks"),
            scale: scale.unwrap_or((width as f64).powf(-0.5)),
            soft_cap,
            precision: 2_f64.powi(-bits),
        }
    }

    /// The output of one query head and its `lse`. `token` is counted through the whole batch.
    fn attend(&self, token: usize, head: usize, entries: &[Entry]) -> (Vec<Noisy>, Noisy) {
        let q = &self.q[(token * self.heads + head) * self.k.width..][..self.k.width];
        let row = |entry: &Entry| entry.slot * self.k.heads + head / (self.heads / self.k.heads);
        // The contract's `S`: how far the roundings of a product's terms add up.
        let mut spread = 0.0_f64;
        let mut scores = Vec::new();
        for entry in entries {
            let bias = self.bias(token, head, entry.number);
            if bias == f64::NEG_INFINITY {
                continue;
            }
            let (mut product, mut squares) = (0.0, 0.0);
            for (&q, k) in q.iter().zip(self.k.row(row(entry))) {
                let term = q as f64 * k;
                (product, squares) = (product + term, squares + term * term);
            }
            spread = spread.max(self.scale.abs() * squares.sqrt());
            let score = self.scale * product;
            let score = self.soft_cap.map_or(score, |cap| cap * (score / cap).tanh());
            scores.push((row(entry), score + bias));
        }

        let sink = self.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
        let all = || scores.iter().map(|&(_, score)| score).chain(sink);
        let greatest = all().fold(f64::MIN, f64::max);
        let lse = greatest + all().map(|score| (score - greatest).exp()).sum::<f64>().ln();

        let (mut out, mut size) = (vec![0.0; self.v.width], 0.0);
        for &(row, score) in &scores {
            let probability = (score - lse).exp();
            size += probability * self.v.peaks[row];
            for (sum, value) in out.iter_mut().zip(self.v.row(row)) {
                *sum += probability * value;
            }
        }
        let error = self.precision * (2.0 + 2.0 * spread);
        let out = out.into_iter().map(|value| Noisy { value, noise: error * size });
        (out.collect(), Noisy { value: lse, noise: error })
    }

    fn bias(&self, token: usize, head: usize, entry: usize) -> f64 {
        let Some((mask, sizes)) = &self.mask else { return 0.0 };
        let coordinate = [token / self.tokens, token % self.tokens, head, entry];
        mask[coordinate.iter().zip(sizes).fold(0, |at, (n, size)| at * size + n % size)].into()
    }
}

/// A whole cache, as `read_kv` would give it.
struct Decoded {
    values: Vec<f64>,
    /// The largest magnitude in each row.
    peaks: Vec<f64>,
    heads: usize,
    width: usize,
}

impl Decoded {
    fn of(case: &Case, side: &str) -> Self {
        let coding = case.coding(&format!("{side}_cache"));
        let [.., heads, width] = coding.codes.sizes();
        let stored = Noisy::exact(&coding, 0, &coding.gather(|buffer| &case.buffers[buffer].0));
        let mut stages = Stages::of(case, side);
        let (mut values, mut peaks) = (Vec::new(), Vec::new());
        for row in stored.chunks(width) {
            let row = stages.apply(0, row.to_vec());
            values.extend(row.iter().map(|x| x.value));
            peaks.push(row.iter().fold(0.0, |peak, x| x.value.abs().max(peak)));
        }
        Self { values, peaks, heads, width }
    }

    fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.width..][..self.width]
    }
}
