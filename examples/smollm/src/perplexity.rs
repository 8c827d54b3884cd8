//! How well the model predicts a text.

use anyhow::{Result, ensure};
use candle_core::{D, Tensor};

use crate::Model;
use crate::cache::Cache;

/// With so few, each token finds its latest neighbours exact, as it does in decoding.
const TOKENS_A_STEP: usize = 16;

/// The model's prediction of each token of a text from those before it.
pub struct Predictions {
    /// Log-probabilities, `[tokens, vocabulary]` for each step.
    steps: Vec<Tensor>,
    /// The mean of −log p over the text's own tokens.
    surprise: f64,
    count: f64,
}

impl Predictions {
    pub fn new(model: &Model, cache: &mut dyn Cache, text: &[u32]) -> Result<Self> {
        ensure!(text.len() > 1, "the text needs at least two tokens");
        let (inputs, targets) = (&text[..text.len() - 1], &text[1..]);
        let (mut steps, mut total) = (Vec::new(), 0.0);
        for (inputs, targets) in inputs.chunks(TOKENS_A_STEP).zip(targets.chunks(TOKENS_A_STEP)) {
            let logits = model.logits(inputs, steps.len() * TOKENS_A_STEP, cache)?;
            let log_p = candle_nn::ops::log_softmax(&logits, D::Minus1)?;
            let targets = Tensor::new(targets, log_p.device())?.unsqueeze(1)?;
            total += sum(&log_p.gather(&targets, 1)?)?;
            steps.push(log_p);
        }
        let count = targets.len() as f64;
        Ok(Self { steps, surprise: -total / count, count })
    }

    pub fn perplexity(&self) -> f64 {
        self.surprise.exp()
    }

    /// The mean Kullback-Leibler divergence from `exact`, in nats a token. Unlike perplexity, it
    /// can't improve by luck.
    pub fn divergence(&self, exact: &Self) -> Result<f64> {
        let step = |(own, exact): (&Tensor, &Tensor)| sum(&(exact.exp()? * (exact - own)?)?);
        Ok(self.steps.iter().zip(&exact.steps).map(step).sum::<Result<f64>>()? / self.count)
    }
}

/// Adds the rows' sums in f64.
fn sum(rows: &Tensor) -> Result<f64> {
    Ok(rows.sum(1)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
}
