// The second kernel: merges a bundle's splits and its sinks, and writes the outputs. A workgroup takes
// some of the columns, and the threads of one column take the splits in turns.

// Its total and its sum are relative to its peak.
struct Softmax {
    peak: vec4f,
    total: vec4f,
    sum: vec4f,
}

var<workgroup> softmaxes: array<Softmax, THREADS>;

fn merged(a: Softmax, b: Softmax) -> Softmax {
    let peak = max(a.peak, b.peak);
    let of_a = weight_of(a.peak, peak);
    let of_b = weight_of(b.peak, peak);
    return Softmax(peak, a.total * of_a + b.total * of_b, a.sum * of_a + b.sum * of_b);
}

fn run(group: u32, thread: u32, grid_rows: u32) {
    let job = params.job;
    let columns = job.merged_columns;
    let groups_per_bundle = (VALUE_SIZE + columns - 1) / columns;
    let number = group / groups_per_bundle;
    if number >= job.sequences * job.bundles_per_sequence {
        return;
    }
    let bundle = bundle_of(number / job.bundles_per_sequence, number % job.bundles_per_sequence);
    let first_column = group % groups_per_bundle * columns;

    var softmax = Softmax(vec4f(LOWEST), vec4f(0), vec4f(0));
#if has_sinks
    if thread < columns {
        softmax = sinks_of(bundle);
    }
#end
    let splits = load_$records(directory_address(bundle), 0);
    let column = min(first_column + thread % columns, VALUE_SIZE - 1);
    let step = THREADS / columns;
    for (var first = thread / columns; first < splits.y; first += 4 * step) {
        var loaded: array<Softmax, 4>;
#for own in 4
        let record = record_address(bundle, splits.x + min(first + own * step, splits.y - 1));
        loaded[own] = Softmax(load_record(record, PEAK), load_record(record, TOTAL), load_record(record, SUMS + column));
#end
#for own in 4
        if first + own * step < splits.y {
            softmax = merged(softmax, loaded[own]);
        }
#end
    }

    softmaxes[thread] = softmax;
    for (var distance = THREADS / 2; distance >= columns; distance /= 2) {
        workgroupBarrier();
        if thread < distance {
            softmaxes[thread] = merged(softmaxes[thread], softmaxes[thread + distance]);
        }
    }
    workgroupBarrier();

    let vectors = columns / $out_width;
    for (var vector = thread; vector < bundle.count * vectors; vector += THREADS) {
        store_outputs(bundle, vector / vectors, first_column, vector % vectors * $out_width);
    }
}

#if has_sinks
fn sinks_of(bundle: Bundle) -> Softmax {
    var sinks: vec4f;
#for query in 4
    sinks[query] = decode_$sinks(load_$sinks(query_addresses($sinks, bundle)[query], 0)).x;
#end
    let is_absent = bitcast<vec4u>(sinks) == vec4u(MINUS_INFINITY);
    return Softmax(select(sinks, vec4f(LOWEST), is_absent), vec4f(!is_absent), vec4f(0));
}
#end

// Stores one query's vector that lies `offset` columns after the workgroup's first.
fn store_outputs(bundle: Bundle, query: u32, first_column: u32, offset: u32) {
    let column = first_column + offset;
    let total = softmaxes[offset].total[query];
    var sums: vec4f;
#for index in $out_width
    sums[index] = softmaxes[offset + index].sum[query];
#end
    if column < VALUE_SIZE {
        let means = select(sums * (params.job.value_scale / total), vec4f(0), total == 0);
        store_$out(query_addresses($out, bundle)[query], column, encode_$out(means));
    }
#if has_lse
    if column == 0 {
        let lse = bitcast<u32>(softmaxes[0].peak[query] + log(total));
        store_$lse(query_addresses($lse, bundle)[query], 0, vec4u(select(lse, MINUS_INFINITY, total == 0)));
    }
#end
}
