// Scales in a tensor, and the arithmetic of docs/formats.md. An operand that has neither leaves its
// constant scale to its codec.
#pragma once

#include "access/chunk.h"
#include "access/token.h"

namespace kvrope {

constexpr bool is_scaled(Coding coding) { return coding.scales != ABSENT || coding.rule != 0; }
constexpr bool is_static(Coding coding) { return coding.scales != ABSENT && coding.group == 0; }

// The address of a token's first scale. `row` is 0 for a direct operand.
KV_INLINE u64 first_scale(Coding coding, const ScalesArgs& scales, const Token& token,
                          const Rows& rows, i64 row) {
    if (coding.group == 0) return scales.address;
    return scales.address + token.batch * scales.batch + token.index * scales.token +
           row * scales.row + divide(u32(row), rows.page_size) * scales.page_gap;
}

KV_INLINE u64 scale_offset(Coding coding, const ScalesArgs& scales, u32 head, u32 column) {
    return head * scales.head + (coding.group == 0 ? 0 : column / coding.group * scales.group);
}

KV_INLINE u32 load_scale(Coding coding, u64 address) {
    return coding.scales == F32 ? *global<const u32>(address) : *global<const u8>(address);
}

KV_INLINE void store_scale(Coding coding, u64 address, u32 bits) {
    coding.scales == F32 ? store_bytes<4>(address, {{bits}}) : store_bytes<1>(address, {{bits}});
}

// What a code is multiplied by, given the bits of its scale and the layout's `constant`.
KV_INLINE float scale_from(Coding coding, u32 bits, float constant) {
    if (coding.scales == ABSENT) return constant;
    if (coding.scales == F8E4M3) return ElementCodec<F8E4M3>::decode(bits) * constant;
    return as_float(coding.scales == U8 ? bits << 23 : bits) * constant;
}

// The bits of a group's scale.
KV_INLINE u32 scale_for(Coding coding, const ScalesArgs& scales, float peak) {
    peak = larger(peak, scales.least_peak);
    // A power of two changes no rounding, and keeps a tiny peak within the reach of `quotient`.
    const bool is_tiny = peak < 0x1p-100f;
    const float lifted =
        quotient(is_tiny ? peak * 0x1p64f : peak, scales.range, scales.inverse_range);
    const float least = larger(is_tiny ? lifted * 0x1p-64f : lifted, scales.least_scale);
    // Any bit of the mantissa carries into the exponent.
    const u32 power = (as_bits(least) + 0x7fffff) & 0x7f800000;
    const u32 bits = coding.rule & POWERS_OF_TWO ? power : as_bits(least);
    if (coding.scales == F8E4M3) return pack_e4m3(as_float(bits), 0.0f);
    return coding.scales == U8 ? bits >> 23 : bits;
}

KV_INLINE float rounded_first(Coding coding, float x) {
    if (coding.rule & BY_WAY_OF_F16) return from_f16(pack_f16(x, 0.0f));
    return coding.rule & BY_WAY_OF_BF16 ? as_float(pack_bf16(0.0f, x)) : x;
}

// Rounding keeps the order of magnitudes, so it can follow their maximum.
template <int V>
KV_INLINE float peak_of(Coding coding, const float (&x)[V]) {
    float peak = 0.0f;
    KV_UNROLL
    for (int i = 0; i < V; i++) peak = larger(peak, magnitude(x[i]));
    return rounded_first(coding, peak);
}

template <int V>
KV_INLINE Stored encode_scaled(const Thread& thread, DType dtype, Coding coding,
                               const float (&x)[V], float scale) {
    const bool divides = coding.rule & DIVIDES;
    // The reciprocal of a subnormal can be infinite, which would turn zeros into NaN.
    const float reciprocal = magnitude(scale) < 0x1p-126f ? 0.0f : reciprocal_of(scale);
    float y[V];
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        y[i] = rounded_first(coding, x[i]);
        if (divides) y[i] = quotient(y[i], scale, reciprocal);
    }
    return encode(thread, dtype, y, divides ? 1.0f : reciprocal);
}

}  // namespace kvrope
