// q4_0, q4_1, q5_0 and q5_1 have `$levels` even levels, which start at a minimum or lie around zero.
// A block is a header of the scale and any minimum, a word of fifth bits if any, and 16 bytes of nibbles.

#if written
fn quantise_$op(at: u32, x: Run) {
    const TOP = vec4f($levels - 1);
    var codes: Run;
#if header_bytes == 4
    let range = range_of(x);
    let d = divide(bitcast<f32>(bitcast<u32>(range.y - range.x) & MAGNITUDE), TOP.x);
    let r = reciprocal_or_zero(d);
    let header = to_halves(vec4f(d, range.x, 0, 0)).x;
    tile[at] = header;
    tile[at + 1] = header >> 16;
#for quad in 8
    codes[quad] = min(floor(rounded(rounded(x[quad] - range.x) * r) + 0.5), TOP);
#end
#else
    let d = divide(peak_of(x), -$levels / 2);
    let r = reciprocal_or_zero(d);
    tile[at] = to_halves(vec4f(d, 0, 0, 0)).x;
#for quad in 8
    codes[quad] = min(floor(rounded(x[quad] * r) + ($levels / 2 + 0.5)), TOP);
#end
#end

#if levels == 32
    var high_bits = vec2f(UNITS);
#for quad in 8
    let is_high = saturate(codes[quad] - 15);
    high_bits[quad / 4] += dot(is_high, vec4f(1, 2, 4, 8) * f32(1u << (quad % 4 * 4)));
    codes[quad] -= 16 * is_high;
#end
    tile[at + $size / 2 - 10] = bitcast<u32>(high_bits.x);
    tile[at + $size / 2 - 9] = bitcast<u32>(high_bits.y);
#end
    put_nibbles(at + $size / 2 - 8, codes);
}
#else
fn from_codes_$op(word: u32, fifth_bits: u32) -> vec4f {
    var codes = word & 0x0f0f0f0f;
#if levels == 32
    // The product moves bit `j` of these four to bit 4 of byte `j`, and no two of its terms meet.
    codes |= ((fifth_bits & 15) * 0x02040810) & 0x10101010;
#end
    return from_bytes(codes, select($levels / 2.0, 0.0, $header_bytes == 4));
}
#end
