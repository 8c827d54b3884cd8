//! The norm, exact angles, rotation, the balance and the Hadamard transform, on rows of f32.

use std::f64::consts::TAU;

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8, mask32x8};

use super::{Isa, LANES, LINE, Sink, Source, VECTOR, Vector};
use crate::backend::cpu::tile::{Input, Output, Size};
use crate::op::NormStyle;

/// The cosines and the sines for one vector of a head, times the magnitude.
pub(crate) type Turn = [[f32; LANES]; 2];

/// The lanes whose number has this bit.
#[inline(always)]
pub(super) fn has_bit<S: Isa>(isa: S, bit: usize) -> mask32x8<S> {
    (lane_numbers(isa) & bit as i32).simd_gt(0)
}

#[inline(always)]
pub(super) fn lane_numbers<S: Isa>(isa: S) -> i32x8<S> {
    [0, 1, 2, 3, 4, 5, 6, 7].simd_into(isa)
}

/// Swaps each lane with the one whose number differs in `BIT`.
#[inline(always)]
pub(super) fn exchange<S: Isa, const BIT: usize>(x: f32x8<S>) -> f32x8<S> {
    let [a, b, c, d, e, f, g, h] = *x;
    match BIT {
        1 => [b, a, d, c, f, e, h, g],
        2 => [c, d, a, b, g, h, e, f],
        _ => [e, f, g, h, a, b, c, d],
    }
    .simd_into(x.simd)
}

#[inline(always)]
pub(super) fn sum<S: Isa>(mut x: f32x8<S>) -> f32 {
    x += exchange::<S, 4>(x);
    x += exchange::<S, 2>(x);
    x[0] + x[1]
}

#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub eps: f32,
    pub style: NormStyle,
    /// Both f32.
    pub weight: Option<Source<'a>>,
    pub bias: Option<Source<'a>>,
}

/// With `IS_PLAIN`, it is an RMS norm with at most a weight.
#[inline(always)]
pub(super) fn norm<S: Isa, const IS_PLAIN: bool>(
    isa: S,
    from: Source<'_>,
    to: Sink<'_>,
    norm: Norm<'_>,
) {
    /// Squares that underflowed can't matter to a mean above this.
    const TINY: f32 = 1e-24;
    let (count, zero) = ((from.len() / 4) as f32, f32x8::splat(isa, 0.0));
    let (mut total, mut squares, mut centre) = (zero, zero, None);
    if !IS_PLAIN && norm.style.layer_norm {
        for at in (0..from.len()).step_by(2 * VECTOR) {
            total += from.load_f32(isa, at) + from.load_f32(isa, at + VECTOR);
        }
        centre = Some(sum(total) / count);
    }
    // Whole lines need no masks.
    let whole = from.len() / LINE * LINE;
    for line in from.chunks(LINE) {
        squares += squared(isa, line, centre);
    }
    if whole < from.len() {
        squares += squared(isa, from.rest(whole), centre);
    }
    let mean = sum(squares) / count + norm.eps;
    if !(TINY..f32::INFINITY).contains(&mean) {
        return norm_in_f64(from, to, &norm);
    }
    let gain = 1.0 / mean.sqrt();
    for (line, (from, to)) in from.chunks(LINE).zip(to.chunks(LINE)).enumerate() {
        normalise::<S, IS_PLAIN>(isa, (from, to, line * LINE), (centre, gain), &norm);
    }
    if whole < from.len() {
        normalise::<S, IS_PLAIN>(
            isa,
            (from.rest(whole), to.rest(whole), whole),
            (centre, gain),
            &norm,
        );
    }
}

/// The sum of the squares in each lane of a line's two vectors.
#[inline(always)]
fn squared<S: Isa>(isa: S, line: Source<'_>, centre: Option<f32>) -> f32x8<S> {
    let (a, b) = (centred(isa, line, 0, centre), centred(isa, line, VECTOR, centre));
    a.mul_add(a, b * b)
}

/// Finishes the norm of a line that starts `first` bytes into its head.
#[inline(always)]
fn normalise<S: Isa, const IS_PLAIN: bool>(
    isa: S,
    (from, to, first): (Source<'_>, Sink<'_>, usize),
    (centre, gain): (Option<f32>, f32),
    norm: &Norm<'_>,
) {
    let [weight, bias] = [norm.weight, norm.bias.filter(|_| !IS_PLAIN)];
    let (weight, bias) = (
        weight.map(|all| all.slice(first, from.len())),
        bias.map(|all| all.slice(first, from.len())),
    );
    for at in [0, VECTOR] {
        let mut x = centred(isa, from, at, centre) * gain;
        if let Some(weight) = weight {
            x *= match norm.style.weight_offset {
                Some(offset) if !IS_PLAIN => weight.load_f32(isa, at) + offset,
                _ => weight.load_f32(isa, at),
            };
        }
        if let Some(bias) = bias {
            x += bias.load_f32(isa, at);
        }
        to.store_f32(at, x);
    }
}

