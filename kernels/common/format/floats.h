// The dtypes that are stored element by element, to and from f32.
#pragma once

#include "format/formats.h"

namespace kvrope {

constexpr u32 SIGN = 0x80000000u;

// Drops the low `count` bits, to nearest with ties to even.
KV_INLINE u32 round_off(u32 bits, u32 count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

#if !KV_NATIVE_BF16
KV_INLINE u32 to_bf16(float value) {
    return value != value ? 0x7fff : round_off(as_bits(value), 16);
}

KV_INLINE u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
#endif

#if !KV_NATIVE_FP8
KV_INLINE u32 to_fp8(DType dtype, float value) {
    const u32 dropped = dtype == F8E4M3 ? 20 : 21;
    const u32 least_normal = (dtype == F8E4M3 ? 127 - 6 : 127 - 14) << 23;
    const float largest = dtype == F8E4M3 ? 448.0f : 57344.0f;
    const float clamped = magnitude(value) < largest ? magnitude(value) : largest;
    // The last bit of this float is worth one subnormal step, so adding it does the rounding.
    const u32 anchor = least_normal + (dropped << 23);
    const u32 code = as_bits(clamped) < least_normal
                         ? as_bits(clamped + as_float(anchor)) - anchor
                         : round_off(as_bits(clamped) - least_normal + (1u << 23), dropped);
    return value != value ? 0x7f : code | (as_bits(value) & SIGN) >> 24;
}

KV_INLINE u32 pack_e4m3(float low, float high) {
    return to_fp8(F8E4M3, low) | to_fp8(F8E4M3, high) << 8;
}

// Adding the sign to itself moves it up a bit, which leaves room for f16's fifth exponent bit. The
// biases are 7 and 15, so that f16 is 2^8 times too small.
KV_INLINE float from_e4m3(u32 code) {
    return from_f16((code & 0x7f) == 0x7f ? 0x7fff : (code + (code & 0x80)) << 7) * 256.0f;
}

KV_INLINE u32 pack_e5m2(float low, float high) {
    return to_fp8(F8E5M2, low) | to_fp8(F8E5M2, high) << 8;
}
#endif

// `decode` takes an element's bits. `encode` gives them: for one element of four bytes, or for two
// narrower ones, since hardware converts those in pairs.
template <DType>
struct ElementCodec;

template <>
struct ElementCodec<F32> {
    static KV_INLINE float decode(u32 bits) { return as_float(bits); }
    static KV_INLINE u32 encode(float x) { return as_bits(x); }
};

template <>
struct ElementCodec<F16> {
    static KV_INLINE float decode(u32 bits) { return from_f16(bits); }
    static KV_INLINE u32 encode(float low, float high) { return pack_f16(low, high); }
};

template <>
struct ElementCodec<BF16> {
    static KV_INLINE float decode(u32 bits) { return as_float(bits << 16); }
    static KV_INLINE u32 encode(float low, float high) { return pack_bf16(low, high); }
};

template <>
struct ElementCodec<F8E4M3> {
    static KV_INLINE float decode(u32 code) { return from_e4m3(code); }
    static KV_INLINE u32 encode(float low, float high) { return pack_e4m3(low, high); }
};

template <>
struct ElementCodec<F8E5M2> {
    // It is the upper byte of an f16.
    static KV_INLINE float decode(u32 code) { return from_f16(code << 8); }
    static KV_INLINE u32 encode(float low, float high) { return pack_e5m2(low, high); }
};

template <>
struct ElementCodec<I32> {
    static KV_INLINE float decode(u32 bits) { return float(i32(bits)); }
    static KV_INLINE u32 encode(float x) { return round_to_zero(x); }
};

template <>
struct ElementCodec<I8> {
    static KV_INLINE float decode(u32 code) { return float(i8(code)); }
    static KV_INLINE u32 encode(float low, float high) { return code(low) | code(high) << 8; }
    static KV_INLINE u32 code(float x) {
        const i32 whole = round_to_zero(x + as_float(as_bits(0.5f) | (as_bits(x) & SIGN)));
        return (whole < -128 ? -128 : whole > 127 ? 127 : whole) & 0xff;
    }
};

// The "value" of an element that only moves is a float that merely carries its bits.
template <int BITS>
struct Carried : ElementCodec<F32> {
    static KV_INLINE u32 encode(float low, float high) {
        return as_bits(low) | as_bits(high) << BITS;
    }
};

template <>
struct ElementCodec<U8> : Carried<8> {};
template <>
struct ElementCodec<U16> : Carried<16> {};
template <>
struct ElementCodec<U32> : ElementCodec<F32> {};

// The bits of element `i`.
KV_INLINE u32 element(DType dtype, const Stored& stored, int i) {
    const u32 bytes = block_bytes(dtype);
    if (bytes == 4) return stored.word[i];
    if (bytes == 2) return stored.word[i / 2] >> (i % 2 * 16) & 0xffff;
    return stored.word[i / 4] >> (i % 4 * 8) & 0xff;
}

template <DType DTYPE, int V>
KV_INLINE void decode_with(ElementCodec<DTYPE> codec, const Stored& stored, float scale,
                           float (&x)[V]) {
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        x[i] = codec.decode(element(DTYPE, stored, i));
        if (takes_scale(DTYPE)) x[i] *= scale;
    }
}

template <DType DTYPE, int V>
KV_INLINE void encode_with(ElementCodec<DTYPE> codec, const float (&x)[V], float reciprocal,
                           Stored& stored) {
    constexpr int BYTES = block_bytes(DTYPE);
    KV_UNROLL
    for (int i = 0; i < V; i += BYTES == 4 ? 1 : 2) {
        if constexpr (BYTES == 4) {
            stored.word[i] = codec.encode(x[i]);
        } else {
            const float low = x[i], high = V > 1 ? x[(i + 1) % V] : 0.0f;
            const u32 pair = takes_scale(DTYPE) ? codec.encode(low * reciprocal, high * reciprocal)
                                                : codec.encode(low, high);
            stored.word[i * BYTES / 4] |= pair << (i * BYTES % 4 * 8);
        }
    }
}

template <int V>
KV_INLINE void decode_elements(DType dtype, const Stored& stored, float scale, float (&x)[V]) {
    with_element_codec<ElementCodec>(
        dtype, [&](auto codec) KV_LAMBDA { decode_with(codec, stored, scale, x); });
}

template <int V>
KV_INLINE Stored encode_elements(DType dtype, const float (&x)[V], float reciprocal) {
    Stored stored = {};
    with_element_codec<ElementCodec>(
        dtype, [&](auto codec) KV_LAMBDA { encode_with(codec, x, reciprocal, stored); });
    return stored;
}

}  // namespace kvrope
