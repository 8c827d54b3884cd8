//! The steps between a layer's two projections, with kvrope and with candle alone.

mod fused;
mod plain;

use anyhow::Result;
use candle_core::Tensor;

pub use fused::KvropeCache;
pub use plain::CandleCache;

/// The keys and values of one sequence, for all layers.
pub trait Cache {
    /// Rotates Q and K of `qkv`, which is `[tokens, heads + 2 × kv_heads, head_dim]`, stores K and V
    /// from position `start` on, and gives attention's result, `[tokens, heads × head_dim]`.
    fn attend(&mut self, layer: usize, start: usize, qkv: &Tensor) -> Result<Tensor>;
}
