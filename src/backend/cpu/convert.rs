//! From any tile to any other.
//!
//! Kernels take dense rows, and f32 on one side. Every other conversion is two simpler ones with a
//! buffer between them, so a strided f16 tile becomes q8_0 by way of dense f16 and then f32.

use super::kernels::{BLOCK_SIDE, Kernels, LANES, Scratch};
use super::tile::{Input, Output, Size, TILE, Tile};
use crate::DType;

/// The columns of a piece of a transposition, in which both sides then fill whole cache lines.
const SQUARE: usize = 32;

/// The two tiles are either the same elements or share no byte.
pub(super) fn convert(kernels: &dyn Kernels, from: &Input<'_>, to: &Output<'_>, mut size: Size) {
    let is_verbatim = (from.dtype, from.scale) == (to.dtype, to.scale);
    if size.width == 0 || is_verbatim && from.address() == to.address() {
        return;
    }
    let (is_from_whole, is_to_whole) = (suits_kernels(from, size), suits_kernels(to, size));
    if is_from_whole && is_to_whole {
        size = size.joined_in(from, to);
        if is_verbatim {
            kernels.copy(from, to, size);
        } else if from.dtype == DType::F32 {
            kernels.encode(from, to, size);
        } else if to.dtype == DType::F32 {
            kernels.decode(from, to, size);
        } else {
            by_way_of(kernels, Tile::dense(DType::F32, from.memory, 0), from, to, size);
        }
    } else if is_transposed(from, size) && is_transposed(to, size) {
        convert(kernels, &from.transposed(), &to.transposed(), size.transposed());
    } else if is_verbatim && is_transposed(to, size) && from.is_dense() {
        transpose(kernels, from, &to.transposed(), size);
    } else if is_verbatim && is_transposed(from, size) && to.is_dense() {
        transpose(kernels, &from.transposed(), to, size.transposed());
    } else if is_verbatim && (size.rows == 1 || size.rows * size.width <= TILE) {
        move_elements(from, to, size);
    } else {
        by_way_of(kernels, if is_from_whole { to.input() } else { *from }, from, to, size);
    }
}

/// The tile itself if a stage can read it, and otherwise `scratch` with its values.
pub(super) fn as_f32<'a>(
    kernels: &dyn Kernels,
    tile: &Input<'a>,
    scratch: &Output<'a>,
    size: Size,
) -> Input<'a> {
    if tile.is_dense_f32() {
        return *tile;
    }
    convert(kernels, tile, scratch, size);
    scratch.input()
}

/// Rows that are shorter than a vector are better brought together first.
fn suits_kernels<const W: bool>(tile: &Tile<'_, W>, Size { rows, width }: Size) -> bool {
    tile.is_dense() && (width >= LANES || rows == 1 || tile.pitch == tile.bytes(width))
}

/// Whether its columns are dense and its rows aren't, and the columns are long enough to gain by that.
fn is_transposed<const W: bool>(tile: &Tile<'_, W>, size: Size) -> bool {
    let is_word = !tile.dtype.is_block() && tile.dtype.block_bytes() <= 4;
    is_word
        && !tile.is_dense()
        && tile.transposed().is_dense()
        && tile.bytes(size.rows) >= BLOCK_SIDE
}

/// Moves the rows of `from`, which has this `size`, to the columns of `to`.
fn transpose(kernels: &dyn Kernels, from: &Input<'_>, to: &Output<'_>, size: Size) {
    let [rows, width] = [size.rows, size.width].map(|len| len - len % (BLOCK_SIDE / from.step));
    if rows > 0 && width > 0 {
        kernels.transpose(from, to, Size { rows, width });
    }
    let to = to.transposed();
    move_elements(&from.at(rows, 0), &to.at(rows, 0), Size { rows: size.rows - rows, ..size });
    move_elements(&from.at(0, width), &to.at(0, width), Size { rows, width: size.width - width });
}

/// Converts piece by piece, through a dense buffer that is encoded as `middle` is.
#[inline(never)]
fn by_way_of(
    kernels: &dyn Kernels,
    middle: Input<'_>,
    from: &Input<'_>,
    to: &Output<'_>,
    size: Size,
) {
    let mut scratch = Scratch::<TILE>::new();
    let memory = scratch.sink();
    let is_transposed = size.rows > 1 && (from.pitch < from.step || to.pitch < to.step);
    let most = Size::filling(size.width.min(if is_transposed { SQUARE } else { TILE }));
    for (row, column, piece) in size.pieces(most) {
        let buffer = Tile::dense_like(&middle, memory, piece.width);
        convert(kernels, &from.at(row, column), &buffer, piece);
        convert(kernels, &buffer.input(), &to.at(row, column), piece);
    }
}

/// Moves bits element by element.
#[inline]
pub(super) fn move_elements(from: &Input<'_>, to: &Output<'_>, size: Size) {
    match from.dtype.block_bytes() {
        1 => move_words::<1>(*from, *to, size),
        2 => move_words::<2>(*from, *to, size),
        4 => move_words::<4>(*from, *to, size),
        _ => move_words::<8>(*from, *to, size),
    }
}

#[inline]
fn move_words<const BYTES: usize>(mut from: Input<'_>, mut to: Output<'_>, mut size: Size) {
    // The inner loop goes the way in which neither side takes long strides.
    if size.rows > 1 && from.pitch.max(to.pitch) < from.step.max(to.step) {
        (from, to, size) = (from.transposed(), to.transposed(), size.transposed());
    }
    for row in 0..size.rows {
        let (source, sink) = (from.offset + row * from.pitch, to.offset + row * to.pitch);
        for column in 0..size.width {
            let bits = from.memory.word::<BYTES>(source + column * from.step);
            to.memory.set_word::<BYTES>(sink + column * to.step, bits);
        }
    }
}
