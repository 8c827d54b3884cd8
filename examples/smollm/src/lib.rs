//! A Llama-family model in which candle does the matrix products, and kvrope every rotation,
//! cache write and attention. All that it takes is in `devices` and `cache::fused`.

pub mod cache;
pub mod compare;
mod config;
mod devices;
mod files;
mod model;
pub mod perplexity;

pub use config::Config;
pub use devices::Devices;
pub use files::{DEFAULT_MODEL, Files};
pub use model::Model;
