// The arithmetic of the block types. Four neighbouring threads quantise a block, eight elements
// each. Every step is one correctly rounded f32 operation, so that the bytes are ggml's.
#pragma once

#include "access/team.h"
#include "format/floats.h"

namespace kvrope {

constexpr u32 BLOCK = 32;
constexpr u32 BLOCK_TEAM = 4;

// The block's first element that no other beats, or `start`. Which one decides a zero's sign, and
// the scale's where two elements differ only in sign.
template <class Beats>
KV_INLINE float first_best(const Thread& thread, const float (&x)[8], float start, Beats beats) {
    float best = start;
    KV_UNROLL
    for (int i = 0; i < 8; i++) best = beats(x[i], best) ? x[i] : best;
    KV_UNROLL
    for (u32 mask = 1; mask < BLOCK_TEAM; mask *= 2) {
        const float other = shuffle_xor(thread, best, mask);
        const float earlier = thread.index() & mask ? other : best;
        const float later = thread.index() & mask ? best : other;
        best = beats(later, earlier) ? later : earlier;
    }
    return best;
}

// The block's greatest `measure`, where a zero's sign doesn't matter.
template <class Measure>
KV_INLINE float greatest(const Thread& thread, const float (&x)[8], Measure measure) {
    float best = measure(x[0]);
    KV_UNROLL
    for (int i = 1; i < 8; i++) best = larger(best, measure(x[i]));
    KV_UNROLL
    for (u32 mask = 1; mask < BLOCK_TEAM; mask *= 2) {
        best = larger(best, shuffle_xor(thread, best, mask));
    }
    return best;
}

KV_INLINE float signed_peak(const Thread& thread, const float (&x)[8]) {
    return first_best(thread, x, 0.0f,
                      [](float a, float b) { return magnitude(a) > magnitude(b); });
}

KV_INLINE float reciprocal_or_zero(float d) { return d == 0.0f ? 0.0f : 1.0f / d; }

KV_INLINE u32 capped(u32 code, u32 largest) { return code < largest ? code : largest; }

// Byte `i` less `origin`. Beside 2^23 the lowest byte of a float counts in units, and putting it
// there is quicker than a conversion.
KV_INLINE float byte_less(u32 word, int i, float origin) {
    return as_float(pick_bytes(word, as_bits(0x1p23f), 0x7440 + i)) - (0x1p23f + origin);
}

// `quantise` gives a thread's eight codes, each in a word's lowest byte, and returns the block's
// header. `value` decodes byte `i` of a word of four codes.
template <DType>
struct BlockCodec;

template <>
struct BlockCodec<Q8_0> {
    static KV_INLINE u32 quantise(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
        const float peak = greatest(thread, x, [](float value) { return magnitude(value); });
        const float d = peak / 127.0f, r = reciprocal_or_zero(d);
        KV_UNROLL
        for (int i = 0; i < 8; i++) {
            // The lowest bit moves ties away from zero, and nothing else past one. The sum then
            // rounds to a whole number, whose lowest byte is in two's complement.
            codes[i] = as_bits(as_float(as_bits(x[i] * r) | 1) + 0x1.8p23f);
        }
        return pack_f16(d, 0.0f);
    }

    static KV_INLINE float value(u32 header, u32 codes, int i) {
        // Flipping its sign bit adds 128 to a signed byte.
        return from_f16(header) * byte_less(codes ^ 0x80808080, i, 128);
    }
};

// The middle code stands for 0, and code 0 for the element of largest magnitude.
template <int BITS>
struct Centred {
    static constexpr float MIDDLE = 1 << (BITS - 1);

    static KV_INLINE u32 quantise(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
        const float d = signed_peak(thread, x) * (-1.0f / MIDDLE), r = reciprocal_or_zero(d);
        KV_UNROLL
        for (int i = 0; i < 8; i++) {
            codes[i] = capped(round_to_zero(x[i] * r + (MIDDLE + 0.5f)), (1 << BITS) - 1);
        }
        return pack_f16(d, 0.0f);
    }

    static KV_INLINE float value(u32 header, u32 codes, int i) {
        return from_f16(header) * byte_less(codes, i, MIDDLE);
    }
};

// The codes go evenly from the least element to the greatest.
template <int BITS>
struct Range {
    static KV_INLINE u32 quantise(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
        const float lo = first_best(thread, x, x[0], [](float a, float b) { return a < b; });
        const float hi = greatest(thread, x, [](float value) { return value; });
        // Among zeros, `hi` may be one whose sign differs from the first's.
        const float d = magnitude(hi - lo) / float((1 << BITS) - 1), r = reciprocal_or_zero(d);
        // No finite product is half a step past the largest code, so none needs capping.
        KV_UNROLL
        for (int i = 0; i < 8; i++) codes[i] = round_to_zero((x[i] - lo) * r + 0.5f);
        return pack_f16(d, lo);
    }

