// Exact angles: a pair's step times the position, wrapping, is the phase as a fraction of a turn.

// Two 64-bit steps an entry. The two lowest bits of a step are its position axis.
#if uniform_entries != 0
@group(0) @binding($table_binding) var<uniform> table: array<vec4u, $uniform_entries>;
#else
@group(0) @binding($table_binding) var<storage, read> table: array<vec4u>;
#end

fn step_of(pair: u32) -> vec2u {
    let entry = table[pair / 2];
    return select(entry.xy, entry.zw, pair % 2 == 1);
}

// `first` and `second` hold two steps each.
fn rotation_of(first: vec4u, second: vec4u, positions: vec4u) -> Rotation {
    let high = vec4u(first.yw, second.yw);
    let tagged = vec4u(first.xz, second.xz);
    let low = tagged & vec4u(~3u);
    let is_odd = (tagged & vec4u(1)) != vec4u(0);
    let position = select(
        select(positions.xxxx, positions.yyyy, is_odd),
        select(positions.zzzz, positions.wwww, is_odd),
        (tagged & vec4u(2)) != vec4u(0),
    );

    // The phase is the upper half of `step × position`. `carry` is the upper half of
    // `low × position`, to within 3 × 2⁻³² of a turn. Read as unsigned, a negative position is 2³²
    // too large, which adds `low` to that half.
    const HALF = vec4u(16);
    const LOWER = vec4u(0xffff);
    let carry = (low >> HALF) * (position >> HALF)
        + (((low >> HALF) * (position & LOWER)) >> HALF)
        + (((low & LOWER) * (position >> HALF)) >> HALF);
    let sign_correction = low * (position >> vec4u(31));
    return rotation_by(high * position + carry - sign_correction);
}

// WGSL promises its own `sin` only to 2⁻¹¹. These are Taylor series around the nearest quarter turn.
fn rotation_by(phase: vec4u) -> Rotation {
    // Shifting out the quarter leaves the distance to the nearest one, signed, in 2⁻³⁴ of a turn.
    const RADIANS_PER_UNIT = 6.283185307179586 / 0x1p34;
    let x = vec4f(bitcast<vec4i>(phase << vec4u(2))) * RADIANS_PER_UNIT;
    let xx = x * x;
    let sine = x + x * xx * (-1.0 / 6 + xx * (1.0 / 120 + xx * (-1.0 / 5040 + xx * (1.0 / 362880))));
    let cosine = 1 + xx * (-0.5 + xx * (1.0 / 24 + xx * (-1.0 / 720 + xx * (1.0 / 40320))));

    // An odd quarter swaps sine and cosine, and the second half turn negates both.
    let quarters = phase + (1u << 29);
    let is_odd = (quarters & vec4u(1u << 30)) != vec4u(0);
    let scale = bitcast<vec4f>(
        vec4u(bitcast<u32>(params.job.magnitude)) ^ (quarters & vec4u(1u << 31)),
    );
    return Rotation(scale * select(cosine, -sine, is_odd), scale * select(sine, cosine, is_odd));
}
