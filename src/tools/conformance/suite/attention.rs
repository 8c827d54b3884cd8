//! Cases of `attend`. A shape is `[B, T, Hk, Hq / Hk]`.

use super::serving::preset_caches;
use super::{Suite, nth};
use crate::DType::{self, *};
use crate::Preset;
use crate::conformance::Recipe;
use crate::conformance::generate::Addressing::{self, Pages};
use crate::conformance::generate::Arrangement::{self, *};
use crate::conformance::generate::Lengths::{self, Degenerate, Excessive};
use crate::conformance::generate::Mask::{FullBias, HeadBias, HiddenRuns};
use crate::conformance::generate::Rows::{Faulting, Padded};
use crate::conformance::generate::Scales::{self, Constant, Groups, One, PerHead};
use crate::conformance::generate::Starts::{EachToken, LeftPadding, Outlying};
use crate::conformance::generate::{AttendedCache, Attention, FLOATS};

const RANDOM_CASES: u64 = 8;
pub(super) const DENSE: Addressing = Addressing::Dense;
pub(super) const LISTED: Addressing = Addressing::Rows(None);

pub(super) fn add(suite: &mut Suite) {
    formats(suite);
    heads(suite);
    pages(suite);
    odd_layouts(suite);
    hiding(suite);
    scores(suite);
    ranges(suite);
    faults(suite);
    sizes(suite);
    let seed = suite.seed;
    suite.recipes.extend((0..RANDOM_CASES).map(|index| Recipe::random_attention(index, seed)));
}

pub(super) fn cache(dtype: DType, width: u64) -> AttendedCache {
    AttendedCache::new(dtype, Constant, width)
}

pub(super) fn attend(dtype: DType, width: u64, shape: [u64; 4], entries: u64) -> Attention {
    Attention::new(shape, entries, cache(dtype, width))
}

/// DeepSeek's: V is the first 512 of each key's 576.
pub(super) fn latent(dtype: DType, shape: [u64; 4], entries: u64) -> Attention {
    let call = attend(dtype, 576, shape, entries);
    Attention { v: cache(dtype, 512), is_latent: true, scale: Some(0.072), ..call }
}

impl Attention {
    pub(super) fn by(self, addressing: Addressing) -> Self {
        Self { addressing, ..self }
    }

    pub(super) fn in_floats(self, dtype: DType) -> Self {
        Self { q: (dtype, self.q.1), out: (dtype, self.out.1), ..self }
    }

    /// As llama.cpp calls it: dense caches, and a mask alone.
    pub(super) fn masked(self) -> Self {
        Self { lengths: Lengths::None, mask: HiddenRuns, has_lse: false, ..self.by(DENSE) }
    }

    fn arranged(mut self, k: Arrangement, v: Arrangement) -> Self {
        (self.k.arrangement, self.v.arrangement) = (k, v);
        self
    }

    fn transformed(mut self, k: Option<u32>, v: Option<u32>) -> Self {
        (self.k.hadamard, self.v.hadamard) = (k, v);
        self
    }
}

