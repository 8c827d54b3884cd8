//! Random sketches that are then given what serving engines add.

use super::{
    Arrangement, CODES, Cpy, Dice, FLOATS, Heads, Move, Norm, Read, ReadLane, Recipe, Rows, Scales,
    Scheme, SetRows, Sharing, Slots, Table, Values,
};
use crate::DType;
use crate::conformance::OpName;

pub(super) fn recipe(dice: &mut Dice, group: &str, seed: u64) -> Recipe {
    use OpName::{AppendKv, Rope, RopeSetRows, Shift};
    let group = &format!("serving/{group}");
    match dice.within(0..=11) {
        0 | 1 => Recipe::in_group(group, seed, dice.scaled_cpy()),
        2 => Recipe::in_group(group, seed, dice.scaled_rows()),
        3 | 4 => Recipe::in_group(group, seed, dice.scaled_read()),
        5 => Recipe::in_group(group, seed, dice.scaled_move()),
        _ => {
            let op = dice.pick(&[Rope, RopeSetRows, Shift, AppendKv, AppendKv, AppendKv]);
            Recipe::in_group(group, seed, dice.serving_heads(op))
        }
    }
}

impl Dice {
    /// A dtype of codes for rows of `width`, and its scales.
    pub(super) fn format(&mut self, width: u64) -> (DType, Scheme) {
        let fitting = CODES.into_iter().filter(|dtype| width.is_multiple_of(dtype.block_len()));
        let dtype = self.pick(&Vec::from_iter(fitting));
        let sizes = (16..width).step_by(16).filter(|&size| width.is_multiple_of(size));
        let groups = Scales::Groups(
            self.pick(&Vec::from_iter([width].into_iter().chain(sizes))),
            self.pick(&[DType::F32, DType::U8, DType::F8E4M3]),
        );
        let scales = [Scales::Constant, Scales::One, Scales::PerHead, groups, groups, groups];
        let mut scheme = Scheme::from(self.pick(&scales));
        let changes: [fn(Scheme) -> Scheme; 6] = [
            Scheme::dividing,
            Scheme::powers_of_two,
            |scheme| scheme.rounding(DType::F16),
            |scheme| scheme.rounding(DType::Bf16),
            |scheme| scheme.least_peak(0.3),
            |scheme| scheme.least_scale(1e-3),
        ];
        for change in changes {
            scheme = if self.one_in(5) { change(scheme) } else { scheme };
        }
        (dtype, scheme)
    }

    fn float_or_format(&mut self, width: u64) -> (DType, Scheme) {
        if self.one_in(2) { self.format(width) } else { (self.pick(&FLOATS), Scheme::default()) }
    }

    fn runs_or(&mut self, usual: Arrangement) -> Arrangement {
        if self.one_in(5) { Arrangement::Runs(self.pick(&[8, 16, 4, 2, 32])) } else { usual }
    }

    pub(super) fn cache_arrangement(&mut self) -> Arrangement {
        let usual = self.output();
        self.runs_or(usual)
    }

    fn values(&mut self) -> Values {
        self.pick(&[Values::Ordinary, Values::Ties, Values::Hostile])
    }

    fn scaled_cpy(&mut self) -> Cpy {
        let width = self.width(&[]);
        let (from, to) = (self.float_or_format(width), self.float_or_format(width));
        let (in_place, hadamard) = (self.one_in(6), self.hadamard(width));
        let to = if in_place { from } else { to };
        Cpy {
            schemes: [from.1, to.1],
            src: self.cache_arrangement(),
            dst: self.cache_arrangement(),
            values: if from.0.is_float() { self.values() } else { Values::Ordinary },
            hadamard,
            in_place,
            ..Cpy::new(from.0, to.0, &self.shape(0, width))
        }
    }

