//! A model's rotation from its Hugging Face `config.json`, as transformers 5 reads it.
//!
//! A wrong rotation gives no error later, only a worse model, so nothing here is guessed: a value
//! comes from the file or from what its family is known to do, and anything else is refused.

mod error;
mod family;
mod field;
mod json;
mod layers;
mod model;
mod pairing;
mod parameters;
mod scaling;
mod shape;
mod skipping;
mod source;
mod unread;

use serde_json::Value;

pub use self::error::{ConfigAdvice, ConfigError};
use self::family::Family;
#[cfg(feature = "bench")]
pub(crate) use self::family::model_types;
use self::layers::LayerTypes;
use self::model::{Model, Place};
use self::pairing::Pairing;
use self::parameters::Parameters;
use self::scaling::Spectrum;
use crate::rope::{Rope, RopeMode};

type Result<T> = std::result::Result<T, ConfigError>;

impl Rope {
    /// The rotation of the model that this Hugging Face `config.json` describes.
    ///
    /// Use [`HfConfig`] to give the pairing, a layer or a sequence length.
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
    family: Family,
    mode: Option<RopeMode>,
    seq_len: Option<u64>,
    layer_type: Option<String>,
    layer: Option<usize>,
    dismissed: Vec<String>,
}

impl HfConfig {
    /// Parses the file's text: at most 4 MiB, nested at most 127 levels deep.
    pub fn parse(json: &str) -> crate::Result<Self> {
        let file = json::parse(json)?;
        let family = Place::find(&file)?.family()?;
        Ok(Self {
            file,
            family,
            mode: None,
            seq_len: None,
            layer_type: None,
            layer: None,
            dismissed: Vec::new(),
        })
    }

