//! The tolerances of values whose scale is computed from the values themselves.

use super::rounding::{ANYTHING, Bounds, SAME_BITS, SAME_VALUE, widened};
use super::stages::Noisy;
use crate::conformance::coding::{Coding, Stored};

/// For one row of `values`, whose expected bytes are `stored`.
pub(super) fn bounds(dst: &Coding<'_>, values: &[Noisy], stored: &Stored) -> Bounds {
    let (decoded, mut bounds) = (dst.decode(0, stored), Bounds::default());
    for (group, decoded) in values.chunks(dst.group()).zip(decoded.chunks(dst.group())) {
        let (codes, scale) = group_bounds(dst, group, decoded);
        bounds.codes.extend(codes);
        bounds.scales.push(scale);
    }
    bounds
}

fn group_bounds(dst: &Coding<'_>, group: &[Noisy], decoded: &[f32]) -> (Vec<f32>, f32) {
    let anything = || vec![ANYTHING; group.len()];
    if !group.iter().all(|x| dst.rounded((x.value.abs() + x.noise) as f32).is_finite()) {
        return (anything(), ANYTHING);
    }
    // A scale grows with the peak, so a right one lies between those of the two extremes.
    let [low, expected, high] = [-1.0, 0.0, 1.0].map(|side| {
        let peak = group.iter().map(|x| x.value.abs() + side * x.noise).fold(0.0, f64::max);
        dst.scale_bytes(peak as f32)
    });
    let element = |bytes: &[u8]| dst.dynamic.map_or(0.0, |scales| scales.decode(bytes)[0]);
    let reach = (element(&expected) - element(&low)).max(element(&high) - element(&expected));
    let scale_bound = if low == high { SAME_BITS } else { widened(reach) };

    let [low, high] = [low, high].map(|bytes| dst.scales(0, &bytes).next().unwrap_or(0.0));
    let is_specified = |s: f32| s <= 1.0 / f32::MIN_POSITIVE;
    if !is_specified(low) || !is_specified(high) {
        return (anything(), scale_bound);
    }
    // The `s` that codes are computed under, each with one that they may be read under. Where `s`
    // can be anything between two ends, the codes of either end bound what the other gives.
    let pairs = match (low != high).then(|| dst.every_scale()) {
        None => vec![(low, low)],
        Some(Some(all)) => {
            all.iter().filter(|s| (low..=high).contains(s)).map(|&s| (s, s)).collect()
        }
        Some(None) => vec![(low, low), (low, high), (high, low), (high, high)],
    };
    let mut reaches = vec![0.0_f32; group.len()];
    for side in [-1.0, 1.0] {
        let moved = Vec::from_iter(group.iter().map(|x| x.moved(side)));
        for &(written, read) in &pairs {
            for (at, code) in dst.codes_under(&moved, written).into_iter().enumerate() {
                reaches[at] = reaches[at].max((code * read - decoded[at]).abs());
            }
        }
    }
    let bound = |(x, reach): (&Noisy, f32)| match x.noise == 0.0 && low == high {
        true if (x.value as f32).is_subnormal() => SAME_VALUE,
        true => SAME_BITS,
        false => widened(reach),
    };
    (group.iter().zip(reaches).map(bound).collect(), scale_bound)
}
