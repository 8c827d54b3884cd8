// A lane with no stages into a transposed cache, whose neighbouring slots share words. A thread takes
// two vectors of the `$tokens_a_word` tokens in a word. Where their slots do follow each other, it
// stores whole words, and a *strip* of threads stores neighbouring ones.

// The tokens of each batch are taken in blocks, a strip long, from the start of the first one's word.
fn blocks_$lane(tokens: u32) -> u32 {
    const BLOCK = $strip * $tokens_a_word;
    return (tokens + $tokens_a_word - 1 + BLOCK - 1) / BLOCK;
}

fn strips_$lane(tokens: u32) -> u32 {
    return params.job.batches * blocks_$lane(tokens) * params.job.lanes[$lane].heads * $members;
}

fn groups_$lane(tokens: u32) -> u32 {
    return (strips_$lane(tokens) + THREADS / $strip - 1) / (THREADS / $strip);
}

fn lane_$lane(group: u32, thread: u32, tokens: u32) {
    let lane = params.job.lanes[$lane];
    let strip = group * (THREADS / $strip) + thread / $strip;
    let column = strip % $members * 8;
    let head = strip / $members % lane.heads;
    let block = strip / $members / lane.heads;
    var member: Member;
    member.batch = block / blocks_$lane(tokens);
    let word = block % blocks_$lane(tokens) * $strip + thread % $strip;
    if strip >= strips_$lane(tokens) || word * $tokens_a_word >= tokens + $tokens_a_word - 1 {
        return;
    }
    let first = word * $tokens_a_word - load_slot(member).x % $tokens_a_word;

    var indices: array<vec2u, $tokens_a_word>;
    var words: array<array<vec4u, 4>, 2>;
#for own in $tokens_a_word
    member.token = min(first + own, tokens - 1);
    indices[own] = load_slot(member);
#for side in 2
    let source = token_address($src, member) + head * params.operands[$src].strides.z;
    words[side][own] = load_$src(source, column + 4 * side);
#end
#end

    let strides = params.operands[$op].strides;
    var slots: vec4u;
    var is_whole = true;
#for own in $tokens_a_word
    let row = checked_row(select(vec2u(PADDING), indices[own], first + own < tokens), lane.cache.limit);
    slots[own] = slot_address($op, lane.cache, row, member);
    is_whole &= slots[own] == slots.x + own * $size;
#if !verbatim
#for side in 2
    words[side][own] = encode_$op(decode_$src(words[side][own]));
#end
#end
#end

    if is_whole && (slots.x | strides.z | strides.w) % 4 == 0 {
#for side in 2
#for index in 4
        var elements: vec4u;
#for own in $tokens_a_word
        elements[own] = spread(words[side][own], $size)[index];
#end
        let address = address_$op(slots.x + head * strides.z, column + 4 * side + index);
        write_$binding(address, 1, pack(elements, $size));
#end
#end
        return;
    }
#for own in $tokens_a_word
    if slots[own] != NOWHERE {
#for side in 2
        store_$op(slots[own] + head * strides.z, column + 4 * side, words[side][own]);
#end
    }
#end
}
