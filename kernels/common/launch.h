// What the planner hands to a kernel. A Spec is fixed when the kernel is compiled, and Args at each
// launch. The host's side is src/plan/native/launch.rs, and a test compares every offset.
#pragma once

#include "types.h"

namespace kvrope {

constexpr u32 COPY_THREADS = 128;
constexpr u32 HEADS_THREADS = 128;
constexpr u32 STRIDED_THREADS = 256;
constexpr u32 TRANSPOSE_THREADS = 256;
constexpr u32 TRANSPOSE_TILE = 64;
constexpr u32 MAX_AXES = 6;

struct Divisor {
    u32 value;
    u32 multiplier;
    u32 shift;
};

struct Axis {
    u64 size;
    u64 stride;
    u32 multiplier;
    u32 shift;
};

// Maps a number to an address. Inner axes go innermost first; the outermost needs no size.
struct Walk {
    u64 address;
    u64 outer_stride;
    u64 inner_count;
    Axis inner[MAX_AXES - 1];
};

// How an output is stored.
struct Output {
    DType dtype;
    // Whether a chunk is adjacent and aligned. If not, it goes element by element.
    u32 dense;
    // Block types: this many threads pool their blocks and store them in words of this many bytes.
    u32 team;
    u32 word;
};

struct CopySpec {
    DType src;
    DType rows;
    Output dst;
    // Elements in a chunk, and chunks a thread.
    u32 width;
    u32 chunks;
    // Whether each element of a source chunk has to be located by itself.
    u32 gathers;
    // Whether the kernel can count past 2^31.
    u32 general;
};

// The walks count chunks, but blocks in a block type and elements in a gathered source.
struct CopyArgs {
    Walk src;
    Walk dst;
    Walk rows;
    u64 chunks;
    u64 row_limit;
    u64 row_stride;
    u64 fault;
    float src_scale;
    float dst_reciprocal;
    u64 wide;
};

struct TransposeSpec {
    DType src;
    DType dst;
    u32 width;
};

// A matrix is dense along its columns in the source, and along its rows in the destination.
struct TransposeArgs {
    // From the number of a matrix to its first element.
    Walk src;
    Walk dst;
    u64 rows;
    u64 columns;
    u64 src_row_stride;
    u64 dst_column_stride;
    Divisor row_tiles;
    Divisor column_tiles;
    float src_scale;
    float dst_reciprocal;
};

// Where a thread finds the other element of each of its pairs.
using Partner = u32;
enum : Partner {
    UNROTATED,
    // In the same chunk.
    ADJACENT,
    // In its own second chunk, half a head further on.
    OWN,
    // In a thread of its sub-group.
    SHUFFLED,
    // In any thread of its group, through shared memory.
    SHARED,
};

// The strided family reads only the dtypes, `norm`, `hadamard` and whether there is a partner.
struct LaneSpec {
    DType src;
    DType weight;
    Output out;
    Output cache;
    u32 norm;
    u32 hadamard;
    Partner partner;
    u32 head_size;
    // Elements in a chunk, and chunks a thread. A strided thread has one chunk of 8 a pass.
    u32 width;
    u32 chunks;
    // Threads of a group that have work: fewer than all where heads must not straddle groups.
    u32 busy_threads;
};

struct HeadsSpec {
    LaneSpec lanes[3];
    DType rows;
    u32 shifts;
    // Whether pairs can follow different position axes.
    u32 sections;
    // The rotated span; the strided family takes it from its arguments.
    u32 offset;
    u32 pairs;
};

// An address and byte strides. In a cache, `token` steps from slot to slot.
struct View {
    u64 address;
    u64 batch;
    u64 token;
    u64 head;
    u64 element;
};

struct LaneArgs {
    View src;
    View out;
    View cache;
    // What each page adds to `slot * cache.token`, modulo 2^64.
    u64 page_gap;
    u64 weight;
    u64 weight_stride;
    u64 head_size;
    Divisor page_size;
    // Teams of threads that work on one token.
    Divisor teams;
    // Strided family: the pieces that a head is cut into, and the threads in a team.
    Divisor pieces;
    Divisor team_size;
    u32 heads;
    // This lane's groups in each tile of tokens.
    u32 first_group;
    float eps;
    float src_scale;
    float out_reciprocal;
    float cache_reciprocal;
};

// One integer a token.
struct Indices {
    u64 address;
    u64 batch;
    u64 token;
};

struct HeadsArgs {
    Indices positions;
    Indices rows;
    // From a token's position on axis 0 to those on axes 1, 2 and 3.
    u64 axis_offsets[3];
    u64 steps;
    u64 slots;
    u64 fault;
    Divisor batch_tokens;
    Divisor tile_groups;
    u32 tile_tokens;
    u32 tokens;
    float magnitude;
    u32 offset;
    u32 pairs;
    u32 adjacent;
    LaneArgs lanes[3];
};

}  // namespace kvrope
