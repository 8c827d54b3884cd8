// One storage binding. Operands whose bytes overlap share it, so its elements are as wide as the
// narrowest access of any of them: `$unit` bytes. `count` is 1, 2 or 4 words, and constant at every
// call.

@group(0) @binding($number) var<storage, $access> binding_$binding: array<$element>;

fn read_$binding(address: u32, count: u32) -> vec4u {
#if unit == 16
    return binding_$binding[address / 16];
#elif unit == 8
    var words = vec4u(binding_$binding[address / 8], 0, 0);
    if count == 4 {
        words = vec4u(words.xy, binding_$binding[address / 8 + 1]);
    }
    return words;
#else
    var words = vec4u(word_$binding(address / 4), 0, 0, 0);
    if count >= 2 {
        words.y = word_$binding(address / 4 + 1);
    }
    if count == 4 {
        words = vec4u(words.xy, word_$binding(address / 4 + 2), word_$binding(address / 4 + 3));
    }
    return words;
#end
}

#if unit == 4
fn word_$binding(index: u32) -> u32 {
#if is_atomic
    return atomicLoad(&binding_$binding[index]);
#else
    return binding_$binding[index];
#end
}
#end

#if access == read_write
fn write_$binding(address: u32, count: u32, words: vec4u) {
#if unit == 16
    binding_$binding[address / 16] = words;
#elif unit == 8
    binding_$binding[address / 8] = words.xy;
    if count == 4 {
        binding_$binding[address / 8 + 1] = words.zw;
    }
#else
    set_word_$binding(address / 4, words.x);
    if count >= 2 {
        set_word_$binding(address / 4 + 1, words.y);
    }
    if count == 4 {
        set_word_$binding(address / 4 + 2, words.z);
        set_word_$binding(address / 4 + 3, words.w);
    }
#end
}
#end

#if access == read_write && unit == 4
fn set_word_$binding(index: u32, word: u32) {
#if is_atomic
    atomicStore(&binding_$binding[index], word);
#else
    binding_$binding[index] = word;
#end
}
#end

#if is_atomic
// Writes the 1 to 3 bytes of `bits` and keeps the rest of their word. An AND followed by an OR
// would blend the rows of duplicate indices.
fn merge_$binding(address: u32, size: u32, bits: u32) {
    let shift = address % 4 * 8;
    let keep = kept_bits(vec4u(address), vec4u(size)).x;
    var old = atomicLoad(&binding_$binding[address / 4]);
    loop {
        let word = (old & keep) | (bits << shift);
        let attempt = atomicCompareExchangeWeak(&binding_$binding[address / 4], old, word);
        if attempt.exchanged {
            break;
        }
        old = attempt.old_value;
    }
}

// Merges the first `count`. Their first attempts don't wait for each other.
fn merge_each_$binding(count: u32, addresses: vec4u, sizes: vec4u, bits: vec4u) {
    var old: vec4u;
#for index in 4
    if index < count {
        old[index] = word_$binding(addresses[index] / 4);
    }
#end
    let words = (old & kept_bits(addresses, sizes)) | (bits << (addresses % 4 * 8));
    var has_failed = vec4(false);
#for index in 4
    if index < count {
        let word = &binding_$binding[addresses[index] / 4];
        has_failed[index] = !atomicCompareExchangeWeak(word, old[index], words[index]).exchanged;
    }
#end
#for index in 4
    if has_failed[index] {
        merge_$binding(addresses[index], sizes[index], bits[index]);
    }
#end
}

// The same for bytes that no other thread writes, which waits for nothing.
fn replace_each_$binding(count: u32, addresses: vec4u, sizes: vec4u, bits: vec4u) {
#for index in 4
    if index < count {
        atomicAnd(&binding_$binding[addresses[index] / 4], kept_bits(addresses, sizes)[index]);
        atomicOr(&binding_$binding[addresses[index] / 4], bits[index] << (addresses[index] % 4 * 8));
    }
#end
}
#end
