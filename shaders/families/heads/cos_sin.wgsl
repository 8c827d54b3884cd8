// Angles from the caller's table, whose row for a position has each pair's cosine and then its sine.

fn nearest_row(position: u32) -> u32 {
    return u32(clamp(bitcast<i32>(position), 0, i32(params.job.last_angles)));
}

// A token whose row is outside the window is left to the dispatch that has bound it. A table that
// positions on several axes read is always bound whole.
fn has_angles(positions: vec4u) -> bool {
    return nearest_row(positions.x) - params.job.first_angles < params.job.angles;
}

// Looks up the first `count` of `pairs`.
fn look_up_rotation(pairs: vec4u, count: u32, positions: vec4u) -> Rotation {
    let operand = params.operands[$op];
    var rotation: Rotation;
    var is_outside = false;
#for index in 4
    if index < count {
#if has_sections
        let position = positions[step_of(pairs[index]).x & 3];
#else
        let position = positions.x;
#end
        is_outside |= position > params.job.last_angles;
        let row = min(nearest_row(position) - params.job.first_angles, params.job.angles - 1);
        let address = operand.start + row * operand.strides.z;
        rotation.cos[index] = decode_$op(load_$op(address, pairs[index])).x;
        rotation.sin[index] = decode_$op(load_$op(address, params.job.pairs + pairs[index])).x;
    }
#end
    if is_outside {
        atomicStore(&row_fault, 1u);
    }
    rotation.sin *= params.job.sine_sign;
    return rotation;
}
