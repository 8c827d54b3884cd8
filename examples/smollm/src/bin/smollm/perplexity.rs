//! Prints what each cache type costs in quality, as a Markdown table.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kvrope::{DType, Format};
use smollm::cache::KvropeCache;
use smollm::perplexity::Predictions;
use smollm::{Config, Model};

use crate::{Setup, encode};

#[derive(clap::Args)]
pub struct Options {
    /// A UTF-8 file to score instead of the built-in text
    #[arg(long)]
    text: Option<PathBuf>,
    /// The types to score, with commas between them [default: all that the model can have]
    #[arg(long, value_delimiter = ',')]
    cache_type: Option<Vec<Format>>,
    /// The constant that multiplies their fp8, i8 or e2m1 codes
    #[arg(long, requires = "cache_type")]
    scale: Option<f32>,
}

pub fn run(Setup { files, config, devices }: &Setup, options: &Options) -> Result<()> {
    let text = match &options.text {
        Some(path) => {
            std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?
        }
        None => include_str!("text.txt").to_owned(),
    };
    let text = encode(&files.tokenizer()?, &text)?;
    let model = Model::load(config, &files.weights(&devices.candle)?)?;
    let predict = |format: Format| {
        Predictions::new(&model, &mut KvropeCache::new(config, devices, format, text.len())?, &text)
    };
    let exact = predict(DType::F32.into())?;
    let score = |format| {
        let own = predict(format)?;
        // Rounding can leave a divergence of 0 just below it.
        anyhow::Ok((own.perplexity(), own.divergence(&exact)?.abs()))
    };

    println!("{} tokens\n", text.len());
    println!(
        "| Cache | Bits a value | Perplexity, plain | default | KL divergence, plain | default |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for format in options.cache_type.clone().unwrap_or_else(|| largest_first(config)) {
        let format = format.scale(options.scale.unwrap_or(format.scale));
        let bits = config.bits(format)?;
        let ((plain, plain_kl), (default, default_kl)) = (score(format.plain())?, score(format)?);
        println!(
            "| `{format}` | {bits} | {plain:.2} | {default:.2} | {plain_kl:.4} | {default_kl:.4} |"
        );
    }
    Ok(())
}

/// Every format that the model's heads can have.
fn largest_first(config: &Config) -> Vec<Format> {
    let sized = Format::all().filter_map(|format| Some((config.bits(format).ok()?, format)));
    let mut sized = Vec::from_iter(sized);
    sized.sort_by(|a, b| b.0.total_cmp(&a.0));
    sized.into_iter().map(|(_, format)| format).collect()
}
