// Reading heads of any format, which both `heads` and `attention` do in three steps.
//
//     locate    `head_$op` gives the addresses of a head's codes and of its scales
//     load      `load_$op`, from elements.wgsl or load_blocks.wgsl, or `load_chunk_$op`
//     decode    a value is `decode_$op` of what was loaded, times `scale_$op`
//
// The scale stays apart from the codes, so that attention can apply it once to a sum of them.

// `token` holds the addresses of a token's or a slot's codes, and of its scales.
fn head_$op(token: vec2u, head: u32) -> vec2u {
    return token + head * vec2u(params.operands[$op].strides.z, params.operands[$scales].strides.z);
}

fn scale_$op(head: vec2u, column: u32) -> f32 {
#if has_scales
    // A compiler that saw the product could multiply the codes by one of its factors first.
    return rounded(vec4f(load_scale_$scales(head.y, column) * params.operands[$op].scale)).x;
#elif has_scaling
    return params.operands[$op].scale;
#else
    return 1;
#end
}
