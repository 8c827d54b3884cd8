//! Any report that is read can be written and read again.
#![no_main]

use kvrope::bench::Report;

libfuzzer_sys::fuzz_target!(|json: &str| {
    let Ok(report) = Report::from_json(json) else { return };
    let written = serde_json::to_string(&report).unwrap();
    let again = Report::from_json(&written).unwrap();
    assert_eq!(serde_json::to_string(&again).unwrap(), written);
});
