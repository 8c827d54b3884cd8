//! The reference for attention: one query head at a time, in f64.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::accessor::Accessor;
use super::heads::hadamard;
use super::remedies::Plane;
use super::side::Side;
use crate::error::Result;
use crate::format::codec;
use crate::op::{Attention, Half, Memory, Operand};

pub(super) fn run(op: &Attention, memory: &Memory<'_, '_>, fault: &AtomicBool) -> Result<()> {
    if op.out.is_empty() {
        return Ok(());
    }
    let optional =
        |view: Option<Operand>| view.map(|view| Accessor::new(&view, memory)).transpose();
    let operands = Operands {
        op,
        fault,
        q: Accessor::new(&op.q, memory)?,
        k: Side::new(&op.k, memory)?,
        v: Side::new(&op.v, memory)?,
        out: Accessor::new(&op.out, memory)?,
        indices: optional(op.indices)?,
        lengths: optional(op.lengths)?,
        starts: optional(op.starts)?,
        mask: optional(op.mask)?,
        sinks: optional(op.sinks)?,
        lse: optional(op.lse)?,
        plane: Plane::of(memory)?,
    };
    let [batches, tokens, ..] = op.q.shape;
    for batch in 0..batches {
        for token in 0..tokens {
            for kv_head in 0..op.k.shape[2] {
                operands.attend(batch, token, kv_head);
            }
        }
    }
    Ok(())
}

struct Operands<'a> {
    op: &'a Attention,
    fault: &'a AtomicBool,
    q: Accessor<'a>,
    k: Side<'a>,
    v: Side<'a>,
    out: Accessor<'a>,
    indices: Option<Accessor<'a>>,
    lengths: Option<Accessor<'a>>,
    starts: Option<Accessor<'a>>,
    mask: Option<Accessor<'a>>,
    sinks: Option<Accessor<'a>>,
    lse: Option<Accessor<'a>>,
    plane: Option<Plane<'a>>,
}

/// A softmax that takes one entry at a time. Its sums are relative to the greatest score so far.
struct Softmax {
    greatest: f64,
    total: f64,
    weighted: Vec<f64>,
}

impl Softmax {
    fn add(&mut self, score: f64, value: &[f64]) {
        if score == f64::NEG_INFINITY {
            return;
        }
        let greatest = self.greatest.max(score);
        let (kept, weight) = ((self.greatest - greatest).exp(), (score - greatest).exp());
        (self.greatest, self.total) = (greatest, self.total * kept + weight);
        for (sum, value) in self.weighted.iter_mut().zip(value) {
            *sum = *sum * kept + weight * value;
        }
    }
}

impl Operands<'_> {
    /// Runs the query heads that share `kv_head`, so that each entry is decoded once for them.
    fn attend(&self, batch: u64, token: u64, kv_head: u64) {
        let (op, width) = (self.op, self.op.v.shape[3] as usize);
        let heads = kv_head * op.group_size()..(kv_head + 1) * op.group_size();
        let mut queries = Vec::from_iter(heads.map(|head| {
            let weighted = vec![0.0; width];
            let mut softmax = Softmax { greatest: f64::NEG_INFINITY, total: 0.0, weighted };
            if let Some(sinks) = &self.sinks {
                softmax.add(sinks.values([0, 0, 0, head], 1)[0].into(), &vec![0.0; width]);
            }
            (head, self.q.values([batch, token, head, 0], op.q.shape[3]), softmax)
        }));
        for entry in self.seen(batch, token) {
            let read = |half| self.read(half, [batch, entry], kv_head);
            let Some((key, value)) = read(Half::Keys).zip(read(Half::Values)) else { continue };
            for (head, q, softmax) in &mut queries {
                let product: f64 = q.iter().zip(&key).map(|(&q, k)| f64::from(q) * k).sum();
                softmax.add(self.score(product, [batch, token, *head, entry]), &value);
            }
        }
        for (head, _, Softmax { greatest, total, weighted }) in queries {
            let mean = |sum: &f64| if total == 0.0 { 0.0 } else { (sum / total) as f32 };
            let out = Vec::from_iter(weighted.iter().map(mean));
            self.out.write([batch, token, head, 0], &codec::encode(op.out.dtype, 1.0, &out));
            if let Some(lse) = &self.lse {
                lse.write([0, batch, token, head], &((greatest + total.ln()) as f32).to_le_bytes());
            }
        }
    }

    /// The entries that the lengths, the window and the starts leave a query.
    fn seen(&self, batch: u64, token: u64) -> Range<u64> {
        let (entries, tokens) = (i128::from(self.op.entries), i128::from(self.op.q.shape[1]));
        let (mut first, mut end) = (0, entries);
        if let Some(lengths) = &self.lengths {
            let length = i128::from(lengths.number([0, 0, 0, batch]));
            self.fault.fetch_or(length > entries, Relaxed);
            end = length - tokens + i128::from(token) + 1;
            first = self.op.window.map_or(0, |window| end - i128::from(window));
        }
        if let Some(starts) = &self.starts {
            first = first.max(starts.number([0, 0, batch, token]).into());
        }
        first.clamp(0, entries) as u64..end.clamp(0, entries) as u64
    }

    /// One head of an entry, unless its index is padding or past the end.
    fn read(&self, half: Half, [batch, entry]: [u64; 2], head: u64) -> Option<Vec<f64>> {
        let (cache, transform, balance) = match half {
            Half::Keys => (&self.k, self.op.key_hadamard, self.op.balance()),
            Half::Values => (&self.v, self.op.value_hadamard, None),
        };
        let (view, size) = (&cache.codes.view, cache.codes.view.shape[3]);
        let at = [0, 0, batch, entry / view.tokens_an_index()];
        let index = self.indices.as_ref().and_then(|indices| indices.row(at));
        let [outer, inner] = cache.codes.locate([batch, entry], index, self.fault)?;
        let at = [outer, inner, head, 0];
        let copy = self.plane.as_ref().zip(self.op.copies()).and_then(|(plane, copies)| {
            Some(plane.read(plane.line(&copies[half as usize], [outer, inner], size)?, head, size))
        });
        let values = copy.unwrap_or_else(|| cache.decode(at, &cache.codes.read(at, size)));
        let mut values = Vec::from_iter(values.into_iter().map(f64::from));
        if let Some(n) = transform {
            hadamard(&mut values, n as usize);
        }
        if let Some((plane, address)) = self.plane.as_ref().zip(balance) {
            plane.balance(address, head, true, &mut values);
        }
        Some(values)
    }

    fn score(&self, product: f64, at: [u64; 4]) -> f64 {
        let mut score = f64::from(self.op.scale) * product;
        if let Some(cap) = self.op.soft_cap.map(f64::from) {
            score = cap * (score / cap).tanh();
        }
        score + self.mask.as_ref().map_or(0.0, |mask| mask.values(at, 1)[0].into())
    }
}
