// iq4_nl is a scale and 16 bytes of nibbles, which pick from 16 uneven levels.

#if written
fn quantise_$op(at: u32, x: Run) {
    let peak = peak_of(x);
    let is_negligible = abs(peak) < 1e-15;
    let r = reciprocal_or_zero(divide(peak, -127));
    var codes: Run;
    var cross = vec4f(0);
    var square = vec4f(0);
#for quad in 8
    let found = nearest_level_$op(x[quad] * r);
    let level = floor(found);
    let weighted = x[quad] * x[quad] * level;
    cross += weighted * x[quad];
    square += weighted * level;
    codes[quad] = (found - level) * select(16.0, 0.0, is_negligible);
#end
    let d = select(dot(cross, vec4f(1)) / dot(square, vec4f(1)), 0, is_negligible);
    tile[at] = to_halves(vec4f(d, 0, 0, 0)).x;
    put_nibbles(at + 1, codes);
}

const LEVELS_$op = array<f32, 16>(
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
);

// Gives the level nearest `x`, plus a sixteenth of its index.
fn nearest_level_$op(x: vec4f) -> vec4f {
    // Midpoints are multiples of a half, so each `saturate` gives 0 or 1.
    let halves = floor(2 * x);
    var found = vec4f(LEVELS_$op[0]);
#for below in 15
    found += saturate(halves - (LEVELS_$op[below] + LEVELS_$op[below + 1] - 1))
        * (LEVELS_$op[below + 1] - LEVELS_$op[below] + 1.0 / 16);
#end
    return found;
}
#else
fn from_codes_$op(word: u32, fifth_bits: u32) -> vec4f {
    // This quartic passes within 0.44 of every level, and is far cheaper than looking them up.
    let x = from_bytes(word & 0x0f0f0f0f, 8);
    return round((((0.001586 * x + 0.08184) * x - 0.016812) * x + 11.44) * x + 1.433);
}
#end
