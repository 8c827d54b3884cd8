// Attention on the tensor cores, which only has to keep up with memory.
//
// A group is a few teams, which take turns at the segment's tiles, each with its own ring of stages
// in shared memory. A team copies whole runs of neighbouring heads, and then each of its warps
// takes one head and up to 16 of the queries that read it:
//
//   scores = keys x queries             16 entries by 8 queries, a span of elements at a time
//   sums  += values^T x weights         the head's elements by 8 queries
//
// The cache is the larger operand of both, so every byte is decoded once for all those queries.
#pragma once

#include "attention/feed.cuh"
#include "attention/softmax.cuh"
#include "attention/tile.cuh"

namespace kvrope {

// Eight queries, as the second operand of the keys. `Keys` is their `TileReader`.
template <class Keys>
class QueryOperand {
  public:
    // `own` is the query of the lane's row. Each is scaled by a power of two, to fit f16.
    KV_INLINE void load(const float* own, u32 lane, float scale) {
        const auto value = [&](u32 i) {
            return own[Keys::element(i / 4, i / 2 % 2, lane % 4 * 2 + i % 2)];
        };
        float peak = 0x1p-100f;
        KV_UNROLL
        for (u32 i = 0; i < 4 * Keys::STEPS; i++) peak = larger(peak, magnitude(value(i)));
        const float unit =
            as_float(as_bits(subgroup_fold(Thread{}, peak, 4, Peak{})) & 0x7f800000) * 0x1p-12f;
        const float inverse = reciprocal_of(unit);
        KV_UNROLL
        for (u32 i = 0; i < 4 * Keys::STEPS; i += 2) {
            const float even = value(i) * inverse, odd = value(i + 1) * inverse;
            pairs[i / 4][i / 2 % 2] = Keys::IS_BF16 ? pack_bf16(even, odd) : pack_f16(even, odd);
        }
        KV_UNROLL
        for (u32 i = 0; i < 2; i++)
            factors[i] = as_float(from_lane(as_bits(unit), (lane % 4 * 2 + i) * 4)) * scale;
        if constexpr (Keys::HAS_OFFSETS) sum_spans();
    }

    u32 pairs[Keys::STEPS][2];
    // Those of the lane's two columns: what turns a product into a score, and each span's sum.
    float factors[2];
    float mean_scores[2];
    float span_sums[Keys::SPANS][4];

  private:
    KV_INLINE void sum_spans() {
        constexpr u32 ONES = 0x3c00 * BOTH;
        KV_UNROLL
        for (u32 step = 0; step < Keys::STEPS; step++) {
            float(&sums)[4] = span_sums[step / Keys::SPAN_STEPS];
            if (step % Keys::SPAN_STEPS == 0) sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
            multiply_matrices<false>(sums, {ONES, ONES, ONES, ONES}, pairs[step]);
        }
    }
};

template <class Specs>
class TensorCores {
    static constexpr TensorCoreSpec spec = Specs::spec;
    static constexpr u32 OCTETS = spec.octets, STAGES = spec.stages;
    static constexpr u32 TEAM_WARPS = spec.heads * spec.warps_a_head;
    // A stride of an odd number of 16 bytes keeps the queries' rows in different banks.
    static constexpr u32 QUERY_PITCH = spec.attention.k.head_size + 4;
    static constexpr u32 WIDTH = spec.warps_a_head * OCTETS * 8;
    using Keys = TileReader<Specs, KEYS>;
    using Values = TileReader<Specs, VALUES>;

  public:
    static constexpr u32 THREADS = spec.teams * TEAM_WARPS * 32;

    KV_INLINE explicit TensorCores(const AttentionArgs& args)
        : args(args), slice(Thread{}, args, spec.heads, WIDTH) {}

    KV_INLINE void run() const {
        constexpr AttentionSpec attention = spec.attention;
        Schedule(thread, attention, args)
            .each_segment(slice.share, [&](const Sequence& sequence, const Segment& segment) {
                attend(sequence, segment);
            });
    }

