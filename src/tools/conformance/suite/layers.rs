//! Cases of `append_kv`.

use super::heads::HEAD_SIZES;
use super::{Suite, nth};
use crate::DType::{self, *};
use crate::RopeMode::{self, *};
use crate::conformance::OpName;
use crate::conformance::generate::Arrangement::*;
use crate::conformance::generate::{
    CACHE_TYPES, FLOATS, Heads, Norm, Rows, Scaling, Sharing, Values,
};

pub(super) fn add(suite: &mut Suite) {
    dtypes(suite);
    shapes(suite);
    caches(suite);
    stages(suite);
}

/// K alone.
pub(super) fn keys(from: DType, to: DType, shape: &[u64]) -> Heads {
    Heads::new(OpName::AppendKv, from, to, shape)
}

/// As an engine calls it: packed QKV, with Q rotated in place.
pub(super) fn engine(keys: Heads, query_heads: u64) -> Heads {
    let mut heads = Heads { in_place: true, ..keys };
    heads.layer.sharing = Sharing::Packed;
    heads.with_layer(query_heads)
}

pub(super) fn paged(mut heads: Heads, page_size: u64) -> Heads {
    heads.layer.page_size = Some(page_size);
    heads
}

pub(super) fn with_keys_out(mut heads: Heads) -> Heads {
    heads.layer.keys_out = true;
    heads
}

fn dtypes(suite: &mut Suite) {
    let kinds = [Rows::Padded, Rows::Faulting, Rows::Valid];
    for (n, to) in CACHE_TYPES.into_iter().enumerate() {
        let heads = Heads { rows: nth(&kinds, n), ..keys(nth(&FLOATS, n + 1), to, &[9, 4, 128]) };
        suite.add("dtype", engine(heads, 16));
        // With no rotation, K's bytes are exact too.
        let ties = Heads { mode: None, values: Values::Ties, ..keys(F32, to, &[33, 2, 64]) };
        suite.add("dtype", ties.with_layer(2).with_values(|v| v.to = nth(&CACHE_TYPES, n + 4)));
        let odd = Heads {
            src: Ragged,
            dst: Shifted,
            rows: nth(&kinds, n + 1),
            ..keys(nth(&FLOATS, n), to, &[2, 4, 1, 32])
        };
        suite.add("dtype", with_keys_out(odd).with_layer(3));
    }
    for out in [F32, F8E4M3, Q8_0] {
        let mut heads = with_keys_out(keys(Bf16, F16, &[5, 2, 64])).with_layer(4);
        heads.layer.out = Some(out);
        suite.add(&format!("out-{out}"), heads);
    }
}

fn shapes(suite: &mut Suite) {
    for (n, width) in HEAD_SIZES.into_iter().enumerate() {
        let (query_heads, heads) = nth(&[(9, 3), (32, 8), (14, 2), (28, 4), (8, 1)], n);
        let half = nth(&FLOATS[1..], n);
        suite.add("size", engine(keys(half, half, &[nth(&[1, 6], n), heads, width]), query_heads));
    }
    for (n, &mode) in RopeMode::ALL.iter().enumerate() {
        let heads = Heads {
            mode: Some(mode),
            scaling: nth(&Scaling::ALL, n + 1),
            ..keys(F32, F32, &[3, 4, 2, 64])
        };
        suite.add("batch", Heads { src: nth(&[Swapped, Dense], n), ..heads }.with_layer(6));
    }
    let text = Heads { mode: Some(Imrope), text: true, ..keys(Bf16, Bf16, &[4, 2, 128]) };
    suite.add("text", engine(text, 4));
    let layer = keys(F16, F16, &[7, 2, 128]);
    suite.add("lanes", layer.clone());
    suite.add(
        "lanes",
        with_keys_out(Heads { in_place: true, rows: Rows::Faulting, ..layer.clone() }),
    );
    suite.add("lanes", with_keys_out(engine(Heads { rows: Rows::Padded, ..layer.clone() }, 4)));
    suite.add("lanes", engine(Heads { mode: None, ..layer.clone() }, 4));
    suite.add("lanes", engine(Heads { partial: Some((32, 0)), ..layer.clone() }, 4));
    suite.add("lanes", layer.clone().with_layer(0));
    let mut no_queries = layer.clone().with_layer(4);
    no_queries.layer.query_heads = None;
    suite.add("lanes", no_queries);
    let mut no_values = layer.with_layer(4);
    no_values.layer.values = None;
    suite.add("lanes", no_values);
    let odd = Heads { partial: Some((4, 0)), src: Shifted, ..keys(F16, F8E5M2, &[13, 3, 5]) };
    suite.add("odd", with_keys_out(engine(odd, 3)));
    suite.add("empty", engine(keys(F16, F16, &[0, 2, 64]), 4));
    suite.add("wide", with_keys_out(engine(keys(F16, Q8_0, &[2, 1, 16_384]), 1)));
    suite.add("long", engine(Heads { rows: Rows::Padded, ..keys(Bf16, Bf16, &[260, 4, 128]) }, 16));
    suite.add("long", engine(paged(keys(F16, Q8_0, &[1100, 2, 64]), 16), 8));
}

