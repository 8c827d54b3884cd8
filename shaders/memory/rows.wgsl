// Row indices and the row fault.

@group(0) @binding($fault_binding) var<storage, read_write> row_fault: atomic<u32>;

// An index as 64 bits. Checking it is a step of its own, so that other loads needn't wait for it.
fn load_row(address: u32) -> vec2u {
    let low = read_$slot(address, 1).x;
#if wide
    return vec2u(low, read_$slot(address + 4, 1).x);
#elif signed
    return vec2u(low, low & 0x80000000);
#else
    return vec2u(low, select(0u, low, low == 0xffffffff));
#end
}

// `NOWHERE` for padding and for an index past the end, which also raises the fault.
fn checked_row(index: vec2u) -> u32 {
    if index.y == 0 && index.x < params.job.row_limit {
        return index.x;
    }
    if index.y < 0x80000000 {
        atomicStore(&row_fault, 1u);
    }
    return NOWHERE;
}
