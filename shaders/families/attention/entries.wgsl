// Where an entry lies in the caches, which queries see it, and what its scores are.

struct Entry {
    // The addresses of its key's codes and scales, and then of its value's.
    heads: vec4u,
    is_seen: vec4<bool>,
    // From the mask.
    bias: vec4f,
}

fn load_index(bundle: Bundle, number: u32) -> vec2u {
#if has_indices
    let column = select(number, number / params.job.cache.page_size, $by_pages);
    let row = query_addresses($indices, bundle).x;
    return load_row_$indices(row + column * params.operands[$indices].strides.w);
#else
    return vec2u(0);
#end
}

// An entry that no query sees gets addresses that are bound, whatever they hold.
fn find_entry(bundle: Bundle, number: u32, index: vec2u) -> Entry {
    let window = params.job.cache;
    let hidden = Entry(heads_at(bundle, window.start), vec4(false), vec4f(0));
    if !any(in_range(number)) {
        return hidden;
    }
#if has_copies
    if has_copy(params.job.remedies[0], bundle.sequence, number) {
        return hidden;
    }
#end
#if has_indices
    let row = checked_row(index, window.limit);
    let slot = select(page_and_entry_of(row, window), vec2u(row, number % window.page_size), $by_pages);
#else
    let row = 0u;
    let slot = vec2u(bundle.sequence, number);
#end
    if row == NOWHERE || address_in_window($k, window, slot) == NOWHERE {
        return hidden;
    }
    return with_mask(bundle, number, heads_at(bundle, slot));
}

fn in_range(number: u32) -> vec4<bool> {
    return (task.ranges.firsts <= vec4u(number)) & (vec4u(number) < task.ranges.ends);
}

// For an entry that is in the range of some query.
fn with_mask(bundle: Bundle, number: u32, heads: vec4u) -> Entry {
    var entry = Entry(heads, vec4(false), vec4f(0));
#if has_mask
#for query in 4
    entry.bias[query] = decode_$mask(load_$mask(query_addresses($mask, bundle)[query], number)).x;
#end
#end
    entry.is_seen = in_range(number) & (bitcast<vec4u>(entry.bias) != vec4u(MINUS_INFINITY));
    return entry;
}

fn heads_at(bundle: Bundle, slot: vec2u) -> vec4u {
    const OPERANDS = vec4u($k, $k_scales, $v, $v_scales);
    var slots: vec4u;
#for index in 4
    slots[index] = address_in_window(OPERANDS[index], params.job.cache, slot);
#end
    return vec4u(head_$k(slots.xy, bundle.cache_head), head_$v(slots.zw, bundle.cache_head));
}

fn scores_of(entry: Entry, products: vec4f) -> vec4f {
    var scores = products * params.job.score_scale;
#if is_balanced
    scores += mean_scores;
#end
    if params.job.soft_cap != 0 {
        scores = params.job.soft_cap * precise_tanh(scores / params.job.soft_cap);
    }
    return select(vec4f(LOWEST), max(scores + entry.bias, vec4f(LOWEST)), entry.is_seen);
}

// The builtin may have only 11 bits, and may overflow.
fn precise_tanh(x: vec4f) -> vec4f {
    let square = x * x;
    let series = x + x * square * (square * (square * (square * (62.0 / 2835) - 17.0 / 315) + 2.0 / 15) - 1.0 / 3);
    let fading = weight_of(-2 * abs(x), vec4f(0));
    return select(sign(x) * (1 - fading) / (1 + fading), series, abs(x) < vec4f(0.25));
}
