//! What preparing an operation fixes.

use super::{Addressing, Call, Move, Op, Operand, Role, StageFlags};
use crate::error::{Error, Result};
use crate::format::{DType, Quantiser};
use crate::tensor::Tensor;

/// Calls with one signature can run on the same compiled kernels. They may differ in sizes,
/// offsets, strides, buffers, eps, `Rope` table, and scales unless that changes whether bits are
/// converted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Signature {
    dtypes: [Option<DType>; Role::ALL.len()],
    shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Cpy {
        converts: bool,
    },
    Set,
    SetRows,
    Move {
        by_pages: bool,
        in_order: bool,
        moves_scales: bool,
        /// The encoding and the head size of a cache whose copies are renewed.
        renews: Option<(Encoding, u64)>,
    },
    Heads {
        lanes: [Option<LaneShape>; 3],
        allows_fewer_rows: bool,
        reserves_slot: bool,
        is_staged: bool,
    },
    Attention {
        caches: [(Encoding, u64, Option<u32>); 2],
        caps_scores: bool,
        remedies: [bool; 2],
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct LaneShape {
    stages: StageFlags,
    sides: [Option<Encoding>; 3],
    keeps_bits: bool,
    /// Fixed only where a stage needs the whole head.
    head_size: Option<u64>,
}

/// What an operand's scales and runs fix, beside their dtypes.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Encoding {
    run: u16,
    group: u16,
    divides: bool,
    powers_of_two: bool,
    rounds_to: Option<DType>,
}

impl Encoding {
    #[inline]
    fn of(side: &Operand) -> Self {
        let Quantiser { divides, powers_of_two, rounds_to, .. } = side.quantiser;
        let (run, group) = (side.run as u16, side.group().unwrap_or(0) as u16);
        Self { run, group, divides, powers_of_two, rounds_to }
    }
}

impl Signature {
    #[inline]
    pub fn of(call: &Call<'_, '_>) -> Self {
        let shape = match &call.op {
            Op::Cpy { src, dst } => Shape::Cpy { converts: !src.same_encoding(dst) },
            Op::Set { .. } => Shape::Set,
            Op::SetRows { .. } => Shape::SetRows,
            Op::Move(Move { src, in_order, scales, renewal, .. }) => Shape::Move {
                by_pages: src.addressing == Addressing::Pages,
                in_order: *in_order,
                moves_scales: scales.is_some(),
                renews: renewal.as_ref().map(|(dst, _)| (Encoding::of(dst), dst.shape[3])),
            },
            Op::Attention(op) => Shape::Attention {
                caches: [(&op.k, op.key_hadamard), (&op.v, op.value_hadamard)]
                    .map(|(cache, hadamard)| (Encoding::of(cache), cache.shape[3], hadamard)),
                caps_scores: op.soft_cap.is_some(),
                remedies: [op.balance().is_some(), op.copies().is_some()],
            },
            Op::Heads(heads) => Shape::Heads {
                allows_fewer_rows: heads.allows_fewer_rows,
                reserves_slot: heads.reserved_slot.is_some(),
                is_staged: heads.staging.is_some(),
                lanes: std::array::from_fn(|index| {
                    heads.lanes.get(index).map(|lane| LaneShape {
                        stages: lane.stage_flags(),
                        sides: [Some(&lane.src), lane.out.as_ref(), lane.cache.as_ref()]
                            .map(|side| side.map(Encoding::of)),
                        keeps_bits: lane.outputs().any(|output| lane.keeps_bits(output)),
                        head_size: lane.needs_whole_heads().then_some(lane.src.shape[3]),
                    })
                }),
            },
        };
        let dtypes = std::array::from_fn(|role| call.memory.tensors[role].map(Tensor::dtype));
        Self { dtypes, shape }
    }

    /// Refuses a call with another signature, and names the difference.
    pub fn admit(&self, call: &Call<'_, '_>) -> Result<()> {
        let other = Self::of(call);
        if *self == other {
            return Ok(());
        }
        let name = |dtype: Option<DType>| dtype.map_or("absent", DType::name);
        let mut operands = Role::ALL.iter().zip(self.dtypes).zip(other.dtypes);
        let difference = match operands.find(|((_, prepared), given)| prepared != given) {
            Some(((role, prepared), given)) => {
                format!("`{}`, which is {} and was {}", role.name(), name(given), name(prepared))
            }
            None if matches!((self.shape, other.shape), (Shape::Cpy { .. }, Shape::Cpy { .. })) => {
                "whether `src` and `dst` have one scale".to_owned()
            }
            None => "its kind, its stages, its head size, its scaling or whether scales are equal"
                .to_owned(),
        };
        Err(Error::NotPrepared { difference })
    }
}
