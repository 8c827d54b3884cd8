//! Cases of `cpy`, `set` and `set_rows`.

use super::{Suite, nth};
use crate::DType::{self, *};
use crate::conformance::generate::Arrangement::{self, *};
use crate::conformance::generate::{
    Base, CACHE_TYPES, Cpy, FLOATS, Rows, Set, SetRows, Values, Window,
};

pub(super) fn add(suite: &mut Suite) {
    conversions(suite);
    quantisation(suite);
    layouts(suite);
    hadamard(suite);
    set(suite);
    set_rows(suite);
}

fn conversions(suite: &mut Suite) {
    for from in [F32, F16, Bf16, I32] {
        for to in [F32, F16, Bf16, I32] {
            let values = if from == F32 && to != F32 { Values::Ties } else { Values::Bits };
            suite.add("convert", Cpy { values, ..Cpy::new(from, to, &[37, 256]) });
            let odd = Cpy { values: Values::Hostile, ..Cpy::new(from, to, &[3, 5, 37]) };
            suite.add("convert", Cpy { src: Shifted, dst: Ragged, ..odd });
        }
    }
    for (n, dtype) in [U8, U16, U32, I64].into_iter().enumerate() {
        let moved = |shape: &[u64]| Cpy { values: Values::Bits, ..Cpy::new(dtype, dtype, shape) };
        suite.add("opaque", Cpy { dst: nth(&[Pitched, Dense], n), ..moved(&[37, 64]) });
        let (src, dst) = nth(&[(Spaced, Ragged), (Transposed, Shifted), (Ragged, Spaced)], n + 1);
        suite.add("opaque", Cpy { src, dst, ..moved(&[3, 20, 37]) });
    }
    for to in [F16, Bf16, F8E4M3, F8E5M2, I32] {
        suite.add("convert", Cpy { values: Values::Bits, ..Cpy::new(F32, to, &[16_385]) });
    }
    for from in [F16, Bf16, F8E4M3, F8E5M2] {
        let len = 1 << (8 * from.block_bytes());
        for to in [F32, F16, Bf16, F8E4M3, F8E5M2] {
            suite.add("convert", Cpy { values: Values::Every, ..Cpy::new(from, to, &[len]) });
        }
    }
}

fn quantisation(suite: &mut Suite) {
    for (n, &dtype) in CACHE_TYPES[3..].iter().enumerate() {
        let ties =
            |from, shape: &[u64]| Cpy { values: Values::Ties, ..Cpy::new(from, dtype, shape) };
        suite.add("encode", ties(F32, &[257, 256]));
        suite.add("encode", ties(F16, &[33, 128]));
        suite.add("encode", Cpy { dst: Pitched, ..ties(Bf16, &[5, 7, 96]) });
        suite.add("encode", Cpy { src: Spaced, dst: Ragged, ..ties(F32, &[9, 19, 96]) });
        let hostile = Cpy { values: Values::Hostile, ..Cpy::new(F32, dtype, &[67, 32]) };
        suite.add("encode", Cpy { dst: nth(&[Dense, Shifted], n), ..hostile });
        suite.add("decode", Cpy { values: Values::Bits, ..Cpy::new(dtype, F32, &[65, 128]) });
        suite.add("decode", Cpy::new(dtype, nth(&FLOATS[1..], n), &[9, 3, 64]));
        let odd = Cpy::new(dtype, nth(&FLOATS, n), &[3, 5, 96]);
        suite.add("decode", Cpy { src: Ragged, dst: nth(&[Transposed, Shifted], n), ..odd });
        let same = Cpy { values: Values::Bits, ..Cpy::new(dtype, dtype, &[3, 5, 96]) };
        suite.add("recode", Cpy { src: nth(&[Dense, Ragged], n), dst: Swapped, ..same });
        let other = Cpy::new(dtype, nth(&CACHE_TYPES[3..], n + 3), &[11, 64]);
        suite.add("recode", Cpy { src: nth(&[Shifted, Dense], n), ..other });
    }
}

const PAIRS: [(DType, DType); 5] = [(F32, F32), (F16, F16), (F32, F16), (Bf16, F32), (F16, F8E4M3)];

