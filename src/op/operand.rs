//! The one description of an operand, for sources and outputs alike: where its elements lie, what
//! they are multiplied by, and how a token finds its row.

use super::Role;
use crate::format::{DType, Quantiser};
use crate::tensor::{Layout, Tensor};

/// A tensor as an operation sees it, with exactly four axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operand {
    pub role: Role,
    pub dtype: DType,
    pub scale: Scale,
    pub addressing: Addressing,
    /// The first element's: the buffer's address plus the layout's offset.
    pub address: u64,
    /// In elements.
    pub shape: [u64; 4],
    /// In bytes; the last goes from block to block, or from run to run. Axes of size 1 have stride
    /// 0, except the last, which is then dense.
    pub strides: [u64; 4],
    /// The adjacent elements in each run of the last axis, a power of two; usually 1.
    pub run: u32,
    /// They multiply `scale`.
    pub scales: Option<Scales>,
    /// For writing. It has `powers_of_two` wherever the scales are `u8`.
    pub quantiser: Quantiser,
}

/// Where an operand's scales lie. [`Operand::scales_view`] gives them as an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scales {
    pub dtype: DType,
    /// The elements that share a dynamic scale. It is 0 for static ones, which are only read, and
    /// have a stride only from head to head.
    pub group: u32,
    pub address: u64,
    pub strides: [u64; 4],
}

/// What a stored element is multiplied by to give its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scale {
    /// The dtype has no scale, or keeps it in its blocks.
    None,
    Constant(f32),
}

impl Scale {
    pub fn value(self) -> f32 {
        match self {
            Self::None => 1.0,
            Self::Constant(scale) => scale,
        }
    }

    /// What a kernel multiplies by, when it reads an element or when it writes one.
    pub fn factor(self, is_written: bool) -> f32 {
        if is_written { 1.0 / self.value() } else { self.value() }
    }
}

/// How a token finds its row. An indexed source is a gather, and an indexed output a scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Addressing {
    /// The token's own coordinates are its row's.
    Direct,
    /// The token's index replaces its coordinate on this axis.
    Rows { axis: u8 },
    /// In `[pages, page_size, H, D]`, index `n` is entry `n mod page_size` of page `n / page_size`.
    /// A flat cache is one page.
    Slots,
    /// In `[pages, page_size, H, D]`, the index is a page, which `page_size` tokens in a row share.
    Pages,
}

/// What an index picks from. Row `n` is `n × stride + n / page_size × page_gap` bytes past row 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rows {
    /// There can be none, and then every index but padding is past the end.
    pub count: u64,
    pub stride: u64,
    pub page_size: u64,
    /// Modulo 2⁶⁴, since head-major pages interleave their rows. It is 0 for evenly spaced rows.
    pub page_gap: u64,
}

impl Operand {
    #[inline]
    pub fn new(role: Role, tensor: &Tensor<'_>) -> Self {
        Self::with_layout(role, tensor.layout(), tensor.address())
    }

    /// With its scales and its quantiser. Its heads are within the limit, if it has groups or runs.
    pub fn with_scales(role: Role, tensor: &Tensor<'_>) -> Self {
        let mut operand = Self { quantiser: tensor.quantiser(), ..Self::new(role, tensor) };
        if let Some((scales, scaling)) = tensor.scales().zip(tensor.scaling.as_ref()) {
            let Self { dtype, address, shape, mut strides, .. } = Self::new(role, scales);
            if scaling.group.is_none() {
                strides = [0, 0, if shape[3] > 1 { strides[3] } else { 0 }, dtype.block_bytes()];
            }
            let group = scaling.group.unwrap_or(0) as u32;
            operand.scales = Some(Scales { dtype, group, address, strides });
            operand.quantiser.powers_of_two |= dtype == DType::U8;
        }
        operand
    }

    #[inline]
    pub fn with_layout(role: Role, layout: &Layout, address: u64) -> Self {
        let (dtype, shape) = (layout.dtype(), layout.sizes);
        let scale = if dtype.takes_scale() { Scale::Constant(layout.scale()) } else { Scale::None };
        Self {
            role,
            dtype,
            scale,
            addressing: Addressing::Direct,
            address,
            shape,
            strides: used_strides(dtype, shape, layout.steps),
            run: layout.run() as u32,
            scales: None,
            quantiser: Quantiser::new(),
        }
    }

    /// The same codes, with only their constant scale.
    pub fn codes(&self) -> Self {
        Self { scales: None, quantiser: Quantiser::new(), ..*self }
    }

    /// Its scales as a plain operand. Dynamic ones are addressed as it is, and static ones are
    /// `[1, 1, H, 1]`.
    pub fn scales_view(&self) -> Option<Self> {
        let (Scales { dtype, group, address, strides }, [a, b, heads, width]) =
            (self.scales?, self.shape);
        let (shape, addressing) = match group {
            0 => ([1, 1, heads, 1], Addressing::Direct),
            _ => ([a, b, heads, width / u64::from(group)], self.addressing),
        };
        let (role, strides) = (self.role.scales()?, used_strides(dtype, shape, strides));
        Some(Self {
            role,
            dtype,
            scale: Scale::None,
            addressing,
            address,
            shape,
            strides,
            run: 1,
            ..self.codes()
        })
    }

