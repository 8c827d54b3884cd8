// A chunk is `V` neighbouring elements of a row. It converts on load and on store, so that all
// arithmetic is written once, in f32.
#pragma once

#include "format/blocks.h"
#include "launch.h"

namespace kvrope {

// From the start of a row to its element `column`, or to the block that holds it.
KV_INLINE u64 column_offset(DType dtype, u32 column, u64 stride, u32 run = 1) {
    if (is_block(dtype)) return u64(column / BLOCK) * block_bytes(dtype);
    return column / run * stride + column % run * block_bytes(dtype);
}

template <int BYTES>
KV_INLINE Stored load_bytes(u64 address) {
    Stored stored = {};
    if constexpr (BYTES == 1) {
        stored.word[0] = *global<const u8>(address);
    } else if constexpr (BYTES == 2) {
        stored.word[0] = *global<const u16>(address);
    } else {
        constexpr int WORDS = BYTES < 16 ? BYTES / 4 : 4;
        KV_UNROLL
        for (int access = 0; access < BYTES / 4 / WORDS; access++) {
            const Words<WORDS> words = global<const Words<WORDS>>(address)[access];
            KV_UNROLL
            for (int i = 0; i < WORDS; i++) stored.word[access * WORDS + i] = words.word[i];
        }
    }
    return stored;
}

template <int BYTES>
KV_INLINE void store_bytes(u64 address, const Stored& stored) {
    if constexpr (BYTES == 1) {
        *global<u8>(address) = u8(stored.word[0]);
    } else if constexpr (BYTES == 2) {
        *global<u16>(address) = u16(stored.word[0]);
    } else {
        constexpr int WORDS = BYTES < 16 ? BYTES / 4 : 4;
        KV_UNROLL
        for (int access = 0; access < BYTES / 4 / WORDS; access++) {
            Words<WORDS> words;
            KV_UNROLL
            for (int i = 0; i < WORDS; i++) words.word[i] = stored.word[access * WORDS + i];
            store_words(address + access * sizeof(words), words);
        }
    }
}

// For a chunk that is aligned only to four bytes. Not for block types, nor is the next.
template <int V>
KV_INLINE Stored load_by_words(DType dtype, u64 address) {
    Stored stored = {};
    KV_UNROLL
    for (u32 i = 0; i < V; i++) {
        if (4 * i < V * block_bytes(dtype)) stored.word[i] = global<const u32>(address)[i];
    }
    return stored;
}

template <int V>
KV_INLINE Stored load_by_elements(DType dtype, u64 address, u64 stride) {
    Stored stored = {};
    KV_UNROLL
    for (u32 i = 0; i < V; i++, address += stride) {
        if (block_bytes(dtype) == 4) stored.word[i] = *global<const u32>(address);
        if (block_bytes(dtype) == 2)
            stored.word[i / 2] |= *global<const u16>(address) << i % 2 * 16;
        if (block_bytes(dtype) == 1) stored.word[i / 4] |= *global<const u8>(address) << i % 4 * 8;
    }
    return stored;
}

// `address` is the chunk's, or its block's, and `column` counts from any block's start.
template <int V>
KV_INLINE Stored load(DType dtype, u64 address, u32 column) {
    if (is_block(dtype)) return load_block_part<V>(dtype, address, column % BLOCK);
    if (block_bytes(dtype) == 4) return load_bytes<4 * V>(address);
    return block_bytes(dtype) == 2 ? load_bytes<2 * V>(address) : load_bytes<V>(address);
}

template <int V>
KV_INLINE void decode(DType dtype, const Stored& stored, u32 column, float scale, float (&x)[V]) {
    is_block(dtype) ? dequantise(dtype, stored, column % BLOCK, scale, x)
                    : decode_elements(dtype, stored, scale, x);
}

KV_INLINE float load_value(DType dtype, u64 address, u32 column, float scale) {
    float x[1];
    decode(dtype, load<1>(dtype, address, column), column, scale, x);
    return x[0];
}

// For a block type `V` is 8, and every thread of the sub-group must call this.
template <int V>
KV_INLINE Stored encode(const Thread& thread, DType dtype, const float (&x)[V], float reciprocal) {
    if constexpr (V * BLOCK_TEAM == BLOCK) {
        if (is_block(dtype)) return quantise(thread, dtype, x, reciprocal);
    }
    return encode_elements(dtype, x, reciprocal);
}

// Not for block types.
template <int V>
KV_INLINE void store_elements(DType dtype, u64 address, const Stored& stored) {
    if (block_bytes(dtype) == 4) return store_bytes<4 * V>(address, stored);
    block_bytes(dtype) == 2 ? store_bytes<2 * V>(address, stored) : store_bytes<V>(address, stored);
}

// Copies a team's bytes out of shared memory, with neighbouring threads on neighbouring words.
template <int WORDS>
KV_INLINE void flush(const u16* pool, u64 address, u32 bytes, u32 member, u32 team) {
    using Word = Words<WORDS>;
    // The largest block is 34 bytes, so its four threads move at most 10 each.
    KV_UNROLL
    for (u32 round = 0; round * sizeof(Word) < 10; round++) {
        const u32 word = round * team + member;
        if (round * team * sizeof(Word) < bytes && word * sizeof(Word) < bytes) {
            store_words(address + word * sizeof(Word), reinterpret_cast<const Word*>(pool)[word]);
        }
    }
}

// Storing blocks straight from registers would touch each memory sector five times, two bytes at a
// time. So a team, whose blocks are adjacent, first lays them out in shared memory.
template <int N>
KV_INLINE void store_pooled(const Thread& thread, u32 threads, Output output,
                            const Stored (&stored)[N], const u64 (&address)[N],
                            const bool (&live)[N]) {
    const u32 size = block_bytes(output.dtype), member = thread.index() % output.team;
    const u32 bytes = output.team / BLOCK_TEAM * size, own = member / BLOCK_TEAM * size;
    const u32 chunk_bytes = threads / BLOCK_TEAM * size;
    u16* pool = reinterpret_cast<u16*>(thread.shared()) + thread.index() / output.team * bytes / 2;
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        put_block_part(thread, output.dtype, stored[n], pool + (n * chunk_bytes + own) / 2);
    }
    thread.sync_subgroup();
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        if (!live[n]) continue;
        const u16* from = pool + n * chunk_bytes / 2;
        if (output.word == 8) {
            flush<2>(from, address[n] - own, bytes, member, output.team);
        } else {
            flush<1>(from, address[n] - own, bytes, member, output.team);
        }
    }
}

