//! Attention over a cache where it lies.

use super::check::Accepts;
use super::setters::setters;
use super::{
    Addressing, Call, Copies, Half, Memory, Op, Operand, Remedies, RemedyPlane, Role, Validate,
};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::format::DType;
use crate::tensor::Tensor;

/// The most elements that a head of [`Attend`] can have.
pub const MAX_ATTENTION_HEAD_SIZE: u64 = 2048;

/// Kernels count entries and queries in 32 bits, with room to round up.
const MAX_COUNT: u64 = (1 << 30) - 1;

/// Attention for decoding, straight from caches of any format.
///
/// A sequence has *entries* 0 to N − 1, which [`pages`](Self::pages) or [`rows`](Self::rows) find in
/// the caches. With neither, the caches are `[B, N, Hk, D]`. A query sees every entry that no
/// argument hides, and one that sees nothing gives zeros.
///
/// ```
/// use kvrope::{Attend, DType, Device};
///
/// let device = Device::cpu();
/// let (q, out) = (device.zeros(DType::F32, &[1, 1, 1, 2])?, device.zeros(DType::F32, &[1, 1, 1, 2])?);
/// let cache = device.tensor(&[1.0_f32, 2.0, 3.0, 6.0, 9.0, 9.0], &[1, 3, 1, 2])?;
/// let lengths = device.tensor(&[2], &[1])?;
/// device.run(&Attend::new(&q, &cache, &cache, &out).lengths(&lengths))?;
/// assert_eq!(out.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), kvrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Attend<'t, 'm> {
    /// The queries: floats, `[B, T, Hq, D]`, with `B` optional. `T` from 1 to 16 is fast.
    pub q: &'t Tensor<'m>,
    /// The keys, with `Hk` heads of `D`. Query head `h` reads head `h / (Hq / Hk)`.
    pub k_cache: &'t Tensor<'m>,
    /// The values, with `Hk` heads of `Dv`. They may have another format, or be a view of the keys.
    pub v_cache: &'t Tensor<'m>,
    /// The result: floats, `[B, T, Hq, Dv]`.
    pub out: &'t Tensor<'m>,
    /// A page table, `[B, P]`, as in [`ReadKv::by_pages`](crate::ReadKv::by_pages).
    pub pages: Option<&'t Tensor<'m>>,
    /// The slot of each entry, `[B, N]`. A slot that is listed twice counts twice.
    pub rows: Option<&'t Tensor<'m>>,
    /// `[B]`: query `t` is entry `lengths[b] − T + t`, and sees no later one.
    pub lengths: Option<&'t Tensor<'m>>,
    /// A query sees only so many entries, its own included. It needs `lengths`.
    pub window: Option<u64>,
    /// The first entry that is seen: `[B]` or `[B, T]`.
    pub starts: Option<&'t Tensor<'m>>,
    /// Floats, `[B, T, Hq, N]`, that are added to the scores. −∞ hides an entry. Each axis but the
    /// last may have size 1. Unless it is one row, it has as many axes as `q`.
    pub mask: Option<&'t Tensor<'m>>,
    /// Floats, `[Hq]`: each head's score of an entry that has no value.
    pub sinks: Option<&'t Tensor<'m>>,
    /// An f32 output, `[B, T, Hq]`: the logarithm of each softmax's denominator.
    pub lse: Option<&'t Tensor<'m>>,
    /// What `q · k` is multiplied by. It is `1 / √D` by default.
    pub scale: Option<f32>,
    /// A score `s` becomes `soft_cap × tanh(s / soft_cap)`, before the mask is added.
    pub soft_cap: Option<f32>,
    /// The [`Stages::hadamard`](crate::Stages::hadamard) that K was written with. Leave it out if Q
    /// has been transformed too.
    pub key_hadamard: Option<u32>,
    /// The one that V was written with. Without it, `out` stays transformed.
    pub value_hadamard: Option<u32>,
    pub(crate) remedies: Option<&'t RemedyPlane<'m>>,
}

