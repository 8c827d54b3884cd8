// The instructions from sm_80 on that the tensor-core kernel is made of.
//
// Lane 4 r + c of a warp holds elements 2 c and 2 c + 1 of row r of an 8 x 8 matrix of 16-bit
// numbers. That word is called a pair. Larger operands are made of such matrices.
#pragma once

#include "primitives.cuh"

namespace kvrope {

KV_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T>
KV_INLINE T load_shared(u32 address) {
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Starts a copy to shared memory. Unless `exists`, it reads nothing and writes zeros.
template <u32 BYTES>
KV_INLINE void start_copy(u32 to, u64 from, bool exists) {
    const u32 read = exists ? BYTES : 0;
    if constexpr (BYTES == 16) {
        // Other groups read the rest of each 256 bytes, and memory delivers those faster at once.
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(read)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                     "n"(BYTES), "r"(read)
                     : "memory");
    }
}

// Closes a batch of the thread's copies, which may be empty.
KV_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's latest `PENDING` batches.
template <u32 PENDING>
KV_INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Barrier 0 is the whole group's.
template <u32 WARPS>
KV_INLINE void sync_team(u32 team) {
    if constexpr (WARPS == 1) {
        __syncwarp();
    } else {
        asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(WARPS * 32) : "memory");
    }
}

// Makes the compiler keep a value for as long as it is needed, where it would work it out again.
KV_INLINE u32 kept(u32 value) {
    asm("" : "+r"(value));
    return value;
}

KV_INLINE u32 from_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
KV_INLINE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }
KV_INLINE u32 union_of_lanes(u32 bits) { return __reduce_or_sync(~0u, bits); }
KV_INLINE u32 least_of_lanes(u32 value) { return __reduce_min_sync(~0u, value); }
KV_INLINE u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// Loads four matrices. Lane 8 m + r names row r of matrix m, which is aligned to 16 bytes.
template <bool TRANSPOSED>
KV_INLINE void load_matrices(u32 row, u32 (&pairs)[4]) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(row)
                     : "memory");
    }
}

KV_INLINE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Adds the product of a 16 x 16 matrix and a 16 x 8 one to `sums`. `a` has the first's quarters,
// column by column, and `b` the second's halves, transposed. Sums 2 and 3 lie eight rows further
// down.
template <bool IS_BF16>
KV_INLINE void multiply_matrices(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define KV_MMA(type)                                                                    \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (IS_BF16) {
        KV_MMA("bf16");
    } else {
        KV_MMA("f16");
    }
#undef KV_MMA
}

// `(bits & mask) | rest`. The compiler makes two instructions of it where both are constants.
KV_INLINE u32 masked_into(u32 bits, u32 mask, u32 rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

KV_INLINE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

KV_INLINE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

KV_INLINE float binary_logarithm(float value) { return __log2f(value); }

}  // namespace kvrope
