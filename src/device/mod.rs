//! The handle through which memory is allocated and operations are launched.

mod checked;
mod fallback;
mod info;
mod prepared;
mod scratch;
mod select;
mod stream;
mod transfer;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

pub use checked::Checked;
pub use fallback::Fallback;
pub use info::{Backend, DeviceInfo, DeviceKind, Survey, Unavailable};
pub use prepared::{Bound, Prepared};
pub use stream::Stream;

use crate::backend::cpu::Cpu;
use crate::backend::reference::Reference;
use crate::backend::{Engine, StreamId, host};
use crate::error::{Error, Result};
use crate::format::{DType, Element};
use crate::op::{Call, Operation};
use crate::rope::{Rope, RopeTable};
use crate::tensor::{Buffer, Layout, Storage, Tensor};

/// One GPU or CPU under one back end, with its memory, its kernels and its row fault.
///
/// It has one in-order [`Stream`] of its own, on which it works unless a call names another.
///
/// Clones are the same device and compare equal. Devices opened separately share nothing, even on
/// one GPU.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    engine: Arc<dyn Engine>,
    passed_over: Vec<Unavailable>,
    scratch: scratch::Scratch,
}

impl Device {
    pub(crate) fn new(engine: Arc<dyn Engine>) -> Self {
        Self::with_history(engine, Vec::new())
    }

    fn with_history(engine: Arc<dyn Engine>, passed_over: Vec<Unavailable>) -> Self {
        Self(Arc::new(Opened { engine, passed_over, scratch: Default::default() }))
    }

    /// The processor under [`Backend::Cpu`], which is always there.
    pub fn cpu() -> Self {
        Self::new(host::open(Cpu::detect()))
    }

    /// The processor under [`Backend::Reference`], to check another device's results against.
    pub fn reference() -> Self {
        Self::new(host::open(Reference))
    }

    /// Its name, driver and limits.
    pub fn info(&self) -> &DeviceInfo {
        self.engine().info()
    }

    /// Its back end.
    pub fn backend(&self) -> Backend {
        self.info().backend
    }

    /// The back ends that [`best_async`](Self::best_async) couldn't use on its way to this device.
    pub fn passed_over(&self) -> &[Unavailable] {
        &self.0.passed_over
    }

    /// Its own stream.
    pub fn stream(&self) -> Stream {
        Stream::new(self, StreamId::Own)
    }

    /// Allocates `len` zeroed bytes.
    pub fn allocate(&self, len: u64) -> Result<Buffer<'static>> {
        self.check_buffer_size(len)?;
        let (address, storage) = self.engine().allocate(len)?;
        Ok(Buffer { device: self.clone(), address, len, writable: true, storage })
    }

    fn check_buffer_size(&self, len: u64) -> Result<()> {
        Error::check_limit("the buffer's size in bytes", len, self.info().largest_buffer)
    }

    /// Allocates a copy of `data`.
    pub fn upload<T: bytemuck::NoUninit>(&self, data: &[T]) -> Result<Buffer<'static>> {
        let buffer = self.allocate(size_of_val(data) as u64)?;
        buffer.write(0, data)?;
        Ok(buffer)
    }

    /// A buffer of `len` bytes with no memory behind it.
    pub(crate) fn placeholder(&self, len: u64) -> Buffer<'static> {
        let storage = Storage::Placeholder(Arc::new(()));
        Buffer { device: self.clone(), address: 0, len, writable: true, storage }
    }

    /// A tensor with this layout and no memory, to [`check`](Self::check) or
    /// [`prepare`](Self::prepare) an operation from layouts alone.
    pub fn placeholder_for(&self, layout: Layout) -> Tensor<'static> {
        Tensor::fitting(self.placeholder(layout.required_bytes()), layout)
    }

    /// Allocates a contiguous tensor of zeros.
    pub fn zeros(&self, dtype: DType, shape: &[u64]) -> Result<Tensor<'static>> {
        let layout = Layout::contiguous(dtype, shape)?;
        Tensor::new(self.allocate(layout.required_bytes())?, layout)
    }

    /// Allocates a contiguous tensor that holds `data`.
    pub fn tensor<T: Element>(&self, data: &[T], shape: &[u64]) -> Result<Tensor<'static>> {
        let layout = Layout::contiguous(T::DTYPE, shape)?;
        layout.require_len(data.len())?;
        Tensor::new(self.upload(data)?, layout)
    }

    /// Checks `rope` and uploads its table.
    pub fn rope(&self, rope: &Rope) -> Result<RopeTable> {
        RopeTable::new(self, rope)
    }

    /// Launches `op` without waiting for it, first compiling any kernel that it needs.
    pub fn run<'m>(&self, op: &impl Operation<'m>) -> Result<()> {
        self.stream().run(op)
    }

    /// Says whether `op` would be accepted, by this back end's limits too, with no launch and no
    /// compile. Its operands may be placeholders.
    pub fn check<'m>(&self, op: &impl Operation<'m>) -> Result<Checked<'m>> {
        let call = op.validate(self)?;
        self.with_planned_scratch(&call, |call| self.engine().check(call, &mut |_| {}))?;
        Ok(Checked::new(self, &call))
    }

    /// Compiles all that operations like `op` can need, so that launching them never does.
    pub fn prepare<'m>(&self, op: &impl Operation<'m>) -> Result<Prepared> {
        Prepared::new(self, &op.validate(self)?)
    }

    /// Waits for all work launched on its own stream. A pending row fault is
    /// [`Error::RowFault`], as in every read.
    pub async fn synchronize_async(&self) -> Result<()> {
        self.stream().synchronize_async().await
    }

    /// Waits for all work launched on its own stream, and reads and clears the row fault: whether
    /// a call has skipped an index past the end since that was last reported.
    pub async fn take_row_fault_async(&self) -> Result<bool> {
        self.stream().take_row_fault_async().await
    }

    /// Reports and clears a row fault that has already happened, with no wait and no call to a
    /// driver, so also during a capture. It suits an engine that does its own waiting.
    ///
    /// A launch that is still running is covered by a later check. On wgpu only a wait finds a fault.
    pub fn check_row_fault(&self) -> Result<()> {
        if self.engine().take_row_fault() { Err(Error::RowFault) } else { Ok(()) }
    }

    /// [`synchronize_async`](Self::synchronize_async), blocking.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn synchronize(&self) -> Result<()> {
        pollster::block_on(self.synchronize_async())
    }

    /// [`take_row_fault_async`](Self::take_row_fault_async), blocking.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn take_row_fault(&self) -> Result<bool> {
        pollster::block_on(self.take_row_fault_async())
    }

    /// Kernels compiled or loaded so far. For tests; not stable.
    #[doc(hidden)]
    pub fn kernel_count(&self) -> usize {
        self.engine().kernel_count()
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        &*self.0.engine
    }

    /// The engine as the type that the back end `expected` uses.
    pub(crate) fn engine_as<E: Engine>(&self, expected: Backend) -> Result<&E> {
        let engine: &dyn Any = self.engine();
        engine.downcast_ref().ok_or_else(|| Error::WrongBackend { expected, found: self.backend() })
    }

    /// The processor takes a borrowed byte slice wherever that starts.
    pub(crate) fn needs_aligned_elements(&self) -> bool {
        !matches!(self.backend(), Backend::Cpu | Backend::Reference)
    }
}

fn require_memory(call: &Call<'_, '_>) -> Result<()> {
    match call.memory.operands().find(|(_, tensor)| tensor.buffer().is_placeholder()) {
        Some((role, _)) => Err(Error::Placeholder { operand: role.name() }),
        None => Ok(()),
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.info())
    }
}
