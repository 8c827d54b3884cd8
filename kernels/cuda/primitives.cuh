// What kernels/common needs of a vendor, for CUDA. Compiled with --fmad=false, so that only an
// explicit `multiply_add` fuses, and with IEEE division.
#pragma once

#include "types.h"

#define KV_INLINE __device__ __forceinline__
#define KV_LAMBDA
// For a condition on the spec: what a kernel doesn't use is then not compiled at all.
#define KV_IF if constexpr
#define KV_TABLE __device__ constexpr
#define KV_NATIVE_BF16 (__CUDA_ARCH__ >= 800)
// NVRTC 12.0 knows the fp8 conversions only from sm_90 on.
#define KV_NATIVE_FP8 \
    (__CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 ? 900 : 890))

namespace kvrope {

struct Thread {
    KV_INLINE u32 index() const { return threadIdx.x; }
    KV_INLINE u32 index_here() const { return index(); }
    KV_INLINE u32 group() const { return blockIdx.x; }
    KV_INLINE u32 subgroup_size() const { return 32; }
    KV_INLINE void sync_group() const { __syncthreads(); }
    KV_INLINE void sync_subgroup() const { __syncwarp(); }
    KV_INLINE u32 shuffle_xor(u32 value, u32 mask) const {
        return __shfl_xor_sync(~0u, value, mask);
    }

    // Aligned to 16 bytes, and as large as the planner asked for.
    KV_INLINE u32* shared() const {
        extern __shared__ Words<4> memory[];
        return memory->word;
    }

    // For a value that a whole sub-group has. The compiler then keeps one copy of what follows from
    // it.
    KV_INLINE u32 uniform(u32 value) const { return __shfl_sync(~0u, value, 0); }

    // With dependent launch, this kernel starts while the one before it still runs. Until this
    // returns it may touch no memory but the immutable table of steps.
    KV_INLINE void await_inputs() const {
#if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    }
};

// Without this, the next kernel starts when this one has finished.
KV_INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class T>
KV_INLINE T* global(u64 address) {
    // This emits nothing. NVRTC 13.0 can loop for ever over an address whose origin it can see.
    asm("" : "+l"(address));
    return static_cast<T*>(__cvta_global_to_generic(address));
}

// Spelled out, since the compiler often splits a store of computed words into four.
template <int WORDS>
KV_INLINE void store_words(u64 address, Words<WORDS> words) {
    const u32* w = words.word;
    if constexpr (WORDS == 4) {
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]),
                     "r"(w[1]), "r"(w[2]), "r"(w[3])
                     : "memory");
    } else if constexpr (WORDS == 2) {
        asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1])
                     : "memory");
    } else {
        *global<u32>(address) = w[0];
    }
}

// Brings a line into the cache that all kernels share, and so may come before `await_inputs`.
KV_INLINE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A thread here has registers enough to keep what it has loaded.
KV_INLINE void forget_loads() {}

KV_INLINE void raise_flag(u64 address) { *global<volatile u32>(address) = 1; }

KV_INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
KV_INLINE u32 as_bits(float value) { return __float_as_uint(value); }
KV_INLINE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
// Byte i of the result is the byte of `low` and `high` that nibble i of `choices` names, from 0
// to 7.
KV_INLINE u32 pick_bytes(u32 low, u32 high, u32 choices) { return __byte_perm(low, high, choices); }
KV_INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
KV_INLINE float magnitude(float value) { return fabsf(value); }
KV_INLINE float larger(float a, float b) { return fmaxf(a, b); }
KV_INLINE float smaller(float a, float b) { return fminf(a, b); }
KV_INLINE float logarithm(float value) { return logf(value); }
KV_INLINE float hyperbolic_tangent(float value) { return tanhf(value); }
KV_INLINE float inverse_root(float value) { return rsqrtf(value); }

// Within 2^-22 of its value.
KV_INLINE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// Correctly rounded for a `value` from 2^-126 to 2^126. The compiler's own also takes the rest,
// with a branch that keeps neighbouring divisions from overlapping.
KV_INLINE float reciprocal_of(float value) {
    float guess;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
    return __fmaf_rn(guess, __fmaf_rn(-value, guess, 1.0f), guess);
}

// `a / b`, given `1 / b`. The product's remainder is exact unless `a` is below 2^-100, and adding
// its share rounds correctly (Brisebarre, Muller and Raina, 2004). The signs keep that of a zero.
KV_INLINE float quotient(float a, float b, float reciprocal) {
    const float guess = a * reciprocal, excess = __fmaf_rn(guess, b, -a);
    return isinf(guess) ? guess : __fmaf_rn(-excess, reciprocal, guess);
}

// Both saturate, and give 0 for NaN.
KV_INLINE i32 round_to_zero(float value) { return __float2int_rz(value); }
KV_INLINE i32 round_down(float value) { return __float2int_rd(value); }

// Within 5e-7 on [-pi, pi], and exact at 0.
KV_INLINE void sine_cosine(float angle, float& sine, float& cosine) {
    __sincosf(angle, &sine, &cosine);
}

KV_INLINE float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

KV_INLINE u32 pack_f16(float low, float high) {
    u32 bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(bits)
        : "f"(low), "f"(high));
#endif
    return bits;
}

#if KV_NATIVE_BF16
KV_INLINE u32 pack_bf16(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}
#endif

#if KV_NATIVE_FP8
KV_INLINE u32 pack_e4m3(float low, float high) {
    u16 bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
    return bits;
}

KV_INLINE float from_e4m3(u32 code) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
    return from_f16(halves);
}

KV_INLINE u32 pack_e5m2(float low, float high) {
    u16 bits;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
    return bits;
}
#endif

}  // namespace kvrope
