//! What a native kernel is handed. `kernels/common/launch.h` explains each field, and a test
//! compiles that header against the offsets here.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use super::attention::args::{ATTENTION_THREADS, AttentionArgs, AttentionSpec, TensorCoreSpec};
use crate::DType;
use crate::plan::{Divisor, MAX_AXES};

pub const COPY_THREADS: u32 = 128;
pub const HEADS_THREADS: u32 = 128;
pub const STRIDED_THREADS: u32 = 256;
pub const TRANSPOSE_THREADS: u32 = 256;
pub const TRANSPOSE_TILE: u32 = 64;

/// The dtype of an operand that a call doesn't have. The others are [`DType`]'s discriminants.
pub const ABSENT: u32 = DType::ALL.len() as u32;

/// The values of [`LaneSpec::partner`].
pub const UNROTATED: u32 = 0;
pub const ADJACENT: u32 = 1;
pub const OWN: u32 = 2;
pub const SHUFFLED: u32 = 3;
pub const SHARED: u32 = 4;

/// The bits of [`Coding::rule`].
pub const DIVIDES: u32 = 1;
pub const POWERS_OF_TWO: u32 = 2;
pub const BY_WAY_OF_F16: u32 = 4;
pub const BY_WAY_OF_BF16: u32 = 8;

/// The bits of [`LaneSpec::style`].
pub const CENTRES: u32 = 1;
pub const NORMS_LATE: u32 = 2;
pub const OFFSETS_WEIGHT: u32 = 4;
pub const SCALES_BY_POSITION: u32 = 8;
pub const UNBALANCES: u32 = 16;
pub const BALANCES: u32 = 32;
pub const READS_COPIES: u32 = 64;
pub const WRITES_COPIES: u32 = 128;
pub const CLAIMS_LINES: u32 = 256;

macro_rules! mirrored {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// Each struct's name and size, and its fields' names and offsets.
        #[cfg(all(test, feature = "cuda"))]
        pub const MIRRORED: &[(&str, usize, &[(&str, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field))),*],
        )),*];
    };
}
pub(super) use mirrored;

mirrored! {
    struct Axis { size: u64, stride: u64, multiplier: u32, shift: u32 }

    struct WalkArgs {
        address: u64, outer_stride: u64, inner_count: u64, inner: [Axis; MAX_AXES - 1],
    }

    struct Rows { count: u64, stride: u64, page_gap: u64, page_size: Divisor, padding: u32 }

    struct Output { dtype: u32, dense: u32, team: u32, word: u32, keeps_bits: u32 }

    struct CopySpec {
        src: u32, dst: Output, src_index: u32, dst_index: u32, in_order: u32,
        width: u32, chunks: u32, piecemeal: u32, general: u32,
    }

    struct Side {
        walk: WalkArgs, index: WalkArgs, turn_stride: u64, rows: Rows, factor: f32, padding: u32,
    }

    struct CopyArgs { chunks: u64, turns: u64, fault: u64, wide: u64, src: Side, dst: Side }

    struct TransposeSpec { src: u32, dst: u32, width: u32 }

    struct TransposeArgs {
        src: WalkArgs, dst: WalkArgs,
        rows: u64, columns: u64, src_row_stride: u64, dst_column_stride: u64,
        row_tiles: Divisor, column_tiles: Divisor, src_scale: f32, dst_reciprocal: f32,
    }

    struct Coding { run: u32, scales: u32, group: u32, rule: u32 }

    struct LaneSpec {
        src: u32, src_word: u32, weight: u32, bias: u32, out: Output, cache: Output,
        codings: [Coding; 3], norm: u32, style: u32, hadamard: u32, hadamard_first: u32, hadamard_last: u32,
        gathers: u32, scatters: u32, partner: u32, offset: u32,
        head_size: u32, width: u32, chunks: u32, parts: u32, abreast: u32, busy_threads: u32,
    }

    struct HeadsSpec {
        lanes: [LaneSpec; 3], rows: u32, screens_rows: u32, shifts: u32,
        cos_sin: u32, dense_cos_sin: u32, sections: u32, pairs: u32,
    }

    struct OperandArgs {
        address: u64, batch: u64, token: u64, head: u64, element: u64, factor: f32, padding: u32,
    }

    struct LaneArgs {
        src: OperandArgs, out: OperandArgs, cache: OperandArgs, rows: Rows,
        weight: u64, weight_stride: u64, head_size: u64,
        teams: Divisor, pieces: Divisor, team_size: Divisor,
        heads: u32, first_group: u32, eps: f32, offset: u32, padding: u32,
    }

    struct ScalesArgs {
        address: u64, batch: u64, token: u64, head: u64, group: u64, row: u64, page_gap: u64,
        range: f32, inverse_range: f32, least_peak: f32, least_scale: f32,
    }

    struct RemedyArgs {
        balance: u64, header: u64, lines: u64, pitch: u64, entries: Divisor, head_size: u32,
    }

    struct LaneExtras {
        scales: [ScalesArgs; 2], remedies: RemedyArgs, bias: u64, bias_stride: u64,
        weight_offset: f32, beta: f32, period: u32, shift: u32,
    }

    struct CosSinArgs { address: u64, row: u64, element: u64, last_row: u32, sine_sign: f32 }

    struct Extras { lanes: [LaneExtras; 3], cos_sin: CosSinArgs, listed: u64, reserved_row: u64 }

    struct Indices { address: u64, batch: u64, token: u64 }

    struct HeadsArgs {
        positions: Indices, rows: Indices, axis_offsets: [u64; 3],
        steps: u64, fault: u64,
        batch_tokens: Divisor, tile_groups: Divisor, sharers: Divisor,
        tile_tokens: Divisor, tokens: u32,
        magnitude: f32, pairs: u32, adjacent: u32,
        lanes: [LaneArgs; 3], extras: Extras,
    }
}

