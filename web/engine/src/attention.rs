//! Attention: a model's cache in each format, with its size, its time and its error.

use std::collections::VecDeque;

use kvrope::bench::{self, Options, Runner, Values};
use kvrope::{Cache, CacheLayout, DType, Device, Format, Preset};
use serde::Serialize;
use tsify::{Ts, Tsify};
use wasm_bindgen::prelude::*;

use crate::model::ModelChoice;
use crate::playground::keys;
use crate::refusal::refusal;
use crate::{Engine, Result, norm, require_alive};

/// The error is that of one KV head over at most this many tokens, which the page can make quickly.
const MOST_SAMPLED_TOKENS: u64 = 4096;
/// With the made-up keys, scores then differ about as much as a model's do.
const QUERY_SIZE: f32 = 8.0;
/// The layers that are timed in turns fill at least this, so that a GPU's cache holds none.
const LEAST_GPU_MEMORY: u64 = 512 << 20;

/// What was measured for one format.
#[derive(Serialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct FormatRow {
    format: String,
    /// Of one layer's cache.
    bytes: u64,
    /// The root mean square of the output's errors over that of the output from an f32 cache.
    relative_error: f64,
    /// For one new token in one layer.
    micros: Option<f64>,
    /// Why there is no time.
    problem: Option<String>,
}

#[wasm_bindgen]
pub struct AttentionRun {
    sample: Sample,
    /// The output from an f32 cache.
    exact: Vec<f32>,
    /// The formats still to measure, with their workloads' names.
    queue: VecDeque<(Format, String)>,
    runner: Runner,
}

#[wasm_bindgen]
impl AttentionRun {
    /// Queues the usual formats, or every one, but none that can't hold this model's heads.
    pub async fn start(
        engine: &Engine,
        choice: Ts<ModelChoice>,
        tokens: u32,
        everything: bool,
    ) -> Result<Self> {
        let (device, tokens) = (engine.gpu()?, u64::from(tokens));
        let config = choice.to_rust()?.of_one_layer().map_err(refusal)?;
        let model = bench::Model::from_config(&config).map_err(refusal)?;
        let sample = Sample::new(device, &model, tokens);
        let (queue, workloads) = formats(&model, everything)
            .filter_map(|format| Some((format, bench::attention_for(&model, format, tokens).ok()?)))
            .map(|(format, workload)| ((format, workload.to_string()), workload))
            .unzip();

        // Two layers of 16 bits take as much as one of f32, and the rest is for the queries.
        let (exact, bytes) = sample.attend(DType::F32.into()).await?;
        let least = if device.info().kind().is_gpu() { LEAST_GPU_MEMORY } else { 0 };
        let memory = Some(least.max(bytes + (2 << 20)));
        let options = Options { workloads, memory, ..Options::default() };
        Ok(Self { runner: Runner::start(device, &options).await?, sample, exact, queue })
    }

    pub fn remaining(&self) -> usize {
        self.queue.len()
    }

    pub async fn step(&mut self) -> Result<Ts<FormatRow>> {
        let (format, name) = self.queue.pop_front().ok_or_else(|| JsError::new("it has ended"))?;
        // A workload that runs out of memory comes again at half its size.
        while self.runner.remaining() > self.queue.len() {
            self.runner.step().await;
            require_alive(&self.sample.device).await?;
        }
        let run = self.runner.results();
        let timed = run.workloads.iter().find(|timed| timed.name == name);
        let failure = run.failures.iter().find(|failure| failure.name == name);
        let problem = failure.map_or("this adapter has no room for it", |failure| &failure.error);

        let (found, bytes) = self.sample.attend(format).await?;
        let errors = Vec::from_iter(found.iter().zip(&self.exact).map(|(a, b)| a - b));
        let row = FormatRow {
            format: format.to_string(),
            bytes,
            relative_error: norm(&errors) / norm(&self.exact),
            micros: timed.map(|timed| timed.median_us),
            problem: timed.is_none().then(|| problem.into()),
        };
        Ok(row.into_ts()?)
    }
}

/// The first is bf16, which the others are compared with.
fn formats(model: &bench::Model, everything: bool) -> impl Iterator<Item = Format> {
    let mut formats = Vec::from([DType::Bf16, DType::F8E4M3, DType::Q8_0].map(Format::new));
    let q4_0 = Format::new(DType::Q4_0);
    formats.extend([q4_0, q4_0.hadamard(model.head_size as u32), Preset::NvFp4.into()]);
    // Without scales, `i8` and `e2m1` have too little range for a model.
    let left_out = [DType::F32, DType::I8, DType::E2M1].map(Format::new);
    let is_other = |format: &Format| !left_out.contains(format) && !formats.contains(format);
    let others = Vec::from_iter(Format::all().filter(|format| everything && is_other(format)));
    formats.into_iter().chain(others)
}

/// Made-up tokens of one KV head, and a query for each head of its group.
struct Sample {
    device: Device,
    model: bench::Model,
    context: u64,
    /// The tokens, the queries, and the sizes of a key and of a value.
    sizes: [u64; 4],
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Sample {
    fn new(device: &Device, model: &bench::Model, context: u64) -> Self {
        let (tokens, queries) = (context.min(MOST_SAMPLED_TOKENS), model.q_heads / model.kv_heads);
        let (key_size, value_size) = match model.values {
            Values::Heads(size) => (model.head_size, size),
            Values::Latent(size) => (size + model.head_size, size),
        };
        let mut random = fastrand::Rng::with_seed(0);
        let mut uniform =
            |len, size: f32| Vec::from_iter((0..len).map(|_| size * (2.0 * random.f32() - 1.0)));
        Self {
            device: device.clone(),
            model: model.clone(),
            context,
            sizes: [tokens, queries, key_size, value_size],
            queries: uniform(queries * key_size, QUERY_SIZE),
            keys: keys(&Vec::from_iter(0..tokens as i32), key_size),
            values: uniform(tokens * value_size, 1.0),
        }
    }

    /// The output from a cache in `format`, and the bytes of such a cache for the whole layer.
    async fn attend(&self, format: Format) -> kvrope::Result<(Vec<f32>, u64)> {
        let (device, [tokens, queries, key_size, value_size]) = (&self.device, self.sizes);
        let layout = CacheLayout::new(format, [1, tokens, 1, key_size]).value_size(value_size);
        let cache = layout.zeros(device)?;
        let k = device.tensor(&self.keys, &[tokens, 1, key_size])?;
        let v = device.tensor(&self.values, &[tokens, 1, value_size])?;
        let slots = device.tensor(&Vec::from_iter(0..tokens as i32), &[tokens])?;
        device.run(&cache.append(&k, &v, &slots)?)?;

        let q = device.tensor(&self.queries, &[1, 1, queries, key_size])?;
        let out = device.zeros(DType::F32, &[1, 1, queries, value_size])?;
        device.run(&cache.attend(&q, &out)?)?;
        // A latent is stored once, as a part of its key.
        let stored = match self.model.values {
            Values::Heads(_) => cache,
            Values::Latent(_) => Cache::over(format, cache.k, None)?,
        };
        let bytes = stored.nbytes() / tokens * self.model.kv_heads * self.context;
        Ok((out.to_vec_async().await?, bytes))
    }
}