    /// The elements that share a scale, if it has dynamic ones.
    pub fn group(&self) -> Option<u32> {
        self.scales.map(|scales| scales.group).filter(|&group| group != 0)
    }

    pub fn swap_axes(&mut self, a: usize, b: usize) {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self.scales.iter_mut().for_each(|scales| scales.strides.swap(a, b));
    }

    /// Keeps `len` of its heads (axis 2) from `start` on, or of the columns (3) of plain heads.
    pub fn narrowed(&self, axis: usize, start: u64, len: u64) -> Self {
        let steps = if axis == 3 { self.dtype.blocks(start) } else { start };
        let mut part = Self { address: self.address + steps * self.strides[axis], ..*self };
        part.shape[axis] = len;
        part.strides = used_strides(self.dtype, part.shape, self.strides);
        part.scales.iter_mut().for_each(|scales| scales.address += steps * scales.strides[axis]);
        part
    }

    /// Dense elements in scratch memory, encoded as these are but for scales in a tensor.
    pub fn staged(&self, address: u64, shape: [u64; 4]) -> Self {
        let head = self.dtype.bytes(shape[3]);
        let slot = shape[2].saturating_mul(head);
        let strides = [shape[1].saturating_mul(slot), slot, head, self.dtype.block_bytes()];
        let strides = used_strides(self.dtype, shape, strides);
        Self { role: Role::Scratch, address, shape, strides, run: 1, ..self.codes() }
    }

    pub fn addressed(self, addressing: Addressing) -> Self {
        Self { addressing, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn len(&self) -> u64 {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    pub fn is_indexed(&self) -> bool {
        self.addressing != Addressing::Direct
    }

    /// Whether a cache's slots lie closer together than the steps along a head.
    pub fn is_transposed(&self) -> bool {
        self.is_indexed() && (1..self.strides[3]).contains(&self.strides[1])
    }

    /// Whether elements go from here to `other` as bits, with no conversion.
    pub fn same_encoding(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.scale == other.scale
            && self.scales.or(other.scales).is_none()
    }

    /// The axes on which an index, and not the token, decides the coordinate.
    fn indexed_axes(&self) -> std::ops::Range<usize> {
        match self.addressing {
            Addressing::Direct => 0..0,
            Addressing::Rows { axis } => axis.into()..usize::from(axis) + 1,
            Addressing::Slots => 0..2,
            Addressing::Pages => 0..1,
        }
    }

    /// What an index picks from. A direct operand has one row.
    pub fn rows(&self) -> Rows {
        let evenly = |count, stride| Rows { count, stride, page_size: 1, page_gap: 0 };
        match (&self.shape[self.indexed_axes()], &self.strides[self.indexed_axes()]) {
            (&[count] | &[1, count], &[.., stride]) => evenly(count, stride),
            (&[pages, page_size], &[page_stride, stride]) => Rows {
                count: pages.saturating_mul(page_size),
                stride,
                page_size,
                page_gap: page_stride.wrapping_sub(page_size.wrapping_mul(stride)),
            },
            _ => evenly(1, 0),
        }
    }

    /// The strides with which tokens reach row 0: none moves along an indexed axis.
    pub fn direct_strides(&self) -> [u64; 4] {
        let mut strides = self.strides;
        strides[self.indexed_axes()].fill(0);
        strides
    }

    /// The tokens in a row that share one index.
    pub fn tokens_an_index(&self) -> u64 {
        if self.addressing == Addressing::Pages { self.shape[1] } else { 1 }
    }

    /// The same bytes as elements that only move. The last axis must be dense.
    pub fn as_bits(&self) -> Self {
        let (dtype, [a, b, c, width], mut strides) =
            (self.dtype.carrier(), self.shape, self.strides);
        strides[3] = dtype.block_bytes();
        let shape = [a, b, c, self.dtype.bytes(width) / strides[3]];
        Self { dtype, scale: Scale::None, shape, strides, ..self.codes() }
    }

    /// Every `count` heads as one longer head, if they follow each other with no gap.
    pub fn with_joined_heads(&self, count: u64) -> Option<Self> {
        let ([a, b, heads, width], [sa, sb, head, step]) = (self.shape, self.strides);
        let is_plain = self.run == 1 && self.scales.is_none();
        let follows =
            is_plain && width > 1 && self.dtype.blocks(width).checked_mul(step) == Some(head);
        (follows && !self.is_empty() && heads.is_multiple_of(count)).then(|| {
            let head = if heads == count { 0 } else { head * count };
            Self {
                shape: [a, b, heads / count, width * count],
                strides: [sa, sb, head, step],
                ..*self
            }
        })
    }
}

#[inline]
fn used_strides(dtype: DType, shape: [u64; 4], strides: [u64; 4]) -> [u64; 4] {
    let unused = [0, 0, 0, dtype.block_bytes()];
    std::array::from_fn(|axis| if shape[axis] > 1 { strides[axis] } else { unused[axis] })
}
