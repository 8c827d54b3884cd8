//! Where a tensor's elements lie in its buffer.

use crate::error::{Error, LayoutError, Result};
use crate::format::DType;

pub(crate) const MAX_RANK: usize = 4;

/// No buffer is this large, and sums of a few such extents still fit in 64 bits.
const MAX_EXTENT: u64 = 1 << 60;

/// A dtype, a byte offset, sizes and byte strides. Axes go outermost first.
///
/// A layout is valid once built: it is aligned for its dtype and its extent doesn't overflow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    dtype: DType,
    rank: u8,
    /// Each step along the last axis passes `2^step_shift` adjacent elements: a block or a run.
    step_shift: u8,
    scale: f32,
    offset: u64,
    /// Bytes from `offset` to the end of the last element; 0 if there is none.
    extent: u64,
    /// Padded in front with axes of size 1 and stride 0.
    pub(crate) sizes: [u64; MAX_RANK],
    pub(crate) steps: [u64; MAX_RANK],
}

impl Layout {
    /// A dense row-major layout at offset 0.
    pub fn contiguous(dtype: DType, shape: &[u64]) -> Result<Self> {
        let strides = dense_strides(dtype, &padded(shape, 1)?);
        Self::strided(dtype, shape, &strides[MAX_RANK - shape.len()..], 0)
    }

    /// Any layout, with `strides` and `offset` in bytes. The last stride of a block type is the
    /// size of a block.
    pub fn strided(dtype: DType, shape: &[u64], strides: &[u64], offset: u64) -> Result<Self> {
        Self::stepped(dtype, shape, strides, offset, dtype.block_len())
    }

    /// A layout whose last axis lies in runs of `run` adjacent elements, with its stride from run
    /// to run. `run` is a power of two, and `dtype` a cache type without blocks.
    pub fn in_runs(
        dtype: DType,
        shape: &[u64],
        strides: &[u64],
        offset: u64,
        run: u64,
    ) -> Result<Self> {
        let elements = padded(shape, 1)?[3];
        let is_run = run.is_power_of_two() && elements.is_multiple_of(run);
        if !is_run || dtype.is_block() || !dtype.is_cache_type() {
            return Err(LayoutError::Run { dtype, elements, run }.into());
        }
        Self::stepped(dtype, shape, strides, offset, run)
    }

    /// Dense key pages of `[pages, H, D / x, page_size, x]`, viewed as `[pages, page_size, H, D]`.
    pub fn key_pages(dtype: DType, [pages, heads, runs, page_size, run]: [u64; 5]) -> Result<Self> {
        let entry = run.saturating_mul(dtype.block_bytes());
        let plane = entry.saturating_mul(page_size);
        let head = plane.saturating_mul(runs);
        let shape = [pages, page_size, heads, runs.saturating_mul(run)];
        Self::in_runs(dtype, &shape, &[head.saturating_mul(heads), entry, head, plane], 0, run)
    }

    fn stepped(
        dtype: DType,
        shape: &[u64],
        strides: &[u64],
        offset: u64,
        step_len: u64,
    ) -> Result<Self> {
        let sizes = padded(shape, 1)?;
        if strides.len() != shape.len() {
            let (sizes, strides) = (shape.len(), strides.len());
            return Err(LayoutError::StrideCount { sizes, strides }.into());
        }
        let (rank, steps) = (shape.len() as u8, padded(strides, 0)?);
        let step_shift = step_len.trailing_zeros() as u8;
        let mut layout =
            Self { dtype, rank, step_shift, scale: 1.0, offset, extent: 0, sizes, steps };
        layout.require_whole_steps(sizes[3])?;
        if !sizes.contains(&0) {
            layout.extent = layout.measure().ok_or_else(|| LayoutError::Overflow {
                shape: shape.to_vec(),
                strides: strides.to_vec(),
                offset,
            })?;
            layout.check_alignment()?;
        }
        Ok(layout)
    }

    /// The layout of a ggml tensor, whose `ne` and `nb` go innermost first.
    pub fn from_ggml(dtype: DType, ne: &[u64], nb: &[u64], offset: u64) -> Result<Self> {
        let (mut shape, mut strides) = (padded(ne, 1)?, padded(nb, 0)?);
        shape.reverse();
        strides.reverse();
        Self::strided(dtype, &shape[..ne.len()], &strides[..nb.len()], offset)
    }

