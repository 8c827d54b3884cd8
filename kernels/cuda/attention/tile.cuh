// One head of a tile's keys or values in shared memory, as operands for the tensor cores.
//
// A product takes 16 entries by 16 elements, which is called a step. Keys are multiplied along
// their elements and values along their entries, so a lane's word holds:
//
//   keys:    units 2 c and 2 c + 1 of entry r           in lane 4 r + c
//   values:  unit r of entries 2 c and 2 c + 1
//
// The order of a head's elements is free, as long as the queries and the output follow it. So codes
// are used in the order in which they come out of their units.
#pragma once

#include "attention/halves.cuh"
#include "attention/queries.h"
#include "attention/stage.cuh"

namespace kvrope {

enum Role { KEYS, VALUES };

template <class Specs, Role ROLE>
class TileReader {
    static constexpr CacheSpec CACHE =
        ROLE == KEYS ? Specs::spec.attention.k : Specs::spec.attention.v;
    static constexpr PieceSpec CODES = Specs::spec.codes[ROLE], SCALES = Specs::spec.scales[ROLE];
    static constexpr DType DTYPE = CACHE.dtype;
    static constexpr u32 PAIRS = elements_a_unit(DTYPE), CHUNKS = CACHE.head_size / 8 / PAIRS;
    // A group of e2m1 can be half a chunk, which no product keeps apart. But with a scale in e4m3
    // its values are exact in f16, so they are scaled as they are decoded.
    static constexpr bool SCALES_CODES = DTYPE == E2M1 && CACHE.coding.scales == F8E4M3;
    static constexpr bool HAS_GROUPS = CACHE.coding.group != 0 && !SCALES_CODES;

  public:
    static constexpr bool IS_BF16 = DTYPE == BF16;
    static constexpr bool IS_SCALED = !is_bare(DTYPE) || HAS_GROUPS;
    static constexpr bool HAS_OFFSETS = header_bytes(DTYPE) == 4;
    static constexpr u32 STEPS = CACHE.head_size / 16;
    // A span is the elements that share a scale and an offset.
    static constexpr u32 SPAN_STEPS = (!is_bare(DTYPE) ? BLOCK
                                       : HAS_GROUPS    ? CACHE.coding.group
                                                       : CACHE.head_size) /
                                      16;
    static constexpr u32 SPANS = STEPS / SPAN_STEPS;
    // What the operands fall short of the values by, the scales aside.
    static constexpr float FACTOR = HalfCodec<DTYPE>::FACTOR * (SCALES_CODES ? 0x1p-7f : 1.0f);

    // `head` counts from the team's first.
    KV_INLINE TileReader(u32 stage, u32 head, u32 lane) : stage(stage), head(head), lane(lane) {}

    // The element that a unit stands for in the first or the second half of a step.
    static constexpr u32 element(u32 step, u32 half, u32 unit) {
        return element_at(DTYPE, (2 * step + half) / PAIRS, unit, (2 * step + half) % PAIRS);
    }

    // Calls `use` with the number and the operand of each step.
    template <class Use>
    KV_INLINE void each_step(Use use) const {
        KV_UNROLL
        for (u32 chunk = 0; chunk < CHUNKS; chunk += 2) {
            u32 words[4], pairs[4][PAIRS];
            load_words(chunk, words);
            KV_UNROLL
            for (u32 i = 0; i < 4; i++)
                decode(words[i], least(chunk + i / 2, CHUNKS - 1), i % 2, pairs[i]);
            KV_UNROLL
            for (u32 step = 0; step < PAIRS; step++) {
                if (chunk * PAIRS / 2 + step >= STEPS) continue;
                const auto quarter = [&](u32 half, u32 later_entries) {
                    return pairs[(2 * step + half) / PAIRS * 2 + later_entries]
                                [(2 * step + half) % PAIRS];
                };
                const u32 beside = quarter(1, 0), below = quarter(0, 1);
                use(chunk * PAIRS / 2 + step, {quarter(0, 0), ROLE == KEYS ? below : beside,
                                               ROLE == KEYS ? beside : below, quarter(1, 1)});
            }
        }
    }

    // The scale of a span, in the lane's earlier or later entry. Those are r and r + 8 for values
    // too, as in the scores.
    KV_INLINE float scale(u32 span, u32 later) const {
        if constexpr (!is_bare(DTYPE)) return header(span, later, 0);
        if constexpr (!HAS_GROUPS) return 1.0f;
        constexpr u32 BYTES = block_bytes(CACHE.coding.scales);
        const u32 at = locate(SCALES, lane / 4, later, 0, span * BYTES);
        const u32 bits = BYTES == 4 ? load_shared<u32>(at) : load_shared<u8>(at);
        return scale_from(CACHE.coding, bits, 1.0f);
    }

