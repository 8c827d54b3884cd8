// An operand of single elements, accessed as vectors of `$width` from `column` on. A vector travels
// as the words that it would fill in dense memory.

#if written
fn store_$op(row: u32, column: u32, words: vec4u) {
#if packed
    write_$slot(row + column * $size, $words, words);
#else
    let elements = spread(words, $size);
#for index in $width
    let address = row + (column + index) * params.operands[$op].strides.w;
#if partial
    merge_$slot(address, $size, elements[index]);
#else
    write_$slot(address, 1, vec4u(elements[index]));
#end
#end
#end
}

fn encode_$op(values: vec4f) -> vec4u {
    return encode_$dtype(values, params.operands[$op].scale);
}
#else
fn load_$op(row: u32, column: u32) -> vec4u {
#if packed
    return read_$slot(row + column * $size, $words);
#else
    var elements: vec4u;
#for index in $width
    let address = row + (column + index) * params.operands[$op].strides.w;
#if partial
    elements[index] = extractBits(read_$slot(address, 1).x, address % 4 * 8, 8 * $size);
#else
    elements[index] = read_$slot(address, 1).x;
#end
#end
    return gather(elements, $size);
#end
}

fn decode_$op(words: vec4u) -> vec4f {
    return decode_$dtype(words, params.operands[$op].scale);
}
#end
