// A cache of any format, read as chunks of `$chunk` elements that share one scale. A chunk stays as
// it was stored until its codes are asked for, four at a time, so a thread can have many in flight,
// and can apply the scale once to a sum of them.

const CHUNK_WORDS_$op = $chunk_words;

struct Chunk_$op {
    words: array<u32, CHUNK_WORDS_$op>,
    // Of a block. The fifth bits start at the chunk's first element.
    header: u32,
    fifth_bits: u32,
    // Any scale but the block's own.
    scale: f32,
}

// `head` is from `head_$op`. Elements past its end repeat the last.
fn load_chunk_$op(head: vec2u, number: u32) -> Chunk_$op {
    let first = chunk_column_$op(number, 0);
    var chunk: Chunk_$op;
#if is_block
    const CHUNKS = 32 / $chunk;
    let block = head.x + number / CHUNKS * $size;
    let codes = block + FIRST_CODE_$op + number % CHUNKS * 4 * CHUNK_WORDS_$op;
    // Codes that start in the middle of a word take its upper half from the word before `aligned`.
    let aligned = (codes + 2) & ~3u;
    var before = read_$binding(max(aligned, 4) - 4, 1).x;
    let holds_header = CHUNKS == 1 && FIRST_CODE_$op == 2;
    chunk.header = select(header_$op(block), before >> (block % 4 * 8), holds_header);
    chunk.fifth_bits = fifth_bits_$op(block) >> (first % 32);
#for index in $chunk_words
    let word = read_$binding(aligned + 4 * index, 1).x;
    chunk.words[index] = select((before >> 16) | (word << 16), word, $packed || aligned == codes);
    before = word;
#end
#else
#for vector in $chunk_vectors
    let column = first + vector * $width;
    let words = load_$op(head.x, select(column, min(column, $head_size - $width), $head_size % $chunk != 0));
    let byte = vector * $width * $size;
#for index in $vector_words
    chunk.words[byte / 4 + index] |= words[index] << (byte % 4 * 8);
#end
#end
#end
    chunk.scale = scale_$op(head, first);
    return chunk;
}

// Gives the column of the first of a quad's four elements, counted from the chunk's first.
fn quad_offset_$op(quad: u32) -> u32 {
#if pairs_nibbles
    return quad / 2 * 4 + quad % 2 * 16;
#else
    return quad * 4;
#end
}

fn chunk_column_$op(number: u32, quad: u32) -> u32 {
#if pairs_nibbles
    return number * $chunk / 32 * 32 + number * $chunk % 32 / 2 + quad_offset_$op(quad);
#else
    return number * $chunk + quad_offset_$op(quad);
#end
}

fn chunk_codes_$op(chunk: Chunk_$op, quad: u32) -> vec4f {
    var words = chunk.words;
#if is_block
    const QUADS_A_WORD = 32 / CODE_BYTES_$op;
    let shift = quad % QUADS_A_WORD * select(16u, 4u, $pairs_nibbles);
    return block_codes_$op(words[quad / QUADS_A_WORD] >> shift, chunk.fifth_bits >> quad_offset_$op(quad), chunk.header);
#else
    let at = quad * $size + vec4u(0, 1, 2, 3) % $size;
    return decode_$op(vec4u(words[at.x], words[at.y], words[at.z], words[at.w]));
#end
}

// Gives what the chunk's codes are multiplied by.
fn chunk_scale_$op(chunk: Chunk_$op) -> f32 {
#if is_block
    return block_scale_$op(chunk.header) * chunk.scale;
#else
    return chunk.scale;
#end
}
