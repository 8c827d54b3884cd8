//! Cuts single tokens out of a workload, as small cases that the conformance suite's judge can judge.

use std::ops::Range;

use super::cases::FIRST_POSITION;
use super::data::Data;
use super::workload::{Values, Variant, Workload};
use crate::conformance::{Bytes, Case, DYNAMIC, Named, OpName, Outcome, TensorSpec};
use crate::{Buffer, DType, Result};

const SAMPLED_TOKENS: u64 = 7;
/// A query takes far longer to judge than a token that is only moved.
const SAMPLED_QUERIES: u64 = 2;
/// Elements that spread over more bytes than this are read in several parts.
const WIDEST_READ: usize = 1 << 20;

/// How much of a tensor one token needs.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Whole,
    /// Its entry of a list of slots or pages.
    Index,
    /// Its entry on the last axis.
    Position,
    /// The row of its position.
    Angles,
    /// Its own row.
    Row,
    /// The slot that it is gathered from, or the one that it is scattered to.
    Source,
    Destination,
}

impl Workload {
    fn part(&self, name: &str, tensor: &TensorSpec) -> Part {
        let name = name.strip_suffix(DYNAMIC).unwrap_or(name);
        match (&*tensor.buffer, name) {
            ("weight" | "scales" | "lengths" | "mask" | "table", _) => Part::Whole,
            ("from" | "to", _) => Part::Index,
            ("positions", _) => Part::Position,
            ("angles", _) => Part::Angles,
            (_, "src" | "k_cache" | "v_cache") if self.gathers() => Part::Source,
            (_, "dst" | "k_cache" | "v_cache") if self.scatters() => Part::Destination,
            _ => Part::Row,
        }
    }

    /// The least that any implementation must read and write: each value, scale or index once in,
    /// and once out. `case` is this workload's.
    pub(super) fn bytes(&self, case: &Case) -> u64 {
        let tokens: u64 = (0..self.sequences).map(|sequence| self.length(sequence)).sum();
        let bytes = |tensor: &TensorSpec| tensor.dtype.bytes(tensor.len() as u64);
        let values_are_keys =
            self.op == OpName::Attend && matches!(self.model.values, Values::Latent(_));
        let of_operand =
            |(name, tensor): (&String, &TensorSpec)| match (&**name, self.part(name, tensor)) {
                // A copying `set` takes each value from either its base or its source.
                ("src", _) if self.is(Variant::Copying) => 0,
                ("dst", _) if self.is(Variant::InPlace) => bytes(&case.tensors["src"]),
                ("cache", _) => 2 * bytes(tensor),
                // These are the same memory as K's.
                ("q_norm" | "v_cache_static_scales", _) => 0,
                ("v_cache", _) if values_are_keys => 0,
                ("pages", Part::Whole) => {
                    tensor.dtype.bytes(self.slots(self.tokens) / self.page_size())
                }
                (_, Part::Source | Part::Destination | Part::Angles) => {
                    tokens * bytes(&slot(tensor, 0))
                }
                _ => bytes(tensor),
            };
        case.tensors.iter().map(of_operand).sum()
    }

    /// Describes the first wrong value among some tokens of a layer, which has run once on `buffers`.
    pub(super) async fn first_mismatch(
        &self,
        case: &Case,
        data: &Data,
        buffers: &Named<Buffer<'static>>,
    ) -> Result<Option<String>> {
        let (count, samples) = match self.op {
            OpName::Attend => (self.sequences * self.query_tokens(), SAMPLED_QUERIES),
            _ => (self.tokens, SAMPLED_TOKENS),
        };
        // They are evenly spread, with the first and the last.
        let mut tokens = Vec::from_iter((0..samples).map(|n| n * (count - 1) / (samples - 1)));
        tokens.dedup();
        for token in tokens {
            let (mut sample, views) = match self.op {
                OpName::Attend => self.one_query(case, data, token)?,
                _ => self.one_token(case, data, token),
            };
            let mut found = Named::new();
            for (name, view) in &views {
                sample.add_dense(name, view.dtype, &view.shape, data.initial(view));
                let Some(dense) = sample.tensors.get_mut(name) else { continue };
                dense.quantiser = view.quantiser;
                if case.outputs().any(|(output, _)| output == name) {
                    found.insert(dense.buffer.clone(), read(view, &buffers[&view.buffer]).await?);
                }
            }
            let outcome =
                Outcome { refusal: None, buffers: found, row_fault: false, kernels: Vec::new() };
            if let Err(why) = sample.with_modelled_result().judge(outcome) {
                return Ok(Some(format!("wrong output for token {token}: {why}")));
            }
        }
        Ok(None)
    }

    /// The case of `token` alone, and the views that its further operands are copies of. Its caches
    /// have one slot, and its table of angles one row.
    fn one_token(&self, case: &Case, data: &Data, token: u64) -> (Case, Named<TensorSpec>) {
        let (mut sample, mut views) =
            (Case { tensors: Named::new(), ..case.clone() }, Named::new());
        for (name, tensor) in &case.tensors {
            let view = match self.part(name, tensor) {
                Part::Position if !self.is(Variant::CosSin) => tensor.slice(0, token, 1),
                Part::Index | Part::Position => {
                    sample.add_dense(name, DType::I32, &[1], vec![0; 4]);
                    continue;
                }
                Part::Whole => tensor.clone(),
                Part::Angles => slot(tensor, FIRST_POSITION + token),
                Part::Row if self.is(Variant::Permuted) => tensor.slice(1, token, 1),
                Part::Row => slot(tensor, token),
                Part::Source => slot(tensor, data.places.from(token)),
                Part::Destination => slot(tensor, data.places.to(token)),
            };
            views.insert(name.clone(), view);
        }
        (sample, views)
    }

