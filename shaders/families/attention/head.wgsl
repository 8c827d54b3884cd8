// One head for each query of the bundle, in workgroup memory: first Q, and at the end the weighted
// sums of the values. A cache's Hadamard transform is undone on these two, since it is its own inverse.

#if queries == 1
alias Column = f32;
#else
alias Column = vec4f;
#end

var<workgroup> columns: array<Column, $padded_columns>;

// The gaps put the chunks of neighbouring threads in different banks.
fn padded(column: u32) -> u32 {
    return column + column / $padding_step;
}

fn set_column(column: u32, x: vec4f) {
#if queries == 1
    columns[padded(column)] = x.x;
#else
    columns[padded(column)] = x;
#end
}

#if is_balanced
// What the means of the keys add to each query's scores.
var<private> mean_scores: vec4f;
#end

// Zeros fill the last chunk.
fn load_queries(bundle: Bundle, thread: u32) {
    let rows = query_addresses($q, bundle);
    for (var column = thread; column < KEY_CHUNKS * KEY_CHUNK; column += THREADS) {
        var x = vec4f(0);
        if column < KEY_SIZE {
#for query in $queries
            x[query] = decode_$q(load_$q(rows[query], column)).x;
#end
#if is_balanced
            let balance = load_balance(params.job.remedies[0], bundle.cache_head, column, 1);
            mean_scores += x * balance.means.x;
            x *= balance.scales.x;
#end
        }
        set_column(column, x);
    }
#if is_balanced
    mean_scores = sum_of_all(mean_scores, thread) * params.job.score_scale * sqrt(f32(params.job.key_hadamard));
#end
    hadamard(params.job.key_hadamard, KEY_SIZE, thread);
}

// Transforms every `n` of the first `size` columns, with no scaling. It waits for earlier writes.
fn hadamard(n: u32, size: u32, thread: u32) {
    workgroupBarrier();
    for (var distance = 1u; distance < n; distance *= 2) {
        for (var pair = thread; pair < size / 2; pair += THREADS) {
            let low = pair + (pair & ~(distance - 1));
            let a = columns[padded(low)];
            let b = columns[padded(low + distance)];
            columns[padded(low)] = a + b;
            columns[padded(low + distance)] = a - b;
        }
        workgroupBarrier();
    }
}
