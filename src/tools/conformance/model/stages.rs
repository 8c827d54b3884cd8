//! Norm, rotation and Hadamard in f64, with the error that f32 arithmetic may add to each.

use super::rotation::{Positions, Rotation};
use crate::conformance::coding::{Coding, Stored};
use crate::conformance::{Case, OpName, PositionScale};

/// The relative error of one f32 rounding.
const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// Roundings allowed beside those of a sum: a root, a division and a few products, each a couple
/// of units in the last place off, as on a GPU.
const OTHER_ROUNDINGS: f64 = 16.0;
/// The promised accuracy of a rotation, relative to `|m| × (|a| + |b|)`.
const ROTATION_ERROR: f64 = 2e-6;
/// Any computed value has this much noise: the sign of a zero is free, and subnormals may vanish.
const LEAST_NOISE: f64 = f32::MIN_POSITIVE as f64;

/// An exact value, and how far a back end's may be from it before it is stored.
#[derive(Clone, Copy)]
pub(super) struct Noisy {
    pub value: f64,
    /// 0 only if no stage touched the element. Not finite where a NaN or an infinity reached it.
    pub noise: f64,
}

impl Noisy {
    /// The values in `stored`, which starts with the row `first`.
    pub fn exact(coding: &Coding<'_>, first: usize, stored: &Stored) -> Vec<Self> {
        let values = coding.decode(first, stored).into_iter();
        values.map(|value| Self { value: value.into(), noise: 0.0 }).collect()
    }

    /// The least value for a `side` of −1, the exact one for 0, and the greatest for 1.
    pub fn moved(&self, side: f64) -> f32 {
        let is_exact = side == 0.0 || self.noise == 0.0;
        (if is_exact { self.value } else { self.value + side * self.noise }) as f32
    }

    fn computed(value: f64, noise: f64) -> Self {
        Self { value, noise: noise + LEAST_NOISE }
    }
}

/// The stages of one lane.
pub(super) struct Stages {
    src_hadamard: Option<usize>,
    norm: Option<Norm>,
    rotation: Option<Rotation>,
    by_position: Option<(PositionScale, Positions)>,
    hadamard: Option<usize>,
}

struct Norm {
    eps: f64,
    subtracts_mean: bool,
    is_after_rope: bool,
    weight: Option<Vec<f32>>,
    weight_offset: f32,
    bias: Option<Vec<f32>>,
}

impl Stages {
    pub fn of(case: &Case, lane: &str) -> Self {
        let hadamard = case.hadamard.get(lane).map(|&n| n as usize);
        let spec = case.stages.get(lane).cloned().unwrap_or_default();
        let floats = |name: String| Some(case.tensors.get(&name)?.decode(&case.initial(&name)));
        Self {
            src_hadamard: hadamard
                .filter(|_| matches!(case.op, OpName::Shift | OpName::ReadKv | OpName::Attend)),
            norm: case.norm_eps.get(lane).map(|&eps| Norm {
                eps,
                subtracts_mean: spec.layer_norm == Some(true),
                is_after_rope: spec.norm_after_rope == Some(true),
                weight: floats(format!("{lane}_norm")),
                weight_offset: spec.norm_weight_offset.unwrap_or(0.0) as f32,
                bias: floats(format!("{lane}_norm_bias")),
            }),
            rotation: Rotation::of(case, lane).filter(|_| lane != "v"),
            by_position: spec.scale_by_position.zip(Positions::of(case)),
            hadamard: hadamard.filter(|_| !matches!(case.op, OpName::ReadKv | OpName::Attend)),
        }
    }