    /// Likewise for one token of attention. The caches repeat, so it attends to one period of them,
    /// under a mask that adds the logarithm of how often it sees each slot.
    fn one_query(&self, case: &Case, data: &Data, token: u64) -> Result<(Case, Named<TensorSpec>)> {
        let tokens = self.query_tokens();
        let (sequence, later_tokens) = (token / tokens, tokens - 1 - token % tokens);
        let (first, period) =
            (self.pages_of(sequence).start * self.page_size(), self.period_slots());
        let mut counts = vec![0.0_f32; period as usize];
        for entry in first..first + self.length(sequence) - later_tokens {
            counts[(data.places.from(entry) % period) as usize] += 1.0;
        }
        let mut sample = Case { tensors: Named::new(), ..case.clone() };
        let slots = Vec::from_iter((0..period as i32).flat_map(i32::to_le_bytes));
        let mask = Vec::from_iter(counts.iter().flat_map(|count| count.ln().to_le_bytes()));
        sample.add_dense("rows", DType::I32, &[1, period], slots);
        sample.add_dense("mask", DType::F32, &[period], mask);

        let mut views = self.one_period()?.tensors;
        views.retain(|name, tensor| self.part(name, tensor) == Part::Source);
        // In a transposed cache, the strides of heads and columns grow with its size.
        for (name, view) in &mut views {
            view.strides[2..].copy_from_slice(&case.tensors[name].strides[2..]);
        }
        for name in ["q", "out", "lse"] {
            let (tensor, last) = (&case.tensors[name], case.tensors[name].shape.len() - 1);
            let view = tensor.slice(last, sequence, 1).slice(last - 1, token % tokens, 1);
            views.insert(name.into(), view);
        }
        Ok((sample, views))
    }
}

/// One token or slot, in pages or not.
fn slot(tensor: &TensorSpec, slot: u64) -> TensorSpec {
    match tensor.shape[..] {
        [_, page_size, _, _] => tensor.slice(3, slot / page_size, 1).slice(2, slot % page_size, 1),
        _ => tensor.slice(tensor.shape.len() - 1, slot, 1),
    }
}

/// The elements of `view`, dense and in row-major order. No kernel has a part in reading them.
async fn read(view: &TensorSpec, buffer: &Buffer<'_>) -> Result<Bytes> {
    let mut pieces: Vec<Range<usize>> = Vec::new();
    view.each_piece(|piece| pieces.push(piece));
    let mut dense = Vec::new();
    let is_near = |a: &Range<usize>, b: &Range<usize>| {
        a.end <= b.start && a.start / WIDEST_READ == b.start / WIDEST_READ
    };
    for near in pieces.chunk_by(is_near) {
        let (start, end) = (near[0].start, near[near.len() - 1].end);
        let bytes = buffer.read_async(start as u64, (end - start) as u64).await?;
        near.iter().for_each(|piece| dense.extend(&bytes[piece.start - start..piece.end - start]));
    }
    Ok(Bytes(dense))
}

#[cfg(test)]
mod tests {
    use super::super::layer::Layers;
    use super::super::{standard, sweep};
    use super::*;
    use crate::Device;

    type Buffers = Named<Buffer<'static>>;

    fn run(workload: &Workload, cpu: &Device, buffers: &Buffers) -> Result<()> {
        Layers::new(cpu, workload)?.calls(buffers)?.iter().try_for_each(|call| cpu.run(call))
    }

    /// The verdicts on a layer before and after `work` on its buffers.
    fn verdicts(
        workload: &Workload,
        work: impl FnOnce(&Device, &Buffers) -> Result<()>,
    ) -> Result<[Option<String>; 2]> {
        let (cpu, case) = (Device::reference(), workload.case()?);
        let (layers, data) = (Layers::new(&cpu, workload)?, Data::of(workload, &case)?);
        let (shared, layer) = layers.filled(&data)?;
        let buffers = layer()?.beside(&shared);
        let verdict = || pollster::block_on(workload.first_mismatch(&case, &data, &buffers));
        let before = verdict()?;
        work(&cpu, &buffers)?;
        Ok([before, verdict()?])
    }

    #[test]
    fn every_workload_is_wrong_until_it_has_run() {
        let mut seen = std::collections::HashSet::new();
        for full in standard().into_iter().chain(sweep(1)) {
            let takes_pages = full.op == OpName::Attend || full.is(Variant::Pages);
            let least = if takes_pages { full.page_size() } else { 2 };
            let small = Workload { tokens: least, sequences: full.sequences.min(2), ..full };
            if seen.insert(small.to_string().rsplit_once('/').map(|(name, _)| name.to_owned())) {
                let [before, after] = verdicts(&small, |cpu, all| run(&small, cpu, all)).unwrap();
                assert!(before.is_some(), "{small} passed without running");
                assert_eq!(after, None, "{small}");
            }
        }
    }

    #[test]
    fn attention_that_leaves_out_one_period_of_its_entries_is_wrong() {
        let masked = standard().into_iter().find(|workload| workload.is(Variant::Mask)).unwrap();
        let [whole, part] =
            [4, 3].map(|n| Workload { tokens: n * masked.period_slots(), ..masked.clone() });
        // The entries repeat, so `out` can look right, as it is made to here.
        let work = |cpu: &Device, all: &Buffers| {
            run(&whole, cpu, all)?;
            let mut but_out = all.clone();
            but_out.insert("out".into(), cpu.allocate(all["out"].len())?);
            run(&part, cpu, &but_out)
        };
        let [_, after] = verdicts(&whole, work).unwrap();
        assert!(after.as_ref().is_some_and(|why| why.contains("lse")), "{after:?}");
    }
}
