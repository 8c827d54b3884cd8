//! The `copy` family: its kernels and their arguments.

mod cuts;
mod piece;
mod transpose;
mod window;

pub(super) use piece::CopyPiece;

use super::growth::{Growth, Share};
use super::params::CopyParams;
use super::planner::{Excess, Piece, Place, Planner, Work};
use super::{Access, DST, Family, Kernel, Limits, MAX_ELEMENTS, OPERANDS, PerOperand, ROWS, SRC};
use crate::format::BLOCK;
use crate::plan::{Axis, Walk};
use transpose::Transpose;

/// Each thread of a kernel without a tile copies this many.
const VECTORS_PER_THREAD: u32 = 4;

impl CopyPiece {
    /// Says whether no vector of `width` would straddle two rows of any walk.
    fn has_vectors(&self, width: u32) -> bool {
        let divides = |count: u64| count.is_multiple_of(width.into());
        let stays_inside = |(op, walk): (usize, &Walk)| {
            let Axis { size, stride } = walk.axes[0];
            let shares_row = op != ROWS || stride == 0 || width == 1;
            shares_row && (walk.dtype.is_block() || walk.axes.len() == 1 || divides(size))
        };
        divides(self.elements.start) && divides(self.len()) && self.walks().all(stays_inside)
    }

    fn widest_access(&self, op: usize, walk: &Walk, width: u32) -> Access {
        if op == ROWS {
            return Access::scalar(walk.dtype, 1, false);
        }
        let window = self.window(op, walk);
        let outer = &window.axes[usize::from(walk.is_dense_inside())..];
        let mut address_bits = outer.iter().fold(window.address, |bits, axis| bits | axis.stride);
        // These are all the lengths at which a workgroup's run of adjacent elements can end, so their
        // lowest bit divides every run.
        let mut run_bits = self.len() | self.elements.start;
        if walk.axes.len() > 1 || !walk.is_dense_inside() {
            run_bits |= walk.run();
        }
        if let Some(scatter) = self.job.scatter.as_ref().filter(|_| op == DST) {
            address_bits |= scatter.rows.stride;
            run_bits |= scatter.width;
        }
        Access::widest(walk.dtype, width, op == DST, 1 << run_bits.trailing_zeros(), address_bits)
    }

    fn accesses(&self, access: impl Fn(usize, &Walk) -> Access) -> PerOperand<Access> {
        let mut accesses = [None; OPERANDS];
        self.walks().for_each(|(op, walk)| accesses[op] = Some(access(op, walk)));
        accesses
    }

    /// Bits that move unchanged go 16 bytes at a time, if both sides allow.
    fn widest_accesses(&self) -> PerOperand<Access> {
        let at = |width| self.accesses(|op, walk| self.widest_access(op, walk, width));
        let most = if self.job.verbatim { 16 / self.job.src.dtype.block_bytes() as u32 } else { 4 };
        let is_packed =
            |width| [SRC, DST].iter().all(|&op| at(width)[op].is_some_and(|a| a.packed));
        let fits = |&width: &u32| {
            width <= most && self.has_vectors(width) && (width <= 4 || is_packed(width))
        };
        at([16, 8, 4, 2].into_iter().find(fits).unwrap_or(1))
    }

    fn copy_work(&self, kernel: &Kernel) -> Option<Work> {
        let scatter = self.job.scatter.as_ref();
        let mut params = CopyParams {
            count: self.len() as u32,
            row_limit: scatter.map_or(0, |scatter| scatter.rows.count as u32),
            first_row: self.rows.start as u32,
            rows: (self.rows.end - self.rows.start) as u32,
            token_elements: scatter.map_or(0, |scatter| scatter.width as u32),
            ..Default::default()
        };
        for (shader_walk, (op, walk)) in params.walks.iter_mut().zip(self.walks()) {
            let window = self.window(op, walk);
            if window.len() * walk.dtype.block_len() > MAX_ELEMENTS {
                return None;
            }
            *shader_walk = window.params();
        }
        let width = kernel.accesses[SRC]?.width;
        let per_thread = if kernel.uses_tile() { BLOCK as u32 } else { VECTORS_PER_THREAD * width };
        let per_group = u64::from(kernel.threads() * per_thread);
        let can_count = |row: &u64| self.len() == self.whole && row.is_multiple_of(width.into());
        let growth =
            scatter.map(|scatter| scatter.width).filter(can_count).map(|per_token| Growth {
                tokens: 0..self.len() / per_token,
                unit: 1,
                at_once: u64::MAX,
                shares: [Share::of(per_token, per_group)].into_iter().collect(),
                rounds: 1,
                deep_from: None,
            });
        let params = bytemuck::bytes_of(&params).to_vec();
        Some(Work { params, groups: self.len().div_ceil(per_group), growth })
    }
}

impl Piece for CopyPiece {
    fn places(&self) -> PerOperand<Place> {
        let mut places = [None; OPERANDS];
        for (op, walk) in self.walks() {
            let window = self.window(op, walk);
            let (mut address, mut extent) =
                (window.address, window.extent(walk.dtype.block_bytes()));
            let mut strides = [0, 0, 0, walk.axes[0].stride];
            if op == DST {
                if self.rows.is_empty() {
                    continue;
                }
                strides[2] = self.row_stride();
                address += self.rows.start * self.row_stride();
                extent += self.row_reach();
            }
            places[op] =
                Some(Place { role: walk.role, address, extent, strides, scale: walk.scale });
        }
        places
    }

    fn kernels(&self, planner: &Planner<'_>) -> Vec<Kernel> {
        let verbatim = self.job.verbatim;
        // A destination without rows needs a binding too.
        let places = Self { rows: 0..self.rows.end.max(1), ..self.clone() }.places();
        let fastest = match Transpose::of(self) {
            Some(transpose) => {
                planner.fitted(Family::Transpose { verbatim }, transpose.accesses, &places)
            }
            None => planner.fitted(Family::Copy { verbatim }, self.widest_accesses(), &places),
        };
        let scalars = self.accesses(|op, walk| Access::scalar(walk.dtype, 1, op == DST));
        vec![fastest, planner.general(Family::Copy { verbatim }, scalars)]
    }

    fn suits(&self, kernel: &Kernel, _: &Limits) -> bool {
        if !(self.clips.is_empty() || kernel.is_general()) {
            return false;
        }
        let width = kernel.accesses[SRC].map_or(1, |src| src.width);
        let widest = match kernel.family {
            Family::Transpose { .. } => Transpose::of(self).map(|transpose| transpose.accesses),
            Family::Copy { .. } => self
                .has_vectors(width)
                .then(|| self.accesses(|op, walk| self.widest_access(op, walk, width))),
            _ => None,
        };
        widest.is_some_and(|widest| kernel.suits_accesses(&widest))
    }

    fn work(&self, kernel: &Kernel, _: &Limits) -> Option<Work> {
        match kernel.family {
            Family::Transpose { .. } => Transpose::of(self)?.work(),
            _ => self.copy_work(kernel),
        }
    }

    fn halves(&self, excess: Excess) -> Option<[Self; 2]> {
        self.cut(excess)
    }
}
