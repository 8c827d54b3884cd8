// Attention in plain f32, for any format, head size and strides. A group takes a few queries of one
// head of the caches, and goes through its entries in steps of three phases:
//
//   locate:  a thread finds one entry's row, and what is added to its scores.
//   score:   eight neighbouring threads multiply one key with the queries.
//   weigh:   a team of threads covers one value, and keeps a softmax of its own.
//
// Nothing in registers grows with the head, so one instance serves every size.
#pragma once

#include "attention/queries.h"

namespace kvrope {

class Portable {
    static constexpr u32 QUERIES = PORTABLE_QUERIES;
    static constexpr u32 KEY_LANES = 8;
    // The entries whose loads a thread has in flight together.
    static constexpr u32 IN_FLIGHT = PORTABLE_STEP * KEY_LANES / ATTENTION_THREADS;

  public:
    KV_INLINE Portable(const Thread& thread, const AttentionSpec spec, const AttentionArgs& args)
        : thread(thread), spec(spec), args(args), slice(thread, args, 1, QUERIES) {}

    KV_INLINE void run() const {
        const auto queries =
            queries_of(thread, spec, args, {ATTENTION_THREADS, 1, QUERIES, slice.count},
                       [&](u32, u32 number) KV_LAMBDA { return slice.query(0, number); });
        const auto attend = [&](const Sequence& sequence, const Segment& segment) KV_LAMBDA {
            queries.load(sequence.batch, stored_queries(), query_pitch());
            const bool takes_copies = spec.has_copies && segment.part == WHOLE;
            if (takes_copies) queries.score_copies(sequence, stored_queries(), query_pitch());
            Partial results[QUERIES];
            // Each phase works its addresses out anew. Kept together, they spill on Intel's GPUs.
            for (u32 done = 0; done < segment.tiles; done += PORTABLE_STEP / TILE) {
                forget_loads();
                locate({spec, args, thread.uniform(sequence.batch)}, segment, done);
                thread.sync_group();
                score(thread.uniform(sequence.batch), queries);
                thread.sync_group();
                weigh(thread.uniform(sequence.batch), results);
                thread.sync_group();
            }
            const auto [team, chunk] = value_seat();
            KV_UNROLL
            for (u32 n = 0; n < QUERIES; n++) {
                if (team < teams())
                    results[n].store(queries.result(team, n), spec.v.head_size, chunk);
            }
            queries.template conclude<2>(teams(), sequence.batch, segment.part, takes_copies);
        };
        Schedule(thread, spec, args).each_segment(slice.share, attend);
    }

  private:
    // Shared memory holds a step's rows and scores, and then the queries.
    KV_INLINE i64* rows() const {
        return reinterpret_cast<i64*>(thread.shared() + spec.reserved_words);
    }
    KV_INLINE float* scores() const { return reinterpret_cast<float*>(rows() + PORTABLE_STEP); }
    KV_INLINE float* stored_queries() const { return scores() + PORTABLE_STEP * QUERIES; }
    KV_INLINE u32 query_pitch() const { return chunks_in(spec.k.head_size) * 8; }

    KV_INLINE u32 teams() const {
        return least(ATTENTION_THREADS / chunks_in(spec.v.head_size), PORTABLE_STEP / IN_FLIGHT);
    }

    struct ValueSeat {
        u32 team;
        u32 chunk;
    };

    KV_INLINE ValueSeat value_seat() const {
        const u32 own = thread.index_here(), chunks = chunks_in(spec.v.head_size);
        return {own / chunks, own % chunks};
    }

    KV_INLINE void locate(const Sequence& sequence, const Segment& segment, u32 done) const {
        const u32 own = thread.index_here(), number = done + own / TILE;
        if (own >= PORTABLE_STEP) return;
        const u32 entry = sequence.tile_start(segment.tile(number)) + own % TILE;
        const bool is_copied =
            spec.has_copies && Copies(args.k.remedies, sequence.batch).holds(entry);
        const i64 row = number < segment.tiles && !is_copied
                            ? sequence.row_of(entry, sequence.load_index(entry))
                            : -1;
        bool is_shown = false;
        KV_ROLLED
        for (u32 n = 0; n < QUERIES; n++) {
            const float bias = sequence.bias(sequence.sight_of(slice.query(0, n)), entry, row >= 0);
            scores()[own * QUERIES + n] = bias;
            is_shown = is_shown || as_bits(bias) != NEGATIVE_INFINITY;
        }
        rows()[own] = is_shown ? row : -1;
    }

