// An output of codes that has scales in a tensor, or a quantiser. `scales` is the token's address in
// that tensor, or `NOWHERE`.

// Writes all of a member's values.
fn scaled_output_$op(
    member: Member,
    thread: u32,
    token: u32,
    scales: u32,
    words: ptr<function, Words_$lane>,
    values: ptr<function, Values_$lane>,
) {
    let quantiser = params.job.lanes[$lane].quantisers[$op - $out];
    var x: Values_$lane;
#for vector in $vectors
    x[vector] = rounded_first_$op((*values)[vector]);
#end
#if has_groups
    find_scales_$op(member, thread, &x);
#end

#for vector_pair in $vector_pairs
#if has_scales && !has_groups
    let head = coordinates_$lane(member, 2 * vector_pair).head;
    let address = params.operands[$scales].start + head * params.operands[$scales].strides.z;
    let scale = rounded(vec4f(load_scale_$scales(address, 0) * quantiser.scale)).x;
#elif !has_groups
    let scale = quantiser.scale;
#end
#if !has_groups
    let reciprocal = reciprocal_of_scale(scale);
#end
#for side in 2
    let vector = 2 * vector_pair + side;
#if has_groups
    let at = coordinates_$lane(member, vector);
    let group = select(0, group_$op(member, vector), at.is_held);
    store_scales_of_$op(member, at, group, scales);
#if divides
    let scale = group_scale_$op(cell(group));
#end
#if !keeps_reciprocals
    let reciprocal = reciprocal_of_scale(group_scale_$op(cell(group)));
#else
    let reciprocal = reciprocals[group];
#end
#end
#if divides
    x[vector] = quotients(x[vector], scale, reciprocal, FORMAT_$op);
#else
    x[vector] *= reciprocal;
#end
#if !encodes_blocks
    output_$op(member, vector, token, (*words)[vector], x[vector]);
#end
#end
#end
#if encodes_blocks
    output_$op(member, thread, token, &x);
#end
}

fn rounded_first_$op(x: vec4f) -> vec4f {
#if rounds_to == f16
    // The compiler could take the two conversions for none.
    return from_halves(to_halves(x) ^ vec4u(params.operands[0].zero));
#elif rounds_to == bf16
    return bitcast<vec4f>(to_bf16(x) & vec4u(0xffff0000));
#elif reads_scaled
    return rounded(x);
#else
    return x;
#end
}

#if has_groups
// The number in the workgroup of a vector's group.
fn group_$op(member: Member, vector: u32) -> u32 {
    let head = member.team * $heads_per_team + vector / 2 % $heads_per_team;
    let own = select(coordinates_$lane(member, vector).column / $group, 0, $group == $head_size);
    return head * ($head_size / $group) + own;
}

fn group_scale_$op(stored: u32) -> f32 {
    return scale_of_$scales(stored) * params.job.lanes[$lane].quantisers[$op - $out].scale;
}

// Every thread calls this. It leaves the scales of all the workgroup's groups in `cells`.
fn find_scales_$op(member: Member, thread: u32, x: ptr<function, Values_$lane>) {
    let quantiser = params.job.lanes[$lane].quantisers[$op - $out];
#if follows_out
    workgroupBarrier();
#end
#if shares_cells
    for (var index = thread; index < $cell_rows * $cell_stride; index += THREADS) {
        set_cell(index, 0);
    }
    workgroupBarrier();
#end
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    let sizes = abs(held_$lane((*x)[vector]));
    if at.is_held {
        let index = at.column / $cell_elements % $cell_rows * $cell_stride + group_$op(member, vector);
        let peak = bitcast<u32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
#if shares_cells
        atomicMax(&cells[index], peak);
#else
        set_cell(index, peak);
#end
    }
#end
    workgroupBarrier();

    for (var group = thread; group < $groups; group += THREADS) {
        var peak = quantiser.least_peak;
#for row in $cell_rows
        peak = max(peak, bitcast<f32>(cell(row * $cell_stride + group)));
#end
#if powers_of_two
        let scale = power_of_two_scale(peak, quantiser.range, quantiser.least_scale);
#else
        let scale = max(divide(peak, quantiser.range), quantiser.least_scale);
#end
        let stored = stored_$scales(scale);
        set_cell(group, stored);
#if keeps_reciprocals
        reciprocals[group] = reciprocal_of_scale(group_scale_$op(stored));
#end
    }
    workgroupBarrier();
}

// Scales of one byte are stored up to a word at a time, by the holder of their first element.
fn store_scales_of_$op(member: Member, at: Coordinates, group: u32, token: u32) {
    if at.column % ($group * $scales_width) != 0 || !at.is_real || token == NOWHERE {
        return;
    }
    let count = min(($head_size - at.column) / $group, $scales_width);
    var bits = 0u;
#for index in $scales_width
    if $head_size % ($group * $scales_width) == 0 || index < count {
        bits |= cell(group + index) << (8 * index);
    }
#end
    let address = token + dot(vec2u(at.head, at.column / $group), params.operands[$scales].strides.zw);
    store_scales_$scales(address, count, select(bits, 0, member.is_blank));
}
#end
