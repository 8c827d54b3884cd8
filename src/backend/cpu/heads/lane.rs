//! A tile of heads on its way from a source, through the stages, to the outputs.

use std::ops::Range;

use super::bundles::Capacity;
use super::remedied::{ExactCopies, Remedied};
use super::{Room, Round};
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::convert::{as_f32, convert};
use crate::backend::cpu::kernels::{Kernels, Norm, Scaling, Sink, Source};
use crate::backend::cpu::runs::{Runs, convert_columns};
use crate::backend::cpu::side::{Side, View};
use crate::backend::cpu::tile::{Input, Output, Size, TILE, Tile};
use crate::op::{self, Memory, NormStyle, Operand, PositionScale};
use crate::rope::Pairing;

pub(super) struct Lane<'a> {
    pub src: Side<'a, false>,
    pub outputs: [Option<Side<'a, true>>; 2],
    /// For each output, whether the elements in no pair reach it as the bits they were.
    keeps_bits: [bool; 2],
    /// Of one token.
    pub size: Size,
    pub capacity: Capacity,
    way: Way,
    src_hadamard: Option<u32>,
    norm: Option<(f32, NormStyle)>,
    weight: Option<Input<'a>>,
    bias: Option<Input<'a>>,
    pairing: Option<Pairing>,
    position_scale: Option<PositionScale>,
    hadamard: Option<u32>,
    pub remedied: Option<Remedied<'a>>,
}

/// The same `heads` of each token of a round, as rows. Only a single token can lack a side, or have
/// an exact copy to come from or to go to.
pub(super) struct Tiles<'a> {
    pub src: Option<&'a View<'a, false>>,
    pub outputs: &'a [Option<View<'a, true>>; 2],
    /// Where those heads start in the views.
    pub first_row: usize,
    pub copies: Option<&'a ExactCopies<'a>>,
    pub heads: Range<usize>,
}

/// Some of the rows of [`Tiles`].
#[derive(Clone, Copy)]
struct Piece<'a> {
    round: &'a Round<'a>,
    heads: &'a Range<usize>,
    first_row: usize,
    size: Size,
}

