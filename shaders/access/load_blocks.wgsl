// An operand of blocks, read as vectors from `column` on. They travel as the bits of their f32s.
//
// A block is a header of `$header_bytes`, a word of fifth bits if it has 32 levels, and its codes. The
// dtype's codec defines `from_codes_$op`, for the four codes that start at the lowest bit of a word.

// Codes of 4 bits lie in order in e2m1. ggml has code `j` in byte `j % 16`, in its high half if `j`
// is 16 or more.
#if dtype == e2m1
const CODE_SPACING_$op = 4u;
#else
const CODE_SPACING_$op = 8u;
#end
const CODE_BYTES_$op = select(16u, 32u, $levels == 256);
const FIRST_CODE_$op = $size - CODE_BYTES_$op;

fn load_$op(row: u32, column: u32) -> vec4u {
    let block = row + column / 32 * $size;
    let bit = column % 32 * CODE_SPACING_$op;
    let word = halves_$op(block + FIRST_CODE_$op + bit / 32 * 4 % CODE_BYTES_$op);
    let shift = bit % 32 + bit / (8 * CODE_BYTES_$op) * 4;
    let header = header_$op(block);
    let codes = block_codes_$op(word >> shift, fifth_bits_$op(block) >> (column % 32), header);
    return bitcast<vec4u>(block_scale_$op(header) * codes);
}

// With a minimum, values are no multiples of one scale, and are their own codes.
fn block_codes_$op(word: u32, fifth_bits: u32, header: u32) -> vec4f {
    let codes = from_codes_$op(word, fifth_bits);
#if header_bytes == 4
    // The product is exact, so it may be fused.
    let halves = from_halves(vec4u(header));
    return halves.x * codes + halves.y;
#else
    return codes;
#end
}

fn block_scale_$op(header: u32) -> f32 {
    return select(1, from_halves(vec4u(header)).x, $header_bytes == 2);
}

fn decode_$op(words: vec4u) -> vec4f {
    return bitcast<vec4f>(words);
}

// Gives the block's scale, and above it any minimum, as f16s.
fn header_$op(block: u32) -> u32 {
#if header_bytes == 4
    return halves_$op(block);
#elif header_bytes == 2
    return read_$binding(block, 1).x >> (block % 4 * 8);
#else
    return 0;
#end
}

fn fifth_bits_$op(block: u32) -> u32 {
#if levels == 32
    return halves_$op(block + $header_bytes);
#else
    return 0;
#end
}

// Gives the four bytes at `address`, which is a multiple of 4 bytes from the end of a block.
fn halves_$op(address: u32) -> u32 {
#if packed
    return read_$binding(address, 1).x;
#else
    // Blocks are aligned only to two bytes.
    let low = read_$binding(address, 1).x;
    return select(low, (low >> 16) | (read_$binding(address + 2, 1).x << 16), address % 4 != 0);
#end
}
