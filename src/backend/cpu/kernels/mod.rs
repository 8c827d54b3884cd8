//! The loops over dense rows, each written once on vectors of eight f32.
//!
//! Only the entry points here are compiled for an instruction set. Whatever they call with a vector
//! is `#[inline(always)]`, or it would be compiled for the baseline and call every instruction.

mod ahead;
mod blocks;
mod codec;
mod elements;
mod isa;
mod moves;
mod products;
mod scales;
mod softmax;
mod span;
mod stages;
mod word;

pub(super) use ahead::{Ahead, Region};
use codec::{Direction, transcode};
use isa::Isa;
pub(super) use isa::best;
pub(super) use moves::BLOCK_SIDE;
pub(super) use products::{ENTRIES, Matrix, STRIP, Scores, Vector, fetches};
pub(super) use scales::{Scales, Scaling};
pub(super) use softmax::{Scoring, Softmax};
pub(super) use span::{Sink, Source, Span};
pub(super) use stages::{Norm, Turn};

use super::tile::{Input, Output, Size};

/// The f32 numbers in a vector, and its bytes.
pub(super) const LANES: usize = 8;
const VECTOR: usize = 4 * LANES;
/// The bytes of a cache line.
const LINE: usize = 2 * VECTOR;

/// Room for `N` f32 numbers on the stack, in which no vector straddles two cache lines.
#[repr(align(64))]
pub(super) struct Scratch<const N: usize>(pub [f32; N]);

impl<const N: usize> Scratch<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([0.0; N])
    }

    pub fn sink(&mut self) -> Sink<'_> {
        bytemuck::cast_slice_mut(&mut self.0).into()
    }
}

