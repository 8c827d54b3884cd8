//! How wide the loads and stores of an operand can be.

use crate::op::Operand;
use crate::{DType, Quantiser};

/// How a kernel reads or writes one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub dtype: DType,
    /// Elements in a vector.
    pub width: u32,
    pub written: bool,
    /// Whether a vector, a block that is read, or the blocks that a workgroup writes, fill whole words.
    pub packed: bool,
    /// Whether a vector that isn't packed still has a word's worth of adjacent bytes, or more.
    pub is_dense: bool,
    /// Bytes in each load or store: 4, 8 or 16.
    pub unit: u32,
    /// The adjacent elements between two strides of the last axis.
    pub run: u32,
    pub scaling: Option<Scaling>,
}

/// What lies between an operand's codes and their values, where that is more than one product with
/// a constant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Scaling {
    /// The elements that share a dynamic scale.
    pub group: Option<u32>,
    pub divides: bool,
    pub powers_of_two: bool,
    pub rounds_to: Option<DType>,
}

impl Scaling {
    pub fn of(operand: &Operand, written: bool) -> Option<Self> {
        let Quantiser { divides, powers_of_two, rounds_to, .. } =
            if written { operand.quantiser } else { Quantiser::new() };
        let applies = operand.scales.is_some() || divides || rounds_to.is_some();
        let scaling = Self { group: operand.group(), divides, powers_of_two, rounds_to };
        (applies && operand.dtype.takes_scale()).then_some(scaling)
    }
}

impl Access {
    /// Goes element by element, which suits any layout.
    pub fn scalar(dtype: DType, width: u32, written: bool) -> Self {
        Self {
            dtype,
            width,
            written,
            packed: false,
            is_dense: false,
            unit: 4,
            run: 1,
            scaling: None,
        }
    }

    /// Gives the access to the same operand that suits any layout.
    pub fn general(self) -> Self {
        Self { width: 1, packed: false, is_dense: false, unit: 4, ..self }
    }

    /// Gives the widest access to dynamic scales that are written. Its vector is as many as share
    /// a word, and the last of a head can be shorter.
    pub fn storing_scales(scales: &Operand) -> Self {
        let Operand { dtype, address, shape: [.., count], strides: [a, b, c, step], .. } = *scales;
        let most = if step == 1 { count.next_power_of_two().min(4) } else { 1 };
        let width = 1 << (address | a | b | c | most).trailing_zeros();
        Self { packed: width == 4 && count.is_multiple_of(4), ..Self::scalar(dtype, width, true) }
    }

    /// Gives the widest access to rows of `run` adjacent elements, or a multiple of that, whose
    /// addresses have no bits set but those of `address_bits`.
    pub fn widest(dtype: DType, width: u32, written: bool, run: u64, address_bits: u64) -> Self {
        let scalar = Self::scalar(dtype, width, written);
        if dtype.is_block() {
            // Blocks are read one by one, and written end to end.
            let together = if written { dtype.bytes(run) } else { dtype.block_bytes() };
            let packed = (address_bits | together).is_multiple_of(4);
            return Self { packed, ..scalar };
        }
        // A vector's address is a sum of such addresses and of whole vectors. The lowest bit that is
        // set in any of them is the largest power of two that divides them all.
        let unit = 1 << (address_bits | dtype.bytes(width.into())).trailing_zeros();
        match run.is_multiple_of(width.into()) && dtype.bytes(width.into()) >= 4 {
            true if unit >= 4 => Self { packed: true, unit, ..scalar },
            is_dense => Self { is_dense, ..scalar },
        }
    }

    /// Says whether this access works on an operand whose widest is `widest`.
    pub fn suits(&self, widest: &Self) -> bool {
        let is_aligned = !self.packed || widest.packed && self.unit <= widest.unit;
        let is_dense = !self.is_dense || widest.is_dense || widest.packed;
        self.dtype == widest.dtype && self.width <= widest.width && is_aligned && is_dense
    }

    /// Says whether it reads a cache of single elements one by one, which is slow.
    pub fn is_scalar(&self) -> bool {
        !self.packed && !self.dtype.is_block()
    }

    pub fn group(&self) -> Option<u32> {
        self.scaling?.group
    }

    pub fn encodes_blocks(&self) -> bool {
        self.written && self.dtype.is_block()
    }

    pub fn needs_atomics(&self) -> bool {
        self.written && !self.packed && self.dtype.alignment() < 4
    }
}
