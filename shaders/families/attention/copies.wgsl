// A sequence's exact copies, as one more tile. They are few, so a thread takes a whole key.

fn take_copies(
    bundle: Bundle,
    thread: u32,
    peak: ptr<function, vec4f>,
    total: ptr<function, vec4f>,
    sums: ptr<function, Sums>,
) {
    let keys = params.job.remedies[0];
    let values = params.job.remedies[1];
    var entry = Entry(vec4u(0), vec4(false), vec4f(0));
    var products = vec4f(0);
    if thread < LINES {
        let number = entry_in(keys, bundle.sequence, thread);
        if any(in_range(number)) {
            entry = with_mask(bundle, number, entry.heads);
        }
    }
    if any(entry.is_seen) {
        let key = line_address(keys, bundle.sequence, thread);
        for (var column = 0u; column < KEY_SIZE; column += 4) {
            let k = load_copy(copy_address(keys, key, bundle.cache_head, column), 4);
#for index in 4
            products += vec4f(columns[padded(column + index)]) * k[index];
#end
        }
    }
    keep_sums(weigh(entry, products, thread, peak, total), sums);
    workgroupBarrier();

    let chunk = thread % VALUE_MEMBERS;
    for (var line = thread / VALUE_MEMBERS; line < LINES; line += VALUE_TEAMS) {
        let weights = cells[0][line];
        let value = line_address(values, bundle.sequence, line);
#for quad in $value_quads
        let column = chunk_column_$v(chunk, quad);
        // A hidden line may hold NaN.
        if any(weights != vec4f(0)) && column < VALUE_SIZE {
            let v = load_copy(copy_address(values, value, bundle.cache_head, column), 4);
#for index in 4
            (*sums)[4 * quad + index] += weights * v[index];
#end
        }
#end
    }
    workgroupBarrier();
}
