//! One token's heads on their way from a source, through the stages, to the outputs.

use std::ops::Range;

use super::remedied::Remedied;
use super::{Room, Token};
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::convert::{as_f32, convert};
use crate::backend::cpu::kernels::{Kernels, Norm, Region, Scaling, Sink, Source};
use crate::backend::cpu::runs::{Runs, convert_columns};
use crate::backend::cpu::side::{Place, Side, View, with_tokens_as_rows};
use crate::backend::cpu::tile::{Input, Output, Size, TILE, Tile};
use crate::op::{self, Memory, NormStyle, Operand, PositionScale};
use crate::rope::Pairing;

/// The processor's own prefetcher follows a run of bytes from there on.
const MOST_FETCHED: usize = 256;

pub(super) struct Lane<'a> {
    src: Side<'a, false>,
    outputs: [Option<Side<'a, true>>; 2],
    /// For each output, whether the elements in no pair reach it as the bits they were.
    keeps_bits: [bool; 2],
    /// Whether each side has the next token's heads right after this one's.
    joins_tokens: bool,
    heads: u64,
    width: usize,
    way: Way,
    src_hadamard: Option<u32>,
    norm: Option<(f32, NormStyle)>,
    weight: Option<Input<'a>>,
    bias: Option<Input<'a>>,
    pairing: Option<Pairing>,
    position_scale: Option<PositionScale>,
    hadamard: Option<u32>,
    remedied: Option<Remedied<'a>>,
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
        let joins_tokens = !lane.has_remedies()
            && lane.outputs().chain([&lane.src]).all(|&side| with_tokens_as_rows(side).is_some());
        let as_rows = |side: &Operand| with_tokens_as_rows(*side).unwrap_or(*side);
        let output = |side: &Operand| {
            // In place, the lines are in the cache already.
            let streams = context.streams && side.address != lane.src.address;
            Side::new(Context { streams, ..context }, memory, &as_rows(side))
        };
        let sides = [lane.out.as_ref(), lane.cache.as_ref()];
        let [.., heads, width] = lane.src.shape;
        let mut this = Self {
            src: Side::new(context, memory, &as_rows(&lane.src)),
            outputs: [sides[0].map(output), sides[1].map(output)],
            keeps_bits: sides.map(|side| side.is_some_and(|side| lane.keeps_bits(side))),
            joins_tokens,
            heads,
            width: width as usize,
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
            _ if lane.needs_whole_heads() => Way::Staged(Size::filling(self.width)),
            // Every run of a Hadamard transform lies within one `TILE`.
            _ => Way::Staged(Size::filling(self.width.min(TILE))),
        }
    }

    pub fn needs_spare(&self) -> bool {
        self.bias.is_some() || self.outputs.iter().flatten().any(Side::is_scaled)
    }

    /// The most tokens from this one on that it can take as one, if their indices count up.
    pub fn room(&self, token: &Place) -> u64 {
        let outputs = self.outputs.iter().flatten().map(|out| out.room(token));
        if self.joins_tokens { outputs.fold(self.src.room(token), u64::min) } else { 1 }
    }

    /// Where the token's first head is read from.
    pub fn first_head(&self, context: &Context<'_>, token: &Place) -> Option<Region> {
        let (address, bytes) = self.src.locate(context, token)?.extents(self.width)[0]?;
        Some(Region { address, bytes: bytes.min(MOST_FETCHED), pitch: 0, rows: 1 })
    }

    /// Takes one of the `parts` of the token's heads.
    pub fn run(
        &self,
        context: &Context<'_>,
        token: &Token<'_>,
        room: &Room<'_>,
        (part, parts): (u64, u64),
    ) {
        let kernels = context.kernels;
        let src = self.src.locate(context, &token.place);
        let locate = |n: usize| self.outputs[n].as_ref()?.locate(context, &token.place);
        let outputs = [locate(0), locate(1)];
        let heads = self.heads * token.count;
        let share = heads.div_ceil(parts);
        let first = (part * share) as usize;
        let rows = share.min(heads.saturating_sub(part * share)) as usize;
        let (from_copy, to_copy) =
            self.remedied.as_ref().map_or((None, None), |own| own.copies(token));
        if token.is_still || rows == 0 || outputs.iter().all(Option::is_none) && to_copy.is_none() {
            return;
        }
        let (size, targets) = (Size { rows, width: self.width }, outputs.iter().flatten());
        let Some(src) = &src else {
            return targets.for_each(|out| out.at(first, 0).clear(kernels, size));
        };
        let sides = targets.map(|out| (src.codes.at(first, 0), out.codes.at(first, 0)));
        match self.way {
            Way::Converted => sides
                .for_each(|(from, to)| convert_columns(kernels, &from, &to, rows, 0..size.width)),
            Way::Rotated => {
                sides.for_each(|(from, to)| self.rotate(kernels, token, &from.tile, &to.tile, size))
            }
            Way::Staged(most) => {
                let weight =
                    self.weight.map(|weight| self.per_element(kernels, &weight, room.weight));
                for (row, column, piece) in size.pieces(most) {
                    let (head, copy) = (first + row, from_copy.map(View::plain));
                    let src = copy.as_ref().unwrap_or(src).at(head, column);
                    let values = self.stages(kernels, token, room, weight, (&src, head, piece));
                    if let Some(copy) = &to_copy {
                        convert(kernels, &values, &copy.at(head, 0), piece);
                    }
                    for (out, &keeps_bits) in outputs.iter().zip(&self.keeps_bits) {
                        let Some(out) = out.as_ref().map(|out| out.at(first + row, column)) else {
                            continue;
                        };
                        let mut encoded = 0..piece.width;
                        if keeps_bits {
                            encoded = self.rotated();
                            self.pass_on_unrotated(kernels, &src.codes, &out.codes, piece);
                        }
                        out.write(kernels, (&values, piece), encoded, room.spare);
                    }
                }
            }
        }
    }

    /// Gives the values to encode.
    fn stages<'t>(
        &self,
        kernels: &dyn Kernels,
        token: &Token<'_>,
        room: &Room<'t>,
        weight: Option<Source<'_>>,
        (src, first_head, size): (&View<'t, false>, usize, Size),
    ) -> Input<'t> {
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
            kernels.balance(&values, &scratch, size, &numbers.at(first_head, 0), undoes);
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
            self.rotate(kernels, token, &values, &scratch, size);
            values = scratch.input();
        }
        if let Some(late) = self.norm.filter(|(_, style)| style.after_rope) {
            values = norm(&values, late);
        }
        if let Some(position_scale) = self.position_scale {
            kernels.scale(
                &values,
                &scratch,
                size,
                &Scaling::by(position_scale.at(token.position) as f32),
            );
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
        let size = Size { rows: 1, width: self.width };
        as_f32(kernels, own, &Tile::dense(DType::F32, room, 0), size).row(0, 4 * self.width)
    }

    fn rotated(&self) -> Range<usize> {
        self.pairing.map_or(0..0, |pairing| pairing.offset as usize..pairing.end() as usize)
    }

    fn rotate(
        &self,
        kernels: &dyn Kernels,
        token: &Token<'_>,
        from: &Input<'_>,
        to: &Output<'_>,
        size: Size,
    ) {
        let (rotated, is_adjacent) =
            (self.rotated(), self.pairing.is_some_and(|pairing| pairing.is_adjacent()));
        if rotated.len() == size.width {
            return kernels.rotate(from, to, size, is_adjacent, token.turns);
        }
        self.pass_on_unrotated(kernels, &(*from).into(), &(*to).into(), size);
        let (from, to) = (from.at(0, rotated.start), to.at(0, rotated.start));
        kernels.rotate(&from, &to, Size { width: rotated.len(), ..size }, is_adjacent, token.turns);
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
