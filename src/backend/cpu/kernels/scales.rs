//! Scales that lie outside the codes. They are applied in f32, on one side of a codec whose own
//! scale is then 1.
//!
//! As with ggml's blocks, eight groups are fitted together, one a lane.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8};

use super::blocks::greatest_lanes;
use super::elements::{Byte, E4M3_BITS, nearest_bf16};
use super::{Isa, LANES, LINE, Sink, Source, VECTOR};
use crate::backend::cpu::tile::{Input, Output, Size, Tile};
use crate::{DType, Quantiser};

/// Stores `$result` in `$to` for each vector `$x` of `$from`. Whole lines need no masks.
macro_rules! map {
    ($isa:expr, $from:expr, $to:expr, |$x:ident| $result:expr) => {{
        let (from, to) = ($from, $to);
        for (from, to) in from.chunks(LINE).zip(to.chunks(LINE)) {
            for (at, $x) in [(0, from.load_f32($isa, 0)), (VECTOR, from.load_f32($isa, VECTOR))] {
                to.store_f32(at, $result);
            }
        }
        let mut at = from.len() / LINE * LINE;
        while at < from.len() {
            let $x = from.load_f32($isa, at);
            to.store_f32(at, $result);
            at += VECTOR;
        }
    }};
}

/// What a tile's codes are multiplied by.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Scaling<'a, const WRITABLE: bool> {
    pub scales: Scales<'a, WRITABLE>,
    pub constant: f32,
    pub quantiser: Quantiser,
}

#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum Scales<'a, const WRITABLE: bool> {
    None,
    /// One a row.
    Static(Input<'a>),
    /// One for each `group` elements of a row. `range` is the largest code times the constant.
    Dynamic {
        tile: Tile<'a, WRITABLE>,
        group: usize,
        range: f32,
    },
}

impl Scaling<'_, false> {
    pub fn by(constant: f32) -> Self {
        Self { scales: Scales::None, constant, quantiser: Quantiser::new() }
    }
}

impl<const WRITABLE: bool> Scales<'_, WRITABLE> {
    pub fn row_offset(&self, row: usize) -> u64 {
        match self {
            Self::None => 0,
            Self::Static(Tile { pitch, .. }) | Self::Dynamic { tile: Tile { pitch, .. }, .. } => {
                (row * pitch) as u64
            }
        }
    }

    pub fn replace_pitch(&mut self, new: u64) -> u64 {
        match self {
            Self::None => 0,
            Self::Static(Tile { pitch, .. }) | Self::Dynamic { tile: Tile { pitch, .. }, .. } => {
                std::mem::replace(pitch, new as usize) as u64
            }
        }
    }

    pub fn moved(mut self, bytes: u64) -> Self {
        match &mut self {
            Self::None => {}
            Self::Static(tile) => *tile = tile.moved(bytes),
            Self::Dynamic { tile, .. } => *tile = tile.moved(bytes),
        }
        self
    }

    /// The scales, and the elements that share one in rows of `width`.
    #[inline(always)]
    pub fn groups(&self, width: usize) -> (Input<'_>, usize) {
        const ONE: &[u8] = &1.0_f32.to_le_bytes();
        match self {
            Self::None => (Tile::dense(DType::F32, ONE.into(), 0), width),
            Self::Static(tile) => (*tile, width),
            Self::Dynamic { tile, group, .. } => (tile.input(), *group),
        }
    }
}

/// A scale's bits are sign-extended. A `u8` is the exponent of an f32.
#[inline(always)]
fn decode<S: Isa>(dtype: DType, bits: i32x8<S>) -> f32x8<S> {
    match dtype {
        DType::F32 => bits.bitcast(),
        DType::U8 => ((bits & 0xff) << 23).bitcast(),
        _ => E4M3_BITS.value(bits),
    }
}

#[inline(always)]
fn encode<S: Isa>(dtype: DType, scales: f32x8<S>) -> i32x8<S> {
    match dtype {
        DType::F32 => scales.bitcast(),
        DType::U8 => scales.bitcast::<i32x8<S>>() >> 23,
        _ => E4M3_BITS.code(scales),
    }
}

/// Up to eight groups that follow each other.
struct Batch<'a> {
    from: Source<'a>,
    to: Sink<'a>,
    /// Of a group in f32.
    bytes: usize,
    /// From the tile's first scale to the first of theirs, and from each to the next.
    first_scale: usize,
    step: usize,
}

impl Batch<'_> {
    /// Each group's lane, its values and their destination.
    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = (usize, Source<'_>, Sink<'_>)> {
        let Self { from, to, bytes, .. } = *self;
        let lanes = (0..LANES).take_while(move |lane| (lane + 1) * bytes <= from.len());
        lanes
            .map(move |lane| (lane, from.slice(lane * bytes, bytes), to.slice(lane * bytes, bytes)))
    }

    #[inline(always)]
    fn scale_in<const W: bool>(&self, scales: &Tile<'_, W>, lane: usize) -> usize {
        scales.offset + self.first_scale + lane * self.step
    }
}