fn formats(suite: &mut Suite) {
    let plain = DType::ALL.iter().filter(|dtype| dtype.is_cache_type()).map(|&d| (d, Constant));
    let scaled: [(DType, Scales); 6] = [
        (F8E4M3, PerHead),
        (I8, One),
        (F8E4M3, Groups(64, F32)),
        (I8, Groups(32, F32)),
        (F8E5M2, Groups(16, U8)),
        (E2M1, Groups(16, F8E4M3)),
    ];
    for (n, (dtype, scales)) in plain.chain(scaled).enumerate() {
        let shape = nth(&[[2, 1, 2, 4], [1, 1, 8, 4], [2, 2, 1, 4], [3, 1, 4, 2]], n);
        let call = Attention::new(shape, 71, AttendedCache::new(dtype, scales, 128));
        let call = call.by(nth(&[Pages(16), DENSE, Pages(16), DENSE, LISTED], n));
        suite.add("format", Attention { has_lse: n % 2 == 0, ..call.in_floats(nth(&FLOATS, n)) });
    }
    for (n, &preset) in Preset::ALL.iter().enumerate() {
        let (heads, [k, v]) = preset_caches(preset);
        let call = Attention { v, ..Attention::new([2, 1 + n as u64 % 2, heads, 4], 70, k) };
        suite.add("preset", call.in_floats(nth(&[Bf16, F16, F32], n)));
    }
    for (n, (k, v)) in
        [(Q8_0, Q4_0), (F16, Q5_1), (Q4_1, Bf16), (Iq4Nl, F32)].into_iter().enumerate()
    {
        let call = attend(k, nth(&[128, 64], n), [2, 1, 2, 4], 90).by(nth(&[DENSE, Pages(16)], n));
        suite.add("apart", Attention { v: cache(v, call.k.width), ..call });
    }
}

fn heads(suite: &mut Suite) {
    for (n, (dtype, width, shape)) in [
        (F16, 64, [2, 1, 8, 1]),
        (Q8_0, 64, [2, 1, 1, 16]),
        (Q4_0, 64, [2, 3, 3, 3]),
        (Q5_0, 64, [1, 16, 2, 7]),
        (Bf16, 80, [2, 1, 4, 1]),
        (F16, 96, [2, 2, 2, 6]),
        (Q8_0, 96, [2, 1, 4, 5]),
        (Q4_0, 128, [2, 1, 1, 8]),
        (Q8_0, 128, [1, 4, 8, 4]),
        (Bf16, 128, [2, 8, 1, 12]),
        (F16, 256, [2, 1, 2, 2]),
        (Q4_0, 256, [2, 5, 1, 4]),
        (F8E4M3, 256, [2, 1, 4, 8]),
        (Q8_0, 512, [2, 1, 1, 8]),
        (F16, 64, [1, 1, 1, 71]),
    ]
    .into_iter()
    .enumerate()
    {
        let call = attend(dtype, width, shape, nth(&[67, 40, 49], n));
        suite.add("heads", call.by(nth(&[Pages(16), DENSE], n)).in_floats(nth(&FLOATS, n / 2)));
    }
    for dtype in [Bf16, Q8_0] {
        suite.add(
            "heads",
            Attention { v: cache(dtype, 128), ..attend(dtype, 192, [2, 1, 2, 8], 45) },
        );
    }
    suite.add("latent", latent(Bf16, [2, 1, 1, 16], 70).in_floats(Bf16));
    suite.add("latent", latent(Q8_0, [1, 2, 1, 16], 64).masked());
    let mut listed = latent(F8E4M3, [2, 1, 1, 20], 40).by(LISTED);
    listed.k.scheme = Groups(64, F32).into();
    suite.add("latent", Attention { rows: Padded, ..listed });
}

fn pages(suite: &mut Suite) {
    let call = |dtype, page_size| attend(dtype, 128, [3, 1, 2, 4], 83).by(Pages(page_size));
    suite.add("pages", call(F16, 1));
    suite.add("pages", Attention { rows: Padded, ..call(Q8_0, 4) });
    suite.add("pages", call(Q4_0, 7));
    suite.add("pages", call(Q8_0, 48).arranged(Pitched, Pitched));
    suite.add("head-major", call(Bf16, 16).arranged(Swapped, Swapped));
    suite.add("head-major", call(Q4_0, 1).by(DENSE).arranged(Swapped, Swapped));
    suite.add("key-pages", call(F16, 16).arranged(Runs(8), Columns));
    suite.add("key-pages", call(F8E4M3, 32).arranged(Runs(16), Columns));
    suite.add("transposed-v", call(F16, 1).masked().arranged(Dense, Columns));
    let listed = call(Q8_0, 1).by(Addressing::Rows(Some(5))).arranged(Swapped, Dense);
    suite.add("listed", Attention { rows: Padded, lengths: Lengths::None, ..listed });
}

