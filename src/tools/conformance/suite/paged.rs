//! Cases of `read_kv`, `move_kv`, and `shift` on listed slots.

use super::heads::shift;
use super::{Suite, nth};
use crate::DType::{self, *};
use crate::RopeMode::{self, *};
use crate::conformance::generate::Arrangement::*;
use crate::conformance::generate::Rows::{self, Faulting, Padded, Valid};
use crate::conformance::generate::{
    CACHE_TYPES, FLOATS, Heads, Move, Read, ReadLane, Scaling, Values,
};

const ROWS: [Rows; 3] = [Faulting, Valid, Padded];

pub(super) fn add(suite: &mut Suite) {
    conversions(suite);
    unchanged_bits(suite);
    stages(suite);
    sizes(suite);
    moves(suite);
    listed_shifts(suite);
}

pub(super) fn lane(from: DType, to: DType, width: u64) -> ReadLane {
    ReadLane::new(from, to, width)
}

/// K and V alike, by a table of pages of 16.
pub(super) fn attention(shape: &[u64], lane: ReadLane) -> Read {
    Read::by_pages(16, shape, lane, Some(lane))
}

/// K takes the aligned path from each cache type, and V an odd one to each.
fn conversions(suite: &mut Suite) {
    for (n, from) in CACHE_TYPES.into_iter().enumerate() {
        let k = lane(from, nth(&[F16, Bf16, F32], n), nth(&[128, 64, 96, 256], n));
        let k = k.arranged(nth(&[Dense, Swapped, Pitched], n), nth(&[Dense, Swapped], n / 2));
        let v = lane(nth(&CACHE_TYPES, n + 4), from, nth(&[64, 32, 128], n));
        let v = match n % 3 {
            0 => v.arranged(nth(&[Ragged, Scrambled], n), nth(&[Shifted, Ragged], n)),
            _ => v,
        };
        let shape: &[u64] = if n % 4 < 2 { &[2, 11, 2] } else { &[21, 3] };
        let read = match n % 2 {
            0 => Read::by_pages(nth(&[16, 5, 4], n), shape, k, Some(v)),
            _ => Read::by_rows(shape, k, Some(v.paged(3))),
        };
        suite.add("dtype", Read { rows: nth(&ROWS, n), ..read });
    }
    for (dtype, page_size) in [(F16, None), (F8E4M3, Some(8))] {
        let (k, v) = (lane(dtype, F16, 80), lane(dtype, F32, 80).arranged(Columns, Dense));
        let read = Read::by_rows(&[19, 2], k, Some(ReadLane { page_size, ..v }));
        suite.add("transposed-v", Read { values: Values::Hostile, rows: Padded, ..read });
    }
    let rescaled = |dtype| ReadLane { rescales: true, ..lane(dtype, dtype, 64) };
    let read = Read::by_rows(&[9, 2], rescaled(F8E4M3), Some(rescaled(F8E5M2)));
    suite.add("rescaled", Read { values: Values::Bits, ..read });
    // Rows that end inside a word, right beside each other, of which some become zeros.
    let (k, v) = (lane(F32, F16, 7).arranged(Spaced, Shifted), lane(F16, F8E5M2, 5));
    suite.add("neighbours", Read { rows: Faulting, ..Read::by_pages(3, &[3, 10, 1], k, Some(v)) });
}

/// Random bits hold NaNs of every payload, and blocks that no encoder would write.
fn unchanged_bits(suite: &mut Suite) {
    for (n, pair) in CACHE_TYPES.chunks(2).enumerate() {
        let same = |dtype, width| lane(dtype, dtype, width);
        let k =
            same(pair[0], nth(&[128, 32], n)).arranged(nth(&[Dense, Ragged, Swapped], n), Dense);
        let v = same(nth(pair, 1), 96).arranged(Dense, nth(&[Dense, Shifted], n));
        let read = match n % 2 {
            0 => Read::by_rows(&[13, nth(&[8, 3, 2], n / 2)], k.paged(4), Some(v)),
            _ => Read::by_pages(4, &[2, 7, nth(&[3, 8], n / 2)], k, Some(v)),
        };
        suite.add("bits", Read { values: Values::Bits, rows: nth(&ROWS, n + 2), ..read });
    }
}

fn stages(suite: &mut Suite) {
    for (n, &mode) in RopeMode::ALL.iter().enumerate() {
        let k = lane(nth(&[Q8_0, F16, Q4_0, F8E4M3, Bf16], n), nth(&FLOATS, n + 1), 128);
        let k = ReadLane { hadamard: nth(&[Some(128), None, Some(32)], n), ..k };
        let v = ReadLane { hadamard: k.hadamard.map(|_| 64), ..k };
        let read = match n % 2 {
            0 => Read::by_pages(8, &[2, 9, 4], k, Some(v)),
            _ => Read::by_rows(&[2, 9, 2], k, None),
        };
        let (mode, scaling) = (Some(mode), nth(&Scaling::ALL, n + 1));
        suite.add("deltas", Read { mode, scaling, rows: nth(&ROWS, n), ..read });
    }
    // What doesn't rotate keeps its bits, and blocks are quantised again.
    for (mode, partial, k) in [
        (Neox, (24, 0), lane(F16, F16, 96)),
        (Normal, (64, 512), lane(Q8_0, Q8_0, 576)),
        (Neox, (6, 2), lane(F8E4M3, F8E4M3, 11).arranged(Ragged, Scrambled)),
    ] {
        let read = Read { rows: Padded, ..Read::by_rows(&[7, 2], k, None) };
        suite.add("partial", Read { mode: Some(mode), partial: Some(partial), ..read });
    }
    let (k, v) = (lane(Q5_1, F32, 96).arranged(Ragged, Spaced), lane(Iq4Nl, Iq4Nl, 512));
    let read = Read::by_rows(&[5, 3], k.transformed(16), Some(v.transformed(512)));
    suite.add("hadamard", Read { rows: Faulting, ..read });
}

