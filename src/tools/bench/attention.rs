//! What only the workloads of attention have: sequences, their lengths and their pages.

use std::ops::Range;

use super::cases::Builder;
use super::workload::{Values, Variant, Workload};
use crate::conformance::OpName;
use crate::{DType, Result};

const DRAFT_TOKENS: u64 = 4;
/// In a ragged batch, the first sequence is at least this many times as long as any other.
const RAGGEDNESS: u64 = 16;
/// A mask hides one entry in so many, at the end, as ggml's hides its padding.
const ENTRIES_A_HIDDEN_ONE: u64 = 256;

impl Builder<'_> {
    pub fn attend(&mut self) -> Result<()> {
        let Workload { src, dst, tokens: entries, sequences, ref model, .. } = *self.workload;
        let (tokens, heads) = (self.workload.query_tokens(), model.q_heads);
        let (size, v_size) = match model.values {
            Values::Heads(v_size) => (model.head_size, v_size),
            Values::Latent(latent) => (latent + model.head_size, latent),
        };
        self.caches(src)?;
        self.stages(&["k", "v"]);
        self.dense("q", dst, &[sequences, tokens, heads, size])?;
        self.dense("out", dst, &[sequences, tokens, heads, v_size])?;
        // The caches' entries repeat, so only this can tell whether all of them were read.
        self.dense("lse", DType::F32, &[sequences, tokens, heads])?;
        if self.workload.has_a_table() {
            let pages = entries / self.workload.page_size();
            self.shared("pages", "table", DType::I32, &[sequences, pages])?;
        }
        match self.is(Variant::Mask) {
            true => self.shared("mask", "mask", DType::F16, &[1, tokens, 1, entries]),
            false => self.shared("lengths", "lengths", DType::I32, &[sequences]),
        }
    }
}

impl Workload {
    /// Whether this is attention by a page table.
    pub(super) fn has_a_table(&self) -> bool {
        use Variant::{Paged, Pages, PagesOf, Preset, Ragged};
        let has_pages = |own: &_| matches!(own, Pages | Paged | PagesOf(_) | Ragged | Preset(_));
        self.op == OpName::Attend && self.variants.iter().any(has_pages)
    }

    pub(super) fn query_tokens(&self) -> u64 {
        if self.is(Variant::Drafts) { DRAFT_TOKENS } else { 1 }
    }

    /// The entries that a sequence's last query sees.
    pub(super) fn length(&self, sequence: u64) -> u64 {
        if self.is(Variant::Ragged) && sequence > 0 {
            return 1 + self.tokens * sequence / (self.sequences * RAGGEDNESS);
        }
        let hidden = if self.is(Variant::Mask) { self.tokens / ENTRIES_A_HIDDEN_ONE } else { 0 };
        self.tokens - hidden
    }

    /// Which of the caches' pages a sequence has, before they are shuffled.
    pub(super) fn pages_of(&self, sequence: u64) -> Range<u64> {
        let pages = |sequence| match self.has_a_table() {
            true => self.length(sequence).div_ceil(self.page_size()),
            false => self.tokens / self.page_size(),
        };
        let first = (0..sequence).map(pages).sum();
        first..first + pages(sequence)
    }
}
