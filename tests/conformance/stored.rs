//! What earlier versions stored still opens, and means the same. The files here never change,
//! though cases may be added.

use kvrope::bench::Report;
use kvrope::conformance::read_cases;
use kvrope::{Cpy, DType, Device, Layout, Result, Tensor};
use serde_json::Value;

/// A line for each cache type: its name, the bytes of `values`, and the f32s that they decode to.
const CACHES: &str = include_str!("stored_bytes.txt");
const SHAPE: &[u64] = &[2, 32];

fn values() -> Vec<f32> {
    (0..64).map(|i| ((i * 37 % 101) as f32 - 45.0) / if i < 32 { 7.0 } else { -300.0 }).collect()
}

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn every_cache_type_keeps_its_bytes() -> Result<()> {
    let device = Device::cpu();
    assert_eq!(CACHES.lines().count(), 11);
    for line in CACHES.lines() {
        let [name, stored, decoded] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
        let (dtype, stored): (DType, _) = (name.parse()?, bytes(stored));
        assert_eq!(64 / dtype.block_len() * dtype.block_bytes(), stored.len() as u64, "{name}");

        let saved = Tensor::new(device.upload(&stored)?, Layout::contiguous(dtype, SHAPE)?)?;
        let copied = device.zeros(DType::F32, SHAPE)?;
        device.run(&Cpy::new(&saved, &copied))?;
        assert_eq!(copied.buffer().read(0, 256)?, bytes(decoded), "{name}");
        assert_eq!(saved.to_vec::<f32>()?, copied.to_vec::<f32>()?, "{name}");

        let fresh = device.zeros(dtype, SHAPE)?;
        device.run(&Cpy::new(&device.tensor(&values(), SHAPE)?, &fresh))?;
        let fresh = fresh.buffer().read(0, fresh.buffer().len())?;
        assert_eq!(fresh.len(), stored.len(), "{name}");
        for (at, (&found, &wanted)) in fresh.iter().zip(&stored).enumerate() {
            // The scale that opens an iq4_nl block may be one f16 step off.
            let slack = u8::from(dtype == DType::Iq4Nl && at % 18 == 0);
            assert!(found.abs_diff(wanted) <= slack, "{name}, byte {at}: {found} for {wanted}");
        }
    }
    Ok(())
}

#[test]
fn stored_cases_keep_replaying() {
    let cases = read_cases(&include_bytes!("stored.jsonl")[..]).unwrap();
    for device in crate::common::devices() {
        for case in &cases {
            let outcome = pollster::block_on(case.check(&device));
            assert_eq!(outcome, Ok(()), "{} on {device:?}", case.name);
        }
    }
}

#[test]
fn a_stored_report_opens_whole() {
    let text = include_str!("stored_report.json");
    let opened = serde_json::to_value(Report::from_json(text).unwrap()).unwrap();
    assert_eq!(opened, serde_json::from_str::<Value>(text).unwrap());
}
