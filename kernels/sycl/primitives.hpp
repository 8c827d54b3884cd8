// What kernels/common needs of a vendor, for SYCL. Compiled with -ffp-contract=off, so that only an
// explicit `multiply_add` fuses, and with IEEE division.
//
// Intel's CPU device takes minutes to optimise a sanitized kernel, and has no working sub-groups
// unless it does. So the address sanitizer runs there with emulated ones:
//
//     export KVROPE_SYCL_FLAGS='-Xarch_device -fsanitize=address
//         -Xarch_device -mllvm=-asan-spir-privates=0 -DKV_SUBGROUPS=16 -DKV_EMULATE_SUBGROUPS'
//     export SYCL_PROGRAM_APPEND_COMPILE_OPTIONS=-cl-opt-disable
//     cargo run --features sycl -- check --backend sycl
#pragma once

#include <sycl/sycl.hpp>

#include "types.h"

#define KV_INLINE __attribute__((always_inline)) inline
#define KV_LAMBDA __attribute__((always_inline))
#define KV_IF if
#define KV_TABLE inline constexpr
#define KV_NATIVE_BF16 0
#define KV_NATIVE_FP8 0

namespace kvrope {

// For the sanitizer's builds without optimisation, in which the CPU device has no sub-groups. The
// first words of local memory then stand in for them, one for each item of the largest group.
#ifdef KV_EMULATE_SUBGROUPS
constexpr u32 SHUFFLE_WORDS = 256;
#else
constexpr u32 SHUFFLE_WORDS = 0;
#endif

// A work-item of a one-dimensional group, whose sub-groups are runs of neighbouring items.
class Thread {
  public:
    KV_INLINE Thread(sycl::nd_item<1> item, u32 subgroup, u32* memory)
        : item(item), subgroup(subgroup), memory(memory) {}

    KV_INLINE u32 index() const { return item.get_local_id(0); }
    KV_INLINE u32 group() const { return item.get_group(0); }
    KV_INLINE u32 subgroup_size() const { return subgroup; }
    KV_INLINE void sync_group() const { sycl::group_barrier(item.get_group()); }
    KV_INLINE void sync_subgroup() const {
        SHUFFLE_WORDS == 0 ? sycl::group_barrier(item.get_sub_group()) : sync_group();
    }

    KV_INLINE u32 shuffle_xor(u32 value, u32 mask) const {
        if (SHUFFLE_WORDS == 0)
            return sycl::permute_group_by_xor(item.get_sub_group(), value, mask);
        memory[index()] = value;
        sync_group();
        value = memory[index() ^ mask];
        sync_group();
        return value;
    }

    // The index, in a way that keeps what follows from it out of the loops around the call, where
    // it would take registers. A whole sub-group must call this.
    KV_INLINE u32 index_here() const {
        if (SHUFFLE_WORDS != 0) return index();
        return sycl::select_from_group(item.get_sub_group(), index(), index() % subgroup);
    }

    // For a value that a whole sub-group has. The compiler then keeps one copy of what follows.
    KV_INLINE u32 uniform(u32 value) const {
        return SHUFFLE_WORDS == 0 ? sycl::group_broadcast(item.get_sub_group(), value, 0) : value;
    }

    // Aligned to 16 bytes, and as large as the planner asked for.
    KV_INLINE u32* shared() const { return memory + SHUFFLE_WORDS; }

    // An in-order queue starts a kernel only when the one before it has finished.
    KV_INLINE void await_inputs() const {}

