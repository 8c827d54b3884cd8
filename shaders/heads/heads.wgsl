// Every operation with a stage. Each lane has its own range of workgroups.
//
// A *team* of threads takes a few heads of one token. Each member holds two vectors of each head,
// which are the two halves of its pairs where it rotates.

struct Lane {
    // One past the lane's last workgroup.
    end: u32,
    teams: u32,
    teams_per_token: u32,
    // A head that no stage needs whole can be cut into parts, which then count as heads.
    heads: u32,
    parts: u32,
    eps: f32,
    writes_out: u32,
    page_size: u32,
    // The pages, and the entries of each, that this launch has bound.
    window_start: vec2u,
    window_size: vec2u,
}

struct Job {
    lanes: array<Lane, 3>,
    tokens: u32,
    row_limit: u32,
    // The rotated elements are `2 × pairs` from `offset` on.
    offset: u32,
    pairs: u32,
    // Whether the two elements of a pair are neighbours.
    is_adjacent: u32,
    // Which position axis stands for the fourth.
    fourth_axis: u32,
    @size(8) magnitude: f32,
}

struct Member {
    batch: u32,
    token: u32,
    first_head: u32,
    // The team's number in the workgroup, and the thread's in the team.
    team: u32,
    index: u32,
    has_token: bool,
}

// One of a member's vectors.
struct Spot {
    // Always inside the tensor, so that loads need no branch.
    head: u32,
    column: u32,
    // Counted over all the heads of the workgroup.
    element: u32,
    // Whether it is one of the workgroup's vectors, and whether also one of the tensor's.
    is_held: bool,
    is_real: bool,
    turns: bool,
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

fn cache_address(op: u32, lane: Lane, page_and_entry: vec2u) -> u32 {
    let operand = params.operands[op];
    let inside = page_and_entry - lane.window_start;
    let address = operand.start + dot(inside, operand.strides.xy);
    return select(NOWHERE, address, all(inside < lane.window_size));
}

#if norms
var<workgroup> square_sums: array<vec4f, THREADS>;
#end

fn run(group: u32, thread: u32) {
    var start = 0u;
#each lane in $lanes
    if group < params.job.lanes[$lane].end {
        lane_$lane(group - start, thread);
        return;
    }
    start = params.job.lanes[$lane].end;
#end
}
