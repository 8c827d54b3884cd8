// Which elements each thread of one lane holds. A head of `$head_size` has `$head_vector_pairs` pairs of vectors.
//
// A member has `$vector_pairs` of those pairs. They are the same columns of several heads, which
// share their angles; or, if heads are few or very long, columns of one head.
// A token's teams take its heads in turns, so that neighbouring teams touch neighbouring memory.
// Blocks are stored in the tile's order, so there a team takes heads that follow each other.

alias Words_$lane = array<vec4u, $vectors>;
alias Values_$lane = array<vec4f, $vectors>;

fn teams_$lane(tokens: u32) -> u32 {
#if !is_counted
    return params.job.lanes[$lane].teams;
#elif in_order
    return min(tokens, params.job.tokens_per_index) * params.job.lanes[$lane].teams_per_token;
#else
    return params.job.batches * tokens * params.job.lanes[$lane].teams_per_token;
#end
}

fn groups_$lane(tokens: u32) -> u32 {
#if !is_counted
    return params.job.lanes[$lane].groups;
#elif cooperates
    return (teams_$lane(tokens) + $teams - 1) / $teams;
#else
    return (teams_$lane(tokens) * $members + THREADS - 1) / THREADS;
#end
}

fn member_$lane(group: u32, thread: u32, tokens: u32) -> Member {
    let lane = params.job.lanes[$lane];
    let teams = teams_$lane(tokens);
    var member: Member;
#if cooperates
    member.team = thread / $members;
    member.index = thread % $members;
    let team = group * $teams + member.team;
    member.has_token = member.team < $teams && team < teams;
#else
    let team = (group * THREADS + thread) / $members;
    member.index = (group * THREADS + thread) % $members;
    member.has_token = team < teams;
#end
    let clamped = min(team, teams - 1);
#if !is_transposed
    let token = clamped / lane.teams_per_token;
    member.first_head = clamped - token * lane.teams_per_token;
#else
    // In a transposed cache it is the tokens that are neighbours. So each few members, a *rank*,
    // are followed by the same ones of the next token, for a strip of tokens.
    const RANKS = $members / $abreast;
    let first = clamped / ($strip * lane.teams_per_token) * $strip;
    let strip = min($strip, teams / lane.teams_per_token - first);
    let rank = (clamped - first * lane.teams_per_token) * RANKS + member.index / $abreast;
    let token = first + rank % strip;
    member.first_head = rank / strip / RANKS;
    member.index = rank / strip % RANKS * $abreast + member.index % $abreast;
#end
    member.batch = token / tokens;
    member.token = token - member.batch * tokens;
    return member;
}

fn index_$lane(member: Member, vector_pair: u32) -> u32 {
#if is_wide
    return member.index + vector_pair * $members;
#else
    return member.index;
#end
}

#if rotates
// The first rotated element, and the number of pairs.
fn pairing_$lane() -> vec2u {
    let given = vec2u(params.job.lanes[$lane].offset, params.job.pairs);
    return select(given, vec2u(0, $head_size / 2), $rotates_all);
}
#end

fn coordinates_$lane(member: Member, vector: u32) -> Coordinates {
    let lane = params.job.lanes[$lane];
    let index = index_$lane(member, vector / 2);
    let side = vector % 2;
    var at: Coordinates;
#if rotates
    let offset = pairing_$lane().x;
    let pairs = pairing_$lane().y;
    let rotated = pairs / $width;
    at.is_rotated = ($rotates_all && !$overhangs) || index < rotated;
    var column = offset + index * $width + side * pairs;
    if $width == 1 && params.job.is_adjacent != 0 {
        column = offset + 2 * index + side;
    }
    if !at.is_rotated {
        // The other members share the elements around the pairs, numbered as if those weren't there.
        let rest = (index - rotated + side * ($head_vector_pairs - rotated)) * $width;
        column = rest + select(0, 2 * pairs, rest >= offset);
    }
#elif decodes_blocks
    // Both vectors are in one block, 16 apart, so they share its scale and their bytes of nibbles.
    let first = index * $width;
    let column = (first / 16 * 32) | (side * 16) | (first % 16);
#else
    let column = (index + side * $head_vector_pairs) * $width;
#end
    let own_head = vector / 2 % $heads_per_team;
#if uses_tile
    at.head = member.first_head * $heads_per_team + own_head;
#else
    at.head = member.first_head + own_head * lane.teams_per_token;
#end
    at.element = (member.team * $heads_per_team + own_head) * $head_size + column;
    at.column = column;
    at.is_held = member.team < $teams;
#if overhangs
    at.is_held &= index < $head_vector_pairs && column < $head_size;
    at.column = min(column, $head_size - $width);
#end
    at.is_real = at.is_held && member.has_token;
#if is_ragged
    at.is_real &= at.head < lane.heads;
    at.head = min(at.head, lane.heads - 1);
#end
#if is_cut
    at.column += at.head % lane.parts * $head_size;
    at.head /= lane.parts;
#end
    return at;
}
