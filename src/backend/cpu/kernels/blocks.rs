//! ggml's block formats.
//!
//! Finding a block's step is a long chain: a reduction across lanes, and then two divisions. So
//! eight blocks are *fitted* together, one a lane, and then each is read again and quantised. The
//! next eight are fitted in between, so that nothing waits for the chain.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8, mask8x32, u8x16, u8x32, u16x8};

use super::codec::{BLOCK_OF_F32, Block, Codec};
use super::elements::{Element, F32, I8, zeros};
use super::stages::{exchange, has_bit, sum};
use super::{Isa, LANES, LINE, Sink, Source};
use crate::format::{IQ4_LEVELS, IQ4_NEGLIGIBLE};

/// The bytes of eight blocks as f32.
const BATCH: usize = LANES * BLOCK_OF_F32;

/// How a block's values become its header and its codes.
pub(super) trait Rule: Copy {
    const BITS: usize;
    /// Whether the header holds `lo` after `d`.
    const HAS_MINIMUM: bool = false;
    const HEADER: usize = if Self::HAS_MINIMUM { 4 } else { 2 };
    const BYTES: usize = Self::HEADER + 4 * Self::BITS;

    /// `d` and `lo` for up to eight blocks.
    fn fit<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2];

    /// The code of `y = (x − lo) r`.
    fn code<S: Isa>(y: f32x8<S>) -> i32x8<S>;

    /// The `d` to store, which may also change the codes.
    #[inline(always)]
    fn refit<S: Isa>(d: f32, _values: &Block<S>, _codes: &mut u8x32<S>) -> f32 {
        d
    }

    /// What `d` multiplies for each code, as signed bytes.
    #[inline(always)]
    fn levels<S: Isa>(codes: u8x16<S>) -> u8x16<S> {
        codes
    }
}

#[derive(Clone, Copy)]
pub(super) struct Blocks<R>(pub R);

impl<R: Rule> Codec for Blocks<R> {
    #[inline(always)]
    fn decode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>) {
        let from = from.slice(0, to.len() / BLOCK_OF_F32 * R::BYTES);
        for (from, to) in from.chunks(R::BYTES).zip(to.chunks(BLOCK_OF_F32)) {
            let mut values = match R::BITS {
                8 => I8.read(isa, from.rest(R::HEADER)),
                _ => levels::<S, R>(unpack::<S, R>(isa, from)),
            };
            let d = header_number(isa, from, 0);
            let lo = if R::HAS_MINIMUM { Some(header_number(isa, from, 2)) } else { None };
            for x in &mut values {
                *x = if let Some(lo) = lo { *x * d + lo } else { *x * d };
            }
            F32.write(isa, values, to);
        }
    }

    #[inline(always)]
    fn encode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>) {
        let (whole, bytes) = (from.len() / BATCH, LANES * R::BYTES);
        let mut batches = from.chunks(BATCH).zip(to.slice(0, whole * bytes).chunks(bytes));
        let mut fitted = None;
        for _ in 0..=whole {
            let due = fitted.take();
            if let Some((from, to)) = batches.next() {
                fitted = Some((from, to, fit::<S, R>(isa, from)));
            }
            if let Some((from, to, numbers)) = due {
                quantise::<S, R>(isa, from.slice(0, BATCH), to.slice(0, bytes), numbers);
            }
        }
        if whole * BATCH < from.len() {
            encode_few::<S, R>(isa, from.rest(whole * BATCH), to.rest(whole * bytes));
        }
    }
}

/// Fewer than eight blocks. The loop over whole batches then has no lengths to look at.
#[inline(never)]
fn encode_few<S: Isa, R: Rule>(isa: S, from: Source<'_>, to: Sink<'_>) {
    isa.vectorize(
        #[inline(always)]
        || quantise::<S, R>(isa, from, to.cached(), fit::<S, R>(isa, from)),
    );
}

/// `d`, `lo` and `r`, which is the reciprocal of `d`, for up to eight blocks.
#[inline(always)]
fn fit<S: Isa, R: Rule>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 3] {
    let [d, lo] = R::fit(isa, blocks);
    [d, lo, d.simd_eq(0.0).select(f32x8::splat(isa, 0.0), f32x8::splat(isa, 1.0) / d)]
}

#[inline(always)]
fn quantise<S: Isa, R: Rule>(
    isa: S,
    from: Source<'_>,
    to: Sink<'_>,
    [mut d, lo, r]: [f32x8<S>; 3],
) {
    let blocks = from.chunks(BLOCK_OF_F32).zip(to.chunks(R::BYTES));
    for (block, (from, to)) in (0..LANES).zip(blocks) {
        let values = F32.read(isa, from);
        // The next batch has been read already.
        from.read_ahead(isa, BATCH);
        from.read_ahead(isa, BATCH + LINE);
        let mut codes = [i32x8::splat(isa, 0); 4];
        for (code, &x) in codes.iter_mut().zip(&values) {
            *code = R::code(if R::HAS_MINIMUM { x - lo[block] } else { x } * r[block]);
        }
        let mut codes = isa.narrow(codes);
        d[block] = R::refit(d[block], &values, &mut codes);
        pack::<S, R>(codes, to);
    }
    let (d, lo) = (u16x8::from_bytes(isa.encode_f16(d)), u16x8::from_bytes(isa.encode_f16(lo)));
    for (block, to) in (0..LANES).zip(to.chunks(R::BYTES)) {
        to.set_word::<2>(0, d[block].into());
        if R::HAS_MINIMUM {
            to.set_word::<2>(2, lo[block].into());
        }
    }
}