/// Lanes past the end of the row stay 0.
#[inline(always)]
fn centred<S: Isa>(isa: S, row: Source<'_>, at: usize, centre: Option<f32>) -> f32x8<S> {
    let x = row.load_f32(isa, at);
    let Some(centre) = centre else { return x };
    lane_numbers(isa).simd_lt((row.rest(at).len() / 4) as i32).select(x - centre, x)
}

/// For a head whose squares are beyond the range of f32.
#[cold]
fn norm_in_f64(from: Source<'_>, to: Sink<'_>, norm: &Norm<'_>) {
    let read = |row: Source<'_>, at| f32::from_bits(row.word::<4>(at) as u32);
    let elements = (0..from.len()).step_by(4);
    let (values, count) =
        (elements.clone().map(|at| f64::from(read(from, at))), elements.len() as f64);
    let centre = if norm.style.layer_norm { values.clone().sum::<f64>() / count } else { 0.0 };
    let squares: f64 = values.clone().map(|x| (x - centre).powi(2)).sum();
    let root = (squares / count + f64::from(norm.eps)).sqrt();
    let offset = |weight: f32| norm.style.weight_offset.map_or(weight, |offset| weight + offset);
    for (at, x) in elements.zip(values) {
        let x = (x - centre) / root * norm.weight.map_or(1.0, |all| offset(read(all, at)).into());
        let x = norm.bias.map_or(x, |bias| x + f64::from(read(bias, at)));
        to.set_word::<4>(at, (x as f32).to_bits().into());
    }
}

#[inline(always)]
pub(super) fn turns<S: Isa>(
    isa: S,
    steps: Source<'_>,
    positions: [i32; 4],
    magnitude: f32,
    is_adjacent: bool,
    turns: &mut [Turn],
) {
    let is_one_position = positions == [positions[0]; 4];
    for (vector, at) in (0..steps.len()).step_by(LINE).enumerate() {
        let steps: [i64; LANES] =
            bytemuck::cast([*steps.load(isa, at), *steps.load(isa, at + VECTOR)]);
        let mut phases = [0; LANES];
        for (phase, step) in phases.iter_mut().zip(steps) {
            let position =
                if is_one_position { positions[0] } else { positions[step as usize & 3] };
            *phase = ((step & !3).wrapping_mul(position.into()) >> 32) as i32;
        }
        let [cos, sin] = cosine_and_sine(phases.simd_into(isa));
        set_turns(turns, vector, is_adjacent, cos * magnitude, sin * magnitude);
    }
}

/// `row` has each pair's cosine, and then each one's sine.
#[inline(always)]
pub(super) fn given_turns<S: Isa>(
    isa: S,
    row: Source<'_>,
    negates_sines: bool,
    is_adjacent: bool,
    turns: &mut [Turn],
) {
    let half = row.len() / 2;
    for (vector, at) in (0..half).step_by(VECTOR).enumerate() {
        let (cos, sin) = (row.load_f32(isa, at), row.load_f32(isa, half + at));
        set_turns(turns, vector, is_adjacent, cos, if negates_sines { -sin } else { sin });
    }
}

/// Gives each of eight pairs a lane, or two lanes if its elements are neighbours. The first of those
/// two gets the sine negated.
#[inline(always)]
fn set_turns<S: Isa>(
    turns: &mut [Turn],
    vector: usize,
    is_adjacent: bool,
    cos: f32x8<S>,
    sin: f32x8<S>,
) {
    if is_adjacent {
        turns[2 * vector] = [cos.zip_low(cos).into(), (-sin).zip_low(sin).into()];
        turns[2 * vector + 1] = [cos.zip_high(cos).into(), (-sin).zip_high(sin).into()];
    } else {
        turns[vector] = [cos.into(), sin.into()];
    }
}

