// Writes a member's values to one output of its lane. `token` can be `NOWHERE`.

fn output_$op(
    member: Member,
    thread: u32,
    token: u32,
    words: ptr<function, Words_$lane>,
    x: ptr<function, Values_$lane>,
) {
    let head_stride = params.operands[$op].strides.z;
#if encodes_blocks
    for (var part = 0u; part < $tiles; part++) {
        let values = exchange_$lane(member, thread, part, $mixes_on_output, x);
#for vector in $vectors
        let spot = spot_$lane(member, vector);
        if spot.is_held && spot.element % 32 == 0 && ($tiles == 1 || spot.element / TILE == part) {
            let address = token + spot.head * head_stride + spot.column / 32 * $size;
            let is_written = spot.is_real && token != NOWHERE;
            block_addresses[spot.element % TILE / 32] = select(NOWHERE, address, is_written);
        }
#end
        let elements = $teams * $heads_per_team * $head_size - part * TILE;
        store_blocks_$op(thread, min(elements, TILE) / 32, values);
    }
#else
#for vector in $vectors
    let spot = spot_$lane(member, vector);
    if spot.is_real && token != NOWHERE {
#if !keeps_bits
        let encoded = encode_$op((*x)[vector]);
#elif rotates
        let encoded = select((*words)[vector], encode_$op((*x)[vector]), spot.turns);
#else
        let encoded = (*words)[vector];
#end
        store_$op(token + spot.head * head_stride, spot.column, encoded);
    }
#end
#end
}
