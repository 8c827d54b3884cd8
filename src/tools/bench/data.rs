//! What a workload's buffers hold. A large one repeats a short pattern, and so costs next to nothing.

use super::cases::FIRST_POSITION;
use super::places::Places;
use super::workload::{Variant, Workload};
use crate::conformance::{Bytes, Case, Named, OpName, TensorSpec};
use crate::format::codec;
use crate::{DType, Result};

/// The elements in the pattern of an input. The prime keeps neighbouring tokens and heads apart;
/// 256 elements of any dtype fill whole 16-byte vectors.
const PERIOD: usize = 127 * 256;
const LEAST_PERIOD_SLOTS: u64 = 192;
/// Makes attention's scores differ as much as a model's do.
const QUERY_SIZE: f32 = 6.0;

pub(super) struct Data {
    pub places: Places,
    /// By buffer. One that has none holds zeros.
    pub patterns: Named<Bytes>,
}

impl Data {
    /// `case` is the workload's.
    pub fn of(workload: &Workload, case: &Case) -> Result<Self> {
        let mut data = Self { places: Places::of(workload), patterns: Named::new() };
        if workload.gathers() {
            data.patterns = workload.one_period()?.filled_caches()?;
        }
        for (name, tensor) in &case.tensors {
            let is_written = case.outputs().any(|(output, _)| output == name) && name != "cache";
            if !is_written && !data.patterns.contains_key(&tensor.buffer) {
                let pattern = data.pattern(workload, tensor)?;
                data.patterns.insert(tensor.buffer.clone(), Bytes(pattern));
            }
        }
        Ok(data)
    }

    /// The elements of `view` before the first call, dense and in row-major order.
    pub fn initial(&self, view: &TensorSpec) -> Vec<u8> {
        let pattern = self.patterns.get(&view.buffer).map_or(&[0][..], |pattern| &pattern.0);
        let mut dense = Vec::new();
        view.each_piece(|piece| dense.extend(piece.map(|at| pattern[at % pattern.len()])));
        dense
    }

    fn pattern(&self, workload: &Workload, tensor: &TensorSpec) -> Result<Vec<u8>> {
        let (tokens, run, count) = (workload.tokens, workload.tokens_an_index(), tensor.len());
        let integers = |value: &dyn Fn(u64) -> u64| {
            let bytes =
                |n| value(n).to_le_bytes().into_iter().take(tensor.dtype.block_bytes() as usize);
            Ok((0..count as u64).flat_map(bytes).collect())
        };
        let floats = match &*tensor.buffer {
            "positions" => return integers(&|n| FIRST_POSITION + ((n % tokens) >> (n / tokens))),
            "from" => return integers(&|n| self.places.from(n * run) / run),
            "to" => return integers(&|n| self.places.to(n * run) / run),
            "lengths" => return integers(&|sequence| workload.length(sequence)),
            "table" => {
                let owned = Vec::from_iter((0..workload.sequences).map(|n| workload.pages_of(n)));
                return integers(&|n| {
                    let page = owned[(n * run / tokens) as usize]
                        .clone()
                        .nth((n % (tokens / run)) as usize);
                    page.map_or(u64::MAX, |page| self.places.from(page * run) / run)
                });
            }
            "mask" => {
                let mut mask = vec![0.0; workload.length(0) as usize];
                mask.resize(count, f32::NEG_INFINITY);
                mask
            }
            "angles" => cos_sin(&workload.model.rope.frequencies()?, tensor.shape[0]),
            "scales" => noise("scales", count).map(|x| 0.6 + 0.3 * x).collect(),
            "q" if workload.op == OpName::Attend => {
                noise("q", PERIOD).map(|x| QUERY_SIZE * x).collect()
            }
            buffer => noise(buffer, PERIOD).collect(),
        };
        Ok(codec::encode(tensor.dtype, 1.0, &floats))
    }
}

impl Workload {
    /// The slots in the pattern of a cache that is read.
    pub(super) fn period_slots(&self) -> u64 {
        LEAST_PERIOD_SLOTS.next_multiple_of(2 * self.page_size())
    }

    /// The case of this workload at the size where its caches have one period.
    pub(super) fn one_period(&self) -> Result<Case> {
        // Two sequences, since an axis of one has no stride.
        let (sequences, tokens) = match self.op {
            OpName::Attend => (2, self.period_slots() / 2),
            _ => (1, self.period_slots()),
        };
        let variants =
            if self.is(Variant::Ragged) { vec![Variant::Pages] } else { self.variants.clone() };
        Self { sequences, tokens, variants, ..self.clone() }.case()
    }
}

impl Case {
    /// The buffers of the caches that are read, with noise stored in them as their format does.
    fn filled_caches(mut self) -> Result<Named<Bytes>> {
        for name in ["src", "v_cache", "k_cache"] {
            let Some(cache) = self.tensors.get(name) else { continue };
            let (buffer, period) = (cache.buffer.clone(), cache.shape[0] * cache.strides[0]);
            let len = cache.layout()?.required_bytes().max(period) as usize;
            self.buffers.entry(buffer.clone()).or_insert_with(|| Bytes(vec![0; len]));
            self.store(name, &Vec::from_iter(noise(name, cache.len())));
            // A transposed cache's slots repeat only if its first column is the whole pattern.
            self.buffers.entry(buffer).and_modify(|bytes| bytes.0.truncate(period as usize));
        }
        Ok(self.buffers)
    }
}

/// Values in [−1, 1), which differ from name to name.
fn noise(name: &str, count: usize) -> impl Iterator<Item = f32> + use<> {
    let mut random = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
    (0..count).map(move |_| 2.0 * random.f32() - 1.0)
}

/// The cosines and sines of the first `positions`, as an engine tabulates them.
fn cos_sin(frequencies: &[f64], positions: u64) -> Vec<f32> {
    let mut entries = Vec::new();
    for position in 0..positions {
        for function in [f64::cos, f64::sin] {
            entries.extend(frequencies.iter().map(|turn| function(position as f64 * turn) as f32));
        }
    }
    entries
}

/// A pattern for buffers whose contents don't matter.
pub(super) fn any_pattern() -> Vec<u8> {
    codec::encode(DType::F32, 1.0, &Vec::from_iter(noise("", PERIOD)))
}