/// The kernels of one instruction set. All tiles are dense, and a stage's are f32 and may be the same.
pub(super) trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;

    /// Moves bits.
    fn copy(&self, from: &Input<'_>, to: &Output<'_>, size: Size);

    /// Does so once for each pair of `offsets`, which move the two tiles.
    fn copy_listed(&self, from: &Input<'_>, to: &Output<'_>, size: Size, offsets: &[[u64; 2]]);

    /// Moves the rows of `from`, which has this `size`, to the columns of `to`. Elements have up to
    /// four bytes, and each side is a multiple of [`BLOCK_SIDE`] bytes.
    fn transpose(&self, from: &Input<'_>, to: &Output<'_>, size: Size);

    /// Puts this thread's streamed stores before its later ones.
    fn fence(&self);

    /// Converts to f32.
    fn decode(&self, from: &Input<'_>, to: &Output<'_>, size: Size);

    /// Converts from f32.
    fn encode(&self, from: &Input<'_>, to: &Output<'_>, size: Size);

    /// Multiplies decoded codes by their scales.
    fn scale(&self, from: &Input<'_>, to: &Output<'_>, size: Size, scaling: &Scaling<'_, false>);

    /// Leaves only the rounding to codes, and writes dynamic scales. `to` must be scratch.
    fn unscale(&self, from: &Input<'_>, to: &Output<'_>, size: Size, scaling: &Scaling<'_, true>);

    fn norm(&self, from: &Input<'_>, to: &Output<'_>, size: Size, norm: Norm<'_>);

    /// Fills `turns` for a token at these positions.
    fn turns(
        &self,
        steps: Source<'_>,
        at: [i32; 4],
        magnitude: f32,
        adjacent: bool,
        turns: &mut [Turn],
    );

    /// Fills `turns` from a row of the caller's table.
    fn given_turns(&self, row: Source<'_>, negates_sines: bool, adjacent: bool, turns: &mut [Turn]);

    /// Rotates rows in which every element belongs to a pair.
    fn rotate(&self, from: &Input<'_>, to: &Output<'_>, size: Size, adjacent: bool, turns: &[Turn]);

    /// Reads `to` back, so that must be scratch.
    fn hadamard(&self, from: &Input<'_>, to: &Output<'_>, size: Size, n: usize);

    /// Applies a balance, or undoes it. Each row of `numbers` has a head's means and then its scales.
    fn balance(
        &self,
        from: &Input<'_>,
        to: &Output<'_>,
        size: Size,
        numbers: &Input<'_>,
        undoes: bool,
    );

    /// Scales a query to go with balanced keys, and gives its product with their means.
    fn balance_query(&self, query: &mut [Vector], numbers: Source<'_>) -> f32;

    /// The product of each query with each key.
    fn score(&self, queries: &[Vector], keys: Matrix<'_>, scores: &mut [Scores], ahead: &mut Ahead);

    /// Turns each query's products into weights, and adds those to its softmax.
    fn weigh(&self, scores: &mut [Scores], softmaxes: &mut [Softmax], scoring: &Scoring<'_>);

    /// Adds the weighted values to each query's sums.
    fn accumulate(
        &self,
        weights: &[Scores],
        softmaxes: &[Softmax],
        values: Matrix<'_>,
        sums: &mut [Vector],
        ahead: &mut Ahead,
    );

    /// Asks for one share of what lies ahead.
    fn fetch(&self, ahead: &mut Ahead);

    /// A bit for each element of a mask that isn't −∞.
    fn unmasked(&self, mask: &Scores) -> u32;
}

/// Runs `$body` on each row of two tiles, with the instructions of `$isa`. In the body, `$from` and
/// `$to` are the row's bytes.
macro_rules! for_each_row {
    ($isa:expr, $from:ident, $to:ident, $size:expr, $body:expr) => {
        $isa.vectorize(
            #[inline(always)]
            move || {
                // Every store may alias whatever is behind a reference, but not these copies.
                let (from, to, size) = (*$from, *$to, $size);
                let (from_bytes, to_bytes) = (from.bytes(size.width), to.bytes(size.width));
                // Two loops, so that the usual one never asks whether to stream.
                if to.streams {
                    for row in 0..size.rows {
                        let ($from, $to) =
                            (from.row(row, from_bytes), to.row(row, to_bytes).streaming());
                        $body;
                    }
                } else {
                    for row in 0..size.rows {
                        let ($from, $to) = (from.row(row, from_bytes), to.row(row, to_bytes));
                        $body;
                    }
                }
            },
        )
    };
}
use for_each_row;

impl<S: Isa> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn copy(&self, from: &Input<'_>, to: &Output<'_>, size: Size) {
        let isa = *self;
        for_each_row!(isa, from, to, size, to.copy(isa, from));
    }

    fn copy_listed(&self, from: &Input<'_>, to: &Output<'_>, size: Size, offsets: &[[u64; 2]]) {
        self.vectorize(
            #[inline(always)]
            || moves::copy_listed(*self, (*from, *to, size), offsets),
        );
    }

    fn transpose(&self, from: &Input<'_>, to: &Output<'_>, size: Size) {
        self.vectorize(
            #[inline(always)]
            || match from.step {
                1 => moves::transpose::<S, 16>(*self, (*from, *to, size)),
                2 => moves::transpose::<S, 8>(*self, (*from, *to, size)),
                _ => moves::transpose::<S, 4>(*self, (*from, *to, size)),
            },
        );
    }

    fn fence(&self) {
        self.end_streaming();
    }

    fn decode(&self, from: &Input<'_>, to: &Output<'_>, size: Size) {
        transcode(*self, Direction::Decode, from, to, size);
    }

    fn encode(&self, from: &Input<'_>, to: &Output<'_>, size: Size) {
        transcode(*self, Direction::Encode, from, to, size);
    }

    fn scale(&self, from: &Input<'_>, to: &Output<'_>, size: Size, scaling: &Scaling<'_, false>) {
        self.vectorize(
            #[inline(always)]
            || scales::scale(*self, (*from, *to, size), *scaling),
        );
    }

    fn unscale(&self, from: &Input<'_>, to: &Output<'_>, size: Size, scaling: &Scaling<'_, true>) {
        self.vectorize(
            #[inline(always)]
            || scales::unscale(*self, (*from, *to, size), *scaling),
        );
    }

    fn norm(&self, from: &Input<'_>, to: &Output<'_>, size: Size, norm: Norm<'_>) {
        let isa = *self;
        if norm.style.layer_norm || norm.style.weight_offset.is_some() || norm.bias.is_some() {
            for_each_row!(isa, from, to, size, stages::norm::<S, false>(isa, from, to, norm));
        } else {
            for_each_row!(isa, from, to, size, stages::norm::<S, true>(isa, from, to, norm));
        }
    }

    fn turns(
        &self,
        steps: Source<'_>,
        at: [i32; 4],
        magnitude: f32,
        adjacent: bool,
        turns: &mut [Turn],
    ) {
        self.vectorize(
            #[inline(always)]
            || stages::turns(*self, steps, at, magnitude, adjacent, turns),
        );
    }

    fn given_turns(
        &self,
        row: Source<'_>,
        negates_sines: bool,
        adjacent: bool,
        turns: &mut [Turn],
    ) {
        self.vectorize(
            #[inline(always)]
            || stages::given_turns(*self, row, negates_sines, adjacent, turns),
        );
    }

    fn rotate(
        &self,
        from: &Input<'_>,
        to: &Output<'_>,
        size: Size,
        adjacent: bool,
        turns: &[Turn],
    ) {
        let isa = *self;
        if adjacent {
            for_each_row!(isa, from, to, size, stages::rotate_neighbours(isa, from, to, turns));
        } else {
            for_each_row!(isa, from, to, size, stages::rotate_halves(isa, from, to, turns));
        }
    }

    fn hadamard(&self, from: &Input<'_>, to: &Output<'_>, size: Size, n: usize) {
        let (isa, size) = (*self, size.joined_in(from, to));
        for_each_row!(isa, from, to, size, stages::hadamard(isa, from, to, n));
    }

    fn balance(
        &self,
        from: &Input<'_>,
        to: &Output<'_>,
        size: Size,
        numbers: &Input<'_>,
        undoes: bool,
    ) {
        self.vectorize(
            #[inline(always)]
            || stages::balance(*self, (*from, *to, size), *numbers, undoes),
        );
    }

    fn balance_query(&self, query: &mut [Vector], numbers: Source<'_>) -> f32 {
        self.vectorize(
            #[inline(always)]
            || stages::balance_query(*self, query, numbers),
        )
    }

    fn score(
        &self,
        queries: &[Vector],
        keys: Matrix<'_>,
        scores: &mut [Scores],
        ahead: &mut Ahead,
    ) {
        products::score(*self, queries, keys, scores, ahead);
    }

    fn weigh(&self, scores: &mut [Scores], softmaxes: &mut [Softmax], scoring: &Scoring<'_>) {
        self.vectorize(
            #[inline(always)]
            || softmax::weigh(*self, scores, softmaxes, scoring),
        );
    }

    fn accumulate(
        &self,
        weights: &[Scores],
        softmaxes: &[Softmax],
        values: Matrix<'_>,
        sums: &mut [Vector],
        ahead: &mut Ahead,
    ) {
        products::accumulate(*self, weights, softmaxes, values, sums, ahead);
    }

    fn fetch(&self, ahead: &mut Ahead) {
        ahead.fetch(*self);
    }

    fn unmasked(&self, mask: &Scores) -> u32 {
        self.vectorize(
            #[inline(always)]
            || softmax::unmasked(*self, mask),
        )
    }
}
