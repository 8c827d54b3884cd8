//! Dtypes, layouts, buffers and the views that join them.

mod buffer;
mod layout;
pub(crate) mod overlap;
mod scales;

use std::sync::Arc;

pub use buffer::Buffer;
pub(crate) use buffer::{Storage, zeroed_vec};
pub use layout::Layout;
use scales::{Change, Scaling};

use crate::error::{LayoutError, Result};
use crate::format::DType;

/// The most elements that a head can have that is normed or rotated, or has groups or runs.
pub const MAX_HEAD_SIZE: u64 = 16_384;

/// A view: a [`Layout`] that lies inside a [`Buffer`].
///
/// Clones and derived views share the buffer and the scales, and an operation writes through a shared reference.
/// A tensor that owns its memory is a `Tensor<'static>`.
#[derive(Clone, Debug)]
pub struct Tensor<'m> {
    buffer: Buffer<'m>,
    layout: Layout,
    pub(crate) scaling: Option<Arc<Scaling<'m>>>,
}

impl<'m> Tensor<'m> {
    /// Views `buffer` through `layout`.
    pub fn new(buffer: Buffer<'m>, layout: Layout) -> Result<Self> {
        let (end, available) = (layout.required_bytes(), buffer.len());
        if end > available {
            return Err(LayoutError::OutOfBounds { end, available }.into());
        }
        Ok(Self::fitting(buffer, layout))
    }

    /// `buffer` was made for `layout`.
    pub(crate) fn fitting(buffer: Buffer<'m>, layout: Layout) -> Self {
        Self { buffer, layout, scaling: None }
    }

    /// The whole buffer behind this view, whose offsets count from its own start and not from the
    /// view's. To fill the view, use [`write`](Self::write).
    pub fn buffer(&self) -> &Buffer<'m> {
        &self.buffer
    }

    /// Where the elements lie in the buffer.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[u64] {
        self.layout.shape()
    }

    /// See [`Layout::narrow`].
    pub fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        self.derived(self.layout.narrow(axis, start, len)?, Change::Narrow { axis, start, len })
    }

    /// See [`Layout::permute`].
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        self.derived(self.layout.permute(order)?, Change::Permute(order))
    }

    /// See [`Layout::reshape`].
    pub fn reshape(&self, shape: &[u64]) -> Result<Self> {
        self.derived(self.layout.reshape(shape)?, Change::Reshape(shape))
    }

    /// See [`Layout::with_scale`].
    pub fn with_scale(&self, scale: f32) -> Result<Self> {
        Ok(Self { layout: self.layout.with_scale(scale)?, ..self.clone() })
    }

    /// The bytes of its elements, without the gaps between them.
    pub(crate) fn dense_bytes(&self) -> u64 {
        self.dtype().blocks(self.layout.len()).saturating_mul(self.dtype().block_bytes())
    }

    /// The first element's address, in the terms of [`Buffer::address`].
    pub(crate) fn address(&self) -> u64 {
        self.buffer.address.wrapping_add(self.layout.offset())
    }
}