impl<'t, 'm> Attend<'t, 'm> {
    /// Every query attends to all of its sequence in dense caches, until other fields say otherwise.
    pub fn new(
        q: &'t Tensor<'m>,
        k_cache: &'t Tensor<'m>,
        v_cache: &'t Tensor<'m>,
        out: &'t Tensor<'m>,
    ) -> Self {
        Self {
            q,
            k_cache,
            v_cache,
            out,
            pages: None,
            rows: None,
            lengths: None,
            window: None,
            starts: None,
            mask: None,
            sinks: None,
            lse: None,
            scale: None,
            soft_cap: None,
            key_hadamard: None,
            value_hadamard: None,
            remedies: None,
        }
    }

    setters! {
        pages(pages: &'t Tensor<'m>);
        rows(rows: &'t Tensor<'m>);
        lengths(lengths: &'t Tensor<'m>);
        window(window: u64);
        starts(starts: &'t Tensor<'m>);
        mask(mask: &'t Tensor<'m>);
        sinks(sinks: &'t Tensor<'m>);
        lse(lse: &'t Tensor<'m>);
        scale(scale: f32);
        soft_cap(soft_cap: f32);
        key_hadamard(key_hadamard: u32);
        value_hadamard(value_hadamard: u32);
    }

    fn check_numbers(&self) -> Result<()> {
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::parameter("scale", scale.into(), "finite"));
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !cap.is_normal() || *cap < 0.0) {
            return Err(Error::parameter("soft_cap", cap.into(), "finite and positive"));
        }
        match self.window {
            Some(0) => Err(Error::parameter("window", 0.0, "positive")),
            Some(_) if self.lengths.is_none() => {
                Err(Error::Missing { given: "window", missing: "lengths" })
            }
            _ => Ok(()),
        }
    }

    /// Takes both caches, which are direct so far.
    fn caches(&self, memory: &mut Memory<'t, 'm>, q: &Operand) -> Result<[Operand; 2]> {
        let k = memory.add_heads(Role::KCache, self.k_cache, Accepts::CacheTypes)?;
        let v = memory.add_heads(Role::VCache, self.v_cache, Accepts::CacheTypes)?;
        let ([.., query_heads, width], heads) = (q.shape, k.shape[2]);
        if k.shape[3] != width || !query_heads.is_multiple_of(heads) {
            let expected = format!("end in [a divisor of {query_heads}, {width}], to go with `q`");
            return Err(memory.wrong_shape(Role::KCache, expected));
        }
        if v.shape[2] != heads {
            let expected = format!("have {heads} heads, like `k_cache`");
            return Err(memory.wrong_shape(Role::VCache, expected));
        }
        for (cache, hadamard) in [(&k, self.key_hadamard), (&v, self.value_hadamard)] {
            if cache.shape[3] == 0 {
                return Err(memory.wrong_shape(cache.role, "have heads that aren't empty".into()));
            }
            Error::check_limit(
                "the head size of attention",
                cache.shape[3],
                MAX_ATTENTION_HEAD_SIZE,
            )?;
            memory.decoding_lane(*cache, hadamard)?;
        }
        Ok([k, v])
    }

    /// Says how the caches are addressed. Gives the indices, and the entries of a sequence.
    fn address(
        &self,
        memory: &mut Memory<'t, 'm>,
        [k, v]: &mut [Operand; 2],
        batches: u64,
    ) -> Result<(Option<Operand>, u64)> {
        let indices = match (self.pages, self.rows) {
            (Some(_), Some(_)) => {
                return Err(Error::Conflict { first: "pages", second: "rows" });
            }
            (Some(pages), None) => {
                (*k, *v) = (memory.paged(*k, self.k_cache)?, memory.paged(*v, self.v_cache)?);
                Some(memory.add(Role::Pages, pages, Accepts::Indices)?)
            }
            (None, Some(rows)) => {
                (*k, *v) = (k.addressed(Addressing::Slots), v.addressed(Addressing::Slots));
                Some(memory.add(Role::Rows, rows, Accepts::Indices)?)
            }
            (None, None) if k.shape[0] == batches => None,
            (None, None) => {
                let expected = format!("be [{batches}, N, Hk, D], without `pages` or `rows`");
                return Err(memory.wrong_shape(Role::KCache, expected));
            }
        };
        let [outer, inner, ..] = k.shape;
        if self.rows.is_some() && v.rows().count != k.rows().count {
            let expected = format!("have {} slots, like `k_cache`", k.rows().count);
            return Err(memory.wrong_shape(Role::VCache, expected));
        }
        if self.rows.is_none() && v.shape[..2] != [outer, inner] {
            let expected = format!("start with [{outer}, {inner}], like `k_cache`");
            return Err(memory.wrong_shape(Role::VCache, expected));
        }
        let Some(list) = indices else { return Ok((None, inner)) };
        if list.shape[..3] != [1, 1, batches] {
            return Err(memory.wrong_shape(list.role, format!("have {batches} rows of indices")));
        }
        Ok((indices, list.shape[3].saturating_mul(k.tokens_an_index())))
    }
}

