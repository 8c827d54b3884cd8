// Reading any format on any strides, in three steps: locate a head, load part of it, and decode
// that. They are apart so that a kernel can have many loads in flight before it uses the first.
#pragma once

#include "access/scales.h"

namespace kvrope {

// One element of an operand that is f32, f16 or bf16.
KV_INLINE float load_float(DType dtype, u64 address) {
    if (dtype == F32) return *global<const float>(address);
    const u32 bits = *global<const u16>(address);
    return dtype == F16 ? ElementCodec<F16>::decode(bits) : ElementCodec<BF16>::decode(bits);
}

// Where one head of one token starts, and where its scales do.
struct HeadAddress {
    u64 codes;
    u64 scales;
};

// Neighbouring elements as they are stored, and the bits of the scale that they share.
struct Loaded {
    Stored codes;
    u32 scale;
};

struct Reader {
    DType dtype;
    Coding coding;
    const OperandArgs& operand;
    const ScalesArgs& scales;
    const Rows& rows;

    // `row` is 0 for a direct operand.
    KV_INLINE HeadAddress locate(const Token& token, i64 row, u32 head) const {
        return {address_of(operand, token, head) + row_offset(rows, row),
                first_scale(coding, scales, token, rows, row) + head * scales.head};
    }

    // Loads `V` elements that are adjacent and aligned, as those of a block always are.
    template <int V>
    KV_INLINE Loaded load_adjacent(HeadAddress head, u32 column) const {
        return {load<V>(dtype, element_address(head, column), column), scale_bits(head, column)};
    }

    // Loads elements one by one, and leaves zeros from column `end` on. Not for block types.
    template <int V>
    KV_INLINE Loaded load_scattered(HeadAddress head, u32 column, u32 end) const {
        Loaded loaded = {{}, scale_bits(head, column)};
        KV_UNROLL
        for (u32 i = 0; i < V; i++) {
            if (column + i >= end) continue;
            const u32 bits = load<1>(dtype, element_address(head, column + i), 0).word[0];
            if (block_bytes(dtype) == 4) loaded.codes.word[i] = bits;
            if (block_bytes(dtype) == 2) loaded.codes.word[i / 2] |= bits << i % 2 * 16;
            if (block_bytes(dtype) == 1) loaded.codes.word[i / 4] |= bits << i % 4 * 8;
        }
        return loaded;
    }

    template <int V>
    KV_INLINE void values(const Loaded& loaded, u32 column, float (&x)[V]) const {
        decode(dtype, loaded.codes, column, scale_from(coding, loaded.scale, operand.factor), x);
    }

    // What all the codes of a head are multiplied by, beside any scales of their blocks or groups.
    KV_INLINE float common_scale(u32 head) const {
        if (!is_static(coding)) return operand.factor;
        return scale_from(coding, load_scale(coding, scales.address + head * scales.head),
                          operand.factor);
    }

    KV_INLINE u64 element_address(HeadAddress head, u32 column) const {
        return head.codes + column_offset(dtype, column, operand.element, coding.run);
    }

    KV_INLINE u32 scale_bits(HeadAddress head, u32 column) const {
        if (coding.scales == ABSENT) return 0;
        return load_scale(coding, head.scales + scale_offset(coding, scales, 0, column));
    }
};

}  // namespace kvrope
