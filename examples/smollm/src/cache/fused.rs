//! A cache of any type, from kvrope-candle.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use kvrope_candle::{Attention, Formats, KvCache};

use super::Cache;
use crate::{Config, Devices};

pub struct KvropeCache {
    heads: usize,
    kv_heads: usize,
    layers: Vec<KvCache>,
}

impl KvropeCache {
    pub fn new(
        config: &Config,
        devices: &Devices,
        formats: impl Into<Formats>,
        capacity: usize,
    ) -> Result<Self> {
        config.check_context(capacity)?;
        let formats = formats.into();
        let layer = |_| KvCache::new(&devices.rotary, formats, capacity);
        let layers = (0..config.llama.num_hidden_layers).map(layer).collect();
        Ok(Self { heads: config.heads, kv_heads: config.kv_heads, layers })
    }
}

impl Cache for KvropeCache {
    fn attend(&mut self, layer: usize, start: usize, qkv: &Tensor) -> Result<Tensor> {
        let (cache, heads, kv_heads) = (&mut self.layers[layer], self.heads, self.kv_heads);
        ensure!(start <= cache.current_seq_len(), "the tokens before {start} are missing");
        cache.truncate(start);
        // These are views of the projection, which kvrope reads where it lies.
        let qkv = qkv.unsqueeze(0)?.transpose(1, 2)?;
        let (q, k) = (qkv.narrow(1, 0, heads)?, qkv.narrow(1, heads, kv_heads)?);
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        let attended = cache.attend(&q, &k, &v, &Attention::default())?;
        Ok(attended.squeeze(0)?.transpose(0, 1)?.flatten_from(1)?)
    }
}
