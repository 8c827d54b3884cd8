// Where a tile's bytes lie in its stage of shared memory.
//
// A copy is quickest when a line of 128 bytes stays within one line, so rows are not padded. Then
// eight rows would start in the same few banks, and so each row permutes its pieces of 16 bytes:
//
//   rows of 128:  | 0 1 2 3 4 5 6 7 |      rows of 64:  | 0 1 2 3 | 0 1 2 3 |
//                 | 1 0 3 2 5 4 7 6 |                   | 1 0 3 2 | 1 0 3 2 |
//                 | 2 3 0 1 6 7 4 5 |                   | 2 3 0 1 | 2 3 0 1 |
#pragma once

#include "attention/instructions.cuh"

namespace kvrope {

constexpr u32 LINE = 128;

// The bytes within which pieces are permuted. Every row starts at a multiple of it.
constexpr u32 swizzle_bytes(u32 pitch) { return pitch % LINE == 0 ? LINE : pitch & -pitch; }

// The place of byte `column + known` of a row. `known` is a constant, most of which then ends up in
// the instruction.
KV_INLINE u32 place_in(u32 stage, u32 pitch, u32 row, u32 column, u32 known) {
    const u32 unit = swizzle_bytes(pitch), swizzle = row * unit / 8 & (unit - 16);
    return stage + ((row * pitch + column + known % unit) ^ swizzle) + known / unit * unit;
}

}  // namespace kvrope