    /// Takes a head of `token` through every stage.
    pub fn apply(&mut self, token: usize, mut head: Vec<Noisy>) -> Vec<Noisy> {
        if let Some(n) = self.src_hadamard {
            head.chunks_mut(n).for_each(hadamard);
        }
        if let Some(norm) = self.norm.as_ref().filter(|norm| !norm.is_after_rope) {
            norm.apply(&mut head);
        }
        if let Some(rotation) = &mut self.rotation {
            let m = rotation.magnitude;
            for &([first, second], (sin, cos)) in rotation.turns(token) {
                let (a, b) = (head[first], head[second]);
                let error = if (sin, cos, m) == (0.0, 1.0, 1.0) { 0.0 } else { ROTATION_ERROR };
                let noise = m.abs() * (a.noise + b.noise + error * (a.value.abs() + b.value.abs()));
                head[first] = Noisy::computed(m * (a.value * cos - b.value * sin), noise);
                head[second] = Noisy::computed(m * (a.value * sin + b.value * cos), noise);
            }
        }
        if let Some(norm) = self.norm.as_ref().filter(|norm| norm.is_after_rope) {
            norm.apply(&mut head);
        }
        if let Some((scale, positions)) = &self.by_position {
            scale_by_position(&mut head, scale, positions.at(0, token));
        }
        if let Some(n) = self.hadamard {
            head.chunks_mut(n).for_each(hadamard);
        }
        head
    }

    /// Whether a head so far had a position outside the caller's table.
    pub fn has_left_the_table(&self) -> bool {
        self.rotation.as_ref().is_some_and(|rotation| rotation.has_left_the_table)
    }
}

impl Norm {
    fn apply(&self, head: &mut [Noisy]) {
        let len = head.len() as f64;
        let mean =
            |head: &[Noisy], term: fn(&Noisy) -> f64| head.iter().map(term).sum::<f64>() / len;
        if self.subtracts_mean {
            // A sum in any order is off by at most one rounding a term.
            let error = (len + OTHER_ROUNDINGS) * ROUNDING * mean(head, |x| x.value.abs());
            let (centre, noise) = (mean(head, |x| x.value), mean(head, |x| x.noise) + error);
            for x in &mut *head {
                *x = Noisy::computed(x.value - centre, x.noise + noise);
            }
        }
        let square = mean(head, |x| x.value * x.value);
        let is_finite = ((square * len) as f32).is_finite();
        let gain = if is_finite { 1.0 / (square + self.eps).sqrt() } else { f64::NAN };
        // The root halves the sum's error, and moves by no more than the root of the noise does.
        let moved = (gain * mean(head, |x| x.noise * x.noise).sqrt()).min(1.0);
        let error = (len / 2.0 + OTHER_ROUNDINGS) * ROUNDING + moved / (1.0 - moved);
        for (index, x) in head.iter_mut().enumerate() {
            let weight = self.weight.as_ref().map_or(1.0, |all| all[index] + self.weight_offset);
            let bias = self.bias.as_ref().map_or(0.0, |all| f64::from(all[index]));
            let (value, noise) =
                (x.value * gain * f64::from(weight), x.noise * gain * f64::from(weight));
            let noise = noise.abs() * (1.0 + error) + value.abs() * error + bias.abs() * ROUNDING;
            *x = Noisy::computed(value + bias, noise);
        }
    }
}

fn scale_by_position(head: &mut [Noisy], scale: &PositionScale, position: i32) {
    let periods = (position.max(0) as u64 + u64::from(scale.shift)) / u64::from(scale.period);
    let log = (1.0 + periods as f64).ln();
    let factor = 1.0 + scale.beta * log;
    // Near 1, a GPU's logarithm has an absolute error and not a relative one.
    let error = OTHER_ROUNDINGS * ROUNDING * (1.0 + scale.beta.abs() * (1.0 + log));
    for x in head {
        *x = Noisy::computed(x.value * factor, x.noise * factor.abs() + x.value.abs() * error);
    }
}

fn hadamard(run: &mut [Noisy]) {
    /// Sylvester's construction: `H(2n) = [[H(n), H(n)], [H(n), −H(n)]]`.
    fn transform(run: &mut [Noisy]) {
        let (low, high) = run.split_at_mut(run.len() / 2);
        if low.len() > 1 {
            transform(low);
            transform(high);
        }
        for (a, b) in low.iter_mut().zip(high) {
            (a.value, b.value) = (a.value + b.value, a.value - b.value);
        }
    }
    let len = run.len() as f64;
    let (root, error) = (len.sqrt(), (len + OTHER_ROUNDINGS) * ROUNDING);
    let noise = run.iter().map(|x| x.noise + x.value.abs() * error).sum::<f64>() / root;
    transform(run);
    run.iter_mut().for_each(|x| *x = Noisy::computed(x.value / root, noise));
}
