//! Scales that lie outside the codes. They are applied in f32, on one side of a codec whose own
//! scale is then 1.
//!
//! As with ggml's blocks, eight groups are fitted together, one a lane.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8};

use super::blocks::greatest_lanes;
use super::elements::{Byte, E4M3_BITS, nearest_bf16};
use super::{Isa, LANES, LINE, Source, Span, VECTOR};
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
    fn groups(&self, width: usize) -> (Input<'_>, usize) {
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

/// Elements of one row that share a scale.
#[derive(Clone, Copy, Default)]
struct Group {
    row: usize,
    number: usize,
}

impl Group {
    #[inline(always)]
    fn scale_in<const W: bool>(self, scales: &Tile<'_, W>) -> usize {
        scales.offset + self.row * scales.pitch + self.number * scales.step
    }

    #[inline(always)]
    fn bits_in(self, scales: &Input<'_>) -> i32 {
        match scales.dtype {
            DType::F32 => scales.memory.word::<4>(self.scale_in(scales)) as i32,
            _ => (scales.memory.word::<1>(self.scale_in(scales)) as i8).into(),
        }
    }
}

/// Goes through a tile's groups, up to eight at a time.
struct Batch {
    groups: [Group; LANES],
    len: usize,
    next: Group,
    /// In groups.
    size: Size,
    /// Of a group in f32.
    bytes: usize,
}

impl Batch {
    #[inline(always)]
    fn before_first(size: Size, group: usize) -> Self {
        let (groups, len, next) = Default::default();
        Self {
            groups,
            len,
            next,
            size: Size { width: size.width / group, ..size },
            bytes: 4 * group,
        }
    }

    /// Says whether there were any more.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        self.len = 0;
        while self.len < LANES && self.next.row < self.size.rows {
            self.groups[self.len] = self.next;
            self.len += 1;
            self.next.number += 1;
            if self.next.number == self.size.width {
                self.next = Group { row: self.next.row + 1, number: 0 };
            }
        }
        self.len > 0
    }

    #[inline(always)]
    fn groups(&self) -> &[Group] {
        &self.groups[..self.len]
    }

    #[inline(always)]
    fn values<'a, const W: bool>(&self, group: &Group, tile: &Tile<'a, W>) -> Span<'a, W> {
        tile.moved((group.number * self.bytes) as u64).row(group.row, self.bytes)
    }
}

/// From codes, as f32, to values.
#[inline(always)]
pub(super) fn scale<S: Isa>(
    isa: S,
    (from, to, size): (Input<'_>, Output<'_>, Size),
    Scaling { scales, constant, .. }: Scaling<'_, false>,
) {
    let (tile, group) = scales.groups(size.width);
    for row in 0..size.rows {
        let (from, to) = (from.row(row, 4 * size.width), to.row(row, 4 * size.width));
        for (number, (from, to)) in from.chunks(4 * group).zip(to.chunks(4 * group)).enumerate() {
            let bits = Group { row, number }.bits_in(&tile);
            let scale = decode(tile.dtype, i32x8::splat(isa, bits)) * constant;
            map!(isa, from, to, |x| x * scale);
        }
    }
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
    let (given, group) = scales.groups(size.width);
    let mut batch = Batch::before_first(size, group);
    while batch.advance() {
        let own = match &scales {
            Scales::Dynamic { tile, range, .. } => {
                store(tile, &batch, fit(peaks(isa, &batch, &from), *range, &quantiser))
            }
            _ => load(isa, &given, &batch),
        };
        let (scales, zero) = (own * constant, f32x8::splat(isa, 0.0));
        let vanishes = scales.abs().simd_lt(f32::MIN_POSITIVE);
        let reciprocals = vanishes.select(zero, f32x8::splat(isa, 1.0) / scales);
        for (lane, group) in batch.groups().iter().enumerate() {
            let (from, to) = (batch.values(group, &from), batch.values(group, &to));
            let (scale, reciprocal) = (scales[lane], reciprocals[lane]);
            if quantiser.divides && reciprocal != 0.0 {
                map!(isa, from, to, |x| x / scale);
            } else {
                map!(isa, from, to, |x| x * reciprocal);
            }
        }
    }
}

/// Each group's largest magnitude.
#[inline(always)]
fn peaks<S: Isa>(isa: S, batch: &Batch, values: &Input<'_>) -> f32x8<S> {
    let mut peaks = [f32x8::splat(isa, 0.0); LANES];
    for (peak, group) in peaks.iter_mut().zip(batch.groups()) {
        let (values, mut greatest) = (batch.values(group, values), *peak);
        for line in values.chunks(LINE) {
            line.read_ahead(isa, 0);
            greatest = greatest.max(magnitudes(isa, line));
        }
        if !values.len().is_multiple_of(LINE) {
            greatest = greatest.max(magnitudes(isa, values.rest(values.len() / LINE * LINE)));
        }
        *peak = greatest;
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
fn load<S: Isa>(isa: S, tile: &Input<'_>, batch: &Batch) -> f32x8<S> {
    let mut bits = [0; LANES];
    for (bits, group) in bits.iter_mut().zip(batch.groups()) {
        *bits = group.bits_in(tile);
    }
    decode(tile.dtype, bits.simd_into(isa))
}

/// Gives the scales as they are stored. Reading them back could meet those of a repeated slot.
#[inline(always)]
fn store<S: Isa>(tile: &Output<'_>, batch: &Batch, scales: f32x8<S>) -> f32x8<S> {
    let bits = encode(tile.dtype, scales);
    for (group, &bits) in batch.groups().iter().zip(&*bits) {
        match tile.dtype {
            DType::F32 => tile.memory.set_word::<4>(group.scale_in(tile), bits as u64),
            _ => tile.memory.set_word::<1>(group.scale_in(tile), bits as u64),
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
