//! Checks kvrope against candle, and prints the speed of both as a Markdown table.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use clap::value_parser;
use kvrope::DType;
use smollm::cache::{Cache, CandleCache, KvropeCache};
use smollm::compare::{
    LAYER_TOLERANCE, LOGIT_TOLERANCE, Sequence, difference, layer_difference, layer_seconds,
    logits, tokens_a_second,
};
use smollm::{Config, Model};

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
    let (sequence, formats) = (Sequence { prompt, generated }, options.format.formats(config));
    let device = &devices.candle;
    let mut candle = CandleCache::new(config, device, sequence.tokens())?;
    let mut exact = KvropeCache::new(config, devices, DType::F32, sequence.tokens())?;
    let mut chosen = KvropeCache::new(config, devices, formats, sequence.tokens())?;
    let model = Model::random(config, device)?;

    let layer = layer_difference(config, device, [&mut exact, &mut candle], sequence)?;
    let run = |name: String, cache| Row::run(name, cache, config, &model, sequence);
    let mut rows =
        vec![run("candle, f32".into(), &mut candle)?, run("kvrope, f32".into(), &mut exact)?];
    let error = difference(&rows[1].logits, &rows[0].logits)?;
    println!("f32 differs from candle by {layer:.1e} in a layer and {error:.1e} in the logits");
    ensure!(layer <= LAYER_TOLERANCE && error <= LOGIT_TOLERANCE, "that is more than rounding");
    if formats != DType::F32.into() {
        rows.push(run(format!("kvrope, {formats}"), &mut chosen)?);
        let error = difference(&rows[2].logits, &rows[0].logits)?;
        println!("{formats} differs by {error:.1e} in the logits");
    }

    // The caches take turns, so that a drift in the machine's speed falls on all alike.
    for _ in 0..ROUNDS {
        for Row { cache, samples: [layer, speed], .. } in &mut rows {
            layer.push(1e6 * layer_seconds(config, device, *cache, sequence)?);
            speed.push(tokens_a_second(&model, *cache, sequence)?);
        }
    }
    println!("\n| Cache | Layer (µs) | Tokens a second | Prompt and tokens, once (s) |");
    println!("|---|--:|--:|--:|");
    for Row { name, samples, whole_seconds, .. } in rows {
        println!("| {name} | {} | {whole_seconds:.1} |", samples.map(median_and_range).join(" | "));
    }
    Ok(())
}

struct Row<'a> {
    name: String,
    cache: &'a mut dyn Cache,
    logits: Tensor,
    whole_seconds: f64,
    samples: [Vec<f64>; 2],
}

impl<'a> Row<'a> {
    /// Runs the whole sequence once, which leaves the prompt in the cache.
    fn run(
        name: String,
        cache: &'a mut dyn Cache,
        config: &Config,
        model: &Model,
        sequence: Sequence,
    ) -> Result<Self> {
        let clock = Instant::now();
        let logits = logits(config, model, cache, sequence)?;
        logits.device().synchronize()?;
        let whole_seconds = clock.elapsed().as_secs_f64();
        Ok(Self { name, cache, logits, whole_seconds, samples: Default::default() })
    }
}

fn median_and_range(mut samples: Vec<f64>) -> String {
    samples.sort_by(f64::total_cmp);
    format!("{:.1} ({:.1}–{:.1})", samples[ROUNDS / 2], samples[0], samples[ROUNDS - 1])
}