/// Goes through a tile's groups, and across its rows where values and scales run on evenly.
#[inline(always)]
fn for_each_batch(
    (from, to, mut size): (Input<'_>, Output<'_>, Size),
    (scales, group): (Input<'_>, usize),
    visit: impl Fn(&Batch<'_>),
) {
    let step = if group == size.width { scales.pitch } else { scales.step };
    if size.width / group * step == scales.pitch {
        size = size.joined_in(&from, &to);
    }
    for row in 0..size.rows {
        let (from, to) = (from.row(row, 4 * size.width), to.row(row, 4 * size.width));
        let (mut at, mut first_scale) = (0, row * scales.pitch);
        while at < from.len() {
            let (from, to) = (from.rest(at), to.rest(at));
            // The loops within a short group cost more than its work, unless their length is known.
            match group {
                16 => visit(&Batch { from, to, bytes: 4 * 16, first_scale, step }),
                32 => visit(&Batch { from, to, bytes: 4 * 32, first_scale, step }),
                _ => visit(&Batch { from, to, bytes: 4 * group, first_scale, step }),
            }
            (at, first_scale) = (at + LANES * 4 * group, first_scale + LANES * step);
        }
    }
}

/// From codes, as f32, to values.
#[inline(always)]
pub(super) fn scale<S: Isa>(
    isa: S,
    tiles @ (.., size): (Input<'_>, Output<'_>, Size),
    Scaling { scales, constant, .. }: Scaling<'_, false>,
) {
    let groups @ (given, _) = scales.groups(size.width);
    for_each_batch(
        tiles,
        groups,
        #[inline(always)]
        |batch| {
            let scales = load(isa, &given, batch) * constant;
            for (lane, from, to) in batch.groups() {
                map!(isa, from, to, |x| x * scales[lane]);
            }
        },
    );
}

/// From values to what is left to round to codes. It writes dynamic scales on the way.
#[inline(always)]
pub(super) fn unscale<S: Isa>(
    isa: S,
    (mut from, to, size): (Input<'_>, Output<'_>, Size),
    Scaling { scales, constant, quantiser }: Scaling<'_, true>,
) {
    if let Some(dtype) = quantiser.rounds_to {
        for row in 0..size.rows {
            let bytes = 4 * size.width;
            map!(isa, from.row(row, bytes), to.row(row, bytes), |x| rounded(x, dtype));
        }
        from = to.input();
    }
    let groups @ (given, _) = scales.groups(size.width);
    for_each_batch(
        (from, to, size),
        groups,
        #[inline(always)]
        |batch| {
            let own = match &scales {
                Scales::Dynamic { tile, range, .. } => {
                    store(tile, batch, fit(peaks(isa, batch), *range, &quantiser))
                }
                _ => load(isa, &given, batch),
            };
            let (scales, zero) = (own * constant, f32x8::splat(isa, 0.0));
            let vanishes = scales.abs().simd_lt(f32::MIN_POSITIVE);
            let reciprocals = vanishes.select(zero, f32x8::splat(isa, 1.0) / scales);
            let divided =
                if quantiser.divides { !reciprocals.simd_eq(0.0).to_bitmask() } else { 0 };
            for (lane, from, to) in batch.groups() {
                if divided >> lane & 1 == 1 {
                    map!(isa, from, to, |x| x / scales[lane]);
                } else {
                    map!(isa, from, to, |x| x * reciprocals[lane]);
                }
            }
        },
    );
}

/// Each group's largest magnitude.
#[inline(always)]
fn peaks<S: Isa>(isa: S, batch: &Batch<'_>) -> f32x8<S> {
    let mut peaks = [f32x8::splat(isa, 0.0); LANES];
    for (lane, values, _) in batch.groups() {
        let mut greatest = f32x8::splat(isa, 0.0);
        for line in values.chunks(LINE) {
            line.read_ahead(isa, 0);
            greatest = greatest.max(magnitudes(isa, line));
        }
        if !values.len().is_multiple_of(LINE) {
            greatest = greatest.max(magnitudes(isa, values.rest(values.len() / LINE * LINE)));
        }
        peaks[lane] = greatest;
    }
    greatest_lanes(peaks)
}

/// The greater one in each lane of a line's two vectors.
#[inline(always)]
fn magnitudes<S: Isa>(isa: S, line: Source<'_>) -> f32x8<S> {
    line.load_f32(isa, 0).abs().max(line.load_f32(isa, VECTOR).abs())
}

/// [`Quantiser::scale_for`], in each lane.
#[inline(always)]
fn fit<S: Isa>(peaks: f32x8<S>, range: f32, quantiser: &Quantiser) -> f32x8<S> {
    let scales = (peaks.max(quantiser.least_peak) / range).max(quantiser.least_scale);
    let powers = (scales.bitcast::<i32x8<S>>() + 0x7f_ffff) & f32::INFINITY.to_bits() as i32;
    if quantiser.powers_of_two { powers.bitcast() } else { scales }
}

#[inline(always)]
fn load<S: Isa>(isa: S, tile: &Input<'_>, batch: &Batch<'_>) -> f32x8<S> {
    let mut bits = [0; LANES];
    for (lane, ..) in batch.groups() {
        bits[lane] = match tile.dtype {
            DType::F32 => tile.memory.word::<4>(batch.scale_in(tile, lane)) as i32,
            _ => (tile.memory.word::<1>(batch.scale_in(tile, lane)) as i8).into(),
        };
    }
    decode(tile.dtype, bits.simd_into(isa))
}

/// Gives the scales as they are stored. Reading them back could meet those of a repeated slot.
#[inline(always)]
fn store<S: Isa>(tile: &Output<'_>, batch: &Batch<'_>, scales: f32x8<S>) -> f32x8<S> {
    let bits = encode(tile.dtype, scales);
    for (lane, ..) in batch.groups() {
        match tile.dtype {
            DType::F32 => tile.memory.set_word::<4>(batch.scale_in(tile, lane), bits[lane] as u64),
            _ => tile.memory.set_word::<1>(batch.scale_in(tile, lane), bits[lane] as u64),
        }
    }
    decode(tile.dtype, bits)
}

/// To the nearest f16 or bf16.
#[inline(always)]
fn rounded<S: Isa>(x: f32x8<S>, dtype: DType) -> f32x8<S> {
    match dtype {
        DType::F16 => x.simd.decode_f16(x.simd.encode_f16(x)),
        _ => (nearest_bf16(x) & !0xffff).bitcast(),
    }
}
