// Brings a team's tiles into shared memory, and passes over those that a mask hides.
//
// A team's heads are neighbours, so each slot holds a few long runs of bytes for it, called planes.
// They are copied as they are, whatever their format.
#pragma once

#include "attention/instructions.cuh"
#include "attention/schedule.h"

namespace kvrope {

struct Tile {
    static constexpr u32 NONE = ~0u;
    // In `flags`, above one bit for each entry that has a row.
    static constexpr u32 IS_MASKED = 1 << TILE;
    // The flags of a tile that every query sees whole, with nothing added to its scores.
    static constexpr u32 PLAIN = IS_MASKED - 1;

    u32 first_entry;
    u32 flags;
};

// All warps of a team make the same calls, and get the same answers.
template <class Specs>
class Feed {
    static constexpr TensorCoreSpec spec = Specs::spec;
    static constexpr u32 WARPS = spec.heads * spec.warps_a_head;
    // The tiles whose mask is looked at together.
    static constexpr u32 LOOKAHEAD = 16;

  public:
    KV_INLINE Feed(const AttentionArgs& args, const Slice& slice, const Sequence& sequence,
                   u32 warp, u32 lane, u32 first_tile, u32 end_tile)
        : args(args),
          slice(slice),
          sequence(sequence),
          warp(warp),
          lane(lane),
          cursor(first_tile),
          end_tile(end_tile) {
        KV_UNROLL
        for (u32 plane = 0; plane < 4; plane++) {
            const PlaneArgs& own = args.planes[plane];
            origins[plane] = own.address + sequence.batch * own.batch + slice.first_head * own.head;
        }
        advance();
    }

    // Starts copying the next tile, as one batch of copies.
    KV_INLINE Tile start(u8* stage) {
        Tile tile = upcoming;
        if (tile.first_entry != Tile::NONE) {
            const i32 row = i32(sequence.row_of(tile.first_entry + lane % TILE, index));
            tile.flags |= lanes_where(row >= 0) & Tile::PLAIN;
            copy_rows(row, stage);
            advance();
        }
        commit_copies();
        return tile;
    }

  private:
    // Picks the tile after this one, and starts loading its indices.
    KV_INLINE void advance() {
        u32 tile = cursor;
        bool is_masked = false;
        if constexpr (spec.attention.mask == ABSENT) {
            cursor++;
        } else {
            for (; u16(shown) == 0 && cursor < end_tile; cursor += LOOKAHEAD) shown = look_ahead();
            const u32 own = lowest_bit(shown | 1 << LOOKAHEAD);
            tile = own == LOOKAHEAD ? end_tile : cursor - LOOKAHEAD + own;
            is_masked = shown >> own >> LOOKAHEAD & 1;
            shown &= ~(1 << own);
        }
        if (tile >= end_tile) return void(upcoming = {Tile::NONE, 0});
        const u32 first = sequence.tile_start(tile);
        const bool is_common =
            sequence.common.first <= first && first + TILE <= sequence.common.end;
        upcoming = {first, is_masked || !is_common ? Tile::IS_MASKED : 0};
        index = sequence.load_index(first + lane % TILE);
    }

    // Gives a bit for each of the next tiles that the mask shows to some query, and above those one
    // for each in which it isn't all zeros.
    KV_INLINE u32 look_ahead() const {
        const u32 group_size = args.group_size.value, first_head = slice.first_head * group_size;
        const u32 end_head = first_head + (args.mask.head == 0 ? 1 : spec.heads * group_size);
        const u32 last_token = slice.query(spec.warps_a_head * spec.octets * 8 - 1).token;
        const auto entry = [&](u32 i) { return sequence.tile_start(cursor + i) + lane % TILE; };
        u32 bits = 0;
        for (u32 token = slice.query(0).token; token <= last_token; token++) {
            for (u32 head = first_head; head < end_head; head++) {
                KV_UNROLL
                for (u32 even = 0; even < LOOKAHEAD; even += 2) {
                    const u32 i = even + lane / TILE;
                    const float mask = sequence.mask_at(token, head, entry(i));
                    const bool shows =
                        as_bits(mask) != NEGATIVE_INFINITY && entry(i) < sequence.reach.end;
                    bits |= (shows | (mask != 0.0f) << LOOKAHEAD) << i;
                }
            }
        }
        const u32 count = least(end_tile - cursor, LOOKAHEAD);
        // An index past the end raises the fault even where the mask hides its entries.
        for (u32 i = lane / TILE; spec.attention.indices != ABSENT && i < count; i += 2) {
            sequence.row_of(entry(i), sequence.load_index(entry(i)));
        }
        return union_of_lanes(bits) & ((1 << count) - 1) * (1 + (1 << LOOKAHEAD));
    }

    // Lane i has the row of the tile's entry i. An entry without one becomes zeros.
    KV_INLINE void copy_rows(i32 rows, u8* stage) const {
        constexpr u32 A_WARP = 32 / spec.row_lanes;
        KV_UNROLL
        for (u32 first = 0; first < TILE; first += WARPS * A_WARP) {
            const u32 entry = first + warp * A_WARP + lane / spec.row_lanes;
            const i32 row = from_lane(rows, entry % TILE);
            if (first + WARPS * A_WARP > TILE && entry >= TILE) continue;
            copy_row<0>(row, entry, stage);
        }
    }

    template <u32 PLANE>
    KV_INLINE void copy_row(i32 row, u32 entry, u8* stage) const {
        constexpr PlaneSpec plane = spec.planes[PLANE];
        if constexpr (plane.bytes != 0) {
            const Rows& rows = args.planes[PLANE].rows;
            const u32 safe = most(row, 0), own = lane % spec.row_lanes * plane.width;
            u64 from = origins[PLANE] + own + u64(safe) * u32(rows.stride);
            if (plane.has_page_gaps) from += divide(safe, rows.page_size) * rows.page_gap;
            u8* to = stage + plane.offset + entry * plane.pitch + own;
            constexpr u32 ROUND = spec.row_lanes * plane.width;
            KV_UNROLL
            for (u32 done = 0; done < plane.bytes; done += ROUND) {
                if (done + ROUND > plane.bytes && done + own >= plane.bytes) continue;
                start_copy<plane.width>(to + done, from + done, row >= 0);
            }
        }
        if constexpr (PLANE < 3) copy_row<PLANE + 1>(row, entry, stage);
    }

    const AttentionArgs& args;
    const Slice& slice;
    const Sequence& sequence;
    u32 warp;
    u32 lane;
    // The first tile that hasn't been looked at.
    u32 cursor;
    u32 end_tile;
    // What `look_ahead` gave, less the tiles that have been picked.
    u32 shown = 0;
    Tile upcoming;
    u64 index = 0;
    u64 origins[4];
};

}  // namespace kvrope
