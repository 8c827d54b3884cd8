//! One attention layer's whole write.

use super::check::Accepts;
use super::heads::check_head_size;
use super::{Call, Heads, Lane, Memory, Op, Operand, Role, Stages, Validate};
use crate::error::{Error, Result};
use crate::{Device, RopeTable, Tensor};

/// Rotates Q and K, and stores K and V in their caches, in one launch.
///
/// A cache is `[R, Hk, D]`, or paged, `[pages, page_size, Hk, D]`. Strides give head-major pages
/// and a transposed V. Slots are indexed as in [`SetRows`](crate::SetRows); a token whose slot is
/// skipped still gets its `q_out` and `k_out`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AppendKv<'t, 'm> {
    k: &'t Tensor<'m>,
    k_cache: &'t Tensor<'m>,
    rows: &'t Tensor<'m>,
    k_out: Option<&'t Tensor<'m>>,
    positions: Option<&'t Tensor<'m>>,
    rope: Option<&'t RopeTable>,
    cos_sin: Option<&'t Tensor<'m>>,
    queries: Option<(&'t Tensor<'m>, &'t Tensor<'m>)>,
    q_copy: Option<&'t Tensor<'m>>,
    query_prefix: u32,
    values: Option<(&'t Tensor<'m>, &'t Tensor<'m>)>,
    query_stages: Stages<'t, 'm>,
    key_stages: Stages<'t, 'm>,
    value_stages: Stages<'t, 'm>,
    allows_fewer_rows: bool,
    reserved_slot: Option<u64>,
    /// The transforms that a [`Cache`](crate::Cache) stores K and V with, and its readers undo.
    pub(crate) cache_hadamard: [Option<u32>; 2],
}

impl<'t, 'm> AppendKv<'t, 'm> {
    /// Stores `k`, `[B, T, Hk, D]` with `B` optional, in the slots `rows`, `[B, T]`, of the one
    /// cache that the batch shares. Nothing is rotated without [`rope`](Self::rope).
    pub fn new(k: &'t Tensor<'m>, k_cache: &'t Tensor<'m>, rows: &'t Tensor<'m>) -> Self {
        Self {
            k,
            k_cache,
            rows,
            k_out: None,
            positions: None,
            rope: None,
            cos_sin: None,
            queries: None,
            q_copy: None,
            query_prefix: 0,
            values: None,
            query_stages: Stages::new(),
            key_stages: Stages::new(),
            value_stages: Stages::new(),
            allows_fewer_rows: false,
            reserved_slot: None,
            cache_hadamard: [None; 2],
        }
    }

    /// Rotates Q and K, with `positions` as in [`ApplyRope::new`](crate::ApplyRope::new).
    pub fn rope(self, positions: &'t Tensor<'m>, rope: &'t RopeTable) -> Self {
        Self { positions: Some(positions), rope: Some(rope), ..self }
    }

    /// See [`ApplyRope::cos_sin`](crate::ApplyRope::cos_sin).
    pub fn cos_sin(self, table: &'t Tensor<'m>) -> Self {
        Self { cos_sin: Some(table), ..self }
    }

    /// Gives [`Stages::scale_by_position`] its positions in a layer without RoPE.
    pub fn positions(self, positions: &'t Tensor<'m>) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Adds the queries, `[B, T, Hq, D]`. `q_out` may be `q`.
    pub fn queries(self, q: &'t Tensor<'m>, q_out: &'t Tensor<'m>) -> Self {
        Self { queries: Some((q, q_out)), ..self }
    }

    /// Also writes Q, after all its stages, to `q_copy`, which may have any cache type.
    pub fn queries_copy(self, q_copy: &'t Tensor<'m>) -> Self {
        Self { q_copy: Some(q_copy), ..self }
    }

    /// Says that Q's heads have `n` more elements than K's, in front of the pairs, as in DeepSeek.
    /// `n` is even.
    pub fn query_prefix(self, n: u32) -> Self {
        Self { query_prefix: n, ..self }
    }

    /// Lets `rows` be shorter than `T`, as in a padded graph. The later tokens are padding.
    pub fn allow_fewer_rows(self, allows_fewer_rows: bool) -> Self {
        Self { allows_fewer_rows, ..self }
    }

    /// Treats `slot` as padding, as SGLang does its slot 0.
    pub fn reserved_slot(self, slot: u64) -> Self {
        Self { reserved_slot: Some(slot), ..self }
    }

    /// Adds the values, `[B, T, Hk, Dv]`, which are never rotated. Their cache has as many slots
    /// as the keys', and may differ in dtype and paging.
    pub fn values(self, v: &'t Tensor<'m>, v_cache: &'t Tensor<'m>) -> Self {
        Self { values: Some((v, v_cache)), ..self }
    }

    /// Also writes K, after all its stages, to `k_out`, which may be `k`.
    pub fn keys_out(self, k_out: &'t Tensor<'m>) -> Self {
        Self { k_out: Some(k_out), ..self }
    }

    /// Sets the norm and Hadamard of Q.
    pub fn query_stages(self, query_stages: Stages<'t, 'm>) -> Self {
        Self { query_stages, ..self }
    }

    /// Sets the norm and Hadamard of K.
    pub fn key_stages(self, key_stages: Stages<'t, 'm>) -> Self {
        Self { key_stages, ..self }
    }

