// Sharing values within a team: neighbouring threads of one group. Every thread of the group must
// make the same calls, whether or not it has work.
#pragma once

#include "types.h"

namespace kvrope {

KV_INLINE float shuffle_xor(const Thread& thread, float value, u32 mask) {
    return as_float(thread.shuffle_xor(as_bits(value), mask));
}

// `size` is a power of two that a sub-group holds.
KV_INLINE float subgroup_sum(const Thread& thread, float value, u32 size) {
    KV_UNROLL
    for (u32 mask = 1; mask < 32; mask *= 2) {
        if (mask < size) value += shuffle_xor(thread, value, mask);
    }
    return value;
}

// Replaces each value by its sum over the team of `size` threads that starts at thread `first`.
template <int N>
KV_INLINE void team_sums(const Thread& thread, u32 threads, float (&values)[N], u32 first,
                         u32 size) {
    if (size <= thread.subgroup_size() && (size & (size - 1)) == 0) {
        KV_UNROLL
        for (int n = 0; n < N; n++) values[n] = subgroup_sum(thread, values[n], size);
        return;
    }
    u32* slots = thread.shared();
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        slots[n * threads + thread.index()] = as_bits(values[n]);
        values[n] = 0.0f;
    }
    thread.sync_group();
    for (u32 member = first; member < first + size && member < threads; member++) {
        KV_UNROLL
        for (int n = 0; n < N; n++) values[n] += as_float(slots[n * threads + member]);
    }
    thread.sync_group();
}

// Gives `other` the `x` of thread `partner`, through shared memory, among the threads that
// `take_part`.
template <int N, int V>
KV_INLINE void exchange(const Thread& thread, u32 threads, bool take_part, u32 partner,
                        const float (&x)[N][V], float (&other)[N][V]) {
    u32* slots = thread.shared();
    KV_UNROLL
    for (int i = 0; i < N * V; i++) {
        if (take_part) slots[i * threads + thread.index()] = as_bits(x[i / V][i % V]);
    }
    thread.sync_group();
    KV_UNROLL
    for (int i = 0; i < N * V; i++) {
        other[i / V][i % V] = take_part ? as_float(slots[i * threads + partner]) : 0.0f;
    }
    thread.sync_group();
}

// Gives `other` the `x` of the thread whose index differs in `mask`.
template <int N, int V>
KV_INLINE void exchange_xor(const Thread& thread, u32 threads, u32 mask, const float (&x)[N][V],
                            float (&other)[N][V]) {
    if (mask >= thread.subgroup_size())
        return exchange(thread, threads, true, thread.index() ^ mask, x, other);
    KV_UNROLL
    for (int i = 0; i < N * V; i++)
        other[i / V][i % V] = shuffle_xor(thread, x[i / V][i % V], mask);
}

}  // namespace kvrope
