//! The dispatches of the first kernel.
//!
//! The host doesn't know which slots the indices name. So a cache that passes a binding is cut into
//! windows, and each window's dispatch goes through all the entries, takes those that it has bound,
//! and adds them to the records.

use super::part::{Part, narrow};
use super::shape::reading;
use super::*;
use crate::DType;
use crate::op::Operand;
use crate::plan::wgsl::params::{AttentionParams, CacheWindow};
use crate::plan::wgsl::planner::{Excess, Place, Work, cut_point, reach};
use crate::plan::wgsl::{Access, Family, PerOperand};

#[derive(Clone)]
pub(super) struct Splits<'a> {
    part: &'a Part<'a>,
    /// By their numbers, with the caches narrowed to the window.
    operands: PerOperand<Operand>,
    /// The window's first page and entry.
    start: [u64; 2],
}

impl<'a> Splits<'a> {
    pub fn of(part: &'a Part<'a>, limits: &Limits) -> Self {
        let mut operands = part.operands;
        operands[RESULTS..].fill(None);
        operands[RESULTS..=RECORDS].fill(Some(part.records(limits)));
        Self { part, operands, start: [0; 2] }
    }

    fn widest_accesses(&self) -> PerOperand<Access> {
        std::array::from_fn(|number| {
            let operand = self.operands[number].as_ref()?;
            Some(match number {
                K | V => reading(operand),
                RESULTS | RECORDS => Access::widest(DType::F32, 4, number == RESULTS, 4, 0),
                REMEDIES => Access::widest(operand.dtype, 2, false, 8, 0),
                _ => Access::scalar(operand.dtype, 1, false),
            })
        })
    }

    fn window_size(&self, axis: usize) -> u64 {
        self.operands[K].map_or(0, |k| k.shape[axis])
    }
}

impl Piece for Splits<'_> {
    fn places(&self) -> PerOperand<Place> {
        self.operands.map(|operand| operand.filter(|own| !own.is_empty()).as_ref().map(Place::of))
    }

    fn kernels(&self, _: &Planner<'_>) -> Vec<Kernel> {
        let (op, widest) = (self.part.op, self.widest_accesses());
        let mut general = widest;
        for cache in [K, V] {
            general[cache] = widest[cache].map(Access::general);
        }
        let kernel = |accesses: PerOperand<Access>| {
            let shape = SplitShape::new(op, accesses[K].as_ref()?, accesses[V].as_ref()?)?;
            let roles = self.operands.map(|operand| Some(operand?.role));
            Some(Kernel::with_own_bindings(Family::Split(shape), accesses, &roles))
        };
        [widest, general].into_iter().filter_map(kernel).collect()
    }

    fn suits(&self, kernel: &Kernel, _: &Limits) -> bool {
        matches!(kernel.family, Family::Split(_)) && kernel.suits_accesses(&self.widest_accesses())
    }

    fn work(&self, _: &Kernel, limits: &Limits) -> Option<Work> {
        let whole = &self.part.op.k;
        let cache = CacheWindow {
            start: self.start.map(|start| start as u32),
            size: [0, 1].map(|axis| self.window_size(axis) as u32),
            page_size: (whole.shape[1] as u32).max(1),
            limit: whole.rows().count as u32,
            ..Default::default()
        };
        let resumes = (self.start != [0; 2]).into();
        let params = AttentionParams { cache, resumes, ..self.part.params(limits) };
        let (params, groups) =
            (bytemuck::bytes_of(&params).to_vec(), self.part.split_groups(limits));
        Some(Work { params, groups, growth: None })
    }

    fn halves(&self, excess: Excess) -> Option<[Self; 2]> {
        let Excess::Bytes(guilty, _) = excess else { return None };
        let caches = CACHES.into_iter().filter(|&number| guilty.contains(number));
        let caches = caches.filter_map(|number| self.operands[number]);
        let reaches = caches.flat_map(|cache| [0, 1].map(|axis| (reach(&cache, axis), axis)));
        let (_, axis) = reaches.filter(|&(reach, _)| reach > 0).max()?;
        let (size, kept) = (self.window_size(axis), cut_point(self.window_size(axis)));
        Some([(0, kept), (kept, size - kept)].map(|(start, len)| {
            let mut half = self.clone();
            CACHES.iter().for_each(|&number| narrow(&mut half.operands[number], axis, start, len));
            half.start[axis] += start;
            half
        }))
    }
}
