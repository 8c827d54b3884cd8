//! The lengths, starts and masks that hide entries from attention.

use super::{Arrangement, Draft, FLOATS};
use crate::DType;

const HIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Lengths {
    #[default]
    None,
    /// One sequence is full, the next a few entries long, and the others anything between.
    Ragged,
    /// One is full, and the others are empty, negative, or shorter than their queries.
    Degenerate,
    /// More than there is room for, by a little and by more than 32 bits hold.
    Excessive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Starts {
    #[default]
    None,
    /// One for each sequence.
    LeftPadding,
    /// One for each token, in no order. With a window, they leave holes between the tokens' ranges.
    EachToken,
    /// One for each token, and most are outside the sequence.
    Outlying,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Mask {
    #[default]
    None,
    /// As ggml's: f16 zeros that all heads share, with long hidden runs. One token sees nothing.
    HiddenRuns,
    /// A number for each head and entry, which all tokens share.
    HeadBias,
    /// A number for each query and entry, on any strides, of which some hide.
    FullBias,
}

impl Draft {
    /// Adds lengths of up to `most`, for sequences with `room` entries. Gives what each has then.
    pub(super) fn add_lengths(
        &mut self,
        kind: Lengths,
        [batches, tokens]: [u64; 2],
        most: u64,
        room: u64,
    ) -> Vec<u64> {
        let full = self.dice.within(0..=batches.max(1) - 1);
        let length = |batch: u64| match (kind, (batch + batches - full) % batches) {
            (Lengths::Excessive, 0) => room as i64 + 1,
            (Lengths::Excessive, _) => self.dice.pick(&[room + tokens + 40, (1 << 32) + 1]) as i64,
            (Lengths::None, _) | (_, 0) => most as i64,
            (Lengths::Ragged, 1) => most.min(tokens + self.dice.within(0..=4)) as i64,
            (Lengths::Ragged, _) => self.dice.within(tokens.min(most)..=most) as i64,
            (Lengths::Degenerate, n) => [-3, 0, (tokens / 2).min(most) as i64][n as usize % 3],
        };
        let lengths = Vec::from_iter((0..batches).map(length));
        let dtype = match kind {
            Lengths::Degenerate => self.dice.pick(&[DType::I32, DType::I64]),
            _ => self.index_dtype(),
        };
        if kind != Lengths::None {
            self.add_indices("lengths", dtype, &[batches], &lengths);
        }
        lengths.iter().map(|&length| length.clamp(0, room as i64) as u64).collect()
    }

    pub(super) fn add_starts(&mut self, kind: Starts, lengths: &[u64], tokens: u64) {
        let batches = lengths.len() as u64;
        let (shape, each) = match kind {
            Starts::None => return,
            Starts::LeftPadding => (vec![batches], 1),
            _ => (vec![batches, tokens], tokens),
        };
        let start = |n: u64| {
            let length = lengths[(n / each) as usize];
            let inside = self.dice.within(length / 8..=length - length / 4) as i64;
            match kind {
                // Some tokens see nothing, and some only themselves.
                Starts::EachToken if n % each % 4 == 1 => length as i64,
                Starts::EachToken if n % each % 4 == 2 => (length + n % each) as i64 - each as i64,
                Starts::Outlying => [inside, -1, 1 << 32, i32::MAX.into(), -9][n as usize % 5],
                _ => inside,
            }
        };
        let starts = Vec::from_iter((0..batches * each).map(start));
        let dtype = self.index_dtype();
        self.add_indices("starts", dtype, &shape, &starts);
    }

    pub(super) fn add_mask(&mut self, kind: Mask, [batches, tokens, heads, entries]: [u64; 4]) {
        use Arrangement::{Broadcast, Dense, Pitched, Scrambled, Shifted};
        let (dtype, shape, arrangements) = match kind {
            Mask::None => return,
            Mask::HiddenRuns => (DType::F16, [batches, tokens, 1, entries], &[Dense, Pitched][..]),
            Mask::HeadBias => (self.dice.pick(&FLOATS), [1, 1, heads, entries], &[Dense][..]),
            Mask::FullBias => {
                let arrangements = &[Dense, Shifted, Scrambled, Broadcast][..];
                (self.dice.pick(&FLOATS), [batches, tokens, heads, entries], arrangements)
            }
        };
        let arrangement = self.dice.pick(arrangements);
        let len = self.add("mask", dtype, &shape, arrangement).len();
        let values = match kind {
            Mask::HiddenRuns => self.hidden_runs([batches, tokens, entries].map(|n| n as usize)),
            _ => {
                let hides = |rng: &mut fastrand::Rng| kind == Mask::FullBias && rng.u8(..4) == 0;
                let bias =
                    |_| if hides(&mut self.rng) { HIDDEN } else { 2.0 - 6.0 * self.rng.f32() };
                (0..len).map(bias).collect()
            }
        };
        self.case.store("mask", &values);
    }

    /// A sequence's tokens share its runs, and differ in the last entries, as a tree of drafts does.
    fn hidden_runs(&mut self, [batches, tokens, entries]: [usize; 3]) -> Vec<f32> {
        let mut mask = Vec::new();
        for _ in 0..batches {
            let (mut runs, mut hides) = (Vec::new(), self.rng.bool());
            while runs.len() < entries {
                let longest = if hides { entries / 3 } else { entries / 8 };
                let len = self.rng.usize(longest / 4..=longest) + 1;
                runs.resize(runs.len() + len, if hides { HIDDEN } else { 0.0 });
                hides = !hides;
            }
            for _ in 0..tokens {
                let shared = entries.saturating_sub(tokens);
                mask.extend(&runs[..shared]);
                mask.extend((shared..entries).map(|_| if self.rng.bool() { HIDDEN } else { 0.0 }));
            }
        }
        if batches * tokens > 2 {
            mask[entries..2 * entries].fill(HIDDEN);
        }
        mask
    }
}
