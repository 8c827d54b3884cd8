// Which elements a thread of the heads family holds.
//
// A team of neighbouring threads covers a head, one chunk each. Every thread takes that same chunk
// of several heads, which share its sines and cosines. With heads of 32 elements, chunks of V = 8
// and N = 2 chunks a thread, threads a to d are a team, and so are e to h:
//
//   columns   0..7  8..15  16..23  24..31
//   head 0     a      b      c       d       NEOX pairs column i with i + 16, so a is SHUFFLED
//   head 1     a      b      c       d       with c, and b with d.
//   head 2     e      f      g       h
//   head 3     e      f      g       h
//
// A head can also be cut into parts, of which the team covers one, and a thread has the same chunk
// in each. That fills a thread where heads are few, and shares the work on a head's scale. With the
// halves of the rotated span as two parts, a thread holds its OWN partners, and exchanges nothing:
//
//   head 0     a      b      a       b
//   head 1     c      d      c       d
#pragma once

#include "launch.h"

namespace kvrope {

// One thread's share of a lane: `N` chunks of `V` elements.
template <int V, int N, class Specs>
struct Seat : Specs {
    using Specs::lane;
    using Specs::spec;

    // The thread's place in its team, and the head of its first chunk.
    u32 member;
    u32 first_head;

    KV_INLINE bool halved() const { return N > 1 && lane.partner == OWN; }
    KV_INLINE u32 parts() const { return N > 1 ? lane.parts : 1; }
    KV_INLINE u32 team_size() const { return lane.head_size / (parts() * V); }
    KV_INLINE u32 column(int n) const {
        if (!halved()) return (member + n % parts() * team_size()) * V;
        const u32 rotating = spec.pairs / V;
        if (team_size() == rotating || member < rotating)
            return lane.offset + member * V + n % 2 * spec.pairs;
        // The other members share the elements around the span, numbered as if that weren't there.
        const u32 rest = (member - rotating + n % 2 * (team_size() - rotating)) * V;
        return rest < lane.offset ? rest : rest + 2 * spec.pairs;
    }

    KV_INLINE u32 heads_on(int n) const { return n / parts(); }
    KV_INLINE u32 head(int n) const { return first_head + heads_on(n); }

    // Usually a chunk lies in one half of the rotated span or outside it, and its first element
    // speaks for all. In a ragged span, such as 20 of 80, each element speaks for itself.
    KV_INLINE bool ragged() const {
        return lane.partner == SHARED && (lane.offset | spec.pairs) % V;
    }

    // It wraps for an element before the span.
    KV_INLINE u32 into_span(int i) const { return column(0) + (ragged() ? i : 0) - lane.offset; }

    KV_INLINE bool rotates(int i) const {
        if (lane.partner == UNROTATED) return false;
        return 2 * spec.pairs == lane.head_size || into_span(i) < 2 * spec.pairs;
    }

    KV_INLINE bool is_second(int i) const { return into_span(i) >= spec.pairs; }

    // The pair of element `i`, or with ADJACENT partners the chunk's pair `i`. Outside the span it
    // is some pair too, so that loads need no branch.
    KV_INLINE u32 pair(int i) const {
        if (lane.partner == ADJACENT) return (rotates(0) ? into_span(0) / 2 : 0) + i;
        return (rotates(i) ? into_span(i) % spec.pairs : 0) + (ragged() ? 0 : i);
    }

    // The bits of a chunk's `word` that belong to rotated elements. Pairs of elements go together.
    KV_INLINE u32 rotated_bits(DType dtype, int word) const {
        const u32 first = word * 4 / block_bytes(dtype), last = first + 3 / block_bytes(dtype);
        return (rotates(first) ? 0xffff : 0) | (rotates(last) ? 0xffff0000 : 0);
    }
};

}  // namespace kvrope
