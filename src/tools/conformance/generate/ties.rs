//! Inputs on the points where a scaled output changes its mind.
//!
//! There a division and a product with the reciprocal give different codes, and so does rounding first.

use fastrand::Rng;

use super::values::{either_sign, nudged, power_of_two};
use super::{Draft, Values};
use crate::DType;
use crate::conformance::coding::{Coding, largest_code};
use crate::format::codec;

impl Draft {
    /// If `values` are ties and `output` has scales of any kind, fills `input` again to suit them.
    pub(super) fn aim(&mut self, values: Values, input: &str, output: &str) {
        if values != Values::Ties || !self.case.tensors.contains_key(output) {
            return;
        }
        let (coding, rng) = (self.case.coding(output), &mut self.rng);
        let Some(top) = largest_code(coding.codes.dtype) else { return };
        let (points, group) = (midpoints(coding.codes.dtype), coding.group());
        let (len, mut fixed) = (self.case.tensors[input].len(), coding.scales(0, &[]));
        let mut aimed = Vec::with_capacity(len + group);
        while aimed.len() < len {
            let (s, peak) = match fixed.next() {
                Some(s) => (s, f32::INFINITY),
                None => dynamic_scale(&coding, top, rng),
            };
            // Under a scale of zero, only the sign of a value counts.
            let step = if s == 0.0 { peak.min(1.0) / top } else { s };
            let tie = |rng: &mut Rng| {
                let point = points[rng.usize(..points.len())];
                either_sign(nudged(point * step, rng).min(peak), rng)
            };
            let mut values = Vec::from_iter((0..group).map(|_| tie(rng)));
            if coding.dynamic.is_some() {
                values[rng.usize(..group)] = either_sign(peak, rng);
            }
            let at = rng.usize(..group);
            match rng.u8(..24) {
                0 | 1 => values.fill_with(|| either_sign(0.0, rng)),
                2 => values[at] = f32::NAN,
                3 => values[at] = either_sign(f32::INFINITY, rng),
                4..12 => values[at] = either_sign(0.0, rng),
                _ => {}
            }
            aimed.extend(values);
        }
        aimed.truncate(len);
        self.case.store(input, &aimed);
    }
}

/// A group's `s` and its peak. Some are on a power of two or a tie of the scale's dtype, and some
/// are past the quantiser's floors or the range of `f8e4m3`.
fn dynamic_scale(coding: &Coding<'_>, top: f32, rng: &mut Rng) -> (f32, f32) {
    let exponent = match rng.u8(..8) {
        0 => rng.i32(-112..-100),
        1 => rng.i32(-30..-10),
        2 => rng.i32(4..12),
        _ => rng.i32(-10..4),
    };
    let digits = [0.0, f32::from(rng.u8(..16)) / 16.0, rng.f32(), rng.f32()][rng.usize(..4)];
    let peak = nudged((1.0 + digits) * power_of_two(exponent) * (top * coding.codes.scale()), rng);
    (coding.scales(0, &coding.scale_bytes(peak)).next().unwrap_or(0.0), peak)
}

/// Halfway between neighbouring magnitudes of `dtype`, and beyond the largest.
fn midpoints(dtype: DType) -> Vec<f32> {
    let mut values = codec::decode(dtype, 1.0, &Vec::from_iter(0..=u8::MAX));
    values.retain(|value| value.is_finite() && value.is_sign_positive());
    values.sort_by(f32::total_cmp);
    values.dedup();
    let top = values[values.len() - 1];
    values.extend([top + 1.0, top + 2.0, 3.0 * top]);
    values.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect()
}
