//! The serving engines' cache formats, by name.

use std::fmt;
use std::str::FromStr;

use super::Cache;
use crate::error::{Error, Result, parse_name};
use crate::format::{DType, Quantiser};
use crate::tensor::{Layout, MAX_HEAD_SIZE, Tensor};

/// The elements of DeepSeek's entries that are rotated, and stay in bf16.
const ROTARY: u64 = 64;

/// An engine's cache format: codes, dynamic scales, their arithmetic, and the layout of a page.
///
/// ```
/// use kvrope::{DType, Device, Preset};
///
/// let (device, preset) = (Device::cpu(), Preset::MxFp4);
/// let (pages, page_size, heads, head_size) = (4, 16, 1, 32);
/// let bytes = device.zeros(DType::U8, &[pages, preset.page_bytes(page_size, heads, head_size)?])?;
/// let cache = preset.caches(&bytes, page_size, heads, head_size)?;
///
/// let (k, rows) = (device.tensor(&[0.75_f32; 32], &[1, 1, 32])?, device.tensor(&[0], &[1])?);
/// device.run(&cache.append(&k, &k, &rows)?)?;
/// assert_eq!(cache.k.to_vec::<f32>()?[..32], [0.75; 32]);
/// # Ok::<(), kvrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Preset {
    /// vLLM's `fp8_per_token_head`.
    Fp8PerHead,
    /// vLLM's `int8_per_token_head`.
    Int8PerHead,
    /// DeepSeek V3.2's entry of 656 bytes, vLLM's `fp8_ds_mla`: one head of 576.
    DeepSeekV32,
    /// The keys of DeepSeek V3.2's indexer, 132 bytes for a head of 128.
    DeepSeekIndexer,
    /// DeepSeek V4's entry of 584 bytes: one head of 512.
    DeepSeekV4,
    /// e4m3 with a power of two for each 32, as in SGLang.
    MxFp8,
    /// e2m1 with a power of two for each 32.
    MxFp4,
    /// e2m1 with an e4m3 for each 16, as in FlashInfer. [`Tensor::with_scale`] sets the global scale.
    NvFp4,
}

/// Where a view lies in a page, in bytes.
#[derive(Clone, Copy)]
struct Region {
    offset: u64,
    /// From head to head. A slot's heads follow each other.
    stride: u64,
}

/// One cache in a page. Without scales it is bf16.
#[derive(Clone, Copy)]
struct Part {
    width: u64,
    codes: Region,
    scales: Option<Region>,
}

struct Page {
    bytes: u64,
    k: Part,
    v: Option<Part>,
}