  private:
    KV_INLINE void attend(const Sequence& sequence, const Segment& segment) const {
        constexpr AttentionSpec attention = spec.attention;
        const auto queries =
            queries_of(thread, attention, args, {THREADS, spec.heads, WIDTH, slice.count},
                       [&](u32 head, u32 number) { return slice.query(head, number); });
        const auto stage = [&](u32 number, u32 team) {
            return shared_address(queries.shared()) +
                   (number * spec.teams + team) * spec.stage_bytes;
        };
        Feed<Specs> feed(args, slice, sequence, segment, team, warp, lane);
        Tile pending[STAGES - 1] = {};
        const auto start_tile = [&](u32 number) {
            KV_UNROLL
            for (u32 i = 0; i + 2 < STAGES; i++) pending[i] = pending[i + 1];
            pending[STAGES - 2] = feed.start(stage(number, team));
        };

        // The last stages are still free, so the queries pass through them.
        float* staged = queries.shared() + (STAGES - 1) * spec.teams * spec.stage_bytes / 4;
        const float scale = reader_of(attention.k, args.k).common_scale(slice.first_head + head()) *
                            Keys::FACTOR * args.scale;
        const float factor = reader_of(attention.v, args.v).common_scale(slice.first_head + head());
        // Loads come back in order, so at most one tile goes ahead of the queries.
        constexpr u32 TILES_AHEAD = THREADS > 128 && STAGES > 2;
        KV_ROLLED
        for (u32 number = 0; number < STAGES - 1; number++) {
            if (number == TILES_AHEAD) queries.load(sequence.batch, staged, QUERY_PITCH);
            start_tile(number);
        }
        const bool takes_copies = attention.has_copies && segment.part == WHOLE;
        if (takes_copies) queries.score_copies(sequence, staged, QUERY_PITCH);
        const CopiedEntries copied(attention, {args.k.remedies, sequence.batch}, lane);
        QueryOperand<Keys> operands[OCTETS];
        Sight sights[OCTETS][2];
        KV_UNROLL
        for (u32 n = 0; n < OCTETS; n++) {
            const u32 own = head() * WIDTH + least(first_query(n) + lane / 4, slice.count - 1);
            operands[n].load(staged + own * QUERY_PITCH, lane, scale);
            KV_UNROLL
            for (u32 i = 0; i < 2; i++) {
                const u32 number = least(own_query(n, i), slice.count - 1);
                const Sight own = sequence.sight_of(slice.query(head(), own_query(n, i)));
                operands[n].mean_scores[i] = queries.mean_score(head() * WIDTH + number);
                sights[n][i] = {{kept(own.seen.first), kept(own.seen.end)}, own.mask};
            }
        }
        thread.sync_group();

        Softmax<Values> softmaxes[OCTETS];
        for (u32 current = 0, spare = STAGES - 1; pending[0].first_entry != Tile::NONE;) {
            // After this the whole tile is there, and all warps have left the one before it.
            await_copies<STAGES - 2>();
            sync_team<TEAM_WARPS>(team);
            const Tile tile = copied.left_out_of(pending[0]);
            start_tile(spare);

            float scores[OCTETS][4];
            score(sequence, sights, tile, Keys(stage(current, team), head(), lane), operands,
                  scores);
            weigh(Values(stage(current, team), head(), lane), scores, softmaxes);
            spare = current;
            current = current + 1 == STAGES ? 0 : current + 1;
        }

        thread.sync_group();
        KV_UNROLL
        for (u32 i = 0; i < 2 * OCTETS; i++) {
            float* result = queries.result(team, head() * WIDTH + own_query(i / 2, i % 2));
            softmaxes[i / 2].store(i % 2, factor * Values::FACTOR, lane, result);
        }
        queries.template conclude<spec.teams <= 4 ? spec.teams : 4>(spec.teams, sequence.batch,
                                                                    segment.part, takes_copies);
    }

