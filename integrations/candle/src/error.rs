//! What can go wrong.

use candle_core::{DType, DeviceLocation};

/// Why a call failed. One that was refused has changed nothing. `?` turns this into candle's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and its fields")]
pub enum Error {
    #[error("kvrope can't work on candle's Metal tensors; use the CPU or CUDA")]
    Metal,
    #[error("for candle's CUDA tensors, enable the cargo feature `cuda` of kvrope-candle")]
    CudaLeftOut,
    #[error("`{operand}` is on {found:?}, and not on the device that the `Rotary` was made for")]
    Device { operand: &'static str, found: DeviceLocation },
    #[error("`{operand}` is {found:?}, which kvrope doesn't have")]
    DType { operand: &'static str, found: DType },
    #[error("`{operand}` is {found:?}, but must be {expected}")]
    Shape { operand: &'static str, found: Vec<usize>, expected: &'static str },
    #[error("`{operand}` shares its storage with `{output}`, which the call writes")]
    Aliased { operand: &'static str, output: &'static str },
    #[error("{0} is for DeepSeek's latent entries, which these caches don't hold")]
    Latent(kvrope::Preset),
    /// Its shapes are `[batch, tokens, heads, head size]`.
    #[error(transparent)]
    Kvrope(#[from] kvrope::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// A result with this crate's error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
