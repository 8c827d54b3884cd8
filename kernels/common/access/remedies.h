// The balance of a cache's keys, and its exact copies. src/op/remedies.rs has their layout.
#pragma once

#include "access/chunk.h"
#include "access/token.h"

namespace kvrope {

// Of `V` neighbouring channels.
template <int V>
struct Balance {
    float means[V];
    float scales[V];
};

template <int V>
KV_INLINE Balance<V> load_balance(const RemedyArgs& args, u32 head, u32 column) {
    const u64 means = args.balance + 4 * (2 * u64(head) * args.head_size + column);
    Balance<V> balance;
    decode_elements(F32, load_bytes<4 * V>(means), 1.0f, balance.means);
    decode_elements(F32, load_bytes<4 * V>(means + 4 * args.head_size), 1.0f, balance.scales);
    KV_UNROLL
    for (float& scale : balance.scales) scale = scale == 0.0f ? 1.0f : scale;
    return balance;
}

template <int V>
KV_INLINE void apply_balance(const RemedyArgs& args, u32 head, u32 column, bool undoes,
                             float (&x)[V]) {
    const Balance<V> balance = load_balance<V>(args, head, column);
    KV_UNROLL
    for (int i = 0; i < V; i++) {
        x[i] = undoes ? multiply_add(x[i], balance.scales[i], balance.means[i])
                      : (x[i] - balance.means[i]) * reciprocal_of(balance.scales[i]);
    }
}

// The copies of one sequence.
class Copies {
  public:
    static constexpr u32 NONE = ~0u;

    KV_INLINE Copies(const RemedyArgs& args, u32 sequence)
        : args(args), offset(sequence * args.pitch) {}

    KV_INLINE u32 line_of(u32 entry) const {
        const bool is_first = entry - header()[0] < FIRST_LINES;
        return is_first ? entry % FIRST_LINES : FIRST_LINES + entry % (LINES - FIRST_LINES);
    }

    KV_INLINE u32& tag(u32 line) const { return header()[1 + line]; }
    KV_INLINE bool holds(u32 entry) const { return tag(line_of(entry)) == entry + 1; }

    // Whatever the tags hold, this agrees with `holds`, so that no entry counts twice.
    KV_INLINE u32 entry_in(u32 line) const {
        const u32 entry = line < LINES ? tag(line) - 1 : NONE;
        return line_of(entry) == line ? entry : NONE;
    }

    // The address of a line in the first head.
    KV_INLINE u64 address(u32 line) const {
        return args.lines + offset + 2 * line * args.head_size;
    }

  private:
    KV_INLINE u32* header() const { return global<u32>(args.header + offset); }

    const RemedyArgs& args;
    u64 offset;
};

// From a line in the first head to one of its elements in any.
KV_INLINE u64 copy_offset(const RemedyArgs& args, u32 head, u32 column) {
    return 2 * (u64(head) * LINES * args.head_size + column);
}

template <int V>
KV_INLINE void load_copy(u64 address, float (&x)[V]) {
    decode_elements(BF16, load_bytes<2 * V>(address), 1.0f, x);
}

template <int V>
KV_INLINE void store_copy(u64 address, const float (&x)[V]) {
    store_bytes<2 * V>(address, encode_elements(BF16, x, 1.0f));
}

// The address of a token's line in the first head, or 0 if it has none. `row` is its index, which
// is in range, and `place` its place in the row. A token that claims the line also tags it.
template <class Specs>
KV_INLINE u64 find_copy(Specs specs, const HeadsArgs& args, const RemedyArgs& own,
                        const Token& token, u32 row, u32 place) {
    const u32 entries = own.entries.value;
    const u32 slot = specs.lane.gathers || specs.lane.scatters
                         ? row * args.sharers.value + place
                         : token.batch * entries + token.index;
    const u32 sequence = divide(slot, own.entries), entry = slot - sequence * entries;
    const Copies copies(own, sequence);
    const u32 line = copies.line_of(entry);
    if (!(specs.lane.style & CLAIMS_LINES)) return copies.holds(entry) ? copies.address(line) : 0;

    // A later token's entry, which is `entries` once this sequence's tokens have ended.
    const auto entry_of = [&](u32 index) KV_LAMBDA {
        const Token later = {token.batch, index};
        const i64 other = row_of(args, specs.spec.rows, specs.spec.screens_rows, later,
                                 address_of(args.rows, later));
        const u64 own = other - sequence * entries;
        return other < 0 ? Copies::NONE : own < entries ? u32(own) : entries;
    };
    const auto shares_line = [&](u32 other) KV_LAMBDA {
        return other < entries && copies.line_of(other) == line;
    };
    if (line >= FIRST_LINES) {
        // In a prompt, the token that is one turn of the ring later settles it at once.
        const u32 tokens = args.batch_tokens.value, next_turn = token.index + LINES - FIRST_LINES;
        if (next_turn < tokens && shares_line(entry_of(next_turn))) return 0;
        for (u32 index = token.index + 1; index < tokens; index++) {
            const u32 other = entry_of(index);
            if (other == entries) break;
            if (shares_line(other)) return 0;
        }
    }
    if (token.team == 0) copies.tag(line) = entry + 1;
    return copies.address(line);
}

}  // namespace kvrope