impl Piece<'_> {
    /// Visits each token that it has heads of: with its number, the first such head, that head's row
    /// in the piece, and their size.
    #[inline]
    fn for_each_token(&self, mut visit: impl FnMut(usize, usize, usize, Size)) {
        let (heads, mut row) = (self.heads.len(), 0);
        let (mut token, mut head) = (self.first_row / heads, self.first_row % heads);
        while row < self.size.rows {
            let rows = (heads - head).min(self.size.rows - row);
            visit(token, self.heads.start + head, row, Size { rows, ..self.size });
            (token, head, row) = (token + 1, 0, row + rows);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// The codecs do it all.
    Converted,
    /// A rotation from dense f32 to dense f32, which needs no scratch.
    Rotated,
    /// Through scratch, in pieces of this size.
    Staged(Size),
}

impl<'a> Lane<'a> {
    pub fn new(
        context: Context<'a>,
        memory: &Memory<'a, '_>,
        lane: &op::Lane,
        pairing: Option<Pairing>,
    ) -> Self {
        let output = |side: &Operand| {
            // In place, the lines are in the cache already.
            let streams = context.streams && side.address != lane.src.address;
            Side::new(Context { streams, ..context }, memory, side)
        };
        let sides = [lane.out.as_ref(), lane.cache.as_ref()];
        let [.., heads, width] = lane.src.shape;
        let mut this = Self {
            src: Side::new(context, memory, &lane.src),
            outputs: [sides[0].map(output), sides[1].map(output)],
            keeps_bits: sides.map(|side| side.is_some_and(|side| lane.keeps_bits(side))),
            size: Size { rows: heads as usize, width: width as usize },
            capacity: Capacity::NONE,
            way: Way::Converted,
            src_hadamard: lane.src_hadamard,
            norm: lane.norm.map(|eps| (eps, lane.style)),
            weight: lane.weight.as_ref().map(|weight| context.heads(memory, weight)),
            bias: lane.bias.as_ref().map(|bias| context.heads(memory, bias)),
            pairing,
            position_scale: lane.position_scale,
            hadamard: lane.hadamard,
            remedied: Remedied::of(context, memory, lane),
        };
        this.way = this.quickest_way(lane);
        this
    }

    fn quickest_way(&self, lane: &op::Lane) -> Way {
        let only_rotates =
            lane.norm.is_none() && lane.position_scale.is_none() && lane.hadamard_size().is_none();
        let is_scaled = self.src.is_scaled() || self.outputs.iter().flatten().any(Side::is_scaled);
        let is_dense_f32 = match &self.outputs {
            [Some(out), None] | [None, Some(out)] => out.is_dense_f32() && self.src.is_dense_f32(),
            _ => false,
        };
        match (only_rotates && !lane.has_remedies(), lane.rotates) {
            (true, false) if !is_scaled => Way::Converted,
            (true, true) if is_dense_f32 => Way::Rotated,
            _ if lane.needs_whole_heads() => Way::Staged(Size::filling(self.size.width)),
            // Every run of a Hadamard transform lies within one `TILE`.
            _ => Way::Staged(Size::filling(self.size.width.min(TILE))),
        }
    }

    pub fn needs_spare(&self) -> bool {
        self.bias.is_some() || self.outputs.iter().flatten().any(Side::is_scaled)
    }

    pub fn rotates(&self) -> bool {
        self.pairing.is_some()
    }

    pub fn process(
        &self,
        kernels: &dyn Kernels,
        round: &Round<'_>,
        room: &Room<'_>,
        tiles: &Tiles<'_>,
    ) {
        let &Tiles { src, outputs, first_row: first, copies, ref heads } = tiles;
        let (from_copy, to_copy) = copies.unwrap_or(&(None, None));
        if heads.is_empty() || outputs.iter().all(Option::is_none) && to_copy.is_none() {
            return;
        }
        let size = Size { rows: round.tokens.len() * heads.len(), ..self.size };
        let (whole, targets) =
            (Piece { round, heads, first_row: 0, size }, outputs.iter().flatten());
        let Some(src) = src else {
            return targets.for_each(|out| out.at(first, 0).clear(kernels, size));
        };
        match self.way {
            Way::Converted => targets.for_each(|out| {
                convert_columns(
                    kernels,
                    &src.codes.at(first, 0),
                    &out.codes.at(first, 0),
                    size.rows,
                    0..size.width,
                );
            }),
            Way::Rotated => targets.for_each(|out| {
                self.rotate(
                    kernels,
                    &src.codes.tile.at(first, 0),
                    &out.codes.tile.at(first, 0),
                    &whole,
                )
            }),
            Way::Staged(most) => {
                let weight =
                    self.weight.map(|weight| self.per_element(kernels, &weight, room.weight));
                let copy = from_copy.map(View::plain);
                for (row, column, size) in size.pieces(most) {
                    let (src, piece) = (
                        copy.as_ref().unwrap_or(src).at(first + row, column),
                        Piece { first_row: row, size, ..whole },
                    );
                    let values = self.stages(kernels, room, weight, &src, &piece);
                    if let Some(copy) = to_copy {
                        convert(kernels, &values, &copy.at(first + row, 0), size);
                    }
                    for (out, &keeps_bits) in outputs.iter().zip(&self.keeps_bits) {
                        let Some(out) = out.as_ref().map(|out| out.at(first + row, column)) else {
                            continue;
                        };
                        let mut encoded = 0..size.width;
                        if keeps_bits {
                            encoded = self.rotated();
                            self.pass_on_unrotated(kernels, &src.codes, &out.codes, size);
                        }
                        out.write(kernels, (&values, size), encoded, room.spare);
                    }
                }
            }
        }
    }

    /// Gives the values to encode.
    fn stages<'t>(
        &self,
        kernels: &dyn Kernels,
        room: &Room<'t>,
        weight: Option<Source<'_>>,
        src: &View<'t, false>,
        piece: &Piece<'_>,
    ) -> Input<'t> {
        let size = piece.size;
        let scratch = Tile::dense(DType::F32, room.values, size.width);
        let norm = |values: &Input<'_>, (eps, style): (f32, NormStyle)| {
            let bias = self.bias.map(|bias| self.per_element(kernels, &bias, room.spare));
            kernels.norm(values, &scratch, size, Norm { eps, style, weight, bias });
            scratch.input()
        };
        let hadamard = |values: &Input<'_>, n: u32| {
            kernels.hadamard(values, &scratch, size, n as usize);
            scratch.input()
        };
        let balance = |values: Input<'t>, undoes: bool| {
            let numbers = self.remedied.as_ref().and_then(|own| own.balance(undoes));
            let Some(numbers) = numbers else { return values };
            piece.for_each_token(|_, head, row, size| {
                let (from, to) = (values.at(row, 0), scratch.at(row, 0));
                kernels.balance(&from, &to, size, &numbers.at(head, 0), undoes);
            });
            scratch.input()
        };
        let mut values = src.read(kernels, &scratch, size);
        if let Some(n) = self.src_hadamard {
            values = hadamard(&values, n);
        }
        values = balance(values, true);
        if let Some(early) = self.norm.filter(|(_, style)| !style.after_rope) {
            values = norm(&values, early);
        }
        if self.pairing.is_some() {
            self.rotate(kernels, &values, &scratch, piece);
            values = scratch.input();
        }
        if let Some(late) = self.norm.filter(|(_, style)| style.after_rope) {
            values = norm(&values, late);
        }
        if let Some(position_scale) = self.position_scale {
            piece.for_each_token(|token, _, row, size| {
                let factor = position_scale.at(piece.round.tokens[token].positions[0]) as f32;
                kernels.scale(&values.at(row, 0), &scratch.at(row, 0), size, &Scaling::by(factor));
            });
            values = scratch.input();
        }
        values = balance(values, false);
        if let Some(n) = self.hadamard {
            values = hadamard(&values, n);
        }
        values
    }

    /// A weight or a bias, in f32.
    fn per_element<'t>(
        &self,
        kernels: &dyn Kernels,
        own: &Input<'t>,
        room: Sink<'t>,
    ) -> Source<'t> {
        let size = Size { rows: 1, width: self.size.width };
        as_f32(kernels, own, &Tile::dense(DType::F32, room, 0), size).row(0, 4 * self.size.width)
    }

    fn rotated(&self) -> Range<usize> {
        self.pairing.map_or(0..0, |pairing| pairing.offset as usize..pairing.end() as usize)
    }

    fn rotate(&self, kernels: &dyn Kernels, from: &Input<'_>, to: &Output<'_>, piece: &Piece<'_>) {
        let (rotated, is_adjacent) =
            (self.rotated(), self.pairing.is_some_and(|pairing| pairing.is_adjacent()));
        if rotated.len() < piece.size.width {
            self.pass_on_unrotated(kernels, &(*from).into(), &(*to).into(), piece.size);
        }
        piece.for_each_token(|token, _, row, size| {
            let (from, to) = (from.at(row, rotated.start), to.at(row, rotated.start));
            let size = Size { width: rotated.len(), ..size };
            kernels.rotate(&from, &to, size, is_adjacent, piece.round.turns_of(token));
        });
    }

    fn pass_on_unrotated(
        &self,
        kernels: &dyn Kernels,
        from: &Runs<'_, false>,
        to: &Runs<'_, true>,
        size: Size,
    ) {
        let rotated = self.rotated();
        for columns in [0..rotated.start, rotated.end..size.width] {
            convert_columns(kernels, from, to, size.rows, columns);
        }
    }
}