impl Coding {
    pub const PLAIN: Self = Self { run: 1, scales: ABSENT, group: 0, rule: 0 };

    /// Whether the kernel applies the scale itself, and not the codec.
    pub fn is_scaled(&self) -> bool {
        self.scales != ABSENT || self.rule != 0
    }
}

impl HeadsSpec {
    /// Whether the kernel reads [`HeadsArgs::extras`].
    pub fn has_extras(&self) -> bool {
        let has_own = |lane: &LaneSpec| {
            lane.bias != ABSENT || lane.style != 0 || lane.codings.iter().any(Coding::is_scaled)
        };
        let mut lanes = self.lanes.iter().filter(|lane| lane.src != ABSENT);
        self.screens_rows != 0 || self.cos_sin != ABSENT || lanes.any(has_own)
    }
}

/// One variant of one family: all that is fixed when it is compiled.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Copy(CopySpec),
    Transpose(TransposeSpec),
    Heads(HeadsSpec),
    Strided(HeadsSpec),
    PortableAttention(AttentionSpec),
    TensorAttention(TensorCoreSpec),
    MergeAttention(AttentionSpec),
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a launch must not allocate")]
pub enum Args {
    Copy(CopyArgs),
    Transpose(TransposeArgs),
    Heads(HeadsArgs),
    Attention(AttentionArgs),
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// Of the kernel's family.
    pub args: Args,
    /// Positive, and below 2³¹.
    pub groups: u32,
}

impl Args {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Copy(args) => bytemuck::bytes_of(args),
            Self::Transpose(args) => bytemuck::bytes_of(args),
            Self::Heads(args) => bytemuck::bytes_of(args),
            Self::Attention(args) => bytemuck::bytes_of(args),
        }
    }
}

