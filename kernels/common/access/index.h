// From numbers to addresses, and from row indices to rows.
#pragma once

#include "launch.h"

namespace kvrope {

// For `n` below 2^31.
KV_INLINE u32 divide(u32 n, u32 multiplier, u32 shift) {
    return (multiply_high(n, multiplier) + n) >> shift;
}

KV_INLINE u32 divide(u32 n, const Divisor& by) { return divide(n, by.multiplier, by.shift); }

// The addresses of some items of a walk.
template <int N>
KV_INLINE void locate(const WalkArgs& walk, const u32 (&items)[N], u64 (&address)[N]) {
    u32 rest[N];
    KV_UNROLL
    for (int n = 0; n < N; n++) {
        rest[n] = items[n];
        address[n] = walk.address;
    }
    KV_UNROLL
    for (u32 a = 0; a < MAX_AXES - 1; a++) {
        if (a == u32(walk.inner_count)) break;
        const Axis& axis = walk.inner[a];
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            const u32 outer = divide(rest[n], axis.multiplier, axis.shift);
            address[n] += (rest[n] - outer * u32(axis.size)) * axis.stride;
            rest[n] = outer;
        }
    }
    KV_UNROLL
    for (int n = 0; n < N; n++) address[n] += rest[n] * walk.outer_stride;
}

KV_INLINE u64 locate(const WalkArgs& walk, u32 item) {
    u64 address[1];
    locate(walk, {item}, address);
    return address[0];
}

// The same for any `n`, by slow 64-bit division.
KV_INLINE u64 locate_wide(const WalkArgs& walk, u64 n) {
    u64 address = walk.address;
    // A rolled loop would index the arguments, which SYCL then copies to private memory.
    KV_UNROLL
    for (u32 a = 0; a < MAX_AXES - 1; a++) {
        if (a == u32(walk.inner_count)) break;
        address += n % walk.inner[a].size * walk.inner[a].stride;
        n /= walk.inner[a].size;
    }
    return address + n * walk.outer_stride;
}

// Padding comes out negative.
KV_INLINE i64 widened_row(DType dtype, u32 bits) {
    return dtype == I32 || bits == ~0u ? i64(i32(bits)) : i64(bits);
}

KV_INLINE i64 load_row(DType dtype, u64 address) {
    if (dtype == I64) return *global<const i64>(address);
    return widened_row(dtype, *global<const u32>(address));
}

// Whether `row` is one of `rows`. One past them raises the row fault.
KV_INLINE bool check_row(i64 row, const Rows& rows, u64 fault) {
    if (row >= i64(rows.count)) raise_flag(fault);
    return u64(row) < rows.count;
}

// Bytes from row 0 to `row`. Rows past 2^31 are evenly spaced, and so have no gap to multiply.
KV_INLINE u64 row_offset(const Rows& rows, i64 row) {
    return row * rows.stride + divide(u32(row), rows.page_size) * rows.page_gap;
}

}  // namespace kvrope
