//! Python's `Format`, as the core's, and the tensors that a cache of it needs.

use kvrope::{CacheLayout, DType, Format, Formats, Layout, Quantiser};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::error::{OrRaise, refuse};
use crate::memo::Memo;
use crate::settings::{from_json, with};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    name: String,
    scale: Option<f32>,
    hadamard: Option<u32>,
    page: Option<[u64; 3]>,
    divide: Option<bool>,
    round_first: Option<String>,
    least_peak: Option<f32>,
    least_scale: Option<f32>,
    powers_of_two: Option<bool>,
    /// The sizes of a model's keys and values.
    for_model: Option<[u64; 2]>,
}

#[derive(Clone, Copy)]
pub struct FormatSpec {
    pub formats: Formats,
    /// `[page_size, H, D]`, where one tensor holds a preset's whole pages.
    pub page: Option<[u64; 3]>,
}

impl FormatSpec {
    /// `spec` is a name, or JSON.
    pub fn get(spec: &str) -> PyResult<Self> {
        static SPECS: Memo<FormatSpec> = Memo::new();
        SPECS.get(spec, || match spec.starts_with('{') {
            true => Self::new(&from_json("format", spec)?),
            false => Self::new(&Fields { name: spec.into(), ..Fields::default() }),
        })
    }

    fn new(fields: &Fields) -> PyResult<Self> {
        let Formats { keys, values } = fields.name.parse().or_blame("format")?;
        let round_first = fields.round_first.as_deref().map(str::parse).transpose();
        let round_first = round_first.or_blame("round_first")?;
        let amend = |format: Format| {
            let mut quantiser = with(format.quantiser, fields.divide, Quantiser::divide);
            quantiser = with(quantiser, round_first, Quantiser::round_first);
            quantiser = with(quantiser, fields.least_peak, Quantiser::least_peak);
            quantiser = with(quantiser, fields.least_scale, Quantiser::least_scale);
            quantiser = with(quantiser, fields.powers_of_two, Quantiser::powers_of_two);
            let format = with(format.quantiser(quantiser), fields.scale, Format::scale);
            with(format, fields.hadamard, Format::hadamard)
        };
        if fields.page.is_some() && keys.preset.is_none() {
            refuse!("`page` is for a preset, and {keys} is none");
        }
        let mut formats = Formats::from((amend(keys), amend(values)));
        if let Some([key_size, value_size]) = fields.for_model {
            let for_model = formats.for_model(key_size, value_size);
            formats = for_model.or_else(|error| refuse!("{error}"))?;
        }
        Ok(Self { formats, page: fields.page })
    }
}

#[pyfunction]
pub fn check_format(spec: &str) -> PyResult<()> {
    FormatSpec::get(spec).map(drop)
}

/// Whether a cache balances its keys, and whether it keeps some tokens exact.
#[pyfunction]
pub fn remedies(spec: &str) -> PyResult<(bool, bool)> {
    let formats = FormatSpec::get(spec)?.formats;
    Ok((formats.keys.balanced, formats.is_exact()))
}

/// The words of `remedies`: those of the balance, and those for each sequence.
#[pyfunction]
pub fn remedy_words(
    spec: &str,
    heads: u64,
    head_size: u64,
    value_size: Option<u64>,
) -> PyResult<(u64, u64)> {
    let formats = FormatSpec::get(spec)?.formats;
    let words = |sequences| {
        let layout = CacheLayout::new(formats, [sequences, 1, heads, head_size]);
        let planes =
            with(layout, value_size, CacheLayout::value_size).planes().or_blame("shape")?;
        PyResult::Ok(planes.filter(is_remedies).map(|plane| plane.len()).sum::<u64>())
    };
    Ok((words(0)?, words(1)? - words(0)?))
}

fn is_remedies(plane: &Layout) -> bool {
    plane.dtype() == DType::I32
}

/// The other tensors of a cache: each one's argument, dtype and last axis for one head of one slot.
/// Where a single tensor holds whole pages, its argument is `pages`.
#[pyfunction]
pub fn planes(
    spec: &str,
    head_size: u64,
    value_size: Option<u64>,
) -> PyResult<Vec<(&'static str, &'static str, u64)>> {
    let FormatSpec { formats, page: None } = FormatSpec::get(spec)? else {
        refuse!("a `format` with a `page` describes an engine's own memory, and allocates none");
    };
    let layout = CacheLayout::new(formats, [1, 1, 1, head_size]);
    let planes = with(layout, value_size, CacheLayout::value_size).planes().or_blame("shape")?;
    let arguments = [
        Some("k_cache"),
        formats.keys.preset.map(|_| "k_group_scales"),
        Some("v_cache"),
        formats.values.preset.map(|_| "v_group_scales"),
    ];
    let describe = |(argument, plane): (_, Layout)| match *plane.shape() {
        [_, page_bytes] => ("pages", "u8", page_bytes),
        [.., width] if plane.dtype().block_len() == 1 => (argument, plane.dtype().name(), width),
        _ => (argument, "u8", plane.required_bytes()),
    };
    let planes = planes.filter(|plane| !is_remedies(plane));
    Ok(arguments.into_iter().flatten().zip(planes).map(describe).collect())
}
