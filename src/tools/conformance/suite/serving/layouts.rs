//! Layouts that some models and engines have, and that kernels have paths of their own for.

use crate::DType::*;
use crate::RopeMode::Normal;
use crate::conformance::generate::Arrangement::{Columns, Shifted, Window};
use crate::conformance::generate::Scales::{Constant, Groups, PerHead};
use crate::conformance::generate::{Cpy, Heads, Norm, Rows, Slots, Values};
use crate::conformance::suite::layers::{engine, keys};
use crate::conformance::suite::{Suite, nth};

pub(super) fn add(suite: &mut Suite) {
    unusual_heads(13).into_iter().for_each(|layer| suite.serve("layout", layer));
    // Neighbouring tokens of a transposed V share words, wherever the first one starts.
    for (first, to) in (0..).zip([F16, F8E4M3, F32, F16]) {
        let shape: &[u64] = nth(&[&[70, 2, 64], &[2, 35, 2, 64]], first as usize);
        let layer = keys(F32, to, shape).with_layer(2).with_values(|v| v.dst = Columns);
        suite.serve("transposed-v", layer.changing_layer(|layer| layer.slots = Slots::From(first)));
    }
    for (to, before, after) in [(F16, 1, 2), (F16, 2, 2), (F8E4M3, 3, 4), (F8E4M3, 1, 1)] {
        let cpy = Cpy { values: Values::Ties, ..Cpy::new(F32, to, &[37, 64]) };
        suite.serve("transposed-v", Cpy { dst: Window(before, after), ..cpy });
    }
    tokens_abreast(suite);
    parts_of_heads(suite);
}

/// Transposed keys, with more tokens than a tile has, with and without threads that cooperate.
fn tokens_abreast(suite: &mut Suite) {
    let layer = |to, width| {
        let heads = Heads { dst: Columns, rows: Rows::Padded, ..keys(Bf16, to, &[133, 3, width]) };
        heads.with_layer(3).with_values(|v| v.dst = Columns)
    };
    suite.serve("abreast", layer(Bf16, 48));
    suite.serve("abreast", Heads { norm: Norm::Weighted, ..layer(F16, 80) });
    suite.serve("abreast", layer(I8, 64).scaled(Groups(16, F32)));
    // Most threads of this one have no head, and so no scale.
    let one = Heads { dst: Columns, ..keys(Bf16, F8E4M3, &[1, 2, 128]) };
    suite.serve("abreast", one.scaled(PerHead));
}

/// Blocks and groups in heads that are cut: at the ends of a rotated span, or for want of heads.
fn parts_of_heads(suite: &mut Suite) {
    let formats = [
        (Q8_0, Constant),
        (E2M1, Groups(32, U8)),
        (F8E4M3, Groups(384, F32)),
        (I8, Groups(48, F32)),
    ];
    for (n, (to, scales)) in formats.into_iter().enumerate() {
        let partial = Some(nth(&[(64, 32), (128, 64), (48, 8), (96, 48)], n));
        let heads = Heads { partial, ..keys(F16, to, &[45, 1, 384]) }.with_layer(2);
        suite.serve("parts", heads.scaled(scales).with_values(|v| v.scheme = scales.into()));
    }
}

/// OpenLLaMA's heads, StableLM's span, and usual ones that are off alignment by two and four bytes.
pub(in crate::tools::conformance::suite) fn unusual_heads(tokens: u64) -> [Heads; 4] {
    let layer =
        |dtype, width| Heads { rows: Rows::Padded, ..keys(dtype, dtype, &[tokens, 4, width]) };
    let shifted = |heads| Heads { src: Shifted, dst: Shifted, ..heads };
    [
        layer(F16, 100),
        Heads { partial: Some((20, 0)), norm: Norm::Layer, ..layer(Bf16, 80) },
        shifted(layer(Bf16, 128)),
        shifted(Heads { mode: Some(Normal), norm: Norm::Weighted, ..layer(F32, 128) }),
    ]
    .map(|layer| engine(layer, 8))
}
