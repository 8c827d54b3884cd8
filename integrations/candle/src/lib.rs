//! A KV cache for candle. One launch rotates Q and K, and converts and stores K and V, and
//! attention reads them where they lie.
//!
//! kvrope works on candle's own tensors at any strides, on the CPU and in candle's CUDA stream. A
//! model has one [`Rotary`], and each layer a [`KvCache`] or a [`PagedKvCache`].
//!
#![doc = include_str!("../../../docs/candle.md")]

mod attention;
mod balance;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod flat;
mod lend;
mod paged;
mod rotary;
mod store;

pub use attention::Attention;
pub use error::{Error, Result};
pub use flat::KvCache;
pub use kvrope::{self, DType as CacheType, Format, Formats, HfConfig, Preset, Rope, RopeMode};
pub use paged::PagedKvCache;
pub use rotary::Rotary;
