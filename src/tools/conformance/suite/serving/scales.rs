//! Codes with constant, static and dynamic scales, and pages of five axes.

use crate::DType::{self, *};
use crate::RopeMode::Normal;
use crate::conformance::generate::Arrangement::*;
use crate::conformance::generate::Rows::{Faulting, Padded};
use crate::conformance::generate::Scales::{Constant, Groups, One, PerHead};
use crate::conformance::generate::Values::{self, Hostile, Ties};
use crate::conformance::generate::{Cpy, Heads, Move, Norm, Read, Scales, Scheme, SetRows};
use crate::conformance::suite::heads::{rope, scatter, shift};
use crate::conformance::suite::layers::{engine, keys, paged, with_keys_out};
use crate::conformance::suite::paged::lane;
use crate::conformance::suite::{Suite, nth};

pub(super) fn add(suite: &mut Suite) {
    codes(suite);
    static_scales(suite);
    dynamic_scales(suite);
    runs(suite);
}

fn with(scales: Scales) -> Scheme {
    scales.into()
}

fn encode(from: DType, to: DType, scheme: Scheme, shape: &[u64]) -> Cpy {
    Cpy { schemes: [Scheme::default(), scheme], values: Ties, ..Cpy::new(from, to, shape) }
}

/// With no rotation, every byte of both caches is exact.
fn stored(from: DType, to: DType, scheme: Scheme, shape: &[u64]) -> Heads {
    Heads { mode: None, values: Ties, ..keys(from, to, shape) }.scaled(scheme)
}

/// `i8` and `e2m1` under a constant scale, which the copying kernels take too.
fn codes(suite: &mut Suite) {
    for (n, (dtype, other)) in [(I8, E2M1), (E2M1, I8)].into_iter().enumerate() {
        suite.serve("codes", encode(F32, dtype, Scheme::default(), &[65, 128]));
        let decode =
            Cpy { values: Values::Bits, ..Cpy::new(dtype, nth(&[F16, F32], n), &[3, 5, 96]) };
        suite.serve("codes", Cpy { src: nth(&[Ragged, Dense], n), ..decode });
        let odd = SetRows::new(nth(&[F32, F16], n), dtype, &[61, nth(&[7, 32], n)]);
        suite.serve("codes", SetRows { values: Ties, rows: Faulting, dst: Shifted, ..odd });
        let layer = Heads { values: Ties, rows: Padded, ..keys(F32, dtype, &[9, 2, 64]) };
        suite.serve("codes", engine(layer, 4).with_values(|v| v.to = other));
        let read = Read::by_rows(&[9, 2], lane(dtype, dtype, 64), Some(lane(other, Bf16, 32)));
        suite.serve("codes", Read { values: Values::Bits, rows: Padded, ..read });
    }
    suite.serve("codes", Heads { partial: Some((20, 6)), ..shift(E2M1, &[9, 2, 64]) });
    suite.serve("codes", Cpy { src: Transposed, values: Hostile, ..Cpy::new(F16, I8, &[72, 68]) });
    suite.serve("codes", Move { src: (Shifted, None), ..Move::slots(I8, [20, 1, 3]) });
}

