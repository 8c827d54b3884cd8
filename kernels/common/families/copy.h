// The copy family: cpy, set, set_rows and move_kv. A thread moves `N` chunks, a group's width
// apart, and has all their loads in flight before it stores one. With chunks of one element it
// takes any strides. Either side's rows can be picked by an index.
//
// Moves in order need no synchronisation. The grid then covers one row, and takes the pairs of
// indices in turns. A thread has the same columns at every turn, so it alone reads what it wrote.
#pragma once

#include "access/chunk.h"
#include "access/index.h"

namespace kvrope {

template <int V, int N>
KV_INLINE void copy(const Thread& thread, const CopySpec spec, const CopyArgs& args) {
    const u64 first = u64(thread.group()) * (N * COPY_THREADS) + thread.index();
    const u32 column = thread.index() * V;
    const bool wide = spec.general && args.wide;
    const bool gathers = spec.src_index != ABSENT, scatters = spec.dst_index != ABSENT;
    const auto find = [&](const WalkArgs& walk, DType dtype, u64(&address)[N]) KV_LAMBDA {
        const u32 chunks_an_item = is_block(dtype) ? BLOCK / V : 1;
        u32 items[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            items[n] = u32(first + n * COPY_THREADS) / chunks_an_item;
            if (wide) address[n] = locate_wide(walk, (first + n * COPY_THREADS) / chunks_an_item);
        }
        if (!wide) locate(walk, items, address);
    };

    u64 src[N] = {}, src_index[N] = {}, dst_index[N] = {};
    if (!spec.piecemeal) find(args.src.walk, spec.src, src);
    if (gathers) find(args.src.index, spec.src_index, src_index);
    if (scatters) find(args.dst.index, spec.dst_index, dst_index);
    thread.await_inputs();

    for (u64 turn = 0; turn < (spec.in_order ? args.turns : 1); turn++) {
        bool live[N];
        i64 from[N], to[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            live[n] = first + n * COPY_THREADS < args.chunks;
            const auto row = [&](DType dtype, const Side& side, u64 address) KV_LAMBDA {
                return live[n] && dtype != ABSENT
                           ? load_row(dtype, address + turn * side.turn_stride)
                           : -1;
            };
            from[n] = row(spec.src_index, args.src, src_index[n]);
            to[n] = row(spec.dst_index, args.dst, dst_index[n]);
        }
        Stored stored[N] = {};
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            // Padding on either side skips a pair before its other index can raise the fault.
            if (gathers) live[n] = to[n] >= 0 && check_row(from[n], args.src.rows, args.fault);
            const u64 address = src[n] + (gathers ? row_offset(args.src.rows, from[n]) : 0);
            if (live[n] && !spec.piecemeal) stored[n] = load<V>(spec.src, address, column);
        }
        // While the loads are in flight, in the registers that their addresses had.
        u64 dst[N];
        find(args.dst.walk, spec.dst.dtype, dst);
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            float x[V];
            decode(spec.src, stored[n], column, args.src.factor, x);
            if (N == 1 && spec.piecemeal && live[n]) {
                KV_UNROLL
                for (int i = 0; i < V; i++) {
                    const u64 item = first * V + i;
                    const u64 address =
                        wide ? locate_wide(args.src.walk, item) : locate(args.src.walk, u32(item));
                    x[i] = load_value(spec.src, address, 0, args.src.factor);
                }
            }
            stored[n] = encode(thread, spec.dst.dtype, x, args.dst.factor);
            if (gathers) {
                live[n] = live[n] && check_row(to[n], args.dst.rows, args.fault);
                dst[n] += row_offset(args.dst.rows, to[n]);
            } else if (scatters) {
                // Only a move has pages.
                live[n] = check_row(to[n], args.dst.rows, args.fault);
                dst[n] += to[n] * args.dst.rows.stride;
            }
        }
        store<V>(thread, COPY_THREADS, spec.dst, 0, stored, dst, live);
    }
}

}  // namespace kvrope
