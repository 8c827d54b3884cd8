// An operand of single elements, accessed as vectors of `$width` from `column` on. A vector travels
// as the words that it would fill in dense memory. The dtype's codec turns those into values and back.

fn address_$op(row: u32, column: u32) -> u32 {
#if run != 1
    return row + column / $run * params.operands[$op].strides.w + column % $run * $size;
#elif !packed && !is_dense
    return row + column * params.operands[$op].strides.w;
#else
    return row + column * $size;
#end
}

#if written
fn store_$op(row: u32, column: u32, words: vec4u) {
#if packed
    write_$binding(address_$op(row, column), $width * $size / 4, words);
#elif is_dense
    const WORDS = $width * $size / 4;
    let address = address_$op(row, column);
    let before = address % 4;
    if before == 0 {
        write_$binding(address, WORDS, words);
        return;
    }
    let lower = words.xy << vec2u(8 * before);
    let upper = words.xy >> vec2u(32 - 8 * before);
    if WORDS == 2 {
        write_$binding(address - before + 4, 1, vec4u(upper.x | lower.y));
    }
    let ends = vec2u(address, address - before + 4 * WORDS).xyxy;
    let bits = vec2u(lower.x >> (8 * before), upper[WORDS - 1]).xyxy;
    store_parts_$op(2, ends, vec2u(4 - before, before).xyxy, bits);
#else
    let elements = spread(words, $size);
    var addresses: vec4u;
#for index in $width
    addresses[index] = address_$op(row, column + index);
#if size == 4
    write_$binding(addresses[index], 1, vec4u(elements[index]));
#end
#end
#if size != 4
    store_parts_$op($width, addresses, vec4u($size), elements);
#end
#end
}

#if !packed && size != 4
// Writes `count` parts of words, each of 1 to 3 bytes.
fn store_parts_$op(count: u32, addresses: vec4u, sizes: vec4u, bits: vec4u) {
#if is_general
    merge_$binding(addresses.x, sizes.x, bits.x);
#elif is_scattered
    merge_each_$binding(count, addresses, sizes, bits);
#else
    replace_each_$binding(count, addresses, sizes, bits);
#end
}
#end
#else
fn load_$op(row: u32, column: u32) -> vec4u {
#if packed
    return read_$binding(address_$op(row, column), $width * $size / 4);
#elif is_dense
    // Where the vector starts at a word, the last one is read twice and then shifted out.
    const WORDS = $width * $size / 4;
    let address = address_$op(row, column);
    let first = read_$binding(address, WORDS).xy;
    let last = read_$binding(address + 4 * WORDS - 1, 1).x;
    let next = vec2u(select(last, first.y, WORDS == 2), last);
    let shift = vec2u(address % 4 * 8);
    return vec4u((first >> shift) | ((next << vec2u(1)) << (31 - shift)), 0, 0);
#else
    var elements: vec4u;
#for index in $width
    let address = address_$op(row, column + index);
#if size != 4
    elements[index] = extractBits(read_$binding(address, 1).x, address % 4 * 8, 8 * $size);
#else
    elements[index] = read_$binding(address, 1).x;
#end
#end
    return pack(elements, $size);
#end
}
#end