/// The f16 at `at`, in every lane.
#[inline(always)]
fn header_number<S: Isa>(isa: S, block: Source<'_>, at: usize) -> f32x8<S> {
    isa.decode_f16(u16x8::splat(isa, u16x8::from_bytes(block.load_half(isa, 0))[at / 2]).to_bytes())
}

#[inline(always)]
fn levels<S: Isa, R: Rule>((low, high): (u8x16<S>, u8x16<S>)) -> Block<S> {
    let isa = low.simd;
    let ([a, b], [c, d]) = (isa.widen(R::levels(low)), isa.widen(R::levels(high)));
    let mut values = zeros(isa);
    for (x, &level) in values.iter_mut().zip(&[a, b, c, d]) {
        *x = isa.cvt_f32_i32x8(level);
    }
    values
}

/// Codes of 8 bits are bytes. Others are 32 fifth bits, if they have one, and then nibbles.
#[inline(always)]
fn pack<S: Isa, R: Rule>(codes: u8x32<S>, block: Sink<'_>) {
    if R::BITS == 8 {
        return block.store(R::HEADER, codes);
    }
    if R::BITS == 5 {
        block.set_word::<4>(R::HEADER, (codes & 16).simd_eq(16).to_bitmask());
    }
    let (low, high) = (codes & 15).split();
    block.store_half(R::BYTES - 16, low | (u16x8::from_bytes(high) << 4).to_bytes());
}

#[inline(always)]
fn unpack<S: Isa, R: Rule>(isa: S, block: Source<'_>) -> (u8x16<S>, u8x16<S>) {
    let last = block.load_half(isa, R::BYTES - 16);
    let (low, high) = (last & 15, (u16x8::from_bytes(last) >> 4).to_bytes() & 15);
    if R::BITS == 5 {
        let codes = low.combine(high);
        return mask8x32::from_bitmask(isa, block.word::<4>(R::HEADER))
            .select(codes | 16, codes)
            .split();
    }
    (low, high)
}

/// The greatest `key` in each of up to eight blocks.
#[inline(always)]
fn greatest<S: Isa>(isa: S, blocks: Source<'_>, key: impl Fn(f32x8<S>) -> f32x8<S>) -> f32x8<S> {
    let mut best = [f32x8::splat(isa, 0.0); LANES];
    for (best, block) in best.iter_mut().zip(blocks.chunks(BLOCK_OF_F32)) {
        let [a, b, c, d] = F32.read(isa, block);
        *best = key(a).max(key(b)).max(key(c).max(key(d)));
    }
    greatest_lanes(best)
}

/// The greatest lane of each vector.
#[inline(always)]
pub(super) fn greatest_lanes<S: Isa>([a, b, c, d, e, f, g, h]: [f32x8<S>; LANES]) -> f32x8<S> {
    let low = fold::<S, 2>(fold::<S, 1>(a, b), fold::<S, 1>(c, d));
    let high = fold::<S, 2>(fold::<S, 1>(e, f), fold::<S, 1>(g, h));
    fold::<S, 4>(low, high)
}

/// Halves the candidates of two vectors, which then fit in one: a lane without `BIT` gets the
/// greater of its own and its partner's in `a`, and a lane with it the same in `b`.
#[inline(always)]
fn fold<S: Isa, const BIT: usize>(a: f32x8<S>, b: f32x8<S>) -> f32x8<S> {
    let is_upper = has_bit(a.simd, BIT);
    is_upper.select(b, a).max(exchange::<S, BIT>(is_upper.select(a, b)))
}

/// Each block's least and greatest element. A zero among them can have either sign.
#[inline(always)]
fn extremes<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2] {
    [
        -greatest(
            isa,
            blocks,
            #[inline(always)]
            |x| -x,
        ),
        greatest(
            isa,
            blocks,
            #[inline(always)]
            |x| x,
        ),
    ]
}

/// Each block's first element of largest magnitude, or +0.
#[inline(always)]
fn peaks<S: Isa>(isa: S, blocks: Source<'_>) -> f32x8<S> {
    let [lo, hi] = extremes(isa, blocks);
    let peaks = hi.simd_ge(-lo).select(hi.abs(), lo);
    match (hi.simd_eq(-lo) & hi.simd_gt(0.0)).to_bitmask() {
        0 => peaks,
        tied => with_first_signs(peaks.into(), tied, blocks).simd_into(isa),
    }
}

