//! Every preset in its own pages: written, read back, shifted and moved.

use crate::DType::{self, *};
use crate::Preset::{self, *};
use crate::RopeMode::{Neox, Normal};
use crate::conformance::generate::Arrangement::Dense;
use crate::conformance::generate::Rows::{Faulting, Padded, Valid};
use crate::conformance::generate::{
    AttendedCache, Cpy, FLOATS, Heads, Move, Norm, Read, Scales, Scheme, Values,
};
use crate::conformance::suite::heads::shift;
use crate::conformance::suite::layers::{engine, keys, paged};
use crate::conformance::suite::paged::lane;
use crate::conformance::suite::{Suite, nth};

/// The elements of DeepSeek's entry that are rotated, and stay in bf16.
const ROTARY: u64 = 64;

/// A preset's scheme, its number of heads, and the width of a head's codes.
fn geometry(preset: Preset) -> (Scheme, u64, u64) {
    let (heads, head_size) = match preset {
        DeepSeekV32 => (1, 576),
        DeepSeekV4 => (1, 512),
        DeepSeekIndexer => (1, 128),
        NvFp4 => (4, 64),
        _ => (2, 128),
    };
    let width = if is_latent(preset) { head_size - ROTARY } else { head_size };
    (Scales::Preset(preset, head_size).into(), heads, width)
}

fn is_latent(preset: Preset) -> bool {
    matches!(preset, DeepSeekV32 | DeepSeekV4)
}

/// A layer's write, as the preset's models make it.
pub(in crate::tools::conformance::suite) fn preset_layer(
    preset: Preset,
    from: DType,
    tokens: u64,
) -> Heads {
    let (scheme, heads, width) = geometry(preset);
    let k = |to, width| paged(keys(from, to, &[tokens, heads, width]), 16).scaled(scheme);
    match preset {
        DeepSeekIndexer => Heads { partial: Some((64, 0)), ..k(preset.codes(), width) },
        _ if is_latent(preset) => Heads { mode: Some(Normal), ..k(Bf16, ROTARY) }
            .with_layer(4)
            .with_values(|v| (v.to, v.width) = (preset.codes(), width)),
        _ => engine(k(preset.codes(), width), 4 * heads),
    }
}

pub(in crate::tools::conformance::suite) fn preset_read(
    preset: Preset,
    to: DType,
    tokens: &[u64],
) -> Read {
    let (scheme, heads, width) = geometry(preset);
    let lane = |from, width| lane(from, to, width).scaled(scheme, Scheme::default());
    let coded = lane(preset.codes(), width);
    let k = if is_latent(preset) { lane(Bf16, ROTARY) } else { coded };
    Read::by_pages(
        16,
        &[tokens, &[heads]].concat(),
        k,
        (preset != DeepSeekIndexer).then_some(coded),
    )
}

/// A preset's number of heads, and its two caches.
pub(in crate::tools::conformance::suite) fn preset_caches(
    preset: Preset,
) -> (u64, [AttendedCache; 2]) {
    let (scheme, heads, width) = geometry(preset);
    let coded = AttendedCache::new(preset.codes(), scheme, width);
    let k = if is_latent(preset) { AttendedCache::new(Bf16, scheme, ROTARY) } else { coded };
    (heads, [k, coded])
}

pub(super) fn add(suite: &mut Suite) {
    for (n, &preset) in Preset::ALL.iter().enumerate() {
        let ((scheme, heads, width), codes) = (geometry(preset), preset.codes());
        let rows = nth(&[Padded, Faulting, Valid], n);
        // Under a power of two, even 16 bits can lie on a tie.
        let from = if matches!(preset, Fp8PerHead | Int8PerHead | NvFp4) { F32 } else { Bf16 };
        suite.serve(
            "preset",
            Heads { values: Values::Ties, rows, ..preset_layer(preset, from, 27) },
        );

        let read = preset_read(preset, nth(&[Bf16, F16, F32], n), &[2, 19]);
        suite.serve("preset", Read { rows, mode: (n % 3 == 2).then_some(Neox), ..read });

        let shape = [3, 5, heads, width];
        let decode = Cpy::new(codes, nth(&FLOATS, n), &shape);
        suite.serve("preset", Cpy { schemes: [scheme, Scheme::default()], ..decode });

        let partial = (n % 2 == 0).then_some((32, width as u32 - 32));
        let listed = (n % 3 == 1).then_some(9);
        let shift = Heads {
            partial,
            listed,
            mode: Some(nth(&[Neox, Normal], n / 2)),
            ..shift(codes, &shape)
        };
        suite.serve("preset", shift.scaled(scheme));

        let within =
            Move { scheme, rows, in_order: n % 3 == 0, ..Move::pages(4, codes, [7, heads, width]) };
        let dst = (n % 4 > 1).then_some((Dense, Some(4)));
        suite.serve("preset", Move { by_pages: n % 2 == 1, dst, ..within });
    }
    // The engines' own layers, which round to the model's dtype before they quantise.
    let rounded = |preset| {
        let layer = preset_layer(preset, Bf16, 9);
        let scheme = layer.scheme.rounding(Bf16);
        layer.scaled(scheme).with_values(|v| v.scheme = scheme)
    };
    suite.serve("engine", Heads { norm: Norm::Weighted, ..rounded(Fp8PerHead) });
    suite.serve(
        "engine",
        Heads { norm: Norm::Layer, hadamard: Some(128), ..rounded(DeepSeekIndexer) },
    );
    let latent =
        Heads { in_place: true, ..rounded(DeepSeekV32) }.with_values(|v| v.norm = Norm::Weighted);
    suite.serve("engine", latent.changing_layer(|layer| layer.query_prefix = Some(128)));
    let unrotated = Heads { mode: None, partial: None, ..preset_layer(DeepSeekIndexer, F32, 61) };
    suite.serve("engine", Heads { values: Values::Ties, ..unrotated });
}
