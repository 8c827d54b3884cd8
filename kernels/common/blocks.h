// ggml's block types. Four neighbouring threads quantise a block, eight elements each. Every step
// is one correctly rounded f32 operation, so that the bytes are ggml's.
#pragma once

#include "floats.h"
#include "team.h"

namespace kvrope {

constexpr u32 BLOCK_TEAM = 4;

constexpr bool has_minimum(DType dtype) { return dtype == Q4_1 || dtype == Q5_1; }
constexpr bool has_fifth_bit(DType dtype) { return dtype == Q5_0 || dtype == Q5_1; }
constexpr u32 largest_code(DType dtype) { return has_fifth_bit(dtype) ? 31 : 15; }
constexpr float zero_code(DType dtype) { return has_fifth_bit(dtype) ? 16.0f : 8.0f; }

// A block is: scale, minimum?, fifth bits?, codes.
constexpr u32 fifth_bits_at(DType dtype) { return has_minimum(dtype) ? 4 : 2; }
constexpr u32 codes_at(DType dtype) {
    return fifth_bits_at(dtype) + (has_fifth_bit(dtype) ? 4 : 0);
}
constexpr u32 block_bytes(DType dtype) { return codes_at(dtype) + (dtype == Q8_0 ? 32 : 16); }

// The words of a `Stored` that holds part of a block.
enum { CODES = 0, HEADER = 2, FIFTH_BITS = 3 };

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
};
KV_TABLE Levels LEVELS;

// Reads the `V` elements from `first` on, a multiple of `V`.
template <int V>
KV_INLINE Stored load_block_part(DType dtype, u64 block, u32 first) {
    Stored stored = {};
    const u64 codes = block + codes_at(dtype) + (dtype == Q8_0 ? first : first % 16);
    if (V == 1) stored.word[CODES] = *global<const u8>(codes);
    KV_UNROLL
    for (int i = 0; i < V / 2; i++) {
        stored.word[CODES + i / 2] |= u32(global<const u16>(codes)[i]) << (i % 2 * 16);
    }
    stored.word[HEADER] = *global<const u16>(block);
    if (has_minimum(dtype)) stored.word[HEADER] |= u32(global<const u16>(block)[1]) << 16;
    if (has_fifth_bit(dtype)) {
        stored.word[FIFTH_BITS] = *global<const u8>(block + fifth_bits_at(dtype) + first / 8);
    }
    return stored;
}

// Element `i` of a part that starts at `first`.
KV_INLINE float dequantise(DType dtype, const Stored& stored, u32 first, int i) {
    const float d = from_f16(stored.word[HEADER]);
    const u32 word = stored.word[CODES + i / 4];
    if (dtype == Q8_0) return d * float(i8(word >> (i % 4 * 8)));
    u32 code = word >> (first / 16 * 4) >> (i % 4 * 8) & 15;
    if (dtype == IQ4_NL) return d * LEVELS.value[code];
    if (has_fifth_bit(dtype)) code |= (stored.word[FIFTH_BITS] >> (first % 8) >> i & 1) << 4;
    if (has_minimum(dtype)) return d * float(code) + from_f16(stored.word[HEADER] >> 16);
    return d * (float(code) - zero_code(dtype));
}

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

// Each of these gives the eight codes, and returns the block's header.

KV_INLINE u32 quantise_bytes(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
    const float peak = greatest(thread, x, [](float value) { return magnitude(value); });
    const float d = peak / 127.0f, r = reciprocal_or_zero(d);
    KV_UNROLL
    for (int i = 0; i < 8; i++) {
        // Adding the float just under a half, then truncating, rounds halves away from zero.
        const float nudge = as_float(0x3effffffu | (as_bits(x[i]) & SIGN));
        codes[i] = round_to_zero(x[i] * r + nudge) & 0xff;
    }
    return pack_f16(d, 0.0f);
}

