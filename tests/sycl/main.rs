//! What only the SYCL back end has. Its operations are checked in `tests/conformance`.
#![expect(unsafe_code, reason = "raw queues and pointers are unsafe to adopt")]

#[path = "../common/mod.rs"]
mod common;

mod adoption;
mod caller;
mod command;
mod errors;

type Outcome = Result<(), Box<dyn std::error::Error>>;