    KV_INLINE void score(const Sequence& sequence, const Sight (&sights)[OCTETS][2], Tile tile,
                         const Keys& keys, const QueryOperand<Keys> (&operands)[OCTETS],
                         float (&scores)[OCTETS][4]) const {
        // The mask's loads come first, so that the products hide them.
        float biases[OCTETS][4] = {};
        if (tile.flags != Tile::PLAIN) {
            KV_UNROLL
            for (u32 i = 0; i < 4 * OCTETS; i++) {
                const u32 entry = lane / 4 + i / 2 % 2 * 8;
                biases[i / 4][i % 4] = sequence.bias(sights[i / 4][i % 2], tile.first_entry + entry,
                                                     tile.flags >> entry & 1);
            }
        }
        float dots[OCTETS][4] = {}, sums[OCTETS][4] = {};
        keys.each_step([&](u32 step, const u32(&codes)[4]) {
            KV_UNROLL
            for (u32 n = 0; n < OCTETS; n++)
                multiply_matrices<Keys::IS_BF16>(dots[n], codes, operands[n].pairs[step]);
            if ((step + 1) % Keys::SPAN_STEPS != 0) return;
            const u32 span = step / Keys::SPAN_STEPS;
            KV_UNROLL
            for (u32 i = 0; i < 4 * OCTETS; i++) {
                float &sum = sums[i / 4][i % 4], &dot = dots[i / 4][i % 4];
                sum = Keys::IS_SCALED ? multiply_add(dot, keys.scale(span, i / 2 % 2), sum) : dot;
                dot = 0.0f;
                if constexpr (Keys::HAS_OFFSETS) {
                    sum = multiply_add(operands[i / 4].span_sums[span][i % 2],
                                       keys.offset(span, i / 2 % 2), sum);
                }
            }
        });
        constexpr AttentionSpec attention = spec.attention;
        KV_UNROLL
        for (u32 i = 0; i < 4 * OCTETS; i++) {
            float score = sums[i / 4][i % 4] * operands[i / 4].factors[i % 2];
            if (attention.restores_means) score += operands[i / 4].mean_scores[i % 2];
            scores[i / 4][i % 4] = capped_score(attention, args, score) + biases[i / 4][i % 4];
        }
    }

    KV_INLINE void weigh(const Values& values, const float (&scores)[OCTETS][4],
                         Softmax<Values> (&softmaxes)[OCTETS]) const {
        // A head of zeros counts as having a tiny scale, which keeps its weight finite.
        constexpr float LEAST_SCALE = is_bare(spec.attention.v.dtype) ? 0x1p-90f : 0x1p-24f;
        float scales[Values::SPANS][2], peaks[2] = {LEAST_SCALE, LEAST_SCALE};
        KV_UNROLL
        for (u32 i = 0; i < 2 * Values::SPANS; i++) {
            scales[i / 2][i % 2] = values.scale(i / 2, i % 2);
            peaks[i % 2] = larger(peaks[i % 2], magnitude(scales[i / 2][i % 2]));
        }
        KV_UNROLL
        for (u32 n = 0; n < OCTETS; n++) softmaxes[n].weigh(scores[n], peaks);
        values.each_step([&](u32 step, const u32(&codes)[4]) {
            const u32 span = step / Values::SPAN_STEPS;
            KV_UNROLL
            for (auto& softmax : softmaxes) {
                if (step % Values::SPAN_STEPS == 0) {
                    softmax.enter_span(span, scales[span],
                                       {values.offset(span, 0), values.offset(span, 1)});
                }
                softmax.add(step, codes);
            }
        });
    }

    KV_INLINE u32 head() const { return warp / spec.warps_a_head; }
    KV_INLINE u32 first_query(u32 octet) const {
        return (warp % spec.warps_a_head * OCTETS + octet) * 8;
    }
    // One of the two queries of an octet whose scores the lane has.
    KV_INLINE u32 own_query(u32 octet, u32 i) const {
        return first_query(octet) + lane % 4 * 2 + i;
    }

    const Thread thread = {};
    const AttentionArgs& args;
    const Slice slice;
    const u32 lane = thread.index() % 32;
    const u32 group_warp = thread.uniform(thread.index() / 32);
    const u32 warp = group_warp % TEAM_WARPS;
    const u32 team = group_warp / TEAM_WARPS;
};

}  // namespace kvrope
