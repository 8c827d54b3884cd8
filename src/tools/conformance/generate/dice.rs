//! The source of a generator's decisions.

use std::ops::RangeInclusive;

pub(crate) enum Dice {
    Seeded(fastrand::Rng),
    /// Followed by zeros.
    Scripted(std::vec::IntoIter<u32>),
}

impl Dice {
    pub fn seeded(seed: u64) -> Self {
        Self::Seeded(fastrand::Rng::with_seed(seed))
    }

    /// The `index`th of those that `seed` gives.
    pub fn numbered(index: u64, seed: u64) -> Self {
        Self::seeded(fastrand::Rng::with_seed(seed).u64(..) ^ index)
    }

    pub fn scripted(choices: &[u32]) -> Self {
        Self::Scripted(Vec::from(choices).into_iter())
    }

    /// Grows with the choice behind it. The range holds at most 2³² numbers.
    pub fn within(&mut self, range: RangeInclusive<u64>) -> u64 {
        let choice = match self {
            Self::Seeded(rng) => rng.u32(..),
            Self::Scripted(choices) => choices.next().unwrap_or(0),
        };
        range.start() + ((u64::from(choice) * (range.end() - range.start() + 1)) >> 32)
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.within(0..=options.len() as u64 - 1) as usize].clone()
    }

    pub fn one_in(&mut self, n: u64) -> bool {
        self.within(1..=n) == n
    }

    /// `count` different numbers, which are below `limit` if that leaves enough.
    pub fn distinct(&mut self, count: u64, limit: u64) -> Vec<u64> {
        let mut all = Vec::from_iter(0..limit.max(count));
        self.shuffle(&mut all);
        all.truncate(count as usize);
        all
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for at in 0..items.len() {
            items.swap(at, self.within(at as u64..=items.len() as u64 - 1) as usize);
        }
    }
}
