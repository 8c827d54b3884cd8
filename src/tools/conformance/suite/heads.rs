//! Cases of `rope`, `rope_set_rows` and `shift`.

use super::{Suite, nth};
use crate::DType::{self, *};
use crate::RopeMode::{self, *};
use crate::conformance::OpName;
use crate::conformance::generate::Arrangement::{self, *};
use crate::conformance::generate::{CACHE_TYPES, FLOATS, Heads, Norm, Rows, Scaling, Values};

/// The head sizes of real models.
pub(super) const HEAD_SIZES: [u64; 7] = [64, 80, 96, 128, 256, 512, 576];

/// Head sizes with how many elements rotate and from where: as in Phi, GPT-J, GPT-NeoX, GLM and
/// DeepSeek, and then some that split a vector or a block.
const PARTIAL: [(u64, (u32, u32)); 8] = [
    (80, (32, 0)),
    (256, (64, 0)),
    (96, (24, 0)),
    (128, (64, 0)),
    (192, (64, 128)),
    (576, (64, 512)),
    (128, (20, 6)),
    (64, (2, 62)),
];

pub(super) fn add(suite: &mut Suite) {
    rotations(suite);
    stages(suite);
    scatters(suite);
    shifts(suite);
}

pub(super) fn rope(from: DType, to: DType, shape: &[u64]) -> Heads {
    Heads::new(OpName::Rope, from, to, shape)
}

pub(super) fn scatter(from: DType, to: DType, shape: &[u64]) -> Heads {
    Heads::new(OpName::RopeSetRows, from, to, shape)
}

pub(super) fn shift(dtype: DType, shape: &[u64]) -> Heads {
    Heads::new(OpName::Shift, dtype, dtype, shape)
}

fn pairing(n: usize) -> Option<RopeMode> {
    Some(nth(&[Neox, Normal], n))
}

fn rotations(suite: &mut Suite) {
    for (n, &mode) in RopeMode::ALL.iter().enumerate() {
        let mode = Some(mode);
        for scaling in Scaling::ALL {
            suite.add("mode", Heads { mode, scaling, ..rope(F32, F32, &[2, 9, 2, 128]) });
        }
        let odd =
            Heads { mode, scaling: Scaling::Yarn, ..rope(F32, nth(&FLOATS, n), &[2, 5, 3, 22]) };
        suite.add("mode", Heads { src: Ragged, dst: Scrambled, ..odd });
    }
    let text = |mode, heads| Heads { mode: Some(mode), text: true, ..heads };
    suite.add("text", text(Mrope, rope(F32, F32, &[2, 9, 2, 128])));
    suite.add("text", text(Vision, scatter(F32, F16, &[3, 2, 80])));
    // An odd number of pairs leaves vectors of one element, which a word holds at any stride.
    for (src, dst) in [(Dense, Transposed), (Transposed, Dense)] {
        let odd =
            Heads { mode: Some(Normal), partial: Some((10, 0)), ..rope(F32, F32, &[5, 3, 20]) };
        suite.add("mode", Heads { src, dst, hadamard: Some(4), ..odd });
    }
    for (n, width) in HEAD_SIZES.into_iter().enumerate() {
        let (half, heads) = (nth(&FLOATS[1..], n), nth(&[8, 3, 4, 6, 1], n));
        suite.add("size", Heads { in_place: n % 2 == 0, ..rope(half, half, &[7, heads, width]) });
        suite.add("size", Heads { mode: Some(Normal), ..rope(F32, half, &[5, heads + 1, width]) });
    }
    for (n, (width, partial)) in PARTIAL.into_iter().enumerate() {
        let partial = |mode, dtype| Heads {
            mode,
            partial: Some(partial),
            ..rope(dtype, dtype, &[6, 4, width])
        };
        suite.add("partial", Heads { values: Values::Hostile, ..partial(pairing(n), F16) });
        suite.add("partial", Heads { in_place: true, ..partial(pairing(n + 1), F32) });
    }
    for (n, &arrangement) in Arrangement::WRITABLE[1..].iter().enumerate() {
        let heads = Heads { mode: pairing(n), ..rope(F16, F16, &[2, 5, 4, 64]) };
        suite.add(
            "layout",
            Heads { src: arrangement, dst: nth(&[Dense, arrangement], n / 2), ..heads },
        );
    }
    suite.add("layout", Heads { src: Broadcast, ..rope(Bf16, F32, &[2, 5, 4, 64]) });
    let odd = Heads { partial: Some((4, 2)), in_place: true, ..rope(F16, F16, &[9, 3, 7]) };
    suite.add("layout", Heads { src: Shifted, ..odd });
    for (n, &to) in CACHE_TYPES[FLOATS.len()..].iter().enumerate() {
        suite.add("dtype", Heads { mode: pairing(n), ..rope(nth(&FLOATS, n), to, &[6, 2, 128]) });
        // Adjacent pairs that start inside a vector are left to the general kernel.
        let general =
            Heads { mode: Some(Normal), partial: Some((20, 6)), ..shift(to, &[3, 2, 64]) };
        suite.add("general", general);
    }
    suite.add("tiny", rope(F32, F32, &[1, 1, 2]));
    suite.add("empty", rope(F32, F16, &[0, 4, 64]));
    suite.add("empty", rope(F32, F16, &[3, 0, 64]));
    suite.add("wide", Heads { in_place: true, ..rope(F16, F16, &[2, 2, 16_384]) });
    suite.add("wide", Heads { in_place: true, src: Shifted, ..rope(F32, F32, &[2, 1, 10_002]) });
    for mode in [Neox, Normal] {
        let long = Heads { partial: Some((4100, 6)), ..rope(F16, F16, &[2, 1, 4202]) };
        suite.add("wide", Heads { mode: Some(mode), ..long });
    }
    suite.add("long", Heads { in_place: true, ..rope(Bf16, Bf16, &[300, 16, 128]) });
    suite.add("long", Heads { mode: Some(Normal), ..rope(F16, F16, &[2100, 6, 64]) });
}

