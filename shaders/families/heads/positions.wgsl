// The positions of a token, for a rotation or a scale by position.

// One for each axis.
fn load_positions(member: Member) -> vec4u {
    let address = index_address($op, member);
#if has_sections
    let addresses = address + vec4u(0, 1, 2, params.job.fourth_axis) * params.operands[$op].strides.y;
    var positions: vec4u;
#for axis in 4
    positions[axis] = read_$binding(addresses[axis], 1).x;
#end
    return positions;
#else
    return vec4u(read_$binding(address, 1).x);
#end
}

fn position_scale(lane: u32, position: u32) -> f32 {
    let shifted = u32(max(bitcast<i32>(position), 0)) + params.job.lanes[lane].shift;
    let periods = shifted / params.job.lanes[lane].period;
    // WGSL's logarithm of 1 needn't be 0.
    return select(1 + params.job.lanes[lane].beta * log(1 + f32(periods)), 1, periods == 0);
}