    KV_INLINE float offset(u32 span, u32 later) const { return header(span, later, 2); }

  private:
    static constexpr u32 chunk_offset(u32 chunk) {
        constexpr u32 IN_BLOCK = BLOCK / 8 / PAIRS;
        if (is_bare(DTYPE)) return chunk * 16;
        return chunk / IN_BLOCK * block_bytes(DTYPE) + codes_at(DTYPE) + chunk % IN_BLOCK * 16;
    }

    // Byte `column + known` of the head, in one of the earlier or the later eight entries.
    KV_INLINE u32 locate(PieceSpec piece, u32 entry, u32 later, u32 column, u32 known) const {
        return place_in(stage, piece.pitch, entry, head * piece.head + column,
                        piece.offset + later * 8 * piece.pitch + known);
    }

    KV_INLINE float header(u32 block, u32 later, u32 at) const {
        return from_f16(
            load_shared<u16>(locate(CODES, lane / 4, later, 0, block * block_bytes(DTYPE) + at)));
    }

    // The entry and the unit of a half of the lane's word.
    KV_INLINE u32 own_entry(u32 half) const {
        return ROLE == KEYS ? lane / 4 : lane % 4 * 2 + half;
    }
    KV_INLINE u32 own_unit(u32 half) const { return ROLE == KEYS ? lane % 4 * 2 + half : lane / 4; }

    // Gives the words of two chunks, each for the earlier and the later eight entries. Past the
    // last chunk, it loads that again.
    KV_INLINE void load_words(u32 chunk, u32 (&words)[4]) const {
        const u32 next = least(chunk + 1, CHUNKS - 1);
        if constexpr (is_bare(DTYPE) && (CODES.offset | CODES.head) % 16 == 0) {
            const u32 row =
                locate(CODES, lane % 16, 0, lane / 16 * (next - chunk) * 16, chunk * 16);
            return load_matrices<ROLE == VALUES>(row, words);
        }
        KV_UNROLL
        for (u32 i = 0; i < 4; i++) {
            const u32 offset = chunk_offset(i < 2 ? chunk : next);
            const auto at = [&](u32 half) {
                return locate(CODES, own_entry(half), i % 2, own_unit(half) * 2, offset);
            };
            if (ROLE == KEYS && ((CODES.offset + offset) | CODES.head) % 4 == 0) {
                words[i] = load_shared<u32>(at(0));
            } else {
                words[i] = pick_bytes(load_shared<u16>(at(0)), load_shared<u16>(at(1)), 0x5410);
            }
        }
    }

    KV_INLINE void decode(u32 word, u32 chunk, u32 later, u32 (&pairs)[PAIRS]) const {
        if constexpr (has_fifth_bit(DTYPE)) {
            const u32 bits[2] = {fifth_bits(chunk, later, 0), fifth_bits(chunk, later, 1)};
            HalfCodec<DTYPE>::decode(word, bits, pairs);
        } else {
            HalfCodec<DTYPE>::decode(word, pairs);
        }
        if constexpr (SCALES_CODES) {
            const u32 factors = scale_pair(chunk, later);
            KV_UNROLL
            for (u32& pair : pairs) pair = multiply_halves(pair, factors);
        }
    }

    // Those of the lower or upper nibbles, shifted so that each half starts with its own unit's.
    KV_INLINE u32 fifth_bits(u32 block, u32 later, u32 upper) const {
        const u32 offset = block * block_bytes(DTYPE) + header_bytes(DTYPE) + 2 * upper;
        const auto bits = [&](u32 half) {
            return load_shared<u16>(locate(CODES, own_entry(half), later, 0, offset));
        };
        if (ROLE == KEYS) return (bits(0) >> 2 * own_unit(0) & 15) * 0x4001;
        return pick_bytes(bits(0), bits(1), 0x5410) >> 2 * own_unit(0);
    }

    // The scales of the word's two units, times 2^7.
    KV_INLINE u32 scale_pair(u32 chunk, u32 later) const {
        constexpr u32 HALF_32768 = 0x7800;
        constexpr u32 GROUP_UNITS = CACHE.coding.group / 4;
        const auto bits = [&](u32 half) {
            return load_shared<u8>(locate(SCALES, own_entry(half), later, own_unit(0) / GROUP_UNITS,
                                          8 * chunk / GROUP_UNITS));
        };
        u32 pairs[2];
        HalfCodec<F8E4M3>::decode(pick_bytes(bits(0), bits(1), 0x4400), pairs);
        return multiply_halves(pairs[1], HALF_32768 * BOTH);
    }

    u32 stage;
    u32 head;
    u32 lane;
};

}  // namespace kvrope
