//! A validated operation: layouts in one canonical form, and beside them the memory they name.

use arrayvec::ArrayVec;

use crate::rope::Pairing;
use crate::{Buffer, DType, RopeTable, Tensor};

/// What every back end is handed. It holds no heap memory.
pub(crate) struct Call<'t, 'm> {
    pub op: Op,
    pub memory: Memory<'t, 'm>,
}

/// The memory that a launch binds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Memory<'t, 'm> {
    /// Indexed by [`Role`].
    pub tensors: [Option<&'t Tensor<'m>>; Role::ALL.len()],
    pub table: Option<&'t RopeTable>,
}

impl<'t, 'm> Memory<'t, 'm> {
    pub fn operands(&self) -> impl Iterator<Item = (Role, &'t Tensor<'m>)> + Clone {
        Role::ALL.iter().zip(&self.tensors).filter_map(|(&role, &tensor)| Some((role, tensor?)))
    }

    pub fn buffer(&self, role: Role) -> Option<&'t Buffer<'m>> {
        self.tensors[role as usize].map(Tensor::buffer)
    }
}

macro_rules! roles {
    ($($role:ident = $name:literal),* $(,)?) => {
        /// An operand's part in its operation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Role { $($role),* }

        impl Role {
            pub const ALL: &'static [Self] = &[$(Self::$role),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$role => $name),* }
            }
        }
    };
}

roles! {
    Base = "base", Src = "src", SrcNorm = "src_norm", Dst = "dst",
    Q = "q", QNorm = "q_norm", QOut = "q_out",
    K = "k", KNorm = "k_norm", KOut = "k_out", KCache = "k_cache",
    V = "v", VNorm = "v_norm", VCache = "v_cache",
    Cache = "cache", Positions = "positions", Deltas = "deltas", Rows = "rows",
}

impl Role {
    pub const fn is_written(self) -> bool {
        use Role::*;
        matches!(self, Dst | QOut | KOut | KCache | VCache | Cache)
    }
}

/// An operand's layout, with exactly four axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct View {
    pub role: Role,
    pub dtype: DType,
    pub scale: f32,
    /// Of the first element: the buffer's address plus the layout's offset.
    pub address: u64,
    /// In elements.
    pub shape: [u64; 4],
    /// In bytes; the last goes from block to block. Axes of size 1 have stride 0, except the last,
    /// which is then dense.
    pub strides: [u64; 4],
}

impl View {
    #[inline]
    pub fn new(role: Role, tensor: &Tensor<'_>) -> Self {
        let layout = tensor.layout();
        Self::with_layout(role, layout, tensor.address())
    }

    #[inline]
    pub fn with_layout(role: Role, layout: &crate::Layout, address: u64) -> Self {
        let (dtype, shape) = (layout.dtype(), layout.sizes);
        let unused = [0, 0, 0, dtype.block_bytes()];
        let strides = std::array::from_fn(|axis| match shape[axis] {
            0 | 1 => unused[axis],
            _ => layout.steps[axis],
        });
        Self { role, dtype, scale: layout.scale(), address, shape, strides }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn len(&self) -> u64 {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    /// Whether elements go from here to `other` as bits, with no conversion.
    pub fn same_encoding(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.scale == other.scale
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
pub(crate) enum Op {
    Cpy {
        src: View,
        dst: View,
    },
    /// `region` has `src`'s shape and lies in `dst`. Without `base` it works in place.
    Set {
        base: Option<View>,
        src: View,
        dst: View,
        region: View,
    },
    /// `[B2, B1, T, C]` to `[B2, B1, R, C]`, by `rows` of `[1, b2, b1, T]`.
    SetRows {
        src: View,
        rows: View,
        dst: View,
    },
    /// Every operation that has a stage.
    Heads(Heads),
}

/// Up to three lanes of heads that share their tokens, positions and rows.
#[derive(Clone, Debug)]
pub(crate) struct Heads {
    pub batches: u64,
    pub tokens: u64,
    /// A lane can be empty.
    pub lanes: ArrayVec<Lane, 3>,
    pub rotation: Option<Rotation>,
    /// `[1, 1, B, T]`, with stride 0 where the batch shares them. Present if a lane has a cache.
    pub rows: Option<View>,
    /// Set by `shift`: undo the Hadamard first, and leave tokens whose position is 0 untouched.
    pub shifts: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotation {
    /// `[1, A, B, T]`, with stride 0 where the batch shares them. `A` is 1, 3 or 4, and an axis
    /// past the last reads axis 0.
    pub positions: View,
    pub pairing: Pairing,
    pub magnitude: f64,
    /// The address of the table's steps.
    pub steps: u64,
}

/// `src` → norm → rotate → Hadamard → `out` and `cache`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    /// `[B, T, H, D]`.
    pub src: View,
    /// The norm's eps, if there is a norm.
    pub norm: Option<f32>,
    /// `[1, 1, 1, D]`.
    pub weight: Option<View>,
    pub rotates: bool,
    pub hadamard: Option<u32>,
    /// `[B, T, H, D]`; may be `src`.
    pub out: Option<View>,
    pub cache: Option<Cache>,
}

impl Lane {
    pub fn outputs(&self) -> impl Iterator<Item = &View> {
        [self.out.as_ref(), self.cache.as_ref().map(|cache| &cache.view)].into_iter().flatten()
    }

    /// Whether an element in no rotated pair reaches `output` as the bits it was.
    pub fn keeps_bits(&self, output: &View) -> bool {
        self.norm.is_none() && self.hadamard.is_none() && self.src.same_encoding(output)
    }
}

/// A destination whose rows are picked by index. It can have no slots, and then every row faults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cache {
    /// `[pages, page_size, H, D]`, or `[B, R, H, D]` if `per_batch`.
    pub view: View,
    pub per_batch: bool,
}

impl Cache {
    pub fn slots(&self) -> u64 {
        let [pages, page_size, ..] = self.view.shape;
        if self.per_batch { page_size } else { pages.saturating_mul(page_size) }
    }
}
