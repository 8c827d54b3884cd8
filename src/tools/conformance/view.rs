//! A case's tensors, and their elements in host bytes.
//!
//! The addresses are worked out here a second time, so that a check doesn't lean on what it checks.

use serde::{Deserialize, Serialize};

use super::case::{by_name, optional_fields, with};
use crate::format::codec;
use crate::{DType, Layout, Quantiser};

/// A view into one of a case's buffers. It need not be valid, since a case can expect a refusal;
/// the methods that visit elements are for views that the library has accepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorSpec {
    pub buffer: String,
    #[serde(with = "by_name")]
    pub dtype: DType,
    pub offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantiser: Option<QuantiserSpec>,
}

optional_fields! {
    #[derive(Copy)]
    QuantiserSpec {
        divide: bool,
        #[serde(serialize_with = "by_name::serialize_some")]
        #[serde(deserialize_with = "by_name::deserialize_some")]
        round_first: DType,
        least_peak: f64,
        least_scale: f64,
        powers_of_two: bool,
    }
}

impl QuantiserSpec {
    /// The library's form of this arithmetic.
    pub fn to_quantiser(self) -> Quantiser {
        let mut quantiser = with(Quantiser::new(), self.divide, Quantiser::divide);
        quantiser = with(quantiser, self.round_first, Quantiser::round_first);
        quantiser = with(quantiser, self.least_peak, |q, least| q.least_peak(least as f32));
        quantiser = with(quantiser, self.least_scale, |q, least| q.least_scale(least as f32));
        with(quantiser, self.powers_of_two, Quantiser::powers_of_two)
    }
}

impl TensorSpec {
    pub(crate) fn new(
        buffer: String,
        dtype: DType,
        offset: u64,
        shape: &[u64],
        strides: &[u64],
    ) -> Self {
        let (shape, strides) = (shape.to_vec(), strides.to_vec());
        Self { buffer, dtype, offset, shape, strides, scale: None, run: None, quantiser: None }
    }

    /// The view of `buffer` that `layout` describes.
    pub(crate) fn of(buffer: &str, layout: &Layout) -> Self {
        let (dtype, shape, strides) = (layout.dtype(), layout.shape(), layout.strides());
        Self {
            scale: (layout.scale() != 1.0).then_some(layout.scale().into()),
            run: (layout.run() != 1).then_some(layout.run()),
            ..Self::new(buffer.into(), dtype, layout.offset(), shape, strides)
        }
    }

    /// Keeps `len` entries, from `start` on, of the axis that is `from_end` before the last.
    pub(crate) fn slice(&self, from_end: usize, start: u64, len: u64) -> Self {
        let (mut slice, axis) = (self.clone(), self.shape.len() - 1 - from_end);
        let steps = if from_end == 0 { start / self.dtype.block_len() } else { start };
        slice.offset += steps * self.strides[axis];
        slice.shape[axis] = len;
        slice
    }

    /// The library's form of this view, or its reason to refuse it.
    pub fn layout(&self) -> crate::Result<Layout> {
        let Self { dtype, shape, strides, offset, .. } = self;
        let layout = match self.run {
            Some(run) => Layout::in_runs(*dtype, shape, strides, *offset, run),
            None => Layout::strided(*dtype, shape, strides, *offset),
        };
        layout?.with_scale(self.scale())
    }

    pub(super) fn scale(&self) -> f32 {
        self.scale.unwrap_or(1.0) as f32
    }

    /// The shape, padded in front to four axes.
    pub(super) fn sizes(&self) -> [usize; 4] {
        padded(&self.shape, 1)
    }

    pub(crate) fn len(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.sizes().iter().product() }
    }

    /// Bytes in an element, or in a block.
    pub(super) fn unit(&self) -> usize {
        self.dtype.block_bytes() as usize
    }

    /// Bytes in the elements of one row.
    pub(super) fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.sizes()[3] as u64) as usize
    }

    pub(super) fn coordinate(&self, mut element: usize) -> Vec<u64> {
        let mut coordinate = self.shape.clone();
        for size in coordinate.iter_mut().rev() {
            (element, *size) = (element / *size as usize, element as u64 % *size);
        }
        coordinate
    }

    /// Visits the byte ranges of the elements in row-major order: whole rows where they are dense.
    pub(crate) fn each_piece(&self, mut visit: impl FnMut(std::ops::Range<usize>)) {
        if self.len() == 0 {
            return;
        }
        let ([a, b, c, d], steps) = (self.sizes(), padded(&self.strides, 0));
        let units = d / self.dtype.block_len() as usize;
        let run = match self.run.unwrap_or(1) as usize {
            run if steps[3] == run * self.unit() => units,
            run => run,
        };
        let (pieces, piece) = (units / run, run * self.unit());
        for row in 0..a * b * c {
            let start = row / c / b * steps[0] + row / c % b * steps[1] + row % c * steps[2];
            for index in 0..pieces {
                let start = self.offset as usize + start + index * steps[3];
                visit(start..start + piece);
            }
        }
    }

    /// The elements in `buffer`, dense and in row-major order.
    pub(super) fn gather(&self, buffer: &[u8]) -> Vec<u8> {
        let mut dense = Vec::new();
        self.each_piece(|piece| dense.extend_from_slice(&buffer[piece]));
        dense
    }

    /// The inverse of [`gather`](Self::gather).
    pub(super) fn scatter(&self, mut dense: &[u8], buffer: &mut [u8]) {
        self.each_piece(|piece| {
            let (first, rest) = dense.split_at(piece.len());
            buffer[piece].copy_from_slice(first);
            dense = rest;
        });
    }

    pub(super) fn decode(&self, dense: &[u8]) -> Vec<f32> {
        codec::decode(self.dtype, self.scale(), dense)
    }

    /// Dense elements of an integer or opaque dtype.
    pub(super) fn integers(&self, dense: &[u8]) -> Vec<i64> {
        let words = dense.as_chunks::<4>().0.iter();
        match self.dtype {
            DType::I64 => dense.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
            DType::U8 => dense.iter().map(|&byte| byte.into()).collect(),
            DType::U16 => {
                dense.as_chunks().0.iter().map(|&x| u16::from_le_bytes(x).into()).collect()
            }
            DType::U32 => words.map(|&word| u32::from_le_bytes(word).into()).collect(),
            _ => words.map(|&word| i32::from_le_bytes(word).into()).collect(),
        }
    }
}

impl From<Quantiser> for QuantiserSpec {
    fn from(quantiser: Quantiser) -> Self {
        let Quantiser { divides, rounds_to, powers_of_two, least_peak, least_scale } = quantiser;
        let usual = Quantiser::new();
        Self {
            divide: divides.then_some(true),
            round_first: rounds_to,
            least_peak: (least_peak != usual.least_peak).then_some(least_peak.into()),
            least_scale: (least_scale != usual.least_scale).then_some(least_scale.into()),
            powers_of_two: powers_of_two.then_some(true),
        }
    }
}

fn padded(values: &[u64], fill: usize) -> [usize; 4] {
    let mut padded = [fill; 4];
    for (slot, &value) in padded.iter_mut().rev().zip(values.iter().rev()) {
        *slot = value as usize;
    }
    padded
}
