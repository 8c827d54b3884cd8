// One storage binding. Operands whose bytes overlap share it, so its elements are as wide as the
// narrowest access of any of them. `count` is 1, 2 or 4 words, and constant at every call.

@group(0) @binding($binding) var<storage, $access> slot_$slot: array<$element>;

fn read_$slot(address: u32, count: u32) -> vec4u {
#if quads
    return slot_$slot[address / 16];
#elif pairs
    var words = vec4u(slot_$slot[address / 8], 0, 0);
    if count == 4 {
        words = vec4u(words.xy, slot_$slot[address / 8 + 1]);
    }
    return words;
#else
    var words = vec4u(word_$slot(address / 4), 0, 0, 0);
    if count >= 2 {
        words.y = word_$slot(address / 4 + 1);
    }
    if count == 4 {
        words = vec4u(words.xy, word_$slot(address / 4 + 2), word_$slot(address / 4 + 3));
    }
    return words;
}

fn word_$slot(index: u32) -> u32 {
#if atomic
    return atomicLoad(&slot_$slot[index]);
#else
    return slot_$slot[index];
#end
#end
}

#if writable
fn write_$slot(address: u32, count: u32, words: vec4u) {
#if quads
    slot_$slot[address / 16] = words;
#elif pairs
    slot_$slot[address / 8] = words.xy;
    if count == 4 {
        slot_$slot[address / 8 + 1] = words.zw;
    }
#else
    set_word_$slot(address / 4, words.x);
    if count >= 2 {
        set_word_$slot(address / 4 + 1, words.y);
    }
    if count == 4 {
        set_word_$slot(address / 4 + 2, words.z);
        set_word_$slot(address / 4 + 3, words.w);
    }
}

fn set_word_$slot(index: u32, word: u32) {
#if atomic
    atomicStore(&slot_$slot[index], word);
#else
    slot_$slot[index] = word;
#end
#end
}
#end

#if atomic
// Writes the 1 or 2 bytes of `bits` and keeps the rest of their word. An AND followed by an OR
// would blend the rows of duplicate indices.
fn merge_$slot(address: u32, size: u32, bits: u32) {
    let shift = address % 4 * 8;
    let keep = ~(((1u << (8 * size)) - 1) << shift);
    var old = atomicLoad(&slot_$slot[address / 4]);
    loop {
        let word = (old & keep) | (bits << shift);
        let attempt = atomicCompareExchangeWeak(&slot_$slot[address / 4], old, word);
        if attempt.exchanged {
            break;
        }
        old = attempt.old_value;
    }
}
#end
