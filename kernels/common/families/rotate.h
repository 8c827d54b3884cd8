// The rotation in the heads family: where a thread gets its angles, and its pairs' other halves.
#pragma once

#include "families/seat.h"
#include "families/stages.h"

namespace kvrope {

template <int V, int N, class Specs>
KV_INLINE void load_steps(Seat<V, N, Specs> seat, const HeadsArgs& args, Step (&steps)[V]) {
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        if (seat.lane.partner == ADJACENT && i >= V / 2) continue;
        const u64 address = args.steps + seat.pair(i) * sizeof(Step);
        if (seat.ragged()) {
            const Stored one = load_bytes<8>(address);
            steps[i] = {one.word[0], one.word[1]};
        } else if (i % 2 == 0) {
            const Stored two = load_bytes<16>(address);
            steps[i] = {two.word[0], two.word[1]};
            steps[(i + 1) % V] = {two.word[2], two.word[3]};
        }
    }
}

// Loads the chunk's cosines and sines from a dense table, `COUNT` of each.
template <int COUNT, int V, int N, class Specs>
KV_INLINE void load_angles(Seat<V, N, Specs> seat, const HeadsArgs& args, i32 position,
                           Angle (&angles)[V]) {
    const u32 size = block_bytes(seat.spec.cos_sin);
    const u64 address = cos_sin_row(args, position) + seat.pair(0) * size;
    float cosines[COUNT], sines[COUNT];
    decode_elements(seat.spec.cos_sin, load<COUNT>(seat.spec.cos_sin, address, 0), 1.0f, cosines);
    decode_elements(seat.spec.cos_sin,
                    load<COUNT>(seat.spec.cos_sin, address + seat.spec.pairs * size, 0), 1.0f,
                    sines);
    KV_UNROLL
    for (int i = 0; i < COUNT; i++)
        angles[i] = {cosines[i], sines[i] * args.extras.cos_sin.sine_sign};
}

template <int V, int N, class Specs>
KV_INLINE void look_up(Seat<V, N, Specs> seat, const HeadsArgs& args, const Step (&steps)[V],
                       const i32 (&positions)[4], Angle (&angles)[V]) {
    if (seat.spec.dense_cos_sin) {
        return seat.lane.partner == ADJACENT ? load_angles<V / 2>(seat, args, positions[0], angles)
                                             : load_angles<V>(seat, args, positions[0], angles);
    }
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        if (!seat.rotates(i) || (seat.lane.partner == ADJACENT && i >= V / 2)) continue;
        angles[i] =
            given_angle(args, seat.spec.cos_sin,
                        position_for(steps[i], positions, seat.spec.sections), seat.pair(i));
    }
}

template <int V, int N, class Specs>
KV_INLINE void find_angles(Seat<V, N, Specs> seat, const HeadsArgs& args, const Step (&steps)[V],
                           const i32 (&positions)[4], Angle (&angles)[V]) {
    KV_IF (seat.spec.cos_sin != ABSENT) return look_up(seat, args, steps, positions, angles);
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        if (seat.lane.partner == ADJACENT && i >= V / 2) break;
        angles[i] = angle_of(steps[i], positions, seat.spec.sections, args.magnitude);
    }
}

template <int V, int N, class Specs>
KV_INLINE void rotate(const Thread& thread, Seat<V, N, Specs> seat, const Angle (&angles)[V],
                      float (&x)[N][V]) {
    float other[N][V] = {};
    KV_IF (seat.lane.partner == SHARED) {
        const bool take_part =
            (seat.ragged() || seat.rotates(0)) && thread.index() < seat.lane.busy_threads;
        exchange(thread, HEADS_THREADS, take_part, x, other, [&](int i) KV_LAMBDA {
            const u32 element = thread.index() * V + i;
            if (seat.ragged() && !seat.rotates(i)) return element;
            return seat.is_second(i) ? element - seat.spec.pairs : element + seat.spec.pairs;
        });
    }
    // Threads outside the span leave here, which spares a branch for each pair. Only those go along
    // that shuffle several chunks, which would fill the registers.
    const bool shuffles = seat.lane.partner == SHUFFLED;
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        if (shuffles && N == 1) other[0][i] = shuffle_xor(thread, x[0][i], seat.spec.pairs / V);
    }
    if (!(shuffles && N > 1) && !seat.ragged() && !seat.rotates(0)) return;
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        if (seat.lane.partner == ADJACENT && i >= V / 2) break;
        const Angle angle = angles[i];
        const Angle signed_angle = {angle.cosine, seat.is_second(i) ? angle.sine : -angle.sine};
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            if (shuffles && N > 1) other[n][i] = shuffle_xor(thread, x[n][i], seat.spec.pairs / V);
            if (!seat.rotates(i)) continue;
            if (seat.lane.partner == ADJACENT) {
                rotate_pair(x[n][2 * i % V], x[n][2 * i % V + 1], angle);
            } else if (!seat.halved()) {
                x[n][i] = rotated(x[n][i], other[n][i], signed_angle);
            } else if (n % 2) {
                rotate_pair(x[n - n % 2][i], x[n][i], angle);
            }
        }
    }
}

}  // namespace kvrope
