//! Checks kvrope against candle, and prints the speed of both as a Markdown table.

use anyhow::{Result, ensure};
use clap::value_parser;
use smollm::Model;
use smollm::cache::{Cache, CandleCache, Format, KvropeCache};
use smollm::compare::{
    LAYER_TOLERANCE, LOGIT_TOLERANCE, Sequence, layer_difference, layer_seconds, logit_difference,
    tokens_a_second,
};

use crate::{FormatOptions, Setup};

const ROUNDS: usize = 7;

#[derive(clap::Args)]
pub struct Options {
    /// The length of the prompt
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    prompt_tokens: u32,
    /// The tokens to generate after it
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    tokens: u32,
    #[command(flatten)]
    format: FormatOptions,
}

pub fn run(Setup { config, devices, .. }: &Setup, options: &Options) -> Result<()> {
    let (prompt, generated) = (options.prompt_tokens as usize, options.tokens as usize);
    let (sequence, format) = (Sequence { prompt, generated }, options.format.format());
    let device = &devices.candle;
    let mut candle = CandleCache::new(config, device, sequence.tokens())?;
    let mut exact = KvropeCache::new(config, devices, Format::EXACT, sequence.tokens())?;
    let mut chosen = (format != Format::EXACT)
        .then(|| KvropeCache::new(config, devices, format, sequence.tokens()))
        .transpose()?;
    let model = Model::random(config, device)?;

    let layer = layer_difference(config, device, [&mut exact, &mut candle], sequence)?;
    let logits = logit_difference(config, &model, [&mut exact, &mut candle], sequence)?;
    println!("f32 differs from candle by {layer:.1e} in a layer and {logits:.1e} in the logits");
    ensure!(layer <= LAYER_TOLERANCE && logits <= LOGIT_TOLERANCE, "that is more than rounding");
    if let Some(chosen) = &mut chosen {
        let logits = logit_difference(config, &model, [chosen, &mut candle], sequence)?;
        println!("{format} differs by {logits:.1e} in the logits");
    }

    let mut rows = vec![Row::new("candle, f32", &mut candle), Row::new("kvrope, f32", &mut exact)];
    rows.extend(chosen.as_mut().map(|cache| Row::new(format!("kvrope, {format}"), cache)));
    // The caches take turns, so that a drift in the machine's speed falls on all alike.
    for _ in 0..ROUNDS {
        for Row { cache, samples: [decode, prefill, speed], .. } in &mut rows {
            decode.push(1e6 * layer_seconds(config, device, *cache, prompt, 1)?);
            prefill.push(1e6 * layer_seconds(config, device, *cache, 0, prompt)?);
            speed.push(tokens_a_second(config, &model, *cache, sequence)?);
        }
    }
    println!("\n| Cache | Layer, 1 token (µs) | Layer, {prompt} tokens (µs) | Tokens a second |");
    println!("|---|--:|--:|--:|");
    for Row { name, samples, .. } in rows {
        println!("| {name} | {} |", samples.map(median_and_range).join(" | "));
    }
    Ok(())
}

struct Row<'a> {
    name: String,
    cache: &'a mut dyn Cache,
    samples: [Vec<f64>; 3],
}

impl<'a> Row<'a> {
    fn new(name: impl Into<String>, cache: &'a mut dyn Cache) -> Self {
        Self { name: name.into(), cache, samples: Default::default() }
    }
}

fn median_and_range(mut samples: Vec<f64>) -> String {
    samples.sort_by(f64::total_cmp);
    format!("{:.1} ({:.1}–{:.1})", samples[ROUNDS / 2], samples[0], samples[ROUNDS - 1])
}
