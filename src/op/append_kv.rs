//! One attention layer's whole write.

use super::check::{Accepts, together};
use super::heads::check_head_size;
use super::setters::setters;
use super::{
    Call, Half, Heads, Lane, Memory, Op, Operand, Remedies, RemedyPlane, Role, Stages, Validate,
};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// Rotates Q and K, and stores K and V in their caches, in one launch.
///
/// A cache is `[R, Hk, D]`, or paged, `[pages, page_size, Hk, D]`. Strides give head-major pages
/// and a transposed V. Slots are indexed as in [`SetRows`](crate::SetRows); a token whose slot is
/// skipped still gets its `q_out` and `k_out`.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct AppendKv<'t, 'm> {
    /// The keys: floats, `[B, T, Hk, D]`, with `B` optional.
    pub k: &'t Tensor<'m>,
    /// The one cache of keys that the batch shares. Without it, K goes only to `k_out`.
    pub k_cache: Option<&'t Tensor<'m>>,
    /// Each token's slot in the caches: `[B, T]`.
    pub rows: Option<&'t Tensor<'m>>,
    /// Also gets K, after all its stages. It may be `k`.
    pub k_out: Option<&'t Tensor<'m>>,
    /// The values, `[B, T, Hk, Dv]`, which are never rotated.
    pub v: Option<&'t Tensor<'m>>,
    /// Their cache. It has as many slots as the keys', and may differ in dtype and paging.
    pub v_cache: Option<&'t Tensor<'m>>,
    /// The queries, `[B, T, Hq, D]`.
    pub q: Option<&'t Tensor<'m>>,
    /// Gets Q, after all its stages. It may be `q`.
    pub q_out: Option<&'t Tensor<'m>>,
    /// Also gets Q, and may have any cache type.
    pub q_copy: Option<&'t Tensor<'m>>,
    /// How many more elements Q's heads have than K's, in front of the pairs, as in DeepSeek. It is
    /// even.
    pub query_prefix: u32,
    /// As in [`ApplyRope`](crate::ApplyRope). Without `rope`, they serve a
    /// [`PositionScale`](crate::PositionScale).
    pub positions: Option<&'t Tensor<'m>>,
    /// The rotation of Q and K. Nothing is rotated without it.
    pub rope: Option<&'t RopeTable>,
    /// The caller's angles, as in [`ApplyRope`](crate::ApplyRope).
    pub cos_sin: Option<&'t Tensor<'m>>,
    /// The other stages of Q.
    pub query_stages: Stages<'t, 'm>,
    /// Those of K.
    pub key_stages: Stages<'t, 'm>,
    /// Those of V.
    pub value_stages: Stages<'t, 'm>,
    /// Whether `rows` may be shorter than `T`, as in a padded graph. The later tokens are padding.
    pub allow_fewer_rows: bool,
    /// A slot that is padding too, as slot 0 is in SGLang.
    pub reserved_slot: Option<u64>,
    /// The transforms that a [`Cache`](crate::Cache) stores K and V with, and its readers undo.
    pub(crate) cache_hadamard: [Option<u32>; 2],
    pub(crate) remedies: Option<&'t RemedyPlane<'m>>,
}

impl<'t, 'm> AppendKv<'t, 'm> {
    /// Stores `k` in the slots `rows` of `k_cache`.
    pub fn new(k: &'t Tensor<'m>, k_cache: &'t Tensor<'m>, rows: &'t Tensor<'m>) -> Self {
        Self { k_cache: Some(k_cache), rows: Some(rows), ..Self::uncached(k) }
    }

    /// Stores nothing. With [`keys_out`](Self::keys_out) and [`queries`](Self::queries), it rotates
    /// Q and K in one launch.
    pub fn uncached(k: &'t Tensor<'m>) -> Self {
        Self {
            k,
            k_cache: None,
            rows: None,
            k_out: None,
            v: None,
            v_cache: None,
            q: None,
            q_out: None,
            q_copy: None,
            query_prefix: 0,
            positions: None,
            rope: None,
            cos_sin: None,
            query_stages: Stages::new(),
            key_stages: Stages::new(),
            value_stages: Stages::new(),
            allow_fewer_rows: false,
            reserved_slot: None,
            cache_hadamard: [None; 2],
            remedies: None,
        }
    }

