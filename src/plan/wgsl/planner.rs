//! Covering a job with dispatches.

use super::bindings::{Bindings, clusters};
use super::operands::OperandSet;
use super::{Access, Dispatch, Family, Growth, Kernel, Limits, OPERANDS, PerOperand, Span, params};
use crate::error::{Error, Result};
use crate::op::{Memory, Operand, Role, Scale};

/// Each dispatch holds a buffer and a bind group, and drivers fail without warning at some tens of
/// thousands of those.
const MAX_DISPATCHES: usize = 1 << 14;

/// Where an operand of a piece lies.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub role: Role,
    pub address: u64,
    pub extent: u64,
    pub strides: [u64; 4],
    pub scale: Scale,
}

impl Place {
    pub fn of(operand: &Operand) -> Self {
        let Operand { role, dtype, address, strides, scale, .. } = *operand;
        let reaches = (0..4).map(|axis| reach(operand, axis));
        let extent = reaches.fold(dtype.block_bytes(), u64::saturating_add);
        Self { role, address, extent, strides, scale }
    }
}

/// Gives the bytes from an operand's first step along `axis` to its last.
///
/// It saturates, since an empty operand of a call that is being prepared can have any strides.
pub(super) fn reach(operand: &Operand, axis: usize) -> u64 {
    let (size, run) = (operand.shape[axis], u64::from(operand.run));
    let (steps, within) = match axis {
        3 => (operand.dtype.blocks(size) / run, (run - 1) * operand.dtype.block_bytes()),
        _ => (size, 0),
    };
    steps.saturating_sub(1).saturating_mul(operand.strides[axis]).saturating_add(within)
}

/// Why a piece can't be one dispatch.
#[derive(Clone, Copy)]
pub(super) enum Excess {
    /// These operands need a binding of this many bytes.
    Bytes(OperandSet, u64),
    /// It has too many elements or workgroups.
    Work,
    /// No kernel has bindings for all its operands.
    Bindings,
}

/// What a kernel needs to run one piece.
pub(super) struct Work {
    /// The bytes of the shader's `Job`.
    pub params: Vec<u8>,
    pub groups: u64,
    pub growth: Option<Growth>,
}

/// A part of a job.
pub(super) trait Piece: Clone {
    /// Says where the operands that it touches lie.
    fn places(&self) -> PerOperand<Place>;

    /// Lists the kernels for pieces like this one, the fastest first and the general one last.
    fn kernels(&self, planner: &Planner<'_>) -> Vec<Kernel>;

    /// Says whether `kernel` computes this piece, wherever its operands are bound.
    fn suits(&self, kernel: &Kernel, limits: &Limits) -> bool;

    /// Gives `None` if the piece is too much for one dispatch of `kernel`, which suits it.
    fn work(&self, kernel: &Kernel, limits: &Limits) -> Option<Work>;

    /// Gives two pieces with less of that excess, to be run in this order, unless it can't be cut.
    fn halves(&self, excess: Excess) -> Option<[Self; 2]>;
}

/// Says where to halve `size`, which is above 1. A power of two keeps both halves aligned.
pub(super) fn cut_point(size: u64) -> u64 {
    size.next_power_of_two() / 2
}

pub(super) struct Planner<'a> {
    pub limits: &'a Limits,
    /// For each role, the first that lies in the same buffer.
    buffers: [Role; Role::ALL.len()],
}

impl<'a> Planner<'a> {
    pub fn new(memory: &Memory<'_, '_>, limits: &'a Limits) -> Self {
        let mut buffers = std::array::from_fn(|role| Role::ALL[role]);
        for (role, tensor) in memory.operands() {
            let mut all = memory.operands();
            let first =
                all.find(|(_, other)| other.buffer().shares_addresses_with(tensor.buffer()));
            buffers[role as usize] = first.map_or(role, |(first, _)| first);
        }
        Self { limits, buffers }
    }

    /// Rounds each place out to what can be bound.
    ///
    /// It saturates, since an empty operand of a call that is being prepared can point anywhere.
    fn spans(&self, places: &PerOperand<Place>) -> PerOperand<Span> {
        places.map(|place| {
            let Place { role, address, extent, .. } = place?;
            let start = address - address % self.limits.binding_alignment;
            let end = address.saturating_add(extent).saturating_add(3) & !3;
            Some(Span { buffer: self.buffers[role as usize], bytes: start..end })
        })
    }

    /// Gives a kernel for operands that lie as in `places`.
    pub fn fitted(
        &self,
        family: Family,
        accesses: PerOperand<Access>,
        places: &PerOperand<Place>,
    ) -> Kernel {
        let bindings = Bindings::fitted(&accesses, &self.spans(places), self.limits);
        Kernel { family, accesses, bindings, is_counted: false }
    }