fn static_scales(suite: &mut Suite) {
    // One lane divides and the other multiplies, on inputs where that matters.
    let both = stored(F32, F8E4M3, with(PerHead).dividing(), &[21, 8, 64]);
    suite.serve("static", both.with_layer(0).with_values(|v| v.scheme = with(PerHead)));
    let both = stored(F32, I8, with(One).rounding(Bf16), &[21, 2, 128]).with_layer(0);
    let other = (F8E5M2, with(Constant).dividing().rounding(F16));
    suite.serve("static", both.with_values(|v| (v.to, v.scheme) = other));
    let vllm = paged(keys(Bf16, F8E4M3, &[19, 8, 128]), 16)
        .scaled(with(PerHead).dividing().rounding(Bf16));
    suite.serve("static", engine(Heads { rows: Padded, values: Ties, ..vllm }, 32));
    let odd = encode(F32, F8E4M3, with(PerHead).dividing(), &[2, 9, 7, 21]);
    suite.serve("static", Cpy { src: Spaced, dst: Scrambled, ..odd });
    let tokens =
        SetRows { values: Ties, rows: Faulting, ..SetRows::of_tokens(F32, E2M1, [9, 6, 64]) };
    suite.serve("static", SetRows { scheme: with(PerHead).dividing(), ..tokens });
    suite.serve(
        "static",
        Heads { values: Hostile, ..rope(F16, I8, &[2, 5, 3, 64]) }.scaled(PerHead),
    );
    // Equal dtypes are decoded and encoded all the same.
    let (k, v) = (lane(F8E4M3, Bf16, 128), lane(I8, I8, 80).scaled(One, PerHead));
    let read = Read::by_pages(4, &[2, 7, 6], k.scaled(PerHead, Constant), Some(v));
    suite.serve("static", Read { rows: Padded, values: Hostile, ..read });
    let partial = Heads { partial: Some((32, 0)), ..shift(F8E4M3, &[3, 4, 3, 80]) };
    suite.serve("static", partial.scaled(with(PerHead).dividing()));
    suite.serve("static", Move { scheme: with(PerHead), ..Move::slots(F8E4M3, [7, 3, 64]) });
}

fn dynamic_scales(suite: &mut Suite) {
    let groups = |size, dtype| with(Groups(size, dtype));
    // K and V each have a format of their own: codes, scheme and width.
    for (n, (k, v)) in [
        ((F8E5M2, groups(64, F32).dividing().least_scale(1e-12), 64), (E2M1, groups(16, U8), 64)),
        ((I8, groups(96, F32), 96), (F8E4M3, groups(48, F32).least_peak(1e-4), 96)),
        ((F8E4M3, groups(100, F32).rounding(F16), 100), (I8, groups(100, U8), 100)),
        ((E2M1, groups(32, F8E4M3).dividing(), 256), (I8, groups(256, F32).powers_of_two(), 256)),
        ((F8E4M3, groups(16, F8E4M3), 80), (F8E5M2, groups(7, U8).rounding(Bf16), 7)),
    ]
    .into_iter()
    .enumerate()
    {
        let layer = Heads {
            rows: nth(&[Padded, Faulting], n),
            ..stored(F32, k.0, k.1, &[29, nth(&[2, 3], n), k.2])
        };
        let layer = Heads { dst: nth(&[Dense, Pitched, Dense, Swapped, Ragged], n), ..layer };
        suite.serve(
            "dynamic",
            layer.with_layer(0).with_values(|lane| (lane.to, lane.scheme, lane.width) = v),
        );
    }
    let least = groups(16, F8E4M3).dividing().least_scale(1.0 / 512.0);
    suite.serve("dynamic", encode(Bf16, E2M1, least, &[33, 512]));
    let odd = encode(F32, E2M1, groups(48, F32), &[2, 5, 3, 96]);
    suite.serve("dynamic", Cpy { src: Ragged, dst: Shifted, ..odd });
    let transformed = Cpy { hadamard: Some(64), in_place: true, ..Cpy::new(I8, I8, &[9, 2, 128]) };
    suite.serve("dynamic", Cpy { schemes: [groups(32, F32); 2], ..transformed });
    let rows = SetRows { row_batches: vec![2, 1], ..SetRows::new(F16, F8E4M3, &[2, 3, 9, 128]) };
    suite
        .serve("dynamic", SetRows { scheme: groups(128, F32), values: Ties, rows: Padded, ..rows });
    let hostile = Heads { values: Hostile, mode: Some(Normal), ..rope(F16, E2M1, &[19, 4, 128]) };
    suite.serve("dynamic", hostile.scaled(groups(16, F8E4M3)));
    let partial =
        Heads { partial: Some((24, 0)), rows: Faulting, ..scatter(Bf16, I8, &[2, 7, 2, 96]) };
    suite.serve("dynamic", partial.scaled(groups(16, U8)));
    let staged =
        Heads { norm: Norm::Weighted, hadamard: Some(64), ..scatter(F32, E2M1, &[7, 4, 128]) };
    suite.serve("dynamic", staged.scaled(groups(32, U8)));
    let wide = Heads { norm: Norm::Weighted, ..keys(F16, I8, &[2, 1, 16_384]) };
    suite.serve("dynamic", wide.scaled(groups(16_384, F32)));
    let outputs =
        with_keys_out(keys(Bf16, F8E4M3, &[5, 2, 100]).scaled(groups(100, F32))).with_layer(4);
    let out = (Some(F8E4M3), groups(100, F32));
    suite.serve("dynamic", outputs.changing_layer(|layer| (layer.out, layer.out_scheme) = out));

    // From one format to another, where a skipped token's scales become zeros.
    let k = lane(F8E4M3, E2M1, 128).scaled(groups(128, F32), groups(16, F8E4M3));
    let v = lane(I8, I8, 96).scaled(groups(96, F32), groups(32, U8));
    suite.serve(
        "dynamic",
        Read { rows: Faulting, ..Read::by_rows(&[2, 9, 2], k, Some(v.paged(3))) },
    );
    let k = lane(I8, F16, 100).scaled(groups(100, F32), Constant).arranged(Scrambled, Ragged);
    let read = Read { mode: Some(Normal), rows: Padded, ..Read::by_pages(4, &[11, 3], k, None) };
    suite.serve("dynamic", read);
    let transformed = Heads {
        hadamard: Some(32),
        listed: Some(7),
        rows: Padded,
        src: Ragged,
        ..shift(E2M1, &[11, 2, 96])
    };
    suite.serve("dynamic", transformed.scaled(groups(48, U8)));
    suite.serve("dynamic", stored(F16, I8, groups(32, F32), &[0, 2, 64]));
}

