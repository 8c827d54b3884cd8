//! The angle of every pair of every token, straight from a case's parameters.

use std::f64::consts::PI;

use crate::RopeMode;
use crate::conformance::{Case, RopeSpec};

/// A pair's two elements, and its sine and cosine.
type Turn = ([usize; 2], (f64, f64));

struct Pair {
    elements: [usize; 2],
    axis: usize,
    frequency: f64,
}

/// One list an axis, which repeats over the batch if the batch shares it.
pub(super) struct Positions(Vec<Vec<i64>>);

impl Positions {
    pub fn of(case: &Case) -> Option<Self> {
        let shifts = case.tensors.contains_key("deltas");
        let name = if shifts { "deltas" } else { "positions" };
        let axes = match case.tensors.get(name)?.shape[..] {
            [axes, _, ..] if case.rope.as_ref().is_some_and(RopeSpec::has_axes) && !shifts => axes,
            _ => 1,
        };
        let all = Some(case.integers(name)).filter(|all| !all.is_empty())?;
        Some(Self(all.chunks(all.len() / axes as usize).map(<[i64]>::to_vec).collect()))
    }

    /// `token` counts through the whole batch.
    pub fn at(&self, axis: usize, token: usize) -> i32 {
        let positions = self.0.get(axis).unwrap_or(&self.0[0]);
        positions[token % positions.len()] as i32
    }
}

pub(super) struct Rotation {
    pub magnitude: f64,
    pub has_left_the_table: bool,
    pairs: Vec<Pair>,
    positions: Positions,
    /// The caller's cosines and sines, and the sign that the sines take.
    table: Option<(Vec<f32>, f64)>,
    /// The last token asked for, whose heads all turn alike.
    latest: (Option<usize>, Vec<Turn>),
}

impl Rotation {
    pub fn of(case: &Case, lane: &str) -> Option<Self> {
        let rope = case.rope.as_ref()?;
        let sign = if rope.inverse == Some(true) { -1.0 } else { 1.0 };
        let table = case.tensors.get("cos_sin").map(|t| (t.decode(&case.initial("cos_sin")), sign));
        let mut magnitude = rope.attn_factor.unwrap_or(1.0);
        if rope.ext_factor.unwrap_or(0.0) != 0.0 {
            magnitude *= 1.0 - 0.1 * rope.freq_scale.unwrap_or(1.0).ln();
        }
        let has_magnitude = table.is_none() && !case.tensors.contains_key("deltas");
        let prefix = case.query_prefix.filter(|_| lane == "q").unwrap_or(0);
        let offset = (rope.offset.unwrap_or(0) + prefix) as usize;
        Some(Self {
            magnitude: if has_magnitude { magnitude } else { 1.0 },
            has_left_the_table: false,
            pairs: pairs(rope, rope.mode?, rope.dims? as usize, offset),
            positions: Positions::of(case)?,
            table,
            latest: (None, Vec::new()),
        })
    }

    /// `token` counts through the whole batch.
    pub fn turns(&mut self, token: usize) -> &[Turn] {
        if self.latest.0 != Some(token) {
            let count = self.pairs.len();
            let turn = |(i, pair): (usize, &Pair)| {
                let position = self.positions.at(pair.axis, token);
                let Some((table, sign)) = &self.table else {
                    return (pair.elements, (f64::from(position) * pair.frequency).sin_cos());
                };
                let nearest = position.clamp(0, (table.len() / (2 * count)) as i32 - 1);
                self.has_left_the_table |= nearest != position;
                let row = &table[nearest as usize * 2 * count..];
                (pair.elements, (sign * f64::from(row[count + i]), f64::from(row[i])))
            };
            self.latest = (Some(token), self.pairs.iter().enumerate().map(turn).collect());
        }
        &self.latest.1
    }
}

fn pairs(rope: &RopeSpec, mode: RopeMode, dims: usize, offset: usize) -> Vec<Pair> {
    let count = if mode == RopeMode::Vision { dims } else { dims / 2 };
    let sections = rope.sections.unwrap_or([1, 0, 0, 0]).map(|len| len as usize);
    let places = (0..4).flat_map(|section| (0..sections[section]).map(move |at| (section, at)));
    let pair = |(i, (s, (section, place))): (usize, (usize, (usize, usize)))| {
        let split = [offset + i, offset + i + count];
        let (elements, axis, exponent) = match mode {
            RopeMode::Normal => ([offset + 2 * i, offset + 2 * i + 1], 0, i),
            RopeMode::Neox => (split, 0, i),
            RopeMode::Mrope => (split, section, i),
            RopeMode::Imrope => (split, if s < 3 * sections[s % 3] { s % 3 } else { 3 }, i),
            RopeMode::Vision => (split, section, place),
        };
        let axis = rope.axes.as_ref().map_or(axis, |axes| axes[i].into());
        let sign = if rope.inverse == Some(true) { -1.0 } else { 1.0 };
        Pair { elements, axis, frequency: sign * frequency(rope, dims as f64, i, exponent as f64) }
    };
    (0..count).zip(places.enumerate().cycle()).map(pair).collect()
}

fn frequency(rope: &RopeSpec, dims: f64, i: usize, exponent: f64) -> f64 {
    if let Some(given) = &rope.frequencies {
        return given[i];
    }
    let base = rope.base.unwrap_or(1.0);
    let mut extrapolated = rope.ext_factor.unwrap_or(0.0);
    if let Some(context) = rope.orig_ctx {
        let edge = |beta: f64| dims * (context as f64 / (2.0 * PI * beta)).log(base) / 2.0;
        let down = |x: f64| if rope.truncate == Some(false) { x } else { x.floor() };
        let low = down(edge(rope.beta_fast.unwrap_or(32.0))).max(0.0);
        let high = (-down(-edge(rope.beta_slow.unwrap_or(1.0)))).min(dims - 1.0);
        extrapolated *= 1.0 - ((i as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
    }
    let factor = rope.freq_factors.as_ref().map_or(1.0, |factors| factors[i]);
    base.powf(-2.0 * exponent / dims) / factor
        * (rope.freq_scale.unwrap_or(1.0) * (1.0 - extrapolated) + extrapolated)
}
