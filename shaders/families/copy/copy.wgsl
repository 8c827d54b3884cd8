// `cpy`, `set` and `set_rows`: element `n` of the source becomes element `n` of the destination.

struct Job {
    // Of the source, the destination and the row indices.
    walks: array<WalkParams, 3>,
    count: u32,
    row_limit: u32,
    // The rows of the destination that this dispatch has bound.
    first_row: u32,
    rows: u32,
    // Only a counted kernel reads this, in place of `count`.
    @size(16) token_elements: u32,
}

const WIDTH: u32 = $width;

// The first elements of this thread's four vectors, out of the `4 × THREADS` from `first` on.
fn vectors(first: u32, thread: u32) -> vec4u {
    return first + (thread + vec4u(0, 1, 2, 3) * THREADS) * WIDTH;
}

// Past the end it loads the last vector again, so that no branch stands between the loads.
fn load_vectors(numbers: vec4u, count: u32) -> array<vec4u, 4> {
    let clamped = min(numbers, vec4u(count - WIDTH));
    var addresses = walk(0, params.operands[$src].start, clamped / $src_block);
#if is_general
    addresses = select(addresses, vec4u(0), addresses == vec4u(NOWHERE));
#end
    var words: array<vec4u, 4>;
#for index in 4
    words[index] = load_$src(addresses[index], clamped[index] % $src_block);
#end
    return words;
}

fn destinations(numbers: vec4u, count: u32) -> vec4u {
    let clamped = min(numbers, vec4u(count - 1));
    var addresses = walk(1, params.operands[$dst].start, clamped / $dst_block);
    var is_written = numbers == clamped;
#if is_general
    let sources = walk(0, params.operands[$src].start, clamped / $src_block);
    is_written &= max(sources, addresses) != vec4u(NOWHERE);
#end
#if scatters
    let indices = walk(2, params.operands[$rows].start, clamped);
    var loaded: array<vec2u, 4>;
    var rows: vec4u;
#for index in $destinations
    loaded[index] = load_row_$rows(indices[index]);
#end
#for index in $destinations
    rows[index] = checked_row(loaded[index], params.job.row_limit) - params.job.first_row;
#end
    addresses += rows * params.operands[$dst].strides.z;
    is_written &= rows < vec4u(params.job.rows);
#end
    return select(vec4u(NOWHERE), addresses, is_written);
}

fn run(group: u32, thread: u32, grid_rows: u32) {
#if is_counted
    copy(group, thread, params.job.token_elements * grid_rows);
#else
    copy(group, thread, params.job.count);
#end
}

#if encodes_blocks
fn copy(group: u32, thread: u32, count: u32) {
    if group >= (count + TILE - 1) / TILE {
        return;
    }
    var words: array<array<vec4u, 4>, $batches>;
#for batch in $batches
    words[batch] = load_vectors(vectors(group * TILE + batch * (TILE / $batches), thread), count);
#end
    block_addresses[thread] = destinations(vec4u(group * TILE + thread * 32), count).x;
    var x: Run;
#for tile_pass in $passes
    if tile_pass != 0 {
        workgroupBarrier();
    }
#for batch in $batches
    if batch * $passes / $batches == tile_pass {
        let elements = vectors(batch * (TILE / $batches) % PASS_ELEMENTS, thread);
#for index in 4
        deposit(elements[index], WIDTH, decode_$src(words[batch][index]));
#end
    }
#end
    workgroupBarrier();
    if thread / PASS_THREADS == tile_pass {
        x = read_run(thread % PASS_THREADS);
    }
#end
    store_blocks_$dst(thread, THREADS, x);
}
#else
fn copy(group: u32, thread: u32, count: u32) {
    let numbers = vectors(group * (4 * THREADS * WIDTH), thread);
#if is_counted
    if numbers.x >= count {
        return;
    }
#end
    let words = load_vectors(numbers, count);
    let addresses = destinations(numbers, count);
#for index in 4
    if addresses[index] != NOWHERE {
#if verbatim
        store_$dst(addresses[index], 0, words[index]);
#else
        store_$dst(addresses[index], 0, encode_$dst(decode_$src(words[index])));
#end
    }
#end
}
#end
