// One lane: load → un-mix → norm → rotate → boost → mix → convert → store. All loads come first, so that
// their latencies overlap and so that an output may be the source.

fn lane_$lane(group: u32, thread: u32, tokens: u32) {
    var member = member_$lane(group, thread, tokens);
#if in_order
    // A thread keeps its columns and its entry of a page through all the moves. No other thread
    // writes what it reads, so its own order is all the synchronisation that they need.
    for (; member.token < tokens; member.token += params.job.tokens_per_index) {
        token_$lane(member, thread);
    }
#else
    token_$lane(member, thread);
#end
}

fn token_$lane(given: Member, thread: u32) {
    let lane = params.job.lanes[$lane];
    var member = given;
#if has_positions
    let positions = load_positions(member);
#end
#if gathers
    find_source_$lane(&member);
#end
    let source = source_address_$lane($src, member);
#if shifts
    member.has_token &= positions.x != 0;
#end
#if !cooperates
    if !member.has_token {
        return;
    }
#end
#if scatters
    let row_index = load_slot(member);
#end
    var words: Words_$lane;
    var x: Values_$lane;
    if !$gathers || source != NOWHERE {
#for vector in $vectors
        let spot = spot_$lane(member, vector);
        words[vector] = load_$src(source + spot.head * params.operands[$src].strides.z, spot.column);
#if src_has_scales
        x[vector] = decode_$src(words[vector]) * source_scale_$lane(member, spot);
#elif is_long
        // The compiler can then drop `words`, which is too large for registers.
        x[vector] = decode_$src(words[vector]);
#end
#end
    }
#if rotates && !is_wide
    let turn = turn_$lane(member, 0, positions);
#end

#if rotates && has_cos_sin
    member.has_token &= has_angles(positions);
#end

#if scatters
    let row = checked_row(row_index, lane.cache.limit);
#else
    let row = 0u;
#end
    let destinations = destinations_$lane(member, row, 0);

#if decodes_together
#for vector in $vectors
    x[vector] = decode_$src(words[vector]);
#end
#end
#if shares_reads && cooperates
    // In place, other threads overwrite the blocks or the scales that this one has read.
    storageBarrier();
#end
#if unmixes
    mix_$lane(member, thread, &x);
#end
#if rotates && norms_late
#for item in $items
#if is_wide
    let turn = turn_$lane(member, item, positions);
#end
    rotate_$lane(member, item, turn, &x);
#end
#end
#if norms
    norm_$lane(member, thread, &x);
#end
#if boosts
    // It commutes with a rotation.
    let factor = boost($lane, positions.x);
#for vector in $vectors
    x[vector] *= factor;
#end
#end

    // Where no stage needs them all, items go through one by one, which takes fewer registers.
#for item in $items
#if decodes_by_item
    x[2 * item] = decode_$src(words[2 * item]);
    x[2 * item + 1] = decode_$src(words[2 * item + 1]);
#end
#if rotates && !norms_late
#if is_wide
    let turn = turn_$lane(member, item, positions);
#end
    rotate_$lane(member, item, turn, &x);
#end
#if !mixes
    store_item_$lane(member, item, destinations, &words, &x);
#end
#end
#if mixes && !mixes_on_output
    mix_$lane(member, thread, &x);
#for item in $items
    store_item_$lane(member, item, destinations, &words, &x);
#end
#end

#each output in $block_outputs
    output_$output(member, thread, destinations[$output - $out], &x);
#end
#each output in $scaled_outputs
    let scales_$output = destinations_$lane(member, row, $to_scales)[$output - $out];
    scaled_output_$output(member, thread, destinations[$output - $out], scales_$output, &words, &x);
#end
}

// Gives the token's address in operand `op`, which is the source or its scales, or `NOWHERE`.
fn source_address_$lane(op: u32, member: Member) -> u32 {
#if gathers
    return slot_address(op, params.job.lanes[$lane].source, member.source_row, member);
#else
    return token_address(op, member);
#end
}

// Gives the token's addresses in `out` and in the cache, or in the operands that come `later`.
fn destinations_$lane(member: Member, row: u32, later: u32) -> vec2u {
    let lane = params.job.lanes[$lane];
    var destinations: vec2u;
#if has_out
    destinations.x = select(NOWHERE, token_address($out + later, member), lane.writes_out != 0);
#end
#if scatters
    destinations.y = slot_address($cache + later, lane.cache, row, member);
#elif has_cache
    destinations.y = token_address($cache + later, member);
#end
    return destinations;
}

#if src_has_scales
fn source_scale_$lane(member: Member, spot: Spot) -> f32 {
    let head = source_address_$lane($src_scales, member) + spot.head * params.operands[$src_scales].strides.z;
    let scale = load_scale_$src_scales(head, select(spot.column, 0, $src_group == $head_size));
    // A compiler that saw the product could multiply the codes by one of its factors first.
    return rounded(vec4f(scale * params.operands[$src].scale)).x;
}
#end

#if gathers
// Finds the slot that the member's token comes from. A token whose slot is outside the window is
// left to the dispatch that has bound it.
fn find_source_$lane(member: ptr<function, Member>) {
    var index = load_row_$source_rows(row_address($source_rows, *member));
#if has_cache
    // Padding on either side skips a move, with no fault for the other side.
    index.y |= load_row_$rows(row_address($rows, *member)).y & PADDING;
#end
    let row = checked_row(index, params.job.lanes[$lane].source.limit);
    (*member).source_row = row;
    (*member).is_blank = $has_out && row == NOWHERE;
    (*member).has_token &= source_address_$lane($src, *member) != NOWHERE || (*member).is_blank;
}
#end

fn store_item_$lane(
    member: Member,
    item: u32,
    destinations: vec2u,
    words: ptr<function, Words_$lane>,
    x: ptr<function, Values_$lane>,
) {
#for side in 2
    let vector = 2 * item + side;
#each output in $element_outputs
    output_$output(member, vector, destinations[$output - $out], (*words)[vector], (*x)[vector]);
#end
#end
}