fn odd_layouts(suite: &mut Suite) {
    for (n, (dtype, widths, k, v)) in [
        (F16, [128, 128], Shifted, Shifted),
        (Q8_0, [64, 32], Ragged, Scrambled),
        (F32, [1, 3], Spaced, Transposed),
        (F8E5M2, [7, 33], Ragged, Shifted),
        (Bf16, [100, 20], Scrambled, Broadcast),
        (Q5_1, [2048, 1056], Dense, Shifted),
    ]
    .into_iter()
    .enumerate()
    {
        let shape = if widths[0] > 128 { [1, 2, 1, 2] } else { [2, 3, 3, 2] };
        let call = Attention { v: cache(dtype, widths[1]), ..attend(dtype, widths[0], shape, 23) };
        let q = (nth(&FLOATS, n), nth(&[Shifted, Spaced, Broadcast, Scrambled], n));
        let out = (nth(&FLOATS, n + 1), nth(&[Shifted, Transposed, Ragged], n));
        let call = call.by(nth(&[Pages(3), DENSE, LISTED], n)).arranged(k, v);
        suite.add("layout", Attention { q, out, ..call });
    }
    // Odd queries and outputs, beside caches that a tuned kernel takes.
    let call = attend(Q8_0, 128, [2, 3, 2, 4], 40);
    suite.add("layout", Attention { q: (Bf16, Ragged), out: (F16, Swapped), ..call });
}

fn hiding(suite: &mut Suite) {
    let call = |dtype| attend(dtype, 128, [2, 4, 1, 4], 150);
    let window = |size, call| Attention { window: Some(size), ..call };
    suite.add("window", window(1, call(F16)));
    suite.add("window", window(37, call(Q4_0)));
    suite.add("window", window((1 << 32) + 2, call(Q8_0).by(DENSE)));
    suite.add("starts", Attention { starts: LeftPadding, ..call(Q8_0).by(DENSE) });
    suite.add("starts", Attention { starts: EachToken, lengths: Lengths::None, ..call(F16) });
    suite.add("starts", Attention { starts: Outlying, ..call(Q4_0) });
    for dtype in [F16, Q8_0] {
        let drafts = attend(dtype, 128, [2, 16, 1, 4], 90);
        suite.add("holes", window(2, Attention { starts: EachToken, ..drafts }));
    }
    let short = Attention { lengths: Degenerate, ..attend(Q8_0, 128, [4, 4, 1, 4], 40) };
    suite.add("lengths", short.clone());
    suite.add("lengths", Attention { has_sinks: true, ..short.by(DENSE) });
    suite.add("mask", attend(Q4_0, 128, [1, 1, 2, 4], 1024).masked());
    suite.add("mask", attend(F16, 64, [2, 3, 2, 2], 256).masked());
    suite.add("mask", Attention { has_lse: true, ..attend(Q8_0, 128, [1, 3, 1, 4], 701).masked() });
    suite.add("mask", Attention { mask: HeadBias, ..call(F16) });
    suite.add("mask", Attention { mask: FullBias, soft_cap: Some(4.0), ..call(Q4_0) });
    let all = Attention { starts: EachToken, mask: HiddenRuns, has_sinks: true, ..call(F32) };
    suite.add("mask", window(99, Attention { rows: Padded, soft_cap: Some(5.0), ..all }));
}

