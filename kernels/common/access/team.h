// Sharing values within a team: neighbouring threads of one group. Every thread of the group must
// make the same calls, whether or not it has work.
#pragma once

#include "types.h"

namespace kvrope {

KV_INLINE float shuffle_xor(const Thread& thread, float value, u32 mask) {
    return as_float(thread.shuffle_xor(as_bits(value), mask));
}

// The two ways to fold a team's values. Both start from 0.
struct Sum {
    KV_INLINE float operator()(float a, float b) const { return a + b; }
};
struct Peak {
    KV_INLINE float operator()(float a, float b) const { return larger(a, b); }
};

// `size` is a power of two that a sub-group holds.
template <class Fold>
KV_INLINE float subgroup_fold(const Thread& thread, float value, u32 size, Fold fold) {
    KV_UNROLL
    for (u32 mask = 1; mask < 32; mask *= 2) {
        if (mask < size) value = fold(value, shuffle_xor(thread, value, mask));
    }
    return value;
}

// Folds every `parts` neighbouring values into one, over the team of `size` threads that starts at
// thread `first`. Shuffles go as far as they can, and shared memory does the rest.
template <int N, class Fold>
KV_INLINE void team_fold(const Thread& thread, u32 threads, float (&values)[N], u32 parts,
                         u32 first, u32 size, Fold fold) {
    const u32 either = size | thread.subgroup_size(), shuffled = either & -either;
    KV_UNROLL
    for (int n = N - 1; n >= 0; n--) {
        if (n % parts == 0) values[n] = subgroup_fold(thread, values[n], shuffled, fold);
        if (n % parts != 0) values[(n + N - 1) % N] = fold(values[(n + N - 1) % N], values[n]);
    }
    if (shuffled != size) {
        u32* slots = thread.shared();
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            if (n % parts == 0) slots[n * threads + thread.index()] = as_bits(values[n]);
            values[n] = 0.0f;
        }
        thread.sync_group();
        for (u32 member = first; member < first + size && member < threads; member += shuffled) {
            KV_UNROLL
            for (int n = 0; n < N; n++) {
                if (n % parts == 0)
                    values[n] = fold(values[n], as_float(slots[n * threads + member]));
            }
        }
        thread.sync_group();
    }
    KV_UNROLL
    for (int n = 1; n < N; n++) values[n] = n % parts == 0 ? values[n] : values[n - 1];
}

// Numbers the elements of a group's chunks in a row, `V` a thread, and gives `other[n][i]` element
// `partner(i)` of the chunks `n`. It goes through shared memory, among the threads that
// `take_part`.
template <int N, int V, class Partner>
KV_INLINE void exchange(const Thread& thread, u32 threads, bool take_part, const float (&x)[N][V],
                        float (&other)[N][V], Partner partner) {
    u32* slots = thread.shared();
    KV_UNROLL
    for (int i = 0; i < N * V; i++) {
        if (take_part) slots[i * threads + thread.index()] = as_bits(x[i / V][i % V]);
    }
    thread.sync_group();
    KV_UNROLL
    for (int i = 0; i < N * V; i++) {
        const u32 from = partner(i % V), slot = (i / V * V + from % V) * threads + from / V;
        other[i / V][i % V] = take_part ? as_float(slots[slot]) : 0.0f;
    }
    thread.sync_group();
}

// Gives `other` the `x` of the thread whose index differs in `mask`.
template <int N, int V>
KV_INLINE void exchange_xor(const Thread& thread, u32 threads, u32 mask, const float (&x)[N][V],
                            float (&other)[N][V]) {
    const auto partner = [&](int i) KV_LAMBDA { return (thread.index() ^ mask) * V + i; };
    if (mask >= thread.subgroup_size()) return exchange(thread, threads, true, x, other, partner);
    KV_UNROLL
    for (int i = 0; i < N * V; i++)
        other[i / V][i % V] = shuffle_xor(thread, x[i / V][i % V], mask);
}

}  // namespace kvrope