KV_INLINE u32 quantise_centred(const Thread& thread, DType dtype, const float (&x)[8],
                               u32 (&codes)[8]) {
    const float d = signed_peak(thread, x) * (-1.0f / zero_code(dtype)), r = reciprocal_or_zero(d);
    KV_UNROLL
    for (int i = 0; i < 8; i++) {
        codes[i] = capped(round_to_zero(x[i] * r + (zero_code(dtype) + 0.5f)), largest_code(dtype));
    }
    return pack_f16(d, 0.0f);
}

KV_INLINE u32 quantise_range(const Thread& thread, DType dtype, const float (&x)[8],
                             u32 (&codes)[8]) {
    const float lo = first_best(thread, x, x[0], [](float a, float b) { return a < b; });
    const float hi = greatest(thread, x, [](float value) { return value; });
    // Among zeros, `hi` may be one whose sign differs from the first's.
    const float d = magnitude(hi - lo) / float(largest_code(dtype)), r = reciprocal_or_zero(d);
    // No finite product is half a step past the largest code, so none needs capping.
    KV_UNROLL
    for (int i = 0; i < 8; i++) codes[i] = round_to_zero((x[i] - lo) * r + 0.5f);
    return pack_f16(d, lo);
}

KV_INLINE u32 quantise_levels(const Thread& thread, const float (&x)[8], u32 (&codes)[8]) {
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
    const float scale =
        subgroup_sum(thread, cross, BLOCK_TEAM) / subgroup_sum(thread, square, BLOCK_TEAM);
    return negligible ? 0 : pack_f16(scale, 0.0f);
}

// Every thread of the sub-group must call this. It returns the bytes that `put_block_part` stores.
KV_INLINE Stored quantise(const Thread& thread, DType dtype, const float (&x)[8]) {
    Stored stored = {};
    u32 codes[8];
    stored.word[HEADER] = dtype == Q8_0        ? quantise_bytes(thread, x, codes)
                          : dtype == IQ4_NL    ? quantise_levels(thread, x, codes)
                          : has_minimum(dtype) ? quantise_range(thread, dtype, x, codes)
                                               : quantise_centred(thread, dtype, x, codes);
    u32 low = codes[0] + (codes[1] << 8) + (codes[2] << 16) + (codes[3] << 24);
    u32 high = codes[4] + (codes[5] << 8) + (codes[6] << 16) + (codes[7] << 24);
    if (has_fifth_bit(dtype)) {
        // The product gathers bits 0, 8, 16, 24 and then 4, 12, 20, 28 in its top byte.
        stored.word[FIFTH_BITS] =
            ((low >> 4 & 0x01010101) | (high & 0x10101010)) * 0x01020408 >> 24;
        low &= 0x0f0f0f0f;
        high &= 0x0f0f0f0f;
    }
    if (dtype != Q8_0) {
        // Codes j and j + 16 share a byte, so threads two apart swap a word and keep one each.
        const bool upper = thread.index() & 2;
        const u32 other = thread.shuffle_xor(upper ? low : high, 2);
        low = upper ? other | high << 4 : low | other << 4;
    }
    stored.word[CODES] = low;
    stored.word[CODES + 1] = high;
    return stored;
}

// Blocks are only aligned to two bytes.
KV_INLINE void put_block_part(const Thread& thread, DType dtype, const Stored& stored, u16* block) {
    const u32 part = thread.index() % BLOCK_TEAM;
    u16* codes =
        block + codes_at(dtype) / 2 + (dtype == Q8_0 ? part * 4 : part % 2 * 4 + (part & 2));
    KV_UNROLL
    for (int i = 0; i < 4; i++) {
        if (i < 2 || dtype == Q8_0) codes[i] = u16(stored.word[CODES + i / 2] >> (i % 2 * 16));
    }
    if (part < fifth_bits_at(dtype) / 2) block[part] = u16(stored.word[HEADER] >> (part * 16));
    if (has_fifth_bit(dtype)) {
        reinterpret_cast<u8*>(block)[fifth_bits_at(dtype) + part] = u8(stored.word[FIFTH_BITS]);
    }
}

}  // namespace kvrope
