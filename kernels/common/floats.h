// The dtypes that are stored element by element, to and from f32.
#pragma once

#include "types.h"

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

KV_INLINE u32 pack_fp8(DType dtype, float low, float high) {
    return to_fp8(dtype, low) | to_fp8(dtype, high) << 8;
}
#endif

// Both are f16 with fewer mantissa bits, e4m3 once its exponent is moved and rebiased.
KV_INLINE float from_fp8(DType dtype, u32 code) {
    if (dtype == F8E5M2) return from_f16(code << 8);
    const u32 unsigned_code = code & 0x7f;
    return from_f16(unsigned_code == 0x7f ? 0x7fff : (code + (code & 0x80)) << 7) * 256.0f;
}

// The bits of element `i`.
KV_INLINE u32 element(DType dtype, const Stored& stored, int i) {
    const u32 bytes = element_bytes(dtype);
    if (bytes == 4) return stored.word[i];
    if (bytes == 2) return stored.word[i / 2] >> (i % 2 * 16) & 0xffff;
    return stored.word[i / 4] >> (i % 4 * 8) & 0xff;
}

KV_INLINE float decode_element(DType dtype, u32 bits, float scale) {
    if (dtype == F16) return from_f16(bits);
    if (dtype == BF16) return as_float(bits << 16);
    if (dtype == F8E4M3 || dtype == F8E5M2) return from_fp8(dtype, bits) * scale;
    return dtype == I32 ? float(i32(bits)) : as_float(bits);
}

// Two elements of one or two bytes each.
KV_INLINE u32 encode_pair(DType dtype, float low, float high, float reciprocal) {
    if (dtype == F16) return pack_f16(low, high);
    if (dtype == BF16) return pack_bf16(low, high);
    if (dtype == BITS16) return as_bits(low) | as_bits(high) << 16;
    if (dtype == BITS8) return as_bits(low) | as_bits(high) << 8;
    return pack_fp8(dtype, low * reciprocal, high * reciprocal);
}

template <int V>
KV_INLINE Stored encode_elements(DType dtype, const float (&x)[V], float reciprocal) {
    Stored stored = {};
    if (element_bytes(dtype) == 4) {
        KV_UNROLL
        for (int i = 0; i < V; i++)
            stored.word[i] = dtype == I32 ? round_to_zero(x[i]) : as_bits(x[i]);
        return stored;
    }
    KV_UNROLL
    for (int i = 0; i < V; i += 2) {
        const u32 pair = encode_pair(dtype, x[i], V > 1 ? x[(i + 1) % V] : 0.0f, reciprocal);
        if (element_bytes(dtype) == 2) {
            stored.word[i / 2] = pair;
        } else {
            stored.word[i / 4] |= pair << (i % 4 * 8);
        }
    }
    return stored;
}

}  // namespace kvrope
