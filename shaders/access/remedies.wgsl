// The balance of a cache's keys, and its exact copies. src/op/remedies.rs has their layout. Addresses
// here count from the start of their plane.

const FIRST_LINES: u32 = $first_lines;
const LINES: u32 = $lines;

// Gives `count` words, which is 1, 2 or 4.
fn remedy_words(address: u32, count: u32) -> vec4u {
    return read_$binding(params.operands[$op].start + address, count);
}

struct Balance {
    means: vec4f,
    scales: vec4f,
}

fn load_balance(own: Remedies, head: u32, column: u32, width: u32) -> Balance {
    let means = own.balance + 4 * (2 * head * own.head_size + column);
    let scales = bitcast<vec4f>(remedy_words(means + 4 * own.head_size, width));
    return Balance(bitcast<vec4f>(remedy_words(means, width)), select(scales, vec4f(1), scales == vec4f(0)));
}

fn line_of(own: Remedies, sequence: u32, entry: u32) -> u32 {
    let is_first = entry - remedy_words(own.header + sequence * own.pitch, 1).x < FIRST_LINES;
    return select(FIRST_LINES + entry % (LINES - FIRST_LINES), entry % FIRST_LINES, is_first);
}

fn tag_address(own: Remedies, sequence: u32, line: u32) -> u32 {
    return own.header + sequence * own.pitch + 4 * (1 + line);
}

// Gives `NOWHERE` for an empty line. Whatever the tags hold, this agrees with `has_copy`, so that no
// entry counts twice.
fn entry_in(own: Remedies, sequence: u32, line: u32) -> u32 {
    let entry = remedy_words(tag_address(own, sequence, line), 1).x - 1;
    return select(NOWHERE, entry, line_of(own, sequence, entry) == line);
}

fn has_copy(own: Remedies, sequence: u32, entry: u32) -> bool {
    return remedy_words(tag_address(own, sequence, line_of(own, sequence, entry)), 1).x == entry + 1;
}

// Gives the address of a line in the first head.
fn line_address(own: Remedies, sequence: u32, line: u32) -> u32 {
    return own.lines + sequence * own.pitch + 2 * line * own.head_size;
}

fn copy_address(own: Remedies, line: u32, head: u32, column: u32) -> u32 {
    return line + 2 * (head * LINES * own.head_size + column);
}

fn load_copy(address: u32, width: u32) -> vec4f {
    var words = remedy_words(address & ~3u, (width + 1) / 2);
    words.x >>= address % 4 * 8;
    return decode_$op(words);
}

#if written
fn store_copy(address: u32, width: u32, x: vec4f) {
#if !packed
    if width == 1 {
        merge_$binding(params.operands[$op].start + address, 2, encode_$op(x).x & 0xffff);
        return;
    }
#end
    write_$binding(params.operands[$op].start + address, width / 2, encode_$op(x));
}

fn store_tag(own: Remedies, sequence: u32, line: u32, entry: u32) {
    write_$binding(params.operands[$op].start + tag_address(own, sequence, line), 1, vec4u(entry + 1));
}
#end
