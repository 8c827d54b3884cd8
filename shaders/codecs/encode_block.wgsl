// Encodes one block into the tile, as 16-bit halves from `at` on.

fn encode_$dtype(at: u32, x: Run) {
    var codes: array<vec4u, 8>;
#if has_minimum
    var least = x[0];
    var greatest = x[0];
#for quad in 8
    least = min(least, x[quad]);
    greatest = max(greatest, x[quad]);
#end
    let low = min(min(least.x, least.y), min(least.z, least.w));
    let high = max(max(greatest.x, greatest.y), max(greatest.z, greatest.w));
    // `min` may return either zero, and the format keeps the first.
    var low_bits = bitcast<u32>(low);
    if low == 0 {
#for quad in 8
        let bits = bitcast<vec4u>(x[7 - quad]);
#for index in 4
        low_bits = select(low_bits, bits[3 - index], (bits[3 - index] << 1) == 0);
#end
#end
    }
    let d = divide(bitcast<f32>(bitcast<u32>(high - low) & MAGNITUDE), $top_code);
    let r = reciprocal_or_zero(d);
    let header = encode_f16(vec4f(d, bitcast<f32>(low_bits), 0, 0), 1).x;
    tile[at + 1] = header >> 16;
#for quad in 8
    codes[quad] = min(vec4u(rounded(rounded(x[quad] - low) * r) + 0.5), vec4u($top_code));
#end
#else
    var peak = 0.0;
#for quad in 8
#for index in 4
    peak = select(peak, x[quad][index], abs(x[quad][index]) > abs(peak));
#end
#end
#if is_bytes
    let d = divide(abs(peak), 127);
    let r = reciprocal_or_zero(d);
#for quad in 8
    // Adding the f32 just below a half, and truncating, rounds halves away from zero.
    let scaled = rounded(x[quad] * r);
    let half = (bitcast<vec4u>(scaled) & vec4u(~MAGNITUDE)) | vec4u(0x3effffff);
    codes[quad] = bitcast<vec4u>(vec4i(scaled + bitcast<vec4f>(half))) & vec4u(0xff);
#end
#elif has_levels
    let r = reciprocal_or_zero(divide(peak, -127));
    let is_negligible = abs(peak) < 1e-15;
    var cross = vec4f(0);
    var square = vec4f(0);
#for quad in 8
    let found = nearest_level(x[quad] * r);
    let level = vec4f(found >> vec4u(4)) - 127;
    let weighted = x[quad] * x[quad] * level;
    cross += weighted * x[quad];
    square += weighted * level;
    codes[quad] = select(found & vec4u(15), vec4u(0), is_negligible);
#end
    let d = select(dot(cross, vec4f(1)) / dot(square, vec4f(1)), 0, is_negligible);
#else
    let d = divide(peak, -$zero_code);
    let r = reciprocal_or_zero(d);
#for quad in 8
    codes[quad] = min(vec4u(rounded(x[quad] * r) + ($zero_code + 0.5)), vec4u($top_code));
#end
#end
    let header = encode_f16(vec4f(d, 0, 0, 0), 1).x;
#end
    tile[at] = header & 0xffff;

#if is_bytes
#for quad in 8
    tile[at + 1 + 2 * quad] = codes[quad].x + codes[quad].y * 256;
    tile[at + 2 + 2 * quad] = codes[quad].z + codes[quad].w * 256;
#end
#else
#if has_fifth_bit
    var high_bits = 0u;
#for quad in 8
    high_bits |= dot(codes[quad] >> vec4u(4), vec4u(1, 2, 4, 8)) << (4 * quad);
    codes[quad] &= vec4u(15);
#end
    tile[at + $halves - 10] = high_bits & 0xffff;
    tile[at + $halves - 9] = high_bits >> 16;
#end
#for quad in 4
    let bytes = codes[quad] + codes[quad + 4] * 16;
    tile[at + $halves - 8 + 2 * quad] = bytes.x + bytes.y * 256;
    tile[at + $halves - 7 + 2 * quad] = bytes.z + bytes.w * 256;
#end
#end
}

#if has_levels
const LEVELS = array<f32, 16>(
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
);

// The index of the level nearest `x`, plus 16 times that level's distance from the first.
fn nearest_level(x: vec4f) -> vec4u {
    var found = vec4f(0);
#each below in 15
    found += step(vec4f((LEVELS[$below] + LEVELS[$below + 1]) / 2), x)
        * (1 + 16 * (LEVELS[$below + 1] - LEVELS[$below]));
#end
    return vec4u(found);
}
#end
