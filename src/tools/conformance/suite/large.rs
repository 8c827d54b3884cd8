//! Cases too slow for every run, though small enough to be compared whole.

use super::Suite;
use super::attention::{DENSE, LISTED, attend, latent};
use super::heads::{rope, scatter, shift};
use super::layers::paged;
use super::layers::{engine, keys};
use super::paged::{attention, lane};
use super::serving::{preset_layer, preset_read, unusual_heads};
use crate::DType::*;
use crate::Preset;
use crate::RopeMode::{Mrope, Neox, Normal};
use crate::conformance::generate::Arrangement::*;
use crate::conformance::generate::{
    Attention, Base, Cpy, Heads, Lengths, Move, Norm, Read, Rows, Scales, Scheme, Set, SetRows,
    Slots, Table, Values,
};

/// More than the 65,535 that a grid's axis is sure to hold.
const MANY: u64 = 70_000;

pub(super) fn add(suite: &mut Suite) {
    prompts(suite);
    grids(suite);
    reads_and_moves(suite);
    serving(suite);
    long_attention(suite);
}

/// Sizes at which a thread takes several heads or vectors.
fn prompts(suite: &mut Suite) {
    let padded = |heads| Heads { rows: Rows::Padded, ..heads };
    suite.add("prompt", engine(padded(keys(Bf16, Bf16, &[4099, 8, 128])), 32));
    suite.add(
        "prompt",
        engine(Heads { norm: Norm::Weighted, ..keys(F16, F8E4M3, &[3001, 4, 128]) }, 28),
    );
    suite.add(
        "prompt",
        engine(Heads { hadamard: Some(128), ..keys(F16, Q8_0, &[2049, 8, 128]) }, 32),
    );
    suite
        .add("prompt", engine(Heads { mode: Some(Normal), ..keys(F32, Q4_0, &[8191, 2, 64]) }, 14));
    suite.add("prompt", Heads { mode: Some(Mrope), ..rope(F16, F16, &[2, 2050, 16, 128]) });
    suite.add("prompt", padded(scatter(F32, F16, &[8193, 8, 128])));
    suite.add("prompt", Heads { hadamard: Some(64), ..shift(Q8_0, &[512, 16, 8, 128]) });
    suite.add("prompt", SetRows { values: Values::Ties, ..SetRows::new(F32, Q5_1, &[8193, 1024]) });
    suite.add("prompt", Cpy { src: Swapped, ..Cpy::new(F32, F16, &[8193, 8, 128]) });
    suite.add("prompt", Cpy { src: Transposed, ..Cpy::new(F16, F16, &[4104, 2056]) });
    suite.add("prompt", Set::new(F16, &[9, 4099, 512], &[8, 4001, 384], Base::Copy(Dense)));
}

fn grids(suite: &mut Suite) {
    for shape in [&[524_281, 2, 2][..], &[2_097_121, 2], &[2, 2_097_121], &[MANY, 17, 9]] {
        suite.add("grid", Cpy { src: Transposed, ..Cpy::new(F32, F32, shape) });
        suite.add("grid", Cpy { dst: Transposed, ..Cpy::new(F32, F16, shape) });
    }
    suite.add("grid", Cpy { hadamard: Some(32), ..Cpy::new(F16, Q8_0, &[MANY, 32]) });
    suite.add("grid", Set::new(F32, &[MANY, 2, 8], &[MANY, 1, 3], Base::Copy(Dense)));
    suite.add("grid", SetRows::new(F32, F16, &[5_000_000, 1]));
    suite.add(
        "grid",
        SetRows { row_batches: vec![MANY], ..SetRows::new(F32, Q8_0, &[MANY, 1, 32]) },
    );
    suite.add("grid", SetRows::new(F16, F16, &[MANY, 1, 2, 8]));
    for shape in [&[MANY, 1, 32][..], &[MANY, 1, 1, 32], &[1, MANY, 32]] {
        for src in [Dense, Shifted] {
            suite.add("grid", Heads { src, ..rope(F16, F16, shape) });
            suite.add("grid", Heads { src, norm: Norm::Weighted, ..scatter(F32, Q4_0, shape) });
            suite.add("grid", engine(Heads { src, ..keys(F16, F16, shape) }, 2));
            suite.add("grid", Heads { src, ..shift(F16, shape) });
        }
    }
    suite.add("grid", engine(Heads { norm: Norm::Weighted, ..keys(F32, F16, &[67, 2, 8192]) }, 4));
}

