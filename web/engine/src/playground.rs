//! Play: one layer's key cache, filled by `append_kv` and read back by `read_kv`.

use kvrope::{DType, Device, RopeTable, Stages};
use serde::{Deserialize, Serialize};
use tsify::{Ts, Tsify};
use wasm_bindgen::prelude::*;

use crate::cache::{Cache, PAGE_SIZE, PAGES, SLOTS};
use crate::model::{Model, ModelChoice};
use crate::refusal::refusal;
use crate::{Engine, Result, largest_error, norm};

const PREVIEW_TOKENS: usize = 32;
/// The order in which pages are handed out. As in a busy engine, it isn't the order in memory.
const FREE_PAGES: [usize; PAGES] = [1, 2, 6, 9, 4, 10, 0, 7, 11, 3, 8, 5];
/// No pair of [`keys`] is longer, unless it has two outliers.
const LONGEST_PAIR: f32 = 6.3;

#[derive(Deserialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct CacheChoice {
    /// A dtype, or a serving engine's format.
    format: String,
    hadamard: bool,
}

/// The first head of the tokens that come next, a row each.
#[derive(Serialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    position: i32,
    width: u64,
    before: Vec<f32>,
    after: Vec<f32>,
    /// The largest difference of `after` from the reference.
    error: f32,
}

/// The first head of each slot, and figures over all heads.
#[derive(Serialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct CacheContents {
    width: u64,
    /// The position of the token in each slot.
    positions: Vec<Option<i32>>,
    values: Vec<f32>,
    /// What storing added to each of `values`.
    errors: Vec<f32>,
    /// The root mean square of the errors over that of the keys. Absent while the cache is empty.
    relative_error: Option<f64>,
    bytes_per_token: u64,
    bits_per_element: f64,
}

#[wasm_bindgen]
impl Engine {
    pub async fn preview(&self, choice: Ts<ModelChoice>, position: i32) -> Result<Ts<Preview>> {
        let model = Model::new(&choice.to_rust()?)?;
        let positions: Vec<_> = (position..).take(PREVIEW_TOKENS).collect();
        let before = keys(&positions, model.head_size);
        let after = model.rotate(&self.device, &before, &positions).await?;
        let exact = model.rotate(&Device::reference(), &before, &positions).await?;
        let error = largest_error(&after, &exact);
        Ok(Preview { position, width: model.head_size, before, after, error }.into_ts()?)
    }
}

#[wasm_bindgen]
pub struct Playground {
    device: Device,
    model: Model,
    table: RopeTable,
    hadamard: Option<u32>,
    cache: Cache,
    /// Each slot's keys in f32, before the cache rounded them.
    unrounded: Vec<f32>,
    positions: Vec<Option<i32>>,
    appended: usize,
}

#[wasm_bindgen]
impl Playground {
    #[wasm_bindgen(constructor)]
    pub fn new(engine: &Engine, model: Ts<ModelChoice>, cache: Ts<CacheChoice>) -> Result<Self> {
        let (device, model) = (engine.device.clone(), Model::new(&model.to_rust()?)?);
        let CacheChoice { format, hadamard } = cache.to_rust()?;
        let peak = LONGEST_PAIR * model.rope.magnitude().abs().max(1.0) as f32;
        let cache = Cache::new(&device, &model, &format, peak).map_err(refusal)?;
        Ok(Self {
            table: device.rope(&model.rope)?,
            hadamard: hadamard.then(|| cache.widest_mix()),
            unrounded: vec![0.0; SLOTS * (model.heads * model.head_size) as usize],
            positions: vec![None; SLOTS],
            appended: 0,
            device,
            model,
            cache,
        })
    }

    /// Stores the tokens at `positions`. In a full cache they replace the oldest.
    pub async fn append(&mut self, positions: Vec<i32>) -> Result<()> {
        for batch in positions.chunks(SLOTS) {
            self.store(batch).await?;
        }
        Ok(())
    }

    pub async fn cache(&self) -> Result<Ts<CacheContents>> {
        let stored = self.cache.read(&self.model).await?;
        let errors: Vec<_> = stored.iter().zip(&self.unrounded).map(|(a, b)| a - b).collect();
        let (width, token_len) = (self.model.head_size, stored.len() / SLOTS);
        let first_heads = |all: &[f32]| {
            all.chunks(token_len).flat_map(|token| &token[..width as usize]).copied().collect()
        };
        let bytes_per_token = self.cache.bytes_per_token;
        let cache = CacheContents {
            width,
            positions: self.positions.clone(),
            values: first_heads(&stored),
            errors: first_heads(&errors),
            relative_error: (self.appended > 0).then(|| norm(&errors) / norm(&self.unrounded)),
            bytes_per_token,
            bits_per_element: 8.0 * bytes_per_token as f64 / token_len as f64,
        };
        Ok(cache.into_ts()?)
    }
}

impl Playground {
    /// Takes no more tokens than there are slots.
    async fn store(&mut self, positions: &[i32]) -> Result<()> {
        let Self { device, model, .. } = &*self;
        let (tokens, token_len) = (positions.len(), model.heads * model.head_size);
        let slots: Vec<_> = (self.appended..).take(tokens).map(slot_of).collect();
        let rows: Vec<_> = slots.iter().map(|&slot| slot as i32).collect();

        let shape = [tokens as u64, model.heads, model.head_size];
        let k = device.tensor(&keys(positions, token_len), &shape)?;
        let k_out = device.zeros(DType::F32, &shape)?;
        let stages = self.hadamard.map_or(Stages::new(), |n| Stages::new().hadamard(n));
        let (at, rows) = (model.positions(device, positions)?, device.tensor(&rows, &shape[..1])?);
        self.cache.append([&k, &at, &rows, &k_out], &self.table, stages)?;

        let unrounded: Vec<f32> = k_out.to_vec_async().await?;
        let written = slots.into_iter().zip(positions).zip(unrounded.chunks(token_len as usize));
        for ((slot, &position), keys) in written {
            self.positions[slot] = Some(position);
            self.unrounded[slot * keys.len()..][..keys.len()].copy_from_slice(keys);
        }
        self.appended += tokens;
        Ok(())
    }
}

fn slot_of(token: usize) -> usize {
    FREE_PAGES[token % SLOTS / PAGE_SIZE] * PAGE_SIZE + token % PAGE_SIZE
}

/// Made-up keys with two traits of real ones: a channel keeps its level from token to token, and a
/// few channels are far larger than the rest. A position always has the same keys.
pub fn keys(positions: &[i32], channels: u64) -> Vec<f32> {
    let token = |&position: &i32| {
        let mut levels = fastrand::Rng::with_seed(u64::MAX);
        let mut noise = fastrand::Rng::with_seed(position.cast_unsigned().into());
        (0..channels).map(move |channel| {
            let size = if channel % 53 == 44 { 6.0 } else { 0.25 + 0.75 * levels.f32() };
            let level = if levels.bool() { size } else { -size };
            level + 0.3 * (noise.f32() - 0.5)
        })
    };
    positions.iter().flat_map(token).collect()
}
