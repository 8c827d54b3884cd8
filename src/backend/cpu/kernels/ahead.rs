//! Memory that is asked for while other work goes on.
//!
//! One head of a tile is a few lines here and there, which no processor foresees. And it keeps only
//! a few dozen requests open, so they are made in the order of memory and at an even pace.

use arrayvec::ArrayVec;

use super::{ENTRIES, Isa, LINE};

/// Some rows of bytes. Nothing reads them, so they can lie anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub address: usize,
    pub bytes: usize,
    pub pitch: usize,
    pub rows: usize,
}

#[derive(Default)]
pub(crate) struct Ahead {
    /// Each entry may have its own for K, for V and for their scales.
    regions: ArrayVec<Region, { 4 * ENTRIES }>,
    next: usize,
    /// What is left of the present row.
    line: usize,
    lines: usize,
    /// The lines to ask for at a time.
    pace: usize,
}

impl Ahead {
    /// Spreads the regions over so many calls of [`fetch`](Self::fetch).
    pub fn plan(&mut self, regions: impl Iterator<Item = Region>, fetches: usize) {
        self.regions.clear();
        self.regions.extend(regions);
        let lines: usize = self.regions.iter().map(|own| own.rows * (own.bytes / LINE + 1)).sum();
        (self.next, self.lines, self.pace) = (0, 0, lines.div_ceil(fetches));
    }

    #[inline(always)]
    pub(super) fn fetch<S: Isa>(&mut self, isa: S) {
        let mut left = self.pace;
        while left > 0 && (self.lines > 0 || self.next_row()) {
            let (first, lines) = (self.line, left.min(self.lines));
            for line in 0..lines {
                isa.prefetch(first.wrapping_add(line * LINE));
            }
            self.line = first.wrapping_add(lines * LINE);
            (self.lines, left) = (self.lines - lines, left - lines);
        }
    }

    #[inline(always)]
    fn next_row(&mut self) -> bool {
        let Some(region) = self.regions.get_mut(self.next) else { return false };
        self.line = region.address;
        self.lines = (region.address % LINE + region.bytes).div_ceil(LINE);
        (region.address, region.rows) =
            (region.address.wrapping_add(region.pitch), region.rows - 1);
        self.next += usize::from(region.rows == 0);
        true
    }
}