    /// Sets the pairing, which otherwise follows from `model_type`.
    ///
    /// An unknown family needs it, and so do permuted weights: GGUF's Llama is
    /// [`RopeMode::Normal`]. `Normal` and `Neox` give every pair one position, which is right for text.
    pub fn mode(mut self, mode: RopeMode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Sets the most tokens that the sequence will have. The `dynamic` and `longrope` scalings need
    /// it, since their rotation changes past the original context.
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

    /// Chooses a layer by its number, from 0, and with it the type that the file lists for it.
    ///
    /// A model needs this if only some of its layers have RoPE, as in Llama 4 and SmolLM3. For the
    /// others, [`rope`](Self::rope) gives [`ConfigError::NoRope`].
    pub fn layer(mut self, number: usize) -> Self {
        self.layer = Some(number);
        self
    }

    /// Dismisses a field that an [`UnknownField`](ConfigError::UnknownField) or
    /// [`Unsupported`](ConfigError::Unsupported) error names, by its path or its last key.
    ///
    /// A field that is understood is still read.
    pub fn ignore(mut self, field: impl Into<String>) -> Self {
        self.dismissed.push(field.into());
        self
    }

    /// The fields that look as if they concern RoPE or the heads, and aren't read.
    ///
    /// In a known family its model doesn't read them for that either. In any other, each is an
    /// error until it is [dismissed](Self::ignore).
    pub fn ignored_fields(&self) -> Vec<String> {
        self.model().map(|model| unread::fields(&model)).unwrap_or_default()
    }

    /// The names that [`layer_type`](Self::layer_type) tells apart, in alphabetical order.
    pub fn layer_types(&self) -> crate::Result<Vec<String>> {
        let model = self.model()?;
        Ok(LayerTypes::of(&model)?.used.into_iter().map(String::from).collect())
    }

    /// The rotation of queries and keys.
    pub fn rope(&self) -> crate::Result<Rope> {
        let (rope, model) = (self.rope_where_rotated()?, self.model()?);
        skipping::require_rotation(&Model { layer_type: self.chosen_type(&model), ..model })?;
        Ok(rope)
    }

    /// The rotation of the chosen layers that have one.
    pub(crate) fn rope_where_rotated(&self) -> crate::Result<Rope> {
        let (model, family) = (self.model()?, &self.family);
        let reason = family.reason.as_ref().map(|path| model.file.at(path));
        let field = reason.as_ref().unwrap_or(&model.place.model_type).path();
        if family.no_rope {
            return Err(ConfigError::NoRope { field }.into());
        }
        if let Some(reason) = family.unsupported.clone().filter(|_| !self.is_dismissed(&field)) {
            return Err(ConfigError::Unsupported { field, reason }.into());
        }
        self.read(|model| {
            let layer_theta = model.special("layer_theta");
            if layer_theta.is_zero() {
                return Err(ConfigError::NoRope { field: layer_theta.path() });
            }
            let parameters = Parameters::new(model)?;
            let pairing = match self.mode {
                Some(mode) => Pairing::of_mode(mode),
                None => Pairing::of_family(&parameters)?,
            };
            let Spectrum { frequencies, magnitude } = Spectrum::new(&parameters, self.seq_len)?;
            let unrotated = model.head_dim()? - 2 * frequencies.len();
            let sign = if family.inverse { -1.0 } else { 1.0 };
            let frequencies: Vec<_> = frequencies.into_iter().map(|each| sign * each).collect();
            Ok(pairing
                .rope(&parameters, frequencies)?
                .attn_factor(magnitude)
                .offset(if family.rotates_last { unrotated as u32 } else { 0 }))
        })
    }

    /// The size of a query or key head; in latent attention, of its rotary part.
    pub fn head_dim(&self) -> crate::Result<usize> {
        self.read(|model| model.head_dim())
    }

    /// The number of query heads.
    pub fn heads(&self) -> crate::Result<usize> {
        self.read(|model| model.heads())
    }

    /// The number of key heads; in latent attention 1, the rotary key that all heads share.
    pub fn kv_heads(&self) -> crate::Result<usize> {
        self.read(|model| model.kv_heads())
    }

    /// The size of a value head; in latent attention, of one that the latent is expanded to.
    pub fn value_dim(&self) -> crate::Result<usize> {
        self.read(|model| model.value_dim())
    }

    /// In latent attention, the size of the latent, which is cached beside the rotary key in place
    /// of the values.
    pub fn latent_dim(&self) -> crate::Result<Option<usize>> {
        self.read(|model| model.latent_dim())
    }

    /// Whether the rotated keys also serve as the values, so that only they are cached, as in
    /// DeepSeek V4.
    pub fn values_are_keys(&self) -> crate::Result<bool> {
        self.read(|model| Ok(model.family.values_are_keys))
    }

    /// Whether the keys' norm multiplies by 1 plus its stored weight, as in Gemma 3. If keys have
    /// no norm, whether the model's other norms do.
    pub fn norm_adds_one(&self) -> crate::Result<bool> {
        if self.family.is_known() {
            return Ok(self.family.norm_adds_one);
        }
        let field = self.model()?.place.model_type.path();
        let reason = "names no family whose norm is known".into();
        Err(ConfigError::Unsupported { field, reason }.into())
    }

    fn model(&self) -> Result<Model<'_>> {
        let model = Model { layer_number: self.layer, ..Model::new(&self.file, &self.family)? };
        let Some(layer) = self.layer else { return Ok(model) };
        let listed = model.file.get("layer_types").list().ok().map(Vec::len);
        let count = skipping::layer_count(&model)?.or(listed);
        if layer >= count.unwrap_or(skipping::MAX_LAYERS as usize) {
            let field = model.file.get("num_hidden_layers");
            return Err(
                field.unexpected(format!("more than {layer}, the layer that was asked for"))
            );
        }
        Ok(model)
    }

    fn chosen_type<'a>(&'a self, model: &Model<'a>) -> Option<&'a str> {
        let listed = |layer| model.file.get("layer_types").entry(layer).text().ok();
        self.layer_type.as_deref().or_else(|| self.layer.and_then(listed))
    }

    fn is_dismissed(&self, path: &str) -> bool {
        self.dismissed.iter().any(|name| name == path || path.rsplit('.').next() == Some(name))
    }

    /// Reads a value, unless the file may hold more about it than is understood.
    fn read<T: PartialEq>(&self, read: impl Fn(&Model) -> Result<T>) -> crate::Result<T> {
        let model = self.model()?;
        if !self.family.is_known()
            && let Some(field) = unread::fields(&model).into_iter().find(|f| !self.is_dismissed(f))
        {
            return Err(ConfigError::UnknownField { field }.into());
        }
        Ok(LayerTypes::of(&model)?.read(&model, self.chosen_type(&model), read)?)
    }
}
