//! What is fixed when a kernel is compiled.

use std::fmt;

use super::attention::{self, K, OUT, V};
use super::bindings::Bindings;
use super::{
    Access, COS_SIN, Contents, HeadsShape, LANES, LaneOperands, LaneShape, PerOperand, ROWS,
    SOURCE_ROWS, Sharing, SplitShape,
};
use crate::op::Role;

pub(crate) const PARAMS_BINDING: u32 = 0;
pub(crate) const TABLE_BINDING: u32 = 1;
pub(crate) const FAULT_BINDING: u32 = 2;
pub(crate) const FIRST_OPERAND_BINDING: u32 = 3;

/// A run of 32 values for each of these threads holds the longest Hadamard transform. Workgroup
/// memory limits how many threads a core runs, and the smallest groups waste the least of it.
const TILE_THREADS: u32 = 32;
/// A head that would give each of them more vectors than this gets twice the threads. NVIDIA's
/// driver loses the device over a kernel whose threads hold 16 KiB.
const MOST_VECTORS: u32 = 128;
pub(crate) const THREADS: u32 = 128;
/// Most threads wait while a few compute the scales.
const SCALING_THREADS: u32 = 64;
const ROUNDS: u32 = 64;
/// Neighbouring threads that store neighbouring words of a transposed cache.
pub(crate) const STRIP: u32 = 16;
/// Threads along the source's dense axis and along the destination's.
pub(crate) const TRANSPOSE_TILE: [u32; 2] = [16, 8];
/// Consecutive threads along the source's dense axis.
pub(crate) const TRANSPOSE_PATCH: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub family: Family,
    pub accesses: PerOperand<Access>,
    pub bindings: Bindings,
    /// Whether it takes the number of tokens from its grid, and not from its parameters.
    pub is_counted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "a kernel's operands take more than any family")]
pub(crate) enum Family {
    Copy {
        verbatim: bool,
    },
    Transpose {
        verbatim: bool,
    },
    Heads(HeadsShape),
    /// The two kernels of attention.
    Split(SplitShape),
    Merge(Sharing),
}

/// How the table of steps is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Table {
    Storage,
    /// Slower where threads read different entries, but it leaves a storage binding free.
    Uniform {
        entries: u32,
    },
}

impl Kernel {
    /// Gives a kernel with a binding for each of the operands' `roles`. If it writes only scratch
    /// memory, the others can then overlap in any way.
    pub(super) fn with_own_bindings(
        family: Family,
        accesses: PerOperand<Access>,
        roles: &PerOperand<Role>,
    ) -> Self {
        Self { family, accesses, bindings: Bindings::by_role(&accesses, roles), is_counted: false }
    }

    /// Says whether its accesses work on operands whose widest are `widest`.
    pub(super) fn suits_accesses(&self, widest: &PerOperand<Access>) -> bool {
        self.operands().all(|(op, access)| widest[op].is_some_and(|widest| access.suits(&widest)))
    }