fn stages(suite: &mut Suite) {
    let norms = [Norm::Weighted, Norm::Unweighted];
    for (n, width) in HEAD_SIZES.into_iter().enumerate() {
        let heads = rope(nth(&FLOATS, n), F32, &[5, nth(&[4, 3, 8], n), width]);
        suite.add("norm", Heads { norm: nth(&norms, n), mode: pairing(n / 2), ..heads });
    }
    let normed = |dtype, shape: &[u64]| Heads { norm: Norm::Weighted, ..rope(dtype, dtype, shape) };
    suite.add("norm", Heads { partial: Some((64, 0)), ..normed(F32, &[5, 2, 256]) });
    suite.add("norm", Heads { partial: Some((6, 2)), src: Spaced, ..normed(F32, &[5, 2, 11]) });
    suite.add("norm", Heads { values: Values::Hostile, ..normed(F32, &[9, 4, 64]) });
    suite.add("norm", Heads { in_place: true, ..normed(F32, &[3, 2, 8192]) });
    let widest = Heads { hadamard: Some(1024), in_place: true, ..normed(F16, &[2, 1, 16_384]) };
    suite.add("wide", Heads { src: Shifted, ..widest });
    for (n, size) in (1..=10).map(|bits| 1 << bits).enumerate() {
        let heads = rope(nth(&FLOATS, n), F32, &[5, 2, u64::from(size).max(128)]);
        suite.add("hadamard", Heads { hadamard: Some(size), mode: pairing(n / 2), ..heads });
    }
    let transformed = |n, shape: &[u64]| Heads { hadamard: Some(n), ..rope(F32, F32, shape) };
    suite.add("hadamard", Heads { partial: Some((64, 512)), ..transformed(64, &[3, 2, 576]) });
    suite.add("hadamard", Heads { norm: Norm::Weighted, ..transformed(32, &[3, 3, 96]) });
    suite.add("hadamard", Heads { src: Ragged, dst: Columns, ..transformed(16, &[3, 3, 80]) });
    suite.add("hadamard", Heads { values: Values::Hostile, ..transformed(64, &[9, 4, 128]) });
}

