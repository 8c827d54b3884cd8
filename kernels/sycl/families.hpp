// The kernel families as templates. Only what sizes an array is a template parameter; the rest of
// a spec is an ordinary argument, so a few instances serve every dtype and stage.
#pragma once

#include "primitives.hpp"
// The shared code needs the primitives first.
#include "attention/merge.h"
#include "attention/portable.h"
#include "families/copy.h"
#include "families/heads.h"
#include "families/strided.h"
#include "families/transpose.h"

namespace kvrope {

template <int V, int N, bool GENERAL>
struct Copy {
    using Spec = CopySpec;
    using Args = CopyArgs;
    static constexpr u32 THREADS = COPY_THREADS;

    static bool serves(const Spec& spec) {
        return spec.width == V && spec.chunks == N && spec.general == GENERAL;
    }

    static KV_INLINE void run(const Thread& thread, Spec spec, const Args& args) {
        // A build that doesn't specialise can then leave the 64-bit path out too.
        spec.general = GENERAL;
        copy<V, N>(thread, spec, args);
    }
};

template <int V>
struct Transpose {
    using Spec = TransposeSpec;
    using Args = TransposeArgs;
    static constexpr u32 THREADS = TRANSPOSE_THREADS;

    static bool serves(const Spec& spec) { return spec.width == V; }

    static KV_INLINE void run(const Thread& thread, const Spec& spec, const Args& args) {
        transpose<V>(thread, spec, args);
    }
};

template <bool MERGES>
struct Attention {
    using Spec = AttentionSpec;
    using Args = AttentionArgs;
    static constexpr u32 THREADS = ATTENTION_THREADS;

    static bool serves(const Spec&) { return true; }

    static KV_INLINE void run(const Thread& thread, const Spec& spec, const Args& args) {
        MERGES ? merge(thread, spec, args) : Portable(thread, spec, args).run();
    }
};

struct Specs {
    HeadsSpec spec;
    LaneSpec lane;
};

// The number of lanes is a parameter only to spare the driver dead code when there is one.
template <int LANES, class Lane>
struct Lanes {
    using Spec = HeadsSpec;
    using Args = HeadsArgs;
    static constexpr u32 THREADS = Lane::THREADS;

    static bool serves(const Spec& spec) {
        for (int index = 0; index < 3; index++) {
            const LaneSpec& lane = spec.lanes[index];
            if (lane.src != ABSENT && (index >= LANES || !Lane::serves(lane))) return false;
        }
        return true;
    }

    template <int LANE = 0>
    static KV_INLINE void run(const Thread& thread, const Spec& spec, const Args& args) {
        Lane::template run<LANE>(thread, {spec, spec.lanes[LANE]}, args);
        if constexpr (LANE + 1 < LANES) run<LANE + 1>(thread, spec, args);
    }
};

// The lanes of one launch can differ in width.
template <int CHUNKS>
struct HeadsLane {
    static constexpr u32 THREADS = HEADS_THREADS;

    static bool serves(const LaneSpec& lane) {
        return (lane.width == 4 || lane.width == 8) && lane.chunks == CHUNKS;
    }

    template <int LANE>
    static KV_INLINE void run(const Thread& thread, const Specs& specs, const HeadsArgs& args) {
        specs.lane.width == 4 ? heads<LANE, 4, CHUNKS>(thread, specs, args)
                              : heads<LANE, 8, CHUNKS>(thread, specs, args);
    }
};

// With one chunk asked for, a lane whose threads hold whole pairs still takes two.
struct ShortHeadsLane {
    static constexpr u32 THREADS = HEADS_THREADS;

    static bool serves(const LaneSpec& lane) {
        return HeadsLane<1>::serves(lane) || HeadsLane<2>::serves(lane);
    }

    template <int LANE>
    static KV_INLINE void run(const Thread& thread, const Specs& specs, const HeadsArgs& args) {
        specs.lane.chunks == 1 ? HeadsLane<1>::run<LANE>(thread, specs, args)
                               : HeadsLane<2>::run<LANE>(thread, specs, args);
    }
};

struct StridedLane {
    static constexpr u32 THREADS = STRIDED_THREADS;
    // What the longest head takes.
    static constexpr int PASSES = 8;

    static bool serves(const LaneSpec& lane) { return lane.chunks == 1 || lane.chunks == PASSES; }

    template <int LANE>
    static KV_INLINE void run(const Thread& thread, const Specs& specs, const HeadsArgs& args) {
        specs.lane.chunks == 1 ? strided<LANE, 1>(thread, specs, args)
                               : strided<LANE, PASSES>(thread, specs, args);
    }
};

}  // namespace kvrope