impl Preset {
    /// Every preset.
    pub const ALL: &'static [Self] = &[
        Self::Fp8PerHead,
        Self::Int8PerHead,
        Self::DeepSeekV32,
        Self::DeepSeekIndexer,
        Self::DeepSeekV4,
        Self::MxFp8,
        Self::MxFp4,
        Self::NvFp4,
    ];

    /// The name, the dtypes of codes and scales, the group unless it is a head, and the arithmetic.
    const fn row(self) -> (&'static str, DType, DType, Option<u64>, Quantiser) {
        use DType::{E2M1, F8E4M3, F32, I8, U8};
        let (plain, powers) = (Quantiser::new(), Quantiser::new().powers_of_two(true));
        match self {
            Self::Fp8PerHead => ("fp8_per_head", F8E4M3, F32, None, plain.least_scale(1e-6)),
            Self::Int8PerHead => ("int8_per_head", I8, F32, None, plain.least_scale(1e-6)),
            Self::DeepSeekV32 => ("deepseek_v32", F8E4M3, F32, Some(128), powers.least_scale(1e-4)),
            Self::DeepSeekIndexer => {
                ("deepseek_indexer", F8E4M3, F32, Some(128), powers.least_peak(1e-4))
            }
            Self::DeepSeekV4 => ("deepseek_v4", F8E4M3, U8, Some(64), plain.least_peak(1e-4)),
            Self::MxFp8 => ("mxfp8", F8E4M3, U8, Some(32), plain.least_peak(1e-30)),
            Self::MxFp4 => ("mxfp4", E2M1, U8, Some(32), plain),
            Self::NvFp4 => ("nvfp4", E2M1, F8E4M3, Some(16), plain),
        }
    }

    /// The name that it prints as and is parsed from, such as `mxfp4`.
    pub const fn name(self) -> &'static str {
        self.row().0
    }

    /// The dtype of its codes.
    pub const fn codes(self) -> DType {
        self.row().1
    }

    /// The dtype of its scales.
    pub const fn scales(self) -> DType {
        self.row().2
    }

    /// The elements that share a scale.
    pub fn group(self, head_size: u64) -> u64 {
        self.row().3.unwrap_or(head_size)
    }

    /// Its arithmetic.
    pub const fn quantiser(self) -> Quantiser {
        self.row().4
    }

    /// Whether its keys span two dtypes, so that a [`Cache`]'s `v` is the front of the head whose end
    /// is its `k`.
    pub const fn splits_keys(self) -> bool {
        matches!(self, Self::DeepSeekV32 | Self::DeepSeekV4)
    }

    /// Joins codes and scales that lie anywhere, as where an engine keeps them in two tensors.
    pub fn scaled<'m>(self, codes: &Tensor<'m>, scales: &Tensor<'m>) -> Result<Tensor<'m>> {
        let parts = [("codes", codes, self.codes()), ("scales", scales, self.scales())];
        if let Some((operand, part, own)) = parts.iter().find(|(_, part, own)| part.dtype() != *own)
        {
            return Err(Error::dtype(operand, part.dtype(), [*own]));
        }
        let (width, groups) = (codes.layout().sizes[3], scales.layout().sizes[3]);
        let group = self.group(width);
        if groups.checked_mul(group) != Some(width) {
            let expected = format!("have one entry for each {group} of {width} codes");
            return Err(Error::Shape { operand: "scales", found: scales.shape().into(), expected });
        }
        codes.with_dynamic_scales(scales)?.with_quantiser(self.quantiser())
    }

    /// The bytes of a page of `page_size` slots.
    pub fn page_bytes(self, page_size: u64, heads: u64, head_size: u64) -> Result<u64> {
        Ok(self.page(page_size, heads, head_size)?.bytes)
    }

    /// Views an engine's pages as a cache. `bytes` is `u8`, with a row of
    /// [`page_bytes`](Self::page_bytes) or more adjacent bytes for each page.
    pub fn caches<'m>(
        self,
        bytes: &Tensor<'m>,
        page_size: u64,
        heads: u64,
        head_size: u64,
    ) -> Result<Cache<'m>> {
        let page = self.page(page_size, heads, head_size)?;
        if bytes.dtype() != DType::U8 {
            return Err(Error::dtype("bytes", bytes.dtype(), [DType::U8]));
        }
        let (pages, pitch) = match (bytes.shape(), bytes.layout().strides()) {
            (&[pages, len], &[pitch, 1]) if len >= page.bytes => (pages, pitch),
            (found, _) => {
                let expected = format!("be [pages, {} or more adjacent bytes]", page.bytes);
                return Err(Error::Shape { operand: "bytes", found: found.into(), expected });
            }
        };
        let view = |dtype: DType, width, Region { offset, stride }| {
            let strides =
                [if pages > 1 { pitch } else { 0 }, heads * stride, stride, dtype.block_bytes()];
            let offset = bytes.layout().offset().saturating_add(offset);
            let layout =
                Layout::strided(dtype, &[pages, page_size, heads, width], &strides, offset);
            Tensor::new(bytes.buffer().clone(), layout?)
        };
        let cache = |Part { width, codes, scales }| match scales {
            None => view(DType::Bf16, width, codes),
            Some(scales) => self.scaled(
                &view(self.codes(), width, codes)?,
                &view(self.scales(), width / self.group(width), scales)?,
            ),
        };
        let (k, v) = (cache(page.k)?, page.v.map(cache).transpose()?);
        Ok(Cache { k, v, formats: self.into(), remedies: None })
    }

    fn page(self, page_size: u64, heads: u64, head_size: u64) -> Result<Page> {
        let width = self.coded_width(head_size)?;
        let entries = page_size.saturating_mul(heads);
        if !(1..=u32::MAX.into()).contains(&entries) {
            return Err(Error::parameter(
                "page_size × heads",
                entries as f64,
                "from 1 to 2^32 - 1",
            ));
        }
        let (codes, scales) =
            (self.codes().bytes(width), self.scales().bytes(width / self.group(width)));
        let at = |offset, stride| Region { offset, stride };
        let coded = |codes, scales| Part { width, codes, scales: Some(scales) };
        let rotary = |codes| Part { width: ROTARY, codes, scales: None };
        let (entry, rotary_bytes) = (codes + scales, DType::Bf16.bytes(ROTARY));
        let side_by_side = |start, stride| coded(at(start, stride), at(start + codes, stride));
        let apart = |start| coded(at(start, codes), at(start + entries * codes, scales));
        let (slot_bytes, k, v) = match self {
            Self::Fp8PerHead | Self::Int8PerHead => {
                (2 * entry, side_by_side(0, 2 * entry), Some(side_by_side(entry, 2 * entry)))
            }
            Self::DeepSeekV32 => {
                let whole = entry + rotary_bytes;
                (whole, rotary(at(entry, whole)), Some(side_by_side(0, whole)))
            }
            Self::DeepSeekIndexer => (entry, apart(0), None),
            Self::DeepSeekV4 => {
                let (data, padded) = (codes + rotary_bytes, scales + 1);
                let v = coded(at(0, data), at(entries * data, padded));
                (data + padded, rotary(at(codes, data)), Some(v))
            }
            Self::MxFp8 | Self::MxFp4 | Self::NvFp4 => {
                (2 * entry, apart(0), Some(apart(entries * entry)))
            }
        };
        if v.is_some_and(|v| !v.codes.offset.is_multiple_of(self.codes().alignment())) {
            let expected =
                format!("even, for the values of {self} to be aligned at this head size");
            return Err(Error::parameter("page_size × heads", entries as f64, expected));
        }
        Ok(Page { bytes: entries * slot_bytes, k, v })
    }

    /// The elements of a head that become codes.
    fn coded_width(self, head_size: u64) -> Result<u64> {
        let only = match self {
            Self::DeepSeekV32 => Some(576),
            Self::DeepSeekV4 => Some(512),
            _ => None,
        };
        match only {
            Some(only) if head_size == only => Ok(only - ROTARY),
            Some(only) => {
                Err(Error::parameter("head_size", head_size as f64, format!("{only} in {self}")))
            }
            None => {
                // Scales that lie behind a head's codes are aligned only if those fill whole words.
                self.require_groups(head_size, self.row().3.unwrap_or(4))?;
                Ok(head_size)
            }
        }
    }

    /// Refuses a head that isn't whole blocks and whole groups of `group`.
    pub(super) fn require_groups(self, head_size: u64, group: u64) -> Result<()> {
        let unit = group.max(self.codes().block_len());
        if (1..=MAX_HEAD_SIZE).contains(&head_size) && head_size.is_multiple_of(unit) {
            return Ok(());
        }
        let expected = format!("a positive multiple of {unit} in {self}, up to {MAX_HEAD_SIZE}");
        Err(Error::parameter("head_size", head_size as f64, expected))
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        parse_name("preset", Self::ALL, name)
    }
}
