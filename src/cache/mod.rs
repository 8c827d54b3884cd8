//! A layer's keys and values, which know how they are stored.
//!
//! The operations take bare tensors. A [`Cache`] fills in those and their transform, and leaves the
//! rest of each call to its caller.

mod format;
mod layout;
mod moves;
mod pages;
mod preset;
mod remedies;

pub use format::{Format, Formats};
pub use layout::CacheLayout;
pub use moves::Moves;
pub use preset::Preset;
pub use remedies::Balance;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::op::{AppendKv, Attend, ReadKv, RemedyLayout, RemedyPlane, Shift, together};
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// One layer's keys and values, with their formats, scales and paging. Clones share the memory.
///
/// Its methods give ordinary operations, to which the caller adds a rotation, lengths and so on, and
/// which a [`Device`] then runs or prepares. Queries, keys and values go in and come out as the model
/// has them, whatever the format's transform is.
///
/// ```
/// use kvrope::{Cache, DType, Device, Format};
///
/// let device = Device::cpu();
/// let cache = Cache::zeros(&device, Format::new(DType::Q8_0).hadamard(64), [8, 16, 1, 64])?;
/// let (heads, slots) = (device.tensor(&[0.5_f32; 64], &[1, 1, 64])?, device.tensor(&[70], &[1])?);
/// device.run(&cache.append(&heads, &heads, &slots)?)?;
///
/// let k = device.zeros(DType::F32, &[1, 1, 64])?;
/// device.run(&cache.read_slots(&slots, &k, None)?)?;
/// assert!(k.to_vec::<f32>()?.iter().all(|value| (value - 0.5).abs() < 0.01));
/// # Ok::<(), kvrope::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cache<'m> {
    /// The keys as they are stored, with their scales: `[pages, page_size, H, D]` or `[R, H, D]`.
    /// Of DeepSeek's entries, these are the last 64 elements, which are rotated.
    pub k: Tensor<'m>,
    /// The values likewise, or the latent in front of DeepSeek's 64 elements. An indexer has none.
    pub v: Option<Tensor<'m>>,
    formats: Formats,
    remedies: Option<RemedyPlane<'m>>,
}

impl Cache<'static> {
    /// Allocates keys and values of `[pages, page_size, H, D]`. [`CacheLayout`] has other shapes.
    pub fn zeros(device: &Device, formats: impl Into<Formats>, shape: [u64; 4]) -> Result<Self> {
        CacheLayout::new(formats, shape).zeros(device)
    }
}

impl<'m> Cache<'m> {
    /// Lays a cache over an engine's own tensors, on any strides. A preset's codes must come
    /// [with their scales](Tensor::with_dynamic_scales), and [`Preset::caches`] views whole pages.
    ///
    /// The tensors get the scale and the arithmetic that the formats set, and keep any other.
    pub fn over(
        formats: impl Into<Formats>,
        k: Tensor<'m>,
        v: impl Into<Option<Tensor<'m>>>,
    ) -> Result<Self> {
        Self::with_remedies(formats, k, v, None)
    }

    /// [`over`](Self::over), with the last of the [planes](CacheLayout::planes) of a balanced or exact
    /// format.
    pub fn with_remedies(
        formats: impl Into<Formats>,
        k: Tensor<'m>,
        v: impl Into<Option<Tensor<'m>>>,
        remedies: impl Into<Option<Tensor<'m>>>,
    ) -> Result<Self> {
        let formats = formats.into();
        let k = formats.keys.apply("k_cache", k)?;
        let v = v.into().map(|v| formats.values.apply("v_cache", v)).transpose()?;
        let layout =
            formats.remedies(k.layout().sizes, v.as_ref().map_or(0, |v| v.layout().sizes[3]));
        let both = together(("a balanced or exact format", layout), ("remedies", remedies.into()))?;
        // A cache can be viewed without its values, whose copies then still take their room.
        let plane = |(layout, plane): (RemedyLayout, Tensor<'m>)| match v {
            Some(_) => RemedyPlane::new(plane, layout),
            None => RemedyPlane::new(plane.clone(), layout.with_values_in(plane.dense_bytes())),
        };
        let remedies = both.map(plane).transpose()?;
        let cache = Self { k, v, formats, remedies };
        if cache.remedies.is_some() && !cache.k.layout().is_empty() && cache.values_lie_in_keys() {
            return Err(Error::Conflict { first: "values in the keys", second: "remedies" });
        }
        Ok(cache)
    }

    /// How its keys and values are stored.
    pub fn formats(&self) -> Formats {
        self.formats
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.k.buffer().device()
    }

    /// The bytes that its codes, scales and remedies take.
    pub fn nbytes(&self) -> u64 {
        let remedies = self.remedies.as_ref().map(|plane| &plane.tensor);
        self.tensors().chain(remedies).map(Tensor::dense_bytes).fold(0, u64::saturating_add)
    }

