// The arithmetic of the stages: the norm, angles, the scale by position and the Hadamard transform.
#pragma once

#include "access/chunk.h"
#include "access/team.h"
#include "access/token.h"

namespace kvrope {

// The squares of a tiny head underflow, which shows only with an eps that is as tiny. Such a head
// is multiplied by `lift_for` its sum of squares, and eps by that twice, which the norm doesn't
// notice.
constexpr float TINY_EPS = 0x1p-100f;
KV_INLINE float lift_for(float squares) { return squares < 0x1p-80f ? 0x1p90f : 1.0f; }

// A pair's turns per position as a 64-bit fraction. The two lowest bits hold its position axis.
struct Step {
    u32 low;
    u32 high;
};

// A pair's cosine and sine, times the magnitude.
struct Angle {
    float cosine;
    float sine;
};

KV_INLINE i32 position_for(Step step, const i32 (&positions)[4], bool sections) {
    if (!sections) return positions[0];
    const i32 even = step.low & 2 ? positions[2] : positions[0];
    const i32 odd = step.low & 2 ? positions[3] : positions[1];
    return step.low & 1 ? odd : even;
}

// The wrapping product of position and step is the exact phase, so the angle's error is that of one
// f32 near pi at every position.
KV_INLINE Angle angle_of(Step step, const i32 (&positions)[4], bool sections, float magnitude) {
    const i32 position = position_for(step, positions, sections);
    if (sections) step.low &= ~3u;
    // A mask, since the compiler turns a choice into two copies of all the angles' code.
    const u32 borrow = step.low & u32(position >> 31);
    const u32 phase = multiply_high(position, step.low) + position * step.high - borrow;
    constexpr float RADIANS_PER_UNIT = 6.283185307179586 / 4294967296.0;
    Angle angle;
    sine_cosine(float(i32(phase)) * RADIANS_PER_UNIT, angle.sine, angle.cosine);
    return {angle.cosine * magnitude, angle.sine * magnitude};
}

// From the caller's table.
KV_INLINE Angle given_angle(const HeadsArgs& args, DType dtype, i32 position, u32 pair) {
    const u64 stride = args.extras.cos_sin.element,
              cosine = cos_sin_row(args, position) + pair * stride;
    return {
        load_value(dtype, cosine, 0, 1.0f),
        load_value(dtype, cosine + args.pairs * stride, 0, 1.0f) * args.extras.cos_sin.sine_sign};
}

KV_INLINE float position_scale(const LaneExtras& extras, i32 position) {
    const u32 periods = (u32(position < 0 ? 0 : position) + extras.shift) / extras.period;
    return multiply_add(extras.beta, logarithm(float(periods) + 1.0f), 1.0f);
}

// One element of a rotated pair. The first of a pair passes its partner negated.
KV_INLINE float rotated(float own, float partner, Angle angle) {
    return multiply_add(own, angle.cosine, partner * angle.sine);
}

KV_INLINE void rotate_pair(float& a, float& b, Angle angle) {
    const float first = rotated(a, -b, angle);
    b = rotated(b, a, angle);
    a = first;
}

KV_INLINE void butterfly(float& a, float& b) {
    const float sum = a + b;
    b = a - b;
    a = sum;
}

// 1 / sqrt(n) for a power of two, in a form that folds to a constant.
constexpr float hadamard_scale(u32 n) {
    float scale = n & 0xaaaa ? 0.70710678f : 1.0f;
    KV_UNROLL
    for (u32 power = 4; power <= 1024; power *= 4) scale *= n >= power ? 0.5f : 1.0f;
    return scale;
}

// Transforms runs of `n` elements, where neighbouring threads hold neighbouring chunks: first
// within a chunk's registers, then between threads.
template <int N, int V>
KV_INLINE void hadamard(const Thread& thread, u32 threads, float (&x)[N][V], u32 n, float scale) {
    KV_UNROLL
    for (int i = 0; i < N * V; i++) x[i / V][i % V] *= scale;
    KV_UNROLL
    for (u32 distance = 1; distance < V; distance *= 2) {
        // A `break` would keep the loop rolled, and `x` in memory, where `n` is no constant.
        if (distance >= n) continue;
        KV_UNROLL
        for (int i = 0; i < N * V; i++) {
            if (!(i & distance)) butterfly(x[i / V][i % V], x[i / V][i % V | distance]);
        }
    }
    for (u32 mask = 1; mask < n / V; mask *= 2) {
        float other[N][V];
        exchange_xor(thread, threads, mask, x, other);
        const float sign = thread.index() & mask ? -1.0f : 1.0f;
        KV_UNROLL
        for (int i = 0; i < N * V; i++) {
            x[i / V][i % V] = multiply_add(x[i / V][i % V], sign, other[i / V][i % V]);
        }
    }
}

}  // namespace kvrope
