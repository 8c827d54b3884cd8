// The first kernel: a softmax over one split's entries, a *tile* at a time. Each thread finds and
// weighs one entry of the tile, and they all share the products between those steps.

const TILE = THREADS;

// Each entry's `heads`.
var<workgroup> tile_heads: array<vec4u, TILE>;
// The number of any entry that is seen in the latest tile that had one.
var<workgroup> seen_entry: atomic<u32>;
// Each query's greatest score so far, `in_order`.
var<workgroup> peaks: array<atomic<i32>, 4>;

fn run(group: u32, thread: u32, grid_rows: u32) {
    // Neighbouring workgroups read the same tokens, and so the same pages of memory.
    let job = params.job;
    let split = group / job.bundles_per_sequence;
    let bundle_number = group % job.bundles_per_sequence;
    if split >= job.splits {
        return;
    }
    atomicStore(&seen_entry, NOWHERE);
    atomicStore(&peaks[thread % 4], in_order(bitcast<vec4i>(vec4f(LOWEST))).x);
    let own = find_task(bundle_number, split, thread);
    if split - own.first_split >= own.splits {
        return;
    }
    let bundle = bundle_of(own.sequence, bundle_number);
    if split == own.first_split && thread == 0 {
        store_$results(directory_address(bundle), 0, vec4u(own.first_split, own.splits, 0, 0));
    }

    let first = first_entry(own.ranges) + (split - own.first_split) * TILE;
    let end = own.ranges.ends.w;
    let step = own.splits * TILE;
    // An index is loaded a tile ahead, since its entry's loads have to wait for it.
    var index: vec2u;
    if first + thread < end {
        index = load_index(bundle, first + thread);
    }
    load_queries(bundle, thread);

    // The total and the sums are relative to the greatest score so far.
    var peak = vec4f(LOWEST);
    var total = vec4f(0);
    var sums: Sums;
    for (var tile = first; tile < end; tile += step) {
        let entry = find_entry(bundle, tile + thread, index);
        if tile + step + thread < end {
            index = load_index(bundle, tile + step + thread);
        }
        tile_heads[thread] = entry.heads;
        if any(entry.is_seen) {
            atomicStore(&seen_entry, tile + thread);
        }
        workgroupBarrier();

        let stand_in = atomicLoad(&seen_entry) - tile;
        let is_needed = stand_in < TILE;
        if is_needed {
            multiply_keys(thread);
        }
        workgroupBarrier();

        let kept = weigh(entry, key_product(thread), thread, &peak, &total);
        // A hidden value may be NaN, which a weight of 0 wouldn't cancel, so another takes its place.
        if is_needed && !any(entry.is_seen) {
            tile_heads[thread] = tile_heads[stand_in];
        }
        workgroupBarrier();

        if is_needed {
            keep_sums(kept, &sums);
            add_values(thread, &sums);
        }
        workgroupBarrier();
    }
#if has_copies
    if split == own.first_split && job.resumes == 0 {
        take_copies(bundle, thread, &peak, &total, &sums);
    }
#end

    total = sum_of_all(total, thread);
    gather_sums(thread, &sums);
    hadamard(job.value_hadamard, VALUE_SIZE, thread);
    store_record(record_address(bundle, split), peak, total, thread);
}

// Every thread calls this. It leaves the entry's weights in `cells[0]`, and gives what is kept of the
// earlier ones.
fn weigh(entry: Entry, products: vec4f, thread: u32, peak: ptr<function, vec4f>, total: ptr<function, vec4f>) -> vec4f {
    let scores = scores_of(entry, products);
    let new_peak = raise_peak(*peak, scores);
    let kept = weight_of(*peak, new_peak);
    let weights = select(vec4f(0), weight_of(scores, new_peak), entry.is_seen);
    *peak = new_peak;
    *total = *total * kept + weights;
    cells[0][thread] = weights;
    return kept;
}

// Every thread calls this, and gets the greatest of the peak and of all their scores. After the first
// tiles few scores pass the peak, so the atomics cost less than a tree would.
fn raise_peak(peak: vec4f, scores: vec4f) -> vec4f {
    if any(scores > peak) {
#for query in 4
        atomicMax(&peaks[query], in_order(bitcast<vec4i>(scores))[query]);
#end
    }
    workgroupBarrier();
    let greatest = vec4i(atomicLoad(&peaks[0]), atomicLoad(&peaks[1]), atomicLoad(&peaks[2]), atomicLoad(&peaks[3]));
    return bitcast<vec4f>(in_order(greatest));
}

// Turns the bits of floats into integers that compare as they do, and back.
fn in_order(bits: vec4i) -> vec4i {
    return bits ^ ((bits >> vec4u(31)) & vec4i(0x7fffffff));
}

// Gives every thread the sum of all their `x`, in an order that is always the same.
fn sum_of_all(x: vec4f, thread: u32) -> vec4f {
    const PARTS = 8u;
    cells[0][thread] = x;
    workgroupBarrier();
    if thread < PARTS {
        var part = x;
        for (var other = 1u; other < THREADS / PARTS; other++) {
            part += cells[0][other * PARTS + thread];
        }
        cells[1][thread] = part;
    }
    workgroupBarrier();
    var whole = vec4f(0);
    for (var part = 0u; part < PARTS; part++) {
        whole += cells[1][part];
    }
    return whole;
}

// Stores the softmax whose sums are in `columns`, together with what earlier windows have left.
fn store_record(address: u32, peak: vec4f, total: vec4f, thread: u32) {
    let resumes = params.job.resumes != 0;
    var earlier_peak = vec4f(LOWEST);
    var earlier_total = vec4f(0);
    if resumes {
        earlier_peak = load_record(address, PEAK);
        earlier_total = load_record(address, TOTAL);
        storageBarrier();
    }
    let new_peak = max(earlier_peak, peak);
    let earlier_weight = weight_of(earlier_peak, new_peak);
    let weight = weight_of(peak, new_peak);
    if thread == 0 {
        store_vector(address, PEAK, new_peak);
        store_vector(address, TOTAL, earlier_total * earlier_weight + total * weight);
    }
    for (var column = thread; column < VALUE_SIZE; column += THREADS) {
        var sum = columns[padded(column)] * weight;
        if resumes {
            sum += load_record(address, SUMS + column) * earlier_weight;
        }
        store_vector(address, SUMS + column, sum);
    }
}

fn store_vector(address: u32, vector: u32, x: vec4f) {
    store_$results(address, 4 * vector, encode_$results(x));
}