/// mistral.rs keeps 16 bytes of a key together, and V transposed.
fn runs(suite: &mut Suite) {
    let layer = |to, run| {
        let keys =
            Heads { dst: Runs(run), rows: Padded, ..paged(keys(Bf16, to, &[37, 2, 128]), 16) };
        Heads { in_place: true, ..keys }
    };
    suite.serve("runs", layer(Bf16, 8).with_layer(8).with_values(|v| v.dst = Columns));
    let fp8 = Heads { values: Ties, ..layer(F8E4M3, 16) }.scaled(with(One).dividing());
    suite.serve("runs", fp8.with_layer(8).with_values(|v| v.dst = Columns));
    let narrow = Heads { dst: Runs(2), src: Runs(4), ..scatter(F32, I8, &[2, 5, 3, 48]) };
    suite.serve("runs", narrow.scaled(Groups(16, F32)));
    let (k, v) = (
        lane(F16, F16, 64).arranged(Runs(8), Dense),
        lane(F32, F16, 80).arranged(Runs(4), Runs(16)),
    );
    suite.serve(
        "runs",
        Read { values: Values::Bits, rows: Padded, ..Read::by_pages(8, &[2, 11, 2], k, Some(v)) },
    );
    suite.serve(
        "runs",
        Cpy { src: Runs(16), dst: Runs(4), ..Cpy::new(F8E4M3, F32, &[3, 5, 2, 48]) },
    );
    suite.serve(
        "runs",
        Heads { src: Runs(8), partial: Some((20, 0)), ..shift(F16, &[3, 8, 2, 80]) },
    );
    let moves = Move { src: (Runs(8), Some(4)), rows: Padded, ..Move::slots(Bf16, [9, 2, 64]) };
    suite.serve("runs", moves.clone());
    suite.serve("runs", Move { dst: Some((Dense, Some(4))), by_pages: true, ..moves });
}
