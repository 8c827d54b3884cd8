// The transpose family: a copy whose two sides are dense along different axes. A group turns one
// square tile in shared memory, so that both its loads and its stores are coalesced.
#pragma once

#include "access/chunk.h"
#include "access/index.h"

namespace kvrope {

// `V` divides both sides of the matrix.
template <int V>
KV_INLINE void transpose(const Thread& thread, const TransposeSpec spec,
                         const TransposeArgs& args) {
    constexpr u32 TILE = TRANSPOSE_TILE;
    // The odd pitch spreads a column over the banks.
    constexpr u32 PITCH = TILE + 1;
    constexpr u32 LINES_AT_ONCE = TRANSPOSE_THREADS / (TILE / V);
    constexpr int ROUNDS = TILE / LINES_AT_ONCE;

    const u32 strip = divide(thread.group(), args.row_tiles),
              matrix = divide(strip, args.column_tiles);
    const u64 row = u64(thread.group() - strip * args.row_tiles.value) * TILE;
    const u64 column = u64(strip - matrix * args.column_tiles.value) * TILE;
    const u32 rows = args.rows - row < TILE ? u32(args.rows - row) : TILE;
    const u32 columns = args.columns - column < TILE ? u32(args.columns - column) : TILE;
    const u32 along = thread.index() % (TILE / V) * V, line = thread.index() / (TILE / V);
    const u64 src = locate(args.src, matrix) + (row + line) * args.src_row_stride +
                    (column + along) * block_bytes(spec.src);
    const u64 dst = locate(args.dst, matrix) + (column + line) * args.dst_column_stride +
                    (row + along) * block_bytes(spec.dst);
    thread.await_inputs();

    Stored stored[ROUNDS] = {};
    KV_UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        const u32 skip = round * LINES_AT_ONCE;
        if (line + skip < rows && along < columns) {
            stored[round] = load<V>(spec.src, src + skip * args.src_row_stride, 0);
        }
    }
    u32* tile = thread.shared();
    float x[V];
    KV_UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        decode(spec.src, stored[round], 0, args.src_scale, x);
        KV_UNROLL
        for (int i = 0; i < V; i++)
            tile[(line + round * LINES_AT_ONCE) * PITCH + along + i] = as_bits(x[i]);
    }
    thread.sync_group();
    KV_UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        const u32 skip = round * LINES_AT_ONCE;
        KV_UNROLL
        for (int i = 0; i < V; i++) x[i] = as_float(tile[(along + i) * PITCH + line + skip]);
        if (line + skip < columns && along < rows) {
            store_elements<V>(spec.dst, dst + skip * args.dst_column_stride,
                              encode_elements(spec.dst, x, args.dst_reciprocal));
        }
    }
}

}  // namespace kvrope
