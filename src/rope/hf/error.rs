//! Why a `config.json` gives no rotation.

use crate::rope::RopeMode;

/// Why a `config.json` gives no [`Rope`](crate::Rope).
///
/// A `field` is a path from the top of the file, such as `text_config.rope_scaling.factor`. A
/// message is written for a Rust programmer. To tell anyone else, take the [`problem`](Self::problem),
/// and put the [`advice`](Self::advice) in the terms of your own options.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The text is longer than a configuration can be.
    #[error("config.json has {bytes} bytes; the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The length of the text.
        bytes: usize,
        /// The longest text that is read.
        limit: usize,
    },

    /// The text is not a JSON object, or is nested too deeply.
    #[error("config.json is not a JSON object: {reason}")]
    #[non_exhaustive]
    Syntax {
        /// What is wrong, and at which line and column.
        reason: String,
    },

    /// A field is absent or null, and has no default.
    #[error("config.json lacks `{field}`")]
    #[non_exhaustive]
    Missing {
        /// The field.
        field: String,
    },

    /// A field has the wrong type, is out of range, or contradicts the rest of the file.
    #[error("`{field}` in config.json is {found}; expected {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The field.
        field: String,
        /// Its value, cut short if it is long.
        found: String,
        /// What it may be.
        expected: String,
    },

    /// The file names a scaling that has no formula here.
    #[error(
        "`{field}` in config.json is the unknown scaling {name}; the known ones are default, \
         linear, dynamic, yarn, llama3, longrope and proportional"
    )]
    #[non_exhaustive]
    UnknownScaling {
        /// The field that names it.
        field: String,
        /// Its name, in quotes.
        name: String,
    },

    /// The file doesn't settle the pairing: give it with [`HfConfig::mode`](crate::HfConfig::mode).
    #[error(
        "give the pairing with `HfConfig::mode`: {}{}",
        self.problem(),
        for_text.map(|mode| format!("; `RopeMode::{mode:?}` is right for text alone")).unwrap_or_default()
    )]
    #[non_exhaustive]
    ModeNeeded {
        /// The field that leaves it open, usually `model_type`.
        field: String,
        /// How it does.
        reason: String,
        /// The mode that is right for text, if only the positions of pictures are in doubt.
        for_text: Option<RopeMode>,
    },

    /// The layer types differ, and none of them was chosen with
    /// [`HfConfig::layer_type`](crate::HfConfig::layer_type).
    #[error("{}; give `HfConfig::layer_type` one of: {}", self.problem(), known.join(", "))]
    #[non_exhaustive]
    LayerTypeNeeded {
        /// The layer types in the file.
        known: Vec<String>,
    },

    /// Only some of the layers have RoPE, and none was chosen with
    /// [`HfConfig::layer`](crate::HfConfig::layer).
    #[error("{}; ask for each with `HfConfig::layer`", self.problem())]
    #[non_exhaustive]
    LayerNeeded {
        /// The field that tells them apart.
        field: String,
        /// The first layer that has it.
        rotating: usize,
    },

    /// The rotation depends on how long the sequence is: give that with
    /// [`HfConfig::seq_len`](crate::HfConfig::seq_len).
    #[error("{}; give the most tokens that it will have with `HfConfig::seq_len`", self.problem())]
    SeqLenNeeded,

    /// The model, or this layer or layer type, doesn't rotate its keys.
    #[error("this model or layer has no RoPE, by `{field}` in config.json")]
    #[non_exhaustive]
    NoRope {
        /// The field that says so.
        field: String,
    },

    /// [`RopeMode::Vision`](crate::RopeMode::Vision) was asked for; only the language model's
    /// settings are read.
    #[error("config.json gives the language model's rotation, which can't have the vision mode")]
    VisionMode,

    /// In a family that isn't known, a field looks as if it concerns RoPE or the heads, and isn't
    /// understood. If it is harmless, say so with [`HfConfig::ignore`](crate::HfConfig::ignore).
    #[error("{}; if it doesn't, dismiss it with `HfConfig::ignore`", self.problem())]
    #[non_exhaustive]
    UnknownField {
        /// The first such field.
        field: String,
    },

    /// The answer isn't in the file, or isn't one that a [`Rope`](crate::Rope) can express.
    #[error("`{field}` in config.json {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The field that shows it, usually `model_type`.
        field: String,
        /// How it does.
        reason: String,
    },
}

/// The option of [`HfConfig`](crate::HfConfig) that gets past a [`ConfigError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigAdvice<'a> {
    /// Give the [`mode`](crate::HfConfig::mode).
    Mode {
        /// The one that is right for text, where that is known.
        for_text: Option<RopeMode>,
    },
    /// Give one of these as the [`layer_type`](crate::HfConfig::layer_type).
    LayerType(&'a [String]),
    /// Give a [`layer`](crate::HfConfig::layer).
    Layer {
        /// The first that has RoPE.
        rotating: usize,
    },
    /// Give the [`seq_len`](crate::HfConfig::seq_len).
    SeqLen,
    /// [`ignore`](crate::HfConfig::ignore) this field, if it is harmless.
    Ignore(&'a str),
}

impl ConfigError {
    /// What is wrong, without the advice. It names nothing but the file's own fields.
    pub fn problem(&self) -> String {
        match self {
            Self::ModeNeeded { field, reason, .. } => format!("`{field}` in config.json {reason}"),
            Self::LayerTypeNeeded { .. } => "config.json has settings for each layer type".into(),
            Self::LayerNeeded { field, .. } => {
                format!("only some layers have RoPE, by `{field}` in config.json or its default")
            }
            Self::SeqLenNeeded => {
                "the scaling in config.json makes the rotation depend on the sequence's length"
                    .into()
            }
            Self::UnknownField { field } => format!(
                "`{field}` in config.json may change the rotation or the heads, and the model's \
                 family is unknown"
            ),
            other => other.to_string(),
        }
    }

    /// What the caller can do, short of changing the file.
    pub fn advice(&self) -> Option<ConfigAdvice<'_>> {
        match self {
            Self::ModeNeeded { for_text, .. } => Some(ConfigAdvice::Mode { for_text: *for_text }),
            Self::LayerTypeNeeded { known } => Some(ConfigAdvice::LayerType(known)),
            Self::LayerNeeded { rotating, .. } => Some(ConfigAdvice::Layer { rotating: *rotating }),
            Self::SeqLenNeeded => Some(ConfigAdvice::SeqLen),
            Self::UnknownField { field } => Some(ConfigAdvice::Ignore(field)),
            _ => None,
        }
    }
}