fn caches(suite: &mut Suite) {
    for (n, to) in [F16, F8E4M3, Q8_0, Q4_0].into_iter().enumerate() {
        let layer =
            Heads { rows: nth(&[Rows::Faulting, Rows::Padded], n), ..keys(F16, to, &[21, 2, 64]) };
        suite.add("paged", paged(layer.clone(), nth(&[16, 5], n)).with_layer(4));
        suite.add("paged", paged(Heads { dst: Swapped, ..layer.clone() }, 8).with_layer(4));
        let mut joint = engine(paged(layer, 4), 4);
        joint.layer.sharing = Sharing::Joint;
        suite.add("joint", joint);
    }
    for (to, page_size) in [(F16, None), (Bf16, Some(16)), (F8E4M3, Some(3))] {
        let transposed = keys(F32, to, &[19, 2, 64]).with_layer(4);
        suite.add(
            "transposed-v",
            transposed.with_values(|v| (v.dst, v.page_size) = (Columns, page_size)),
        );
    }
    let narrower = Heads { partial: Some((64, 128)), ..keys(Bf16, Bf16, &[5, 4, 192]) };
    suite.add("narrower-v", narrower.with_layer(4).with_values(|v| v.width = 128));
    for to in [Bf16, F8E4M3, Q8_0] {
        let rotary =
            Heads { mode: Some(Normal), scaling: Scaling::Yarn, ..keys(Bf16, to, &[6, 1, 64]) };
        let mut latent =
            rotary.with_layer(16).with_values(|v| (v.width, v.norm) = (512, Norm::Weighted));
        latent.layer.sharing = Sharing::Latent;
        suite.add("latent", latent);
    }
}

fn stages(suite: &mut Suite) {
    let normed = |from, to, shape: &[u64]| Heads { norm: Norm::Weighted, ..keys(from, to, shape) };
    suite.add("norm", engine(normed(Bf16, Bf16, &[7, 8, 128]), 32));
    suite.add("norm", engine(Heads { mode: Some(Imrope), ..normed(F16, Q8_0, &[7, 2, 128]) }, 6));
    suite.add(
        "norm",
        normed(F32, F32, &[5, 2, 256]).with_layer(4).with_values(|v| v.norm = Norm::Unweighted),
    );
    suite.add(
        "norm",
        with_keys_out(Heads { mode: None, ..normed(F32, F32, &[5, 3, 80]) }).with_layer(3),
    );
    suite.add(
        "norm",
        engine(Heads { src: Spaced, dst: Scrambled, ..normed(F32, F16, &[2, 3, 2, 18]) }, 2),
    );
    for (n, (to, size)) in
        [(Q8_0, 128), (Q4_0, 64), (Q5_1, 32), (Iq4Nl, 128), (F32, 256)].into_iter().enumerate()
    {
        let heads = keys(nth(&FLOATS, n + 1), to, &[7, nth(&[4, 3], n), u64::from(size).max(128)]);
        let heads =
            Heads { hadamard: Some(size), norm: nth(&[Norm::None, Norm::Weighted], n), ..heads };
        // llama.cpp transforms V in blocks of 64, whatever it does to K.
        suite.add("hadamard", engine(heads, 12).with_values(|v| v.hadamard = Some(64)));
    }
    let all = Heads { hadamard: Some(32), ..normed(F32, Q4_1, &[2, 5, 2, 96]) };
    suite.add(
        "hadamard",
        with_keys_out(engine(Heads { src: Shifted, dst: Ragged, ..all.clone() }, 2)),
    );
    suite.add("hostile", engine(Heads { values: Values::Hostile, ..all }, 4));
    suite.add(
        "hostile",
        engine(Heads { values: Values::Hostile, ..keys(F16, F16, &[9, 2, 64]) }, 4),
    );
    suite.add(
        "long",
        engine(Heads { hadamard: Some(128), ..normed(Bf16, Q8_0, &[300, 4, 128]) }, 8),
    );
}
