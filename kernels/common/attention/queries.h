// The two ends of attention, which all its kernels share: the queries on their way in, and their
// results on the way out. Both go through shared memory, eight elements a thread.
#pragma once

#include "access/remedies.h"
#include "attention/schedule.h"
#include "families/stages.h"

namespace kvrope {

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LEAST_FLOAT = -3.4028234663852886e38f;

// A head's elements are padded with zeros to whole chunks of eight.
constexpr u32 chunks_in(u32 head_size) { return (head_size + 7) / 8; }

// The floats of a stored `Partial`: a head's, and then the greatest score and the total.
constexpr u32 partial_pitch(u32 head_size) { return chunks_in(head_size) * 8 + 4; }

struct alignas(16) Floats {
    float value[4];
};

KV_INLINE void load_chunk(const float* from, float (&x)[8]) {
    const Floats low = reinterpret_cast<const Floats*>(from)[0];
    const Floats high = reinterpret_cast<const Floats*>(from)[1];
    KV_UNROLL
    for (int i = 0; i < 4; i++) x[i] = low.value[i], x[i + 4] = high.value[i];
}

KV_INLINE void store_chunk(float* to, const float (&x)[8]) {
    reinterpret_cast<Floats*>(to)[0] = {{x[0], x[1], x[2], x[3]}};
    reinterpret_cast<Floats*>(to)[1] = {{x[4], x[5], x[6], x[7]}};
}

KV_INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }

KV_INLINE float capped_score(const AttentionSpec spec, const AttentionArgs& args, float score) {
    return spec.caps_scores ? args.soft_cap * hyperbolic_tangent(score / args.soft_cap) : score;
}

// One chunk of a softmax over some of a query's entries. Each weighs exp(score - greatest).
struct Partial {
    float greatest = LEAST_FLOAT;
    float total = 0.0f;
    float sums[8] = {};

    static KV_INLINE Partial load(const float* head, u32 head_size, u32 chunk) {
        Partial partial;
        load_chunk(head + chunk * 8, partial.sums);
        const Floats tail = *reinterpret_cast<const Floats*>(head + chunks_in(head_size) * 8);
        partial.greatest = tail.value[0];
        partial.total = tail.value[1];
        return partial;
    }

    KV_INLINE void store(float* head, u32 head_size, u32 chunk) const {
        store_chunk(head + chunk * 8, sums);
        if (chunk == 0) store_tail(head, head_size, greatest, total);
    }

    static KV_INLINE void store_tail(float* head, u32 head_size, float greatest, float total) {
        *reinterpret_cast<Floats*>(head + chunks_in(head_size) * 8) = {{greatest, total}};
    }

    // Makes room for scores up to `score`.
    KV_INLINE void raise(float score) {
        const float raised = larger(greatest, score), kept = exponential(greatest - raised);
        greatest = raised;
        total *= kept;
        KV_UNROLL
        for (int i = 0; i < 8; i++) sums[i] *= kept;
    }

    // `score` is no more than `greatest`, and stands for `count` times its weight.
    KV_INLINE void add(float score, float count, const float (&x)[8]) {
        const float weight = exponential(score - greatest);
        total = multiply_add(weight, count, total);
        KV_UNROLL
        for (int i = 0; i < 8; i++) sums[i] = multiply_add(weight, x[i], sums[i]);
    }

    // Adds `count` stored ones, which `stored` finds by their number, loading several at a time.
    template <u32 IN_FLIGHT, class Stored>
    KV_INLINE void add_all(u32 count, u32 head_size, u32 chunk, Stored stored) {
        KV_ROLLED
        for (u32 done = 0; done < count; done += IN_FLIGHT) {
            Partial parts[IN_FLIGHT];
            float peak = greatest;
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                parts[i] = load(stored(least(done + i, count - 1)), head_size, chunk);
                peak = larger(peak, parts[i].greatest);
            }
            raise(peak);
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                const float score =
                    done + i < count ? parts[i].greatest : as_float(NEGATIVE_INFINITY);
                add(score, parts[i].total, parts[i].sums);
            }
        }
    }
};

// A group has room for `width` queries of each of `heads` heads of the caches, and `count` exist.
struct Room {
    u32 threads;
    u32 heads;
    u32 width;
    u32 count;
};

// The queries of a group. `query_of` gives the `Query` of a head and a number below `count`.
template <class QueryOf>
struct Queries {
    const Thread& thread;
    const AttentionSpec spec;
    const AttentionArgs& args;
    const Room room;
    QueryOf query_of;

    // The shared memory that a kernel has to itself.
    KV_INLINE float* shared() const {
        return reinterpret_cast<float*>(thread.shared() + spec.reserved_words);
    }

