// Writes the blocks of one operand. A block is a number of 16-bit halves, so neighbours can share a
// word. Threads first lay their blocks end to end in the tile, with the codec's `quantise_$op`, and
// then store whole, adjacent words.

// Every thread calls this with its run. The first `count` runs have `block_addresses`.
fn store_blocks_$op(thread: u32, count: u32, x: Run) {
    const HALVES: u32 = $size / 2;
    workgroupBarrier();
    if thread < count && block_addresses[thread] != NOWHERE {
        quantise_$op(thread * HALVES, x);
#if gathers
        // Most formats encode zeros as other bytes than zeros.
        if (block_addresses[thread] & BLANK) != 0 {
            block_addresses[thread] ^= BLANK;
            for (var at = 0u; at < HALVES; at++) {
                tile[thread * HALVES + at] = 0;
            }
        }
#end
    }
    workgroupBarrier();
#if packed
    // One or two blocks fill whole words. No thread sits out, since a store that covers only part
    // of a memory sector costs far more than its bytes.
    const BLOCKS = 1 + HALVES % 2;
    const WORDS = BLOCKS * HALVES / 2;
#for round in $block_words
    let index = thread + round * THREADS;
    let start = block_addresses[index / WORDS * BLOCKS % THREADS];
    let word = word_of_tile(2 * index);
    if index < count * HALVES / 2 && start != NOWHERE {
        write_$binding(start + index % WORDS * 4, 1, vec4u(word));
    }
#end
#else
    const WORDS = HALVES / 2 + 1;
    for (var index = thread; index < count * WORDS; index += THREADS) {
        let block = index / WORDS;
        let start = block_addresses[block];
        if start == NOWHERE {
            continue;
        }
        let address = (start & ~3u) + index % WORDS * 4;
        // The word's upper half, counted from the start of the block.
        let upper = (address + 2 - start) / 2;
        let at = block * HALVES + upper;
        // A word that two adjacent blocks share is written by the first.
        if upper == 0 {
            if block == 0 || block_addresses[max(block, 1) - 1] != start - 2 * HALVES {
                merge_$binding(start, 2, tile[at] & 0xffff);
            }
        } else if upper < HALVES
            || (upper == HALVES && block_addresses[min(block + 1, count - 1)] == address + 2) {
            write_$binding(address, 1, vec4u(word_of_tile(at - 1)));
        } else if upper == HALVES {
            merge_$binding(address, 2, tile[at - 1] & 0xffff);
        }
    }
#end
}
