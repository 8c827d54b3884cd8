// Stands in for a binding in the general kernels, where the launch says which one an operand is in.

fn read_$binding(address: u32, count: u32) -> vec4u {
    var words: vec4u;
#each index in $bindings
    if params.operands[$op].binding == $index {
        words = read_$index(address, count);
    }
#end
    return words;
}

#if written
fn write_$binding(address: u32, count: u32, words: vec4u) {
#each index in $bindings
    if params.operands[$op].binding == $index {
        write_$index(address, count, words);
    }
#end
}

fn merge_$binding(address: u32, size: u32, bits: u32) {
#each index in $bindings
    if params.operands[$op].binding == $index {
        merge_$index(address, size, bits);
    }
#end
}
#end
