//! Moving a view's elements to and from the host.

use std::borrow::Cow;

use crate::backend::reference;
use crate::error::{Error, Result};
use crate::format::codec;
use crate::format::{DType, Element};
use crate::op::Cpy;
use crate::tensor::{Buffer, Tensor};

/// Reading this many bytes of gaps costs less than the kernel that would leave them out.
const CHEAP_GAPS: u64 = 1 << 20;

impl Tensor<'_> {
    /// Reads the elements in row-major order, after all work launched so far. A pending row fault
    /// is [`Error::RowFault`].
    ///
    /// `T` is the tensor's own type, or `f32`, to which `i32` and every cache type decode.
    pub async fn to_vec_async<T: Element>(&self) -> Result<Vec<T>> {
        self.require_type::<T>(self.dtype().is_cache_type() || self.dtype() == DType::I32)?;
        let (layout, device) = (self.layout(), self.buffer().device());
        if layout.is_empty() {
            return Ok(Vec::new());
        }
        self.buffer().require_memory()?;
        let bytes = self.dtype().blocks(layout.len()).saturating_mul(self.dtype().block_bytes());
        let mut source = self.seen_as::<T>();
        if source.has_scales_or_runs()
            || layout.extent().saturating_sub(bytes) > bytes.max(CHEAP_GAPS)
        {
            let dense = source.staging()?;
            device.run(&Cpy::new(&source, &dense))?;
            source = dense;
        }
        let layout = source.layout();
        reference::gather(
            layout,
            &source.buffer().read_async(layout.offset(), layout.extent()).await?,
        )
    }

    /// [`to_vec_async`](Self::to_vec_async), blocking.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        pollster::block_on(self.to_vec_async())
    }

    /// Overwrites the view's elements in row-major order, after all work launched so far.
    ///
    /// `T` is the tensor's own type, or `f32`, which is encoded as any cache type. A view that isn't
    /// contiguous takes a temporary buffer and a [`Cpy`].
    pub fn write<T: Element>(&self, data: &[T]) -> Result<()> {
        self.write_with(data, |buffer, offset, bytes| buffer.write(offset, bytes))
    }

    /// [`write`](Self::write), without waiting for the stream: see [`Buffer::enqueue_write`].
    pub fn enqueue_write<T: Element>(&self, data: &[T]) -> Result<()> {
        self.write_with(data, |buffer, offset, bytes| buffer.enqueue_write(offset, bytes))
    }

    fn write_with<T: Element>(
        &self,
        data: &[T],
        write: fn(&Buffer<'_>, u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (layout, dtype, device) = (self.layout(), self.dtype(), self.buffer().device());
        self.require_type::<T>(dtype.is_cache_type())?;
        layout.require_len(data.len())?;
        let target = self.seen_as::<T>();
        let bytes = match T::DTYPE == dtype || target.scaling.is_some() {
            true => Cow::Borrowed(bytemuck::cast_slice(data)),
            false => codec::encode(dtype, layout.scale(), bytemuck::cast_slice(data)).into(),
        };
        if layout.is_empty() {
            return Ok(());
        }
        if layout.is_contiguous() && !target.has_scales_or_runs() {
            return write(self.buffer(), layout.offset(), &bytes);
        }
        let dense = target.staging()?;
        write(dense.buffer(), 0, &bytes)?;
        device.run(&Cpy::new(&dense, &target))
    }

    /// Codes are transferred as they are, and leave their scales alone.
    fn seen_as<T: Element>(&self) -> Self {
        if T::DTYPE == self.dtype() { self.codes() } else { self.clone() }
    }

    /// A dense tensor that the host can read or fill by itself, and that loses nothing of this one.
    fn staging(&self) -> Result<Tensor<'static>> {
        let device = self.buffer().device();
        match self.scaling {
            Some(_) => device.zeros(DType::F32, self.shape()),
            None => device.zeros(self.dtype(), self.shape())?.with_scale(self.layout().scale()),
        }
    }

    fn require_type<T: Element>(&self, converts_f32: bool) -> Result<()> {
        let found = self.dtype();
        if T::DTYPE == found || T::DTYPE == DType::F32 && converts_f32 {
            return Ok(());
        }
        Err(Error::DType { operand: "tensor", found, expected: T::DTYPE.to_string() })
    }
}