fn layouts(suite: &mut Suite) {
    for (n, &arrangement) in Arrangement::WRITABLE[1..].iter().enumerate() {
        let (from, to) = nth(&PAIRS, n);
        suite.add("layout", Cpy { src: arrangement, ..Cpy::new(from, to, &[2, 5, 6, 64]) });
        suite.add("layout", Cpy { dst: arrangement, ..Cpy::new(from, to, &[3, 7, 2, 35]) });
    }
    for (from, to) in [(F16, F16), (F32, Q8_0)] {
        suite.add("layout", Cpy { src: Broadcast, ..Cpy::new(from, to, &[3, 4, 5, 32]) });
    }
    for width in [1, 2, 4, 6, 12] {
        suite.add("narrow", Cpy { src: Pitched, ..Cpy::new(F16, F16, &[301, width]) });
    }
    let tiles: [&[u64]; 4] = [&[128, 192], &[3, 67, 129], &[2, 3, 40, 72], &[1025, 3]];
    for (from, to) in PAIRS {
        for (n, shape) in tiles.into_iter().enumerate() {
            let (src, dst) =
                nth(&[(Transposed, Dense), (Dense, Transposed), (Columns, Pitched)], n);
            suite.add("transpose", Cpy { src, dst, ..Cpy::new(from, to, shape) });
        }
    }
    suite.add("transpose", Cpy { src: Transposed, ..Cpy::new(F32, Q4_0, &[70, 64]) });
    let reshapes: [(DType, DType, &[u64], &[u64]); 5] = [
        (F32, F32, &[6, 35], &[5, 2, 3, 7]),
        (F16, F32, &[4, 6, 64], &[3, 512]),
        (F16, F16, &[2, 3, 5, 8], &[5, 3, 2, 8]),
        (F32, Q8_0, &[32, 3, 5], &[5, 96]),
        (Q5_1, F16, &[3, 64], &[16, 4, 3]),
    ];
    for (from, to, shape, other) in reshapes {
        let cpy = Cpy { reshape: Some(other.to_vec()), ..Cpy::new(from, to, shape) };
        suite.add("reshape", Cpy { src: Pitched, dst: Pitched, ..cpy.clone() });
        suite.add("reshape", Cpy { src: Transposed, dst: Ragged, ..cpy });
    }
    for (dtype, src) in [(F32, Dense), (F16, Scrambled), (Q4_0, Ragged)] {
        suite.add("in-place", Cpy { src, in_place: true, ..Cpy::new(dtype, dtype, &[3, 5, 32]) });
    }
    suite.add("tiny", Cpy { dst: Shifted, ..Cpy::new(F32, F8E5M2, &[1]) });
    suite.add("empty", Cpy::new(F32, F16, &[3, 0, 8]));
    suite.add("empty", Cpy::new(F16, Q8_0, &[5, 0]));
    suite.add("long", Cpy::new(F16, F16, &[(1 << 20) + 3]));
    suite.add("long", Cpy { src: Swapped, ..Cpy::new(F32, F16, &[523, 8, 128]) });
}

fn hadamard(suite: &mut Suite) {
    for (n, size) in (1..=10).map(|bits| 1 << bits).enumerate() {
        let (hadamard, width) = (Some(size), u64::from(size));
        let dense = Cpy::new(nth(&FLOATS, n), nth(&[F32, Q8_0, F16], n), &[5, 3, width.max(128)]);
        suite.add("hadamard", Cpy { hadamard, ..dense });
        let odd = Cpy::new(nth(&FLOATS, n + 1), F32, &[3, 3 * width]);
        suite.add("hadamard", Cpy { hadamard, src: Ragged, dst: Spaced, ..odd });
    }
    let transformed =
        |from, to, shape: &[u64]| Cpy { hadamard: Some(64), ..Cpy::new(from, to, shape) };
    suite.add("hadamard", Cpy { in_place: true, ..transformed(F16, F16, &[9, 8, 128]) });
    suite.add(
        "hadamard",
        Cpy { in_place: true, src: Shifted, ..transformed(Q8_0, Q8_0, &[3, 192]) },
    );
    suite.add("hadamard", Cpy { values: Values::Hostile, ..transformed(F32, F32, &[16, 128]) });
    suite.add("hadamard", transformed(Q4_0, F32, &[7, 2, 64]));
    suite.add("hadamard", transformed(F32, F32, &[2, 64 * 523]));
}

