//! The generated suite, as `kvrope check` runs it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use kvrope::conformance::{self, Recipe};
use kvrope::{Backend, DType, Device, RopeMode};
use pollster::block_on;

use crate::{common, modelled, recipes};

/// Drivers limit how many devices a process may open.
const MAX_THREADS: usize = 4;

fn passes_on(backend: Backend) {
    let Some(device) = common::open(backend) else { return };
    let suite = conformance::suite(0);
    let next = AtomicUsize::new(0);
    // A device for each thread, because a device has one row fault.
    let work = || {
        let own = Device::open_listed(device.info()).expect("the device opens again");
        let failure = |recipe: &Recipe| {
            block_on(recipe.check(&own)).err().map(|why| format!("{}: {why}", recipe.name()))
        };
        let share = std::iter::from_fn(|| suite.get(next.fetch_add(1, Relaxed)));
        share.filter_map(failure).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let failures: Vec<String> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(
        failures.is_empty(),
        "{} failed on {backend}:\n{}",
        failures.len(),
        failures.join("\n")
    );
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
    let is_index = |dtype: &&DType| matches!(dtype, DType::I32 | DType::U32 | DType::I64);
    let mentions = |op: &str, word: String| recipes(op).iter().any(|r| r.name().contains(&word));
    for op in ["cpy/", "set_rows/", "rope_set_rows/", "append_kv/", "shift/"] {
        for dtype in DType::ALL.iter().filter(|dtype| !is_index(dtype)) {
            assert!(mentions(op, format!("-{dtype}-")), "{op} never writes {dtype}");
        }
    }
    for op in ["rope/", "rope_set_rows/", "append_kv/", "shift/"] {
        for mode in RopeMode::ALL {
            assert!(mentions(op, format!("-{mode}")), "{op} never runs in {mode} mode");
        }
    }
}
