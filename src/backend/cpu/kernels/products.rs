//! Attention's two matrix products, on a tile of decoded entries.
//!
//! A processor loads fewer vectors in a cycle than two multiplications need. So up to three queries
//! meet four vectors of the tile at a time, in twelve sums that stay in registers.

use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::{Ahead, Isa, LANES, Softmax};

/// The most entries in a tile.
pub(crate) const ENTRIES: usize = 32;
/// The keys, or the vectors of a value, that are taken together.
pub(crate) const STRIP: usize = 4;

pub(crate) type Vector = [f32; LANES];
/// One query's number for each entry of a tile.
pub(crate) type Scores = [f32; ENTRIES];

/// Rows of `width` vectors, one after another.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub vectors: &'a [Vector],
    pub rows: usize,
    pub width: usize,
}

/// The first `N` rows of `width` vectors.
#[inline(always)]
fn rows<const N: usize>(mut vectors: &[Vector], width: usize) -> [&[Vector]; N] {
    let mut rows = [vectors; N];
    for row in &mut rows {
        (*row, vectors) = vectors.split_at(width);
    }
    rows
}

/// Cuts the queries into threes and twos, since one alone has too few sums to hide their latency.
fn teams(queries: usize) -> impl Iterator<Item = Range<usize>> {
    let mut first = 0;
    std::iter::from_fn(move || {
        let len = if queries - first == 4 { 2 } else { (queries - first).min(3) };
        first += len;
        (len > 0).then_some(first - len..first)
    })
}

/// How often both products fetch ahead, for so many queries, entries and vectors of a value.
pub(crate) fn fetches(queries: usize, entries: usize, width: usize) -> usize {
    queries.div_ceil(3) * (entries.div_ceil(STRIP) + width / STRIP)
}

/// The keys' memory goes on to a whole strip of rows, whose scores mean nothing.
pub(super) fn score<S: Isa>(
    isa: S,
    queries: &[Vector],
    keys: Matrix<'_>,
    scores: &mut [Scores],
    ahead: &mut Ahead,
) {
    for team in teams(scores.len()) {
        let queries = &queries[team.start * keys.width..];
        let scores = &mut scores[team];
        match scores.len() {
            1 => score_team::<S, 1>(isa, queries, keys, scores, ahead),
            2 => score_team::<S, 2>(isa, queries, keys, scores, ahead),
            _ => score_team::<S, 3>(isa, queries, keys, scores, ahead),
        }
    }
}

fn score_team<S: Isa, const QUERIES: usize>(
    isa: S,
    queries: &[Vector],
    keys: Matrix<'_>,
    scores: &mut [Scores],
    ahead: &mut Ahead,
) {
    isa.vectorize(
        #[inline(always)]
        move || {
            let (queries, scores) = (rows::<QUERIES>(queries, keys.width), &mut scores[..QUERIES]);
            for strip in 0..keys.rows.min(ENTRIES).div_ceil(STRIP) {
                ahead.fetch(isa);
                let rows = rows::<STRIP>(&keys.vectors[strip * STRIP * keys.width..], keys.width);
                let mut sums = [[f32x8::splat(isa, 0.0); STRIP]; QUERIES];
                for column in 0..keys.width {
                    for (n, key) in rows.iter().enumerate() {
                        let key = f32x8::simd_from(isa, key[column]);
                        for (sums, query) in sums.iter_mut().zip(&queries) {
                            sums[n] = key.mul_add(f32x8::simd_from(isa, query[column]), sums[n]);
                        }
                    }
                }
                for (scores, &sums) in scores.iter_mut().zip(&sums) {
                    scores.as_chunks_mut().0[strip] = totals(sums);
                }
            }
        },
    );
}

/// The sum of each vector's lanes.
#[inline(always)]
fn totals<S: Isa>([a, b, c, d]: [f32x8<S>; STRIP]) -> [f32; STRIP] {
    let (low, high) = add_pairs(add_pairs(a, b), add_pairs(c, d)).split();
    (low + high).into()
}

/// Each half has the sums of neighbouring lanes from that half of `a`, and then those of `b`.
#[inline(always)]
fn add_pairs<S: Isa>(a: f32x8<S>, b: f32x8<S>) -> f32x8<S> {
    let even = [a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]];
    let odd = [a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]];
    f32x8::simd_from(a.simd, even) + f32x8::simd_from(a.simd, odd)
}

/// The values' rows are whole strips.
pub(super) fn accumulate<S: Isa>(
    isa: S,
    weights: &[Scores],
    softmaxes: &[Softmax],
    values: Matrix<'_>,
    sums: &mut [Vector],
    ahead: &mut Ahead,
) {
    for team in teams(weights.len()) {
        let sums = &mut sums[team.start * values.width..];
        let (weights, softmaxes) = (&weights[team.clone()], &softmaxes[team]);
        match weights.len() {
            1 => accumulate_team::<S, 1>(isa, weights, softmaxes, values, sums, ahead),
            2 => accumulate_team::<S, 2>(isa, weights, softmaxes, values, sums, ahead),
            _ => accumulate_team::<S, 3>(isa, weights, softmaxes, values, sums, ahead),
        }
    }
}

/// A tile is summed from zero, so that a long sequence's small terms aren't lost in its large sums.
fn accumulate_team<S: Isa, const QUERIES: usize>(
    isa: S,
    weights: &[Scores],
    softmaxes: &[Softmax],
    values: Matrix<'_>,
    sums: &mut [Vector],
    ahead: &mut Ahead,
) {
    isa.vectorize(
        #[inline(always)]
        move || {
            let (weights, softmaxes) = (&weights[..QUERIES], &softmaxes[..QUERIES]);
            let (strips, width) = (values.vectors.as_chunks::<STRIP>().0, values.width / STRIP);
            for strip in 0..width {
                ahead.fetch(isa);
                let mut terms = [[f32x8::splat(isa, 0.0); STRIP]; QUERIES];
                for entry in 0..values.rows.min(ENTRIES) {
                    for (n, &value) in strips[entry * width + strip].iter().enumerate() {
                        let value = f32x8::simd_from(isa, value);
                        for (terms, weights) in terms.iter_mut().zip(weights) {
                            terms[n] = value.mul_add(weights[entry], terms[n]);
                        }
                    }
                }
                for (query, (terms, softmax)) in terms.iter().zip(softmaxes).enumerate() {
                    let sums = &mut sums.as_chunks_mut::<STRIP>().0[query * width + strip];
                    for (sum, &term) in sums.iter_mut().zip(terms) {
                        *sum = f32x8::simd_from(isa, *sum).mul_add(softmax.kept, term).into();
                    }
                }
            }
        },
    );
}
