//! What the environment decides, seen through the command.

use std::process::Command;

use kvrope::Backend;

use crate::common;

/// The cases in which threads share values: far partners, norms, Hadamard and blocks.
const SHARING_CASES: [&str; 5] =
    ["rope/size/", "rope/norm/", "rope/hadamard/", "rope_set_rows/dtype/f16", "cpy/encode/f16"];

/// Whether the command succeeded, and all that it printed.
fn kvrope(setting: (&str, &str), args: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvrope"));
    let output = command.envs([setting]).args(args).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.success(), text)
}

fn passes_with_subgroups_of(size: &str) {
    let Some(device) = common::open(Backend::Sycl) else { return };
    let setting = ("KVROPE_SYCL_SUBGROUP", size);
    if !kvrope(setting, &["devices"]).1.contains(&format!("sub-groups of {size}")) {
        // No GPU has every size.
        assert!(device.info().kind().is_gpu(), "{} has no sub-groups of {size}", device.info());
        return;
    }
    for filter in SHARING_CASES {
        let (passed, text) = kvrope(setting, &["check", "--backend", "sycl", "--filter", filter]);
        assert!(passed, "{text}");
    }
}

#[test]
fn passes_with_subgroups_of_8() {
    passes_with_subgroups_of("8");
}

#[test]
fn passes_with_subgroups_of_16() {
    passes_with_subgroups_of("16");
}

#[test]
fn passes_with_subgroups_of_32() {
    passes_with_subgroups_of("32");
}

#[test]
fn a_subgroup_size_without_kernels_is_refused() {
    let Some(_) = common::open(Backend::Sycl) else { return };
    let (passed, text) = kvrope(("KVROPE_SYCL_SUBGROUP", "64"), &["check", "--backend", "sycl"]);
    assert!(!passed && text.contains("unknown KVROPE_SYCL_SUBGROUP `64`"), "{text}");
}

#[test]
fn a_runtime_without_devices_gives_the_remedy() {
    let Some(_) = common::open(Backend::Sycl) else { return };
    let (passed, text) = kvrope(("ONEAPI_DEVICE_SELECTOR", "!*:*"), &["devices"]);
    assert!(passed && text.contains("the SYCL runtime sees no device; install"), "{text}");
}

#[test]
fn it_opens_after_wgpu() {
    let (Some(_), Some(_)) = (common::open(Backend::Sycl), common::open(Backend::Wgpu)) else {
        return;
    };
    let args = ["check", "--backend", "wgpu", "--backend", "sycl", "--filter", "refus"];
    let (passed, text) = kvrope(("KVROPE_REQUIRE", "sycl"), &args);
    assert!(passed, "{text}");
}
