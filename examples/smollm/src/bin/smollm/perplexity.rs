//! Prints what each cache type costs in quality, as a Markdown table.

use std::path::PathBuf;

use anyhow::{Context, Result};
use smollm::Model;
use smollm::cache::{Format, KvropeCache};
use smollm::perplexity::Predictions;

use crate::{Setup, encode};

#[derive(clap::Args)]
pub struct Options {
    /// A UTF-8 file to score instead of the built-in text
    #[arg(long)]
    text: Option<PathBuf>,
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
    let predict = |format| {
        Predictions::new(&model, &mut KvropeCache::new(config, devices, format, text.len())?, &text)
    };
    let exact = predict(Format::EXACT)?;
    let score = |dtype, hadamard| {
        let own = predict(Format { dtype, hadamard })?;
        // Rounding can leave a divergence of 0 just below it.
        anyhow::Ok((own.perplexity(), own.divergence(&exact)?.abs()))
    };

    println!("{} tokens\n", text.len());
    println!(
        "| Cache | Bits a value | Perplexity | with Hadamard | KL divergence | with Hadamard |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for dtype in Format::DTYPES {
        let bits = (8 * dtype.block_bytes()) as f64 / dtype.block_len() as f64;
        let ((plain, plain_kl), (mixed, mixed_kl)) = (score(dtype, false)?, score(dtype, true)?);
        println!(
            "| `{dtype}` | {bits} | {plain:.2} | {mixed:.2} | {plain_kl:.4} | {mixed_kl:.4} |"
        );
    }
    Ok(())
}
