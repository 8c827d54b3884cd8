//! What the test binaries share.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod remedied;

use std::fmt::Display;
use std::io::Write;

use kvrope::{Backend, Device, Error};

/// A fresh device of `backend`, or `None`, said aloud, if this machine or build has none.
///
/// Panics instead if `KVROPE_REQUIRE` names the back end.
pub fn open(backend: Backend) -> Option<Device> {
    match Device::open(backend) {
        Ok(device) => Some(device),
        Err(error @ Error::Unavailable { .. }) => {
            skip(backend, &error.to_string());
            None
        }
        Err(error) => panic!("{backend} is there, but doesn't open: {error}"),
    }
}

/// A fresh device of every available back end. The reference is the last.
pub fn devices() -> Vec<Device> {
    Backend::ALL.iter().copied().filter_map(open).collect()
}

/// Whether `device` is the CPU back end or the reference, which compile nothing.
pub fn is_on_host(device: &Device) -> bool {
    matches!(device.backend(), Backend::Cpu | Backend::Reference)
}

/// Whether to give `device` only a subset of the suite: one that compiles its kernels for the
/// processor takes many minutes over the whole. `KVROPE_WHOLE` asks for that all the same.
pub fn takes_subset(device: &Device) -> bool {
    let is_emulated = !device.info().kind().is_gpu() && !is_on_host(device);
    is_emulated && std::env::var_os("KVROPE_WHOLE").is_none()
}

/// Values between −1 and 1 that look random.
pub fn wave(len: usize) -> Vec<f32> {
    (1..=len).map(|n| (n as f64 * n as f64 * 0.7).sin() as f32).collect()
}

/// Says that this test leaves `part` out, such as a back end, or panics if `KVROPE_REQUIRE` names it.
pub fn skip(part: impl Display, why: &str) {
    assert!(!kvrope::conformance::is_required(&part), "KVROPE_REQUIRE names {part}: {why}");
    say_skipped(part, why);
}

/// Says that this test doesn't apply to the device at hand.
pub fn say_skipped(part: impl Display, why: &str) {
    let thread = std::thread::current();
    let note = format!("SKIPPED {} ({part}): {why}\n", thread.name().unwrap_or("a test"));
    // The harness captures `eprintln!`, but not the stream itself.
    std::io::stderr().write_all(note.as_bytes()).expect("stderr is open");
}
