// q8_0 is a scale and 32 signed bytes.

#if written
fn quantise_$op(at: u32, x: Run) {
    let d = divide(largest_magnitude(x), 127);
    let r = reciprocal_or_zero(d);
    tile[at] = to_halves(vec4f(d, 0, 0, 0)).x;
#for quad in 8
    // The lowest bit moves ties away from zero, and nothing else past one. The sum then rounds, and
    // with half as much again as `UNITS` it leaves a negative code in two's complement.
    let nudged = bitcast<vec4f>(bitcast<vec4u>(x[quad] * r) | vec4u(1));
    let codes = bitcast<vec4u>(nudged + 1.5 * UNITS);
    tile[at + 1 + 2 * quad] = (codes.x & 0xff) + codes.y * 256;
    tile[at + 2 + 2 * quad] = (codes.z & 0xff) + codes.w * 256;
#end
}
#else
fn from_codes_$op(word: u32, fifth_bits: u32) -> vec4f {
    // Flipping its sign bit adds 128 to a signed byte.
    return from_bytes(word ^ 0x80808080, 128);
}
#end
