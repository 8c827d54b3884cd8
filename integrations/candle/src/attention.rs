//! What a layer's attention adds to the plain, causal one.

use candle_core::Tensor;

/// The settings of [`kvrope::Attend`] that a model chooses. The default has none of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention<'t> {
    /// What `q · k` is multiplied by, in place of `1 / √(head size)`.
    pub scale: Option<f32>,
    /// A query sees only so many tokens, its own included.
    pub window: Option<usize>,
    /// A score `s` becomes `soft_cap × tanh(s / soft_cap)`.
    pub soft_cap: Option<f32>,
    /// Floats, `[heads]`: each head's score of a token that has no value.
    pub sinks: Option<&'t Tensor>,
    /// The first token that is seen, for left padding: integers, `[batch]` or `[batch, tokens]`.
    pub starts: Option<&'t Tensor>,
    /// Floats that are added to the scores: `[batch, heads, tokens, entries]`, or 1 on any axis but
    /// the last. The entries are a flat cache's tokens, or all the slots of a row of pages.
    pub mask: Option<&'t Tensor>,
}
