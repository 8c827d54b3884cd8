//! Storing noisy values: the expected bytes, and each element's tolerance.

use super::groups;
use super::stages::Noisy;
use crate::DType;
use crate::conformance::coding::{Coding, Stored, largest_code};
use crate::format::BLOCK;
use crate::format::codec;

pub(super) const SAME_BITS: f32 = 0.0;
const ANY_NAN: f32 = f32::NAN;
pub(super) const ANYTHING: f32 = f32::INFINITY;
/// The least bound. It admits either zero, and a subnormal that was flushed.
pub(super) const SAME_VALUE: f32 = f32::MIN_POSITIVE;

/// One step of an f16: relative to a normal one, and of a subnormal one.
const F16_STEP: f32 = 1.0 / 1024.0;
const F16_LEAST: f32 = 1.0 / 16_777_216.0;
/// Outside this range, a block's scale or its reciprocal leaves the normal f32 numbers.
const BLOCK_RANGE: std::ops::Range<f32> = 1e-34..1e36;

/// The tolerance of each element, and of each dynamic scale. Where there are none, bits must be equal.
#[derive(Clone, Default)]
pub(super) struct Bounds {
    pub codes: Vec<f32>,
    pub scales: Vec<f32>,
}

/// The tolerance that admits a distance of `reach`, which was itself rounded.
pub(super) fn widened(reach: f32) -> f32 {
    reach * (1.0 + f32::EPSILON) + SAME_VALUE
}

/// Encodes `values` for `dst`, from its row `first` on. `kept` is what they came from, if those that
/// no stage touched keep their bits.
pub(super) fn store(
    dst: &Coding<'_>,
    first: usize,
    values: &[Noisy],
    kept: Option<Stored>,
) -> (Stored, Bounds) {
    let kept = match kept {
        Some(kept) if values.iter().all(|x| x.noise == 0.0) => return (kept, Bounds::default()),
        kept => kept.filter(|_| !dst.codes.dtype.is_block()),
    };
    let encode = |side| dst.encode(first, &Vec::from_iter(values.iter().map(|x| x.moved(side))));
    let mut stored = encode(0.0);
    if dst.dynamic.is_some() {
        let bounds = groups::bounds(dst, values, &stored);
        return (stored, bounds);
    }
    let (dtype, decoded) = (dst.codes.dtype, dst.decode(first, &stored));
    if dtype.is_block() && largest_code(dtype).is_none() {
        let blocks = values.chunks(BLOCK as usize).zip(decoded.chunks(BLOCK as usize));
        let codes = blocks.flat_map(|(block, decoded)| block_bounds(dtype, block, decoded));
        return (stored, Bounds { codes: codes.collect(), scales: Vec::new() });
    }
    // Rounding is monotonic, so a right result lies between those of the two extremes.
    let [low, high] = [-1.0, 1.0].map(|side| dst.decode(first, &encode(side)));
    let mut bounds = vec![SAME_BITS; values.len()];
    for (at, x) in values.iter().enumerate() {
        if x.noise != 0.0 {
            let reach = (decoded[at] - low[at]).max(high[at] - decoded[at]);
            let is_finite = (x.value + x.noise).is_finite() && decoded[at].is_finite();
            bounds[at] = if is_finite { widened(reach) } else { ANYTHING };
        } else if let Some(kept) = &kept {
            let element = at * dst.codes.unit()..(at + 1) * dst.codes.unit();
            stored.codes[element.clone()].copy_from_slice(&kept.codes[element]);
        } else if decoded[at].is_nan() {
            bounds[at] = ANY_NAN;
        } else if (x.value as f32).is_subnormal() {
            bounds[at] = SAME_VALUE;
        }
    }
    (stored, Bounds { codes: bounds, scales: Vec::new() })
}

type Block = [f32; BLOCK as usize];

fn block_bounds(dtype: DType, block: &[Noisy], decoded: &[f32]) -> Block {
    let x: Block = std::array::from_fn(|j| block[j].value as f32);
    let noise = block.iter().map(|x| x.noise).fold(0.0, f64::max) as f32;
    let (lo, hi) = x.iter().fold((x[0], x[0]), |(lo, hi), &x| (lo.min(x), hi.max(x)));
    let peak = hi.max(-lo);
    let is_specified = block.iter().all(|x| (x.value + x.noise).is_finite())
        && !x.iter().any(|x| x.is_subnormal())
        && [peak, hi - lo].iter().all(|size| *size == 0.0 || BLOCK_RANGE.contains(size));
    if is_specified && noise == 0.0 && (dtype != DType::Iq4Nl || peak == 0.0) {
        return [SAME_BITS; BLOCK as usize];
    }
    if !is_specified || decoded.iter().any(|x| !x.is_finite()) {
        return [ANYTHING; BLOCK as usize];
    }
    // The largest code, and the distance between the values of neighbouring codes.
    let (top, step) = match dtype {
        DType::Q8_0 => (127.0, peak / 127.0),
        DType::Q4_0 => (7.0, peak / 8.0),
        DType::Q5_0 => (15.0, peak / 16.0),
        DType::Q4_1 => (15.0, (hi - lo) / 15.0),
        DType::Q5_1 => (31.0, (hi - lo) / 31.0),
        _ => return level_bounds(&x, noise, peak, decoded),
    };
    let has_minimum = matches!(dtype, DType::Q4_1 | DType::Q5_1);
    std::array::from_fn(|j| {
        // A right result is as close to `x` as its code allows, and `decoded` is where it is. So
        // the bound admits the next code only near a tie.
        let clipped = if has_minimum { 0.0 } else { x[j].abs() - top * step };
        let scaled = if has_minimum { hi - lo + lo.abs() } else { x[j].abs() + step };
        let slack = scaled * F16_STEP + (top + 2.0) * F16_LEAST + 4.0 * noise;
        (decoded[j] - x[j]).abs() + clipped.max(step / 2.0) + slack
    })
}

/// `iq4_nl` fits its scale to its codes, so one code that flips moves every value of the block.
fn level_bounds(x: &Block, noise: f32, peak: f32, decoded: &[f32]) -> Block {
    /// No value is further from its level, of 127, and so no fitted scale is further off either.
    const WORST_MISS: f32 = 14.0 / 127.0;
    let first_peak = x.iter().position(|x| x.abs() == peak);
    let codes = |margin: f32| {
        let moved: Block =
            std::array::from_fn(|j| if Some(j) == first_peak { x[j] } else { x[j] + margin });
        codec::encode(DType::Iq4Nl, 1.0, &moved).split_off(2)
    };
    let codes_are_certain = codes(-3.0 * noise) == codes(3.0 * noise);
    std::array::from_fn(|j| {
        let slack = decoded[j].abs() * F16_STEP + 128.0 * F16_LEAST + 8.0 * noise;
        if codes_are_certain {
            return slack;
        }
        let miss = WORST_MISS * peak;
        (decoded[j] - x[j]).abs() + miss + 1.3 * WORST_MISS * (x[j].abs() + miss) + slack
    })
}
