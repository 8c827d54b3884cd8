// Every operation with a stage or an indexed source. Q, K and V are its *lanes*, each with its own
// ranges of workgroups. This file has what they share, and lane.wgsl the steps that one takes.
//
// A *team* of threads takes a few heads of one token. Each *member* holds two vectors of each head,
// which are the two halves of its pairs where it rotates. With heads of 32 and vectors of 4:
//
//     column    0    4    8    12   16   20   24   28
//     member    0    1    2    3    0    1    2    3
//     vector    0    0    0    0    1    1    1    1      and 2 and 3 in its next head

// Of an output that has scales in a tensor, or a quantiser.
struct QuantiserParams {
    // The layout's scale, and that times the largest code.
    scale: f32,
    range: f32,
    least_peak: f32,
    least_scale: f32,
}

struct LaneParams {
    groups: u32,
    teams: u32,
    teams_per_token: u32,
    // A head that no stage needs whole can be cut into parts, which then count as heads.
    heads: u32,
    parts: u32,
    eps: f32,
    // `eps` times the square of `MAGNIFIER`.
    magnified_eps: f32,
    writes_out: u32,
    cache: CacheWindow,
    source: CacheWindow,
    remedies: Remedies,
    // Of `out` and of the cache.
    quantisers: array<QuantiserParams, 2>,
    // The rotated elements are `2 × pairs` from `offset` on.
    offset: u32,
    weight_offset: f32,
    // Of the scale by position.
    beta: f32,
    period: u32,
    @size(16) shift: u32,
}

struct Job {
    lanes: array<LaneParams, 3>,
    tokens: u32,
    batches: u32,
    pairs: u32,
    // Whether the two elements of a pair are neighbours.
    is_adjacent: u32,
    // Which position axis stands for the fourth.
    fourth_axis: u32,
    magnitude: f32,
    // An index that names a page stands for several tokens, and the dispatch's first token can be
    // any entry of its page.
    tokens_per_index: u32,
    first_entry: u32,
    // Later tokens have no row index, where that is allowed.
    indexed_tokens: u32,
    // The rows of the caller's cosines and sines that this dispatch has bound, and the last of all.
    first_angles: u32,
    angles: u32,
    last_angles: u32,
    // The index that is padding too, low word first.
    reserved_slot: vec2u,
    @size(8) sine_sign: f32,
}

struct Member {
    batch: u32,
    token: u32,
    first_head: u32,
    // The team's number in the workgroup, and the thread's in the team.
    team: u32,
    index: u32,
    has_token: bool,
    // Whether the token names no slot to read, so that its output is zero bytes.
    is_blank: bool,
    // The checked index of the slot that it reads.
    source_row: u32,
}

// Where one of a member's vectors lies.
struct Coordinates {
    // Always inside the tensor, so that loads need no branch.
    head: u32,
    column: u32,
    // Counted over all the heads of the workgroup.
    element: u32,
    // Whether it is one of the workgroup's vectors, and whether also one of the tensor's.
    is_held: bool,
    is_real: bool,
    is_rotated: bool,
}

// Of up to four pairs, times the magnitude.
struct Rotation {
    cos: vec4f,
    sin: vec4f,
}

fn token_address(op: u32, member: Member) -> u32 {
    let operand = params.operands[op];
    return operand.start + member.batch * operand.strides.x + member.token * operand.strides.y;
}

// Positions and row indices have batches and tokens as their last two axes.
fn index_address(op: u32, member: Member) -> u32 {
    let operand = params.operands[op];
    return operand.start + member.batch * operand.strides.z + member.token * operand.strides.w;
}

fn row_address(op: u32, member: Member) -> u32 {
    var owner = member;
#if by_pages
    owner.token = (member.token + params.job.first_entry) / params.job.tokens_per_index;
#end
    return index_address(op, owner);
}

#if has_rows
// Gives the index of the slot that the member's token goes to.
fn load_slot(member: Member) -> vec2u {
#if allows_fewer_rows
    if member.token >= params.job.indexed_tokens {
        return vec2u(PADDING);
    }
#end
    let index = load_row_$rows(row_address($rows, member));
#if reserves_slot
    return select(index, vec2u(PADDING), all(index == params.job.reserved_slot));
#else
    return index;
#end
}
#end

// The address of the slot that a checked `row` names, or `NOWHERE` if that isn't bound.
fn slot_address(op: u32, window: CacheWindow, row: u32, member: Member) -> u32 {
#if moves
    let pair = window.first_pair + (member.token + params.job.first_entry) / params.job.tokens_per_index;
    let own_row = select(row, pair, window.is_scratch != 0);
#else
    let own_row = row;
#end
#if by_pages
    let page_and_entry = vec2u(own_row, (member.token + params.job.first_entry) % params.job.tokens_per_index);
#elif per_batch
    let page_and_entry = vec2u(member.batch, row);
#else
    let page_and_entry = page_and_entry_of(own_row, window);
#end
    return select(address_in_window(op, window, page_and_entry), NOWHERE, row == NOWHERE);
}

fn run(group: u32, thread: u32, grid_rows: u32) {
#if is_counted
    let tokens = grid_rows;
#else
    let tokens = params.job.tokens;
#end
    // Each round of the grid has a range of workgroups for each lane.
    var round_size = 0u;
#each lane in $lanes
    let size_$lane = (groups_$lane(tokens) + $rounds - 1) / $rounds;
    round_size += size_$lane;
#end
    let round = select(group / round_size, 0, $rounds == 1);
    var rest = group - round * round_size;
#each lane in $lanes
    if rest < size_$lane {
        let own = round * size_$lane + rest;
        if $rounds == 1 || own < groups_$lane(tokens) {
            lane_$lane(own, thread, tokens);
        }
        return;
    }
    rest -= size_$lane;
#end
}
