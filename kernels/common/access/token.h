// What the two families that work on heads share: which lane and token a thread has, and that
// token's positions and slot.
//
// The grid is cut into tiles of tokens, and each tile's groups are dealt out to the lanes. So a
// group runs one lane's code, while light and heavy lanes are in flight together:
//
//   groups:  | K K V V Q Q Q Q Q Q Q Q | K K V V Q Q Q Q Q Q Q Q | ...
//   tokens:            0 to 127                 128 to 255
//
// Both families take `Specs`: any type with a HeadsSpec `spec` and, as `lane`, the LaneSpec to run.
// They are static constants under NVRTC, and specialisation constants in SYCL. Those fold only in
// an object that holds no array, so a family's arrays are locals, which its class refers to.
#pragma once

#include "access/index.h"

namespace kvrope {

// A group's tile of tokens, and its number among that tile's groups.
struct Place {
    u32 tile;
    u32 group;
};

KV_INLINE Place place_of(const Thread& thread, const HeadsArgs& args) {
    const u32 tile = divide(thread.group(), args.tile_groups);
    return {tile, thread.group() - tile * args.tile_groups.value};
}

template <int LANE, class Specs>
KV_INLINE bool runs_lane(Specs specs, const HeadsArgs& args, Place place) {
    if (specs.lane.src == ABSENT) return false;
    if (LANE > 0 && place.group < args.lanes[LANE].first_group) return false;
    constexpr int NEXT = (LANE + 1) % 3;
    return NEXT == 0 || specs.spec.lanes[NEXT].src == ABSENT ||
           place.group < args.lanes[NEXT].first_group;
}

struct Token {
    u32 batch;
    u32 index = 0;
    // Which of the token's teams the thread is in, and its place in that team.
    u32 team = 0;
    u32 member = 0;
    bool live = true;
};

// `number` counts a lane's threads from the start of the tile. They usually go token by token. In a
// transposed cache, neighbouring bytes belong to neighbouring tokens, so there the tokens take
// turns after every few threads `abreast`:
//
//   token, usually:  0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 ...
//   two abreast:     0 0 1 1 2 2 3 3 4 4 5 5 6 6 7 7 ... 127 127 0 0 1 1 ...
KV_INLINE Token token_of(const HeadsArgs& args, const LaneArgs& lane, u32 tile, u32 number,
                         u32 team_size, u32 abreast) {
    u32 in_tile, team, member;
    if (abreast == 0) {
        in_tile = divide(number / team_size, lane.teams);
        team = number / team_size - in_tile * lane.teams.value;
        member = number % team_size;
    } else {
        const u32 round = divide(number / abreast, args.tile_tokens);
        const u32 in_token = round * abreast + number % abreast;
        in_tile = number / abreast - round * args.tile_tokens.value;
        team = in_token / team_size;
        member = in_token % team_size;
    }
    const bool fits = abreast == 0 ? in_tile < args.tile_tokens.value : team < lane.teams.value;
    // An idle thread still loads its head's static scale, so its team has to exist.
    if (abreast != 0 && !fits) team = 0;
    const u32 token = tile * args.tile_tokens.value + in_tile;
    const u32 batch = divide(token, args.batch_tokens);
    return {batch, token - batch * args.batch_tokens.value, team, member,
            fits && token < args.tokens};
}

KV_INLINE u64 address_of(const Indices& indices, const Token& token) {
    return indices.address + token.batch * indices.batch + token.index * indices.token;
}

KV_INLINE u64 address_of(const OperandArgs& operand, const Token& token, u32 head) {
    return operand.address + token.batch * operand.batch + token.index * operand.token +
           head * operand.head;
}

// Tokens that share an index split their number in two. With pages of 16, token 35 reads entry 2 of
// the page table, and is at place 3 in that page. A token with an index of its own is at place 0.
struct Indexed {
    Token entry;
    Token in_row;
};

KV_INLINE Indexed indexed(const HeadsArgs& args, bool gathers, const Token& token) {
    Indexed split = {token, token};
    if (gathers) split.entry.index = divide(token.index, args.sharers);
    split.in_row.index = gathers ? token.index - split.entry.index * args.sharers.value : 0;
    return split;
}

// The row of a token whose index lies at `address`. Padding comes out negative.
KV_INLINE i64 row_of(const HeadsArgs& args, DType dtype, bool screens, const Token& token,
                     u64 address) {
    if (screens && token.index >= args.extras.listed) return -1;
    const i64 row = load_row(dtype, address);
    return screens && u64(row) == args.extras.reserved_row ? -1 : row;
}

// The address of a position's row in the caller's table, or of the nearest row.
KV_INLINE u64 cos_sin_row(const HeadsArgs& args, i32 position) {
    const u32 last = args.extras.cos_sin.last_row;
    if (u32(position) > last) raise_flag(args.fault);
    const u32 row = position < 0 ? 0 : u32(position) < last ? position : last;
    return args.extras.cos_sin.address + row * args.extras.cos_sin.row;
}

// A position is its element's low 32 bits, whatever the dtype.
KV_INLINE void load_positions(const HeadsArgs& args, u64 address, bool sections,
                              i32 (&positions)[4]) {
    positions[0] = *global<const i32>(address);
    KV_UNROLL
    for (int axis = 1; axis < 4; axis++) {
        if (sections) positions[axis] = *global<const i32>(address + args.axis_offsets[axis - 1]);
    }
}

}  // namespace kvrope