fn sizes(suite: &mut Suite) {
    suite.add("empty", attention(&[2, 0, 2], lane(F16, F16, 64)));
    suite.add("empty", Read { rows: Faulting, ..attention(&[3, 0], lane(F16, F16, 64)) });
    suite.add("no-slots", Read { slots: 0, ..attention(&[3, 2], lane(F16, F16, 64)) });
    // On a large GPU, a thread takes one chunk, two and four.
    for tokens in [1, 41, 83] {
        suite.add("size", attention(&[tokens, 8], lane(Q8_0, F16, 128)));
    }
    let sliding = attention(&[2, 70, 4], lane(Q4_0, Bf16, 128).transformed(128));
    suite.add("long", Read { mode: Some(Neox), rows: Padded, ..sliding });
    let wide = Read::by_rows(&[2, 1], lane(Q4_1, F16, 16_384).transformed(1024), None);
    suite.add("wide", Read { mode: Some(Neox), ..wide });
}

fn moves(suite: &mut Suite) {
    for (n, dtype) in CACHE_TYPES.into_iter().enumerate() {
        let shape = [11, nth(&[8, 2, 3], n), nth(&[128, 32, 96, 64], n)];
        let moves = match n % 4 {
            0 => Move::slots(dtype, shape),
            1 => Move { src: (Swapped, Some(4)), ..Move::pages(4, dtype, shape) },
            2 => Move { dst: Some((Swapped, Some(5))), ..Move::slots(dtype, shape) },
            _ => Move { dst: Some((Pitched, Some(3))), ..Move::pages(3, dtype, shape) },
        };
        suite.add("dtype", Move { in_order: n % 3 == 1, rows: nth(&ROWS, n / 2), ..moves });
    }
    for (dtype, width, in_order) in [(F8E4M3, 3, false), (F16, 7, true), (Q4_0, 32, true)] {
        let odd = Move { src: (Shifted, None), in_order, ..Move::slots(dtype, [40, 1, width]) };
        suite.add("neighbours", Move { rows: Padded, ..odd });
    }
    let transposed = Move { src: (Columns, Some(8)), ..Move::slots(F16, [9, 2, 64]) };
    for in_order in [false, true] {
        suite.add("transposed-v", Move { in_order, ..transposed.clone() });
    }
    suite.add("transposed-v", Move { dst: Some((Ragged, None)), rows: Faulting, ..transposed });
    suite.add("empty", Move { in_order: true, ..Move::slots(F16, [0, 2, 64]) });
    suite.add("empty", Move { rows: Faulting, ..Move::pages(2, F16, [3, 2, 0]) });
    // All the layers of one allocation, as heads.
    suite.add("wide", Move { in_order: true, ..Move::slots(Q8_0, [6, 576, 128]) });
    suite.add("long", Move { in_order: true, rows: Padded, ..Move::slots(F16, [700, 2, 64]) });
    for disjoint in [false, true] {
        suite.add("long", Move { disjoint, rows: Faulting, ..Move::slots(Q4_0, [300, 8, 128]) });
        suite.add("long", Move { disjoint, rows: Padded, ..Move::pages(16, F16, [19, 8, 128]) });
    }
}

fn listed_shifts(suite: &mut Suite) {
    let listed = |count, rows, heads| Heads { listed: Some(count), rows, ..heads };
    for (n, dtype) in [F16, Q8_0, F8E4M3, Q4_1, F32].into_iter().enumerate() {
        let shape: &[u64] = if n % 2 == 0 { &[4, 5, 4, 128] } else { &[19, 3, 64] };
        let heads = Heads {
            src: nth(&[Swapped, Dense, Columns, Ragged, Dense], n),
            mode: Some(nth(RopeMode::ALL, n + 1)),
            hadamard: dtype.is_block().then_some(64),
            ..shift(dtype, shape)
        };
        suite.add("listed", listed(13, nth(&ROWS, n), heads));
    }
    let partial = Heads { partial: Some((4, 2)), src: Shifted, ..shift(Bf16, &[31, 1, 7]) };
    suite.add("listed", listed(24, Padded, Heads { values: Values::Hostile, ..partial }));
    suite.add("listed", listed(0, Valid, shift(F16, &[4, 2, 64])));
    for disjoint in [false, true] {
        let heads = Heads { disjoint, ..shift(F16, &[12, 16, 8, 128]) };
        suite.add("listed", listed(150, Padded, heads));
    }
}
