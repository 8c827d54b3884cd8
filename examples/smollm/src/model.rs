//! Llama's forward pass in f32, for one sequence. Rotation and attention are its cache's.

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::{Embedding, Init, Linear, RmsNorm, VarBuilder, VarMap};

use crate::Config;
use crate::cache::Cache;

pub struct Model {
    device: Device,
    head_dim: usize,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: Linear,
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: Linear,
    attention_out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Model {
    pub fn load(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let llama = &config.llama;
        let (hidden, inner) = (llama.hidden_size, llama.intermediate_size);
        // The hints are for random weights, which are detached so that candle keeps no gradients.
        let matrix = |within: &VarBuilder, name: &str, rows: usize, columns: usize| {
            let random = Init::Randn { mean: 0.0, stdev: (columns as f64).sqrt().recip() };
            within.pp(name).get_with_hints((rows, columns), "weight", random).map(|w| w.detach())
        };
        let norm = |within: &VarBuilder, name: &str| {
            let weight = within.pp(name).get_with_hints(hidden, "weight", Init::Const(1.0));
            weight.map(|weight| RmsNorm::new(weight.detach(), llama.rms_norm_eps))
        };
        let linear = |weight| Linear::new(weight, None);

        let layer = |index| {
            let layer = &weights.pp("model.layers").pp(index);
            let [q_width, kv_width] = [config.heads, config.kv_heads].map(|n| n * config.head_dim);
            let q = matrix(layer, "self_attn.q_proj", q_width, hidden)?;
            let k = matrix(layer, "self_attn.k_proj", kv_width, hidden)?;
            let v = matrix(layer, "self_attn.v_proj", kv_width, hidden)?;
            Ok(Layer {
                attention_norm: norm(layer, "input_layernorm")?,
                qkv: linear(Tensor::cat(&[q, k, v], 0)?),
                attention_out: linear(matrix(layer, "self_attn.o_proj", hidden, q_width)?),
                mlp_norm: norm(layer, "post_attention_layernorm")?,
                gate: linear(matrix(layer, "mlp.gate_proj", inner, hidden)?),
                up: linear(matrix(layer, "mlp.up_proj", inner, hidden)?),
                down: linear(matrix(layer, "mlp.down_proj", hidden, inner)?),
            })
        };
        let embedding = matrix(weights, "model.embed_tokens", llama.vocab_size, hidden)?;
        let output = if llama.tie_word_embeddings {
            embedding.clone()
        } else {
            matrix(weights, "lm_head", llama.vocab_size, hidden)?
        };
        Ok(Self {
            device: weights.device().clone(),
            head_dim: config.head_dim,
            embedding: Embedding::new(embedding, hidden),
            layers: (0..llama.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm(weights, "model.norm")?,
            output: linear(output),
        })
    }

    pub fn random(config: &Config, device: &Device) -> Result<Self> {
        Self::load(config, &VarBuilder::from_varmap(&VarMap::new(), DType::F32, device))
    }

    /// The logits of the token after each of `tokens`, the first of which is at position `start`.
    pub fn logits(&self, tokens: &[u32], start: usize, cache: &mut dyn Cache) -> Result<Tensor> {
        Ok(self.output.forward(&self.hidden(tokens, start, cache)?)?)
    }

    /// The last row of [`logits`](Self::logits).
    pub fn last_logits(
        &self,
        tokens: &[u32],
        start: usize,
        cache: &mut dyn Cache,
    ) -> Result<Tensor> {
        let last = self.hidden(tokens, start, cache)?.narrow(0, tokens.len() - 1, 1)?;
        Ok(self.output.forward(&last)?)
    }

    /// The likeliest token after `prompt`, which starts at position `start`, and after that one,
    /// until the cache is full.
    pub fn greedy<'a>(
        &'a self,
        prompt: &[u32],
        mut start: usize,
        cache: &'a mut dyn Cache,
    ) -> impl Iterator<Item = Result<u32>> + 'a {
        let mut unread = prompt.to_vec();
        std::iter::repeat_with(move || {
            let logits = self.last_logits(&unread, start, cache)?;
            let token = logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar()?;
            start += unread.len();
            unread = vec![token];
            Ok(token)
        })
    }

    fn hidden(&self, tokens: &[u32], start: usize, cache: &mut dyn Cache) -> Result<Tensor> {
        let count = tokens.len();
        ensure!(count > 0, "the model needs at least one token");
        let mut x = self.embedding.forward(&Tensor::new(tokens, &self.device)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let qkv = x.apply(&layer.attention_norm)?.apply(&layer.qkv)?;
            let attended = cache.attend(index, start, &qkv.reshape((count, (), self.head_dim))?)?;
            x = (x + attended.apply(&layer.attention_out)?)?;

            let normed = x.apply(&layer.mlp_norm)?;
            let gated = (normed.apply(&layer.gate)?.silu()? * normed.apply(&layer.up)?)?;
            x = (x + gated.apply(&layer.down)?)?;
        }
        Ok(x.apply(&self.norm)?)
    }
}
