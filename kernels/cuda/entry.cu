// The one CUDA translation unit. The host defines KV_COPY, KV_TRANSPOSE, KV_HEADS or KV_STRIDED,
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
#include "floats.h"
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
#include "copy.h"
using namespace kvrope;

KV_KERNEL(kvrope_copy, CopyArgs, COPY_THREADS, RESIDENT) {
    constexpr CopySpec spec = {KV_SPEC};
    if (releases_early) release_next_kernel();
    copy<spec.width, spec.chunks>(Thread{}, spec, args);
}

#elif defined(KV_TRANSPOSE)
#include "transpose.h"
using namespace kvrope;

KV_KERNEL(kvrope_transpose, TransposeArgs, TRANSPOSE_THREADS, RESIDENT) {
    constexpr TransposeSpec spec = {KV_SPEC};
    if (releases_early) release_next_kernel();
    transpose<spec.width>(Thread{}, spec, args);
}

#else
#include "heads.h"
#include "strided.h"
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
