//! Differences and times of caches, on random inputs.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};

use crate::cache::Cache;
use crate::{Config, Model};

/// What f32 rounding may amount to, as a share of the largest value: in a layer's attention, and
/// in the logits.
pub const LAYER_TOLERANCE: f32 = 4e-6;
pub const LOGIT_TOLERANCE: f32 = 1e-4;

/// A prompt, and then tokens one at a time.
#[derive(Clone, Copy)]
pub struct Sequence {
    pub prompt: usize,
    pub generated: usize,
}

impl Sequence {
    pub fn tokens(self) -> usize {
        self.prompt + self.generated
    }

    /// The first position and the token count of each call.
    fn steps(self) -> impl Iterator<Item = (usize, usize)> {
        [(0, self.prompt)].into_iter().chain((self.prompt..self.tokens()).map(|start| (start, 1)))
    }

    fn text(self, config: &Config) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(0);
        (0..self.tokens()).map(|_| random.u32(..config.llama.vocab_size as u32)).collect()
    }
}

/// The largest difference in one layer's attention at any step.
pub fn layer_difference(
    config: &Config,
    device: &Device,
    [own, exact]: [&mut dyn Cache; 2],
    sequence: Sequence,
) -> Result<f32> {
    sequence.steps().try_fold(0.0_f32, |largest, (start, tokens)| {
        let qkv = random_projection(config, device, tokens)?;
        let (own, exact) = (own.attend(0, start, &qkv)?, exact.attend(0, start, &qkv)?);
        Ok(largest.max(difference(&own, &exact)?))
    })
}

/// The logits after each step, over random tokens that are the same each time.
pub fn logits(
    config: &Config,
    model: &Model,
    cache: &mut dyn Cache,
    sequence: Sequence,
) -> Result<Tensor> {
    let text = sequence.text(config);
    let step = |(start, count)| model.last_logits(&text[start..][..count], start, cache);
    Ok(Tensor::cat(&sequence.steps().map(step).collect::<Result<Vec<_>>>()?, 0)?)
}

/// The mean seconds that a layer takes for the token after the prompt, host and device together,
/// over several passes through all layers with one wait at the end. The cache holds the prompt.
pub fn layer_seconds(
    config: &Config,
    device: &Device,
    cache: &mut dyn Cache,
    sequence: Sequence,
) -> Result<f64> {
    const PASSES: usize = 16;
    let qkv = random_projection(config, device, 1)?;
    let layers = config.llama.num_hidden_layers;
    device.synchronize()?;
    let clock = Instant::now();
    for call in 0..PASSES * layers {
        cache.attend(call % layers, sequence.prompt, &qkv)?;
    }
    device.synchronize()?;
    Ok(clock.elapsed().as_secs_f64() / (PASSES * layers) as f64)
}

/// The speed of greedy decoding after the prompt, which the cache holds. Each token waits for the
/// device.
pub fn tokens_a_second(model: &Model, cache: &mut dyn Cache, sequence: Sequence) -> Result<f64> {
    let clock = Instant::now();
    let mut tokens = model.greedy(&[0], sequence.prompt, cache).take(sequence.generated);
    tokens.try_for_each(|token| token.map(drop))?;
    Ok(sequence.generated as f64 / clock.elapsed().as_secs_f64())
}

fn random_projection(config: &Config, device: &Device, tokens: usize) -> Result<Tensor> {
    Ok(Tensor::randn(0_f32, 1.0, (tokens, config.packed_heads(), config.head_dim), device)?)
}

/// The largest difference, as a share of the largest exact value.
pub fn difference(own: &Tensor, exact: &Tensor) -> Result<f32> {
    let errors = (own - exact)?.abs()?;
    // A maximum would pass over NaN.
    ensure!(errors.sum_all()?.to_scalar::<f32>()?.is_finite(), "a result isn't finite");
    Ok(errors.max_all()?.to_scalar::<f32>()? / exact.abs()?.max_all()?.to_scalar::<f32>()?)
}
