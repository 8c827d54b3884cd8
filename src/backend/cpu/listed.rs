//! Collects the places of a tile that is copied many times over, for one kernel to take together.

use arrayvec::ArrayVec;

use super::kernels::Kernels;
use super::tile::{Input, Output, Size};

const CAPACITY: usize = 256;

/// Both tiles are dense, and encoded alike.
pub(super) struct Listed<'a> {
    kernels: &'a dyn Kernels,
    from: Input<'a>,
    to: Output<'a>,
    size: Size,
    offsets: ArrayVec<[u64; 2], CAPACITY>,
}

impl<'a> Listed<'a> {
    #[inline(always)]
    pub fn new(kernels: &'a dyn Kernels, (from, to): (Input<'a>, Output<'a>)) -> Self {
        Self { kernels, from, to, size: Size { rows: 0, width: 0 }, offsets: ArrayVec::new() }
    }

    /// Has so much of the tile copied by the next flush, with each side moved by its offset.
    #[inline(always)]
    pub fn push(&mut self, size: Size, offsets: [u64; 2]) {
        if size != self.size || self.offsets.is_full() {
            self.flush();
            self.size = size;
        }
        self.offsets.push(offsets);
    }

    pub fn flush(&mut self) {
        let Self { kernels, from, to, size, offsets } = self;
        if !offsets.is_empty() {
            kernels.copy_listed(from, to, size.joined_in(from, to), offsets);
            offsets.clear();
        }
    }
}
