//! Valid cases of `attend`, each spoiled in one way.

use super::Suite;
use super::attention::{DENSE, attend};
use super::spoil::Spoiler;
use crate::DType::*;
use crate::conformance::generate::{Attention, Mask, Starts};
use crate::conformance::{AttentionSpec, Case};

pub(super) fn add(suite: &mut Suite) {
    let call = attend(F16, 32, [2, 3, 2, 2], 32);
    let (starts, mask) = (Starts::LeftPadding, Mask::HeadBias);
    suite.spoil(Attention { starts, mask, has_sinks: true, ..call.clone() }, PAGED);
    suite.spoil(call.by(DENSE), UNPAGED);
}

impl Case {
    fn numbers(&mut self) -> &mut AttentionSpec {
        self.attention.get_or_insert_default()
    }
}

const PAGED: &[Spoiler] = &[
    ("dtype/queries-in-fp8", |c| c.retype("q", F8E4M3)),
    ("dtype/output-in-blocks", |c| c.retype("out", Q8_0)),
    ("dtype/lse-in-f16", |c| c.retype("lse", F16)),
    ("dtype/float-lengths", |c| c.retype("lengths", F32)),
    ("dtype/mask-of-bytes", |c| c.retype("mask", U8)),
    ("shape/output-of-other-heads", |c| c.resize("out", &[2, 3, 4, 64])),
    ("shape/table-for-other-sequences", |c| c.resize("pages", &[3, 2])),
    ("shape/lengths-for-other-sequences", |c| c.resize("lengths", &[3])),
    ("shape/starts-for-other-tokens", |c| c.resize("starts", &[2, 2])),
    ("shape/short-mask", |c| c.resize("mask", &[1, 1, 4, 31])),
    ("shape/mask-without-heads", |c| c.resize("mask", &[4, 32])),
    ("shape/sinks-for-kv-heads", |c| c.resize("sinks", &[2])),
    ("shape/values-in-other-pages", |c| c.resize("v_cache", &[10, 8, 2, 32])),
    ("parameter/zero-window", |c| c.numbers().window = Some(0)),
    ("parameter/negative-soft-cap", |c| c.numbers().soft_cap = Some(-1.0)),
    ("parameter/infinite-scale", |c| c.numbers().scale = Some(1e39)),
    ("parameter/hadamard-wider-than-a-head", |c| c.set_hadamard("v", 64)),
    ("conflict/pages-and-rows", |c| c.replace("rows", I32, &[2, 32])),
    ("self-overlap/output", |c| c.edit("out", |t| t.strides[1] = 0)),
    ("overlap/output-in-the-keys", |c| c.move_into("out", "k_cache", 0)),
    ("overlap/lse-in-the-output", |c| c.move_into("lse", "out", 0)),
];

const UNPAGED: &[Spoiler] = &[
    ("shape/uneven-groups", |c| c.resize("k_cache", &[2, 32, 3, 32])),
    ("shape/keys-of-another-size", |c| c.resize("k_cache", &[2, 32, 2, 64])),
    ("shape/values-of-other-heads", |c| c.resize("v_cache", &[2, 32, 1, 32])),
    ("shape/caches-for-other-sequences", |c| c.resize("k_cache", &[3, 32, 2, 32])),
    ("limit/wide-values", |c| c.resize("v_cache", &[2, 32, 2, 2049])),
    ("missing/window-without-lengths", |c| {
        c.numbers().window = Some(4);
        c.tensors.remove("lengths");
    }),
];