    /// Sets the scale of an fp8, `i8` or `e2m1` layout: a value is its code times `scale`.
    ///
    /// It lies between 2⁻¹²⁶ and 2¹²⁶, so that no device flushes it or its reciprocal to zero.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        if scale == 1.0
            || self.dtype.takes_scale()
                && (f32::MIN_POSITIVE..=1.0 / f32::MIN_POSITIVE).contains(&scale)
        {
            Ok(Self { scale, ..self })
        } else {
            Err(LayoutError::Scale { dtype: self.dtype, scale }.into())
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis in elements, outermost first.
    pub fn shape(&self) -> &[u64] {
        &self.sizes[self.padding()..]
    }

    /// The stride of each axis in bytes, outermost first.
    pub fn strides(&self) -> &[u64] {
        &self.steps[self.padding()..]
    }

    /// Bytes from the start of the buffer to the first element.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// What [`with_scale`](Self::with_scale) has set, or 1.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The length of the [runs](Self::in_runs) on the last axis, and 1 in any other layout.
    pub fn run(&self) -> u64 {
        self.dtype.blocks(self.step_len())
    }

    /// The number of elements.
    pub fn len(&self) -> u64 {
        if self.is_empty() { 0 } else { self.sizes.iter().product() }
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.extent == 0
    }

    /// The length of the shortest buffer that holds this layout.
    pub fn required_bytes(&self) -> u64 {
        if self.is_empty() { 0 } else { self.offset + self.extent }
    }

    /// Whether the elements follow each other in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_empty()
            || self.run() == 1 && self.steps_equal(&dense_strides(self.dtype, &self.sizes))
    }

    /// Keeps `len` entries of `axis`, from `start` on.
    pub fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        let end = start.checked_add(len);
        if self.shape().get(axis).zip(end).is_none_or(|(&size, end)| end > size) {
            let shape = self.shape().to_vec();
            return Err(LayoutError::Narrow { axis, start, len, shape }.into());
        }
        let axis = axis + self.padding();
        let steps = if axis == 3 { self.require_whole_steps(start)? } else { start };
        let mut sizes = self.sizes;
        sizes[axis] = len;
        // Only a view that ends up empty can saturate, and that may point anywhere.
        let offset = self.offset.saturating_add(steps.saturating_mul(self.steps[axis]));
        self.derive(&sizes[self.padding()..], self.strides(), offset)
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this layout.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let (rank, dtype) = (self.shape().len(), self.dtype);
        let is_order = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        if !is_order || self.step_len() > 1 && order[rank - 1] != rank - 1 {
            return Err(LayoutError::Permute { order: order.to_vec(), rank, dtype }.into());
        }
        let (mut shape, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        for (to, &from) in order.iter().enumerate() {
            (shape[to], strides[to]) = (self.shape()[from], self.strides()[from]);
        }
        self.derive(&shape[..rank], &strides[..rank], self.offset)
    }

    /// Views the same elements, in the same row-major order, under another shape. Fails where
    /// that would need a copy.
    pub fn reshape(&self, shape: &[u64]) -> Result<Self> {
        let dense = Self::contiguous(self.dtype, shape)?;
        let strides = match (dense.len() == self.len(), self.is_empty()) {
            (false, _) => None,
            (true, true) => Some(dense.steps),
            (true, false) => {
                let [a, b, c, d] = dense.sizes;
                self.regroup([a, b, c, self.require_whole_steps(d)?])
            }
        };
        let strides = strides.ok_or_else(|| LayoutError::Reshape {
            from: self.shape().to_vec(),
            strides: self.strides().to_vec(),
            to: shape.to_vec(),
        })?;
        self.derive(shape, &strides[dense.padding()..], self.offset)
    }

    /// The padded sizes, with the last counted in blocks or runs, so that each goes with its stride.
    pub(crate) fn block_counts(&self) -> [u64; MAX_RANK] {
        let [a, b, c, d] = self.sizes;
        [a, b, c, d >> self.step_shift]
    }

    /// The adjacent bytes at each step along the last axis.
    pub(crate) fn step_bytes(&self) -> u64 {
        self.run().saturating_mul(self.dtype.block_bytes())
    }

    fn step_len(&self) -> u64 {
        1 << self.step_shift
    }

