//! The formats whose elements are encoded one by one.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8, u8x16, u16x8, u16x16};

use super::codec::{BLOCK_OF_F32, Block, Codec};
use super::{Isa, LINE, Sink, Source, VECTOR};

/// Reads and writes 32 elements, or as many as the span holds.
pub(super) trait Element: Copy {
    /// Of 32 elements.
    const BYTES: usize;

    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S>;

    fn write<S: Isa>(self, isa: S, values: Block<S>, to: Sink<'_>);
}

#[derive(Clone, Copy)]
pub(super) struct Elements<E>(pub E);

impl<E: Element> Codec for Elements<E> {
    #[inline(always)]
    fn decode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>) {
        convert(isa, (self.0, from), (F32, to));
    }

    #[inline(always)]
    fn encode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>) {
        convert(isa, (F32, from), (self.0, to));
    }
}

#[inline(always)]
fn convert<S: Isa, A: Element, B: Element>(
    isa: S,
    (reader, from): (A, Source<'_>),
    (writer, to): (B, Sink<'_>),
) {
    // The spans of a whole block have a constant length, which settles their masks when compiling.
    let whole = from.len() / A::BYTES;
    for (from, to) in from.chunks(A::BYTES).zip(to.slice(0, whole * B::BYTES).chunks(B::BYTES)) {
        let values = reader.read(isa, from);
        (0..A::BYTES).step_by(LINE).for_each(|at| from.read_ahead(isa, at));
        writer.write(isa, values, to);
    }
    if whole * A::BYTES < from.len() {
        convert_rest(
            isa,
            (reader, from.rest(whole * A::BYTES)),
            (writer, to.rest(whole * B::BYTES)),
        );
    }
}

/// Inlined, its masks would be worked out ahead of every call's first row.
#[inline(never)]
fn convert_rest<S: Isa>(
    isa: S,
    (reader, from): (impl Element, Source<'_>),
    (writer, to): (impl Element, Sink<'_>),
) {
    isa.vectorize(
        #[inline(always)]
        || writer.write(isa, reader.read(isa, from), to),
    );
}

#[inline(always)]
pub(super) fn zeros<S: Isa>(isa: S) -> Block<S> {
    [f32x8::splat(isa, 0.0); 4]
}

#[derive(Clone, Copy)]
pub(super) struct F32;

impl Element for F32 {
    const BYTES: usize = BLOCK_OF_F32;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let [a, b, c, d] = from.load_four(isa);
        [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()]
    }

    #[inline(always)]
    fn write<S: Isa>(self, _: S, values: Block<S>, to: Sink<'_>) {
        for (n, &x) in values.iter().enumerate() {
            to.store_f32(n * VECTOR, x);
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct I32;

impl Element for I32 {
    const BYTES: usize = 128;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let mut values = F32.read(isa, from);
        for x in &mut values {
            *x = isa.cvt_f32_i32x8(x.bitcast());
        }
        values
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, mut values: Block<S>, to: Sink<'_>) {
        for x in &mut values {
            *x = isa.cvt_i32_precise_f32x8(*x).bitcast();
        }
        F32.write(isa, values, to);
    }
}

#[derive(Clone, Copy)]
pub(super) struct F16;

impl Element for F16 {
    const BYTES: usize = 64;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let mut values = zeros(isa);
        for (n, x) in values.iter_mut().enumerate() {
            *x = isa.decode_f16(from.load_half(isa, 16 * n));
        }
        values
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, [a, b, c, d]: Block<S>, to: Sink<'_>) {
        to.store(0, isa.encode_f16(a).combine(isa.encode_f16(b)));
        to.store(VECTOR, isa.encode_f16(c).combine(isa.encode_f16(d)));
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bf16;

impl Element for Bf16 {
    const BYTES: usize = 64;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let mut values = zeros(isa);
        for (n, x) in values.iter_mut().enumerate() {
            *x = isa.raise(from.load_half(isa, 16 * n)).bitcast();
        }
        values
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, values: Block<S>, to: Sink<'_>) {
        let mut rounded = [u16x16::splat(isa, 0); 4];
        // One look at the sum is quicker than one at each vector, and a NaN is rare.
        let sum = (values[0] + values[1]) + (values[2] + values[3]);
        if sum.simd_eq(sum).all_true() {
            for (rounded, &x) in rounded.iter_mut().zip(&values) {
                *rounded = number_to_bf16(x).bitcast();
            }
        } else {
            for (rounded, &x) in rounded.iter_mut().zip(&values) {
                *rounded = nearest_bf16(x).bitcast();
            }
        }
        to.store(0, rounded[0].unzip_high(rounded[1]).to_bytes());
        to.store(VECTOR, rounded[2].unzip_high(rounded[3]).to_bytes());
    }
}

/// In the high half of each lane.
#[inline(always)]
pub(super) fn nearest_bf16<S: Isa>(x: f32x8<S>) -> i32x8<S> {
    const QUIET: i32 = 0x0040_0000;
    x.simd_eq(x).select(number_to_bf16(x), x.bitcast::<i32x8<S>>() | QUIET)
}

/// Just under half a step, and one more for an odd result, rounds ties to even.
#[inline(always)]
fn number_to_bf16<S: Isa>(x: f32x8<S>) -> i32x8<S> {
    let bits: i32x8<S> = x.bitcast();
    bits + 0x7fff + ((bits >> 16) & 1)
}

/// Codes that are multiplied by `factor`: the scale when reading, and its reciprocal when writing.
#[derive(Clone, Copy)]
pub(super) struct Scaled<E> {
    pub codes: E,
    pub factor: f32,
}

impl<E: Element> Element for Scaled<E> {
    const BYTES: usize = E::BYTES;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let [a, b, c, d] = self.codes.read(isa, from);
        [a * self.factor, b * self.factor, c * self.factor, d * self.factor]
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, [a, b, c, d]: Block<S>, to: Sink<'_>) {
        let values = [a * self.factor, b * self.factor, c * self.factor, d * self.factor];
        self.codes.write(isa, values, to);
    }
}

/// A format with a byte for each element, which is handled sign-extended to 32 bits.
pub(super) trait Byte: Copy {
    fn value<S: Isa>(self, code: i32x8<S>) -> f32x8<S>;

    fn code<S: Isa>(self, x: f32x8<S>) -> i32x8<S>;
}

impl<B: Byte> Element for B {
    const BYTES: usize = 32;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let [a, b, c, d] = from.load_widened(isa);
        [self.value(a), self.value(b), self.value(c), self.value(d)]
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, [a, b, c, d]: Block<S>, to: Sink<'_>) {
        to.store(0, isa.narrow([self.code(a), self.code(b), self.code(c), self.code(d)]));
    }
}

#[derive(Clone, Copy)]
pub(super) struct I8;

impl Byte for I8 {
    #[inline(always)]
    fn value<S: Isa>(self, code: i32x8<S>) -> f32x8<S> {
        code.simd.cvt_f32_i32x8(code)
    }

    #[inline(always)]
    fn code<S: Isa>(self, x: f32x8<S>) -> i32x8<S> {
        let (isa, half) = (x.simd, f32x8::splat(x.simd, 0.5).copysign(x));
        let code = isa.cvt_i32_f32x8((x + half).max(-128.0).min(127.0));
        x.simd_eq(x).select(code, i32x8::splat(isa, 0))
    }
}

#[derive(Clone, Copy)]
pub(super) struct E2M1;

impl Element for E2M1 {
    const BYTES: usize = 16;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        /// The high byte of each code's value as an f16, whose low byte is 0.
        const VALUES: [u8; 16] = [
            0x00, 0x38, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46, 0x80, 0xb8, 0xbc, 0xbe, 0xc0, 0xc2,
            0xc4, 0xc6,
        ];
        let (pairs, zeros) = (from.load_half(isa, 0), u8x16::splat(isa, 0));
        let even = isa.look_up(VALUES, pairs & 15);
        let odd = isa.look_up(VALUES, (u16x8::from_bytes(pairs) >> 4).to_bytes() & 15);
        let (low, high) = (even.zip_low(odd), even.zip_high(odd));
        [
            isa.decode_f16(zeros.zip_low(low)),
            isa.decode_f16(zeros.zip_high(low)),
            isa.decode_f16(zeros.zip_low(high)),
            isa.decode_f16(zeros.zip_high(high)),
        ]
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, [a, b, c, d]: Block<S>, to: Sink<'_>) {
        let bits = E2M1_BITS;
        let codes = isa.narrow([bits.code(a), bits.code(b), bits.code(c), bits.code(d)]);
        let pairs = u16x16::from_bytes(codes & 15);
        let (low, high) = (pairs | (pairs >> 4)).to_bytes().split();
        to.store_half(0, low.unzip_low(high));
    }
}

/// Its codes are read by way of f16, which most processors convert in one instruction.
#[derive(Clone, Copy)]
pub(super) struct Fp8<const IS_E4M3: bool>;

impl<const IS_E4M3: bool> Fp8<IS_E4M3> {
    /// An e5m2 code is the high byte of an f16. An e4m3 code goes one bit lower, where its value is
    /// 256 times too small, and only its NaN needs the bit that this frees.
    #[inline(always)]
    fn values<S: Isa>(codes: u8x16<S>) -> [f32x8<S>; 2] {
        let (isa, zeros) = (codes.simd, u8x16::splat(codes.simd, 0));
        if !IS_E4M3 {
            return [isa.decode_f16(zeros.zip_low(codes)), isa.decode_f16(zeros.zip_high(codes))];
        }
        let halves = isa.widen_u8x16(codes) << 7;
        let halves = halves + (halves & 0x4000);
        let (low, high) = (halves | (((halves & 0x3f80) + 0x80) & 0x4000)).to_bytes().split();
        [isa.decode_f16(low) * 256.0, isa.decode_f16(high) * 256.0]
    }
}

impl<const IS_E4M3: bool> Element for Fp8<IS_E4M3> {
    const BYTES: usize = 32;

    #[inline(always)]
    fn read<S: Isa>(self, isa: S, from: Source<'_>) -> Block<S> {
        let [a, b] = Self::values(from.load_half(isa, 0));
        let [c, d] = Self::values(from.load_half(isa, 16));
        [a, b, c, d]
    }

    #[inline(always)]
    fn write<S: Isa>(self, isa: S, values: Block<S>, to: Sink<'_>) {
        if IS_E4M3 { E4M3_BITS } else { E5M2_BITS }.write(isa, values, to);
    }
}

/// A small binary float.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    mantissa_bits: u32,
    /// Of the least normal number.
    least_exponent: i32,
    /// Larger magnitudes are encoded as this one is.
    limit: f32,
    /// The least code that isn't finite, which is infinity unless it is also `nan`.
    unbounded: i32,
    /// Every bit but the sign.
    nan: i32,
}

pub(super) const E4M3_BITS: Minifloat =
    Minifloat { mantissa_bits: 3, least_exponent: -6, limit: 448.0, unbounded: 0x7f, nan: 0x7f };
const E5M2_BITS: Minifloat =
    Minifloat { mantissa_bits: 2, least_exponent: -14, limit: 57344.0, unbounded: 0x7c, nan: 0x7f };
/// Only for writing, since the code that a NaN gets is a number.
const E2M1_BITS: Minifloat =
    Minifloat { mantissa_bits: 1, least_exponent: 0, limit: 6.0, unbounded: 8, nan: 7 };
/// Its limit has the code of infinity.
pub(super) const F16_BITS: Minifloat = Minifloat {
    mantissa_bits: 10,
    least_exponent: -14,
    limit: 65536.0,
    unbounded: 0x7c00,
    nan: 0x7fff,
};

impl Byte for Minifloat {
    /// A code is `steps` of the spacing of its `binade`, and the subnormals share binade 0. So no
    /// f32 on the way is subnormal, which would be slow.
    #[inline(always)]
    fn value<S: Isa>(self, code: i32x8<S>) -> f32x8<S> {
        let (isa, bits, magnitude) = (code.simd, self.mantissa_bits, code & self.nan);
        let binade = ((magnitude >> bits) - 1).max(0);
        let steps = isa.cvt_f32_i32x8(magnitude - (binade << bits));
        let spacing: f32x8<S> =
            ((binade + (self.least_exponent - bits as i32 + 127)) << 23).bitcast();
        let first_nan = (self.unbounded + 1).min(self.nan);
        let value =
            magnitude.simd_lt(self.unbounded).select(steps * spacing, f32::INFINITY.simd_into(isa));
        let value = magnitude.simd_lt(first_nan).select(value, f32::NAN.simd_into(isa));
        (value.bitcast::<i32x8<S>>() | (code & i32::MIN)).bitcast()
    }

    /// Adding the power of two whose f32 neighbours are one spacing apart does the rounding, and
    /// leaves the steps in the sum's lowest bits. The rounder also takes off the exponent's bias
    /// there, which is an even number of steps.
    #[inline(always)]
    fn code<S: Isa>(self, x: f32x8<S>) -> i32x8<S> {
        let (bits, least) = (self.mantissa_bits, self.least_exponent + 127);
        let magnitude = x.abs().min(self.limit);
        let power =
            (magnitude.bitcast::<i32x8<S>>() & f32::INFINITY.to_bits() as i32).max(least << 23);
        let rounder = power + (((23 - bits as i32) << 23) + (-(least << bits) & self.nan));
        let steps = (magnitude + rounder.bitcast::<f32x8<S>>()).bitcast::<i32x8<S>>();
        let code = (steps + (power >> (23 - bits))) & self.nan;
        let sign = (x.bitcast::<i32x8<S>>() >> 31) & !self.nan;
        x.simd_eq(x).select(code | sign, self.nan.simd_into(x.simd))
    }
}
