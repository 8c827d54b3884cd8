//! The numbers by which planner and shaders know a dispatch's operands.

pub(crate) const LANES: usize = 3;

pub(crate) const POSITIONS: usize = 0;
/// The indices of a destination.
pub(crate) const ROWS: usize = 1;
const FIRST_LANE: usize = 2;
/// The indices of a source, where those aren't the destination's.
pub(crate) const SOURCE_ROWS: usize = FIRST_LANE + LANES * LaneOperands::COUNT;
/// The caller's table of angles.
pub(crate) const COS_SIN: usize = SOURCE_ROWS + 1;
/// The plane of a cache's balance and copies.
pub(crate) const REMEDIES: usize = COS_SIN + 1;
pub(crate) const OPERANDS: usize = REMEDIES + 1;

/// A copy has the operands of the first lane.
pub(crate) const SRC: usize = LaneOperands::of(0).src;
pub(crate) const DST: usize = LaneOperands::of(0).out;

pub(crate) type PerOperand<T> = [Option<T>; OPERANDS];

/// What an operand holds, which decides the functions that a shader has for it.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    /// Values or codes, singly or in blocks.
    Elements,
    Scales {
        of: usize,
    },
    Indices,
    Positions,
}

impl Contents {
    /// For an operand of a copy, or of a pass over heads.
    pub fn in_heads(op: usize) -> Self {
        match op {
            POSITIONS => Self::Positions,
            ROWS | SOURCE_ROWS => Self::Indices,
            _ => LaneOperands::codes_of(op).map_or(Self::Elements, |of| Self::Scales { of }),
        }
    }
}

/// The numbers of one lane's operands.
pub(crate) struct LaneOperands {
    pub src: usize,
    pub out: usize,
    pub cache: usize,
    pub weight: usize,
    pub bias: usize,
}

impl LaneOperands {
    /// The scales of `src`, `out` and `cache` come this much later than they.
    pub const TO_SCALES: usize = 3;
    const COUNT: usize = 8;

    pub const fn of(lane: usize) -> Self {
        let src = FIRST_LANE + Self::COUNT * lane;
        Self { src, out: src + 1, cache: src + 2, weight: src + 6, bias: src + 7 }
    }

    /// Gives the lane that `op` belongs to. Positions, indices, angles and remedies belong to none.
    pub fn lane_of(op: usize) -> Option<usize> {
        (FIRST_LANE..SOURCE_ROWS).contains(&op).then(|| (op - FIRST_LANE) / Self::COUNT)
    }

    pub const fn outputs(&self) -> [usize; 2] {
        [self.out, self.cache]
    }

    pub const fn sides(&self) -> [usize; 3] {
        [self.src, self.out, self.cache]
    }

    pub fn all(&self) -> impl Iterator<Item = usize> + use<> {
        self.src..self.src + Self::COUNT
    }

    /// Gives the operand whose scales `op` holds.
    pub fn codes_of(op: usize) -> Option<usize> {
        let mut sides = Self::of(Self::lane_of(op)?).sides().into_iter();
        sides.find(|side| side + Self::TO_SCALES == op)
    }
}

/// Some of the operands.
#[derive(Clone, Copy, Debug)]
pub(super) struct OperandSet([bool; OPERANDS]);

impl OperandSet {
    pub fn only(op: usize) -> Self {
        Self(std::array::from_fn(|other| other == op))
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|op| self.0[op] || other.0[op]))
    }

    pub fn contains(self, op: usize) -> bool {
        self.0[op]
    }

    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..OPERANDS).filter(move |&op| self.contains(op))
    }
}
