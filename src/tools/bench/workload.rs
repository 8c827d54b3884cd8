//! What is timed: one operation, on one model's heads, at one size.

use std::fmt;

use crate::conformance::OpName;
use crate::{DType, HfConfig, Preset, Result, Rope, RopeMode};

const ROPE_BASE: f64 = 10_000.0;
const USUAL_PAGE_SIZE: u64 = 16;

/// The heads of one attention layer, and their rotation.
#[derive(Clone, Debug)]
pub struct Model {
    /// The number of query heads.
    pub q_heads: u64,
    /// The number of key heads, and of value heads.
    pub kv_heads: u64,
    /// The elements in a head.
    pub head_size: u64,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// What is cached beside the keys.
    pub values: Values,
}

/// What a layer caches beside each key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// A value head of this many elements, in a cache of its own.
    Heads(u64),
    /// A latent of this many elements, before the key in the same row.
    Latent(u64),
}

impl Model {
    /// A model that rotates `dims` elements of each head, in three equal sections if `mode` has any.
    pub fn new(q_heads: u64, kv_heads: u64, head_size: u64, mode: RopeMode, dims: u32) -> Self {
        let mut rope = Rope::new(mode, dims, ROPE_BASE);
        if mode.has_sections() {
            let third = dims / 6;
            rope = rope.sections([dims / 2 - 2 * third, third, third, 0]);
        }
        Self { q_heads, kv_heads, head_size, rope, values: Values::Heads(head_size) }
    }

    /// The layer that a `config.json` describes.
    pub fn from_config(config: &HfConfig) -> Result<Self> {
        let (mut rope, mut head_size) = (config.rope()?, config.head_dim()? as u64);
        let values = if config.values_are_keys()? {
            // The row is then a latent and its rotary end, and nothing else is cached.
            let span = rope.span();
            (rope, head_size) = (rope.offset(0), span.end - span.start);
            Values::Latent(span.start)
        } else if let Some(size) = config.latent_dim()? {
            Values::Latent(size as u64)
        } else {
            Values::Heads(config.value_dim()? as u64)
        };
        let (q_heads, kv_heads) = (config.heads()? as u64, config.kv_heads()? as u64);
        Ok(Self { q_heads, kv_heads, head_size, rope, values })
    }
}

impl Default for Model {
    /// The heads of Llama 3 8B.
    fn default() -> Self {
        Self::new(32, 8, 128, RopeMode::Neox, 128)
    }
}

/// How a workload differs from the plain form of its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    /// `cpy` swaps the token and head axes.
    Permuted,
    /// `cpy` transposes a square matrix.
    Transposed,
    /// `set` replaces half of each row of a square matrix, in a copy of it.
    Copying,
    /// `set` replaces half of each row of a square matrix, and touches nothing else.
    InPlace,
    /// Q and K get an RMS norm with a weight.
    Norm,
    /// Every head gets one Hadamard transform.
    Hadamard,
    /// The same result from `rope` and `set_rows`, through an f32 tensor.
    Unfused,
    /// Q is written in the cache's fp8 type.
    QFp8,
    /// Q, K and V are slices of one tensor, and Q is rotated in place.
    Packed,
    /// The caches have head-major pages.
    Paged,
    /// The model is DeepSeek V3, whose values are a latent.
    Latent,
    /// `read_kv` undoes that transform, and rotates K by deltas.
    HadamardDeltas,
    /// `move_kv` lists slots, and promises that no destination is a source.
    Slots,
    /// `move_kv` lists slots with no such promise, and so goes through scratch memory.
    Staged,
    /// `move_kv` lists pages with that promise, or attention finds its entries in shuffled ones.
    Pages,
    /// K and V alone, with the caches in this preset's pages.
    Preset(Preset),
    /// The caches have a scale for each head, in a tensor, and divide by it.
    StaticScales,
    /// The angles come from a table in the inputs' dtype.
    CosSin,
    /// K's cache has pages of five axes, and V's transposed ones.
    KeyPages,
    /// V's cache is transposed, and its slots are in order. `cpy` writes only that, from slot 1.
    TransposedV,
    /// Every input and output starts this many bytes off a vector's alignment.
    Off(u64),
    /// The call was prepared for a rotation of the whole head.
    Unprepared,
    /// Attention has ggml's mask in place of lengths.
    Mask,
    /// One sequence is long and the others short, in shuffled pages.
    Ragged,
    /// Each sequence has four query tokens.
    Drafts,
    /// The caches have no pages, and tokens are written and read in the order of their slots.
    Flat,
    /// The caches have pages of so many slots, which are shuffled, and which tokens fill in order.
    PagesOf(u64),
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Permuted => "permuted",
            Self::Transposed => "transposed",
            Self::Copying => "copying",
            Self::InPlace => "in-place",
            Self::Norm => "norm",
            Self::Hadamard => "hadamard",
            Self::Unfused => "unfused",
            Self::QFp8 => "q-fp8",
            Self::Packed => "packed",
            Self::Paged => "paged",
            Self::Latent => "latent",
            Self::HadamardDeltas => "hadamard-deltas",
            Self::Slots => "slots",
            Self::Staged => "staged",
            Self::Pages => "pages",
            Self::Preset(preset) => return write!(f, "preset-{preset}"),
            Self::StaticScales => "static-scales",
            Self::CosSin => "cos-sin",
            Self::KeyPages => "key-pages",
            Self::TransposedV => "transposed-v",
            Self::Unprepared => "unprepared",
            Self::Mask => "mask",
            Self::Ragged => "ragged",
            Self::Drafts => "drafts",
            Self::Flat => "flat",
            Self::PagesOf(slots) => return write!(f, "pages-of-{slots}"),
            Self::Off(bytes) => return write!(f, "off-by-{bytes}"),
        })
    }
}

