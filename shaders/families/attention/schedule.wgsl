// Which entries a workgroup takes. Only the device knows the lengths, so every workgroup works out
// how the splits are shared among the sequences. Each has one, and the rest go by what each sees:
//
//     entries seen    100    3000                          1000
//     split           0      1    2    3    4    5    6    7    8    9
//
// A sequence's splits then take its tiles in turns, which also spreads the runs that a mask hides.

// The entries that each query of a bundle sees.
struct Ranges {
    firsts: vec4u,
    ends: vec4u,
}

struct Task {
    ranges: Ranges,
    sequence: u32,
    // The sequence's first split, and how many of its splits have a tile.
    first_split: u32,
    splits: u32,
}

var<workgroup> task: Task;

// A dispatch has no more sequences than threads.
fn find_task(bundle_number: u32, split: u32, thread: u32) -> Task {
    let job = params.job;
    let ranges = ranges_of(bundle_of(min(thread, job.sequences - 1), bundle_number));
    let seen = max(ranges.ends.w, first_entry(ranges)) - first_entry(ranges);
    let share = (seen >> job.length_shift) + 1;
    // No tile needs this memory yet.
    tile_heads[thread].x = share;
    workgroupBarrier();
    if thread < job.sequences {
        var before = 0u;
        var all = 0u;
        for (var other = 0u; other < job.sequences; other++) {
            before += select(0, tile_heads[other].x, other < thread);
            all += tile_heads[other].x;
        }
        let own = thread + vec2u(0, 1) + vec2u(before, before + share) * (job.splits - job.sequences) / all;
        if own.x <= split && split < own.y {
            task = Task(ranges, thread, own.x, clamp((seen + TILE - 1) / TILE, 1, own.y - own.x));
        }
    }
    return workgroupUniformLoad(&task);
}

// The last query's range ends last, but with `starts` any can begin first.
fn first_entry(ranges: Ranges) -> u32 {
    return min(min(ranges.firsts.x, ranges.firsts.y), min(ranges.firsts.z, ranges.firsts.w));
}

fn ranges_of(bundle: Bundle) -> Ranges {
    let job = params.job;
    var ranges = Ranges(vec4u(0), vec4u(job.entries));
#if has_lengths
    let length = load_number_$lengths(query_addresses($lengths, bundle).x);
    if length.y < PADDING && (length.y != 0 || length.x > job.entries) {
        atomicStore(&row_fault, 1u);
    }
#for query in 4
    let end = less(length, vec2u(job.later_tokens - bundle.tokens[query], 0));
    ranges.ends[query] = as_entry(end);
    ranges.firsts[query] = as_entry(less(end, job.window));
#end
#end
#if has_starts
#for query in 4
    let start = load_number_$starts(query_addresses($starts, bundle)[query]);
    ranges.firsts[query] = max(ranges.firsts[query], as_entry(less(start, vec2u(0))));
#end
#end
    return ranges;
}

// Gives `number - amount` in 64 bits, or 0 if that is negative.
fn less(number: vec2u, amount: vec2u) -> vec2u {
    let borrows = number.x < amount.x;
    let is_below = number.y >= PADDING || number.y < amount.y || (number.y == amount.y && borrows);
    return select(number - amount - vec2u(0, u32(borrows)), vec2u(0), is_below);
}

fn as_entry(number: vec2u) -> u32 {
    return select(params.job.entries, min(number.x, params.job.entries), number.y == 0);
}
