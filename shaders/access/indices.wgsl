// An operand of integers, which travel as 64 bits, low word first. Only the high word's sign counts
// in a negative one.

fn load_number_$op(address: u32) -> vec2u {
    let low = read_$binding(address, 1).x;
#if dtype == i64
    return vec2u(low, read_$binding(address + 4, 1).x);
#elif dtype == i32
    return vec2u(low, low & PADDING);
#else
    return vec2u(low, 0);
#end
}

// As a row index, a u32 of all ones is padding, like any negative number.
fn load_row_$op(address: u32) -> vec2u {
    let number = load_number_$op(address);
#if dtype == u32
    return select(number, vec2u(number.x), number.x == 0xffffffff);
#else
    return number;
#end
}
