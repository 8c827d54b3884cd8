// Integers and dtypes. NVRTC has no <stdint.h>.
#pragma once

#define KV_UNROLL _Pragma("unroll")
#define KV_ROLLED _Pragma("unroll 1")

namespace kvrope {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i32 = int;
using i64 = long long;

// The discriminants of the host's `DType`, then the codes that only kernels know.
using DType = u32;
enum : DType {
    F32,
    F16,
    BF16,
    F8E4M3,
    F8E5M2,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    IQ4_NL,
    I32,
    U32,
    I64,
    // Elements that move unchanged. Their "value" is a float that merely carries the bits.
    BITS8 = 64,
    BITS16,
    BITS32,
    ABSENT,
};

constexpr u32 BLOCK = 32;

constexpr bool is_block(DType dtype) { return dtype >= Q8_0 && dtype <= IQ4_NL; }

// Of a dtype that is not a block type.
constexpr u32 element_bytes(DType dtype) {
    if (dtype == F8E4M3 || dtype == F8E5M2 || dtype == BITS8) return 1;
    return dtype == F16 || dtype == BF16 || dtype == BITS16 ? 2 : 4;
}

// What one aligned access moves.
template <int WORDS>
struct alignas(4 * WORDS) Words {
    u32 word[WORDS];
};

// Up to eight elements as they are stored. Words that a dtype doesn't use take no register.
struct Stored {
    u32 word[8];
};

}  // namespace kvrope
