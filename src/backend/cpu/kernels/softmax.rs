//! A softmax that takes a tile of entries at a time.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::stages::{exchange, lane_numbers, sum};
use super::{ENTRIES, Isa, LANES, Scores};

/// One query's. Its weights are relative to that of the greatest score so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Softmax {
    /// It is finite, so that no difference is NaN.
    greatest: f32,
    total: f32,
    /// What the latest tile multiplied all earlier weights by.
    pub(super) kept: f32,
    /// What the means of balanced keys add to each score.
    pub mean_score: f32,
}

impl Softmax {
    /// It starts with one score that has no value, which may be −∞.
    pub fn new(sink: f32) -> Self {
        let total = if sink == f32::NEG_INFINITY { 0.0 } else { 1.0 };
        Self { greatest: sink.max(f32::MIN), total, kept: 1.0, mean_score: 0.0 }
    }

    pub fn lse(&self) -> f32 {
        self.greatest + self.total.ln()
    }

    /// What makes the weighted sums a mean.
    pub fn normaliser(&self) -> f32 {
        if self.total == 0.0 { 0.0 } else { 1.0 / self.total }
    }
}

/// How the products of some queries with a tile become scores.
pub(crate) struct Scoring<'a> {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A row for each query, one for all, or none.
    pub mask: &'a [Scores],
    /// The products of other entries may be anything.
    pub seen: Range<usize>,
}

#[inline(always)]
pub(super) fn weigh<S: Isa>(
    isa: S,
    products: &mut [Scores],
    softmaxes: &mut [Softmax],
    &Scoring { scale, soft_cap, mask, ref seen }: &Scoring<'_>,
) {
    let hidden = f32x8::splat(isa, f32::NEG_INFINITY);
    for (query, (row, softmax)) in products.iter_mut().zip(&mut *softmaxes).enumerate() {
        let (mask, mut greatest) = (mask.get(query).or(mask.first()), hidden);
        for (n, vector) in row.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let mut scores = f32x8::simd_from(isa, *vector).mul_add(scale, softmax.mean_score);
            if let Some(cap) = soft_cap {
                scores = tanh(scores / cap) * cap;
            }
            if let Some(mask) = mask {
                scores += f32x8::simd_from(isa, mask.as_chunks().0[n]);
            }
            if seen.len() < ENTRIES {
                let entries = lane_numbers(isa) + (n * LANES) as i32;
                let is_seen = entries.simd_ge(seen.start as i32) & entries.simd_lt(seen.end as i32);
                scores = is_seen.select(scores, hidden);
            }
            (*vector, greatest) = (scores.into(), greatest.max(scores));
        }
        softmax.kept = 1.0;
        // Few tiles of a long sequence bring a greater score.
        if greatest.simd_gt(softmax.greatest).any_true() {
            greatest = greatest.max(exchange::<S, 4>(greatest));
            greatest = greatest.max(exchange::<S, 2>(greatest));
            greatest = greatest.max(exchange::<S, 1>(greatest));
            (softmax.kept, softmax.greatest) = (exp(-greatest + softmax.greatest)[0], greatest[0]);
        }
    }
    for (row, softmax) in products.iter_mut().zip(softmaxes) {
        let mut total = f32x8::splat(isa, 0.0);
        for vector in row.as_chunks_mut::<LANES>().0 {
            let weights = exp(f32x8::simd_from(isa, *vector) - softmax.greatest);
            (*vector, total) = (weights.into(), total + weights);
        }
        softmax.total = softmax.total * softmax.kept + sum(total);
    }
}

#[inline(always)]
pub(super) fn unmasked<S: Isa>(isa: S, mask: &Scores) -> u32 {
    let mut masked = 0;
    for (n, &vector) in mask.as_chunks::<LANES>().0.iter().enumerate() {
        let is_masked = f32x8::simd_from(isa, vector).simd_eq(f32::NEG_INFINITY);
        masked |= (is_masked.to_bitmask() as u32) << (n * LANES);
    }
    !masked
}

/// Lesser exponents give 0, and not subnormal products, which would be slow.
const LEAST_EXPONENT: f32 = -70.0;

/// `eˣ` as `power × (1 + rest)`, for `x` from [`LEAST_EXPONENT`] to 0. A power of two leaves at most
/// ±0.35, where Taylor's series is right to 2e-7 after seven terms.
#[inline(always)]
fn exponential<S: Isa>(x: f32x8<S>) -> [f32x8<S>; 2] {
    const SERIES: [f32; 5] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 1.0 / 2.0, 1.0];
    let (isa, twos) = (x.simd, x.simd.nearest(x * LOG2_E));
    let x = isa.cvt_f32_i32x8(twos).mul_add(-LN_2, x);
    let mut rest = f32x8::splat(isa, 1.0 / 720.0);
    for term in SERIES {
        rest = rest.mul_add(x, term);
    }
    [((twos + 127) << 23).bitcast(), rest * x]
}

/// For `x` up to 0.
#[inline(always)]
fn exp<S: Isa>(x: f32x8<S>) -> f32x8<S> {
    let [power, rest] = exponential(x);
    x.simd_lt(LEAST_EXPONENT).select(f32x8::splat(x.simd, 0.0), rest.mul_add(power, power))
}

/// It goes by way of `eˣ − 1`, which keeps its precision near 0.
#[inline(always)]
fn tanh<S: Isa>(x: f32x8<S>) -> f32x8<S> {
    let [power, rest] = exponential((x.abs() * -2.0).max(LEAST_EXPONENT));
    let less_one = rest.mul_add(power, power - 1.0);
    (less_one / (less_one + 2.0)).copysign(x)
}
