// Which elements each thread of one lane holds. A head of `$head_size` takes `$span` members.
//
// A member has `$items` items of two vectors. They are the same columns of several heads, which
// share their angles; or, if a head needs more members than a workgroup has, columns of one head.
// A token's teams take its heads in turns, so that neighbouring teams touch neighbouring memory.

alias Words_$lane = array<vec4u, $vectors>;
alias Values_$lane = array<vec4f, $vectors>;

fn member_$lane(group: u32, thread: u32) -> Member {
    let lane = params.job.lanes[$lane];
    var member: Member;
#if cooperates
    member.team = thread / $span;
    member.index = thread % $span;
    let team = group * $teams + member.team;
    member.has_token = member.team < $teams && team < lane.teams;
#else
    let team = (group * THREADS + thread) / $span;
    member.index = (group * THREADS + thread) % $span;
    member.has_token = team < lane.teams;
#end
    let clamped = min(team, lane.teams - 1);
    let token = clamped / lane.teams_per_token;
    member.first_head = clamped - token * lane.teams_per_token;
    member.batch = token / params.job.tokens;
    member.token = token - member.batch * params.job.tokens;
    return member;
}

fn index_$lane(member: Member, item: u32) -> u32 {
#if is_wide
    return member.index + item * THREADS;
#else
    return member.index;
#end
}

#if rotates
// The first rotated element, and the number of pairs.
fn pairing_$lane() -> vec2u {
    return select(vec2u(params.job.offset, params.job.pairs), vec2u(0, $head_size / 2), $rotates_all);
}
#end

fn spot_$lane(member: Member, vector: u32) -> Spot {
    let lane = params.job.lanes[$lane];
    let index = index_$lane(member, vector / 2);
    let side = vector % 2;
    var spot: Spot;
#if rotates
    let offset = pairing_$lane().x;
    let pairs = pairing_$lane().y;
    let turning = pairs / $width;
    spot.turns = ($rotates_all && !$is_wide) || index < turning;
    var column = offset + index * $width + side * pairs;
    if $width == 1 && params.job.is_adjacent != 0 {
        column = offset + 2 * index + side;
    }
    if !spot.turns {
        let rest = (index - turning + side * ($span - turning)) * $width;
        column = rest + select(0, 2 * pairs, rest >= offset);
    }
#else
    let column = (index + side * $span) * $width;
#end
    let own_head = vector / 2 % $heads_per_team;
    spot.head = member.first_head + own_head * lane.teams_per_token;
    spot.element = (member.team * $heads_per_team + own_head) * $head_size + column;
    spot.column = column;
    spot.is_held = member.team < $teams;
#if overhangs
    spot.is_held &= index < $span && column < $head_size;
    spot.column = min(column, $head_size - $width);
#end
    spot.is_real = spot.is_held && member.has_token;
#if is_ragged
    spot.is_real &= spot.head < lane.heads;
    spot.head = min(spot.head, lane.heads - 1);
#end
#if is_cut
    spot.column += spot.head % lane.parts * $head_size;
    spot.head /= lane.parts;
#end
    return spot;
}
