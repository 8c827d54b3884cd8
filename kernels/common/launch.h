// What the planner hands to a kernel. A Spec is fixed when the kernel is compiled, and Args at each
// launch. The host's side is src/plan/native/launch.rs, and a test compares every offset.
#pragma once

#include "format/formats.h"

namespace kvrope {

constexpr u32 COPY_THREADS = 128;
constexpr u32 HEADS_THREADS = 128;
constexpr u32 STRIDED_THREADS = 256;
constexpr u32 TRANSPOSE_THREADS = 256;
constexpr u32 TRANSPOSE_TILE = 64;
constexpr u32 MAX_AXES = 6;
// The exact copies that a sequence has of its first tokens, and in all.
constexpr u32 FIRST_LINES = 4;
constexpr u32 LINES = 48;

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
struct WalkArgs {
    u64 address;
    u64 outer_stride;
    u64 inner_count;
    Axis inner[MAX_AXES - 1];
};

// What an index picks from. Row n is `n * stride + n / page_size * page_gap` bytes past row 0.
struct Rows {
    u64 count;
    u64 stride;
    u64 page_gap;
    Divisor page_size;
    u32 padding;
};

// How an output is stored.
struct Output {
    DType dtype;
    // Whether a chunk is adjacent and aligned. If not, it goes element by element.
    u32 dense;
    // Block types: this many threads pool their blocks.
    u32 team;
    // The bytes in each store of a team, or of a chunk that is aligned to no more. Otherwise 0.
    u32 word;
    // Whether an element in no rotated pair arrives as the bits it was.
    u32 keeps_bits;
};

struct CopySpec {
    DType src;
    Output dst;
    // The dtypes of the indices that pick each side's rows.
    DType src_index;
    DType dst_index;
    u32 in_order;
    // Elements in a chunk, and chunks a thread.
    u32 width;
    u32 chunks;
    // Whether each element of a source chunk has to be located by itself.
    u32 piecemeal;
    // Whether the kernel can count past 2^31.
    u32 general;
};

// One side of a copy. Its walks count chunks, but blocks in a block type and elements in a
// piecemeal source.
struct Side {
    WalkArgs walk;
    // Where each chunk's index lies, and how much further on at each turn.
    WalkArgs index;
    u64 turn_stride;
    Rows rows;
    // As in `OperandArgs`.
    float factor;
    u32 padding;
};

struct CopyArgs {
    u64 chunks;
    u64 turns;
    u64 fault;
    u64 wide;
    Side src;
    Side dst;
};

struct TransposeSpec {
    DType src;
    DType dst;
    u32 width;
};

// A matrix is dense along its columns in the source, and along its rows in the destination.
struct TransposeArgs {
    // From the number of a matrix to its first element.
    WalkArgs src;
    WalkArgs dst;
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
    // In its own second chunk, `pairs` further on.
    OWN,
    // In a thread of its sub-group.
    SHUFFLED,
    // In any thread of its group, through shared memory.
    SHARED,
};

// A lane's operands, as indices.
enum { SRC, OUT, CACHE };

// The bits of `Coding::rule`, which is the host's `Quantiser`.
enum : u32 { DIVIDES = 1, POWERS_OF_TWO = 2, BY_WAY_OF_F16 = 4, BY_WAY_OF_BF16 = 8 };

// How an operand differs from a plain view.
struct Coding {
    // Adjacent elements at each step along a head.
    u32 run;
    DType scales;
    // The elements that share a dynamic scale, or 0.
    u32 group;
    u32 rule;
};

// The bits of `LaneSpec::style`.
enum : u32 { CENTRES = 1, NORMS_LATE = 2, OFFSETS_WEIGHT = 4, SCALES_BY_POSITION = 8 };
enum : u32 { UNBALANCES = 16, BALANCES = 32 };
enum : u32 { READS_COPIES = 64, WRITES_COPIES = 128, CLAIMS_LINES = 256 };

// The strided family reads only the dtypes and which stages there are.
struct LaneSpec {
    DType src;
    // 0 if a chunk is one aligned run. Otherwise its words of 4 bytes, or 1 for single elements.
    u32 src_word;
    DType weight;
    DType bias;
    Output out;
    Output cache;
    Coding codings[3];
    u32 norm;
    u32 style;
    // The size of the Hadamard transform, which undoes the source's, comes after the other stages,
    // or both.
    u32 hadamard;
    u32 hadamard_first;
    u32 hadamard_last;
    // Whether the source is indexed, and whether `cache` is. Q's second output isn't.
    u32 gathers;
    u32 scatters;
    Partner partner;
    // Where the rotated span starts.
    u32 offset;
    u32 head_size;
    // Elements in a chunk, and chunks a thread. A strided thread has one chunk of 8 a pass.
    u32 width;
    u32 chunks;
    // How many of those chunks are of one head.
    u32 parts;
    // The threads of one token that lie side by side, or 0 for all of them. See `token_of`.
    u32 abreast;
    // Threads of a group that have work: fewer than all where heads must not straddle groups.
    u32 busy_threads;
};

struct HeadsSpec {
    LaneSpec lanes[3];
    DType rows;
    // Whether tokens can lack a row, or name a reserved one.
    u32 screens_rows;
    u32 shifts;
    // The dtype of the caller's table, and whether a chunk's entries in it are one aligned run.
    DType cos_sin;
    u32 dense_cos_sin;
    // Whether pairs can follow different position axes.
    u32 sections;
    // The strided family takes the rotated span from its arguments.
    u32 pairs;
};

// An address and byte strides, which lead to row 0 of an indexed operand.
struct OperandArgs {
    u64 address;
    u64 batch;
    u64 token;
    u64 head;
    u64 element;
    // Multiplies each element of a dtype that takes a scale, after decoding or before encoding.
    // Where the operand `is_scaled`, it is the layout's scale in both cases.
    float factor;
    u32 padding;
};

struct LaneArgs {
    OperandArgs src;
    OperandArgs out;
    OperandArgs cache;
    // Those of the cache, whether the lane reads it, writes it or both.
    Rows rows;
    u64 weight;
    u64 weight_stride;
    u64 head_size;
    // Teams of threads that work on one token.
    Divisor teams;
    // Strided family: the pieces that a head is cut into, and the threads in a team.
    Divisor pieces;
    Divisor team_size;
    u32 heads;
    // This lane's groups in each tile of tokens.
    u32 first_group;
    float eps;
    u32 offset;
    u32 padding;
};

// The address and byte strides of an operand's scales. `row` and `page_gap` are as in `Rows`.
struct ScalesArgs {
    u64 address;
    u64 batch;
    u64 token;
    u64 head;
    u64 group;
    u64 row;
    u64 page_gap;
    // The largest code times the layout's scale, and the reciprocal of that.
    float range;
    float inverse_range;
    float least_peak;
    float least_scale;
};

// The addresses of a balance, and of the first sequence's header and lines.
struct RemedyArgs {
    u64 balance;
    u64 header;
    u64 lines;
    // The bytes from sequence to sequence, and the entries in each.
    u64 pitch;
    Divisor entries;
    u32 head_size;
};

struct LaneExtras {
    // Those of the cache, whether the lane reads it, writes it or both, and those of `out`.
    ScalesArgs scales[2];
    RemedyArgs remedies;
    u64 bias;
    u64 bias_stride;
    float weight_offset;
    // Those of the scale by position.
    float beta;
    u32 period;
    u32 shift;
};

struct CosSinArgs {
    u64 address;
    u64 row;
    u64 element;
    u32 last_row;
    float sine_sign;
};

// What only operands with scales or runs, and the rarer stages, need.
struct Extras {
    LaneExtras lanes[3];
    CosSinArgs cos_sin;
    // The tokens of a batch that have a row.
    u64 listed;
    u64 reserved_row;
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
    u64 fault;
    Divisor batch_tokens;
    Divisor tile_groups;
    // The tokens in a row that share one index, as those of a page do.
    Divisor sharers;
    Divisor tile_tokens;
    u32 tokens;
    float magnitude;
    u32 pairs;
    u32 adjacent;
    LaneArgs lanes[3];
#ifdef KV_PLAIN
    // A launch copies only the bytes that its kernel declares.
    static constexpr Extras extras = {};
#else
    Extras extras;
#endif
};

}  // namespace kvrope
