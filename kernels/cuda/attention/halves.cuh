// Codes as 16-bit floats, two at a time, and exactly. Scales are left out: they go onto the scores
// and the weights, which costs less and keeps f16's range out of the way.
//
// Codes are loaded in units of 16 bits, since that is all that a block is aligned to. A unit holds
// 1, 2 or 4 elements, and a word holds two units. Pair i of a word is element i of both units.
#pragma once

#include "attention/instructions.cuh"
#include "format/blocks.h"

namespace kvrope {

constexpr u32 BOTH = 0x00010001;

// The last bit of 1,024 in f16 is worth 1, so a small number can be put there as it is.
constexpr u32 HALF_1024 = 0x6400;

constexpr u32 elements_a_unit(DType dtype) {
    return code_bits(dtype) < 8 ? 4 : 16 / code_bits(dtype);
}

// Which element of a head is number `i` of unit `unit`. Eight units in a row make a chunk.
constexpr u32 element_at(DType dtype, u32 chunk, u32 unit, u32 i) {
    if (has_nibbles(dtype) && !is_bare(dtype)) return chunk * BLOCK + 2 * unit + i / 2 + i % 2 * 16;
    return (chunk * 8 + unit) * elements_a_unit(dtype) + i;
}

// Each unit's low and high byte, less `origin`.
KV_INLINE void bytes_as_halves(u32 word, u32 origin, u32& low, u32& high) {
    low = subtract_halves(pick_bytes(word, HALF_1024, 0x5250), (HALF_1024 + origin) * BOTH);
    high = subtract_halves(pick_bytes(word, HALF_1024, 0x5351), (HALF_1024 + origin) * BOTH);
}

// The same for bytes that are the upper half of an f16.
KV_INLINE void bytes_as_upper_halves(u32 word, u32& low, u32& high) {
    low = pick_bytes(word, 0, 0x2404);
    high = pick_bytes(word, 0, 0x3414);
}

// `decode` gives a word's pairs, which are the codes' values divided by `FACTOR`. Codes of five
// bits also get their fifth ones, where their lower four would be if those were cut from whole
// bytes.
template <DType>
struct HalfCodec;

struct Halves {
    static constexpr float FACTOR = 1.0f;
    static KV_INLINE void decode(u32 word, u32 (&pairs)[1]) { pairs[0] = word; }
};

template <>
struct HalfCodec<F16> : Halves {};
template <>
struct HalfCodec<BF16> : Halves {};

template <>
struct HalfCodec<F8E5M2> : Halves {
    static KV_INLINE void decode(u32 word, u32 (&pairs)[2]) {
        bytes_as_upper_halves(word, pairs[0], pairs[1]);
    }
};

// The exponent gains a leading zero, and its bias goes from 7 to 15.
template <>
struct HalfCodec<F8E4M3> {
    static constexpr float FACTOR = 0x1p8f;
    static KV_INLINE void decode(u32 word, u32 (&pairs)[2]) {
        pairs[0] = masked_into(word << 7, 0x3f80 * BOTH, word << 8 & 0x8000 * BOTH);
        pairs[1] = masked_into(word >> 1, 0x3f80 * BOTH, word & 0x8000 * BOTH);
    }
};

// Flipping its sign bit adds 128 to a signed byte.
struct SignedBytes : Halves {
    static KV_INLINE void decode(u32 word, u32 (&pairs)[2]) {
        bytes_as_halves(word ^ 0x80808080, 128, pairs[0], pairs[1]);
    }
};

template <>
struct HalfCodec<I8> : SignedBytes {};
template <>
struct HalfCodec<Q8_0> : SignedBytes {};

// An upper nibble needs no shift, since bit 4 is worth 1 in 64.
template <u32 ORIGIN>
struct Nibbles : Halves {
    static KV_INLINE void decode(u32 word, u32 (&pairs)[4]) {
        constexpr u32 HALF_64 = 0x5400;
        KV_UNROLL
        for (int i = 0; i < 4; i++) {
            const u32 place = i % 2 * 4, base = i % 2 ? HALF_64 : HALF_1024;
            const u32 lifted = masked_into(word >> i / 2 * 8, (15 << place) * BOTH, base * BOTH);
            pairs[i] = subtract_halves(lifted, (base + (ORIGIN << place)) * BOTH);
        }
    }
};

template <>
struct HalfCodec<Q4_0> : Nibbles<8> {};
template <>
struct HalfCodec<Q4_1> : Nibbles<0> {};

// `fifth_bits[n]` starts, in each half, with those of the unit's two lower or two upper nibbles.
template <u32 ORIGIN>
struct FiveBits : Halves {
    static KV_INLINE void decode(u32 word, const u32 (&fifth_bits)[2], u32 (&pairs)[4]) {
        KV_UNROLL
        for (int n = 0; n < 2; n++) {
            // The product puts bit 0 at place 4, and bit 1 at place 12.
            const u32 fifths = (fifth_bits[n] & 3 * BOTH) * 0x0810 & 0x10101010;
            bytes_as_halves(masked_into(word >> 4 * n, 0x0f0f0f0f, fifths), ORIGIN, pairs[n],
                            pairs[n + 2]);
        }
    }
};

template <>
struct HalfCodec<Q5_0> : FiveBits<16> {};
template <>
struct HalfCodec<Q5_1> : FiveBits<0> {};

template <>
struct HalfCodec<IQ4_NL> : Halves {
    static KV_INLINE void decode(u32 word, u32 (&pairs)[4]) {
        const u32 by_byte = pick_bytes(word, 0, 0x3120);
        bytes_as_halves(BlockCodec<IQ4_NL>::levels_of(by_byte), 128, pairs[0], pairs[1]);
        bytes_as_halves(BlockCodec<IQ4_NL>::levels_of(by_byte >> 16), 128, pairs[2], pairs[3]);
    }
};

// The exponent gains three leading zeros, and its bias goes from 1 to 15.
template <>
struct HalfCodec<E2M1> {
    static constexpr float FACTOR = 0x1p14f;
    static KV_INLINE void decode(u32 word, u32 (&pairs)[4]) {
        const u32 lower = masked_into(word << 1, 0x0e0e0e0e, word << 4 & 0x80808080);
        const u32 upper = masked_into(word >> 3, 0x0e0e0e0e, word & 0x80808080);
        bytes_as_upper_halves(lower, pairs[0], pairs[2]);
        bytes_as_upper_halves(upper, pairs[1], pairs[3]);
    }
};

}  // namespace kvrope