    // Loads eight elements of a few neighbouring entries. Gives whether any has a row. Those
    // without one are zeros.
    KV_INLINE bool load(const CacheSpec cache, const Reader& reader, u32 batch, u32 first,
                        u32 column, Loaded (&loaded)[IN_FLIGHT]) const {
        bool has_any = false;
        KV_UNROLL
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            const i64 row = rows()[first + i];
            loaded[i] = {};
            if (row < 0) continue;
            const HeadAddress head = reader.locate({batch}, row, slice.first_head);
            if (cache.dense) loaded[i] = reader.load_adjacent<8>(head, column);
            if (!cache.dense) loaded[i] = reader.load_scattered<8>(head, column, cache.head_size);
            has_any = true;
        }
        return has_any;
    }

    template <class Queries>
    KV_INLINE void score(u32 batch, const Queries& queries) const {
        const Reader keys = reader_of(spec.k, args.k);
        const u32 own = thread.index_here(), lane = own % KEY_LANES,
                  first = own / KEY_LANES * IN_FLIGHT;
        float dots[IN_FLIGHT * QUERIES] = {};
        KV_ROLLED
        for (u32 column = lane * 8; column < spec.k.head_size; column += KEY_LANES * 8) {
            Loaded loaded[IN_FLIGHT];
            if (!load(spec.k, keys, batch, first, column, loaded)) break;
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                forget_loads();
                float key[8], query[8];
                keys.values(loaded[i], column, key);
                KV_UNROLL
                for (u32 n = 0; n < QUERIES; n++) {
                    load_chunk(
                        stored_queries() + least(n, slice.count - 1) * query_pitch() + column,
                        query);
                    float& dot = dots[i * QUERIES + n];
                    KV_UNROLL
                    for (int j = 0; j < 8; j++) dot = multiply_add(key[j], query[j], dot);
                }
            }
        }
        // At each round a lane keeps half of its sums, and is sent the other lane's share of those.
        constexpr u32 KEPT = IN_FLIGHT * QUERIES / KEY_LANES;
        KV_UNROLL
        for (u32 mask = KEY_LANES / 2; mask > 0; mask /= 2) {
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT * QUERIES / 2; i++) {
                if (i >= mask * KEPT) continue;
                const float low = dots[i], high = dots[i + mask * KEPT];
                dots[i] = (lane & mask ? high : low) +
                          shuffle_xor(thread, lane & mask ? low : high, mask);
            }
        }
        KV_UNROLL
        for (u32 i = 0; i < KEPT; i++) {
            const u32 number = least((own * KEPT + i) % QUERIES, slice.count - 1);
            const float score = multiply_add(dots[i], args.scale, queries.mean_score(number));
            scores()[own * KEPT + i] += capped_score(spec, args, score);
        }
    }

    KV_INLINE void weigh(u32 batch, Partial (&results)[QUERIES]) const {
        const Reader values = reader_of(spec.v, args.v);
        const auto [team, chunk] = value_seat();
        if (team >= teams()) return;
        KV_ROLLED
        for (u32 first = team * IN_FLIGHT; first < PORTABLE_STEP; first += teams() * IN_FLIGHT) {
            Loaded loaded[IN_FLIGHT];
            if (!load(spec.v, values, batch, first, chunk * 8, loaded)) continue;
            const float* own = scores() + first * QUERIES;
            KV_UNROLL
            for (u32 n = 0; n < QUERIES; n++) {
                float greatest = own[n];
                KV_UNROLL
                for (u32 i = 1; i < IN_FLIGHT; i++)
                    greatest = larger(greatest, own[i * QUERIES + n]);
                if (greatest > results[n].greatest) results[n].raise(greatest);
            }
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                float value[8];
                values.values(loaded[i], chunk * 8, value);
                KV_UNROLL
                for (u32 n = 0; n < QUERIES; n++) results[n].add(own[i * QUERIES + n], 1.0f, value);
            }
        }
    }

    const Thread& thread;
    const AttentionSpec spec;
    const AttentionArgs& args;
    const Slice slice;
};

}  // namespace kvrope
