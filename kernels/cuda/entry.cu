// The one CUDA translation unit. The host defines KV_ and a family's name, such as KV_COPY,
// and KV_SPEC as the words of that family's spec, so every branch on the spec folds away. With
// KV_PLAIN, the kernel takes no `Extras`.
// KV_PROBE gives a kernel that only shows whether the others can be built.
#include "primitives.cuh"

// From sm_70 on, arguments can be indexed where they lie, and not in each thread's own copy.
#if __CUDA_ARCH__ >= 700
#define KV_IN_PLACE __grid_constant__
#else
#define KV_IN_PLACE
#endif

// So many threads on each multiprocessor keep enough loads in flight, and leave the quantisers
// enough registers not to spill.
constexpr int RESIDENT = 768;

#define KV_KERNEL(name, Args, threads, resident)                                      \
    extern "C" __global__ __launch_bounds__(threads, (resident) / threads) void name( \
        const u32 releases_early, const KV_IN_PLACE Args args)

#if defined(KV_PROBE)
#include "format/floats.h"
#include "launch.h"
using namespace kvrope;

// Has every instruction that depends on the card or on the compiler's version.
KV_KERNEL(kvrope_probe, OperandArgs, 32, RESIDENT) {
    const Thread thread = {};
    const float x = args.factor;
    if (releases_early) release_next_kernel();
    prefetch(args.address);
    thread.await_inputs();
    thread.sync_subgroup();
    const u32 wide = pack_f16(from_f16(args.padding), x) ^ pack_bf16(x, x);
    store_words<4>(args.address,
                   {{thread.shuffle_xor(wide, 1), pack_e4m3(from_e4m3(wide), x), pack_e5m2(x, x)}});
}

#elif defined(KV_COPY)
#include "families/copy.h"
using namespace kvrope;

KV_KERNEL(kvrope_copy, CopyArgs, COPY_THREADS, RESIDENT) {
    constexpr CopySpec spec = {KV_SPEC};
    if (releases_early) release_next_kernel();
    copy<spec.width, spec.chunks>(Thread{}, spec, args);
}

#elif defined(KV_TRANSPOSE)
#include "families/transpose.h"
using namespace kvrope;

KV_KERNEL(kvrope_transpose, TransposeArgs, TRANSPOSE_THREADS, RESIDENT) {
    constexpr TransposeSpec spec = {KV_SPEC};
    if (releases_early) release_next_kernel();
    transpose<spec.width>(Thread{}, spec, args);
}

#elif defined(KV_MERGE_ATTENTION)
#include "attention/merge.h"
using namespace kvrope;

// With 64 registers a thread, a group fits beside the tensor-core kernel's.
KV_KERNEL(kvrope_merge_attention, AttentionArgs, ATTENTION_THREADS, 1024) {
    constexpr AttentionSpec spec = {KV_SPEC};
    if (releases_early) release_next_kernel();
    merge(Thread{}, spec, args);
}

#elif defined(KV_PORTABLE_ATTENTION) || defined(KV_TENSOR_ATTENTION)
#include "attention/portable.h"
using namespace kvrope;

// The grid's threads ask for one sector each.
KV_INLINE void prefetch_start(u64 address, u64 bytes) {
    const u64 offset = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * 32;
    if (address != 0 && offset < bytes) prefetch(address + offset);
}

// A merge follows wherever there are shares. It reads the lengths before it waits, so it may start
// only when they are ready.
KV_INLINE void begin_attention(u32 releases_early, const AttentionArgs& args) {
    // The first tile waits for these, and a layer's weights have pushed them out of the cache.
    prefetch_start(args.lengths.address, (args.batches - 1) * args.lengths.batch + 1);
    prefetch_start(args.indices.address, divide(args.entries, args.page_size) * args.indices.token);
    prefetch_start(args.k.remedies.header, 4 * (1 + LINES));
    prefetch_start(args.mask.address,
                   (args.tokens - 1) * args.mask.token + args.entries * args.mask.element);
    Thread{}.await_inputs();
    if (releases_early || args.shares != 0) release_next_kernel();
}

#if defined(KV_PORTABLE_ATTENTION)
KV_KERNEL(kvrope_portable_attention, AttentionArgs, ATTENTION_THREADS, 2 * ATTENTION_THREADS) {
    constexpr AttentionSpec spec = {KV_SPEC};
    const Thread thread = {};
    const Portable kernel(thread, spec, args);
    begin_attention(releases_early, args);
    kernel.run();
}
#else
#include "attention/tensor_cores.cuh"

struct Specs {
    static constexpr TensorCoreSpec spec = {KV_SPEC};
};

KV_KERNEL(kvrope_tensor_attention, AttentionArgs, Specs::spec.budgeted_threads,
          Specs::spec.budgeted_threads) {
    const TensorCores<Specs> kernel(args);
    begin_attention(releases_early, args);
    kernel.run();
}
#endif

#else
#include "families/heads.h"
#include "families/strided.h"
using namespace kvrope;

template <int LANE>
struct Specs {
    static constexpr HeadsSpec spec = {KV_SPEC};
    static constexpr LaneSpec lane = spec.lanes[LANE];
};

template <int LANE>
KV_INLINE void run_lane(const HeadsArgs& args) {
    constexpr LaneSpec lane = Specs<LANE>::lane;
    if constexpr (lane.src != ABSENT) {
#if defined(KV_HEADS)
        heads<LANE, lane.width, lane.chunks>(Thread{}, Specs<LANE>{}, args);
#else
        strided<LANE, lane.chunks>(Thread{}, Specs<LANE>{}, args);
#endif
    }
}

#if defined(KV_HEADS)
// Encoding e2m1 takes long but few registers, so more threads hide more of it.
KV_KERNEL(kvrope_heads, HeadsArgs, HEADS_THREADS,
          Specs<0>::lane.cache.dtype == E2M1 ? 1024 : RESIDENT) {
#else
KV_KERNEL(kvrope_strided, HeadsArgs, STRIDED_THREADS, RESIDENT) {
#endif
    if (releases_early) release_next_kernel();
    run_lane<0>(args);
    run_lane<1>(args);
    run_lane<2>(args);
}
#endif
