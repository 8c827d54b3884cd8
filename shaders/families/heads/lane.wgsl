// The body of the kernel for one *lane*, which is one of Q, K and V, and not a thread of a warp.
// Written plainly, it does this to each head of each token, leaving out the steps that a call lacks:
//
//     x = decode(load(source))             the token's own row, or a slot that an index names
//     x = unbalance(hadamard(copy or x))   undoes the remedies of a cache that is read
//     x = rotate(norm(x), position)        some models rotate first
//     x = hadamard(balance(x * position_scale))
//     store(out, encode(x)); store(cache[slot], encode(x)); store(copy, x)
//
// A thread holds only some vectors of its heads, which coordinates.wgsl assigns. Three things keep
// it near the speed of a copy:
//
// - All loads are issued before any is used, so their latencies overlap, and an output may be the source.
// - A thread's heads have the same angles, so it computes one rotation for them all.
// - Unless a stage needs whole heads, a pair of vectors is finished before the next is decoded, which
//   saves registers.

fn lane_$lane(group: u32, thread: u32, tokens: u32) {
    var member = member_$lane(group, thread, tokens);
#if in_order
    // A thread keeps its columns and its entry of a page through all the moves. No other thread
    // writes what it reads, so its own order is all the synchronisation that they need.
    for (; member.token < tokens; member.token += params.job.tokens_per_index) {
        process_token_$lane(member, thread, tokens);
    }
#else
    process_token_$lane(member, thread, tokens);
#end
}

fn process_token_$lane(given: Member, thread: u32, tokens: u32) {
    var member = given;

    // Find the token. A thread without one stays only if its team has barriers to reach.
    let positions = positions_$lane(member);
    find_source_$lane(&member, positions);
#if !cooperates
    if !member.has_token {
        return;
    }
#end

    // Issue the loads. `words` are the vectors as they were stored, and `x` are their values.
    let slot = slot_$lane(member);
    var words: Words_$lane;
    var x: Values_$lane;
    load_vectors_$lane(member, &words, &x);

    // While those are under way, work out the rotation and where the results go.
    let rotation = shared_rotation_$lane(&member, positions);
    let row = checked_slot_$lane(slot);
    let destinations = destinations_$lane(member, row, 0);
#if has_copies
    let copy = find_copy_$lane(member, row, tokens);
#else
    let copy = NOWHERE;
#end

    stages_on_whole_heads_$lane(member, thread, positions, rotation, copy, &words, &x);

#for vector_pair in $vector_pairs
#if decodes_by_pair
    x[2 * vector_pair] = decode_$src(words[2 * vector_pair]);
    x[2 * vector_pair + 1] = decode_$src(words[2 * vector_pair + 1]);
#end
#if rotates && !norms_late
    rotate_$lane(member, vector_pair, positions, rotation, &x);
#end
#if balances
    balance_$lane(member, 2 * vector_pair, false, &x);
    balance_$lane(member, 2 * vector_pair + 1, false, &x);
#end
#if !hadamard_last
    store_elements_$lane(member, vector_pair, destinations, &words, &x);
#end
#end

#if hadamard_last && !hadamard_on_store
    hadamard_$lane(member, thread, &x);
#for vector_pair in $vector_pairs
    store_elements_$lane(member, vector_pair, destinations, &words, &x);
#end
#end
#if writes_copies
    write_copy_$lane(member, copy, &x);
#end

    // Blocks and dynamic scales depend on the neighbours' values, so they are stored last.
#each output in $block_outputs
    output_$output(member, thread, destinations[$output - $out], &x);
#end
#each output in $scaled_outputs
    let scales_$output = destinations_$lane(member, row, $to_scales)[$output - $out];
    scaled_output_$output(member, thread, destinations[$output - $out], scales_$output, &words, &x);
#end
}

fn load_vectors_$lane(member: Member, words: ptr<function, Words_$lane>, x: ptr<function, Values_$lane>) {
    let token = vec2u(source_address_$lane($src, member), source_address_$lane($src_scales, member));
    if $gathers && token.x == NOWHERE {
        return;
    }
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    let head = head_$src(token, at.head);
    (*words)[vector] = load_$src(head.x, at.column);
#if decodes_on_load
    // Neither the scales nor the words of a long head then have to stay in registers.
    (*x)[vector] = decode_$src((*words)[vector]) * scale_$src(head, select(at.column, 0, $src_group == $head_size));
#end
#end
}

fn stages_on_whole_heads_$lane(
    member: Member,
    thread: u32,
    positions: vec4u,
    rotation: Rotation,
    copy: u32,
    words: ptr<function, Words_$lane>,
    x: ptr<function, Values_$lane>,
) {
#if decodes_together
#for vector in $vectors
    (*x)[vector] = decode_$src((*words)[vector]);
#end
#end
#if reads_copies
    read_copy_$lane(member, copy, x);
#end
#if shares_reads && cooperates
    // In place, other threads overwrite the blocks or the scales that this one has read.
    storageBarrier();
#end
#if hadamard_first
    hadamard_$lane(member, thread, x);
#end
#if unbalances
#for vector in $vectors
    balance_$lane(member, vector, true, x);
#end
#end
#if rotates && norms_late
#for vector_pair in $vector_pairs
    rotate_$lane(member, vector_pair, positions, rotation, x);
#end
#end
#if norms
    norm_$lane(member, thread, x);
#end
#if scales_by_position
    // It commutes with the rotation, so it needn't wait for that.
    let factor = position_scale($lane, positions.x);
#for vector in $vectors
    (*x)[vector] *= factor;
#end
#end
}

// Stores a pair of vectors in those outputs whose elements are encoded one by one.
fn store_elements_$lane(
    member: Member,
    vector_pair: u32,
    destinations: vec2u,
    words: ptr<function, Words_$lane>,
    x: ptr<function, Values_$lane>,
) {
#for side in 2
    let vector = 2 * vector_pair + side;
#each output in $element_outputs
    output_$output(member, vector, destinations[$output - $out], (*words)[vector], (*x)[vector]);
#end
#end
}
