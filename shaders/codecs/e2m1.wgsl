// 4-bit floats, times the operand's scale. A block is 32 of them in order, and has no header.

#if written
const FORMAT_$op = SmallFloat(1, 3, 0x3f800000, 0x40c00000);

fn half_of_$op(x: vec4f) -> u32 {
    return dot(codes_$op(x), vec4u(1, 0x10, 0x100, 0x1000));
}

#if has_tile
fn quantise_$op(at: u32, x: Run) {
#for quad in 8
    tile[at + quad] = half_of_$op(x[quad]);
#end
}
#end
#else
fn from_codes_$op(word: u32, fifth_bits: u32) -> vec4f {
#if !exact_f16_builtins
    return from_short_floats(vec4u(word) << vec4u(28, 24, 20, 16), 2, 1) * 0x1p14 * $scale;
#else
    // The even and the odd codes become two f16s each, which are 2¹⁴ too small.
    let bytes = vec2u((word & 0xff) | ((word & 0xff00) << 8));
    let magnitudes = (bytes << vec2u(9, 5)) & vec2u(0x0e000e00);
    let signs = (bytes << vec2u(12, 8)) & vec2u(0x80008000);
    return from_halves((magnitudes | signs).xyxy).xzyw * 0x1p14 * $scale;
#end
}
#end
