// bf16 is the upper half of an f32.

#if written
fn encode_$op(x: vec4f) -> vec4u {
    return pack(to_bf16(x) >> vec4u(16), 2);
}
#end

fn decode_$op(words: vec4u) -> vec4f {
    return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
}
