//! What a tensor's bytes stand for, given its scales and its quantiser.
//!
//! This states docs/formats.md a second time. With the reference it shares only the codecs.

use half::{bf16, f16};

use super::{Case, QuantiserSpec, TensorSpec};
use crate::DType;
use crate::format::{BLOCK, codec};

/// What follows an operand's name in the name of its scales.
pub(crate) const STATIC: &str = "_static_scales";
pub(crate) const DYNAMIC: &str = "_dynamic_scales";

/// Whole rows of a tensor, dense and in row-major order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Stored {
    pub codes: Vec<u8>,
    /// Empty unless the scales are dynamic.
    pub scales: Vec<u8>,
}

pub(super) struct Coding<'c> {
    pub codes: &'c TensorSpec,
    pub dynamic: Option<&'c TensorSpec>,
    /// Static scales, which repeat over the rows.
    fixed: Option<Vec<f32>>,
    quantiser: QuantiserSpec,
}

impl Case {
    pub(super) fn coding(&self, name: &str) -> Coding<'_> {
        let (codes, fixed) = (&self.tensors[name], format!("{name}{STATIC}"));
        Coding {
            codes,
            dynamic: self.tensors.get(&format!("{name}{DYNAMIC}")),
            fixed: self.tensors.get(&fixed).map(|scales| scales.decode(&self.initial(&fixed))),
            quantiser: codes.quantiser.unwrap_or_default(),
        }
    }

    /// Encodes `values` into the operand `name`, and its dynamic scales.
    pub(crate) fn store(&mut self, name: &str, values: &[f32]) {
        let stored = self.coding(name).encode(0, values);
        self.write(name, &stored.codes);
        self.write(&format!("{name}{DYNAMIC}"), &stored.scales);
    }
}

/// The largest code of a dtype that takes scales.
pub(super) fn largest_code(dtype: DType) -> Option<f32> {
    match dtype {
        DType::F8E4M3 => Some(448.0),
        DType::F8E5M2 => Some(57_344.0),
        DType::I8 => Some(127.0),
        DType::E2M1 => Some(6.0),
        _ => None,
    }
}