    // Puts them at `to`, `pitch` floats apart, and changed as the keys were.
    KV_INLINE void load(u32 batch, float* to, u32 pitch) const {
        each_chunk(spec.k.head_size,
                   [&](bool exists, Query query, u32 number, u32 chunk) KV_LAMBDA {
                       u64 from = address_of(args.q, {batch, query.token}, query.head) +
                                  chunk * 8 * args.q.element;
                       float x[1][8] = {};
                       KV_UNROLL
                       for (u32 i = 0; i < 8; i++, from += args.q.element) {
                           if (chunk * 8 + i < spec.k.head_size) x[0][i] = load_float(spec.q, from);
                       }
                       if (spec.is_balanced) {
                           const float product = balance(query, chunk, x[0]);
                           if (spec.restores_means && exists)
                               mean_products(number)[chunk] = product;
                       }
                       transform(x, spec.k.hadamard);
                       if (exists) store_chunk(to + number * pitch + chunk * 8, x[0]);
                   });
        thread.sync_group();
    }

    // What the balance's means add to each score of a loaded query, where that matters.
    KV_INLINE float mean_score(u32 number) const {
        float sum = 0.0f;
        for (u32 chunk = 0; chunk < mean_words(); chunk++) sum += mean_products(number)[chunk];
        return sum * args.scale;
    }

    // Scores a sequence's exact copies with the queries that `load` has put at `loaded`, a thread
    // for each pair. They are few, so `weigh_copies` works in plain f32 too.
    KV_INLINE void score_copies(const Sequence& sequence, const float* loaded, u32 pitch) const {
        const Copies keys(args.k.remedies, sequence.batch);
        KV_ROLLED
        for (u32 item = thread.index_here(); item < room.heads * LINES * room.count;
             item += room.threads) {
            const u32 head = item / room.count / LINES, line = item / room.count % LINES;
            const u32 number = head * room.width + item % room.count, entry = keys.entry_in(line);
            const Query query = query_of(head, item % room.count);
            const u64 key = keys.address(line) + copy_offset(args.k.remedies, cache_head(query), 0);
            // Both would otherwise come from memory in several turns.
            const u64 value = Copies(args.v.remedies, sequence.batch).address(line) +
                              copy_offset(args.v.remedies, cache_head(query), 0);
            for (u32 byte = 0; byte < 2 * spec.k.head_size; byte += 64) prefetch(key + byte);
            for (u32 byte = 0; byte < 2 * spec.v.head_size; byte += 64) prefetch(value + byte);
            float dot = 0.0f;
            for (u32 column = 0; column < spec.k.head_size; column += 8) {
                float k[8], q[8];
                load_copy(key + 2 * column, k);
                load_chunk(loaded + number * pitch + column, q);
                KV_UNROLL
                for (int i = 0; i < 8; i++) dot = multiply_add(k[i], q[i], dot);
            }
            const Sight sight = sequence.sight_of(query);
            const float score = multiply_add(dot, args.scale, mean_score(number));
            copy_scores(number)[line] =
                sight.seen.has(entry)
                    ? capped_score(spec, args, score) + sequence.mask_at(sight.mask, entry)
                    : as_float(NEGATIVE_INFINITY);
        }
        thread.sync_group();
    }

    // Where in shared memory a team leaves its partial result of a query.
    KV_INLINE float* result(u32 team, u32 number) const {
        return shared() +
               (team * room.heads * room.width + number) * partial_pitch(spec.v.head_size);
    }

    // Adds up what `teams` teams have left, and writes it to the output or to its part of scratch.
    template <u32 IN_FLIGHT>
    KV_INLINE void conclude(u32 teams, u32 batch, u32 part, bool adds_copies) const {
        thread.sync_group();
        const u32 size = spec.v.head_size;
        each_chunk(size, [&](bool exists, Query query, u32 number, u32 chunk) KV_LAMBDA {
            const float sink = part == WHOLE ? sink_of(query) : as_float(NEGATIVE_INFINITY);
            Partial sum;
            sum.greatest = larger(sum.greatest, sink);
            sum.total = exponential(sink - sum.greatest);
            sum.add_all<IN_FLIGHT>(exists ? teams : 0, size, chunk,
                                   [&](u32 team) KV_LAMBDA { return result(team, number); });
            if (exists && adds_copies) weigh_copies<8>(batch, query, number, chunk, sum);
            if (part == WHOLE) return write(sum, batch, query, chunk, exists);
            if (exists) sum.store(in_scratch(part, query), size, chunk);
        });
        thread.sync_group();
    }

    KV_INLINE float* in_scratch(u32 part, Query query) const {
        const u32 number = (part * args.tokens + query.token) * args.heads.value + query.head;
        return global<float>(args.scratch) + number * partial_pitch(spec.v.head_size);
    }

