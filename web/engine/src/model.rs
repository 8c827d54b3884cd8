//! A model's keys and their rotation, from its `config.json`.

use kvrope::{
    ApplyRope, ConfigAdvice, ConfigError, DType, Device, Error, HfConfig, Rope, RopeMode, Tensor,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tsify::{Ts, Tsify};
use wasm_bindgen::prelude::*;

use crate::Result;
use crate::refusal::refusal;

/// Several times any real model's, and little enough to read back at each step of a slider.
const MOST_ELEMENTS_A_TOKEN: u64 = 1 << 16;
/// It covers the position that the page starts at.
const FIRST_SEQ_LEN: u32 = 1 << 18;

#[derive(Clone, Deserialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct ModelChoice {
    /// The text of a `config.json`.
    config: String,
    /// For a family that kvrope doesn't know, or permuted weights.
    #[tsify(optional)]
    pairing: Option<Pairing>,
    /// For a model whose layer types differ. The default is the first.
    #[tsify(optional)]
    layer_type: Option<String>,
    /// For a model whose rotation depends on the sequence's length.
    #[tsify(optional)]
    seq_len: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub enum Pairing {
    Halves,
    Neighbours,
}

#[derive(Serialize, Tsify)]
#[serde(rename_all = "camelCase")]
pub struct ModelFacts {
    heads: u64,
    head_size: u64,
    rotated: usize,
    pairing: Pairing,
    /// The length that the rotation is for, if it depends on that.
    seq_len: Option<u32>,
}

pub struct Model {
    pub heads: u64,
    pub head_size: u64,
    pub rope: Rope,
}

#[wasm_bindgen(js_name = describeModel)]
pub fn describe_model(choice: Ts<ModelChoice>) -> Result<Ts<ModelFacts>> {
    let choice = choice.to_rust()?;
    let Model { heads, head_size, rope } = Model::new(&choice)?;
    let at = |tokens| Model::read(&ModelChoice { seq_len: Some(tokens), ..choice.clone() });
    let follows_length = at(1).map(|short| short.rope) != at(u32::MAX).map(|long| long.rope);
    let seq_len = follows_length.then(|| choice.seq_len.unwrap_or(FIRST_SEQ_LEN));
    let rotated = 2 * rope.frequencies()?.len();
    let pairing =
        if rope.mode() == RopeMode::Normal { Pairing::Neighbours } else { Pairing::Halves };
    Ok(ModelFacts { heads, head_size, rotated, pairing, seq_len }.into_ts()?)
}

/// The layer types to choose from, which are none unless they differ. One may have no rotation, and
/// the others can still be chosen then.
#[wasm_bindgen(js_name = layerTypes)]
pub fn layer_types(choice: Ts<ModelChoice>) -> Result<Vec<String>> {
    Ok(choice.to_rust()?.parse().map(|config| differing_layers(&config)).unwrap_or_default())
}

/// Those with a rotation come first.
fn differing_layers(config: &HfConfig) -> Vec<String> {
    let row = config.head_dim().and(config.kv_heads()).and(config.latent_dim());
    let Err(Error::Config(ConfigError::LayerTypeNeeded { mut known, .. })) = config.rope().and(row)
    else {
        return Vec::new();
    };
    known.sort_by_cached_key(|name| config.clone().layer_type(name).rope().is_err());
    known
}

impl ModelChoice {
    fn parse(&self) -> kvrope::Result<HfConfig> {
        let config =
            HfConfig::parse(&self.config)?.seq_len(self.seq_len.unwrap_or(FIRST_SEQ_LEN).into());
        Ok(match self.pairing {
            Some(Pairing::Halves) => config.mode(RopeMode::Neox),
            Some(Pairing::Neighbours) => config.mode(RopeMode::Normal),
            None => config,
        })
    }

    pub fn of_one_layer(&self) -> kvrope::Result<HfConfig> {
        let mut config = self.parse()?;
        // An edit of the config can take away the layer type that was chosen.
        let known = differing_layers(&config);
        let chosen = known.iter().find(|&name| Some(name) == self.layer_type.as_ref());
        if let Some(layer_type) = chosen.or(known.first()) {
            config = config.layer_type(layer_type);
        }
        // The page shows a rotation, so it takes a layer that has one.
        if let Err(Error::Config(error)) = config.rope()
            && let Some(ConfigAdvice::Layer { rotating }) = error.advice()
        {
            config = config.layer(rotating);
        }
        Ok(config)
    }

    /// Whether the text is some other JSON object, such as a generation config or Mistral's params.
    fn is_another_file(&self) -> bool {
        let fields = serde_json::from_str::<Map<String, Value>>(&self.config);
        let marks = ["model_type", "num_attention_heads"];
        fields.is_ok_and(|fields| !marks.iter().any(|&mark| fields.contains_key(mark)))
    }
}

impl Model {
    pub fn new(choice: &ModelChoice) -> Result<Self> {
        let model = Self::read(choice).map_err(|error| match choice.is_another_file() {
            true => JsError::new(
                "This isn't a model's config.json, which has a model_type and num_attention_heads. \
                 Take the file of that name from the model's Hugging Face repository",
            ),
            false => refusal(error),
        })?;
        let Self { heads, head_size, .. } = model;
        if heads * head_size > MOST_ELEMENTS_A_TOKEN {
            return Err(JsError::new(&format!(
                "A token has {heads} keys of {head_size} elements, and this page takes \
                 {MOST_ELEMENTS_A_TOKEN} elements in all. Give the config fewer heads"
            )));
        }
        Ok(model)
    }

    fn read(choice: &ModelChoice) -> kvrope::Result<Self> {
        let config = choice.of_one_layer()?;
        // In latent attention a row holds the latent, and then the rotary key.
        let (rope, latent) = (config.rope()?, config.latent_dim()?.unwrap_or(0) as u64);
        let (heads, head_size) = (config.kv_heads()? as u64, latent + config.head_dim()? as u64);
        let offset = (latent + rope.span().start) as u32;
        Ok(Self { heads, head_size, rope: rope.offset(offset) })
    }

    /// Text has the same position on every axis.
    pub fn positions(&self, device: &Device, positions: &[i32]) -> Result<Tensor<'static>> {
        let tokens = positions.len() as u64;
        Ok(if self.rope.has_axes() {
            device.tensor(&positions.repeat(3), &[3, tokens])?
        } else {
            device.tensor(positions, &[tokens])?
        })
    }

    /// Rotates one head for each of `positions` on `device`.
    pub async fn rotate(
        &self,
        device: &Device,
        heads: &[f32],
        positions: &[i32],
    ) -> Result<Vec<f32>> {
        let shape = [positions.len() as u64, 1, self.head_size];
        let (src, dst) = (device.tensor(heads, &shape)?, device.zeros(DType::F32, &shape)?);
        let table = device.rope(&self.rope)?;
        device.run(&ApplyRope::new(&src, &self.positions(device, positions)?, &dst, &table))?;
        Ok(dst.to_vec_async().await?)
    }
}