impl Coding<'_> {
    pub fn has_scales_in_a_tensor(&self) -> bool {
        self.dynamic.is_some() || self.fixed.is_some()
    }

    /// The elements of a row that share a scale.
    pub fn group(&self) -> usize {
        let groups = self.dynamic.map_or(1, |scales| scales.sizes()[3]);
        (self.codes.sizes()[3] / groups.max(1)).max(1)
    }

    /// `bytes_of` gives a buffer by its name.
    pub fn gather<'b>(&self, bytes_of: impl Fn(&str) -> &'b [u8]) -> Stored {
        let gather = |tensor: &TensorSpec| tensor.gather(bytes_of(&tensor.buffer));
        Stored { codes: gather(self.codes), scales: self.dynamic.map(gather).unwrap_or_default() }
    }

    /// The values in `stored`, which starts with the tensor's row `first`.
    pub fn decode(&self, first: usize, stored: &Stored) -> Vec<f32> {
        if !self.has_scales_in_a_tensor() {
            return self.codes.decode(&stored.codes);
        }
        let mut values = codec::decode(self.codes.dtype, 1.0, &stored.codes);
        let scales = self.scales(first, &stored.scales);
        for (group, s) in values.chunks_mut(self.group()).zip(scales) {
            group.iter_mut().for_each(|code| *code *= s);
        }
        values
    }

    /// The bytes for `values`, which start with the tensor's row `first`.
    pub fn encode(&self, first: usize, values: &[f32]) -> Stored {
        let dtype = self.codes.dtype;
        if largest_code(dtype).is_none() {
            return Stored { codes: codec::encode(dtype, 1.0, values), scales: Vec::new() };
        }
        let groups = || values.chunks(self.group());
        let peak = |group: &[f32]| {
            group.iter().filter(|x| x.is_finite()).fold(0.0, |peak, x| x.abs().max(peak))
        };
        let dynamic = groups().filter(|_| self.dynamic.is_some());
        let scales = Vec::from_iter(dynamic.flat_map(|group| self.scale_bytes(peak(group))));
        let quotients = groups()
            .zip(self.scales(first, &scales))
            .flat_map(|(group, s)| group.iter().map(move |&x| self.quotient(x, s)));
        Stored { codes: codec::encode(dtype, 1.0, &Vec::from_iter(quotients)), scales }
    }

    /// The values of the codes that one group gets under the scale `s`.
    pub fn codes_under(&self, group: &[f32], s: f32) -> Vec<f32> {
        let mut quotients = Vec::from_iter(group.iter().map(|&x| self.quotient(x, s)));
        quotients.resize(group.len().next_multiple_of(BLOCK as usize), 0.0);
        let dtype = self.codes.dtype;
        let mut codes = codec::decode(dtype, 1.0, &codec::encode(dtype, 1.0, &quotients));
        codes.truncate(group.len());
        codes
    }

    /// The `s` of each group in turn, from the row `first` on.
    pub fn scales(&self, first: usize, dynamic: &[u8]) -> impl Iterator<Item = f32> + use<> {
        let (all, skipped) = match (self.dynamic, &self.fixed) {
            (Some(scales), _) => (scale_values(scales.dtype, dynamic), 0),
            (None, Some(fixed)) => (fixed.clone(), first % fixed.len().max(1)),
            (None, None) => (vec![1.0], 0),
        };
        let global = self.codes.scale();
        all.into_iter().cycle().skip(skipped).map(move |t| t * global)
    }

    /// The stored dynamic scale of a group whose largest magnitude is `peak`.
    pub fn scale_bytes(&self, peak: f32) -> Vec<u8> {
        let QuantiserSpec { least_peak, least_scale, .. } = self.quantiser;
        let top = largest_code(self.codes.dtype).unwrap_or(1.0) * self.codes.scale();
        let peak = self.rounded(peak).max(least_peak.unwrap_or(0.0) as f32);
        let t = (peak / top).max(least_scale.map_or(f32::MIN_POSITIVE, |least| least as f32));
        let exponent = (t.next_down().to_bits() >> 23) + 1;
        match self.dynamic.map_or(DType::F32, |scales| scales.dtype) {
            DType::U8 => vec![exponent as u8],
            dtype if self.has_powers_of_two() => {
                codec::encode(dtype, 1.0, &[f32::from_bits(exponent << 23)])
            }
            dtype => codec::encode(dtype, 1.0, &[t]),
        }
    }

    /// Every `s` that a dynamic scale can give, if there are only a few.
    pub fn every_scale(&self) -> Option<Vec<f32>> {
        let dtype = match self.dynamic?.dtype {
            DType::F32 => self.has_powers_of_two().then_some(DType::U8)?,
            dtype => dtype,
        };
        let all = scale_values(dtype, &Vec::from_iter(0..=u8::MAX));
        Some(all.into_iter().map(|t| t * self.codes.scale()).collect())
    }

    /// `x`, as the quantiser first rounds it.
    pub fn rounded(&self, x: f32) -> f32 {
        match self.quantiser.round_first {
            Some(DType::F16) => f16::from_f32(x).to_f32(),
            Some(DType::Bf16) => bf16::from_f32(x).to_f32(),
            _ => x,
        }
    }

    fn has_powers_of_two(&self) -> bool {
        self.quantiser.powers_of_two == Some(true)
    }

    fn quotient(&self, x: f32, s: f32) -> f32 {
        match (self.rounded(x), self.quantiser.divide) {
            (x, _) if s.abs() < f32::MIN_POSITIVE => x * 0.0,
            (x, Some(true)) => x / s,
            (x, _) => x * (1.0 / s),
        }
    }
}

fn scale_values(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    match dtype {
        DType::U8 => {
            let value = |&b: &u8| if b == 0 { 0.0 } else { 2_f64.powi(i32::from(b) - 127) as f32 };
            bytes.iter().map(value).collect()
        }
        _ => codec::decode(dtype, 1.0, bytes),
    }
}