    // Gives each chunk's query, and that one's number in the room. All threads make every round,
    // since a Hadamard transform needs them to.
    template <class Visit>
    KV_INLINE void each_chunk(u32 head_size, Visit visit) const {
        const u32 chunks = chunks_in(head_size), items = room.count * room.heads * chunks;
        for (u32 first = 0; first < items; first += room.threads) {
            const u32 item = first + thread.index_here(), own = least(item, items - 1) / chunks;
            const u32 head = own % room.heads, number = own / room.heads;
            visit(item < items, query_of(head, number), head * room.width + number, item % chunks);
        }
    }

    KV_INLINE u32 cache_head(Query query) const { return divide(query.head, args.group_size); }

    // The end of the reserved words has these two for each query.
    KV_INLINE u32 mean_words() const { return spec.restores_means ? spec.k.head_size / 8 : 0; }
    KV_INLINE float* mean_products(u32 number) const {
        return shared() - (number + 1) * (mean_words() + spec.has_copies * LINES);
    }
    KV_INLINE float* copy_scores(u32 number) const { return mean_products(number) + mean_words(); }

    // Gives the chunk's product with the means.
    KV_INLINE float balance(Query query, u32 chunk, float (&x)[8]) const {
        const Balance<8> own = load_balance<8>(args.k.remedies, cache_head(query), chunk * 8);
        float product = 0.0f;
        KV_UNROLL
        for (u32 i = 0; i < 8; i++) {
            product = multiply_add(x[i], own.means[i], product);
            x[i] *= own.scales[i];
        }
        return product;
    }

    // Adds the scored copies to `sum`, or the share of one of several teams.
    template <u32 IN_FLIGHT>
    KV_INLINE void weigh_copies(u32 batch, Query query, u32 number, u32 chunk, Partial& sum,
                                u32 team = 0, u32 teams = 1) const {
        static_assert(LINES % IN_FLIGHT == 0);
        const float* scores = copy_scores(number);
        const Copies values(args.v.remedies, batch);
        const u64 offset = copy_offset(args.v.remedies, cache_head(query), chunk * 8);
        KV_ROLLED
        for (u32 first = team * IN_FLIGHT; first < LINES; first += teams * IN_FLIGHT) {
            Stored stored[IN_FLIGHT];
            float greatest = LEAST_FLOAT;
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                stored[i] = load_bytes<16>(values.address(first + i) + offset);
                greatest = larger(greatest, scores[first + i]);
            }
            sum.raise(greatest);
            KV_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                float value[8];
                decode_elements(BF16, stored[i], 1.0f, value);
                // A hidden line may hold NaN.
                if (as_bits(scores[first + i]) != NEGATIVE_INFINITY)
                    sum.add(scores[first + i], 1.0f, value);
            }
        }
    }

    KV_INLINE void transform(float (&x)[1][8], u32 size) const {
        if (size != 0) hadamard(thread, room.threads, x, size, hadamard_scale(size));
    }

    KV_INLINE float sink_of(Query query) const {
        if (spec.sinks == ABSENT) return as_float(NEGATIVE_INFINITY);
        return load_float(spec.sinks, args.sinks.address + query.head * args.sinks.element);
    }

    KV_INLINE void write(const Partial& sum, u32 batch, Query query, u32 chunk, bool exists) const {
        const float reciprocal = reciprocal_or_zero(sum.total);
        float x[1][8];
        KV_UNROLL
        for (int i = 0; i < 8; i++) x[0][i] = sum.sums[i] * reciprocal;
        transform(x, spec.v.hadamard);
        if (!exists) return;
        const Stored stored = encode_elements(spec.out, x[0], 1.0f);
        u64 to =
            address_of(args.out, {batch, query.token}, query.head) + chunk * 8 * args.out.element;
        KV_UNROLL
        for (u32 i = 0; i < 8; i++, to += args.out.element) {
            if (chunk * 8 + i >= spec.v.head_size) continue;
            store_elements<1>(spec.out, to, {{element(spec.out, stored, i)}});
        }
        if (args.lse.address == 0 || chunk != 0) return;
        *global<float>(address_of(args.lse, {batch, query.token}, query.head)) =
            sum.greatest + logarithm(sum.total);
    }
};

template <class QueryOf>
KV_INLINE Queries<QueryOf> queries_of(const Thread& thread, const AttentionSpec spec,
                                      const AttentionArgs& args, Room room, QueryOf query_of) {
    return {thread, spec, args, room, query_of};
}

KV_INLINE Reader reader_of(const CacheSpec spec, const CacheArgs& args) {
    return {spec.dtype, spec.coding, args.codes, args.scales, args.rows};
}

}  // namespace kvrope
