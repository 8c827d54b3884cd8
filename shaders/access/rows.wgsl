// Row indices and the row fault. An index travels as 64 bits, low word first.

@group(0) @binding($fault_binding) var<storage, read_write> row_fault: atomic<u32>;

// Padding has this bit in its high word.
const PADDING = 0x80000000u;

// Gives `NOWHERE` for padding and for an index of `limit` or more, which also raises the fault.
// Checking is a step of its own, so that other loads needn't wait for the index.
fn checked_row(index: vec2u, limit: u32) -> u32 {
    if index.y == 0 && index.x < limit {
        return index.x;
    }
    if index.y < PADDING {
        atomicStore(&row_fault, 1u);
    }
    return NOWHERE;
}
