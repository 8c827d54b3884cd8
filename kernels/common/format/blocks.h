// How ggml's blocks lie in memory: a header, the codes' fifth bits if they have them, and the
// codes. Codes of fewer than eight bits are nibbles, and byte j holds those of elements j and j +
// 16:
//
//   q5_1:  | d | lo | fifth bits 0..31 | 16:0 17:1 ... 31:15 |
//   bytes:   2    2          4                   16
//
// A block of e2m1 is only its codes, in order, so that a thread's eight are one word.
#pragma once

#include "format/block_codecs.h"

namespace kvrope {

constexpr bool is_block(DType dtype) { return block_len(dtype) > 1; }
constexpr bool is_bare(DType dtype) { return header_bytes(dtype) == 0; }
constexpr bool has_nibbles(DType dtype) { return code_bits(dtype) != 8; }
constexpr bool has_fifth_bit(DType dtype) { return code_bits(dtype) == 5; }
constexpr u32 codes_at(DType dtype) { return header_bytes(dtype) + (has_fifth_bit(dtype) ? 4 : 0); }

// The words of a `Stored` that holds part of a block. The last two are only for one that was
// loaded.
enum { CODES = 0, HEADER = 3, FIFTH_BITS = 4, HEADER_REST = 5, SKIPPED_BITS = 6 };

// Reads the `V` elements from `first` on, a multiple of `V`, which is 1, 4 or 8. It computes
// nothing from what it reads, or the loads of the next chunk would wait for these.
template <int V>
KV_INLINE Stored load_block_part(DType dtype, u64 block, u32 first) {
    Stored stored = {};
    if (is_bare(dtype)) {
        const u16* halves = global<const u16>(block) + first / 4;
        stored.word[CODES] = halves[0];
        if (V == 8) stored.word[CODES + 1] = halves[1];
        return stored;
    }
    const u64 codes = block + codes_at(dtype) + (has_nibbles(dtype) ? first % 16 : first);
    if (V == 1) {
        stored.word[CODES] = *global<const u8>(codes);
    } else {
        // Codes are aligned only to two bytes. The two before them are the block's too, so this
        // reads the words that they start in, and then their last two bytes.
        KV_UNROLL
        for (int i = 0; i < V / 4; i++) {
            stored.word[CODES + i] = global<const u32>(codes & ~u64(3))[i];
        }
        stored.word[CODES + V / 4] = global<const u16>(codes)[V / 2 - 1];
        stored.word[SKIPPED_BITS] = u32(codes) % 4 * 8;
    }
    stored.word[HEADER] = *global<const u16>(block);
    if (header_bytes(dtype) == 4) stored.word[HEADER_REST] = global<const u16>(block)[1];
    if (has_fifth_bit(dtype)) {
        stored.word[FIFTH_BITS] = *global<const u8>(block + header_bytes(dtype) + first / 8);
    }
    return stored;
}

// Decodes a part that starts at element `first`.
template <int V>
KV_INLINE void dequantise(DType dtype, const Stored& stored, u32 first, float scale,
                          float (&x)[V]) {
    const u32 header = stored.word[HEADER] | stored.word[HEADER_REST] << 16;
    u32 codes[(V + 3) / 4];
    KV_UNROLL
    for (int word = 0; word * 4 < V; word++) {
        const u64 two = u64(stored.word[CODES + word + 1]) << 32 | stored.word[CODES + word];
        codes[word] = u32(two >> stored.word[SKIPPED_BITS] % 32);
        if (has_nibbles(dtype)) codes[word] = codes[word] >> (first / 16 * 4) & 0x0f0f0f0f;
        // The product repeats the four bits every seven places, which puts bit j at place 8 j.
        const u32 fifth_bits = stored.word[FIFTH_BITS] >> (first % 8 + 4 * word) & 15;
        if (has_fifth_bit(dtype)) codes[word] |= (fifth_bits * 0x00204081 & 0x01010101) << 4;
        if (is_bare(dtype)) codes[word] = stored.word[CODES + word] >> (V == 1 ? first % 4 * 4 : 0);
    }
    with_block_codec<BlockCodec>(dtype, [&](auto codec) KV_LAMBDA {
        KV_UNROLL
        for (int i = 0; i < V; i++) x[i] = codec.value(header, codes[i / 4], i % 4);
    });
    KV_UNROLL
    for (int i = 0; i < V; i++) x[i] = takes_scale(dtype) ? x[i] * scale : x[i];
}

KV_INLINE u32 lowest_bytes(u32 a, u32 b, u32 c, u32 d) {
    return pick_bytes(pick_bytes(a, b, 0x40), pick_bytes(c, d, 0x40), 0x5410);
}

// Every thread of the sub-group must call this. It returns the bytes that `put_block_part` stores.
KV_INLINE Stored quantise(const Thread& thread, DType dtype, const float (&values)[8],
                          float reciprocal) {
    Stored stored = {};
    u32 codes[8];
    float x[8];
    KV_UNROLL
    for (int i = 0; i < 8; i++) x[i] = takes_scale(dtype) ? values[i] * reciprocal : values[i];
    stored.word[HEADER] = with_block_codec<BlockCodec>(
        dtype, [&](auto codec) KV_LAMBDA { return codec.quantise(thread, x, codes); });
    if (is_bare(dtype)) {
        KV_UNROLL
        for (int i = 0; i < 8; i++) stored.word[CODES] += codes[i] << (4 * i);
        return stored;
    }
    u32 low = lowest_bytes(codes[0], codes[1], codes[2], codes[3]);
    u32 high = lowest_bytes(codes[4], codes[5], codes[6], codes[7]);
    if (has_fifth_bit(dtype)) {
        // The product gathers bits 0, 8, 16, 24 and then 4, 12, 20, 28 in its top byte.
        stored.word[FIFTH_BITS] =
            ((low >> 4 & 0x01010101) | (high & 0x10101010)) * 0x01020408 >> 24;
        low &= 0x0f0f0f0f;
        high &= 0x0f0f0f0f;
    }
    if (has_nibbles(dtype)) {
        // Codes j and j + 16 share a byte, so threads two apart swap a word and keep one each.
        const bool upper = thread.index() & 2;
        const u32 other = thread.shuffle_xor(upper ? low : high, 2);
        low = upper ? other | high << 4 : low | other << 4;
    }
    stored.word[CODES] = low;
    stored.word[CODES + 1] = high;
    return stored;
}

// Blocks are only aligned to two bytes.
KV_INLINE void put_block_part(const Thread& thread, DType dtype, const Stored& stored, u16* block) {
    const u32 part = thread.index() % BLOCK_TEAM;
    const u32 nibbles_at = is_bare(dtype) ? part * 2 : part % 2 * 4 + (part & 2);
    u16* codes = block + codes_at(dtype) / 2 + (has_nibbles(dtype) ? nibbles_at : part * 4);
    KV_UNROLL
    for (int i = 0; i < 4; i++) {
        if (i < 2 || !has_nibbles(dtype))
            codes[i] = u16(stored.word[CODES + i / 2] >> (i % 2 * 16));
    }
    if (part < header_bytes(dtype) / 2) block[part] = u16(stored.word[HEADER] >> (part * 16));
    if (has_fifth_bit(dtype)) {
        reinterpret_cast<u8*>(block)[header_bytes(dtype) + part] = u8(stored.word[FIFTH_BITS]);
    }
}

}  // namespace kvrope
