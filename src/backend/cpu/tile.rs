//! A few rows of elements, at any strides.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::kernels::Span;
use crate::DType;
use crate::op::{Rows, Scale};

/// The elements of a tile in scratch. As f32 they take an eighth of the first-level cache.
pub(super) const TILE: usize = 1024;

/// How many elements a tile has. Its source and its destination share this.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Size {
    pub rows: usize,
    pub width: usize,
}

impl Size {
    /// Cuts it into pieces no larger than `most`, as each one's first row and column and its size.
    pub fn pieces(self, most: Self) -> impl Iterator<Item = (usize, usize, Self)> {
        let (mut row, mut column) = (0, 0);
        std::iter::from_fn(move || {
            let rows = most.rows.min(self.rows - row);
            let piece = (row, column, Self { rows, width: most.width.min(self.width - column) });
            column += most.width;
            if column >= self.width {
                (row, column) = (row + rows, 0);
            }
            (rows > 0).then_some(piece)
        })
    }

    /// The same elements as one row, if rows follow each other in both of these dense tiles.
    #[inline]
    pub fn joined_in(self, from: &Input<'_>, to: &Output<'_>) -> Self {
        let Self { rows, width } = self;
        let follow = rows > 1 && (from.pitch, to.pitch) == (from.bytes(width), to.bytes(width));
        if follow { Self { rows: 1, width: rows * width } } else { self }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.width, width: self.rows }
    }

    /// As many rows of `width` as fit in [`TILE`], and at least one.
    pub fn filling(width: usize) -> Self {
        Self { rows: (TILE / width).max(1), width }
    }
}

/// Where a tile's elements lie, and how they are stored. Only reaching one checks its bounds.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a, const WRITABLE: bool> {
    pub dtype: DType,
    pub scale: Scale,
    pub memory: Span<'a, WRITABLE>,
    /// Of the first element, in `memory`.
    pub offset: usize,
    /// Bytes from row to row.
    pub pitch: usize,
    /// Bytes from element to element, or from block to block.
    pub step: usize,
    /// Whether its stores go past the caches, which saves reading each line before it is written.
    pub streams: bool,
}

pub(super) type Input<'a> = Tile<'a, false>;
pub(super) type Output<'a> = Tile<'a, true>;

impl<'a, const WRITABLE: bool> Tile<'a, WRITABLE> {
    /// Rows of `width` that follow each other in `memory`.
    pub fn dense(dtype: DType, memory: Span<'a, WRITABLE>, width: usize) -> Self {
        let (pitch, step) = (dtype.bytes(width as u64) as usize, dtype.block_bytes() as usize);
        Self { dtype, scale: Scale::None, memory, offset: 0, pitch, step, streams: false }
    }

    /// Rows of `width` in `memory`, which are stored as those of `like` are.
    pub fn dense_like<const W: bool>(
        like: &Tile<'_, W>,
        memory: Span<'a, WRITABLE>,
        width: usize,
    ) -> Self {
        Self { scale: like.scale, ..Self::dense(like.dtype, memory, width) }
    }

    /// The tile that starts `bytes` further on, modulo 2⁶⁴.
    #[inline]
    pub fn moved(&self, bytes: u64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes as usize), ..*self }
    }

    /// The tile that starts at one of this one's elements.
    #[inline]
    pub fn at(&self, row: usize, column: usize) -> Self {
        let blocks = self.dtype.blocks(column as u64) as usize;
        self.moved((row * self.pitch + blocks * self.step) as u64)
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.memory.address().wrapping_add(self.offset)
    }

    #[inline(always)]
    pub fn row_address(&self, row: usize) -> usize {
        self.address().wrapping_add(row.wrapping_mul(self.pitch))
    }

    /// The same elements, with their columns as rows. They are no blocks.
    #[inline]
    pub fn transposed(&self) -> Self {
        Self { pitch: self.step, step: self.pitch, ..*self }
    }

    /// The first `bytes` of a row.
    #[inline(always)]
    pub fn row(&self, row: usize, bytes: usize) -> Span<'a, WRITABLE> {
        self.memory.slice(self.offset + row * self.pitch, bytes).cached()
    }

    #[inline]
    pub fn bytes(&self, elements: usize) -> usize {
        self.dtype.bytes(elements as u64) as usize
    }

    #[inline]
    pub fn is_dense(&self) -> bool {
        self.step as u64 == self.dtype.block_bytes()
    }

    /// Whether a stage can work on it where it lies.
    #[inline]
    pub fn is_dense_f32(&self) -> bool {
        self.dtype == DType::F32 && self.is_dense()
    }

    #[inline]
    pub fn input(&self) -> Input<'a> {
        let Self { dtype, scale, offset, pitch, step, .. } = *self;
        Tile { dtype, scale, memory: self.memory.source(), offset, pitch, step, streams: false }
    }
}

impl Input<'_> {
    /// The position at the start of a row.
    #[inline]
    pub fn position(&self, row: usize) -> i32 {
        self.row(row, 4).word::<4>(0) as i32
    }

    /// The integer at the start of a row.
    #[inline(always)]
    pub fn number(&self, row: usize) -> i64 {
        match self.dtype {
            DType::I32 => self.position(row).into(),
            DType::U32 => (self.position(row) as u32).into(),
            _ => self.row(row, 8).word::<8>(0) as i64,
        }
    }

    /// The index at the start of a row, or `None` for padding.
    #[inline(always)]
    pub fn index(&self, row: usize) -> Option<u64> {
        let is_all_ones = |index| self.dtype == DType::U32 && index == u64::from(u32::MAX);
        self.number(row).try_into().ok().filter(|&index| !is_all_ones(index))
    }
}

/// Bytes from row 0 to row `index`. An index past the end has none, and raises `fault`.
#[inline]
pub(super) fn row_offset(rows: &Rows, index: u64, fault: &AtomicBool) -> Option<u64> {
    if index >= rows.count {
        fault.store(true, Relaxed);
        return None;
    }
    let pages = if rows.page_gap == 0 { 0 } else { index / rows.page_size };
    Some(index.wrapping_mul(rows.stride).wrapping_add(pages.wrapping_mul(rows.page_gap)))
}
