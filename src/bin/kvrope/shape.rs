//! The options that give `bench` and `source` a model's own shape.

use std::error::Error;
use std::path::{Path, PathBuf};

use clap::value_parser;
use kvrope::bench::{self, Model, Workload};
use kvrope::{ConfigAdvice, DType, HfConfig, MAX_HEAD_SIZE, RopeMode};

use crate::text_file;

#[derive(clap::Args)]
#[command(next_help_heading = "Your own shape, in place of the standard workloads")]
pub struct Shape {
    /// Draw models and cache layouts by this seed, and end with the slowest of them
    #[arg(long, value_name = "SEED")]
    #[arg(conflicts_with_all = ["config", "heads", "kv_heads", "head_size", "rope_dims"])]
    #[arg(conflicts_with_all = ["rope_mode", "dtype", "cache", "tokens"])]
    pub sweep: Option<u64>,
    /// Take the heads and the rotation from a Hugging Face config.json
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The layer type in that file, where its layers differ
    #[arg(long, value_name = "NAME", requires = "config")]
    layer_type: Option<String>,
    /// The layer in that file, from 0, where only some have RoPE
    #[arg(long, value_name = "N", requires = "config")]
    layer: Option<usize>,
    /// The sequence's length, where that file's rotation depends on it
    #[arg(long, value_name = "TOKENS", requires = "config")]
    seq_len: Option<u64>,
    /// A field of that file that kvrope doesn't understand, and that changes nothing
    #[arg(long, value_name = "FIELD", requires = "config")]
    ignore: Vec<String>,
    /// Query heads [default: 32]
    #[arg(long, value_name = "N")]
    heads: Option<u64>,
    /// Key and value heads [default: 8]
    #[arg(long, value_name = "N")]
    kv_heads: Option<u64>,
    /// Elements in a head [default: 128]
    #[arg(long, value_name = "N", conflicts_with = "config")]
    #[arg(value_parser = value_parser!(u32).range(2..=MAX_HEAD_SIZE as i64))]
    head_size: Option<u32>,
    /// Elements of a head that are rotated [default: all]
    #[arg(long, value_name = "N", conflicts_with = "config")]
    rope_dims: Option<u32>,
    /// normal, neox, mrope, imrope or vision [default: neox, or the model's]
    #[arg(long, value_name = "MODE")]
    rope_mode: Option<RopeMode>,
    /// The dtype of Q, K and V [default: bf16]
    #[arg(long)]
    dtype: Option<DType>,
    /// The dtype of the caches [default: that of Q, K and V]
    #[arg(long, value_name = "DTYPE")]
    cache: Option<DType>,
    /// Token counts, separated by commas [default: 1,32,512,4096,16384]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 24))]
    tokens: Option<Vec<u64>>,
}

impl Shape {
    fn workloads(&self) -> Result<Vec<Workload>, Box<dyn Error>> {
        if let Some(seed) = self.sweep {
            return Ok(bench::sweep(seed));
        }
        let mut model = match &self.config {
            Some(path) => self.configured(path).map_err(|e| format!("{}: {e}", path.display()))?,
            None => self.flagged(),
        };
        model.q_heads = self.heads.unwrap_or(model.q_heads);
        model.kv_heads = self.kv_heads.unwrap_or(model.kv_heads);
        let dtype = self.dtype.unwrap_or(DType::Bf16);
        let tokens = self.tokens.as_deref().unwrap_or(&bench::TOKEN_COUNTS);
        Ok(bench::for_model(&model, dtype, self.cache.unwrap_or(dtype), tokens)?)
    }

    fn flagged(&self) -> Model {
        let Model { q_heads, kv_heads, head_size, rope, .. } = Model::default();
        let size = self.head_size.unwrap_or(head_size as u32);
        let mode = self.rope_mode.unwrap_or(rope.mode());
        let all = if mode == RopeMode::Vision { size / 2 } else { size };
        Model::new(q_heads, kv_heads, size.into(), mode, self.rope_dims.unwrap_or(all))
    }

    fn configured(&self, path: &Path) -> Result<Model, Box<dyn Error>> {
        let config = HfConfig::parse(&text_file::read(path)?)?;
        let config = self.rope_mode.into_iter().fold(config, HfConfig::mode);
        let config = self.layer_type.iter().fold(config, HfConfig::layer_type);
        let config = self.layer.into_iter().fold(config, HfConfig::layer);
        let config = self.seq_len.into_iter().fold(config, HfConfig::seq_len);
        let config = self.ignore.iter().fold(config, HfConfig::ignore);
        Ok(Model::from_config(&config).map_err(naming_flags)?)
    }
}

/// The library's advice names its methods, which are of no use on the command line.
fn naming_flags(error: kvrope::Error) -> String {
    let kvrope::Error::Config(error) = error else { return error.to_string() };
    let advice = match error.advice() {
        Some(ConfigAdvice::Mode { for_text: None }) => "give the pairing with --rope-mode".into(),
        Some(ConfigAdvice::Mode { for_text: Some(mode) }) => {
            format!("--rope-mode {mode} is right for text alone")
        }
        Some(ConfigAdvice::LayerType(known)) => {
            format!("give --layer-type one of: {}", known.join(", "))
        }
        Some(ConfigAdvice::Layer { rotating }) => format!("give --layer, such as {rotating}"),
        Some(ConfigAdvice::SeqLen) => "give that with --seq-len".into(),
        Some(ConfigAdvice::Ignore(field)) => format!("if it doesn't, give --ignore {field}"),
        _ => return error.problem(),
    };
    format!("{}; {advice}", error.problem())
}

/// Those of `shape`, or else the standard ones.
pub fn workloads(shape: Option<&Shape>) -> Result<Vec<Workload>, Box<dyn Error>> {
    shape.map_or_else(|| Ok(bench::standard()), Shape::workloads)
}
