// What one lane knows of a token: its positions, where it comes from, and where it goes.

fn positions_$lane(member: Member) -> vec4u {
#if has_positions
    return load_positions(member);
#else
    return vec4u(0);
#end
}

// Finds the slot that the member's token comes from, and drops a token that needs no work here.
fn find_source_$lane(member: ptr<function, Member>, positions: vec4u) {
#if gathers
    var index = load_row_$source_rows(row_address($source_rows, *member));
#if has_cache
    // Padding on either side skips a move, with no fault for the other side.
    index.y |= load_row_$rows(row_address($rows, *member)).y & PADDING;
#end
    let row = checked_row(index, params.job.lanes[$lane].source.limit);
    (*member).source_row = row;
    (*member).is_blank = $has_out && row == NOWHERE;
    // A slot outside the window is left to the dispatch that has bound it.
    (*member).has_token &= source_address_$lane($src, *member) != NOWHERE || (*member).is_blank;
#end
#if shifts
    // A shift by 0 leaves the slot's bytes as they are.
    (*member).has_token &= positions.x != 0;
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

// Loading the destination's index and checking it are two steps, so that no other load waits for it.
fn slot_$lane(member: Member) -> vec2u {
#if scatters
    return load_slot(member);
#else
    return vec2u(0);
#end
}

fn checked_slot_$lane(slot: vec2u) -> u32 {
#if scatters
    return checked_row(slot, params.job.lanes[$lane].cache.limit);
#else
    return 0;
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
