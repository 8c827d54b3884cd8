// Brings a team's tiles into shared memory, and passes over those that a mask hides.
//
// A team's heads are neighbours, so each slot holds a few long runs of bytes for it, called planes.
// They are copied as they are, whatever their format.
#pragma once

#include "access/remedies.h"
#include "attention/schedule.h"
#include "attention/stage.cuh"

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

// The entries of a sequence whose exact copies stand in for them. A lane knows those of two lines.
class CopiedEntries {
  public:
    KV_INLINE CopiedEntries(const AttentionSpec spec, const Copies& copies, u32 lane)
        : has_copies(spec.has_copies) {
        static_assert(LINES <= 64);
        if (!has_copies) return;
        entries[0] = copies.entry_in(lane), entries[1] = copies.entry_in(32 + lane);
        const bool is_first = lane < FIRST_LINES;
        gap.first = ~least_of_lanes(is_first ? ~(entries[0] + 1) : Copies::NONE);
        gap.end = least_of_lanes(least(is_first ? Copies::NONE : entries[0], entries[1]));
    }

    KV_INLINE Tile left_out_of(Tile tile) const {
        const auto bit = [&](u32 i) { return 1u << least(entries[i] - tile.first_entry, TILE); };
        if (has_copies && (tile.first_entry < gap.first || tile.first_entry + TILE > gap.end))
            tile.flags &= ~(union_of_lanes(bit(0) | bit(1)) & Tile::PLAIN);
        return tile;
    }

  private:
    bool has_copies;
    u32 entries[2] = {};
    // Between the first tokens and the latest, where nearly all tiles lie.
    Entries gap = {};
};

// All warps of a team make the same calls, and get the same answers.
template <class Specs>
class Feed {
    static constexpr TensorCoreSpec spec = Specs::spec;
    static constexpr u32 WARPS = spec.heads * spec.warps_a_head;

  public:
    KV_INLINE Feed(const AttentionArgs& args, const Slice& slice, const Sequence& sequence,
                   const Segment& segment, u32 team, u32 warp, u32 lane)
        : args(args),
          slice(slice),
          sequence(sequence),
          segment(segment),
          warp(warp),
          lane(lane),
          cursor(team) {
        KV_UNROLL
        for (u32 plane = 0; plane < 4; plane++) {
            const PlaneArgs& own = args.planes[plane];
            origins[plane] = own.address + sequence.batch * own.batch + slice.first_head * own.head;
        }
        advance();
    }

    // Starts copying the next tile, as one batch of copies.
    KV_INLINE Tile start(u32 stage) {
        Tile tile = upcoming;
        if (tile.first_entry != Tile::NONE) {
            const i32 row = i32(sequence.row_of(tile.first_entry + lane % TILE, index));
            tile.flags |= lanes_where(row >= 0) & Tile::PLAIN;
            // The next indices would otherwise wait behind these copies.
            advance();
            copy_rows(row, stage);
            // The compiler would otherwise doubt that all lanes agree on the upcoming tile.
            Thread{}.sync_subgroup();
        }
        commit_copies();
        return tile;
    }

  private:
    // Picks the tile after this one, and starts loading its indices.
    KV_INLINE void advance() {
        while (shown == 0 && cursor < segment.tiles) look_ahead();
        if (shown == 0) return void(upcoming = {Tile::NONE, 0});
        const u32 own = lowest_bit(shown);
        shown &= shown - 1;
        upcoming = {from_lane(first_entries, own), masked >> own & 1 ? Tile::IS_MASKED : 0};
        index = sequence.load_index(upcoming.first_entry + lane % TILE);
    }

    // Works out the team's next 32 tiles, one a lane.
    KV_INLINE void look_ahead() {
        const u32 number = cursor + lane * spec.teams;
        cursor += 32 * spec.teams;
        first_entries = sequence.tile_start(segment.tile(least(number, segment.tiles - 1)));
        shown = lanes_where(number < segment.tiles);
        masked = lanes_where(first_entries < sequence.common.first ||
                             first_entries + TILE > sequence.common.end);
        if constexpr (spec.attention.mask != ABSENT) read_mask();
    }

