//! The memory that a cache needs, for whoever allocates it.

use arrayvec::ArrayVec;

use super::{Cache, Format, Formats, Preset};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::format::DType;
use crate::op::RemedyLayout;
use crate::tensor::{Buffer, Layout, Tensor};

/// The codes and the scales of the keys and of the values, and the remedies.
const MOST_PLANES: usize = 5;

/// A cache's formats and sizes, with no memory yet.
///
/// It lies in a few dense [`planes`](Self::planes). An engine that allocates those itself, and lends
/// them to [`over`](Self::over), need not know what any of them holds.
///
/// ```
/// use kvrope::{CacheLayout, DType, Device, Preset};
///
/// let device = Device::cpu();
/// let layout = CacheLayout::new((DType::Q8_0, Preset::NvFp4), [8, 16, 2, 64]);
/// let mut memory: Vec<_> = layout.planes()?.map(|plane| vec![0_u8; plane.required_bytes() as usize]).collect();
/// let buffers: Result<Vec<_>, _> = memory.iter_mut().map(|bytes| device.borrow_mut(bytes)).collect();
/// assert_eq!(layout.over(buffers?)?.nbytes(), 8 * 16 * 2 * (68 + 36));
/// # Ok::<(), kvrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct CacheLayout {
    /// How keys and values are stored.
    pub formats: Formats,
    /// That of the keys: `[pages, page_size, H, D]`. A flat cache is one page, and a batch that
    /// shares nothing has a page for each sequence.
    pub shape: [u64; 4],
    /// The size of a head of values. It is 0 in a cache of keys alone.
    pub value_size: u64,
    /// Whether the planes are `[pages, H, page_size, D]`. The cache's views keep their order.
    pub head_major: bool,
}

impl CacheLayout {
    /// Keys and values of one `shape`. DeepSeek's presets take the size of a whole entry for `D`, and
    /// its indexer has no values.
    pub fn new(formats: impl Into<Formats>, shape: [u64; 4]) -> Self {
        let formats = formats.into();
        let has_values = formats.keys.preset != Some(Preset::DeepSeekIndexer);
        let value_size = if has_values { shape[3] } else { 0 };
        Self { formats, shape, value_size, head_major: false }
    }

    /// Sets [`value_size`](#structfield.value_size).
    pub fn value_size(self, value_size: u64) -> Self {
        Self { value_size, ..self }
    }

    /// Sets [`head_major`](#structfield.head_major).
    pub fn head_major(self, head_major: bool) -> Self {
        Self { head_major, ..self }
    }

    /// The contiguous tensors to allocate and fill with zeros: the keys' codes, their scales if they
    /// are a preset's, and the same for the values. A balanced or exact format ends with a row of
    /// `i32`. DeepSeek's entries are one plane of pages.
    pub fn planes(&self) -> Result<impl Iterator<Item = Layout> + use<>> {
        let [pages, page_size, heads, head_size] = self.shape;
        let mut planes = ArrayVec::<Layout, MOST_PLANES>::new();
        if let Some(preset) = self.entries()? {
            let page_bytes = preset.page_bytes(page_size, heads, head_size)?;
            planes.push(Layout::contiguous(DType::U8, &[pages, page_bytes])?);
            return Ok(planes.into_iter());
        }
        let [outer, inner] = if self.head_major { [heads, page_size] } else { [page_size, heads] };
        planes.extend(self.formats.keys.layouts([pages, outer, inner, head_size])?);
        if self.value_size > 0 {
            planes.extend(self.formats.values.layouts([pages, outer, inner, self.value_size])?);
        }
        planes.extend(self.remedies().map(|remedies| remedies.plane()).transpose()?);
        Ok(planes.into_iter())
    }

    /// Allocates the cache.
    pub fn zeros(&self, device: &Device) -> Result<Cache<'static>> {
        let buffers = self.planes()?.map(|plane| device.allocate(plane.required_bytes()));
        self.over(buffers.collect::<Result<Vec<_>>>()?)
    }

    /// Lays the cache over one buffer for each of its [`planes`](Self::planes).
    pub fn over<'m>(&self, buffers: impl IntoIterator<Item = Buffer<'m>>) -> Result<Cache<'m>> {
        let (mut planes, mut buffers) = (self.planes()?, buffers.into_iter());
        let mut next_plane = || match planes.next().zip(buffers.next()) {
            Some((plane, buffer)) => Tensor::new(buffer, plane),
            None => Err(Error::Missing { given: "planes", missing: "a buffer for each" }),
        };
        if let Some(preset) = self.entries()? {
            let [_, page_size, heads, head_size] = self.shape;
            let Cache { k, v, .. } = preset.caches(&next_plane()?, page_size, heads, head_size)?;
            return Cache::over(self.formats, k, v);
        }
        let mut next_view = || match self.head_major {
            true => next_plane()?.permute(&[0, 2, 1, 3]),
            false => next_plane(),
        };
        let mut heads = |format: Format| match format.preset {
            Some(_) => next_view()?.with_dynamic_scales(&next_view()?),
            None => next_view(),
        };
        let k = heads(self.formats.keys)?;
        let v = (self.value_size > 0).then(|| heads(self.formats.values)).transpose()?;
        let remedies = self.remedies().map(|_| next_plane()).transpose()?;
        Cache::with_remedies(self.formats, k, v, remedies)
    }

    fn remedies(&self) -> Option<RemedyLayout> {
        self.formats.remedies(self.shape, self.value_size)
    }

    /// The preset whose pages hold the whole cache, if it is one of DeepSeek's entries.
    fn entries(&self) -> Result<Option<Preset>> {
        let Formats { keys, values } = self.formats;
        let mut presets = [keys.preset, values.preset].into_iter().flatten();
        match presets.find(|preset| preset.splits_keys()) {
            Some(_) if keys.preset != values.preset => {
                Err(Error::Conflict { first: keys.name(), second: values.name() })
            }
            Some(preset) if self.head_major => {
                Err(Error::Conflict { first: preset.name(), second: "head_major" })
            }
            Some(preset) if self.remedies().is_some() => {
                Err(Error::Conflict { first: preset.name(), second: "remedies" })
            }
            preset => Ok(preset),
        }
    }
}
