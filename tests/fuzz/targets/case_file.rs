//! Any case that is read can be run and judged, and a refused one writes nothing.
#![no_main]

use kvrope::Device;
use kvrope::conformance::{Launch, read_cases};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    for case in read_cases(file).unwrap_or_default() {
        assert!(read_cases(case.to_line().unwrap().as_bytes()).is_ok());
        if let Ok(outcome) = pollster::block_on(case.execute(&Device::cpu(), Launch::Direct)) {
            assert!(outcome.refusal.is_none() || outcome.buffers == case.buffers);
            drop(case.judge(outcome));
        }
    }
});