    static KV_INLINE float value(u32 header, u32 codes, int i) {
        // The product is exact, so it may be fused.
        return multiply_add(from_f16(header), byte_less(codes, i, 0), from_f16(header >> 16));
    }
};

template <>
struct BlockCodec<Q4_0> : Centred<4> {};
template <>
struct BlockCodec<Q5_0> : Centred<5> {};
template <>
struct BlockCodec<Q4_1> : Range<4> {};
template <>
struct BlockCodec<Q5_1> : Range<5> {};

// iq4_nl's levels, and the code nearest to each half-integer step from -128 on. Midpoints between
// levels are such steps, so the look-up is exact.
struct Levels {
    float value[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    u8 nearest[512] = {};

    constexpr Levels() {
        for (int step = 0, code = 0; step < 512; step++) {
            if (code < 15 && float(step - 256) >= value[code] + value[code + 1]) code++;
            nearest[step] = u8(code);
        }
    }

    // Four levels from `first` on, plus 128, a byte each.
    constexpr u32 word(int first) const {
        u32 bytes = 0;
        for (int i = 0; i < 4; i++) bytes |= u32(value[first + i] + 128) << (8 * i);
        return bytes;
    }
};
KV_TABLE Levels LEVELS;

template <>
struct BlockCodec<IQ4_NL> {
    static KV_INLINE u32 quantise(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
        const float peak = signed_peak(thread, x), r = reciprocal_or_zero(peak / -127.0f);
        const bool negligible = magnitude(peak) < 1e-15f;
        float cross = 0.0f, square = 0.0f;
        KV_UNROLL
        for (int i = 0; i < 8; i++) {
            const u32 code = LEVELS.nearest[(u32(round_down(x[i] * r * 2.0f)) + 256) % 512];
            const float level = LEVELS.value[code], weighted = x[i] * x[i] * level;
            cross = multiply_add(weighted, x[i], cross);
            square = multiply_add(weighted, level, square);
            codes[i] = negligible ? 0 : code;
        }
        const float scale = subgroup_fold(thread, cross, BLOCK_TEAM, Sum{}) /
                            subgroup_fold(thread, square, BLOCK_TEAM, Sum{});
        return negligible ? 0 : pack_f16(scale, 0.0f);
    }

    // The levels fit in four registers, so decoding looks nothing up in memory. The low three bits
    // of each code pick from either half of them, and its fourth bit picks the half.
    // It gives those of the four lowest nibbles, plus 128.
    static KV_INLINE u32 levels_of(u32 nibbles) {
        constexpr u32 A = Levels().word(0), B = Levels().word(4);
        constexpr u32 C = Levels().word(8), D = Levels().word(12);
        const u32 lower = pick_bytes(A, B, nibbles & 0x7777),
                  upper = pick_bytes(C, D, nibbles & 0x7777);
        return pick_bytes(lower, upper, 0x3210 | (nibbles >> 1 & 0x4444));
    }

    static KV_INLINE float value(u32 header, u32 codes, int i) {
        const u32 nibbles = pick_bytes(codes | codes >> 4, 0, 0x20);
        return from_f16(header) * byte_less(levels_of(nibbles), i, 128);
    }
};

template <>
struct BlockCodec<E2M1> {
    // The levels are 1/2 apart up to 2, 1 apart up to 4, and then 2. So a code is the least of
    // three lines and 7, and beside 2^23 each line rounds to even as it is computed.
    static KV_INLINE u32 quantise(const Thread&, const float (&x)[8], u32 (&codes)[8]) {
        KV_UNROLL
        for (int i = 0; i < 8; i++) {
            const float y = magnitude(x[i]);
            const float low = smaller(multiply_add(y, 2.0f, 0x1p23f), y + (0x1p23f + 2));
            const float high = smaller(multiply_add(y, 0.5f, 0x1p23f + 4), 0x1p23f + 7);
            // As integers, the negative numbers lie below every NaN.
            const bool is_negative = i32(as_bits(x[i])) <= i32(0xff800000);
            codes[i] = as_bits(smaller(low, high)) - as_bits(0x1p23f) + (is_negative ? 8 : 0);
        }
        return 0;
    }

    // `codes` holds nibbles. With three more bits of exponent, one is an f16 that is 2^14 too
    // small.
    static KV_INLINE float value(u32, u32 codes, int i) {
        return from_f16(i32(codes << (28 - 4 * i)) >> 19 & 0x8e00) * 0x1p14f;
    }
};

}  // namespace kvrope
