//! The C interface, called as C would call it. `example/decode.c` goes through a real compiler.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each is a call that keeps the contract")]

mod attention;
mod cache;
#[cfg(any(feature = "cuda", feature = "sycl"))]
mod foreign;
mod header;
mod operations;
mod refusals;
mod scales;
mod scene;
