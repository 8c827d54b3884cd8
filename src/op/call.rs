//! A validated operation: layouts in one canonical form, and beside them the memory they name.

use arrayvec::ArrayVec;

use super::{Attention, NormStyle, Operand, PositionScale, Remedies, Role};
use crate::rope::{Pairing, RopeTable};
use crate::tensor::{Buffer, Tensor};

/// What every back end is handed. It holds no heap memory.
pub(crate) struct Call<'t, 'm> {
    pub op: Op,
    pub memory: Memory<'t, 'm>,
}

/// The memory that a launch binds.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'t, 'm> {
    /// Indexed by [`Role`].
    pub tensors: [Option<&'t Tensor<'m>>; Role::ALL.len()],
    pub table: Option<&'t RopeTable>,
}

impl Default for Memory<'_, '_> {
    fn default() -> Self {
        Self { tensors: [None; Role::ALL.len()], table: None }
    }
}

impl<'t, 'm> Memory<'t, 'm> {
    pub fn operands(&self) -> impl Iterator<Item = (Role, &'t Tensor<'m>)> + Clone {
        Role::ALL.iter().zip(&self.tensors).filter_map(|(&role, &tensor)| Some((role, tensor?)))
    }

    pub fn buffer(&self, role: Role) -> Option<&'t Buffer<'m>> {
        self.tensors[role as usize].map(Tensor::buffer)
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
pub(crate) enum Op {
    Cpy {
        src: Operand,
        dst: Operand,
    },
    /// `region` has `src`'s shape and lies in `dst`. Without `base` it works in place.
    Set {
        base: Option<Operand>,
        src: Operand,
        dst: Operand,
        region: Operand,
    },
    /// `[B2, B1, T, C]` to `[B2, B1, R, C]`, by `rows` of `[1, b2, b1, T]`.
    SetRows {
        src: Operand,
        rows: Operand,
        dst: Operand,
    },
    Move(Move),
    /// Every operation that has a stage, several lanes or an operand with scales or runs.
    Heads(Heads),
    Attention(Attention),
}

impl Op {
    /// Whether the operand with this role is an output. A cache can be either.
    #[inline]
    pub fn writes(&self, role: Role) -> bool {
        match self {
            Self::Heads(op) if role == Role::Remedies => {
                op.lanes.iter().any(|lane| lane.stage_flags().writes_copies)
            }
            Self::Move(_) if role == Role::Remedies => true,
            Self::Heads(op) => op.lanes.iter().flat_map(Lane::outputs).any(|out| {
                out.role == role || out.group().is_some() && out.role.scales() == Some(role)
            }),
            Self::Attention(_) => matches!(role, Role::Out | Role::Lse | Role::Scratch),
            Self::Move(Move { scales: Some(_), .. }) if role == Role::DstScales => true,
            _ => role == Role::Dst,
        }
    }

    /// Says where [`Role::Scratch`] lies.
    pub fn place_scratch(&mut self, address: u64) {
        match self {
            Self::Attention(Attention { scratch, .. })
            | Self::Move(Move { staging: Some(scratch), .. })
            | Self::Heads(Heads { staging: Some(scratch), .. }) => *scratch = address,
            _ => {}
        }
    }
}

/// Rows of `src` to rows of `dst`, bits unchanged.
///
/// In a [pass](Op::passes), one side can have [`Role::Scratch`]. Pair `n` then has row `n` of it,
/// and that side's list only says whether the pair is skipped, as if it indexed the other side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub src: Operand,
    /// `[1, 1, 1, N]`, like `to`.
    pub from: Operand,
    pub dst: Operand,
    pub to: Operand,
    pub in_order: bool,
    /// The dynamic scales of `src` and of `dst`, which carry none themselves.
    pub scales: Option<[Operand; 2]>,
    /// The address of [`Role::Scratch`], if all rows must be read before any is written.
    pub staging: Option<u64>,
    /// `dst` with its scales, and its copies, which a last pass renews from the moved slots.
    pub renewal: Option<(Operand, Remedies)>,
}

/// Up to three lanes of heads that share their tokens, positions and rows.
#[derive(Clone, Debug)]
pub(crate) struct Heads {
    pub batches: u64,
    pub tokens: u64,
    /// A lane can be empty.
    pub lanes: ArrayVec<Lane, 3>,
    /// For a rotation or a position scale: `[1, A, B, T]`, with stride 0 where the batch shares them. `A`
    /// is 1, 3 or 4, and an axis past the last reads axis 0.
    pub positions: Option<Operand>,
    pub rotation: Option<Rotation>,
    /// The indices of every indexed operand: `[1, 1, B, T]`, or `[1, 1, B, P]` for pages, with
    /// stride 0 where the batch shares them. Those operands have equally many rows.
    pub rows: Option<Operand>,
    /// Whether `rows` can be shorter than `T`, even empty. Tokens past its end are padding.
    pub allows_fewer_rows: bool,
    /// An index that is padding too.
    pub reserved_slot: Option<u64>,
    /// Whether a token whose position is 0 is left untouched, as in a shift.
    pub shifts: bool,
    /// As in [`Move`], for a shift of listed slots.
    pub staging: Option<u64>,
}

impl Heads {
    /// One lane, with no positions and no rows yet.
    #[inline]
    pub fn of(lane: Lane) -> Self {
        let [batches, tokens, ..] = lane.src.shape;
        let mut lanes = ArrayVec::new();
        lanes.push(lane);
        Self {
            batches,
            tokens,
            lanes,
            positions: None,
            rotation: None,
            rows: None,
            allows_fewer_rows: false,
            reserved_slot: None,
            shifts: false,
            staging: None,
        }
    }

