//! Small reads and moves in which everything is left to the dice.

use super::{Arrangement, CACHE_TYPES, Dice, FLOATS, Move, Read, ReadLane, Scaling, Values};
use crate::RopeMode;

impl Dice {
    pub(super) fn page_size(&mut self) -> Option<u64> {
        self.pick(&[None, Some(4), Some(3), Some(1), Some(16)])
    }

    fn read_lane(&mut self) -> ReadLane {
        let from = self.pick(&CACHE_TYPES);
        let choices = [self.pick(&FLOATS), self.pick(&FLOATS), from, self.pick(&CACHE_TYPES)];
        let to = self.pick(&choices);
        let width = self.width(&[from, to]);
        ReadLane {
            page_size: self.page_size(),
            hadamard: self.hadamard(width),
            rescales: from == to && from.takes_scale() && self.one_in(2),
            ..ReadLane::new(from, to, width).arranged(self.input(), self.output())
        }
    }

    pub(super) fn read(&mut self) -> Read {
        let mut shape = self.shape(2, 0);
        shape.pop();
        let (k, v) = (self.read_lane(), self.one_in(2).then(|| self.read_lane()));
        let mut read = match k.page_size.filter(|_| self.one_in(2)) {
            Some(page_size) => Read::by_pages(page_size, &shape, k, v),
            None => Read::by_rows(&shape, k, v),
        };
        if k.width.is_multiple_of(2) && self.one_in(2) {
            let mode = self.pick(RopeMode::ALL);
            (read.mode, read.partial) = (Some(mode), self.partial(mode, k.width));
            read.scaling = self.pick(&Scaling::ALL);
        }
        if [k].iter().chain(&v).all(|lane| !lane.from.is_block()) && self.one_in(4) {
            read.values = Values::Hostile;
        }
        Read { rows: self.rows(), ..read }
    }

    pub(super) fn moves(&mut self) -> Move {
        let dtype = self.pick(&CACHE_TYPES);
        let shape = [self.pick(&[1, 2, 7, 20, 0]), self.within(1..=4), self.width(&[dtype])];
        let src = (self.output(), self.page_size());
        let by_pages = src.1.is_some() && self.one_in(2);
        let page_size = if by_pages { src.1 } else { self.page_size() };
        let dst = self.one_in(2).then(|| (self.output(), page_size));
        let src =
            if dst.is_some() && self.one_in(12) { (Arrangement::Broadcast, src.1) } else { src };
        let (in_order, rows) = (self.one_in(2), self.rows());
        let disjoint = !in_order && self.one_in(3);
        Move { by_pages, in_order, disjoint, src, dst, rows, ..Move::slots(dtype, shape) }
    }
}
