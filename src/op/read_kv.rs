//! Reading a cache back.

use super::check::{Accepts, together};
use super::setters::setters;
use super::{Call, Half, Heads, Lane, Memory, Op, Operand, RemedyPlane, Role, Rotation, Validate};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// Gathers K and V from their caches, decodes them, undoes their Hadamard transform and rotates K,
/// in one launch.
///
/// Caches are as in [`AppendKv`](crate::AppendKv). Outputs are `[B, T, H, D]`, with `B` optional,
/// in any cache type. With no stage and the cache's own dtype and scale, bits move unchanged.
///
/// Indices are as in [`SetRows`](crate::SetRows). The output of a token that is skipped is all
/// zero bytes, so attention never meets a stale NaN.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct ReadKv<'t, 'm> {
    /// The keys.
    pub k_cache: &'t Tensor<'m>,
    /// The slots to read, `[B, T]`, which may repeat; or a page table, `[B, P]`.
    pub indices: &'t Tensor<'m>,
    /// Whether `indices` is a page table. With pages of `S` slots, token `t` is then entry `t mod S`
    /// of page `indices[b, t / S]`, and entries that no token needs are not looked at.
    pub by_pages: bool,
    /// Where the keys go.
    pub k_out: &'t Tensor<'m>,
    /// The values, which are never rotated. Their cache has as many slots as the keys', and may
    /// differ in width, in dtype and, when read by slots, in paging.
    pub v_cache: Option<&'t Tensor<'m>>,
    /// Where the values go.
    pub v_out: Option<&'t Tensor<'m>>,
    /// `[B, T]`: each key is rotated by its delta, as in [`Shift`](crate::Shift). The cache stays as
    /// it is, so a context can slide for ever without being quantised twice.
    pub deltas: Option<&'t Tensor<'m>>,
    /// The rotation, for `deltas`.
    pub rope: Option<&'t RopeTable>,
    /// The [`Stages::hadamard`](crate::Stages::hadamard) that K was written with, which is undone.
    pub key_hadamard: Option<u32>,
    /// The one that V was written with.
    pub value_hadamard: Option<u32>,
    pub(crate) remedies: Option<&'t RemedyPlane<'m>>,
}

impl<'t, 'm> ReadKv<'t, 'm> {
    /// Reads the keys in the slots `rows`.
    pub fn by_rows(k_cache: &'t Tensor<'m>, rows: &'t Tensor<'m>, k_out: &'t Tensor<'m>) -> Self {
        Self {
            k_cache,
            indices: rows,
            by_pages: false,
            k_out,
            v_cache: None,
            v_out: None,
            deltas: None,
            rope: None,
            key_hadamard: None,
            value_hadamard: None,
            remedies: None,
        }
    }

    /// Reads the keys [by a page table](#structfield.by_pages).
    pub fn by_pages(k_cache: &'t Tensor<'m>, pages: &'t Tensor<'m>, k_out: &'t Tensor<'m>) -> Self {
        Self { by_pages: true, ..Self::by_rows(k_cache, pages, k_out) }
    }

    setters! {
        values(v_cache: &'t Tensor<'m>, v_out: &'t Tensor<'m>);
        rope(deltas: &'t Tensor<'m>, rope: &'t RopeTable);
        key_hadamard(key_hadamard: u32);
        value_hadamard(value_hadamard: u32);
    }

    fn value_lane(
        &self,
        memory: &mut Memory<'t, 'm>,
        keys: (&Operand, &Operand),
    ) -> Result<Option<Lane>> {
        let Some((tensor, v_out)) = together(("v_cache", self.v_cache), ("v_out", self.v_out))?
        else {
            let missing = Error::Missing { given: "value_hadamard", missing: Role::VCache.name() };
            return self.value_hadamard.map_or(Ok(None), |_| Err(missing));
        };
        let (out, mut cache) =
            memory.add_values((Role::VOut, v_out, Accepts::CacheTypes), tensor, keys)?;
        if self.by_pages {
            let page_size = keys.1.shape[1];
            cache = memory.paged(cache, tensor)?;
            if cache.shape[1] != page_size {
                let expected = format!("have pages of {page_size} slots, like `k_cache`");
                return Err(memory.wrong_shape(Role::VCache, expected));
            }
        }
        let src_remedies = memory.add_remedies(self.remedies, Half::Values, &cache)?;
        let values = memory.decoding_lane(cache, self.value_hadamard)?;
        Ok(Some(Lane { src_remedies, out: Some(out), ..values }))
    }

    fn page_table(
        &self,
        memory: &mut Memory<'t, 'm>,
        out: &Operand,
        page_size: u64,
    ) -> Result<Operand> {
        let table = memory.add(Role::Pages, self.indices, Accepts::Indices)?;
        let ([batches, tokens, ..], entries) = (out.shape, table.shape[3]);
        if table.shape != [1, 1, batches, entries] || entries.saturating_mul(page_size) < tokens {
            let expected =
                format!("be [{batches}, P], with pages of {page_size} for {tokens} tokens");
            return Err(memory.wrong_shape(Role::Pages, expected));
        }
        Ok(Operand { shape: [1, 1, batches, tokens.div_ceil(page_size.max(1))], ..table })
    }
}

impl<'m> Validate<'m> for ReadKv<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        let mut memory = Memory::default();
        let out = memory.add_heads(Role::KOut, self.k_out, Accepts::CacheTypes)?;
        let slots = memory.add_cache(Role::KCache, self.k_cache, &out)?;
        let (cache, rows) = match self.by_pages {
            true => (
                memory.paged(slots, self.k_cache)?,
                self.page_table(&mut memory, &out, slots.shape[1])?,
            ),
            false => (slots, memory.add_indices(Role::Rows, self.indices, &out, false)?),
        };
        let keys = memory.decoding_lane(cache, self.key_hadamard)?;
        let src_remedies = memory.add_remedies(self.remedies, Half::Keys, &cache)?;
        let keys = Lane { src_remedies, rotates: self.rope.is_some(), out: Some(out), ..keys };
        let [batches, tokens, ..] = out.shape;
        let mut heads = Heads { batches, tokens, rows: Some(rows), ..Heads::of(keys) };
        heads.lanes.extend(self.value_lane(&mut memory, (&out, &slots))?);
        heads.lanes.iter_mut().for_each(carry_blocks);
        if let Some((deltas, table)) = together(("deltas", self.deltas), ("rope", self.rope))? {
            heads.positions = Some(memory.add_indices(Role::Deltas, deltas, &out, true)?);
            heads.rotation = Some(Rotation { magnitude: 1.0, ..memory.rotation(table, &out)? });
        }
        memory.finish(device, Op::Heads(heads), &[])
    }
}

/// Blocks that no stage touches move as their bytes, which encoding them again could change. One
/// head's bytes are seldom whole vectors of 16, so as many heads are joined as make them so.
pub(super) fn carry_blocks(lane: &mut Lane) {
    let has_stage = lane.src_hadamard.is_some() || lane.rotates || lane.has_remedies();
    let is_untouched = lane.src.dtype.is_block() && !has_stage;
    if let Some(out) = lane.out.filter(|out| is_untouched && lane.src.same_encoding(out)) {
        let (src, out) = (lane.src.as_bits(), out.as_bits());
        let count = 16 >> src.dtype.bytes(src.shape[3]).trailing_zeros().min(4);
        let joined = src.with_joined_heads(count).zip(out.with_joined_heads(count));
        let (src, out) = joined.unwrap_or((src, out));
        (lane.src, lane.out) = (src, Some(out));
    }
}
