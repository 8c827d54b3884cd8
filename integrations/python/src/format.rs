//! Python's `Format`: what the bytes of a cache stand for.

use kvrope::{DType, MAX_HEAD_SIZE, Preset, Quantiser, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::call::Call;
use crate::error::{OrRaise, refuse};
use crate::memo::Memo;
use crate::settings::{from_json, with};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Spec {
    name: String,
    scale: Option<f32>,
    divide: Option<bool>,
    round_first: Option<String>,
    least_peak: Option<f32>,
    least_scale: Option<f32>,
    powers_of_two: Option<bool>,
}

pub struct Format {
    codes: DType,
    preset: Option<Preset>,
    scale: Option<f32>,
    quantiser: Quantiser,
}

impl Format {
    /// `spec` is a name, or JSON.
    pub fn get(spec: &str) -> PyResult<&'static Self> {
        static FORMATS: Memo<String, Format> = Memo::new();
        FORMATS.get(spec, || match spec.starts_with('{') {
            true => Self::new(from_json("format", spec)?),
            false => Self::new(Spec { name: spec.into(), ..Spec::default() }),
        })
    }

    fn new(spec: Spec) -> PyResult<Self> {
        let preset = spec.name.parse::<Preset>().ok();
        let dtype = spec.name.parse::<DType>().ok().filter(|dtype| dtype.is_cache_type());
        let Some(codes) = preset.map(Preset::codes).or(dtype) else {
            let dtypes = DType::ALL.iter().filter(|dtype| dtype.is_cache_type());
            let presets = Preset::ALL.iter().map(Preset::to_string);
            let known = Vec::from_iter(dtypes.map(DType::to_string).chain(presets)).join(", ");
            refuse!("unknown `format` `{}`; expected one of {known}", spec.name);
        };
        let round_first = spec.round_first.as_deref().map(str::parse).transpose();
        let mut quantiser = preset.map(Preset::quantiser).unwrap_or_default();
        quantiser = with(quantiser, spec.divide, Quantiser::divide);
        quantiser = with(quantiser, round_first.or_blame("round_first")?, Quantiser::round_first);
        quantiser = with(quantiser, spec.least_peak, Quantiser::least_peak);
        quantiser = with(quantiser, spec.least_scale, Quantiser::least_scale);
        quantiser = with(quantiser, spec.powers_of_two, Quantiser::powers_of_two);
        Ok(Self { codes, preset, scale: spec.scale, quantiser })
    }

    /// Gives codes this format's constant scale and arithmetic. DeepSeek's bf16 part has neither.
    fn applied_to(&self, mut tensor: Tensor<'static>) -> kvrope::Result<Tensor<'static>> {
        if tensor.dtype() != self.codes {
            return Ok(tensor);
        }
        if let Some(scale) = self.scale {
            tensor = tensor.with_scale(scale)?;
        }
        match tensor.quantiser() == self.quantiser {
            true => Ok(tensor),
            false => tensor.with_quantiser(self.quantiser),
        }
    }
}

#[pyfunction]
pub fn check_format(spec: &str) -> PyResult<()> {
    Format::get(spec).map(drop)
}

/// Whether the tensor that holds K holds V too.
#[pyfunction]
pub fn holds_values(spec: &str) -> PyResult<bool> {
    Ok(Format::get(spec)?.preset.is_some_and(|preset| preset != Preset::DeepSeekIndexer))
}

/// The dtype and the last axis of a tensor that holds heads of this size.
#[pyfunction]
pub fn storage(spec: &str, head_size: u64) -> PyResult<(&'static str, u64)> {
    let Format { codes, preset, .. } = *Format::get(spec)?;
    match (preset, codes.block_len()) {
        (Some(preset), _) => Ok(("u8", preset.page_bytes(1, 1, head_size).or_raise(&[])?)),
        (None, 1) => Ok((codes.name(), head_size)),
        (None, len) if head_size.is_multiple_of(len) => {
            Ok(("u8", head_size / len * codes.block_bytes()))
        }
        (None, len) => refuse!("`head_size` is {head_size}, but {codes} needs a multiple of {len}"),
    }
}

#[derive(Clone)]
pub struct Caches<'m> {
    pub k: Tensor<'m>,
    pub v: Option<Tensor<'m>>,
}

