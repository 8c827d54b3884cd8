//! The yardstick: an f32 cache written by candle's `rope` and `slice_set` and read by its matrix
//! products, in as few launches as they allow.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::Cache;
use crate::Config;

pub struct CandleCache {
    heads: usize,
    kv_heads: usize,
    cos: Tensor,
    sin: Tensor,
    layers: Vec<Layer>,
    /// That of the current step, which its first layer makes. One token needs none.
    mask: Option<Tensor>,
}

struct Layer {
    keys: Tensor,
    values: Tensor,
}

impl CandleCache {
    pub fn new(config: &Config, device: &Device, capacity: usize) -> Result<Self> {
        config.check_context(capacity)?;
        let zeros =
            || Tensor::zeros((1, config.kv_heads, capacity, config.head_dim), DType::F32, device);
        let layer = |_| Ok(Layer { keys: zeros()?, values: zeros()? });
        // The angles are f64, so that a comparison doesn't measure this table's error.
        let frequencies = Tensor::new(config.rope.frequencies()?, &Device::Cpu)?;
        let positions = Tensor::arange(0.0, capacity as f64, &Device::Cpu)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&frequencies)?;
        let table = |unit: Tensor| {
            (unit * config.rope.magnitude())?.to_dtype(DType::F32)?.to_device(device)
        };
        Ok(Self {
            heads: config.heads,
            kv_heads: config.kv_heads,
            cos: table(angles.cos()?)?,
            sin: table(angles.sin()?)?,
            layers: (0..config.llama.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            mask: None,
        })
    }
}

impl Cache for CandleCache {
    fn attend(&mut self, layer: usize, start: usize, qkv: &Tensor) -> Result<Tensor> {
        let tokens = qkv.dim(0)?;
        if layer == 0 {
            self.mask =
                (tokens > 1).then(|| causal_mask(start, tokens, qkv.device())).transpose()?;
        }
        let layer = &self.layers[layer];
        let rotated_heads = self.heads + self.kv_heads;
        // One token is head-major already, so decoding copies nothing here.
        let qkv = qkv.transpose(0, 1)?.contiguous()?.unsqueeze(0)?;
        let (cos, sin) = (self.cos.narrow(0, start, tokens)?, self.sin.narrow(0, start, tokens)?);
        let qk = candle_nn::rotary_emb::rope(&qkv.narrow(1, 0, rotated_heads)?, &cos, &sin)?;
        layer.keys.slice_set(&qk.narrow(1, self.heads, self.kv_heads)?, 2, start)?;
        layer.values.slice_set(&qkv.narrow(1, rotated_heads, self.kv_heads)?, 2, start)?;
        let heads = [
            qk.narrow(1, 0, self.heads)?,
            layer.keys.narrow(2, 0, start + tokens)?,
            layer.values.narrow(2, 0, start + tokens)?,
        ];
        Ok(attend(heads, self.mask.as_ref())?.transpose(0, 1)?.flatten_from(1)?)
    }
}

/// Takes `[1, heads, tokens, head_dim]`, and gives the same without its first axis.
fn attend([q, k, v]: [Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
    let (_, heads, tokens, head_dim) = q.dims4()?;
    let (_, kv_heads, len, _) = k.dims4()?;
    // The queries that share a key head are the rows of one product, so the cache isn't repeated.
    let scores = q.reshape((kv_heads, (), head_dim))?.matmul(&k.get(0)?.t()?)?;
    let mut scores = (scores.reshape((heads, tokens, len))? / (head_dim as f64).sqrt())?;
    if let Some(mask) = mask {
        scores = scores.broadcast_add(mask)?;
    }
    let weights = candle_nn::ops::softmax_last_dim(&scores)?.reshape((kv_heads, (), len))?;
    Ok(weights.matmul(&v.get(0)?)?.reshape((heads, tokens, head_dim))?)
}

fn causal_mask(start: usize, tokens: usize, device: &Device) -> Result<Tensor> {
    let len = start + tokens;
    let mut mask = vec![0.0; tokens * len];
    for (token, row) in mask.chunks_mut(len).enumerate() {
        row[start + token + 1..].fill(f32::NEG_INFINITY);
    }
    Ok(Tensor::from_vec(mask, (tokens, len), device)?)
}
