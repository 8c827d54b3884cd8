// What the outputs share that have scales in a tensor, or a quantiser.

// Of a scale up to 2¹²⁶. One below 2⁻¹²⁶ counts as 0, and gives 0.
fn reciprocal_of_scale(scale: f32) -> f32 {
    if (bitcast<u32>(scale) & 0x7f800000) == 0 {
        return 0;
    }
    if is_power_of_two(scale) {
        return bitcast<f32>(0x7f000000 - bitcast<u32>(scale));
    }
    return divide(1, scale);
}

// Also true of 0.
fn is_power_of_two(scale: f32) -> bool {
    return (bitcast<u32>(scale) & 0x7fffff) == 0;
}

// Gives values with the same codes as `x / scale`. The product with the reciprocal is at most three
// units in the last place from that quotient, which only shows beside a tie between two codes.
fn quotients(x: vec4f, scale: f32, reciprocal: f32, format: SmallFloat) -> vec4f {
    var y = x * reciprocal;
    // The subnormal codes have the spacing of the least binade.
    let least_normal = vec4f(bitcast<f32>(format.least_normal));
    let lifted = abs(y) + select(vec4f(0), least_normal, abs(y) < least_normal);
    let step = 1u << (23 - format.mantissa_bits);
    let is_near_tie = ((bitcast<vec4u>(lifted) + step / 2 + 8) & vec4u(step - 16)) == vec4u(0);
    if any(is_near_tie) && !is_power_of_two(scale) {
        // A loop keeps this rare work small.
        var waiting = x;
        for (var done = params.operands[0].zero; done < 4; done++) {
            y = vec4f(y.yzw, divide(waiting.x, scale));
            waiting = waiting.yzwx;
        }
    }
    return y;
}

// Gives the least power of two that is at least `max(peak / range, least)`, with no division.
fn power_of_two_scale(peak: f32, range: f32, least: f32) -> f32 {
    // The difference of their bits lies between the same powers of two as their quotient.
    let difference = clamp(bitcast<i32>(peak) - bitcast<i32>(range), -0x3f000000, 0x3f800000);
    let is_zero = (bitcast<u32>(peak) & INFINITY) == 0 || bitcast<u32>(range) == INFINITY;
    let quotient = select(u32(difference + 0x3f800000), 0, is_zero);
    // Any bit of the mantissa carries into the exponent.
    return bitcast<f32>((max(quotient, bitcast<u32>(least)) + 0x7fffff) & INFINITY);
}
