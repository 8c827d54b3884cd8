// One lane: load → norm → rotate → Hadamard → convert → store. All loads come first, so that their
// latencies overlap and so that an output may be the source.

fn lane_$lane(group: u32, thread: u32) {
    let lane = params.job.lanes[$lane];
    var member = member_$lane(group, thread);
#if rotates
    let positions = load_positions(member);
#end
#if shifts
    member.has_token &= positions.x != 0;
#end
#if !cooperates
    if !member.has_token {
        return;
    }
#end
#if has_cache
    let row_index = load_row(index_address($rows, member));
#end
    let source = token_address($src, member);
    var words: Words_$lane;
#for vector in $vectors
    let spot = spot_$lane(member, vector);
    words[vector] = load_$src(source + spot.head * params.operands[$src].strides.z, spot.column);
#end
#if shares_turn
    let turn = turn_$lane(member, 0, positions);
#end


    // Of the token in `out` and in the cache.
    var destinations: vec2u;
#if has_out
    destinations.x = select(NOWHERE, token_address($out, member), lane.writes_out != 0);
#end
#if has_cache
    let row = checked_row(row_index);
#if per_batch
    let page_and_entry = vec2u(member.batch, row);
#else
    let page_and_entry = vec2u(row / lane.page_size, row % lane.page_size);
#end
    destinations.y = select(cache_address($cache, lane, page_and_entry), NOWHERE, row == NOWHERE);
#end

    var x: Values_$lane;
#if cooperates
#for vector in $vectors
    x[vector] = decode_$src(words[vector]);
#end
#end
#if decodes_blocks
    // In place, other threads overwrite the blocks that this one has read.
    storageBarrier();
#end
#if unmixes
    mix_$lane(member, thread, &x);
#end
#if norms
    norm_$lane(member, thread, &x);
#end

    // Where no stage needs them all, items go through one by one, which takes fewer registers.
#for item in $items
#if !cooperates
    x[2 * item] = decode_$src(words[2 * item]);
    x[2 * item + 1] = decode_$src(words[2 * item + 1]);
#end
#if shares_turn
    rotate_$lane(member, item, turn, &x);
#elif rotates
    rotate_$lane(member, item, turn_$lane(member, item, positions), &x);
#end
#if !mixes
    store_item_$lane(member, item, destinations, &words, &x);
#end
#end
#if mixes_before_output
    mix_$lane(member, thread, &x);
#for item in $items
    store_item_$lane(member, item, destinations, &words, &x);
#end
#end

#if out_is_blocks
    output_$out(member, thread, destinations.x, &x);
#end
#if cache_is_blocks
    output_$cache(member, thread, destinations.y, &x);
#end
}

fn store_item_$lane(
    member: Member,
    item: u32,
    destinations: vec2u,
    words: ptr<function, Words_$lane>,
    x: ptr<function, Values_$lane>,
) {
#for side in 2
    let vector = 2 * item + side;
#if out_is_elements
    output_$out(spot_$lane(member, vector), destinations.x, (*words)[vector], (*x)[vector]);
#end
#if cache_is_elements
    output_$cache(spot_$lane(member, vector), destinations.y, (*words)[vector], (*x)[vector]);
#end
#end
}