/// One operation at one size. It displays as its name, such as `append_kv/f32-q8_0/hadamard/512t`.
///
/// Reports are merged by name, so a name must go on meaning the same work.
#[derive(Clone, Debug)]
pub struct Workload {
    pub(super) op: OpName,
    pub(super) src: DType,
    pub(super) dst: DType,
    pub(super) model: Model,
    /// Names any model but the default one.
    pub(super) label: Option<String>,
    pub(super) variants: Vec<Variant>,
    /// Or the side of a square matrix, whose rows then count as tokens, or the entries of a sequence.
    pub(super) tokens: u64,
    /// More than one only in attention.
    pub(super) sequences: u64,
}

impl Workload {
    pub(super) fn new(op: OpName, src: DType, dst: DType, tokens: u64) -> Self {
        Self {
            op,
            src,
            dst,
            model: Model::default(),
            label: None,
            variants: Vec::new(),
            tokens,
            sequences: 1,
        }
    }

    pub(super) fn with(mut self, variant: Variant) -> Self {
        self.variants.push(variant);
        self
    }

    pub(super) fn on(self, label: &str, model: &Model) -> Self {
        Self { label: Some(label.into()), model: model.clone(), ..self }
    }

    pub(super) fn is(&self, variant: Variant) -> bool {
        self.variants.contains(&variant)
    }

    pub(super) fn preset(&self) -> Option<Preset> {
        Preset::ALL.iter().copied().find(|&preset| self.is(Variant::Preset(preset)))
    }

    /// The size of its pages, if its name gives one.
    pub(super) fn named_page_size(&self) -> Option<u64> {
        self.variants.iter().find_map(|variant| match variant {
            Variant::PagesOf(slots) => Some(*slots),
            _ => None,
        })
    }

    pub(super) fn page_size(&self) -> u64 {
        self.named_page_size().unwrap_or(USUAL_PAGE_SIZE)
    }

    pub(super) fn is_flat(&self) -> bool {
        self.is(Variant::Flat) || self.is(Variant::TransposedV)
    }

    /// Whether it reads the slots of a cache.
    pub(super) fn gathers(&self) -> bool {
        matches!(self.op, OpName::ReadKv | OpName::MoveKv | OpName::Attend)
    }

    /// Whether it writes the slots of a cache.
    pub(super) fn scatters(&self) -> bool {
        use OpName::{AppendKv, MoveKv, RopeSetRows, SetRows};
        matches!(self.op, SetRows | RopeSetRows | AppendKv | MoveKv)
    }

    /// This workload, and each size that it can shrink to.
    pub fn sizes(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::halved)
    }

    /// The next size down. A square keeps two columns, for `set` to replace one.
    pub(super) fn halved(&self) -> Option<Self> {
        // A ragged batch stays one for as long as its sequences can get shorter.
        if self.sequences > 1 && (!self.is(Variant::Ragged) || self.tokens == self.page_size()) {
            return Some(Self { sequences: self.sequences / 2, ..self.clone() });
        }
        let least = match self.op {
            OpName::Attend => self.page_size(),
            _ if self.is(Variant::Pages) => self.page_size(),
            _ if self.is_square() => 2,
            _ => 1,
        };
        (self.tokens > least).then(|| Self { tokens: self.tokens / 2, ..self.clone() })
    }

    fn is_square(&self) -> bool {
        self.op == OpName::Set || self.is(Variant::Transposed)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}-{}/", self.op, self.src, self.dst)?;
        self.label.iter().try_for_each(|label| write!(f, "{label}/"))?;
        self.variants.iter().try_for_each(|variant| write!(f, "{variant}/"))?;
        let tokens = self.tokens;
        match self.op {
            OpName::Attend => write!(f, "{}x{tokens}", self.sequences),
            _ if self.is_square() => write!(f, "{tokens}x{tokens}"),
            _ => write!(f, "{tokens}t"),
        }
    }
}
