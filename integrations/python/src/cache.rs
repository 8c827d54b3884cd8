//! A call's tensors, scales and formats, as the core's cache.

use kvrope::{Cache, DType, Format, Formats, Preset, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::error::{OrRaise, refuse};
use crate::format::FormatSpec;

/// The names of the arguments that hold keys, or values.
#[derive(Clone, Copy)]
pub struct Encoded {
    pub codes: &'static str,
    pub scale: &'static str,
    pub group_scales: &'static str,
    /// Those of keys serve their values too.
    pub remedies: &'static str,
}

impl Call<'_> {
    pub fn format(&mut self, name: &str) -> PyResult<Option<FormatSpec>> {
        self.spec(name)?.map(|spec| FormatSpec::get(&spec)).transpose()
    }

    /// Takes a cache's keys, and its values if those are named or lie in the same pages.
    pub fn cache(
        &mut self,
        keys: Encoded,
        values: Option<Encoded>,
        [spec, v_spec]: [Option<FormatSpec>; 2],
    ) -> PyResult<Cache<'static>> {
        let names = [("k_cache", keys.codes), ("bytes", keys.codes)];
        if let Some(FormatSpec { formats, page: Some([page_size, heads, head_size]) }) = spec
            && let Some(preset) = formats.keys.preset
        {
            if v_spec.is_some() {
                refuse!("`v_format` would have no effect on a preset's pages");
            }
            let bytes = self.tensor_as(keys.codes, Some(DType::U8))?;
            let pages = preset.caches(&bytes, page_size, heads, head_size).or_raise(&names)?;
            return Cache::over(formats, pages.k, pages.v).or_raise(&names);
        }
        let (k, k_format) = self.encoded(keys, spec.map(|spec| spec.formats.keys))?;
        let v_format = v_spec.or(spec).map(|spec| spec.formats.values);
        let (v, found) = values.map(|names| self.encoded(names, v_format)).transpose()?.unzip();
        let formats = Formats { keys: k_format, values: found.or(v_format).unwrap_or(k_format) };
        Cache::with_remedies(formats, k, v, self.optional(keys.remedies)?).or_raise(&names)
    }

    /// Takes codes with their scales. Without a format, their dtype is theirs.
    fn encoded(
        &mut self,
        Encoded { codes: name, scale, group_scales, .. }: Encoded,
        format: Option<Format>,
    ) -> PyResult<(Tensor<'static>, Format)> {
        let preset = format.and_then(|format| format.preset);
        if let Some(preset) = preset.filter(|_| self.has(name) && !self.has(group_scales)) {
            refuse!(
                "`{name}` needs `{group_scales}` in {preset}; kvrope.Cache.zeros allocates both, \
                 and Format(\"{preset}\", page=...) describes an engine's whole pages"
            );
        }
        let codes = self.tensor_as(name, format.map(|format| format.dtype))?;
        if codes.dtype() == DType::U8 {
            let message = format!("`{name}` is uint8, so the call needs its `format`");
            return Err(PyTypeError::new_err(message));
        }
        let format = format.unwrap_or(Format::new(codes.dtype()));
        let scaled = if self.has(group_scales) {
            let scales = self.tensor_as(group_scales, preset.map(Preset::scales))?;
            codes.with_dynamic_scales(&scales).or_blame(group_scales)?
        } else if let Some(scales) = self.optional(scale)? {
            codes.with_static_scales(&scales).or_blame(scale)?
        } else {
            codes
        };
        Ok((scaled, format))
    }
}