/// Gives the number of each block in the mask `tied` the sign of its first element of that magnitude.
#[cold]
fn with_first_signs(mut numbers: [f32; LANES], tied: u64, blocks: Source<'_>) -> [f32; LANES] {
    let numbered = numbers.iter_mut().enumerate().take(blocks.len() / BLOCK_OF_F32);
    for (block, number) in numbered.filter(|(block, _)| tied >> block & 1 == 1) {
        let element =
            |n: usize| f32::from_bits(blocks.word::<4>(block * BLOCK_OF_F32 + 4 * n) as u32);
        *number = (0..32).map(element).find(|x| x.abs() == number.abs()).unwrap_or(*number);
    }
    numbers
}

/// `min(top, trunc(y))`, where `top` is the largest code of `bits`.
#[inline(always)]
fn truncated<S: Isa>(y: f32x8<S>, bits: usize) -> i32x8<S> {
    y.simd.cvt_i32_f32x8(y).min((1 << bits) - 1)
}

/// The codes are signed, and the largest magnitude gets the largest.
#[derive(Clone, Copy)]
pub(super) struct Symmetric;

impl Rule for Symmetric {
    const BITS: usize = 8;

    #[inline(always)]
    fn fit<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2] {
        [
            greatest(
                isa,
                blocks,
                #[inline(always)]
                |x| x.abs(),
            ) / 127.0,
            f32x8::splat(isa, 0.0),
        ]
    }

    /// Rounds halves away from zero. A half's lowest bit is clear, so setting it breaks the tie and
    /// carries no other number across one.
    #[inline(always)]
    fn code<S: Isa>(y: f32x8<S>) -> i32x8<S> {
        y.simd.nearest((y.bitcast::<i32x8<S>>() | 1).bitcast())
    }
}

/// The middle code stands for 0, and code 0 for the element of largest magnitude.
#[derive(Clone, Copy)]
pub(super) struct Centred<const BITS: usize>;

impl<const BITS: usize> Centred<BITS> {
    const MIDDLE: u8 = 1 << (BITS - 1);
}

impl<const BITS: usize> Rule for Centred<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn fit<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2] {
        [peaks(isa, blocks) / -f32::from(Self::MIDDLE), f32x8::splat(isa, 0.0)]
    }

    #[inline(always)]
    fn code<S: Isa>(y: f32x8<S>) -> i32x8<S> {
        truncated(y + (f32::from(Self::MIDDLE) + 0.5), BITS)
    }

    #[inline(always)]
    fn levels<S: Isa>(codes: u8x16<S>) -> u8x16<S> {
        codes - Self::MIDDLE
    }
}

/// The codes go evenly from the least element to the greatest.
#[derive(Clone, Copy)]
pub(super) struct Range<const BITS: usize>;

impl<const BITS: usize> Rule for Range<BITS> {
    const BITS: usize = BITS;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn fit<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2] {
        let [mut lo, hi] = extremes(isa, blocks);
        let zeros = lo.simd_eq(0.0).to_bitmask() & ((1 << (blocks.len() / BLOCK_OF_F32)) - 1);
        if zeros != 0 {
            lo = with_first_signs(lo.into(), zeros, blocks).simd_into(isa);
        }
        [(hi - lo).abs() / ((1 << BITS) - 1) as f32, lo]
    }

    #[inline(always)]
    fn code<S: Isa>(y: f32x8<S>) -> i32x8<S> {
        truncated(y + 0.5, BITS)
    }
}

/// The codes pick uneven levels.
#[derive(Clone, Copy)]
pub(super) struct Levels;

impl Rule for Levels {
    const BITS: usize = 4;

    #[inline(always)]
    fn fit<S: Isa>(isa: S, blocks: Source<'_>) -> [f32x8<S>; 2] {
        let (peaks, zero) = (peaks(isa, blocks), f32x8::splat(isa, 0.0));
        [peaks.abs().simd_lt(IQ4_NEGLIGIBLE).select(zero, peaks / IQ4_LEVELS[0]), zero]
    }

    #[inline(always)]
    fn code<S: Isa>(y: f32x8<S>) -> i32x8<S> {
        let mut code = i32x8::splat(y.simd, 0);
        for n in 1..IQ4_LEVELS.len() {
            code = y.simd_ge((IQ4_LEVELS[n - 1] + IQ4_LEVELS[n]) / 2.0).select(code + 1, code);
        }
        code
    }

    /// The scale that fits the levels best when weighted by `x²`.
    #[inline(always)]
    fn refit<S: Isa>(d: f32, values: &Block<S>, codes: &mut u8x32<S>) -> f32 {
        let isa = codes.simd;
        if d == 0.0 {
            *codes = u8x32::splat(isa, 0);
            return 0.0;
        }
        let [mut cross, mut square] = [f32x8::splat(isa, 0.0); 2];
        for (&x, &level) in values.iter().zip(&levels::<S, Self>(codes.split())) {
            cross += x * x * level * x;
            square += x * x * level * level;
        }
        sum(cross) / sum(square)
    }

    #[inline(always)]
    fn levels<S: Isa>(codes: u8x16<S>) -> u8x16<S> {
        codes.simd.look_up(IQ4_LEVELS.map(|level| level as i8 as u8), codes)
    }
}