/// Of `phase` 2⁻³² turns. The nearest quarter turn comes off exactly, and within the ±π/4 that is
/// left, Taylor's series is right to 3e-8 after five terms.
#[inline(always)]
fn cosine_and_sine<S: Isa>(phase: i32x8<S>) -> [f32x8<S>; 2] {
    const QUARTER: i32 = 1 << 30;
    const RADIANS_PER_UNIT: f32 = (TAU / 4_294_967_296.0) as f32;
    const COSINE: [f32; 4] = [-1.0 / 720.0, 1.0 / 24.0, -1.0 / 2.0, 1.0];
    const SINE: [f32; 4] = [-1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    let isa = phase.simd;
    let quarters = (phase + QUARTER / 2) & -QUARTER;
    let x = isa.cvt_f32_i32x8(phase - quarters) * RADIANS_PER_UNIT;
    let (mut cos, mut sin) =
        (f32x8::splat(isa, 1.0 / 40_320.0), f32x8::splat(isa, 1.0 / 362_880.0));
    for term in 0..4 {
        (cos, sin) = (cos.mul_add(x * x, COSINE[term]), sin.mul_add(x * x, SINE[term]));
    }
    sin *= x;
    // A quarter turn makes (cos, sin) into (−sin, cos), and a half turn negates both.
    let is_odd = (quarters & QUARTER).simd_gt(0);
    let (cos, sin) = (is_odd.select(-sin, cos), is_odd.select(cos, sin));
    let sign = quarters & i32::MIN;
    [(cos.bitcast::<i32x8<S>>() ^ sign).bitcast(), (sin.bitcast::<i32x8<S>>() ^ sign).bitcast()]
}

#[inline(always)]
pub(super) fn rotate_neighbours<S: Isa>(isa: S, from: Source<'_>, to: Sink<'_>, turns: &[Turn]) {
    let to = to.slice(0, from.len());
    for (vector, &[cos, sin]) in turns[..from.len().div_ceil(VECTOR)].iter().enumerate() {
        let x = from.load_f32(isa, vector * VECTOR);
        from.read_ahead(isa, vector * VECTOR);
        let partners = exchange::<S, 1>(x) * f32x8::simd_from(isa, sin);
        to.store_f32(vector * VECTOR, x.mul_add(cos, partners));
    }
}

#[inline(always)]
pub(super) fn rotate_halves<S: Isa>(isa: S, from: Source<'_>, to: Sink<'_>, turns: &[Turn]) {
    let half = from.len() / 2;
    let (from, to) =
        ([0, half].map(|at| from.slice(at, half)), [0, half].map(|at| to.slice(at, half)));
    let (whole, turns) = (half / LINE, turns.as_chunks().0);
    for (line, turns) in turns[..whole].iter().enumerate() {
        let at = line * LINE;
        from[0].read_ahead(isa, at);
        from[1].read_ahead(isa, at);
        let from = [from[0].slice(at, LINE), from[1].slice(at, LINE)];
        rotate_lines(isa, from, [to[0].slice(at, LINE), to[1].slice(at, LINE)], turns);
    }
    let at = whole * LINE;
    if at < half {
        let from = [from[0].rest(at), from[1].rest(at)];
        rotate_lines(isa, from, [to[0].rest(at), to[1].rest(at)], &turns[whole]);
    }
}

/// Rotates a cache line of each half. One is finished before the other, which streaming needs.
#[inline(always)]
fn rotate_lines<S: Isa>(isa: S, from: [Source<'_>; 2], to: [Sink<'_>; 2], turns: &[Turn; 2]) {
    let mut seconds = [f32x8::splat(isa, 0.0); 2];
    for (vector, &[cos, sin]) in turns.iter().enumerate() {
        let (at, sin) = (vector * VECTOR, f32x8::simd_from(isa, sin));
        let (a, b) = (from[0].load_f32(isa, at), from[1].load_f32(isa, at));
        to[0].store_f32(at, a.mul_sub(cos, b * sin));
        seconds[vector] = b.mul_add(cos, a * sin);
    }
    to[1].store_f32(0, seconds[0]);
    to[1].store_f32(VECTOR, seconds[1]);
}

/// The means and the scales of the channels that start `at` bytes into a head.
#[inline(always)]
fn balance_at<S: Isa>(isa: S, numbers: Source<'_>, at: usize) -> [f32x8<S>; 2] {
    let scales = numbers.load_f32(isa, numbers.len() / 2 + at);
    [numbers.load_f32(isa, at), scales.simd_eq(0.0).select(f32x8::splat(isa, 1.0), scales)]
}

#[inline(always)]
pub(super) fn balance<S: Isa>(
    isa: S,
    (from, to, size): (Input<'_>, Output<'_>, Size),
    numbers: Input<'_>,
    undoes: bool,
) {
    let bytes = 4 * size.width;
    for row in 0..size.rows {
        let (from, to, own) =
            (from.row(row, bytes), to.row(row, bytes), numbers.row(row, 2 * bytes));
        for at in (0..bytes).step_by(VECTOR) {
            let (x, [means, scales]) = (from.load_f32(isa, at), balance_at(isa, own, at));
            to.store_f32(at, if undoes { x.mul_add(scales, means) } else { (x - means) / scales });
        }
    }
}

#[inline(always)]
pub(super) fn balance_query<S: Isa>(isa: S, query: &mut [Vector], numbers: Source<'_>) -> f32 {
    let mut products = f32x8::splat(isa, 0.0);
    for (n, vector) in query.iter_mut().enumerate() {
        let (x, [means, scales]) =
            (f32x8::simd_from(isa, *vector), balance_at(isa, numbers, n * VECTOR));
        (*vector, products) = ((x * scales).into(), x.mul_add(means, products));
    }
    sum(products)
}

/// Butterflies between lanes come first, and then those between vectors: in registers on the way to
/// `to`, and there for the distances that are left.
#[inline(always)]
pub(super) fn hadamard<S: Isa>(isa: S, from: Source<'_>, to: Sink<'_>, n: usize) {
    const MOST_VECTORS: usize = 16;
    let (gain, to) = (1.0 / (n as f32).sqrt(), to.cached());
    match n / LANES {
        0 | 1 => {
            for at in (0..from.len()).step_by(VECTOR) {
                to.store_f32(at, between_lanes(from.load_f32(isa, at) * gain, n));
            }
        }
        2 => in_registers::<S, 2>(isa, from, to, gain),
        4 => in_registers::<S, 4>(isa, from, to, gain),
        8 => in_registers::<S, 8>(isa, from, to, gain),
        _ => in_registers::<S, MOST_VECTORS>(isa, from, to, gain),
    }
    let mut distance = MOST_VECTORS * VECTOR;
    while distance < 4 * n {
        for halves in to.chunks(2 * distance) {
            for (low, high) in halves.chunks(LINE).zip(halves.rest(distance).chunks(LINE)) {
                for at in [0, VECTOR] {
                    let (a, b) = (low.load_f32(isa, at), high.load_f32(isa, at));
                    low.store_f32(at, a + b);
                    high.store_f32(at, a - b);
                }
            }
        }
        distance *= 2;
    }
}

/// Transforms each run of so many vectors.
#[inline(always)]
fn in_registers<S: Isa, const VECTORS: usize>(isa: S, from: Source<'_>, to: Sink<'_>, gain: f32) {
    for (from, to) in from.chunks(VECTORS * VECTOR).zip(to.chunks(VECTORS * VECTOR)) {
        let mut run = [f32x8::splat(isa, 0.0); VECTORS];
        for (vector, x) in run.iter_mut().enumerate() {
            *x = between_lanes(from.load_f32(isa, vector * VECTOR) * gain, LANES);
        }
        between_vectors::<S, VECTORS, 1>(&mut run);
        between_vectors::<S, VECTORS, 2>(&mut run);
        between_vectors::<S, VECTORS, 4>(&mut run);
        between_vectors::<S, VECTORS, 8>(&mut run);
        for (vector, &x) in run.iter().enumerate() {
            to.store_f32(vector * VECTOR, x);
        }
    }
}

#[inline(always)]
fn between_vectors<S: Isa, const VECTORS: usize, const BIT: usize>(run: &mut [f32x8<S>; VECTORS]) {
    for low in 0..VECTORS.saturating_sub(BIT) {
        if low & BIT == 0 {
            (run[low], run[low + BIT]) = (run[low] + run[low + BIT], run[low] - run[low + BIT]);
        }
    }
}

#[inline(always)]
fn between_lanes<S: Isa>(mut x: f32x8<S>, n: usize) -> f32x8<S> {
    x = butterfly::<S, 1>(x);
    if n > 2 {
        x = butterfly::<S, 2>(x);
    }
    if n > 4 {
        x = butterfly::<S, 4>(x);
    }
    x
}

/// A product with ±1 is exact, so it doesn't matter whether the sum is fused with it.
#[inline(always)]
fn butterfly<S: Isa, const BIT: usize>(x: f32x8<S>) -> f32x8<S> {
    let one = f32x8::splat(x.simd, 1.0);
    x.mul_add(has_bit(x.simd, BIT).select(-one, one), exchange::<S, BIT>(x))
}
