// The copy family: cpy, set and set_rows. A thread moves `N` chunks, a group's width apart, and has
// all their loads in flight before it stores one. With chunks of one element it takes any strides.
#pragma once

#include "chunk.h"
#include "index.h"

namespace kvrope {

template <int V, int N>
KV_INLINE void copy(const Thread& thread, const CopySpec spec, const CopyArgs& args) {
    const u64 first = u64(thread.group()) * (N * COPY_THREADS) + thread.index();
    const u32 column = thread.index() * V;
    const bool wide = spec.general && args.wide;
    const auto find = [&](const Walk& walk, DType dtype, u64(&address)[N]) {
        const u32 chunks_an_item = is_block(dtype) ? BLOCK / V : 1;
        u32 items[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            items[n] = u32(first + n * COPY_THREADS) / chunks_an_item;
            if (wide) address[n] = locate_wide(walk, (first + n * COPY_THREADS) / chunks_an_item);
        }
        if (!wide) locate(walk, items, address);
    };

    u64 src[N] = {}, dst[N], index[N] = {};
    bool live[N];
    KV_UNROLL
    for (int n = 0; n < N; n++) live[n] = first + n * COPY_THREADS < args.chunks;
    if (!spec.gathers) find(args.src, spec.src, src);
    if (spec.rows != ABSENT) find(args.rows, spec.rows, index);
    thread.await_inputs();

    Stored stored[N] = {};
    i64 row[N];
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        row[n] = live[n] && spec.rows != ABSENT ? load_row(spec.rows, index[n]) : -1;
        if (live[n] && !spec.gathers) stored[n] = load<V>(spec.src, src[n], column);
    }
    // While the loads are in flight, in the registers that their addresses had.
    find(args.dst, spec.dst.dtype, dst);
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        float x[V];
        decode(spec.src, stored[n], column, args.src_scale, x);
        if (N == 1 && spec.gathers && live[n]) {
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                const u64 item = first * V + i;
                const u64 address =
                    wide ? locate_wide(args.src, item) : locate(args.src, u32(item));
                x[i] = load_value(spec.src, address, 0, args.src_scale);
            }
        }
        stored[n] = encode(thread, spec.dst.dtype, x, args.dst_reciprocal);
        if (spec.rows != ABSENT) {
            live[n] = check_row(row[n], args.row_limit, args.fault);
            dst[n] += row[n] * args.row_stride;
        }
    }
    store<V>(thread, COPY_THREADS, spec.dst, 0, stored, dst, live);
}

}  // namespace kvrope
