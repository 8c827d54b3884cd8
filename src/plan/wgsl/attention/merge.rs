//! The dispatch of the second kernel.

use super::part::Part;
use super::*;
use crate::op::Operand;
use crate::plan::wgsl::planner::{Excess, Place, Work};
use crate::plan::wgsl::{Access, Family, PerOperand};

#[derive(Clone)]
pub(super) struct Merge<'a> {
    part: &'a Part<'a>,
    /// By their numbers.
    operands: PerOperand<Operand>,
}

impl<'a> Merge<'a> {
    pub fn of(part: &'a Part<'a>, limits: &Limits) -> Self {
        let mut operands = part.operands;
        operands[..RECORDS].fill(None);
        operands[RECORDS] = Some(part.records(limits));
        Self { part, operands }
    }

    fn widest_accesses(&self) -> PerOperand<Access> {
        std::array::from_fn(|number| {
            let Operand { dtype, address, shape: [.., size], strides: [a, b, c, step], .. } =
                self.operands[number]?;
            let is_written = [OUT, LSE].contains(&number);
            Some(match number {
                RECORDS => Access::widest(dtype, 4, false, 4, 0),
                OUT if step == dtype.block_bytes() && size.is_multiple_of(4) => {
                    Access::widest(dtype, 4, is_written, size, address | a | b | c)
                }
                _ => Access::scalar(dtype, 1, is_written),
            })
        })
    }
}

impl Piece for Merge<'_> {
    fn places(&self) -> PerOperand<Place> {
        self.operands.map(|operand| operand.as_ref().map(Place::of))
    }

    fn kernels(&self, planner: &Planner<'_>) -> Vec<Kernel> {
        let (family, widest) = (Family::Merge(self.part.sharing()), self.widest_accesses());
        let mut general = widest.map(|access| access.map(Access::general));
        general[RECORDS] = widest[RECORDS];
        vec![
            planner.fitted(family.clone(), widest, &self.places()),
            planner.general(family, general),
        ]
    }

    fn suits(&self, kernel: &Kernel, _: &Limits) -> bool {
        matches!(kernel.family, Family::Merge(_)) && kernel.suits_accesses(&self.widest_accesses())
    }

    fn work(&self, _: &Kernel, limits: &Limits) -> Option<Work> {
        let params = bytemuck::bytes_of(&self.part.params(limits)).to_vec();
        Some(Work { params, groups: self.part.merge_groups(limits), growth: None })
    }

    /// A part has been cut as far as its queries need.
    fn halves(&self, _: Excess) -> Option<[Self; 2]> {
        None
    }
}