    /// Sets the norm and Hadamard of V.
    pub fn value_stages(self, value_stages: Stages<'t, 'm>) -> Self {
        Self { value_stages, ..self }
    }

    fn query_lane(&self, memory: &mut Memory<'t, 'm>, k: &Operand) -> Result<Option<Lane>> {
        let Some((q, q_out)) = self.queries else {
            return Ok(None);
        };
        let (q, prefix) = (memory.add_heads(Role::Q, q, Accepts::Floats)?, self.query_prefix);
        if prefix % 2 == 1 {
            return Err(Error::parameter("query_prefix", prefix.into(), "even"));
        }
        let ([batches, tokens, ..], width) = (k.shape, k.shape[3].saturating_add(prefix.into()));
        if q.shape != [batches, tokens, q.shape[2], width] {
            let expected = format!("be [{batches}, {tokens}, Hq, {width}], to go with `k`");
            return Err(memory.wrong_shape(Role::Q, expected));
        }
        let rotates = self.rope.is_some();
        if rotates {
            check_head_size(width)?;
        }
        let out = Some(memory.add_out(Role::QOut, q_out, &q)?);
        let cache = self.q_copy.map(|copy| memory.add_out(Role::QCopy, copy, &q)).transpose()?;
        Ok(Some(Lane { rotates, prefix, out, cache, ..memory.lane(q, self.query_stages)? }))
    }

    fn value_lane(
        &self,
        memory: &mut Memory<'t, 'm>,
        keys: (&Operand, &Operand),
    ) -> Result<Option<Lane>> {
        let Some((v, v_cache)) = self.values else { return Ok(None) };
        let (v, cache) = memory.add_values((Role::V, v, Accepts::Floats), v_cache, keys)?;
        Ok(Some(Lane {
            cache: Some(cache),
            ..memory.lane(v, self.value_stages.then(self.cache_hadamard[1]))?
        }))
    }

    /// Refuses what a cache's own transform would silently leave transformed, or transform twice.
    fn check_transforms(&self) -> Result<()> {
        let stages = [&self.query_stages, &self.key_stages, &self.value_stages];
        let first = match self.cache_hadamard {
            [None, None] => return Ok(()),
            [Some(_), _] if self.k_out.is_some() => "k_out",
            _ if stages.iter().any(|stages| stages.has_hadamard()) => "hadamard",
            _ => return Ok(()),
        };
        Err(Error::Conflict { first, second: "format.hadamard" })
    }

    /// Refuses an argument that lacks the one it is about.
    fn check_companions(&self) -> Result<()> {
        let (has_q, has_v) = (self.queries.is_some(), self.values.is_some());
        let stages = [&self.query_stages, &self.key_stages, &self.value_stages];
        let boosts = stages.iter().any(|stages| stages.scales_by_position());
        let lacking = [
            (!has_v && !self.value_stages.is_empty(), "value_stages", "v"),
            (!has_q && !self.query_stages.is_empty(), "query_stages", "q"),
            (!has_q && self.q_copy.is_some(), "q_copy", "q"),
            (!has_q && self.query_prefix != 0, "query_prefix", "q"),
            (self.rope.is_none() && self.cos_sin.is_some(), "cos_sin", "rope"),
            (self.positions.is_none() && boosts, "scale_by_position", "positions"),
            (
                self.positions.is_some() && self.rope.is_none() && !boosts,
                "positions",
                "scale_by_position",
            ),
        ];
        match lacking.into_iter().find(|&(lacks, ..)| lacks) {
            Some((_, given, missing)) => Err(Error::Missing { given, missing }),
            None => Ok(()),
        }
    }
}

impl<'m> Validate<'m> for AppendKv<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        self.check_companions()?;
        self.check_transforms()?;
        let mut memory = Memory::default();
        let k = memory.add_heads(Role::K, self.k, Accepts::Floats)?;
        let cache = memory.add_cache(Role::KCache, self.k_cache, &k)?;
        let mut heads = Heads::of(Lane {
            rotates: self.rope.is_some(),
            out: self.k_out.map(|out| memory.add_out(Role::KOut, out, &k)).transpose()?,
            cache: Some(cache),
            ..memory.lane(k, self.key_stages.then(self.cache_hadamard[0]))?
        });
        heads.lanes.extend(self.value_lane(&mut memory, (&k, &cache))?);
        heads.lanes.extend(self.query_lane(&mut memory, &k)?);
        let mut slotted = k;
        if self.allows_fewer_rows {
            slotted.shape[1] = k.shape[1].min(self.rows.layout().sizes[3]);
        }
        heads.rows = Some(memory.add_indices(Role::Rows, self.rows, &slotted, false)?);
        (heads.allows_fewer_rows, heads.reserved_slot) =
            (self.allows_fewer_rows, self.reserved_slot);
        if let Some(positions) = self.positions {
            match self.rope {
                Some(rope) => memory.add_rotation(&mut heads, (positions, rope), self.cos_sin)?,
                None => heads.positions = Some(memory.add_positions(positions, false, &k)?),
            }
        }
        memory.finish(device, Op::Heads(heads), &[(Role::Q, Role::QOut), (Role::K, Role::KOut)])
    }
}
