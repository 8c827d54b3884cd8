//! Where a launch goes.

use super::{Device, require_memory};
use crate::backend::StreamId;
use crate::error::{Error, Result};
use crate::op::Operation;

/// One in-order stream or queue of a [`Device`]: [its own](Device::stream), or one of the caller's,
/// from `cuda::borrow_stream` or `sycl::borrow_queue`.
///
/// It is only a name, and costs nothing to make. Kernels, tables, prepared calls, memory and the row
/// fault belong to the device, and serve all its streams.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    device: Device,
    id: StreamId,
}

impl Stream {
    pub(crate) fn new(device: &Device, id: StreamId) -> Self {
        Self { device: device.clone(), id }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// [`Device::run`], on this stream.
    pub fn run<'m>(&self, op: &impl Operation<'m>) -> Result<()> {
        let call = op.validate(&self.device)?;
        require_memory(&call)?;
        self.device.with_scratch(self.id, &call, |call, _| self.device.engine().run(self.id, call))
    }

    /// Waits for all work launched on this stream so far. A pending row fault, which a launch on
    /// any stream of the device can have raised, is [`Error::RowFault`].
    pub async fn synchronize_async(&self) -> Result<()> {
        self.device.engine().synchronize(self.id).await?;
        self.device.check_row_fault()
    }

    /// Waits likewise, and then [takes the row fault](Device::take_row_fault_async).
    pub async fn take_row_fault_async(&self) -> Result<bool> {
        self.device.engine().synchronize(self.id).await?;
        Ok(self.device.engine().take_row_fault())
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

    /// Refuses a stream of another device.
    pub(super) fn id_on(&self, device: &Device) -> Result<StreamId> {
        if self.device == *device {
            Ok(self.id)
        } else {
            Err(Error::WrongDevice { operand: "stream" })
        }
    }
}