fn scatters(suite: &mut Suite) {
    let kinds = [Rows::Faulting, Rows::Valid, Rows::Padded];
    for (n, to) in CACHE_TYPES.into_iter().enumerate() {
        let heads =
            scatter(nth(&FLOATS, n), to, &[11, nth(&[8, 2, 3], n), nth(&[128, 64, 96, 256], n)]);
        suite.add("dtype", Heads { mode: pairing(n), rows: nth(&kinds, n), ..heads });
        let odd =
            Heads { src: Shifted, dst: Ragged, ..scatter(nth(&FLOATS, n + 1), to, &[2, 5, 3, 32]) };
        let mode = Some(nth(RopeMode::ALL, n));
        suite.add("dtype", Heads { mode, rows: nth(&kinds, n + 1), ..odd });
    }
    for (n, (width, partial)) in PARTIAL.into_iter().enumerate().skip(1) {
        let heads = scatter(F32, nth(&[Q8_0, Q4_0, F8E4M3, Q5_1], n), &[2, 5, 2, width]);
        suite.add("partial", Heads { partial: Some(partial), mode: pairing(n / 2), ..heads });
    }
    for (n, dst) in [Swapped, Columns, Pitched].into_iter().enumerate() {
        let heads = Heads {
            dst,
            mode: Some(nth(&[Mrope, Imrope, Vision], n)),
            ..scatter(F32, F16, &[3, 6, 4, 80])
        };
        suite.add("layout", Heads { norm: nth(&[Norm::None, Norm::Weighted], n), ..heads });
    }
    for (n, to) in [Q8_0, Q4_0, Iq4Nl].into_iter().enumerate() {
        let heads = Heads { hadamard: Some(32 << n), ..scatter(F32, to, &[7, 4, 128]) };
        suite.add("stages", Heads { norm: nth(&[Norm::Weighted, Norm::None], n), ..heads });
    }
    suite.add("hostile", Heads { values: Values::Hostile, ..scatter(F32, Q8_0, &[9, 4, 128]) });
    suite.add("wide", Heads { norm: Norm::Weighted, ..scatter(F32, Q5_0, &[2, 1, 16_384]) });
    suite.add("long", Heads { rows: Rows::Padded, ..scatter(F32, F16, &[600, 8, 128]) });
}

fn shifts(suite: &mut Suite) {
    for (n, dtype) in CACHE_TYPES.into_iter().enumerate() {
        let (mode, scaling) = (Some(nth(RopeMode::ALL, n)), nth(&Scaling::ALL, n));
        suite.add("dtype", Heads { mode, scaling, ..shift(dtype, &[13, nth(&[4, 3], n), 128]) });
        let paged = shift(dtype, &[3, 5, 2, nth(&[64, 96, 256], n)]);
        let (src, hadamard) = (nth(&[Swapped, Ragged, Dense, Scrambled], n), Some(32));
        suite.add("hadamard", Heads { src, hadamard, mode: pairing(n), ..paged });
    }
    for (n, (width, partial)) in PARTIAL.into_iter().enumerate().skip(3) {
        let heads = shift(nth(&[F16, Q8_0, F8E5M2, Q4_1], n), &[9, 2, width]);
        suite.add("partial", Heads { partial: Some(partial), scaling: Scaling::Yarn, ..heads });
    }
    suite.add("hadamard", Heads { hadamard: Some(128), ..shift(Q8_0, &[17, 8, 128]) });
    suite.add("layout", Heads { src: Columns, ..shift(F16, &[2, 8, 2, 64]) });
    suite.add("layout", Heads { src: Shifted, ..shift(F8E4M3, &[31, 1, 6]) });
    suite.add("hostile", Heads { values: Values::Hostile, ..shift(F16, &[16, 2, 64]) });
    suite.add("empty", shift(F16, &[0, 2, 64]));
    suite.add("wide", Heads { hadamard: Some(256), ..shift(Q4_0, &[4, 1, 16_384]) });
    suite.add("long", shift(F16, &[40, 16, 8, 128]));
}