impl<'m> Validate<'m> for Attend<'_, 'm> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        self.check_numbers()?;
        let mut memory = Memory::default();
        let q = memory.add(Role::Q, self.q, Accepts::Floats)?;
        if self.q.shape().len() < 3 {
            return Err(memory.wrong_shape(Role::Q, "be [B, T, Hq, D], with B optional".into()));
        }
        let [batches, tokens, heads, width] = q.shape;
        let mut caches = self.caches(&mut memory, &q)?;
        let (indices, entries) = self.address(&mut memory, &mut caches, batches)?;
        let [k, v] = caches;
        let keys = memory.add_remedies(self.remedies, Half::Keys, &k)?;
        let values = memory.add_remedies(self.remedies, Half::Values, &v)?;
        if let Some((indices, _)) = indices.zip(values) {
            return Err(Error::Conflict { first: indices.role.name(), second: "format.exact" });
        }
        Error::check_limit("the number of entries in a sequence", entries, MAX_COUNT)?;
        let queries = [batches, tokens, heads].into_iter().fold(1, u64::saturating_mul);
        Error::check_limit("the number of query heads in a call", queries, MAX_COUNT)?;

        let mut shaped =
            |role, tensor, accepts, shape: &[u64]| memory.add_shaped(role, tensor, accepts, shape);
        let out =
            shaped(Role::Out, self.out, Accepts::Floats, &[batches, tokens, heads, v.shape[3]])?;
        let mut optional = |role, tensor: Option<_>, accepts, shape: &[u64]| {
            tensor.map(|tensor| shaped(role, tensor, accepts, shape)).transpose()
        };
        let lse = optional(Role::Lse, self.lse, Accepts::Only(DType::F32), &q.shape[..3])?;
        let lengths = optional(Role::Lengths, self.lengths, Accepts::Indices, &[batches])?;
        let sinks = optional(Role::Sinks, self.sinks, Accepts::Floats, &[heads])?;
        let starts = self.starts.map(|starts| memory.add_starts(starts, batches, tokens));
        let starts = starts.transpose()?;
        let scores = [batches, tokens, heads, entries];
        let mask = self.mask.map(|mask| memory.add_mask(mask, scores, self.q.shape().len()));
        let op = Attention {
            q,
            k,
            v,
            out,
            indices,
            entries,
            lengths,
            window: self.window,
            starts,
            mask: mask.transpose()?,
            sinks,
            lse,
            scale: self.scale.unwrap_or_else(|| (width as f64).sqrt().recip() as f32),
            soft_cap: self.soft_cap,
            key_hadamard: self.key_hadamard,
            value_hadamard: self.value_hadamard,
            remedies: [keys, values],
            scratch: 0,
        };
        memory.finish(device, Op::Attention(op), &[])
    }
}

