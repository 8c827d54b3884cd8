// The stages of one lane, each on all the values that a member holds.

// Gives zeros for the components that a narrower vector leaves over.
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
    sums[vector / 2 % $heads_per_team] += select(0, sum, coordinates_$lane(member, vector).is_held);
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
    let column = coordinates_$lane(member, vector).column;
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

// Gives the rotation that all of a member's heads share. A member that holds several parts of one head
// needs another for each, which `rotate_$lane` finds.
fn shared_rotation_$lane(member: ptr<function, Member>, positions: vec4u) -> Rotation {
    var rotation: Rotation;
#if rotates && !is_wide
    rotation = rotation_$lane(*member, 0, positions);
#end
#if rotates && has_cos_sin
    (*member).has_token &= has_angles(positions);
#end
    return rotation;
}

#if rotates
fn rotation_$lane(member: Member, vector_pair: u32, positions: vec4u) -> Rotation {
    let index = index_$lane(member, vector_pair);
    let rotated = pairing_$lane().y / $width;
    var rotation: Rotation;
    if coordinates_$lane(member, 2 * vector_pair).is_rotated {
#if has_cos_sin
        let in_order = $width * index + vec4u(0, 1, 2, 3);
        let by_side = (index + vec4u(0, 0, 1, 1) * rotated) * ($width / 2) + vec4u(0, 1, 0, 1);
        let pairs = select(in_order, select(by_side.xzxz, by_side, $width == 4), $holds_pairs);
        rotation = look_up_rotation(pairs, $width, positions);
#elif width == 4
        let entries = select(vec2u(0, 1) + 2 * index, vec2u(0, rotated) + index, $holds_pairs);
        rotation = rotation_of(table[entries.x], table[entries.y], positions);
#else
        let pairs = select(vec2u(0, $width - 1) + $width * index, vec2u(0, rotated) + index, $holds_pairs);
        rotation = rotation_of(vec4u(step_of(pairs.x), step_of(pairs.y)), vec4u(0), positions);
#end
    }
    return rotation;
}

fn rotate_$lane(
    member: Member,
    vector_pair: u32,
    positions: vec4u,
    common_rotation: Rotation,
    x: ptr<function, Values_$lane>,
) {
#if is_wide
    let rotation = rotation_$lane(member, vector_pair, positions);
#else
    let rotation = common_rotation;
#end
    if !coordinates_$lane(member, 2 * vector_pair).is_rotated {
        return;
    }
    let left = (*x)[2 * vector_pair];
    let right = (*x)[2 * vector_pair + 1];
#if !holds_pairs
    (*x)[2 * vector_pair] = left * rotation.cos - right * rotation.sin;
    (*x)[2 * vector_pair + 1] = left * rotation.sin + right * rotation.cos;
#else
#if width == 4
    let a = vec4f(left.xz, right.xz);
    let b = vec4f(left.yw, right.yw);
#else
    let a = vec4f(left.x, right.x, 0, 0);
    let b = vec4f(left.y, right.y, 0, 0);
#end
    let first = a * rotation.cos - b * rotation.sin;
    let second = a * rotation.sin + b * rotation.cos;
    (*x)[2 * vector_pair] = vec4f(first.x, second.x, first.y, second.y);
    (*x)[2 * vector_pair + 1] = vec4f(first[$width / 2], second[$width / 2], first.w, second.w);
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
    transforms: bool,
    x: ptr<function, Values_$lane>,
) -> Run {
    var run: Run;
#for tile_pass in $passes
    workgroupBarrier();
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    if at.is_held && ($tiles * $passes == 1 || at.element / PASS_ELEMENTS == part * $passes + tile_pass) {
        let scale = select(1.0, $hadamard_scale, transforms);
        deposit(at.element % PASS_ELEMENTS, $width, (*x)[vector] * scale);
    }
#end
    workgroupBarrier();
#if hadamard != 1
    if transforms {
        return hadamard_run(thread, $hadamard);
    }
#end
    if thread / PASS_THREADS == tile_pass {
        run = read_run(thread % PASS_THREADS);
    }
#end
    return run;
}
#end

#if hadamard != 1
fn hadamard_$lane(member: Member, thread: u32, x: ptr<function, Values_$lane>) {
    for (var part = 0u; part < $tiles; part++) {
        let transformed = exchange_$lane(member, thread, part, true, x);
        workgroupBarrier();
#for quad in 8
        deposit(thread * 32 + quad * 4, 4, transformed[quad]);
#end
        workgroupBarrier();
#for vector in $vectors
        let at = coordinates_$lane(member, vector);
        if at.is_held && ($tiles == 1 || at.element / TILE == part) {
            (*x)[vector] = collect(at.element % TILE, $width);
        }
#end
    }
}
#end