    setters! {
        keys_out(k_out: &'t Tensor<'m>);
        values(v: &'t Tensor<'m>, v_cache: &'t Tensor<'m>);
        queries(q: &'t Tensor<'m>, q_out: &'t Tensor<'m>);
        queries_copy(q_copy: &'t Tensor<'m>);
        query_prefix(query_prefix: u32);
        positions(positions: &'t Tensor<'m>);
        rope(positions: &'t Tensor<'m>, rope: &'t RopeTable);
        cos_sin(cos_sin: &'t Tensor<'m>);
        query_stages(query_stages: Stages<'t, 'm>);
        key_stages(key_stages: Stages<'t, 'm>);
        value_stages(value_stages: Stages<'t, 'm>);
        allow_fewer_rows(allow_fewer_rows: bool);
        reserved_slot(reserved_slot: u64);
    }

    fn query_lane(&self, memory: &mut Memory<'t, 'm>, k: &Operand) -> Result<Option<Lane>> {
        let Some((q, q_out)) = together(("q", self.q), ("q_out", self.q_out))? else {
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
        let Some((v, v_cache)) = together(("v", self.v), ("v_cache", self.v_cache))? else {
            return Ok(None);
        };
        let (v, cache) = memory.add_values((Role::V, v, Accepts::Floats), v_cache, keys)?;
        Ok(Some(Lane {
            cache: Some(cache),
            remedies: self.remedies(memory, Half::Values, &cache)?,
            ..memory.lane(v, self.value_stages.then(self.cache_hadamard[1]))?
        }))
    }

    /// A key without its value can't take a line, since the value there would be another token's.
    fn remedies(
        &self,
        memory: &mut Memory<'t, 'm>,
        half: Half,
        cache: &Operand,
    ) -> Result<Option<Remedies>> {
        let lacks_values =
            self.v.is_none() && self.remedies.is_some_and(|all| all.layout.sizes[1] > 0);
        Ok(memory.add_remedies(self.remedies, half, cache)?.map(|own| own.claiming(!lacks_values)))
    }

    /// Refuses what a cache's own transform would silently leave transformed, or transform twice.
    fn check_transforms(&self) -> Result<()> {
        if self.k_out.is_some() && self.remedies.is_some_and(|plane| plane.layout.is_balanced) {
            return Err(Error::Conflict { first: "k_out", second: "format.balanced" });
        }
        let stages = [&self.query_stages, &self.key_stages, &self.value_stages];
        let first = match self.cache_hadamard {
            [None, None] => return Ok(()),
            [Some(_), _] if self.k_out.is_some() => "k_out",
            _ if stages.iter().any(|stages| stages.hadamard.is_some()) => "hadamard",
            _ => return Ok(()),
        };
        Err(Error::Conflict { first, second: "format.hadamard" })
    }

    /// Refuses an argument that lacks the one it is about.
    fn check_companions(&self) -> Result<()> {
        let (has_q, has_v, has_cache) =
            (self.q.is_some(), self.v.is_some(), self.k_cache.is_some());
        let stages = [&self.query_stages, &self.key_stages, &self.value_stages];
        let scales_by_position = stages.iter().any(|stages| stages.position_scale.is_some());
        let lacking = [
            (!has_cache && self.k_out.is_none(), "k", "k_cache"),
            (!has_cache && self.v.or(self.v_cache).is_some(), "v", "k_cache"),
            (!has_cache && self.allow_fewer_rows, "allow_fewer_rows", "k_cache"),
            (!has_cache && self.reserved_slot.is_some(), "reserved_slot", "k_cache"),
            (self.positions.is_none() && self.rope.is_some(), "rope", "positions"),
            (!has_v && !self.value_stages.is_empty(), "value_stages", "v"),
            (!has_q && !self.query_stages.is_empty(), "query_stages", "q"),
            (!has_q && self.q_copy.is_some(), "q_copy", "q"),
            (!has_q && self.query_prefix != 0, "query_prefix", "q"),
            (self.rope.is_none() && self.cos_sin.is_some(), "cos_sin", "rope"),
            (self.positions.is_none() && scales_by_position, "scale_by_position", "positions"),
            (
                self.positions.is_some() && self.rope.is_none() && !scales_by_position,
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
        let stored = together(("k_cache", self.k_cache), ("rows", self.rows))?;
        let cache =
            stored.map(|(cache, _)| memory.add_cache(Role::KCache, cache, &k)).transpose()?;
        let remedies = cache.map(|cache| self.remedies(&mut memory, Half::Keys, &cache));
        let mut heads = Heads::of(Lane {
            remedies: remedies.transpose()?.flatten(),
            rotates: self.rope.is_some(),
            out: self.k_out.map(|out| memory.add_out(Role::KOut, out, &k)).transpose()?,
            cache,
            ..memory.lane(k, self.key_stages.then(self.cache_hadamard[0]))?
        });
        if let Some(((_, rows), cache)) = stored.zip(cache) {
            heads.lanes.extend(self.value_lane(&mut memory, (&k, &cache))?);
            let mut slotted = k;
            if self.allow_fewer_rows {
                slotted.shape[1] = k.shape[1].min(rows.layout().sizes[3]);
            }
            heads.rows = Some(memory.add_indices(Role::Rows, rows, &slotted, false)?);
            (heads.allows_fewer_rows, heads.reserved_slot) =
                (self.allow_fewer_rows, self.reserved_slot);
        }
        heads.lanes.extend(self.query_lane(&mut memory, &k)?);
        if let Some(positions) = self.positions {
            match self.rope {
                Some(rope) => memory.add_rotation(&mut heads, (positions, rope), self.cos_sin)?,
                None => heads.positions = Some(memory.add_positions(positions, false, &k)?),
            }
        }
        memory.finish(device, Op::Heads(heads), &[(Role::Q, Role::QOut), (Role::K, Role::KOut)])
    }
}
