//! Moving bits whose places no processor foresees: tiles at listed offsets, and transposed ones.
//!
//! Both would wait for memory at every few lines, so they ask for those of a later step first.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u32x4};

use super::{Isa, LINE, Span, VECTOR};
use crate::backend::cpu::tile::{Input, Output, Size, Tile};

/// The bytes on a side of the blocks that are transposed in registers.
pub(in crate::backend::cpu) const BLOCK_SIDE: usize = 16;
const BLOCKS_A_LINE: usize = LINE / BLOCK_SIDE;
/// How far a list is fetched ahead, in bytes and at most in entries.
const LEAD_BYTES: usize = 4096;
const LEAD_ENTRIES: usize = 32;

#[inline(always)]
pub(super) fn copy_listed<S: Isa>(
    isa: S,
    (from, to, size): (Input<'_>, Output<'_>, Size),
    offsets: &[[u64; 2]],
) {
    let bytes = from.bytes(size.width);
    let lead = (LEAD_BYTES / (size.rows * bytes)).clamp(1, LEAD_ENTRIES);
    // The first entries have none before them to ask for theirs.
    for &[source, sink] in offsets.iter().take(lead).skip(1) {
        for row in 0..size.rows {
            fetch(isa, from.moved(source).row_address(row), bytes);
            if !to.streams {
                fetch(isa, to.moved(sink).row_address(row), bytes);
            }
        }
    }
    for (n, &[source, sink]) in offsets.iter().enumerate() {
        let [later_source, later_sink] = offsets[(n + lead).min(offsets.len() - 1)];
        let (later_from, later_to) = (from.moved(later_source), to.moved(later_sink));
        let (from, to) = (from.moved(source), to.moved(sink));
        // The usual run of a key page is one load and one store, which anything more would outweigh.
        if bytes == VECTOR / 2 {
            for row in 0..size.rows {
                isa.prefetch(later_from.row_address(row));
                isa.prefetch(later_to.row_address(row));
                to.row(row, VECTOR / 2).store_half(0, from.row(row, VECTOR / 2).load_half(isa, 0));
            }
            continue;
        }
        for row in 0..size.rows {
            let (source, sink) = (from.row(row, bytes), destination(&to, row, bytes));
            let later = [later_from.row_address(row), later_to.row_address(row)];
            sink.copy_fetching(isa, source, later);
        }
    }
}

#[inline(always)]
fn fetch<S: Isa>(isa: S, address: usize, bytes: usize) {
    for line in 0..(address % LINE + bytes).div_ceil(LINE) {
        isa.prefetch(address.wrapping_add(line * LINE));
    }
}

#[inline(always)]
fn destination<'a>(to: &Output<'a>, row: usize, bytes: usize) -> Span<'a, true> {
    if to.streams { to.row(row, bytes).streaming() } else { to.row(row, bytes) }
}

/// Goes by squares that are a cache line on each side. Rows at a power of two share one set of the
/// cache, so a line that wasn't finished at once would be gone before its next turn.
#[inline(always)]
pub(super) fn transpose<S: Isa, const N: usize>(
    isa: S,
    (from, to, size): (Input<'_>, Output<'_>, Size),
) {
    let (element, side) = (BLOCK_SIDE / N, N * BLOCKS_A_LINE);
    let mut lines = [[[u8x16::splat(isa, 0); BLOCKS_A_LINE]; N]; BLOCKS_A_LINE];
    let mut squares = size.pieces(Size { rows: side, width: side }).peekable();
    while let Some(own @ (row, column, square)) = squares.next() {
        let (next_row, next_column, _) = *squares.peek().unwrap_or(&own);
        let (source, next_source) =
            (corner(&from, row, column * element), corner(&from, next_row, next_column * element));
        for strip in 0..(square.rows / N).min(BLOCKS_A_LINE) {
            let mut rows = [Span::EMPTY; N];
            for (n, row) in rows.iter_mut().enumerate() {
                *row = source.row(strip * N + n, square.width * element);
                isa.prefetch(next_source.row_address(strip * N + n));
            }
            for (block, lines) in lines.iter_mut().enumerate().take(square.width / N) {
                let mut vectors = [u8x16::splat(isa, 0); N];
                for (vector, row) in vectors.iter_mut().zip(&rows) {
                    *vector = row.slice(block * BLOCK_SIDE, BLOCK_SIDE).load_half(isa, 0);
                }
                for (line, vector) in lines.iter_mut().zip(transposed(vectors)) {
                    line[strip] = vector;
                }
            }
        }
        let (sink, next_sink) =
            (corner(&to, column, row * element), corner(&to, next_column, next_row * element));
        for (n, line) in lines.as_flattened().iter().enumerate().take(square.width) {
            let row = destination(&sink, n, square.rows * element);
            if !row.streams() {
                isa.prefetch(next_sink.row_address(n));
            }
            for (part, &vector) in row.chunks(BLOCK_SIDE).zip(line) {
                part.store_half(0, vector);
            }
        }
    }
}

#[inline(always)]
fn corner<'a, const W: bool>(tile: &Tile<'a, W>, row: usize, bytes: usize) -> Tile<'a, W> {
    tile.moved((row * tile.pitch + bytes) as u64)
}

/// Interleaving the first half of the rows with the second rotates the bits of an element's number by
/// one, so log₂ `N` rounds swap those of its row with those of its column.
#[inline(always)]
fn transposed<S: Isa, const N: usize>(mut rows: [u8x16<S>; N]) -> [u8x16<S>; N] {
    for _ in 0..N.ilog2() {
        let before = rows;
        for n in 0..N / 2 {
            [rows[2 * n], rows[2 * n + 1]] = interleaved::<S, N>(before[n], before[N / 2 + n]);
        }
    }
    rows
}

/// Of vectors of `N` elements.
#[inline(always)]
fn interleaved<S: Isa, const N: usize>(a: u8x16<S>, b: u8x16<S>) -> [u8x16<S>; 2] {
    match N {
        16 => [a.zip_low(b), a.zip_high(b)],
        8 => {
            let (a, b) = (u16x8::from_bytes(a), u16x8::from_bytes(b));
            [a.zip_low(b).to_bytes(), a.zip_high(b).to_bytes()]
        }
        _ => {
            let (a, b) = (u32x4::from_bytes(a), u32x4::from_bytes(b));
            [a.zip_low(b).to_bytes(), a.zip_high(b).to_bytes()]
        }
    }
}