    /// Gives a kernel for operands that lie anywhere, with a binding each if the device has so many.
    pub fn general(&self, family: Family, accesses: PerOperand<Access>) -> Kernel {
        let mut kernel =
            Kernel { family, accesses, bindings: Bindings::general(0), is_counted: false };
        let free = self.limits.storage_bindings.saturating_sub(kernel.storage_bindings());
        kernel.bindings = Bindings::general(kernel.operands().count().min(free).max(1));
        kernel
    }

    /// Appends the dispatches for `piece`, on `prepared` kernels or else on the best for it.
    pub fn cover_job<P: Piece>(
        &self,
        piece: &P,
        prepared: Option<&[Kernel]>,
        dispatches: &mut Vec<Dispatch>,
    ) -> Result<()> {
        match prepared {
            Some(kernels) => self.cover(piece, kernels, dispatches),
            None => self.cover(piece, &piece.kernels(self), dispatches),
        }
    }

    fn cover<P: Piece>(
        &self,
        piece: &P,
        kernels: &[Kernel],
        dispatches: &mut Vec<Dispatch>,
    ) -> Result<()> {
        // Pieces are too large for a recursion as deep as their cuts.
        let mut waiting = vec![piece.clone()];
        while let Some(piece) = waiting.pop() {
            match self.dispatch(&piece, kernels) {
                Ok(_) if dispatches.len() == MAX_DISPATCHES => {
                    let (what, limit) = ("the least number of dispatches", MAX_DISPATCHES as u64);
                    return Err(Error::Limit { what, requested: limit + 1, limit });
                }
                Ok(dispatch) => dispatches.push(dispatch),
                Err(excess) => {
                    let halves =
                        piece.halves(excess).ok_or_else(|| self.refusal(&piece, excess))?;
                    waiting.extend(halves.into_iter().rev());
                }
            }
        }
        Ok(())
    }

    fn dispatch(&self, piece: &impl Piece, kernels: &[Kernel]) -> Result<Dispatch, Excess> {
        let (limits, places) = (self.limits, piece.places());
        let spans = self.spans(&places);
        if let Some(large) = clusters(&spans).iter().find(|c| c.span.len() > limits.binding_bytes) {
            return Err(Excess::Bytes(large.operands, large.span.len()));
        }
        let (kernel, assignment) = kernels
            .iter()
            .filter(|kernel| kernel.storage_bindings() <= limits.storage_bindings)
            .filter(|kernel| piece.suits(kernel, limits))
            .find_map(|kernel| Some((kernel, kernel.bindings.bind(&spans, limits)?)))
            .ok_or(Excess::Bindings)?;
        let Work { params: job, groups, growth } =
            piece.work(kernel, limits).ok_or(Excess::Work)?;
        let rows = groups.div_ceil(limits.groups_per_axis.into());
        if rows > limits.groups_per_axis.into() {
            return Err(Excess::Work);
        }

        let mut operands = [params::OperandParams::default(); OPERANDS];
        for (op, access) in kernel.operands() {
            let (Some(place), binding) = (places[op], assignment.binding_of[op]) else { continue };
            let base =
                assignment.spans[usize::from(binding)].as_ref().map_or(0, |span| span.bytes.start);
            operands[op] = params::OperandParams {
                strides: place.strides.map(|stride| stride as u32),
                start: (place.address - base) as u32,
                binding: binding.into(),
                scale: place.scale.factor(access.written),
                ..Default::default()
            };
        }
        Ok(Dispatch {
            kernel: kernel.clone(),
            spans: assignment.spans,
            params: [bytemuck::bytes_of(&operands), &job].concat(),
            grid: [groups.div_ceil(rows) as u32, rows as u32],
            growth,
        })
    }

    fn refusal(&self, piece: &impl Piece, excess: Excess) -> Error {
        let limits = self.limits;
        let (what, requested, limit) = match excess {
            Excess::Bytes(_, bytes) => {
                ("the binding that one head or block needs, in bytes,", bytes, limits.binding_bytes)
            }
            Excess::Work => {
                let limit = u64::from(limits.groups_per_axis).pow(2);
                ("the number of workgroups for one head or block", limit + 1, limit)
            }
            Excess::Bindings => {
                let kernels = piece.kernels(self);
                let general = kernels.iter().rfind(|kernel| piece.suits(kernel, limits));
                let others = general.map_or(0, |k| k.storage_bindings() - k.bindings.kinds.len());
                let needed = clusters(&self.spans(&piece.places())).len() + others;
                ("the number of storage buffers", needed as u64, limits.storage_bindings as u64)
            }
        };
        Error::Limit { what, requested, limit }
    }
}
