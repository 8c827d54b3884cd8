//! Two tiles of a copy, with the indices that pick their rows.

use std::ops::Range;

use super::Context;
use super::convert::{convert, move_elements};
use super::kernels::Scratch;
use super::listed::Listed;
use super::tile::{Input, Output, Size, TILE, Tile, row_offset};
use crate::format::BLOCK;
use crate::op::Rows;

/// From this many bytes on, a row is long enough to be fetched ahead within itself.
const LONG_ROW: usize = 64 << 10;

pub(super) struct Piece<'a> {
    pub src: Input<'a>,
    pub dst: Output<'a>,
    pub size: Size,
    /// Those of the source, and of the destination.
    pub picks: [Option<Picks<'a>>; 2],
}

/// An index for each row of a tile, and what they pick from.
pub(super) struct Picks<'a> {
    pub entries: Input<'a>,
    pub rows: Rows,
}

impl Piece<'_> {
    pub fn elements(&self) -> u64 {
        (self.size.rows * self.size.width) as u64
    }

    #[inline]
    pub fn run(&self, context: &Context<'_>) {
        match self.picks {
            [None, None] => convert(context.kernels, &self.src, &self.dst, self.size),
            _ if self.size.rows == 1 => self.for_each_row(context, 0..1, |_, from, to| {
                convert(context.kernels, &self.src.moved(from), &self.dst.moved(to), self.size);
            }),
            _ if self.is_short_runs_of_bits() => self.listed_rows(context),
            _ if self.size.width < BLOCK as usize => self.narrow_rows(context),
            _ => self.wide_rows(context),
        }
    }

    /// Visits the rows that aren't skipped, with the offsets that their indices add on each side.
    #[inline(always)]
    fn for_each_row(
        &self,
        context: &Context<'_>,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, u64, u64),
    ) {
        let [gather, scatter] = &self.picks;
        let read = |picks: &Option<Picks<'_>>, row| match picks {
            Some(picks) => picks.entries.index(row),
            None => Some(0),
        };
        let offset = |picks: &Option<Picks<'_>>, n| match picks {
            Some(picks) => row_offset(&picks.rows, n, context.row_fault),
            None => Some(0),
        };
        for row in rows {
            if let Some((from, to)) = read(gather, row).zip(read(scatter, row))
                && let Some((from, to)) = offset(gather, from).zip(offset(scatter, to))
            {
                visit(row, from, to);
            }
        }
    }

    fn is_short_runs_of_bits(&self) -> bool {
        let Self { src, dst, size, .. } = self;
        let is_verbatim = (src.dtype, src.scale) == (dst.dtype, dst.scale);
        is_verbatim && src.is_dense() && dst.is_dense() && src.bytes(size.width) < LONG_ROW
    }

    #[inline(never)]
    fn listed_rows(&self, context: &Context<'_>) {
        let Self { src, dst, size, .. } = *self;
        let mut listed = Listed::new(context.kernels, (src, dst));
        self.for_each_row(context, 0..size.rows, |row, from, to| {
            let own = [src.pitch, dst.pitch].map(|pitch| (row * pitch) as u64);
            listed.push(
                Size { rows: 1, ..size },
                [from.wrapping_add(own[0]), to.wrapping_add(own[1])],
            );
        });
        listed.flush();
    }

    /// Rows whose indices count up, as a prompt's do, go as one tile.
    #[inline(never)]
    fn wide_rows(&self, context: &Context<'_>) {
        let stride = |side: usize| self.picks[side].as_ref().map_or(0, |picks| picks.rows.stride);
        let own = [self.src.pitch as u64, self.dst.pitch as u64];
        let pitches = [own[0] + stride(0), own[1] + stride(1)];
        let flush = |[from, to, rows]: [u64; 3]| {
            let src = Tile { pitch: pitches[0] as usize, ..self.src.moved(from) };
            let dst = Tile { pitch: pitches[1] as usize, ..self.dst.moved(to) };
            convert(context.kernels, &src, &dst, Size { rows: rows as usize, ..self.size });
        };
        let mut run = [0_u64; 3];
        self.for_each_row(context, 0..self.size.rows, |row, from, to| {
            let (from, to) =
                (from.wrapping_add(row as u64 * own[0]), to.wrapping_add(row as u64 * own[1]));
            let next = |side: usize| run[side].wrapping_add(run[2] * pitches[side]);
            if from != next(0) || to != next(1) {
                if run[2] > 0 {
                    flush(run);
                }
                run = [from, to, 0];
            }
            run[2] += 1;
        });
        if run[2] > 0 {
            flush(run);
        }
    }

    /// Rows too short for a kernel each, as in ggml's transposed V, are converted together first.
    #[inline(never)]
    fn narrow_rows(&self, context: &Context<'_>) {
        let Self { src, dst, size, .. } = self;
        let mut scratch = Scratch::<TILE>::new();
        let buffer = Tile::dense_like(dst, scratch.sink(), size.width);
        for (first, _, part) in size.pieces(Size::filling(size.width)) {
            let mut converted = src.at(first, 0);
            if (src.dtype, src.scale) != (dst.dtype, dst.scale) {
                convert(context.kernels, &converted, &buffer, part);
                converted = buffer.input();
            }
            self.for_each_row(context, first..first + part.rows, |row, from, to| {
                let (from, to) =
                    (converted.at(row - first, 0).moved(from), dst.at(row, 0).moved(to));
                move_elements(&from, &to, Size { rows: 1, ..*size });
            });
        }
    }
}
