// Who works on what. Only the device knows the lengths, so each group finds its own work.
//
// The sequences' tiles are laid end to end, and that line is cut into equal shares. A share has one
// group of threads for each slice of the queries, which takes the share's segments in turn:
//
//   sequences:  |      0      | 1 |2|               3               |
//   shares:     |    0    |    1    |    2    |    3    |    4    |5|
//
// Sequences 1 and 2 are whole, so share 1 writes their output. The others leave a partial result in
// scratch memory for each of their segments, and the merge kernel adds those up. Whichever writes a
// sequence's output also attends to its exact copies.
#pragma once

#include "attention/sequence.h"

namespace kvrope {

// The part of a segment that is a whole sequence.
constexpr u32 WHOLE = ~0u;

// Some of a sequence's tiles. Its segments take them in turns:
//
//   segment:  0 1 2 0 1 2 0 1 2 0 1 0 1
//
// So the groups sweep through memory together, which is quicker than through many places at once,
// and each gets its share of whatever a mask leaves.
class Segment {
  public:
    u32 tiles;
    // Where its result goes in scratch memory.
    u32 part;

    // It has `tiles` of the sequence's `all` after the first `skipped`, and none has over `turns`.
    KV_INLINE Segment(u32 all, u32 turns, u32 skipped, u32 tiles, u32 part)
        : tiles(tiles),
          part(part),
          turns(turns),
          turn_size(all / turns),
          larger_turns(all % turns),
          first_turn(skipped % turns),
          place(skipped / turns) {}

    // A segment that starts in a later turn goes on at the next place of the first.
    KV_INLINE u32 tile(u32 number) const {
        const bool wraps = first_turn + number >= turns;
        const u32 turn = first_turn + number - (wraps ? turns : 0);
        return turn * turn_size + least(turn, larger_turns) + place + wraps;
    }

  private:
    u32 turns;
    u32 turn_size;
    u32 larger_turns;
    u32 first_turn;
    u32 place;
};

// A share has at most two segments that aren't whole: one that goes on with a sequence, and one
// that starts a sequence.
KV_INLINE u32 part_of(u32 share, bool starts_sequence) { return 2 * share + starts_sequence; }

// The queries of one group: up to `width` of those that read each of some neighbouring heads of
// the caches.
class Slice {
  public:
    u32 share;
    u32 first_head;
    // The queries that it has of each head.
    u32 count;

    KV_INLINE Slice(const Thread& thread, const AttentionArgs& args, u32 heads, u32 width)
        : share(divide(thread.group(), args.slices)), args(args) {
        const u32 slice = thread.group() - share * args.slices.value;
        const u32 head_run = divide(slice, args.sibling_slices);
        first_head = head_run * heads;
        first_query = (slice - head_run * args.sibling_slices.value) * width;
        count = least(width, args.tokens * args.group_size.value - first_query);
    }

    // `head` counts from the first. Past a head's last query, it gives that again.
    KV_INLINE Query query(u32 head, u32 number) const {
        const u32 own = first_query + least(number, count - 1);
        const u32 token = divide(own, args.group_size);
        return {token, (first_head + head - token) * args.group_size.value + own};
    }

  private:
    const AttentionArgs& args;
    u32 first_query;
};

// Every sub-group works the line out by itself, and all its threads must make the same calls.
class Schedule {
  public:
    KV_INLINE Schedule(const Thread& thread, const AttentionSpec spec, const AttentionArgs& args)
        : thread(thread), spec(spec), args(args) {}

    // Setting a sequence up counts as some tiles too, which also gives an empty one an owner.
    KV_INLINE u32 cost_of(const Sequence& sequence) const {
        return args.start_cost + sequence.tiles();
    }

    // Where a sequence starts on the line.
    KV_INLINE u32 start_of(u32 batch) const { return batch == 0 ? 0 : scan(0, batch).total; }

    KV_INLINE u32 share_size() const {
        const u32 total = args.batches == 1 ? cost_of({spec, args, 0}) : start_of(args.batches);
        return most((total + args.shares - 1) / args.shares, args.least_share);
    }

    struct Found {
        u32 batch;
        u32 start;
    };

    // The last sequence that starts at or before `position`. Each round narrows the search down to
    // one lane's run of sequences.
    KV_INLINE Found find(u32 position) const {
        Found found = {0, 0};
        for (u32 count = args.batches; count > 1;) {
            const Scan sums = scan(found.batch, count);
            const u32 run = run_of(count), skipped = lane() * run;
            const bool is_before = skipped < count && found.start + sums.before <= position;
            const u32 passed = greatest(is_before ? skipped : 0);
            found = {found.batch + passed, found.start + greatest(is_before ? sums.before : 0)};
            count = least(run, count - passed);
        }
        return found;
    }

    // Calls `visit` with each sequence of a share, and the share's segment of it.
    template <class Visit>
    KV_INLINE void each_segment(u32 share, Visit visit) const {
        const bool is_cut = args.shares != 0;
        const u32 size = is_cut ? share_size() : ~0u, first = is_cut ? share * size : 0;
        const u32 end = first + size, batches = is_cut ? args.batches : share + 1;
        Found at = is_cut ? find(first) : Found{share, 0};
        for (; at.batch < batches && at.start < end; at.batch++) {
            const Sequence sequence(spec, args, at.batch);
            const u32 tiles_start = at.start + args.start_cost, next = at.start + cost_of(sequence);
            if (next <= first) return;
            if (sequence.is_too_long()) raise_flag(args.fault);
            const bool starts = at.start >= first;
            const u32 skipped = most(first, tiles_start) - tiles_start;
            const u32 tiles = most(least(end, next), tiles_start) - tiles_start - skipped;
            const u32 part = starts && next <= end ? WHOLE : part_of(share, starts);
            visit(sequence, Segment(sequence.tiles(), size, skipped, tiles, part));
            at.start = next;
        }
    }

  private:
    struct Scan {
        u32 before;
        u32 total;
    };

    KV_INLINE u32 lane() const { return thread.index() % thread.subgroup_size(); }
    KV_INLINE u32 run_of(u32 count) const { return (count - 1) / thread.subgroup_size() + 1; }

    // Deals `count` sequences to the lanes in runs, and sums the costs of the earlier lanes' and of
    // all.
    KV_INLINE Scan scan(u32 first, u32 count) const {
        Scan sums = {0, 0};
        const u32 run = run_of(count), end = least((lane() + 1) * run, count);
        KV_ROLLED
        for (u32 i = lane() * run; i < end; i++) sums.total += cost_of({spec, args, first + i});
        for (u32 mask = 1; mask < thread.subgroup_size(); mask *= 2) {
            const u32 other = thread.shuffle_xor(sums.total, mask);
            sums = {lane() & mask ? sums.before + other : sums.before, sums.total + other};
        }
        return {sums.before, thread.uniform(sums.total)};
    }

    KV_INLINE u32 greatest(u32 value) const {
        for (u32 mask = 1; mask < thread.subgroup_size(); mask *= 2) {
            value = most(value, thread.shuffle_xor(value, mask));
        }
        return thread.uniform(value);
    }

    const Thread& thread;
    const AttentionSpec spec;
    const AttentionArgs& args;
};

}  // namespace kvrope
