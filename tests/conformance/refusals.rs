//! Every refusal has a typed error, which names the operand and the numbers.

use kvrope::conformance::Launch;
use kvrope::{Device, Error, Rope, RopeMode};
use pollster::block_on;

use crate::{common, modelled, on_cpu, recipes};

fn kind(error: &Error) -> &'static str {
    match error {
        Error::Layout(_) => "layout",
        Error::Region(_) => "region",
        Error::DType { .. } => "dtype",
        Error::Shape { .. } => "shape",
        Error::Parameter { .. } => "parameter",
        Error::Missing { .. } => "missing",
        Error::Conflict { .. } => "conflict",
        Error::SelfOverlap { .. } => "self-overlap",
        Error::Overlap { .. } => "overlap",
        Error::Limit { .. } => "limit",
        _ => "other",
    }
}

#[test]
fn each_refusal_is_of_its_kind_and_writes_nothing() {
    for device in common::devices() {
        for case in recipes("/refused/").iter().map(modelled) {
            for launch in [Launch::Direct, Launch::Bound] {
                let outcome = block_on(case.execute(&device, launch)).unwrap();
                let error = outcome.refusal.as_ref().unwrap_or_else(|| panic!("{} ran", case.name));
                let prefix = format!("/refused/{}/", kind(error));
                assert!(case.name.contains(&prefix), "{} on {device:?}: {error:?}", case.name);
                assert!(outcome.buffers == case.buffers, "{} wrote on {device:?}", case.name);
            }
        }
        assert_eq!(device.kernel_count(), 0, "a refused call compiled on {device:?}");
    }
}

#[test]
fn messages_name_the_operand_and_the_numbers() {
    for (name, words) in [
        ("one-element-past-the-buffer", &["1028", "1024"][..]),
        ("counts-differ", &["`dst`", "[5, 64]", "256"]),
        ("float-rows", &["`rows`", "f32", "i32 or u32 or i64"]),
        ("the-two-caches", &["`v_cache`", "`k_cache`"]),
        ("short-stride", &["`dst`", "[252, 4]"]),
        ("hadamard-of-48", &["48", "64", "`src`"]),
        ("slot-counts-differ", &["`v_cache`", "9 slots"]),
        ("limit/head-size", &["16386", "16384"]),
    ] {
        let message = on_cpu(&modelled(&recipes(name)[0])).refusal.unwrap().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{name}: {message}");
    }
}

/// A case file can't hold these.
#[test]
fn parameters_must_be_finite() {
    let (cpu, rope) = (Device::cpu(), || Rope::new(RopeMode::Neox, 2, 1e4));
    for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        for (parameter, rope) in [
            ("base", Rope::new(RopeMode::Neox, 2, bad)),
            ("frequencies", Rope::from_frequencies(RopeMode::Neox, [bad])),
            ("freq_factors", rope().freq_factors([bad])),
            ("freq_scale", rope().freq_scale(bad)),
            ("ext_factor", rope().ext_factor(bad).orig_ctx(4096)),
            ("attn_factor", rope().attn_factor(bad)),
            ("beta_fast", rope().beta_fast(bad)),
            ("beta_slow", rope().beta_slow(bad)),
        ] {
            let error = cpu.rope(&rope).unwrap_err();
            assert!(matches!(error, Error::Parameter { name, .. } if name == parameter), "{error}");
        }
    }
}
