// What the planner hands to attention's kernels. The host's side is
// src/plan/native/attention/args.rs, and a test compares every offset.
#pragma once

#include "launch.h"

namespace kvrope {

// Work is counted in tiles of so many neighbouring entries.
constexpr u32 TILE = 16;
// The threads of the portable kernel and of the merge, and the former's queries.
constexpr u32 ATTENTION_THREADS = 256;
constexpr u32 PORTABLE_QUERIES = 4;
// The entries that the portable kernel takes between two barriers.
constexpr u32 PORTABLE_STEP = 128;

struct CacheSpec {
    DType dtype;
    Coding coding;
    u32 head_size;
    u32 hadamard;
    // Whether every eight elements are adjacent and aligned.
    u32 dense;
};

struct AttentionSpec {
    CacheSpec k;
    CacheSpec v;
    DType q;
    DType out;
    DType indices;
    DType lengths;
    DType starts;
    DType mask;
    DType sinks;
    u32 caps_scores;
    u32 is_balanced;
    // Whether scores need what the balance took from them. A plain softmax cancels it.
    u32 restores_means;
    u32 has_copies;
    // At the start of shared memory: for a long Hadamard transform, and then for the remedies.
    u32 reserved_words;
};

// A run of bytes in each slot that is copied to shared memory as it is.
struct PlaneSpec {
    // 0 for a plane that isn't used.
    u32 bytes;
    // The bytes in each copy: 4, 8 or 16.
    u32 width;
    u32 has_page_gaps;
    // Where its first row lies in a stage, and the bytes from row to row there.
    u32 offset;
    u32 pitch;
};

// Where a cache's codes or dynamic scales lie in a stage.
struct PieceSpec {
    u32 offset;
    u32 head;
    u32 pitch;
};

struct TensorCoreSpec {
    AttentionSpec attention;
    PlaneSpec planes[4];
    // Those of K, and then those of V.
    PieceSpec codes[2];
    PieceSpec scales[2];
    // A team has `warps_a_head` warps for each of `heads`, and a warp has `octets` times 8 queries.
    u32 heads;
    u32 warps_a_head;
    u32 octets;
    u32 teams;
    // A team's ring in shared memory holds so many tiles, of so many bytes.
    u32 stages;
    u32 stage_bytes;
    // The neighbouring threads that copy one row.
    u32 row_lanes;
    // The kernel takes only so many registers that this many threads would fit on a multiprocessor.
    u32 budgeted_threads;
};

// Rows are slots, or the entries of a dense cache.
struct CacheArgs {
    OperandArgs codes;
    ScalesArgs scales;
    Rows rows;
    RemedyArgs remedies;
};

struct PlaneArgs {
    u64 address;
    u64 batch;
    u64 head;
    Rows rows;
};

struct AttentionArgs {
    OperandArgs q;
    OperandArgs out;
    OperandArgs mask;
    OperandArgs sinks;
    // Its address is 0 if the call has none.
    OperandArgs lse;
    CacheArgs k;
    CacheArgs v;
    PlaneArgs planes[4];
    Indices indices;
    Indices lengths;
    Indices starts;
    // The pages or slots that an index picks from.
    u64 index_limit;
    u64 window;
    u64 scratch;
    u64 fault;
    // The entries that share an index, and the query heads that share a head of the caches.
    Divisor page_size;
    Divisor group_size;
    // The slices of a sequence's queries, and those of them that read the same heads.
    Divisor slices;
    Divisor sibling_slices;
    Divisor heads;
    u32 batches;
    u32 tokens;
    u32 entries;
    // The parts that the work is cut into, or 0 for one a sequence. See schedule.h.
    u32 shares;
    u32 least_share;
    u32 start_cost;
    // The queries that a group of the merge takes.
    u32 merged_queries;
    float scale;
    float soft_cap;
};

}  // namespace kvrope