    /// Its codes and their scales, but for values that are a part of the keys.
    fn tensors(&self) -> impl Iterator<Item = &Tensor<'m>> {
        let values = self.v.as_ref().filter(|_| !self.values_lie_in_keys());
        let codes = [&self.k].into_iter().chain(values);
        codes.flat_map(|codes| [codes].into_iter().chain(codes.scales()))
    }

    /// A view of some of its pages, slots or heads: see [`Tensor::narrow`]. Heads stay whole. One
    /// with remedies can only lose the ends of its pages, whose exact copies still move with them.
    pub fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        if axis == self.k.shape().len() - 1 {
            return Err(Error::parameter("axis", axis as f64, "any but the last"));
        }
        if self.remedies.is_some() && (axis + 3, start) != (self.k.shape().len(), 0) {
            return Err(Error::Conflict { first: "narrow", second: "remedies" });
        }
        let v = self.v.as_ref().map(|v| v.narrow(axis, start, len)).transpose()?;
        Ok(Self {
            k: self.k.narrow(axis, start, len)?,
            v,
            formats: self.formats,
            remedies: self.remedies.clone(),
        })
    }

    /// Stores `k` and `v` in `slots`, as [`AppendKv::new`] does. `v` may be `None`.
    pub fn append<'t>(
        &'t self,
        k: &'t Tensor<'m>,
        v: impl Into<Option<&'t Tensor<'m>>>,
        slots: &'t Tensor<'m>,
    ) -> Result<AppendKv<'t, 'm>> {
        let mut call = AppendKv::new(k, &self.k, slots);
        call.cache_hadamard = [self.formats.keys.hadamard, self.formats.values.hadamard];
        call.remedies = self.remedies.as_ref();
        match v.into() {
            Some(v) => Ok(call.values(v, self.values("v")?)),
            None => Ok(call),
        }
    }

    /// Attention of `q` over the cache, as in [`Attend::new`].
    pub fn attend<'t>(&'t self, q: &'t Tensor<'m>, out: &'t Tensor<'m>) -> Result<Attend<'t, 'm>> {
        let Formats { keys, values } = self.formats;
        if let Some(preset) = keys.preset.filter(|preset| preset.splits_keys()) {
            return Err(Error::Conflict { first: preset.name(), second: "attend" });
        }
        let call = Attend::new(q, &self.k, self.values("attend")?, out);
        let remedies = self.remedies.as_ref();
        Ok(Attend {
            key_hadamard: keys.hadamard,
            value_hadamard: values.hadamard,
            remedies,
            ..call
        })
    }

    /// Gathers and decodes `slots`, as [`ReadKv::by_rows`] does. `v_out` may be `None`.
    pub fn read_slots<'t>(
        &'t self,
        slots: &'t Tensor<'m>,
        k_out: &'t Tensor<'m>,
        v_out: impl Into<Option<&'t Tensor<'m>>>,
    ) -> Result<ReadKv<'t, 'm>> {
        self.read(ReadKv::by_rows(&self.k, slots, k_out), v_out.into())
    }

    /// [`read_slots`](Self::read_slots) by a page table, as in [`ReadKv::by_pages`].
    pub fn read_pages<'t>(
        &'t self,
        pages: &'t Tensor<'m>,
        k_out: &'t Tensor<'m>,
        v_out: impl Into<Option<&'t Tensor<'m>>>,
    ) -> Result<ReadKv<'t, 'm>> {
        self.read(ReadKv::by_pages(&self.k, pages, k_out), v_out.into())
    }

    /// Moves the keys to other positions, as [`Shift::new`] does.
    pub fn shift<'t>(&'t self, deltas: &'t Tensor<'m>, rope: &'t RopeTable) -> Shift<'t, 'm> {
        let (hadamard, remedies) = (self.formats.keys.hadamard, self.remedies.as_ref());
        Shift { hadamard, remedies, ..Shift::new(&self.k, deltas, rope) }
    }

    fn read<'t>(
        &'t self,
        call: ReadKv<'t, 'm>,
        v_out: Option<&'t Tensor<'m>>,
    ) -> Result<ReadKv<'t, 'm>> {
        let Formats { keys, values } = self.formats;
        let call = ReadKv { key_hadamard: keys.hadamard, remedies: self.remedies.as_ref(), ..call };
        let Some(v_out) = v_out else { return Ok(call) };
        Ok(ReadKv { value_hadamard: values.hadamard, ..call.values(self.values("v_out")?, v_out) })
    }

    fn values(&self, given: &'static str) -> Result<&Tensor<'m>> {
        self.v.as_ref().ok_or(Error::Missing { given, missing: "v_cache" })
    }
}
