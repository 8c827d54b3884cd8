// Where a slot of a cache lies. A cache can be larger than a binding, so a dispatch sees a window of it.

struct CacheWindow {
    // The pages, and the entries of each, that this dispatch has bound.
    start: vec2u,
    size: vec2u,
    page_size: u32,
    // The least index that is past the end of the whole cache.
    limit: u32,
    // A move's scratch has a row for each pair, counted from the call's first.
    is_scratch: u32,
    first_pair: u32,
}

// Where in their plane a cache's balance and copies lie, for the dispatch's first head.
struct Remedies {
    balance: u32,
    // Of the first sequence, with the bytes to the next and the entries in each.
    header: u32,
    lines: u32,
    pitch: u32,
    entries: u32,
    head_size: u32,
    // That of the dispatch's first token, where tokens have no index.
    @size(8) first_slot: u32,
}

// Gives the page and the entry of a slot that is counted through all the pages.
fn page_and_entry_of(slot: u32, window: CacheWindow) -> vec2u {
    return vec2u(slot / window.page_size, slot % window.page_size);
}

// Gives the slot's address in operand `op`, which is a cache or its scales, or `NOWHERE` if that
// isn't bound.
fn address_in_window(op: u32, window: CacheWindow, page_and_entry: vec2u) -> u32 {
    let operand = params.operands[op];
    let inside = page_and_entry - window.start;
    return select(NOWHERE, operand.start + dot(inside, operand.strides.xy), all(inside < window.size));
}
