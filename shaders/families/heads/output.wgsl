// Writes to one output of a lane. `token` is an address in it, or `NOWHERE`.

#if encodes_blocks && joins_halves
// Writes all of a member's values. Two vectors of 4-bit codes fill a word, which the holder of the
// first one stores.
fn output_$op(member: Member, thread: u32, token: u32, x: ptr<function, Values_$lane>) {
#if follows_out
    workgroupBarrier();
#end
    var own: array<u32, $vectors>;
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    own[vector] = half_of_$op((*x)[vector]);
    if at.is_held && at.element % 8 != 0 {
        upper_halves[at.element / 8] = own[vector];
    }
#end
    workgroupBarrier();
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    if at.is_real && token != NOWHERE && at.element % 8 == 0 {
        let word = own[vector] + upper_halves[at.element / 8] * 0x10000;
        let address = token + at.head * params.operands[$op].strides.z + at.column / 2;
        write_$binding(address, 1, vec4u(select(word, 0, member.is_blank)));
    }
#end
}
#elif encodes_blocks
// Writes all of a member's values.
fn output_$op(member: Member, thread: u32, token: u32, x: ptr<function, Values_$lane>) {
    let head_stride = params.operands[$op].strides.z;
    let mark = select(0, BLANK, member.is_blank);
    for (var part = 0u; part < $tiles; part++) {
        let values = exchange_$lane(member, thread, part, $hadamard_on_store, x);
#for vector in $vectors
        let at = coordinates_$lane(member, vector);
        if at.is_held && at.element % 32 == 0 && ($tiles == 1 || at.element / TILE == part) {
            let address = token + at.head * head_stride + at.column / 32 * $size;
            let is_written = at.is_real && token != NOWHERE;
            block_addresses[at.element % TILE / 32] = select(NOWHERE, address | mark, is_written);
        }
#end
        let elements = $teams * $heads_per_team * $head_size - part * TILE;
        store_blocks_$op(thread, min(elements, TILE) / 32, values);
    }
}
#else
// Writes one vector, which is given as it was loaded and as its values.
fn output_$op(member: Member, vector: u32, token: u32, words: vec4u, x: vec4f) {
    let at = coordinates_$lane(member, vector);
#if !keeps_bits
    let encoded = encode_$op(x);
#elif rotates
    let encoded = select(words, encode_$op(x), at.is_rotated);
#else
    let encoded = words;
#end
    if at.is_real && token != NOWHERE {
        let address = token + at.head * params.operands[$op].strides.z;
        store_$op(address, at.column, select(encoded, vec4u(0), member.is_blank));
    }
}
#end
