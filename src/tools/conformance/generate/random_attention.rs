//! Small calls of attention in which everything is left to the dice.

use super::{
    Addressing, AttendedCache, Attention, CACHE_TYPES, Dice, FLOATS, Lengths, Mask, Recipe, Scheme,
    Starts,
};

pub(super) fn recipe(dice: &mut Dice, group: &str, seed: u64) -> Recipe {
    Recipe::in_group(group, seed, dice.attention())
}

impl Dice {
    fn attended_cache(&mut self, is_aligned: bool) -> AttendedCache {
        let dtype = self.pick(&CACHE_TYPES);
        let width = if is_aligned { self.pick(&[64, 128, 96]) } else { self.width(&[dtype]) };
        let (dtype, scheme) =
            if self.one_in(3) { self.format(width) } else { (dtype, Scheme::default()) };
        let cache = AttendedCache::new(dtype, scheme, width);
        let arrangement = if is_aligned { cache.arrangement } else { self.cache_arrangement() };
        AttendedCache { arrangement, hadamard: self.hadamard(width), ..cache }
    }

    fn attention(&mut self) -> Attention {
        let shape = [&[1, 2, 3][..], &[1, 1, 2, 5], &[1, 2, 3], &[1, 2, 4, 3, 9]]
            .map(|sizes| self.pick(sizes));
        let (entries, is_aligned) = (self.pick(&[1, 7, 20, 33, 70]), !self.one_in(2));
        let mut call = Attention::new(shape, entries, self.attended_cache(is_aligned));
        if self.one_in(2) {
            call.v = self.attended_cache(is_aligned);
        }
        (call.q.0, call.out.0) = (self.pick(&FLOATS), self.pick(&FLOATS));
        if !is_aligned {
            (call.q.1, call.out.1) = (self.input(), self.output());
        }
        let (table, list) = (self.page_size().unwrap_or(16), self.page_size());
        call.addressing =
            self.pick(&[Addressing::Dense, Addressing::Pages(table), Addressing::Rows(list)]);
        if call.addressing != Addressing::Dense {
            call.rows = self.rows();
        }
        use Lengths::{Degenerate, Excessive, Ragged};
        call.lengths = self.pick(&[Lengths::None, Ragged, Ragged, Ragged, Degenerate, Excessive]);
        if call.lengths != Lengths::None && self.one_in(3) {
            call.window = Some(self.pick(&[1, 2, 17, 1 << 32]));
        }
        if self.one_in(3) {
            call.starts = self.pick(&[Starts::LeftPadding, Starts::EachToken, Starts::Outlying]);
        }
        if self.one_in(3) {
            call.mask = self.pick(&[Mask::HiddenRuns, Mask::HeadBias, Mask::FullBias]);
        }
        Attention {
            has_sinks: self.one_in(4),
            has_lse: self.one_in(2),
            scale: self.one_in(4).then(|| self.pick(&[1.0, 0.03, -0.2])),
            soft_cap: self.one_in(4).then(|| self.pick(&[2.0, 30.0])),
            sharpness: self.pick(&[1.0, 1.0, 4.0]),
            ..call
        }
    }
}