    pub fn contents(&self, op: usize) -> Contents {
        match self.family {
            Family::Split(_) | Family::Merge(_) => attention::contents(op),
            _ => Contents::in_heads(op),
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = (usize, &Access)> {
        self.accesses.iter().enumerate().filter_map(|(op, access)| Some((op, access.as_ref()?)))
    }

    pub fn table(&self) -> Option<Table> {
        match &self.family {
            Family::Heads(shape) => shape.table,
            _ => None,
        }
    }

    /// Says whether it picks rows by indices or positions, and so can raise the row fault.
    pub fn has_indices(&self) -> bool {
        match self.family {
            Family::Split(_) => true,
            Family::Merge(_) => false,
            _ => [ROWS, SOURCE_ROWS, COS_SIN].iter().any(|&op| self.accesses[op].is_some()),
        }
    }

    /// Says whether output `op` is indexed, so that several tokens can write the same bytes.
    pub fn is_scattered(&self, op: usize) -> bool {
        let Family::Heads(shape) = &self.family else { return self.has_indices() };
        let lane = LaneOperands::lane_of(op).filter(|&lane| op == LaneOperands::of(lane).cache);
        lane.and_then(|lane| shape.lanes[lane]).is_some_and(|lane| lane.scatters)
    }

    /// Says whether a source is indexed.
    pub fn gathers(&self) -> bool {
        let gathers = |lane: &LaneShape| lane.source_rows.is_some();
        matches!(&self.family, Family::Heads(shape) if shape.lanes.iter().flatten().any(gathers))
    }

    /// Says whether it is the slow kernel that suits every layout.
    pub fn is_general(&self) -> bool {
        match self.family {
            Family::Split(_) => {
                [K, V].iter().any(|&op| self.accesses[op].is_some_and(|a| a.is_scalar()))
            }
            _ => self.is_routed(),
        }
    }

    /// Says whether each dispatch tells it which binding an operand is in.
    pub fn is_routed(&self) -> bool {
        self.bindings.of.is_none()
    }

    pub fn storage_bindings(&self) -> usize {
        let table = self.table() == Some(Table::Storage);
        self.bindings.kinds.len() + usize::from(table) + usize::from(self.has_indices())
    }

    pub fn uses_tile(&self) -> bool {
        match &self.family {
            Family::Heads(shape) => shape.lanes.iter().flatten().any(|lane| lane.uses_tile),
            _ => self.operands().any(|(_, access)| access.encodes_blocks()),
        }
    }

    /// Gives the number of passes in which threads get their runs from the tile. A Hadamard transform
    /// needs all the runs at once.
    pub fn tile_passes(&self) -> u32 {
        let transforms = |lane: &LaneShape| lane.stages.hadamard_size.is_some();
        match &self.family {
            Family::Heads(shape) if shape.lanes.iter().flatten().any(transforms) => 1,
            _ => 2,
        }
    }

    /// Says whether an output has dynamic scales.
    fn finds_scales(&self) -> bool {
        self.operands().any(|(_, access)| access.written && access.group().is_some())
    }

    /// Gives the times that its grid goes through the lanes. Scaled caches in one binding can share
    /// memory sectors, which are then done with while the GPU still holds them.
    pub fn rounds(&self) -> u32 {
        let (Family::Heads(shape), Some(bindings)) = (&self.family, self.bindings.of) else {
            return 1;
        };
        let [keys, values] = [0, 1]
            .map(|lane| LaneOperands::of(lane).cache)
            .map(|cache| self.accesses[cache].map(|_| bindings[cache]));
        let share = keys.is_some() && keys == values;
        if shape.is_deep && share && self.finds_scales() { ROUNDS } else { 1 }
    }

    pub fn threads(&self) -> u32 {
        let is_long = |lane: &LaneShape| lane.head_size / lane.width > TILE_THREADS * MOST_VECTORS;
        match self.family {
            Family::Transpose { .. } => TRANSPOSE_TILE[0] * TRANSPOSE_TILE[1],
            Family::Heads(ref shape)
                if self.uses_tile() && shape.lanes.iter().flatten().any(is_long) =>
            {
                2 * TILE_THREADS
            }
            _ if self.uses_tile() => TILE_THREADS,
            _ if self.finds_scales() => SCALING_THREADS,
            _ => THREADS,
        }
    }
}

/// Names the family, each lane's vector width and dtypes, and whatever makes the kernel slow or fast.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lane = |ops: LaneOperands| ops.sides().to_vec();
        let lanes = || Vec::from_iter((0..LANES).map(LaneOperands::of).map(lane));
        let (name, paths) = match self.family {
            Family::Copy { .. } => ("copy", lanes()),
            Family::Transpose { .. } => ("transpose", lanes()),
            Family::Heads(_) => ("heads", lanes()),
            Family::Split(_) => ("attention", vec![vec![K], vec![V]]),
            Family::Merge(_) => ("merge", vec![vec![OUT]]),
        };
        f.write_str(name)?;
        for path in paths {
            let mut accesses = path.into_iter().filter_map(|op| self.accesses[op]);
            let Some(first) = accesses.next() else { continue };
            write!(f, " x{} {}", first.width, first.dtype)?;
            accesses.try_for_each(|output| write!(f, ">{}", output.dtype))?;
        }
        let traits = [
            (matches!(&self.family, Family::Heads(shape) if shape.is_deep), " deep"),
            (self.gathers(), " gather"),
            (matches!(&self.family, Family::Heads(shape) if shape.in_order), " in-order"),
            (self.operands().any(|(_, access)| access.scaling.is_some()), " scaled"),
            (self.uses_tile(), " tiled"),
            (self.operands().any(|(_, access)| access.needs_atomics()), " atomic"),
            (matches!(self.table(), Some(Table::Uniform { .. })), " uniform-table"),
            (self.is_general(), " general"),
            (self.is_counted, " counted"),
        ];
        traits.iter().filter(|(has, _)| *has).try_for_each(|(_, name)| f.write_str(name))
    }
}