impl Kernel {
    pub fn family(&self) -> &'static str {
        match self {
            Self::Copy(_) => "copy",
            Self::Transpose(_) => "transpose",
            Self::Heads(_) => "heads",
            Self::Strided(_) => "strided",
            Self::PortableAttention(_) => "portable_attention",
            Self::TensorAttention(_) => "tensor_attention",
            Self::MergeAttention(_) => "merge_attention",
        }
    }

    /// Whether it is the slow kernel that suits every layout.
    pub fn is_general(&self) -> bool {
        match self {
            Self::Copy(spec) => spec.general != 0,
            Self::PortableAttention(spec) => spec.k.dense & spec.v.dense == 0,
            _ => matches!(self, Self::Strided(_)),
        }
    }

    pub fn spec_words(&self) -> &[u32] {
        bytemuck::cast_slice(match self {
            Self::Copy(spec) => bytemuck::bytes_of(spec),
            Self::Transpose(spec) => bytemuck::bytes_of(spec),
            Self::Heads(spec) | Self::Strided(spec) => bytemuck::bytes_of(spec),
            Self::PortableAttention(spec) | Self::MergeAttention(spec) => bytemuck::bytes_of(spec),
            Self::TensorAttention(spec) => bytemuck::bytes_of(spec),
        })
    }

    /// Threads in a group.
    pub fn threads(&self) -> u32 {
        match self {
            Self::Copy(_) => COPY_THREADS,
            Self::Transpose(_) => TRANSPOSE_THREADS,
            Self::Heads(_) => HEADS_THREADS,
            Self::Strided(_) => STRIDED_THREADS,
            Self::PortableAttention(_) | Self::MergeAttention(_) => ATTENTION_THREADS,
            Self::TensorAttention(spec) => spec.threads(),
        }
    }

    /// Bytes of shared memory that a group needs, with sub-groups of `subgroup` threads.
    pub fn shared_bytes(&self, subgroup: u32) -> u32 {
        // A thread's quarter of the largest block, rounded up.
        let pool = |output: Output| if output.team == 0 { 0 } else { 9 };
        let a_thread = match self {
            Self::Transpose(_) => return TRANSPOSE_TILE * (TRANSPOSE_TILE + 1) * 4,
            Self::PortableAttention(spec) => return spec.portable_shared_bytes(),
            Self::TensorAttention(spec) => return spec.shared_bytes(),
            Self::MergeAttention(spec) => return spec.merge_shared_bytes(),
            Self::Copy(spec) => spec.chunks * pool(spec.dst),
            Self::Strided(_) => 8 * 4,
            Self::Heads(spec) => spec.lanes.iter().fold(0, |most, lane| {
                let exchanges = lane.partner == SHARED || lane.hadamard > lane.width * subgroup;
                let folds = lane.norm != 0 || lane.codings[1..].iter().any(|out| out.group != 0);
                let exchange = 4 * if exchanges { lane.width } else { folds.into() };
                most.max(lane.chunks * exchange.max(pool(lane.out)).max(pool(lane.cache)))
            }),
        };
        a_thread * self.threads()
    }
}

/// Every call looks its kernel up, and whole words are quicker to compare than fields.
impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        discriminant(self) == discriminant(other) && self.spec_words() == other.spec_words()
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.spec_words().hash(state);
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |code: u32| DType::ALL.get(code as usize).map_or("absent", |dtype| dtype.name());
        write!(f, "{}", self.family())?;
        match self {
            Self::Copy(CopySpec { src, dst, width, .. }) => {
                write!(f, " width={width} {}->{}", name(*src), name(dst.dtype))
            }
            Self::Transpose(TransposeSpec { src, dst, width }) => {
                write!(f, " width={width} {}->{}", name(*src), name(*dst))
            }
            Self::PortableAttention(AttentionSpec { k, v, .. }) => {
                write!(f, " k={} v={} dense={}", name(k.dtype), name(v.dtype), k.dense & v.dense)
            }
            Self::TensorAttention(spec) => {
                let TensorCoreSpec {
                    attention: AttentionSpec { k, v, .. },
                    heads,
                    teams,
                    stages,
                    ..
                } = spec;
                write!(
                    f,
                    " k={} v={} queries={}",
                    name(k.dtype),
                    name(v.dtype),
                    spec.slice_width()
                )?;
                write!(
                    f,
                    " heads={heads} teams={teams} stages={stages} width={}",
                    spec.planes[0].width
                )
            }
            Self::MergeAttention(_) => Ok(()),
            Self::Heads(spec) | Self::Strided(spec) => {
                spec.lanes.iter().filter(|lane| lane.src != ABSENT).try_for_each(|lane| {
                    let partners = ["none", "adjacent", "own", "shuffled", "shared"];
                    let LaneSpec { width, chunks, parts, abreast, partner, .. } = *lane;
                    let partner = partners[partner as usize];
                    write!(f, " width={width} chunks={chunks} partner={partner}")?;
                    write!(f, " parts={parts} abreast={abreast}")
                })
            }
        }
    }
}