impl<'t, 'm> Memory<'t, 'm> {
    fn add_shaped(
        &mut self,
        role: Role,
        tensor: &'t Tensor<'m>,
        accepts: Accepts,
        shape: &[u64],
    ) -> Result<Operand> {
        let view = self.add(role, tensor, accepts)?;
        let (padding, own) = view.shape.split_at(view.shape.len() - shape.len());
        if own != shape || padding.iter().any(|&size| size != 1) {
            return Err(self.wrong_shape(role, format!("be {shape:?}")));
        }
        Ok(view)
    }

    fn add_starts(&mut self, tensor: &'t Tensor<'m>, batches: u64, tokens: u64) -> Result<Operand> {
        let view = self.add(Role::Starts, tensor, Accepts::Indices)?;
        let (shape, is_list) = ([1, 1, batches, tokens], tensor.shape().len() == 1);
        if is_list && view.shape[3] == batches {
            Ok(Operand { shape, strides: [0, 0, view.strides[3], 0], ..view })
        } else if !is_list && view.shape == shape {
            Ok(view)
        } else {
            Err(self.wrong_shape(Role::Starts, format!("be [{batches}] or [{batches}, {tokens}]")))
        }
    }

    fn add_mask(
        &mut self,
        tensor: &'t Tensor<'m>,
        shape: [u64; 4],
        query_axes: usize,
    ) -> Result<Operand> {
        let view = self.add(Role::Mask, tensor, Accepts::Floats)?;
        // The tokens of `[T, N]` would be taken for heads where there are as many.
        if tensor.shape().len() < query_axes && view.shape[..3] != [1; 3] {
            return Err(self.wrong_shape(Role::Mask, format!("have {query_axes} axes, like `q`")));
        }
        let fits =
            |axis: usize| view.shape[axis] == shape[axis] || axis < 3 && view.shape[axis] == 1;
        if !(0..4).all(fits) {
            let expected = format!("be {shape:?}, or 1 on any axis but the last");
            return Err(self.wrong_shape(Role::Mask, expected));
        }
        Ok(Operand { shape, ..view })
    }
}

/// A validated [`Attend`].
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    /// `[B, T, Hq, D]`, where `D` isn't 0.
    pub q: Operand,
    /// Both direct, both by slots or both by pages. They can be empty, and then point anywhere.
    pub k: Operand,
    pub v: Operand,
    /// `[B, T, Hq, Dv]`, where `Dv` isn't 0.
    pub out: Operand,
    /// `[1, 1, B, P]` for pages, or `[1, 1, B, N]` for slots.
    pub indices: Option<Operand>,
    /// N, which like `B × T × Hq` is below 2³⁰.
    pub entries: u64,
    /// `[1, 1, 1, B]`. These and the starts are numbers, with no value that means padding.
    pub lengths: Option<Operand>,
    pub window: Option<u64>,
    /// `[1, 1, B, T]`, with stride 0 where a sequence's tokens share one.
    pub starts: Option<Operand>,
    /// `[B, T, Hq, N]`, with stride 0 where it is shared.
    pub mask: Option<Operand>,
    /// `[1, 1, 1, Hq]`.
    pub sinks: Option<Operand>,
    /// `[1, B, T, Hq]`.
    pub lse: Option<Operand>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub key_hadamard: Option<u32>,
    pub value_hadamard: Option<u32>,
    /// Those of K and of V. Both have copies or neither, and caches with copies are direct.
    pub remedies: [Option<Remedies>; 2],
    /// The address of [`Role::Scratch`], on a back end that asks for it.
    pub scratch: u64,
}

impl Attention {
    /// The address of the keys'.
    pub fn balance(&self) -> Option<u64> {
        self.remedies[0]?.balance
    }

    pub fn copies(&self) -> Option<[Copies; 2]> {
        Some([self.remedies[0]?.copies?, self.remedies[1]?.copies?])
    }

    /// The query heads that share one head of the caches.
    pub fn group_size(&self) -> u64 {
        self.q.shape[2].checked_div(self.k.shape[2]).unwrap_or(0)
    }
}