    /// The steps along the last axis that `elements` take.
    fn require_whole_steps(&self, elements: u64) -> Result<u64, LayoutError> {
        let (dtype, run) = (self.dtype, self.run());
        match elements & (self.step_len() - 1) {
            0 => Ok(elements >> self.step_shift),
            _ if run > 1 => Err(LayoutError::Run { dtype, elements, run }),
            _ => Err(LayoutError::PartialBlock { dtype, elements }),
        }
    }

    pub(crate) fn extent(&self) -> u64 {
        self.extent
    }

    /// Refuses host data of another length.
    pub(crate) fn require_len(&self, given: usize) -> Result<()> {
        if self.len() == given as u64 {
            return Ok(());
        }
        let expected = format!("hold the {given} elements given");
        Err(Error::Shape { operand: "tensor", found: self.shape().to_vec(), expected })
    }

    /// Compares strides on the axes where they matter.
    pub(crate) fn steps_equal(&self, steps: &[u64; MAX_RANK]) -> bool {
        (0..MAX_RANK).all(|axis| self.sizes[axis] == 1 || self.steps[axis] == steps[axis])
    }

    fn padding(&self) -> usize {
        MAX_RANK - usize::from(self.rank)
    }

    fn derive(&self, shape: &[u64], strides: &[u64], offset: u64) -> Result<Self> {
        let layout = Self::stepped(self.dtype, shape, strides, offset, self.step_len())?;
        Ok(Self { scale: self.scale, ..layout })
    }

    fn measure(&self) -> Option<u64> {
        self.sizes.iter().try_fold(1_u64, |count, &size| count.checked_mul(size))?;
        let mut extent = self.step_bytes();
        for (count, step) in self.block_counts().into_iter().zip(self.steps) {
            extent = extent.checked_add((count - 1).checked_mul(step)?)?;
        }
        (extent.checked_add(self.offset)? <= MAX_EXTENT).then_some(extent)
    }

    fn check_alignment(&self) -> Result<(), LayoutError> {
        let (dtype, alignment) = (self.dtype, self.dtype.alignment());
        let strides = self.steps.iter().map(|&step| ("stride", step));
        for (what, bytes) in strides.chain([("offset", self.offset)]) {
            if bytes & (alignment - 1) != 0 {
                return Err(LayoutError::Misaligned { what, bytes, alignment, dtype });
            }
        }
        let (stride, expected) = (self.steps[3], dtype.block_bytes());
        if dtype.is_block() && stride != expected {
            return Err(LayoutError::BlockStride { dtype, stride, expected });
        }
        Ok(())
    }

    /// Strides for `counts`, cut from the evenly strided runs of this layout, innermost first.
    fn regroup(&self, counts: [u64; MAX_RANK]) -> Option<[u64; MAX_RANK]> {
        let axes = self.block_counts().into_iter().zip(self.steps);
        let mut axes = axes.rev().filter(|&(count, _)| count > 1);
        let (mut left, mut step) = (1_u64, self.step_bytes());
        let mut strides = [0; MAX_RANK];
        for (stride, count) in strides.iter_mut().zip(counts).rev() {
            while !left.is_multiple_of(count) {
                let (outer_count, outer_step) = axes.next()?;
                if left == 1 {
                    step = outer_step;
                } else if outer_step != left * step {
                    return None;
                }
                left *= outer_count;
            }
            *stride = step;
            (left, step) = (left / count, step * count);
        }
        Some(strides)
    }
}

fn padded(values: &[u64], fill: u64) -> Result<[u64; MAX_RANK], LayoutError> {
    if values.is_empty() || values.len() > MAX_RANK {
        return Err(LayoutError::Rank { rank: values.len(), limit: MAX_RANK });
    }
    let mut padded = [fill; MAX_RANK];
    padded[MAX_RANK - values.len()..].copy_from_slice(values);
    Ok(padded)
}

/// Saturates, which leaves the refusal to the extent's check.
fn dense_strides(dtype: DType, sizes: &[u64; MAX_RANK]) -> [u64; MAX_RANK] {
    let row = (sizes[3] / dtype.block_len()).saturating_mul(dtype.block_bytes());
    let plane = row.saturating_mul(sizes[2]);
    [plane.saturating_mul(sizes[1]), plane, row, dtype.block_bytes()]
}
