// An operand of scales. A scale travels as the bits that are stored.

fn scale_of_$op(stored: u32) -> f32 {
#if dtype == f32
    return bitcast<f32>(stored);
#elif dtype == u8
    return bitcast<f32>(stored << 23);
#else
    return from_e4m3(stored).x;
#end
}

#if written
fn stored_$op(scale: f32) -> u32 {
#if dtype == f32
    return bitcast<u32>(scale);
#elif dtype == u8
    return bitcast<u32>(scale) >> 23;
#else
    return narrow_number(vec4f(scale), E4M3).x;
#end
}

// Writes `count` neighbouring scales, which lie in one word.
fn store_scales_$op(address: u32, count: u32, bits: u32) {
#if size == 1 && !packed
    if count < 4 {
        merge_$binding(address, count, bits);
        return;
    }
#end
    write_$binding(address, 1, vec4u(bits));
}
#else
// Gives the scale of a column of the head whose scales start at `head`.
fn load_scale_$op(head: u32, column: u32) -> f32 {
#if group == 0
    let address = head;
#else
    let address = head + column / $group * params.operands[$op].strides.w;
#end
#if size == 1
    return scale_of_$op((read_$binding(address, 1).x >> (address % 4 * 8)) & 0xff);
#else
    return scale_of_$op(read_$binding(address, 1).x);
#end
}
#end