    // Drops the tiles that the mask hides from every query, and marks those where it isn't all
    // zeros.
    KV_INLINE void read_mask() {
        const u32 group_size = args.group_size.value, first_head = slice.first_head * group_size;
        const u32 end_head = first_head + (args.mask.head == 0 ? 1 : spec.heads * group_size);
        const u32 last_token = slice.query(0, slice.count - 1).token;
        const auto entry = [&](u32 tile) { return from_lane(first_entries, tile) + lane % TILE; };
        u32 shows = 0, adds = 0;
        KV_ROLLED
        for (u32 token = slice.query(0, 0).token; token <= last_token; token++) {
            KV_ROLLED
            for (u32 head = first_head; head < end_head; head++) {
                const u64 row = sequence.mask_row({token, head});
                KV_UNROLL
                for (u32 even = 0; even < 32; even += 2) {
                    const float mask = sequence.mask_at(row, entry(even + lane / TILE));
                    shows |= (as_bits(mask) != NEGATIVE_INFINITY) << even;
                    adds |= (mask != 0.0f) << even;
                }
            }
        }
        shown &= union_of_lanes(shows << lane / TILE);
        masked |= union_of_lanes(adds << lane / TILE);
        // An index past the end raises the fault even where the mask hides its entries.
        for (u32 tile = lane / TILE; spec.attention.indices != ABSENT && tile < 32; tile += 2) {
            const u32 own = entry(tile);
            sequence.row_of(own, sequence.load_index(own));
        }
    }

    // Lane i has the row of the tile's entry i. An entry without one becomes zeros.
    KV_INLINE void copy_rows(i32 rows, u32 stage) const {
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
    KV_INLINE void copy_row(i32 row, u32 entry, u32 stage) const {
        constexpr PlaneSpec plane = spec.planes[PLANE];
        if constexpr (plane.bytes != 0) {
            const Rows& rows = args.planes[PLANE].rows;
            // Lanes are shifted so that eight of them copy one line, wherever the row starts.
            constexpr u32 ROUND = spec.row_lanes * plane.width, UNIT = swizzle_bytes(plane.pitch);
            constexpr u32 MOST_SKIPPED = ROUND % LINE == 0 && plane.bytes > LINE ? LINE - UNIT : 0;
            const u32 skipped = MOST_SKIPPED == 0 ? 0 : entry * plane.pitch % LINE;
            const i32 column = lane % spec.row_lanes * plane.width - skipped;
            const u32 safe = most(row, 0);
            u64 from = origins[PLANE] + column + u64(safe) * u32(rows.stride);
            if (plane.has_page_gaps) from += divide(safe, rows.page_size) * rows.page_gap;
            KV_UNROLL
            for (u32 done = 0; done < plane.bytes + MOST_SKIPPED; done += ROUND) {
                const bool is_edge = done < MOST_SKIPPED || done + ROUND > plane.bytes;
                if (is_edge && column + done >= plane.bytes) continue;
                const u32 to = place_in(stage, plane.pitch, entry, column, plane.offset + done);
                start_copy<plane.width>(to, from + done, row >= 0);
            }
        }
        if constexpr (PLANE < 3) copy_row<PLANE + 1>(row, entry, stage);
    }

    const AttentionArgs& args;
    const Slice& slice;
    const Sequence& sequence;
    const Segment& segment;
    u32 warp;
    u32 lane;
    // The teams take the segment's tiles in turns. This is the first that hasn't been looked at.
    u32 cursor;
    // Of the tiles that have been looked at: the lane's own, and a bit for each that is still to
    // come and for each that is masked.
    u32 first_entries = 0;
    u32 shown = 0;
    u32 masked = 0;
    Tile upcoming;
    u64 index = 0;
    u64 origins[4];
};

}  // namespace kvrope