    /// The caller's table of angles.
    pub fn cos_sin(&self) -> Option<&Operand> {
        Some(&self.rotation.as_ref()?.cos_sin.as_ref()?.table)
    }

    /// The elements of `lane` that rotate.
    pub fn pairing(&self, lane: &Lane) -> Option<Pairing> {
        let pairing = self.rotation.as_ref().filter(|_| lane.rotates)?.pairing;
        Some(Pairing { offset: pairing.offset + lane.prefix, ..pairing })
    }

    /// The elements that go through `lane`.
    pub fn elements(&self, lane: &Lane) -> u64 {
        let [.., heads, head_size] = lane.src.shape;
        [self.batches, self.tokens, heads, head_size].into_iter().fold(1, u64::saturating_mul)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotation {
    pub pairing: Pairing,
    pub magnitude: f64,
    /// The address of the table's steps.
    pub steps: u64,
    /// Takes the place of the magnitude and of the steps, but for their position axes.
    pub cos_sin: Option<CosSin>,
}

/// The caller's table of angles. A position outside it reads the nearest row, and raises the row
/// fault.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CosSin {
    /// `[1, 1, N, 2 × pairs]`, cosines first. `N` is from 1 to 2³¹.
    pub table: Operand,
    pub negates_sines: bool,
}

/// One of Q, K and V on its way: `src` or its copy → `src_hadamard` → its balance undone → norm →
/// rotate → norm, if it comes after that → `position_scale` → balance → `hadamard` → `out`, `cache`
/// and a copy.
///
/// A token whose index is padding or past the end writes nothing to `cache`. If `src` is indexed,
/// its `out` becomes zero bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    /// `[B, T, H, D]`, or a cache to gather from.
    pub src: Operand,
    /// The size of the Hadamard transform that `src` was written with.
    pub src_hadamard: Option<u32>,
    /// Those that `src` was written with. A token's copy is that of the slot that its index names, or
    /// else of its own place in `src`.
    pub src_remedies: Option<Remedies>,
    /// The norm's eps, if there is a norm.
    pub norm: Option<f32>,
    pub style: NormStyle,
    /// Both `[1, 1, 1, D]`.
    pub weight: Option<Operand>,
    pub bias: Option<Operand>,
    pub rotates: bool,
    /// How much later than the rotation's own offset its pairs start.
    pub prefix: u32,
    pub position_scale: Option<PositionScale>,
    /// Where there is also `src_hadamard`, the two are equal.
    pub hadamard: Option<u32>,
    /// What this and `src_remedies` both have is the same.
    pub remedies: Option<Remedies>,
    /// `[B, T, H, D]`, direct; may be `src`.
    pub out: Option<Operand>,
    /// Indexed, and may then be `src`; or the direct, second output of Q.
    pub cache: Option<Operand>,
}

impl Lane {
    /// A lane with no stages and no outputs yet.
    #[inline]
    pub fn of(src: Operand) -> Self {
        let (src_hadamard, norm, style, weight, bias, position_scale, hadamard, out, cache) =
            Default::default();
        Self {
            src,
            src_hadamard,
            src_remedies: None,
            norm,
            style,
            weight,
            bias,
            rotates: false,
            prefix: 0,
            position_scale,
            hadamard,
            remedies: None,
            out,
            cache,
        }
    }

    /// Whether a head's elements depend on each other, Hadamard runs and blocks aside.
    pub fn needs_whole_heads(&self) -> bool {
        let is_grouped = |side: &Operand| side.group().is_some() || side.run > 1;
        let has_stage = self.rotates || self.norm.is_some() || self.has_remedies();
        has_stage || self.outputs().chain([&self.src]).any(is_grouped)
    }

    pub fn has_remedies(&self) -> bool {
        self.src_remedies.is_some() || self.remedies.is_some()
    }

    /// The remedies of both its sides together.
    pub fn all_remedies(&self) -> Option<Remedies> {
        let (read, written) = (self.src_remedies, self.remedies);
        let (a, b) = (written.or(read)?, read.or(written)?);
        Some(Remedies { balance: a.balance.or(b.balance), copies: a.copies.or(b.copies), ..a })
    }

    /// The same lane for the heads from `first` on, but for its operands.
    pub fn of_heads(self, first: u64) -> Self {
        let [src_remedies, remedies] =
            [self.src_remedies, self.remedies].map(|side| Some(side?.of_heads(first)));
        Self { src_remedies, remedies, ..self }
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Operand> {
        self.out.iter().chain(&self.cache)
    }

    /// The size of the Hadamard transform, on whichever side it is.
    pub fn hadamard_size(&self) -> Option<u32> {
        self.hadamard.or(self.src_hadamard)
    }

    /// Whether an element in no rotated pair reaches `output` as the bits it was. A block is always
    /// encoded again, so a lane that only moves blocks carries them as opaque elements.
    pub fn keeps_bits(&self, output: &Operand) -> bool {
        let is_untouched =
            self.norm.is_none() && self.hadamard_size().is_none() && self.position_scale.is_none();
        let is_alike = self.src.same_encoding(output) && !output.dtype.is_block();
        is_untouched && is_alike && !self.has_remedies()
    }
}
