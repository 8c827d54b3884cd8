//! kvrope's C interface. `include/kvrope.h` is its contract, and `tests/interface/header.rs` holds
//! the two together.
//!
//! Each function copies what C handed it into Rust values, calls the public API, and turns an error
//! or a panic into a status. All checks of the operands themselves are the library's.
//!
//! # Safety
//!
//! Every `unsafe` function here asks the same of its caller, which the comments call *the
//! contract*: a pointer, in an argument or in a struct, is null or points to what the header says,
//! and a handle has not been freed. Null, misaligned and mis-sized arguments are caught.
#![expect(clippy::missing_safety_doc, reason = "all functions share the contract above")]

mod argument;
mod buffer;
mod cache;
mod call;
mod device;
mod op;
mod preset;
mod rope;
mod status;
mod stream;
mod tensor;

pub use buffer::*;
pub use cache::*;
pub use call::*;
pub use device::*;
pub use op::{Op, OpKind, Stages};
pub use preset::*;
pub use rope::*;
pub use status::*;
pub use stream::*;
pub use tensor::*;
