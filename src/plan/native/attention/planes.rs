//! What the tensor-core kernel copies of each slot.
//!
//! It reads up to four *pieces*: the codes of K and V, and their dynamic scales. Pieces that touch or
//! overlap in a slot are copied as one *plane*. That keeps copies wide where an engine interleaves them,
//! and reads values that lie inside their keys only once.

use arrayvec::ArrayVec;

use super::args::{PieceSpec, PlaneArgs, PlaneSpec, TILE};
use super::by_row;
use crate::op::{self, Attention, Operand};
use crate::plan::Divisor;
use crate::plan::native::launch::Rows;
use crate::plan::native::{ACCESS, common_power_of_two};

/// The bytes of a team's heads in row 0.
#[derive(Clone, Copy)]
struct Span {
    start: u64,
    end: u64,
    /// The bytes in it that are read.
    used: u64,
    strides: (u64, u64, op::Rows),
}

impl Span {
    fn of(piece: &Operand, heads: u64) -> Option<Self> {
        let ([batch, _, head, step], width) = (piece.direct_strides(), piece.shape[3]);
        let (len, rows) = (piece.dtype.bytes(width), piece.rows());
        let is_run = piece.run == 1 && step == piece.dtype.block_bytes();
        (is_run && rows.count < Divisor::LIMIT && rows.stride <= u32::MAX.into()).then(|| Self {
            start: piece.address,
            end: piece.address + (heads - 1) * head + len,
            used: heads * len,
            strides: (batch, head, rows),
        })
    }

    fn joined(self, other: Self) -> Option<Self> {
        let touches = self.start <= other.end && other.start <= self.end;
        (touches && self.strides == other.strides).then(|| Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
            used: self.used + other.used,
            strides: self.strides,
        })
    }

    fn contains(&self, other: &Self) -> bool {
        self.strides == other.strides && self.start <= other.start && other.end <= self.end
    }
}

/// A stage of shared memory, and where its bytes come from.
#[derive(Default)]
pub(super) struct Planes {
    pub specs: [PlaneSpec; 4],
    pub args: [PlaneArgs; 4],
    pub codes: [PieceSpec; 2],
    pub scales: [PieceSpec; 2],
    pub stage_bytes: u32,
}

impl Planes {
    /// For teams of `heads` heads, if those lie close together and can be copied by the word.
    pub fn new(op: &Attention, heads: u64) -> Option<Self> {
        let caches = [by_row(&op.k), by_row(&op.v)];
        let scales = caches.map(|cache| cache.group().and(cache.scales_view()));
        let mut spans = ArrayVec::<Span, 4>::new();
        for piece in [Some(caches[0]), scales[0], Some(caches[1]), scales[1]].iter().flatten() {
            let own = Span::of(piece, heads)?;
            match spans.iter_mut().find_map(|span| Some((span.joined(own)?, span))) {
                Some((joined, span)) => *span = joined,
                None => spans.push(own),
            }
        }
        let mut planes = Self::default();
        for (index, span) in spans.iter().enumerate() {
            planes.add(index, span, heads, op.k.shape[2] > heads)?;
        }
        let place = |piece: &Operand| {
            let own = Span::of(piece, heads)?;
            let (span, plane) =
                spans.iter().zip(planes.specs).find(|(span, _)| span.contains(&own))?;
            let offset = plane.offset + (own.start - span.start) as u32;
            let head = if heads == 1 { 0 } else { own.strides.1 as u32 };
            Some(PieceSpec { offset, head, pitch: plane.pitch })
        };
        for (index, (cache, scales)) in caches.iter().zip(&scales).enumerate() {
            // Codes are loaded in pairs of bytes, and scales as they are stored.
            let aligned = |piece: &Operand, alignment: u64| {
                place(piece).filter(|at| u64::from(at.offset | at.head).is_multiple_of(alignment))
            };
            planes.codes[index] = aligned(cache, 2)?;
            if let Some(scales) = scales {
                planes.scales[index] = aligned(scales, scales.dtype.block_bytes())?;
            }
        }
        Some(planes)
    }

    fn add(&mut self, index: usize, span: &Span, heads: u64, has_more_heads: bool) -> Option<()> {
        let (bytes, (batch, head, rows)) = (span.end - span.start, span.strides);
        let next_team = if has_more_heads { heads * head } else { 0 };
        let starts = span.start | batch | next_team | rows.stride | rows.page_gap;
        let width = common_power_of_two([starts, bytes, ACCESS]);
        if width < 4 || bytes > span.used + span.used / 8 {
            return None;
        }
        let pitch = bytes.next_multiple_of(ACCESS) as u32;
        self.specs[index] = PlaneSpec {
            bytes: bytes as u32,
            width: width as u32,
            has_page_gaps: (rows.page_gap != 0).into(),
            offset: self.stage_bytes,
            pitch,
        };
        self.args[index] =
            PlaneArgs { address: span.start, batch, head, rows: Rows::of(rows).ok()? };
        self.stage_bytes += TILE * pitch;
        Some(())
    }
}