    fn scaled_rows(&mut self) -> SetRows {
        let (from, width) = (self.pick(&FLOATS), self.width(&[]));
        let (to, scheme) = self.format(width);
        let [count, heads] = [self.within(1..=9), self.within(1..=4)];
        let rows = match scheme.scales == Scales::PerHead || self.one_in(2) {
            true => SetRows::of_tokens(from, to, [count, heads, width]),
            false => SetRows::new(from, to, &[2, heads, count, width]),
        };
        let (src, dst) = (self.input(), self.cache_arrangement());
        SetRows { scheme, src, dst, values: self.values(), rows: self.rows(), ..rows }
    }

    fn scaled_read(&mut self) -> Read {
        let mut read = self.read();
        for lane in [&mut read.k].into_iter().chain(&mut read.v) {
            let (from, to) = (self.format(lane.width), self.float_or_format(lane.width));
            let lane_of_codes = ReadLane { from: from.0, to: to.0, ..*lane }.scaled(from.1, to.1);
            *lane = lane_of_codes.arranged(self.cache_arrangement(), self.runs_or(lane.dst));
        }
        read
    }

    fn scaled_move(&mut self) -> Move {
        let mut moves = self.moves();
        (moves.dtype, moves.scheme) = self.format(moves.shape[2]);
        if self.one_in(4) {
            moves.src.0 = Arrangement::Runs(self.pick(&[8, 16, 2]));
            moves
                .dst
                .iter_mut()
                .for_each(|dst| dst.0 = self.pick(&[moves.src.0, Arrangement::Dense]));
        }
        moves
    }

    fn serving_heads(&mut self, op: OpName) -> Heads {
        let mut heads = self.heads(op);
        let width = heads.split().2;
        let has_own_cache = !matches!(heads.layer.sharing, Sharing::Joint | Sharing::Latent);
        if has_own_cache && !(op == OpName::Rope && heads.in_place) && !self.one_in(4) {
            (heads.to, heads.scheme) = self.format(width);
            heads.dst = self.runs_or(heads.dst);
            if let Some(v) = &mut heads.layer.values {
                (v.to, v.scheme) = self.float_or_format(v.width);
            }
        }
        heads.has_axes = heads.mode.is_some_and(|mode| !mode.has_sections()) && self.one_in(3);
        if op == OpName::Shift {
            return Heads { from: heads.to, src: self.runs_or(heads.src), ..heads };
        }
        heads.values = self.pick(&[heads.values, heads.values, Values::Ties]);
        heads.scales_by_position = self.one_in(4);
        if self.one_in(3) {
            use Norm::*;
            heads.norm = self.pick(&[Offset, AfterRope, Centred, Layer, Everything]);
        }
        if op == OpName::AppendKv {
            self.serving_layer(&mut heads, width);
        }
        if heads.mode.is_some() && self.one_in(3) {
            // Whether a token that is skipped reads the table is left open.
            let skips = heads.rows != Rows::Valid
                || heads.layer.has_fewer_rows
                || heads.layer.slots != Slots::Shuffled;
            let (dtype, arrangement) = (self.pick(&FLOATS), self.input());
            heads.table = Some(Table { dtype, arrangement, is_exceeded: !skips && self.one_in(2) });
        }
        heads
    }

    fn serving_layer(&mut self, heads: &mut Heads, width: u64) {
        let layer = &mut heads.layer;
        layer.has_fewer_rows = self.one_in(4);
        if self.one_in(2) {
            let in_order = Slots::From(self.within(0..=3));
            layer.slots =
                self.pick(&[Slots::Reserved, Slots::Reserved, in_order, in_order, Slots::NoCache]);
        }
        if self.one_in(5) {
            let (dtype, scheme) = self.format(width);
            (layer.out, layer.out_scheme) = (Some(dtype), scheme);
        } else if layer.query_heads.is_some() && layer.sharing == Sharing::None && self.one_in(2) {
            layer.query_prefix = Some(self.pick(&[32, 128]));
        }
        if layer.query_heads.is_some() && self.one_in(3) {
            let prefix = u64::from(layer.query_prefix.unwrap_or(0));
            layer.queries_copy = Some(self.float_or_format(width + prefix));
        }
    }
}
