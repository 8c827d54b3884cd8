//! The generated suite, as `kvrope check` runs it.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use kvrope::conformance::{self, Case, Recipe};
use kvrope::{Backend, DType, Device, RopeMode};

use crate::{cli, common, modelled, recipes};

fn passes_on(backend: Backend) {
    let Some(device) = common::open(backend) else { return };
    // Each job opens a device and compiles its own kernels, so a few are enough.
    let (options, tally) = match common::takes_subset(&device) {
        true => ("--jobs 2 --subset", " passed, 0 failed\n".into()),
        false => ("--jobs 4", format!("\n{} passed, 0 failed\n", conformance::suite(0).len())),
    };
    cli::expect(Path::new("."), &format!("--backend {backend} {options}"), 0, &tally);
}

#[test]
fn passes_on_the_reference() {
    passes_on(Backend::Reference);
}

#[test]
fn passes_on_cpu() {
    passes_on(Backend::Cpu);
}

#[test]
fn passes_on_cuda() {
    passes_on(Backend::Cuda);
}

#[test]
fn passes_on_sycl() {
    passes_on(Backend::Sycl);
}

#[test]
fn passes_on_wgpu() {
    passes_on(Backend::Wgpu);
}

/// Each kernel family, beside each operation, entry point, dtype, mode and stage that it meets.
fn meetings<'a>(cases: impl IntoIterator<Item = &'a Case>, device: &Device) -> BTreeSet<String> {
    let mut met = BTreeSet::new();
    for case in cases {
        let mut parts = vec![case.op.to_string(), case.usual_launch().to_string()];
        parts.extend(case.tensors.values().map(|tensor| tensor.dtype.to_string()));
        parts.extend(case.rope.iter().filter_map(|rope| rope.mode).map(|mode| mode.to_string()));
        parts.extend(case.norm_eps.keys().map(|_| "norm".into()));
        parts.extend(case.hadamard.keys().map(|_| "hadamard".into()));
        for kernel in case.kernels(device).unwrap_or_default() {
            let family = kernel.split(' ').next().unwrap();
            met.extend(parts.iter().map(|part| format!("{family} {part}")));
        }
    }
    met
}

#[test]
fn the_subset_is_small_and_gives_each_family_all_that_the_suite_does() {
    let whole = Vec::from_iter(conformance::suite(0).iter().map(Recipe::draft));
    for device in common::devices().iter().filter(|device| !common::is_on_host(device)) {
        let mut subset = Vec::from_iter(&whole);
        conformance::keep_subset(&mut subset, device, |case| Some(Cow::Borrowed(case)));
        let launched = subset.iter().filter(|case| case.expect.refused.is_none()).count();
        assert!(launched < whole.len() / 4, "{launched} cases on {device:?}");
        let wanted = meetings(&whole, device);
        assert!(wanted.contains("heads q4_0") && wanted.contains("copy bound"), "{wanted:?}");
        assert_eq!(meetings(subset, device), wanted, "{device:?}");
    }
}

#[test]
fn names_are_distinct() {
    let mut names = HashSet::new();
    for recipe in conformance::suite(0).iter().chain(&conformance::large_suite(0)) {
        assert!(names.insert(recipe.name().to_owned()), "{} is there twice", recipe.name());
    }
}

#[test]
fn a_seed_decides_the_cases() {
    let last = |seed| modelled(conformance::suite(seed).last().unwrap());
    assert_eq!(last(7), last(7));
    assert_ne!(last(7).buffers, last(8).buffers);
}

#[test]
fn every_operation_meets_every_cache_type_and_mode() {
    let mentions = |op: &str, word: String| recipes(op).iter().any(|r| r.name().contains(&word));
    for op in [
        "cpy/",
        "set_rows/",
        "rope_set_rows/",
        "append_kv/",
        "shift/",
        "read_kv/",
        "attend/",
        "move_kv/",
    ] {
        for dtype in DType::ALL.iter().filter(|dtype| dtype.is_cache_type()) {
            assert!(mentions(op, format!("-{dtype}-")), "{op} never meets {dtype}");
        }
    }
    for op in ["rope/", "rope_set_rows/", "append_kv/", "shift/", "read_kv/"] {
        for mode in RopeMode::ALL {
            assert!(mentions(op, format!("-{mode}")), "{op} never runs in {mode} mode");
        }
    }
}
