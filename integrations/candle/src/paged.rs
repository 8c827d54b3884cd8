//! A pool of pages, which the engine hands out to sequences.

use candle_core::{DType, Tensor};
use kvrope::CacheLayout;

use crate::lend::Operand;
use crate::store::{Entries, Store};
use crate::{Attention, Error, Formats, Result, Rotary};

/// One layer's keys and values, in pages. Slot `n` is entry `n mod page_size` of page `n / page_size`.
///
/// Positions, slots, pages and lengths are tensors of `u32`, `i32` or `i64` on the device. An index
/// that is negative or `u32::MAX` is padding. One past the end is skipped too, and is a
/// [`kvrope::Error::RowFault`]: at once on the CPU, and on CUDA from a later call, which does nothing.
#[derive(Debug)]
pub struct PagedKvCache(Store);

impl PagedKvCache {
    /// Allocates keys and values of `shape`, which is `[pages, page_size, heads, head size]`.
    ///
    /// Other kernels can read the pages, so these have the formats' own bytes, with no remedies added.
    pub fn new(rotary: &Rotary, formats: impl Into<Formats>, shape: [usize; 4]) -> Result<Self> {
        let (shape, Formats { keys, values }) = (shape.map(|size| size as u64), formats.into());
        let formats =
            Formats::from((keys.plain(), values.plain())).for_model(shape[3], shape[3])?;
        Store::new(rotary, CacheLayout::new(formats, shape).value_size(shape[3])).map(Self)
    }

    /// Rotates `q` and `k` by `positions`, stores `k` and `v` in `slots`, and gives the rotated `q`.
    ///
    /// `q`, `k` and `v` are as in [`KvCache::attend`](crate::KvCache::attend). `slots` is
    /// `[batch, tokens]`, and `positions` as in [`kvrope::ApplyRope`].
    pub fn append(
        &mut self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        positions: &Tensor,
        slots: &Tensor,
    ) -> Result<Tensor> {
        let positions = Operand::input("positions", positions)?;
        self.0.write([q, k, v], positions, Operand::input("slots", slots)?)
    }

    /// Causal attention of the `q` that [`append`](Self::append) gave. A sequence's pages are a row of
    /// `pages`, and its entry of `lengths` counts the tokens of `q` too.
    ///
    /// The result is as in [`KvCache::attend`](crate::KvCache::attend).
    pub fn attend(
        &self,
        q: &Tensor,
        pages: &Tensor,
        lengths: &Tensor,
        attention: &Attention<'_>,
    ) -> Result<Tensor> {
        let lengths = Operand::input("lengths", lengths)?;
        self.0.attend(q, Entries::Pages(page_table(pages)?), lengths, attention)
    }

    /// Gathers and decodes the first `tokens` of each sequence, whose pages are a row of `pages`.
    /// Gives keys and values of `[batch, heads, tokens, head size]`, with zeros for padding.
    pub fn read(&self, pages: &Tensor, tokens: usize, dtype: DType) -> Result<(Tensor, Tensor)> {
        self.0.read(page_table(pages)?, tokens, [dtype; 2])
    }

    /// Copies slot `from[n]` to slot `to[n]`. Every slot is read before any is written.
    pub fn move_slots(&mut self, from: &Tensor, to: &Tensor) -> Result<()> {
        self.0.run(Operand::written, lists(from, to)?, [], |cache, [from, to], []| {
            cache.move_slots(from, to).run_on(self.0.rotary.stream())
        })
    }

    /// Copies page `from[n]` to page `to[n]` likewise.
    pub fn move_pages(&mut self, from: &Tensor, to: &Tensor) -> Result<()> {
        self.0.run(Operand::written, lists(from, to)?, [], |cache, [from, to], []| {
            cache.move_pages(from, to).run_on(self.0.rotary.stream())
        })
    }

    /// The keys and the values themselves, for another kernel. Where candle has no dtype for the
    /// cache's type, they are `u8`, and their last axis is a head's bytes.
    pub fn tensors(&self) -> (&Tensor, &Tensor) {
        self.0.codes()
    }

    /// The scales of keys and values that both have a preset, `[pages, page_size, heads, groups]`.
    /// They are `f32`, or bytes.
    pub fn scales(&self) -> Option<(&Tensor, &Tensor)> {
        let Formats { keys, values } = self.0.layout.formats;
        keys.preset.and(values.preset).map(|_| (&self.0.planes[1], &self.0.planes[3]))
    }
}

fn page_table(pages: &Tensor) -> Result<Operand<'_>> {
    if pages.rank() != 2 {
        let (found, expected) = (pages.dims().into(), "[batch, pages]");
        return Err(Error::Shape { operand: "pages", found, expected });
    }
    Operand::input("pages", pages)
}

fn lists<'t>(from: &'t Tensor, to: &'t Tensor) -> Result<[Operand<'t>; 2]> {
    Ok([Operand::input("from", from)?, Operand::input("to", to)?])
}
