// The norms in the heads family.
#pragma once

#include "families/seat.h"
#include "families/stages.h"

namespace kvrope {

// Gives each chunk the sum of its head's elements, or of their squares.
template <int V, int N, class Specs>
KV_INLINE void head_sums(const Thread& thread, Seat<V, N, Specs> seat, const float (&x)[N][V],
                         bool squares, float (&sums)[N]) {
    KV_UNROLL
    for (int n = 0; n < N; n++) sums[n] = 0.0f;
    KV_UNROLL
    for (int i = 0; i < N * V; i++) {
        const float value = x[i / V][i % V];
        sums[i / V] = multiply_add(value, squares ? value : 1.0f, sums[i / V]);
    }
    team_fold(thread, HEADS_THREADS, sums, seat.parts(), thread.index() - seat.member,
              seat.team_size(), Sum{});
}

template <int V, int N, class Specs>
KV_INLINE void normalise(const Thread& thread, Seat<V, N, Specs> seat, float eps,
                         float weight_offset, const Stored (&weights)[2], const Stored (&biases)[2],
                         float (&x)[N][V]) {
    float sums[N];
    KV_IF ((seat.lane.style & CENTRES) != 0) {
        head_sums(thread, seat, x, false, sums);
        KV_UNROLL
        for (int i = 0; i < N * V; i++) x[i / V][i % V] -= sums[i / V] / seat.lane.head_size;
    }
    head_sums(thread, seat, x, true, sums);
    if (eps < TINY_EPS) {
        float lifts[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) lifts[n] = lift_for(sums[n]);
        KV_UNROLL
        for (int i = 0; i < N * V; i++) x[i / V][i % V] *= lifts[i / V];
        head_sums(thread, seat, x, true, sums);
        KV_UNROLL
        for (int n = 0; n < N; n++) sums[n] += eps * lifts[n] * lifts[n] * seat.lane.head_size;
        eps = 0.0f;
    }
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        const float factor = inverse_root(multiply_add(sums[n], 1.0f / seat.lane.head_size, eps));
        float weight[V], bias[V];
        KV_IF (seat.lane.weight != ABSENT)
            decode_elements(seat.lane.weight, weights[n % 2], 1.0f, weight);
        KV_IF (seat.lane.bias != ABSENT) decode_elements(seat.lane.bias, biases[n % 2], 1.0f, bias);
        KV_UNROLL
        for (int i = 0; i < V; i++) {
            KV_IF ((seat.lane.style & OFFSETS_WEIGHT) != 0) weight[i] += weight_offset;
            x[n][i] *= seat.lane.weight == ABSENT ? factor : factor * weight[i];
            if (seat.lane.bias != ABSENT) x[n][i] += bias[i];
        }
    }
}

}  // namespace kvrope
