//! The further stages, a caller's table of cosines and sines, position axes and padding.

use crate::DType::{self, *};
use crate::RopeMode::{Imrope, Normal};
use crate::conformance::generate::Arrangement::{self, *};
use crate::conformance::generate::Rows::{Faulting, Padded};
use crate::conformance::generate::Scales::{Groups, One};
use crate::conformance::generate::{Heads, Norm, Scaling, Scheme, Slots, Table, Values};
use crate::conformance::suite::Suite;
use crate::conformance::suite::heads::{rope, scatter, shift};
use crate::conformance::suite::layers::{engine, keys, paged, with_keys_out};

pub(super) fn add(suite: &mut Suite) {
    norms(suite);
    queries(suite);
    tables(suite);
    padding(suite);
}

pub(super) fn table(dtype: DType, arrangement: Arrangement, is_exceeded: bool) -> Option<Table> {
    Some(Table { dtype, arrangement, is_exceeded })
}

/// Outputs in f32 show the least error.
fn norms(suite: &mut Suite) {
    let gemma =
        Heads { norm: Norm::Offset, partial: Some((64, 0)), ..keys(Bf16, F32, &[5, 2, 256]) };
    suite.serve("norm", engine(gemma, 4).with_values(|v| v.norm = Norm::Centred));
    let late =
        Heads { norm: Norm::AfterRope, scaling: Scaling::Yarn, ..keys(F32, F32, &[7, 2, 128]) };
    suite.serve("norm", engine(late, 8));
    suite.serve(
        "norm",
        Heads { norm: Norm::Layer, mode: Some(Normal), ..rope(F16, F32, &[5, 3, 96]) },
    );
    let all = |heads| Heads { norm: Norm::Everything, scales_by_position: true, ..heads };
    suite.serve("norm", all(Heads { hadamard: Some(32), ..scatter(F32, F16, &[2, 5, 4, 64]) }));
    let odd = Heads {
        src: Spaced,
        partial: Some((6, 2)),
        values: Values::Hostile,
        ..rope(F32, F32, &[9, 3, 11])
    };
    suite.serve("norm", all(odd));
    suite.serve("norm", all(Heads { in_place: true, ..rope(F32, F32, &[2, 1, 8192]) }));
}

fn queries(suite: &mut Suite) {
    let ministral = Heads { scales_by_position: true, ..keys(Bf16, F8E4M3, &[13, 2, 128]) };
    let copy = Some((F8E4M3, One.into()));
    suite.serve("queries", engine(ministral, 8).changing_layer(|layer| layer.queries_copy = copy));
    let unrotated =
        Heads { scales_by_position: true, mode: None, ..keys(F32, F16, &[2, 9, 2, 64]) };
    suite.serve("queries", unrotated.with_layer(4));
    let odd = Heads {
        src: Ragged,
        dst: Shifted,
        partial: Some((12, 2)),
        ..keys(F32, F16, &[2, 3, 1, 26])
    };
    suite.serve(
        "queries",
        Heads { norm: Norm::Weighted, ..odd }.with_layer(3).changing_layer(|layer| {
            (layer.query_prefix, layer.queries_copy) =
                (Some(6), Some((E2M1, Groups(16, U8).into())));
        }),
    );
    let latent =
        Heads { mode: Some(Normal), scales_by_position: true, ..keys(Bf16, Bf16, &[6, 1, 64]) };
    suite.serve(
        "queries",
        latent.with_layer(16).with_values(|v| v.width = 512).changing_layer(|layer| {
            (layer.query_prefix, layer.queries_copy) = (Some(128), Some((Q8_0, Scheme::default())));
        }),
    );
}

fn tables(suite: &mut Suite) {
    let vllm =
        Heads { table: table(Bf16, Dense, false), rows: Padded, ..keys(Bf16, Bf16, &[19, 4, 128]) };
    suite.serve("table", engine(paged(vllm, 16), 16));
    // Neither a magnitude nor frequencies count.
    let yarn =
        Heads { scaling: Scaling::Yarn, mode: Some(Normal), ..keys(F16, F32, &[2, 7, 2, 64]) };
    suite.serve(
        "table",
        Heads { table: table(F32, Pitched, true), norm: Norm::Weighted, ..yarn }.with_layer(4),
    );
    let odd = Heads {
        scaling: Scaling::Inverse,
        partial: Some((10, 4)),
        src: Ragged,
        ..rope(F32, F32, &[9, 3, 22])
    };
    suite.serve("table", Heads { table: table(F16, Scrambled, true), ..odd });
    let video =
        Heads { mode: Some(Imrope), partial: Some((64, 0)), ..scatter(Bf16, F16, &[2, 9, 2, 256]) };
    suite.serve("table", Heads { table: table(Bf16, Transposed, false), ..video });

    let axes = |heads| Heads { has_axes: true, ..heads };
    let glm =
        Heads { mode: Some(Normal), partial: Some((64, 0)), ..keys(Bf16, Bf16, &[2, 5, 2, 128]) };
    suite.serve("axes", engine(axes(glm), 8));
    suite.serve(
        "axes",
        axes(Heads { table: table(F32, Dense, true), ..rope(F32, F32, &[9, 2, 128]) }),
    );
    suite.serve(
        "axes",
        axes(Heads { src: Shifted, scales_by_position: true, ..rope(F32, F32, &[2, 5, 3, 22]) }),
    );
    suite.serve("axes", axes(Heads { text: true, ..rope(F32, F32, &[2, 9, 2, 128]) }));
    suite.serve("axes", axes(shift(F16, &[13, 4, 128])));
}

fn padding(suite: &mut Suite) {
    let layer = engine(paged(keys(Bf16, Bf16, &[11, 4, 128]), 4), 16);
    suite.serve("padding", layer.clone().changing_layer(|layer| layer.has_fewer_rows = true));
    suite.serve("padding", layer.changing_layer(|layer| layer.slots = Slots::Reserved));
    let both = |keys| {
        with_keys_out(keys)
            .changing_layer(|l| (l.has_fewer_rows, l.slots) = (true, Slots::Reserved))
    };
    let odd = Heads { src: Ragged, rows: Faulting, ..keys(F32, I8, &[3, 8, 2, 20]) };
    suite.serve("padding", both(odd.scaled(Groups(20, F32)).with_layer(2)));
    // An engine's rotation of Q and K alone.
    let rotation =
        Heads { in_place: true, table: table(F16, Dense, false), ..keys(F16, F16, &[2, 5, 2, 64]) };
    for slots in [Slots::NoCache, Slots::Uncached] {
        let rotation = with_keys_out(rotation.clone());
        suite.serve(
            "padding",
            rotation.changing_layer(|l| (l.query_heads, l.slots) = (Some(4), slots)),
        );
    }
}
