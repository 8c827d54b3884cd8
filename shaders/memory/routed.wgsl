// Stands in for a slot in the general kernels, where the launch says which one an operand is in.

fn read_$slot(address: u32, count: u32) -> vec4u {
    var words: vec4u;
#each index in $slots
    if params.operands[$op].slot == $index {
        words = read_$index(address, count);
    }
#end
    return words;
}

#if written
fn write_$slot(address: u32, count: u32, words: vec4u) {
#each index in $slots
    if params.operands[$op].slot == $index {
        write_$index(address, count, words);
    }
#end
}

fn merge_$slot(address: u32, size: u32, bits: u32) {
#each index in $slots
    if params.operands[$op].slot == $index {
        merge_$index(address, size, bits);
    }
#end
}
#end