// Stores the `live` ones of a thread's chunks. `stride` is from element to element.
template <int V, int N>
KV_INLINE void store(const Thread& thread, u32 threads, Output output, u64 stride,
                     const Stored (&stored)[N], const u64 (&address)[N], const bool (&live)[N]) {
    const DType dtype = output.dtype;
    const bool blocks = V * BLOCK_TEAM == BLOCK && is_block(dtype);
    if (blocks && output.team != 0)
        return store_pooled(thread, threads, output, stored, address, live);
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        if (!live[n]) continue;
        if (blocks && output.word == 4) {
            global<u32>(address[n])[thread.index() % BLOCK_TEAM] = stored[n].word[CODES];
        } else if (blocks) {
            put_block_part(thread, dtype, stored[n], global<u16>(address[n]));
        } else if (output.word == 4) {
            KV_UNROLL
            for (u32 i = 0; i < V; i++) {
                if (4 * i < V * block_bytes(dtype)) global<u32>(address[n])[i] = stored[n].word[i];
            }
        } else if (output.dense) {
            store_elements<V>(dtype, address[n], stored[n]);
        } else {
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                store_elements<1>(dtype, address[n] + i * stride, {{element(dtype, stored[n], i)}});
            }
        }
    }
}

}  // namespace kvrope
