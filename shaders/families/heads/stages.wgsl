// The stages of one lane, each on all the values that a member holds.

// Gives zeros for the places that a narrower vector leaves over.
fn held_$lane(values: vec4f) -> vec4f {
    return select(vec4f(0), values, vec4u(0, 1, 2, 3) < vec4u($width));
}

#if norms
// Gives the mean of each of the team's heads, or of its squares.
fn means_$lane(member: Member, thread: u32, squares: bool, x: ptr<function, Values_$lane>) -> vec4f {
    var sums: vec4f;
#for vector in $vectors
    let values = held_$lane((*x)[vector]);
    let sum = dot(values, select(vec4f(1), values, squares));
    sums[vector / 2 % $heads_per_team] += select(0, sum, spot_$lane(member, vector).is_held);
#end
    member_sums[thread] = sums;
    workgroupBarrier();
    let first = min(member.team, $teams - 1) * $members;
    var totals: vec4f;
    for (var other = 0u; other < min($members, THREADS); other++) {
        totals += member_sums[first + other];
    }
    return totals / $head_size;
}

fn norm_$lane(member: Member, thread: u32, x: ptr<function, Values_$lane>) {
#if centres
    let means = means_$lane(member, thread, false, x);
#for vector in $vectors
    (*x)[vector] -= means[vector / 2 % $heads_per_team];
#end
    workgroupBarrier();
#end
    var eps = vec4f(params.job.lanes[$lane].eps);
#if magnifies
    let is_faint = means_$lane(member, thread, true, x) + eps < vec4f(FAINT);
    eps = select(eps, vec4f(params.job.lanes[$lane].magnified_eps), is_faint);
#for vector in $vectors
    (*x)[vector] = rounded((*x)[vector] * select(1, MAGNIFIER, is_faint[vector / 2 % $heads_per_team]));
#end
    workgroupBarrier();
#end
    let scales = inverseSqrt(means_$lane(member, thread, true, x) + eps);
#for vector in $vectors
    (*x)[vector] *= scales[vector / 2 % $heads_per_team];
    let column = spot_$lane(member, vector).column;
#if has_weight
    var weight = decode_$weight(load_$weight(params.operands[$weight].start, column));
#if offsets_weight
    weight = rounded(weight + params.job.lanes[$lane].weight_offset);
#end
    (*x)[vector] *= weight;
#end
#if has_bias
    (*x)[vector] += decode_$bias(load_$bias(params.operands[$bias].start, column));
#end
#end
}
#end

#if rotates
fn turn_$lane(member: Member, item: u32, positions: vec4u) -> Turn {
    let index = index_$lane(member, item);
    let turning = pairing_$lane().y / $width;
    var turn: Turn;
    if spot_$lane(member, 2 * item).turns {
#if has_cos_sin
        let in_order = $width * index + vec4u(0, 1, 2, 3);
        let by_side = (index + vec4u(0, 0, 1, 1) * turning) * ($width / 2) + vec4u(0, 1, 0, 1);
        let pairs = select(in_order, select(by_side.xzxz, by_side, $width == 4), $holds_pairs);
        turn = look_up_turn(pairs, $width, positions);
#elif width == 4
        let entries = select(vec2u(0, 1) + 2 * index, vec2u(0, turning) + index, $holds_pairs);
        turn = turn_of(table[entries.x], table[entries.y], positions);
#else
        let pairs = select(vec2u(0, $width - 1) + $width * index, vec2u(0, turning) + index, $holds_pairs);
        turn = turn_of(vec4u(step_of(pairs.x), step_of(pairs.y)), vec4u(0), positions);
#end
    }
    return turn;
}

fn rotate_$lane(member: Member, item: u32, turn: Turn, x: ptr<function, Values_$lane>) {
    if !spot_$lane(member, 2 * item).turns {
        return;
    }
    let left = (*x)[2 * item];
    let right = (*x)[2 * item + 1];
#if !holds_pairs
    (*x)[2 * item] = left * turn.cos - right * turn.sin;
    (*x)[2 * item + 1] = left * turn.sin + right * turn.cos;
#else
#if width == 4
    let a = vec4f(left.xz, right.xz);
    let b = vec4f(left.yw, right.yw);
#else
    let a = vec4f(left.x, right.x, 0, 0);
    let b = vec4f(left.y, right.y, 0, 0);
#end
    let first = a * turn.cos - b * turn.sin;
    let second = a * turn.sin + b * turn.cos;
    (*x)[2 * item] = vec4f(first.x, second.x, first.y, second.y);
    (*x)[2 * item + 1] = vec4f(first[$width / 2], second[$width / 2], first.w, second.w);
#end
}
#end

#if uses_tile
// Hands over the values that fall in the `part`th tile's worth of the workgroup's elements, and
// gives this thread's run of them.
fn exchange_$lane(
    member: Member,
    thread: u32,
    part: u32,
    mixes: bool,
    x: ptr<function, Values_$lane>,
) -> Run {
    var run: Run;
#for turn in $turns
    workgroupBarrier();
#for vector in $vectors
    let spot = spot_$lane(member, vector);
    if spot.is_held && ($tiles * $turns == 1 || spot.element / TURN_ELEMENTS == part * $turns + turn) {
        let scale = select(1.0, $mix_scale, mixes);
        deposit(spot.element % TURN_ELEMENTS, $width, (*x)[vector] * scale);
    }
#end
    workgroupBarrier();
#if hadamard != 1
    if mixes {
        return mixed_run(thread, $hadamard);
    }
#end
    if thread / TURN_THREADS == turn {
        run = read_run(thread % TURN_THREADS);
    }
#end
    return run;
}
#end

#if hadamard != 1
fn mix_$lane(member: Member, thread: u32, x: ptr<function, Values_$lane>) {
    for (var part = 0u; part < $tiles; part++) {
        let mixed = exchange_$lane(member, thread, part, true, x);
        workgroupBarrier();
#for quad in 8
        deposit(thread * 32 + quad * 4, 4, mixed[quad]);
#end
        workgroupBarrier();
#for vector in $vectors
        let spot = spot_$lane(member, vector);
        if spot.is_held && ($tiles == 1 || spot.element / TILE == part) {
            (*x)[vector] = collect(spot.element % TILE, $width);
        }
#end
    }
}
#end
