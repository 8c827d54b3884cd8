// Generated from src/format/table.rs by `cargo test --lib format`.
// clang-format off
#pragma once

#include "types.h"

namespace kvrope {

enum : DType { F32, F16, BF16, F8E4M3, F8E5M2, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, I32, U32, I64, U8, U16, I8, E2M1, ABSENT };

constexpr u32 block_len(DType dtype) {
    if (dtype == F32 || dtype == F16 || dtype == BF16 || dtype == F8E4M3 || dtype == F8E5M2 || dtype == I32 || dtype == U32 || dtype == I64 || dtype == U8 || dtype == U16 || dtype == I8) return 1;
    if (dtype == Q8_0 || dtype == Q4_0 || dtype == Q4_1 || dtype == Q5_0 || dtype == Q5_1 || dtype == IQ4_NL || dtype == E2M1) return 32;
    return 0;
}

constexpr u32 block_bytes(DType dtype) {
    if (dtype == F8E4M3 || dtype == F8E5M2 || dtype == U8 || dtype == I8) return 1;
    if (dtype == F16 || dtype == BF16 || dtype == U16) return 2;
    if (dtype == F32 || dtype == I32 || dtype == U32) return 4;
    if (dtype == I64) return 8;
    if (dtype == E2M1) return 16;
    if (dtype == Q4_0 || dtype == IQ4_NL) return 18;
    if (dtype == Q4_1) return 20;
    if (dtype == Q5_0) return 22;
    if (dtype == Q5_1) return 24;
    if (dtype == Q8_0) return 34;
    return 0;
}

constexpr u32 code_bits(DType dtype) {
    if (dtype == Q4_0 || dtype == Q4_1 || dtype == IQ4_NL || dtype == E2M1) return 4;
    if (dtype == Q5_0 || dtype == Q5_1) return 5;
    if (dtype == F8E4M3 || dtype == F8E5M2 || dtype == Q8_0 || dtype == U8 || dtype == I8) return 8;
    if (dtype == F16 || dtype == BF16 || dtype == U16) return 16;
    if (dtype == F32 || dtype == I32 || dtype == U32) return 32;
    if (dtype == I64) return 64;
    return 0;
}

constexpr u32 header_bytes(DType dtype) {
    if (dtype == Q8_0 || dtype == Q4_0 || dtype == Q5_0 || dtype == IQ4_NL) return 2;
    if (dtype == Q4_1 || dtype == Q5_1) return 4;
    return 0;
}

constexpr u32 takes_scale(DType dtype) {
    if (dtype == F8E4M3 || dtype == F8E5M2 || dtype == I8 || dtype == E2M1) return 1;
    return 0;
}

// These call `use` with the dtype's codec, so a dtype without one doesn't compile.
template <template <DType> class Codec, class Use>
KV_INLINE auto with_element_codec(DType dtype, Use use) {
    if (dtype == F32) return use(Codec<F32>{});
    if (dtype == F16) return use(Codec<F16>{});
    if (dtype == BF16) return use(Codec<BF16>{});
    if (dtype == F8E4M3) return use(Codec<F8E4M3>{});
    if (dtype == F8E5M2) return use(Codec<F8E5M2>{});
    if (dtype == I32) return use(Codec<I32>{});
    if (dtype == U32) return use(Codec<U32>{});
    if (dtype == U8) return use(Codec<U8>{});
    if (dtype == U16) return use(Codec<U16>{});
    return use(Codec<I8>{});
}

template <template <DType> class Codec, class Use>
KV_INLINE auto with_block_codec(DType dtype, Use use) {
    if (dtype == Q8_0) return use(Codec<Q8_0>{});
    if (dtype == Q4_0) return use(Codec<Q4_0>{});
    if (dtype == Q4_1) return use(Codec<Q4_1>{});
    if (dtype == Q5_0) return use(Codec<Q5_0>{});
    if (dtype == Q5_1) return use(Codec<Q5_1>{});
    if (dtype == IQ4_NL) return use(Codec<IQ4_NL>{});
    return use(Codec<E2M1>{});
}

}  // namespace kvrope
