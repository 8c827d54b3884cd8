// An operand of blocks, read as vectors from `column` on. They travel as the bits of their f32s.

// Blocks are aligned only to two bytes.
fn half_$op(address: u32) -> u32 {
    return extractBits(read_$slot(address, 1).x, address % 4 * 8, 16);
}

fn halves_$op(address: u32) -> u32 {
    return half_$op(address) | (half_$op(address + 2) << 16);
}

fn load_$op(row: u32, column: u32) -> vec4u {
    let block = row + column / 32 * $size;
    let index = column % 32;
#if has_minimum
    let header = decode_f16(vec4u(halves_$op(block)), 1);
#else
    let header = decode_f16(vec4u(half_$op(block)), 1);
#end
#if is_bytes
    let bytes = halves_$op(block + 2 + (index & 28)) >> (index % 4 * 8);
    let codes = bitcast<vec4i>(vec4u(bytes) << vec4u(24, 16, 8, 0)) >> vec4u(24);
    return bitcast<vec4u>(header.x * vec4f(codes));
#else
    let nibbles = halves_$op(block + $size - 16 + (index & 12)) >> (index % 4 * 8 + index / 16 * 4);
    var codes = (vec4u(nibbles) >> vec4u(0, 8, 16, 24)) & vec4u(15);
#if has_fifth_bit
    let high_bits = half_$op(block + $size - 20 + index / 16 * 2) >> (index % 16);
    codes |= (vec4u(high_bits) << vec4u(4, 3, 2, 1)) & vec4u(16);
#end
#if has_levels
    // The levels plus 127, a byte each.
    let low = select(vec4u(0x3e2c1700), vec4u(0x75695c4e), (codes & vec4u(4)) != vec4u(0));
    let high = select(vec4u(0xa5988c80), vec4u(0xf0d8c4b4), (codes & vec4u(4)) != vec4u(0));
    let levels = (select(low, high, codes >= vec4u(8)) >> (codes % 4 * 8)) & vec4u(0xff);
    return bitcast<vec4u>(header.x * rounded(vec4f(levels) - 127));
#elif has_minimum
    // The product is exact, so it may be fused.
    return bitcast<vec4u>(header.x * vec4f(codes) + header.y);
#else
    return bitcast<vec4u>(header.x * rounded(vec4f(codes) - $zero_code));
#end
#end
}

fn decode_$op(words: vec4u) -> vec4f {
    return bitcast<vec4f>(words);
}