fn scores(suite: &mut Suite) {
    let call = |dtype, width| attend(dtype, width, [2, 2, 2, 4], 70);
    suite.add("sinks", Attention { has_sinks: true, window: Some(20), ..call(Bf16, 64) });
    suite.add("soft-cap", Attention { soft_cap: Some(50.0), sharpness: 4.0, ..call(F16, 256) });
    suite.add("soft-cap", Attention { soft_cap: Some(1.5), scale: Some(-0.3), ..call(Q8_0, 128) });
    // The running maximum keeps rising, by far more than an f16 spans.
    suite.add("sharp", Attention { sharpness: 5.0, ..attend(Q8_0, 128, [2, 1, 1, 8], 600) });
    suite.add("sharp", Attention { sharpness: 60.0, has_sinks: true, ..call(F32, 64) });
    suite.add("hadamard", call(Q4_0, 128).transformed(Some(128), Some(128)));
    suite.add("hadamard", call(Q8_0, 128).masked().transformed(Some(128), Some(64)));
    suite.add("hadamard", call(F16, 96).transformed(Some(32), None).in_floats(F16));
    suite.add("hadamard", call(E2M1, 256).transformed(None, Some(256)));
}

/// Values that an f16 can't hold, and queries that make up for them.
fn ranges(suite: &mut Suite) {
    for (n, (dtype, scales, [k, v])) in [
        (Bf16, Constant, [1e7, 1e-9]),
        (F32, Constant, [1e-9, 1e7]),
        (F16, Constant, [4e4, 2e-6]),
        (Q8_0, Constant, [4e6, 4e6]),
        (Q4_0, Constant, [2e-6, 2e5]),
        (F8E4M3, Constant, [1e-9, 1e7]),
        (I8, Groups(128, F32), [1e7, 1e-9]),
        (E2M1, Groups(32, U8), [1e-9, 1e7]),
    ]
    .into_iter()
    .enumerate()
    {
        let mut call = Attention::new([2, 1, 2, 4], 70, AttendedCache::new(dtype, scales, 128));
        (call.k.magnitude, call.v.magnitude) = (k, v);
        suite.add("range", call.in_floats(nth(&[F32, F32, Bf16], n)));
    }
    // An unlikely entry can outweigh all the others.
    for (dtype, scales) in [(Bf16, Constant), (F8E4M3, Groups(32, U8))] {
        let mut call = Attention::new([3, 1, 2, 4], 40, AttendedCache::new(dtype, scales, 128));
        (call.v.magnitude, call.v.octaves) = (1e7, 50);
        suite.add("range", Attention { sharpness: 2.0, ..call });
    }
}

fn faults(suite: &mut Suite) {
    let call = |dtype| attend(dtype, 128, [3, 2, 2, 4], 100);
    suite.add("fault", Attention { rows: Faulting, ..call(Q8_0) });
    suite.add("fault", Attention { rows: Faulting, mask: HiddenRuns, ..call(F16).by(LISTED) });
    suite.add("fault", Attention { lengths: Excessive, ..call(Q8_0) });
    suite.add("fault", Attention { lengths: Excessive, window: Some(9), ..call(F16).by(DENSE) });
}

fn sizes(suite: &mut Suite) {
    for shape in [[0, 1, 2, 4], [2, 0, 2, 4], [2, 1, 2, 0]] {
        suite.add("empty", attend(F16, 128, shape, 20));
    }
    suite.add("empty", attend(F16, 128, [2, 1, 2, 4], 0));
    suite.add(
        "empty",
        Attention { has_sinks: true, ..attend(Q8_0, 128, [2, 1, 2, 4], 0).by(DENSE) },
    );
    let whole = |call: Attention| Attention { lengths: Lengths::None, ..call.by(DENSE) };
    suite.add("short", whole(attend(Q4_0, 128, [1, 1, 8, 4], 1)));
    suite.add("long", whole(attend(F16, 64, [1, 1, 1, 4], 2049)));
    let sharing = |most_indices, call| Attention { most_indices, ..call };
    suite.add("long", sharing(53, attend(Q4_0, 128, [1, 1, 1, 4], 4099)));
    suite.add("long", sharing(29, attend(Q8_0, 128, [3, 1, 2, 2], 1500)));
    suite.add("many", sharing(29, attend(Q8_0, 64, [150, 1, 1, 2], 35)));
    suite.add("prompt", attend(F16, 64, [1, 45, 1, 3], 50));
}
