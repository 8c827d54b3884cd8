// Encodes one block into the lower halves of the tile's entries from `at` on.
//
// Codes stay floats until they are packed, since conversions and integer arithmetic are slower.

fn encode_$dtype(at: u32, x: Run) {
#if is_bytes
    let d = divide(largest_magnitude(x), 127);
    let r = reciprocal_or_zero(d);
    tile[at] = encode_f16(vec4f(d, 0, 0, 0), 1).x;
#for quad in 8
    // The lowest bit moves ties away from zero, and nothing else past one. The sum then rounds.
    let nudged = bitcast<vec4f>(bitcast<vec4u>(x[quad] * r) | vec4u(1));
    let codes = bitcast<vec4u>(nudged + 1.5 * UNITS);
    tile[at + 1 + 2 * quad] = (codes.x & 0xff) + codes.y * 256;
    tile[at + 2 + 2 * quad] = (codes.z & 0xff) + codes.w * 256;
#end
#else
    var codes: Run;
#if has_minimum
    let range = range_of(x);
    let d = divide(bitcast<f32>(bitcast<u32>(range.y - range.x) & MAGNITUDE), $top_code);
    let r = reciprocal_or_zero(d);
    let header = encode_f16(vec4f(d, range.x, 0, 0), 1).x;
    tile[at] = header;
    tile[at + 1] = header >> 16;
#for quad in 8
    codes[quad] = min(floor(rounded(rounded(x[quad] - range.x) * r) + 0.5), vec4f($top_code));
#end
#elif has_levels
    let peak = peak_of(x);
    let is_negligible = abs(peak) < 1e-15;
    let r = reciprocal_or_zero(divide(peak, -127));
    var cross = vec4f(0);
    var square = vec4f(0);
#for quad in 8
    let found = nearest_level(x[quad] * r);
    let level = floor(found);
    let weighted = x[quad] * x[quad] * level;
    cross += weighted * x[quad];
    square += weighted * level;
    codes[quad] = (found - level) * select(16.0, 0.0, is_negligible);
#end
    let d = select(dot(cross, vec4f(1)) / dot(square, vec4f(1)), 0, is_negligible);
    tile[at] = encode_f16(vec4f(d, 0, 0, 0), 1).x;
#else
    let d = divide(peak_of(x), -$zero_code);
    let r = reciprocal_or_zero(d);
    tile[at] = encode_f16(vec4f(d, 0, 0, 0), 1).x;
#for quad in 8
    codes[quad] = min(floor(rounded(x[quad] * r) + ($zero_code + 0.5)), vec4f($top_code));
#end
#end

#if has_fifth_bit
    var high_bits = vec2f(UNITS);
#for quad in 8
    let is_high = saturate(codes[quad] - 15);
    high_bits[quad / 4] += dot(is_high, vec4f(1, 2, 4, 8) * f32(1u << (quad % 4 * 4)));
    codes[quad] -= 16 * is_high;
#end
    tile[at + $halves - 10] = bitcast<u32>(high_bits.x);
    tile[at + $halves - 9] = bitcast<u32>(high_bits.y);
#end
#for quad in 4
    let bytes = codes[quad] + codes[quad + 4] * 16;
    let halves = bitcast<vec2u>(bytes.xz + (bytes.yw * 256 + UNITS));
    tile[at + $halves - 8 + 2 * quad] = halves.x;
    tile[at + $halves - 7 + 2 * quad] = halves.y;
#end
#end
}

#if has_levels
const LEVELS = array<f32, 16>(
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
);

// The level nearest `x`, plus a sixteenth of its index.
fn nearest_level(x: vec4f) -> vec4f {
    // Midpoints are multiples of a half, so each `saturate` gives 0 or 1.
    let halves = floor(2 * x);
    var found = vec4f(LEVELS[0]);
#for below in 15
    found += saturate(halves - (LEVELS[below] + LEVELS[below + 1] - 1))
        * (LEVELS[below + 1] - LEVELS[below] + 1.0 / 16);
#end
    return found;
}
#end
