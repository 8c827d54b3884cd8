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

    var x: Values_$lane;
#for vector in $vectors
    x[vector] = decode_$src(words[vector]);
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
#if rotates
#for item in $items
    if spot_$lane(member, 2 * item).turns {
#if !shares_turn
        let turn = turn_$lane(member, item, positions);
#end
        rotate_$lane(item, turn, &x);
    }
#end
#end
#if mixes_before_output
    mix_$lane(member, thread, &x);
#end

#if has_out
    let out = select(NOWHERE, token_address($out, member), lane.writes_out != 0);
    output_$out(member, thread, out, &words, &x);
#end
#if has_cache
    let row = checked_row(row_index);
#if per_batch
    let page_and_entry = vec2u(member.batch, row);
#else
    let page_and_entry = vec2u(row / lane.page_size, row % lane.page_size);
#end
    let slot = select(cache_address($cache, lane, page_and_entry), NOWHERE, row == NOWHERE);
    output_$cache(member, thread, slot, &words, &x);
#end
}