fn set(suite: &mut Suite) {
    let bases = [Base::InPlace, Base::Copy(Dense), Base::Alias, Base::Copy(Scrambled)];
    let windows = [Window::Free, Window::Flush, Window::Reversed, Window::Alternate];
    for (n, dtype) in [F32, F16, Bf16, I32].into_iter().enumerate() {
        for (m, window) in windows.into_iter().enumerate() {
            let set = Set::new(dtype, &[3, 6, 9, 64], &[2, 3, 5, 40], nth(&bases, n + m));
            suite.add("region", Set { window, ..set });
        }
        let odd = Set::new(dtype, &[7, 13], &[4, 5], nth(&bases, n + 1));
        suite.add("region", Set { src: nth(&[Ragged, Broadcast], n), dst: Shifted, ..odd });
    }
    let copy = Base::Copy(Dense);
    suite.add("whole", Set::new(F16, &[5, 64], &[5, 64], copy));
    suite.add("empty", Set::new(F32, &[5, 8], &[0, 8], copy));
    suite.add("empty", Set::new(F32, &[0, 8], &[0, 8], Base::InPlace));
    // From 4 MiB on, a copying `set` goes around its region instead of writing it twice.
    suite.add("long", Set::new(F32, &[1100, 1024], &[1030, 1024], copy));
    suite.add("long", Set { dst: Shifted, ..Set::new(F16, &[1031, 2101], &[1027, 2051], copy) });
    let nested = Set::new(I32, &[4, 9, 140, 400], &[3, 7, 131, 384], copy);
    suite.add("long", Set { window: Window::Flush, ..nested });
}

fn set_rows(suite: &mut Suite) {
    let kinds = [Rows::Valid, Rows::Padded, Rows::Faulting];
    for (n, to) in CACHE_TYPES.into_iter().enumerate() {
        let ties =
            |from, shape: &[u64]| SetRows { values: Values::Ties, ..SetRows::new(from, to, shape) };
        suite.add("dtype", SetRows { rows: nth(&kinds, n), ..ties(F32, &[37, 256]) });
        suite.add("dtype", SetRows { src: Pitched, ..ties(nth(&FLOATS[1..], n), &[2, 9, 128]) });
        // Rows that end inside a word, right beside each other.
        let odd = ties(nth(&FLOATS, n), &[61, if to.is_block() { 32 } else { 7 }]);
        suite.add("neighbours", SetRows { rows: nth(&kinds, n + 1), dst: Shifted, ..odd });
    }
    suite.add("dtype", SetRows::new(I32, I32, &[9, 64]));
    for (n, batches) in [&[4, 6][..], &[2, 3], &[1, 2], &[3], &[]].into_iter().enumerate() {
        let rows = SetRows::new(F32, nth(&[F16, Q8_0, F32], n), &[4, 6, 5, 32]);
        let (src, dst) = nth(&[(Dense, Dense), (Swapped, Pitched), (Scrambled, Scrambled)], n);
        let row_batches = batches.to_vec();
        suite.add("batches", SetRows { row_batches, src, dst, rows: nth(&kinds, n), ..rows });
    }
    for (src, dst) in [(Dense, Transposed), (Transposed, Dense), (Broadcast, Spaced)] {
        suite.add("layout", SetRows { src, dst, ..SetRows::new(F32, F16, &[2, 40, 48]) });
    }
    for (from, to) in [(F32, F16), (F16, F16), (F32, F8E4M3)] {
        suite.add("narrow", SetRows { rows: Rows::Padded, ..SetRows::new(from, to, &[700, 1]) });
    }
    // Heads that follow each other and heads that don't; and as many tokens as heads, or as rows.
    let tokens = |to, shape| SetRows { rows: Rows::Faulting, ..SetRows::of_tokens(F32, to, shape) };
    suite.add("tokens", tokens(Q8_0, [8, 8, 128]));
    suite.add("tokens", SetRows { dst: Swapped, limit: 9, ..tokens(F16, [9, 3, 64]) });
    suite.add("tokens", SetRows { src: Ragged, dst: Columns, ..tokens(F16, [9, 2, 7]) });
    suite.add("full", SetRows { limit: 4, ..SetRows::new(F32, F16, &[9, 64]) });
    suite.add("empty", SetRows { limit: 0, ..SetRows::new(F32, F16, &[3, 64]) });
    suite.add("empty", SetRows::new(F32, F16, &[0, 64]));
    suite.add("wide", SetRows::new(F16, F16, &[3, 40_000]));
    suite.add("long", SetRows { rows: Rows::Faulting, ..SetRows::new(F32, F16, &[1031, 512]) });
}