fn reads_and_moves(suite: &mut Suite) {
    let padded = |read| Read { rows: Rows::Padded, ..read };
    suite.add("prompt", padded(attention(&[3, 1367, 8], lane(Q4_0, F16, 128))));
    suite.add("prompt", attention(&[4099, 8], lane(Q8_0, Q8_0, 128)));
    // Quantising takes two chunks a thread, and then four, only at these sizes.
    for tokens in [601, 4301] {
        suite.add("prompt", attention(&[tokens, 8], lane(F16, Q8_0, 128)));
    }
    let sliding = attention(&[2049, 8], lane(Q8_0, Bf16, 128).transformed(128));
    suite.add("prompt", Read { mode: Some(Neox), ..padded(sliding) });
    suite.add("prompt", Move { rows: Rows::Faulting, ..Move::slots(Q8_0, [4099, 16, 128]) });
    suite.add("prompt", Move::pages(16, F16, [257, 8, 128]));
    // These two take more than the scratch holds, and so go by slices.
    suite.add("prompt", Move { rows: Rows::Padded, ..Move::slots(Q8_0, [4099, 70, 128]) });
    suite.add("prompt", Heads { listed: Some(1030), ..shift(F32, &[1100, 70, 128]) });
    suite.add("prompt", Heads { listed: Some(4099), ..shift(Q8_0, &[512, 16, 8, 128]) });

    for shape in [&[MANY, 1][..], &[1, MANY]] {
        for src in [Dense, Shifted] {
            let k = lane(Q8_0, F16, 32).arranged(src, Dense);
            suite.add("grid", padded(Read::by_rows(shape, k, None)));
        }
    }
    let sequences = Read::by_pages(2, &[MANY, 1, 1], lane(F16, F32, 32), None);
    suite.add("grid", Read { slots: 16, mode: Some(Neox), ..sequences });
    suite.add("grid", attention(&[MANY, 1], lane(F16, F16, 8)));
    suite.add("grid", Heads { listed: Some(MANY), ..shift(F16, &[MANY + 9, 1, 32]) });
    for in_order in [false, true] {
        suite.add("grid", Move { in_order, rows: Rows::Padded, ..Move::slots(F16, [MANY, 1, 8]) });
        suite.add("grid", Move { in_order, ..Move::pages(2, F8E4M3, [MANY, 1, 3]) });
        suite.add("grid", Move { in_order, ..Move::slots(Q4_0, [3, MANY, 32]) });
    }
}

fn serving(suite: &mut Suite) {
    for &preset in Preset::ALL {
        suite.add(
            "serving/prompt",
            Heads { rows: Rows::Padded, ..preset_layer(preset, Bf16, 8191) },
        );
        suite.add("serving/prompt", preset_read(preset, Bf16, &[3, 2731]));
    }
    unusual_heads(4099).into_iter().for_each(|layer| suite.add("serving/prompt", layer));
    let transposed = keys(F32, F16, &[4099, 8, 128]).with_layer(8).with_values(|v| v.dst = Columns);
    suite.add("serving/prompt", transposed.changing_layer(|layer| layer.slots = Slots::From(3)));
    let table = Some(Table { dtype: Bf16, arrangement: Dense, is_exceeded: false });
    let vllm =
        Heads { table, norm: Norm::Offset, ..paged(keys(Bf16, F8E4M3, &[4099, 8, 128]), 16) };
    let vllm = engine(vllm.scaled(Scheme::from(Scales::PerHead).dividing().rounding(Bf16)), 32);
    suite.add("serving/prompt", vllm.changing_layer(|layer| layer.has_fewer_rows = true));
    let runs = Heads { dst: Runs(8), ..paged(keys(F16, F16, &[4099, 8, 128]), 32) };
    suite.add("serving/prompt", engine(runs, 16).with_values(|v| v.dst = Columns));

    let scheme = Scales::Groups(16, U8).into();
    for shape in [&[MANY, 1, 32][..], &[MANY, 1, 1, 32], &[1, MANY, 32]] {
        for src in [Dense, Shifted] {
            suite.add("serving/grid", Heads { src, scheme, ..scatter(F32, E2M1, shape) });
        }
    }
    suite.add("serving/grid", Heads { scheme, ..shift(I8, &[MANY, 1, 32]) });
    suite
        .add("serving/grid", Move { scheme, rows: Rows::Padded, ..Move::slots(I8, [MANY, 1, 16]) });
}

/// Long sequences share their pages, which keeps these small.
fn long_attention(suite: &mut Suite) {
    let sharing = |call| Attention { most_indices: 509, ..call };
    for dtype in [F16, Q8_0, Q4_0] {
        suite.add("sequence", sharing(attend(dtype, 128, [1, 1, 1, 4], 131_101)));
    }
    suite.add("sequence", sharing(attend(F32, 64, [1, 1, 1, 1], 300_007).by(LISTED)));
    suite.add("sequence", sharing(attend(F8E4M3, 128, [24, 1, 2, 4], 4099)));
    suite.add("sequence", sharing(attend(Bf16, 128, [2, 4, 2, 4], 9001).in_floats(Bf16)));
    let window = Some(4096);
    suite.add("sequence", sharing(Attention { window, ..attend(Q8_0, 64, [5, 2, 2, 8], 100_003) }));
    suite.add("sequence", attend(Q4_0, 128, [1, 2, 2, 4], 32_768).masked());
    suite.add("sequence", sharing(latent(Bf16, [2, 1, 1, 16], 8191)));
    suite.add("prompt", attend(Q8_0, 64, [1, 601, 2, 2], 640));

    suite.add("grid", sharing(attend(Q8_0, 64, [MANY, 1, 1, 1], 5)));
    for shape in [[1, MANY, 1, 1], [1, 1, MANY, 1], [1, 1, 1, MANY]] {
        suite.add(
            "grid",
            Attention { lengths: Lengths::None, ..attend(F16, 32, shape, 3).by(DENSE) },
        );
    }
}
