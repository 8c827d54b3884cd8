//! Heads that may lie in runs of adjacent elements, as in key pages of five axes.

use std::ops::Range;

use super::convert::convert;
use super::kernels::{Kernels, Scratch};
use super::tile::{Size, TILE, Tile};
use crate::DType;

#[derive(Clone, Copy)]
pub(super) struct Runs<'a, const WRITABLE: bool> {
    /// It starts where a run does, and its step goes from run to run.
    pub tile: Tile<'a, WRITABLE>,
    /// The elements in a run. With 1, this is just its tile.
    pub run: usize,
    /// The elements of each row's first run that are left out.
    pub skipped: usize,
}

impl<'a, const WRITABLE: bool> From<Tile<'a, WRITABLE>> for Runs<'a, WRITABLE> {
    #[inline]
    fn from(tile: Tile<'a, WRITABLE>) -> Self {
        Self { tile, run: 1, skipped: 0 }
    }
}

impl<'a, const WRITABLE: bool> Runs<'a, WRITABLE> {
    #[inline]
    pub fn at(&self, row: usize, column: usize) -> Self {
        let column = self.skipped + column;
        let tile = self.tile.at(row, column >> self.run.trailing_zeros());
        Self { tile, skipped: column & (self.run - 1), ..*self }
    }

    #[inline]
    pub fn is_dense(&self) -> bool {
        self.run == 1 && self.tile.is_dense()
    }

    /// Visits its bytes as tiles with a run, or a part of one, in each row, and with them the same
    /// bytes of `dense`.
    fn pair_with<const W: bool>(
        &self,
        dense: &Tile<'_, W>,
        size: Size,
        visit: impl Fn(&Tile<'a, WRITABLE>, &Tile<'_, W>, Size),
    ) {
        for row in 0..size.rows {
            let mut column = 0;
            while column < size.width {
                let (Self { tile, run, skipped }, left) =
                    (self.at(row, column), size.width - column);
                let width = left.min(run - skipped);
                let rows = if width == run { left >> run.trailing_zeros() } else { 1 };
                let (dtype, bytes) = (DType::U8, tile.bytes(width));
                let own =
                    Tile { dtype, pitch: tile.step, ..tile.moved(tile.bytes(skipped) as u64) };
                let dense = Tile { dtype, pitch: bytes, ..dense.at(row, column) };
                visit(&own, &dense, Size { rows, width: bytes });
                column += rows * width;
            }
        }
    }
}

/// [`convert`], for some columns of heads.
#[inline]
pub(super) fn convert_columns(
    kernels: &dyn Kernels,
    from: &Runs<'_, false>,
    to: &Runs<'_, true>,
    rows: usize,
    columns: Range<usize>,
) {
    if columns.is_empty() {
        return;
    }
    let (from, to) = (from.at(0, columns.start), to.at(0, columns.start));
    let size = Size { rows, width: columns.len() };
    if (from.run, to.run) == (1, 1) {
        convert(kernels, &from.tile, &to.tile, size);
    } else {
        by_way_of_dense(kernels, &from, &to, size);
    }
}

/// A run can be shorter than a vector, so runs only move, and are converted side by side.
#[inline(never)]
fn by_way_of_dense(kernels: &dyn Kernels, from: &Runs<'_, false>, to: &Runs<'_, true>, size: Size) {
    let mut scratch = Scratch::<TILE>::new();
    let memory = scratch.sink();
    let most = if from.tile.dtype == DType::I64 {
        Size { rows: 1, width: TILE / 2 }
    } else {
        Size::filling(size.width.min(TILE))
    };
    for (row, column, piece) in size.pieces(most) {
        let (from, to) = (from.at(row, column), to.at(row, column));
        if from.run > 1 {
            let dense = Tile::dense_like(&from.tile, memory, piece.width);
            from.pair_with(&dense, piece, |own, dense, size| kernels.copy(own, dense, size));
            convert_columns(kernels, &dense.input().into(), &to, piece.rows, 0..piece.width);
        } else {
            let dense = Tile::dense_like(&to.tile, memory, piece.width);
            convert(kernels, &from.tile, &dense, piece);
            to.pair_with(&dense.input(), piece, |own, dense, size| kernels.copy(dense, own, size));
        }
    }
}

/// Fills the heads with zero bytes.
pub(super) fn clear(kernels: &dyn Kernels, to: &Runs<'_, true>, size: Size) {
    static ZEROS: [u8; 4 * TILE] = [0; 4 * TILE];
    let zeros = Tile::dense_like(&to.tile, ZEROS[..].into(), 0).into();
    for (row, column, piece) in size.pieces(Size { width: TILE, ..size }) {
        convert_columns(kernels, &zeros, &to.at(row, column), piece.rows, 0..piece.width);
    }
}
