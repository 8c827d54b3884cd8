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
    #[inline]
    pub fn new(kernels: &'a dyn Kernels, from: Input<'a>, to: Output<'a>, size: Size) -> Self {
        Self { kernels, from, to, size: size.joined_in(&from, &to), offsets: ArrayVec::new() }
    }

    /// Has the tile copied, at the latest by the next flush, with each side moved by its offset.
    #[inline]
    pub fn push(&mut self, offsets: [u64; 2]) {
        if self.offsets.is_full() {
            self.flush();
        }
        self.offsets.push(offsets);
    }

    pub fn flush(&mut self) {
        self.kernels.copy_listed(&self.from, &self.to, self.size, &self.offsets);
        self.offsets.clear();
    }
}