  private:
    sycl::nd_item<1> item;
    u32 subgroup;
    u32* memory;
};

// Going through the decorated pointer spares each access the test for local memory.
template <class T>
KV_INLINE T* global(u64 address) {
    return reinterpret_cast<typename sycl::decorated_global_ptr<T>::pointer>(address);
}

template <int WORDS>
KV_INLINE void store_words(u64 address, Words<WORDS> words) {
    using Vector = u32 __attribute__((ext_vector_type(WORDS)));
    if constexpr (WORDS == 1) {
        *global<u32>(address) = words.word[0];
    } else {
        *global<Vector>(address) = sycl::bit_cast<Vector>(words);
    }
}

// No kernel starts early here, so there is no wait to fill.
KV_INLINE void prefetch(u64) {}

// Has what was loaded before loaded again where it is next used, which frees registers.
KV_INLINE void forget_loads() {
    sycl::atomic_fence(sycl::memory_order::acq_rel, sycl::memory_scope::work_item);
}

// The flag lies in the host's memory, where a card may have no atomics.
KV_INLINE void raise_flag(u64 address) { *global<volatile u32>(address) = 1; }

KV_INLINE float as_float(u32 bits) { return sycl::bit_cast<float>(bits); }
KV_INLINE u32 as_bits(float value) { return sycl::bit_cast<u32>(value); }
KV_INLINE u32 multiply_high(u32 a, u32 b) { return sycl::mul_hi(a, b); }
KV_INLINE float multiply_add(float a, float b, float c) { return sycl::fma(a, b, c); }
KV_INLINE float magnitude(float value) { return sycl::fabs(value); }
KV_INLINE float larger(float a, float b) { return sycl::fmax(a, b); }
KV_INLINE float smaller(float a, float b) { return sycl::fmin(a, b); }
KV_INLINE float logarithm(float value) { return sycl::log(value); }
KV_INLINE float hyperbolic_tangent(float value) { return sycl::tanh(value); }
KV_INLINE float power_of_two(float exponent) { return sycl::exp2(exponent); }
KV_INLINE float inverse_root(float value) { return sycl::rsqrt(value); }

KV_INLINE float reciprocal_of(float value) { return 1.0f / value; }

// `a / b`, given `1 / b`, or 0 for both.
KV_INLINE float quotient(float a, float b, float) { return b == 0.0f ? a * 0.0f : a / b; }

// Byte i of the result is the byte of `low` and `high` that nibble i of `choices` names, from 0
// to 7.
KV_INLINE u32 pick_bytes(u32 low, u32 high, u32 choices) {
    u32 picked = 0;
    KV_UNROLL
    for (int i = 0; i < 4; i++) {
        const u32 choice = choices >> (4 * i);
        picked |= ((choice & 4 ? high : low) >> (choice % 4 * 8) & 0xff) << (8 * i);
    }
    return picked;
}

// Both saturate, and give 0 for NaN, where a plain conversion is undefined.
KV_INLINE i32 round_to_zero(float value) {
    if (magnitude(value) < 0x1p31f) return i32(value);
    return value > 0.0f ? INT32_MAX : value < 0.0f ? INT32_MIN : 0;
}

KV_INLINE i32 round_down(float value) { return round_to_zero(sycl::floor(value)); }

// Within 3e-7 on [-pi, pi], and exact at 0. `sycl::native::sin` promises no accuracy, and
// `sycl::sincos` carries a reduction for huge angles.
KV_INLINE void sine_cosine(float angle, float& sine, float& cosine) {
    constexpr float PI = 3.141592653589793, PI_REST = 3.141592653589793 - PI;
    const float half_turns = sycl::rint(angle * (1.0f / PI));
    const float x = multiply_add(half_turns, -PI_REST, multiply_add(half_turns, -PI, angle));
    const float square = x * x, sign = half_turns == 0.0f ? 1.0f : -1.0f;
    // Taylor's series on [-pi/2, pi/2], from the highest term down.
    constexpr float ODD[] = {-1 / 39916800.f, 1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f};
    constexpr float EVEN[] = {-1 / 3628800.f, 1 / 40320.f, -1 / 720.f, 1 / 24.f, -1 / 2.f};
    float odd = 0.0f, even = 1 / 479001600.f;
    KV_UNROLL
    for (int term = 0; term < 5; term++) {
        odd = term == 0 ? ODD[0] : multiply_add(odd, square, ODD[term]);
        even = multiply_add(even, square, EVEN[term]);
    }
    sine = sign * multiply_add(odd * square, x, x);
    cosine = sign * multiply_add(even, square, 1.0f);
}

KV_INLINE float from_f16(u32 bits) { return sycl::bit_cast<sycl::half>(u16(bits)); }

KV_INLINE u32 pack_f16(float low, float high) {
    return sycl::bit_cast<u16>(sycl::half(low)) | u32(sycl::bit_cast<u16>(sycl::half(high))) << 16;
}

}  // namespace kvrope
