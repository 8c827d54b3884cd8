//! Answers a prompt, and prints each token as it comes.

use std::io::{Write, stdout};

use anyhow::{Error, Result};
use smollm::Model;
use smollm::cache::KvropeCache;

use crate::{FormatOptions, Setup, encode};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// What to ask a ChatML model such as SmolLM2, or the text that any other model continues
    #[arg(long, default_value = "Why is the sky blue?")]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 128)]
    tokens: u32,
    #[command(flatten)]
    format: FormatOptions,
}

pub fn run(Setup { files, config, devices }: &Setup, options: &Options) -> Result<()> {
    let Options { prompt, tokens, format } = options;
    let tokenizer = files.tokenizer()?;
    let chat = format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n");
    let is_chat_model = tokenizer.token_to_id("<|im_start|>").is_some();
    let prompt = encode(&tokenizer, if is_chat_model { &chat } else { prompt })?;

    let capacity = prompt.len() + *tokens as usize;
    let mut cache = KvropeCache::new(config, devices, format.formats(config), capacity)?;
    let model = Model::load(config, &files.weights(&devices.candle)?)?;

    let (mut decoder, mut out) = (tokenizer.decode_stream(true), stdout());
    for token in model.greedy(&prompt, 0, &mut cache).take(*tokens as usize) {
        let token = token?;
        if config.ends_text(token) {
            break;
        }
        if let Some(text) = decoder.step(token).map_err(Error::from_boxed)? {
            write!(out, "{text}")?;
            out.flush()?;
        }
    }
    Ok(writeln!(out)?)
}
