//! A model's rotation from its Hugging Face `config.json`, as transformers 5 reads it.
//!
//! A wrong rotation gives no error later, only a worse model, so nothing here is guessed: a value
//! comes from the file or from what its family is known to do, and anything else is refused.

mod error;
mod family;
mod json;
mod model;
mod pairing;
mod parameters;
mod scaling;

use serde_json::Value;

pub use self::error::ConfigError;
use self::family::Family;
use self::json::Field;
use self::model::Model;
use self::parameters::Parameters;
use self::scaling::Spectrum;
use crate::{Rope, RopeMode};

type Result<T> = std::result::Result<T, ConfigError>;

impl Rope {
    /// The rotation of the model that this Hugging Face `config.json` describes.
    ///
    /// Use [`HfConfig`] to give the pairing, a layer type or a sequence length.
    ///
    /// ```
    /// let json = r#"{"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9}"#;
    /// let rope = kvrope::Rope::from_hf_config(json)?;
    /// assert_eq!(rope.frequencies()?.len(), 32);
    /// # Ok::<(), kvrope::Error>(())
    /// ```
    pub fn from_hf_config(json: &str) -> crate::Result<Self> {
        HfConfig::parse(json)?.rope()
    }
}

/// A Hugging Face `config.json`, and what it can't know: how the weights are laid out, which
/// layer is meant, and how long the sequence is.
///
/// Every failure is an [`Error::Config`](crate::Error::Config) that names the field.
///
/// ```
/// use kvrope::{HfConfig, RopeMode};
///
/// let json = r#"{"model_type": "gemma3", "text_config": {"rope_local_base_freq": 10000}}"#;
/// let local = HfConfig::parse(json)?.layer_type("sliding_attention");
/// assert_eq!((local.heads()?, local.kv_heads()?, local.head_dim()?), (8, 4, 256));
/// assert_eq!(local.rope()?.mode(), RopeMode::Neox);
/// # Ok::<(), kvrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct HfConfig {
    file: Value,
    family: Option<Family>,
    mode: Option<RopeMode>,
    seq_len: Option<u64>,
    layer_type: Option<String>,
}

impl HfConfig {
    /// Parses the file's text: at most 4 MiB, nested at most 127 levels deep.
    pub fn parse(json: &str) -> crate::Result<Self> {
        let file = json::parse(json)?;
        let root = Field::root(&file);
        let text_config = root.get("text_config");
        text_config.optional(Field::object)?;
        // `text_config` needn't name its family where the outer model always has the same one.
        let named = text_config.get("model_type").or(root.get("model_type"));
        let family = named.optional(Field::text)?.and_then(Family::find);
        Ok(Self { file, family, mode: None, seq_len: None, layer_type: None })
    }

    /// Sets the pairing, which otherwise follows from `model_type`.
    ///
    /// An unknown family needs it, and so do permuted weights: GGUF's Llama is
    /// [`RopeMode::Normal`]. `Normal` and `Neox` leave out `mrope_section`, which is right for text.
    pub fn mode(mut self, mode: RopeMode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Sets the sequence's length, for the `dynamic` and `longrope` scalings.
    ///
    /// Without it they give the rotation for a sequence within the original context.
    pub fn seq_len(mut self, tokens: u64) -> Self {
        self.seq_len = Some(tokens);
        self
    }

    /// Chooses a layer type, such as `sliding_attention`, in a model whose layer types differ.
    ///
    /// It changes nothing where all layers share their settings.
    pub fn layer_type(mut self, name: impl Into<String>) -> Self {
        self.layer_type = Some(name.into());
        self
    }

    /// The rotation of queries and keys.
    pub fn rope(&self) -> crate::Result<Rope> {
        let (mode, sections, spectrum) = self.read(|model| {
            if model.special_flag("alibi")? == Some(true) {
                return Err(ConfigError::NoRope { field: model.stated("alibi").path() });
            }
            let parameters = Parameters::new(model)?;
            let mode = self.mode.map_or_else(|| pairing::family_mode(&parameters), Ok)?;
            let spectrum = Spectrum::new(&parameters, self.seq_len)?;
            let sections = pairing::sections(&parameters, mode, spectrum.frequencies.len())?;
            Ok((mode, sections, spectrum))
        })?;
        let rope =
            Rope::from_frequencies(mode, spectrum.frequencies).attn_factor(spectrum.magnitude);
        Ok(match sections {
            Some(sections) => rope.sections(sections),
            None => rope,
        })
    }

    /// The size of a query or key head; in latent attention, of its rotary part.
    pub fn head_dim(&self) -> crate::Result<usize> {
        Ok(self.read(|model| model.head_dim())?)
    }

    /// The number of query heads.
    pub fn heads(&self) -> crate::Result<usize> {
        Ok(self.read(|model| model.heads())?)
    }

    /// The number of key heads; in latent attention 1, the rotary key that all heads share.
    pub fn kv_heads(&self) -> crate::Result<usize> {
        Ok(self.read(|model| model.kv_heads())?)
    }

    /// Reads a value for the chosen layer type or, if none is, the value that all of them share.
    fn read<T: PartialEq>(&self, read: impl Fn(&Model) -> Result<T>) -> Result<T> {
        let model = Model::new(&self.file, self.family.as_ref());
        let known = parameters::layer_types(&model)?;
        let Some((first, others)) = known.split_first() else { return read(&model) };

        let ask =
            || ConfigError::LayerTypeNeeded { known: known.iter().map(|&k| k.into()).collect() };
        let read_layer = |name| read(&model.of_layer_type(name));
        match self.layer_type.as_deref() {
            Some(chosen) if known.contains(&chosen) => read_layer(chosen),
            Some(_) => Err(ask()),
            None => {
                let value = read_layer(first);
                if others.iter().all(|other| read_layer(other) == value) {
                    value
                } else {
                    Err(ask())
                }
            }
        }
    }
}