/// The names of the arguments that make up one encoded operand.
#[derive(Clone, Copy)]
pub struct Encoded {
    pub tensor: &'static str,
    pub scale: &'static str,
    pub group_scales: &'static str,
}

impl Call<'_> {
    pub fn format(&mut self, name: &str) -> PyResult<Option<&'static Format>> {
        self.spec(name)?.map(|spec| Format::get(&spec)).transpose()
    }

    /// Takes an operand with its scales. Only a preset's pages give a `v`.
    pub fn encoded(
        &mut self,
        names: Encoded,
        format: Option<&Format>,
        is_written: bool,
    ) -> PyResult<Caches<'static>> {
        let name = names.tensor;
        if is_written {
            self.writes(&[name, names.group_scales]);
        }
        let preset = format.and_then(|format| format.preset);
        let Caches { k, v } = match preset {
            Some(preset) if !self.has(names.group_scales) => {
                pages(name, preset, &self.tensor_as(name, Some(DType::U8))?)?
            }
            _ => {
                let codes = self.tensor_as(name, format.map(|format| format.codes))?;
                if codes.dtype() == DType::U8 {
                    let message = format!("`{name}` is uint8, so the call needs its `format`");
                    return Err(PyTypeError::new_err(message));
                }
                Caches { k: self.scaled(codes, names, preset)?, v: None }
            }
        };
        let Some(format) = format else { return Ok(Caches { k, v }) };
        let apply = |tensor| format.applied_to(tensor).or_blame(name);
        Ok(Caches { k: apply(k)?, v: v.map(apply).transpose()? })
    }

    fn scaled(
        &mut self,
        codes: Tensor<'static>,
        Encoded { scale, group_scales, .. }: Encoded,
        preset: Option<Preset>,
    ) -> PyResult<Tensor<'static>> {
        if self.has(group_scales) {
            let scales = self.tensor_as(group_scales, preset.map(Preset::scales))?;
            let scaled = match preset {
                Some(preset) => preset.scaled(&codes, &scales),
                None => codes.with_dynamic_scales(&scales),
            };
            return scaled.or_blame(group_scales);
        }
        match self.optional(scale)? {
            Some(scales) => codes.with_static_scales(&scales).or_blame(scale),
            None => Ok(codes),
        }
    }
}

/// Views `[pages, page_size, H, bytes]`, or `[R, H, bytes]` for pages of one slot, as a preset's.
fn pages(name: &str, preset: Preset, bytes: &Tensor<'static>) -> PyResult<Caches<'static>> {
    static HEAD_SIZES: Memo<(usize, u64), u64> = Memo::new();
    let (pages, page_size, heads, entry) = match *bytes.shape() {
        [pages, page_size, heads, entry] => (pages, page_size, heads, entry),
        [slots, heads, entry] => (slots, 1, heads, entry),
        _ => refuse!("`{name}` must be [pages, page_size, H, bytes] or [R, H, bytes]"),
    };
    let head_size = HEAD_SIZES.get(&(preset as usize, entry), || {
        match (1..=MAX_HEAD_SIZE).find(|&size| preset.page_bytes(1, 1, size) == Ok(entry)) {
            Some(size) => Ok(size),
            None => refuse!("`{name}` has {entry} bytes a head, which no head has in {preset}"),
        }
    })?;
    let page_bytes = page_size.saturating_mul(heads).saturating_mul(entry);
    let rows = bytes.reshape(&[pages, page_bytes]).or_blame(name)?;
    preset
        .caches(&rows, page_size, heads, *head_size)
        .map(|c| Caches { k: c.k, v: c.v })
        .or_blame(name)
}
