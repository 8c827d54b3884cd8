// Which entries the queries of a sequence see, and where those lie.
#pragma once

#include "access/reader.h"
#include "attention/args.h"

namespace kvrope {

constexpr u32 NEGATIVE_INFINITY = 0xff800000;

template <class T>
KV_INLINE T least(T a, T b) {
    return a < b ? a : b;
}

template <class T>
KV_INLINE T most(T a, T b) {
    return a < b ? b : a;
}

// A length or a start, cut short so that sums of them can't overflow.
KV_INLINE i64 load_number(DType dtype, u64 address) {
    if (dtype == I64) return most(least(*global<const i64>(address), 1ll << 61), -(1ll << 61));
    return dtype == I32 ? i64(*global<const i32>(address)) : i64(*global<const u32>(address));
}

struct Entries {
    u32 first;
    u32 end;

    KV_INLINE bool has(u32 entry) const { return (first <= entry) & (entry < end); }
};

// One head of one token.
struct Query {
    u32 token;
    u32 head;
};

// What one query makes of its sequence's entries.
struct Sight {
    Entries seen;
    // The address of its row of the mask.
    u64 mask;
};

class Sequence {
  public:
    u32 batch;
    // What some query sees lies in `reach`, and every query sees `common`.
    Entries reach;
    Entries common;

    KV_INLINE Sequence(const AttentionSpec spec, const AttentionArgs& args, u32 batch)
        : batch(batch), spec(spec), args(args), length(0) {
        if (spec.lengths != ABSENT) {
            length = load_number(spec.lengths, args.lengths.address + batch * args.lengths.batch);
        }
        const Entries oldest = seen_by(0), newest = seen_by(args.tokens - 1);
        reach = {oldest.first, newest.end};
        common = {newest.first, oldest.end};
        if (!has_own_starts()) return;
        for (u32 token = 0; token < args.tokens; token++) {
            const u32 first = seen_by(token).first;
            reach.first = least(reach.first, first);
            common.first = most(common.first, first);
        }
    }

    KV_INLINE bool is_too_long() const { return length > i64(args.entries); }

    KV_INLINE Entries seen_by(u32 token) const {
        const i64 entries = args.entries;
        i64 first = 0, end = entries;
        if (spec.lengths != ABSENT) {
            end = length - args.tokens + token + 1;
            first = most(first, end - i64(args.window));
        }
        if (spec.starts != ABSENT) {
            first = most(first, load_number(spec.starts, address_of(args.starts, {batch, token})));
        }
        return {u32(least(first, entries)), u32(least(most(end, 0ll), entries))};
    }

    // An entry that no query sees may hold NaN, so it must not be read.
    KV_INLINE bool is_seen(u32 entry) const {
        if (!has_own_starts() || common.has(entry)) return reach.has(entry);
        for (u32 token = 0; token < args.tokens; token++) {
            if (seen_by(token).has(entry)) return true;
        }
        return false;
    }

    KV_INLINE u32 tiles() const {
        return reach.first < reach.end ? (reach.end + TILE - 1) / TILE - reach.first / TILE : 0;
    }

    KV_INLINE u32 tile_start(u32 tile) const { return (reach.first / TILE + tile) * TILE; }

    // The bits of an entry's index. Nothing is computed from them, so the load stays in flight.
    KV_INLINE u64 load_index(u32 entry) const {
        if (spec.indices == ABSENT || !reach.has(entry)) return 0;
        const u64 address = address_of(args.indices, {batch, divide(entry, args.page_size)});
        return spec.indices == I64 ? *global<const u64>(address) : *global<const u32>(address);
    }

    // The row of an entry with these bits of index. It is negative if there is nothing to read.
    KV_INLINE i64 row_of(u32 entry, u64 bits) const {
        const bool seen = is_seen(entry);
        if (spec.indices == ABSENT) return seen ? i64(entry) : -1;
        const i64 index = spec.indices == I64 ? i64(bits) : widened_row(spec.indices, u32(bits));
        if (seen & (index >= i64(args.index_limit))) raise_flag(args.fault);
        const u64 row = entry + (u64(index) - divide(entry, args.page_size)) * args.page_size.value;
        return (seen & (u64(index) < args.index_limit)) ? i64(row) : -1;
    }

    KV_INLINE u64 mask_row(Query query) const {
        return address_of(args.mask, {batch, query.token}, query.head);
    }

    KV_INLINE float mask_at(u64 row, u32 entry) const {
        if (spec.mask == ABSENT) return 0.0f;
        return load_float(spec.mask, row + least(entry, args.entries - 1) * args.mask.element);
    }

    KV_INLINE Sight sight_of(Query query) const { return {seen_by(query.token), mask_row(query)}; }

    // What is added to a score: the mask, or minus infinity for an entry that the query can't see.
    KV_INLINE float bias(const Sight& sight, u32 entry, bool has_row) const {
        const float mask = mask_at(sight.mask, entry);
        return (has_row & sight.seen.has(entry)) ? mask : as_float(NEGATIVE_INFINITY);
    }

  private:
    KV_INLINE bool has_own_starts() const {
        return spec.starts != ABSENT && args.starts.token != 0;
    }

    const AttentionSpec spec;
    const AttentionArgs& args;
    i64 length;
};

}  // namespace kvrope
