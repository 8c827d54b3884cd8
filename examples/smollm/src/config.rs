//! What the model needs from config.json.

use anyhow::{Context, Result, ensure};
use kvrope::{Cache, Device, Format, HfConfig, Rope};
use serde::Deserialize;

/// kvrope reads the rotation and the shape of the heads, and serde the rest.
pub struct Config {
    pub(crate) rope: Rope,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) llama: Llama,
}

#[derive(Deserialize)]
pub(crate) struct Llama {
    model_type: String,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    eos_token_id: Option<Tokens>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Many(Vec<u32>),
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        let llama: Llama = serde_json::from_str(json).context("reading config.json")?;
        ensure!(llama.model_type == "llama", "`model_type` is {}, not llama", llama.model_type);
        ensure!(!llama.attention_bias && !llama.mlp_bias, "models with biases aren't supported");
        let hf = HfConfig::parse(json)?.seq_len(llama.max_position_embeddings as u64);
        Ok(Self {
            rope: hf.rope()?,
            heads: hf.heads()?,
            kv_heads: hf.kv_heads()?,
            head_dim: hf.head_dim()?,
            llama,
        })
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.llama.eos_token_id {
            Some(Tokens::One(end)) => *end == token,
            Some(Tokens::Many(ends)) => ends.contains(&token),
            None => false,
        }
    }

    /// `format`, with a Hadamard transform of each whole head.
    pub fn with_hadamard(&self, format: Format) -> Format {
        format.hadamard(self.head_dim as u32)
    }

    /// What a value takes in `format`, with its share of the scales, and of no remedies. It fails if a
    /// model's heads can't have that format.
    pub fn bits(&self, format: Format) -> Result<f64> {
        let size = self.head_dim as u64;
        let bytes =
            Cache::zeros(&Device::reference(), format.plain().for_model(size)?, [1, 1, 1, size])?
                .nbytes();
        Ok((8 * bytes) as f64 / (2 * self.head_dim) as f64)
    }

    /// The heads of Q, K and V, as one projection packs them.
    pub(crate) fn packed_heads(&self) -> usize {
        self.heads + 2 * self.kv_heads
    }

    pub(crate) fn check_context(&self, capacity: usize) -> Result<()> {
        let context = self.llama.max_position_embeddings;
        ensure!(
            capacity <= context,
            "{capacity} tokens don't fit the model's context of {context}"
        );
        Ok(())
    }
}
