// The running softmax of eight queries, over one warp's tiles.
//
// Lane 4 r + c has the scores of entries r and r + 8 for queries 2 c and 2 c + 1. A weight is
//
//   exp(score - greatest) * 2^exponent
//
// and goes to the tensor cores in f16, times its value's scale. The exponent keeps those products
// near the top of f16's range, however large or small the scales are. Both numbers change only when
// a product would leave that range, which after the first tiles is rare.
#pragma once

#include "attention/instructions.cuh"
#include "attention/queries.h"

namespace kvrope {

// Folds a value over the lanes that have the same queries.
template <class Fold>
KV_INLINE float over_entries(float value, Fold fold) {
    KV_UNROLL
    for (u32 mask = 4; mask < 32; mask *= 2)
        value = fold(value, shuffle_xor(Thread{}, value, mask));
    return value;
}

// `Values` is the values' `TileReader`.
template <class Values>
class Softmax {
    static constexpr float LARGEST_PRODUCT = 0x1p15f;
    // The binary logarithm that the largest product so far is brought back to.
    static constexpr float ROOMY_PRODUCT = 9.0f;
    // It makes the first weight overflow.
    static constexpr float FIRST_EXPONENT = 200.0f;

  public:
    // Works out a tile's weights. `peaks` are the largest scales of the lane's two entries.
    KV_INLINE void weigh(const float (&scores)[4], const float (&peaks)[2]) {
        find_weights(scores);
        const float largest = larger(larger(weights[0], weights[1]) * peaks[0],
                                     larger(weights[2], weights[3]) * peaks[1]);
        if (lanes_where(largest > LARGEST_PRODUCT) != 0) {
            KV_UNROLL
            for (int query = 0; query < 2; query++)
                make_room(query, scores[query], scores[query + 2], peaks);
            find_weights(scores);
        }
        KV_UNROLL
        for (int i = 0; i < 4; i++) totals[i % 2] += weights[i];
    }

    // Gets ready for the steps of a span, given its scales and offsets in the lane's two entries.
    KV_INLINE void enter_span(u32 span, const float (&scales)[2], const float (&offsets)[2]) {
        KV_UNROLL
        for (int later = 0; later < 2; later++) {
            const float even = weights[2 * later] * scales[later],
                        odd = weights[2 * later + 1] * scales[later];
            operand[later] =
                transposed(Values::IS_BF16 ? pack_bf16(even, odd) : pack_f16(even, odd));
        }
        KV_UNROLL
        for (int i = 0; i < 4 * Values::HAS_OFFSETS; i++) {
            offset_sums[span][i % 2] =
                multiply_add(weights[i], offsets[i / 2], offset_sums[span][i % 2]);
        }
    }

    KV_INLINE void add(u32 step, const u32 (&values)[4]) {
        multiply_matrices<Values::IS_BF16>(sums[step], values, operand);
    }

    // Writes one of the lane's two queries as a `Partial`, with its sums multiplied by `factor`.
    KV_INLINE void store(int query, float factor, u32 lane, float* to) const {
        const float unit = power_of_two(-exponents[query]);
        float offset = 0.0f;
        KV_UNROLL
        for (u32 step = 0; step < Values::STEPS; step++) {
            if (Values::HAS_OFFSETS && step % Values::SPAN_STEPS == 0) {
                offset = over_entries(offset_sums[step / Values::SPAN_STEPS][query], Sum{});
            }
            KV_UNROLL
            for (u32 half = 0; half < 2; half++) {
                const float sum = sums[step][2 * half + query];
                to[Values::element(step, half, lane / 4)] =
                    (Values::HAS_OFFSETS ? sum + offset : sum) * unit * factor;
            }
        }
        const float total = over_entries(totals[query], Sum{}) * unit;
        if (lane < 4) Partial::store_tail(to, Values::STEPS * 16, greatest[query], total);
    }

  private:
    KV_INLINE void find_weights(const float (&scores)[4]) {
        KV_UNROLL
        for (int i = 0; i < 4; i++) {
            weights[i] =
                power_of_two(multiply_add(scores[i] - greatest[i % 2], LOG2_E, exponents[i % 2]));
        }
    }

    KV_INLINE void make_room(int query, float earlier, float later, const float (&peaks)[2]) {
        const float raised = larger(greatest[query], over_entries(larger(earlier, later), Peak{}));
        const auto magnitude_of = [&](float score, float peak) {
            return multiply_add(score - raised, LOG2_E, binary_logarithm(peak));
        };
        const float own = larger(magnitude_of(earlier, peaks[0]), magnitude_of(later, peaks[1]));
        const float decay = (greatest[query] - raised) * LOG2_E;
        const float exponent =
            smaller(exponents[query] - decay, ROOMY_PRODUCT - over_entries(own, Peak{}));
        const float shrunk = power_of_two(decay + (exponent - exponents[query]));
        greatest[query] = raised;
        exponents[query] = exponent;
        totals[query] *= shrunk;
        KV_UNROLL
        for (auto& step : sums) step[query] *= shrunk, step[query + 2] *= shrunk;
        KV_UNROLL
        for (auto& span : offset_sums) span[query] *= shrunk;
    }

    float greatest[2] = {LEAST_FLOAT, LEAST_FLOAT};
    float exponents[2] = {FIRST_EXPONENT, FIRST_EXPONENT};
    // Of the lane's own entries.
    float totals[2] = {};
    float offset_sums[Values::SPANS][2] = {};
    // Of all entries. Rows are elements, and columns are queries.
    float sums[Values::STEPS][4] = {};
    float weights[4];
    u32 operand[2];
};

}  // namespace kvrope
