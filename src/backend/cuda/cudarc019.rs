//! Working on an engine's own cudarc 0.19 stream, slices and views, safely and with no copy.
//!
//! A slice must belong to the adopted stream. cudarc frees it in that stream's order, so it may be
//! dropped as soon as its borrow ends, even with work in flight.

use std::sync::Arc;

pub use cudarc;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::gpu::{Gpu, Owner, PER_THREAD};
use super::{failure, gpu_of, unavailable};
use crate::backend::Shared;
use crate::backend::native::Native;
use crate::error::{Error, Result};
use crate::tensor::Storage;
use crate::{Buffer, Device};

/// A device that launches on `stream`, and keeps it alive.
///
/// # Graphs
///
/// cudarc's `begin_capture` is safe to call, but its graph borrows nothing. **Replaying it after an
/// operand or a table of a captured call was dropped reads and writes freed memory**, and nothing
/// here can see that. Follow the rules of [`Graph::capture`](crate::cuda::Graph::capture), and
/// switch off cudarc's event tracking first.
///
/// # Errors
///
/// The per-thread stream is refused, since a [`Device`] can move between threads. It can be
/// adopted with [`cuda::adopt_stream`](crate::cuda::adopt_stream).
pub fn adopt_stream(stream: &Arc<CudaStream>) -> Result<Device> {
    if stream.cu_stream() == PER_THREAD {
        return Err(unavailable(
            "the per-thread stream differs from thread to thread; make a stream with `new_stream`, \
             or use `kvrope::cuda::adopt_stream`",
        ));
    }
    // The null stream means the current context's.
    stream.context().bind_to_thread().map_err(|error| failure("cuCtxSetCurrent", error.0))?;
    // SAFETY: the owner keeps the stream and its context alive.
    let gpu = unsafe { Gpu::adopt(stream.cu_stream(), Owner::Cudarc(Arc::clone(stream))) }?;
    Ok(Device::new(Native::open(gpu)))
}

/// Lends `slice` to `device` as a read-only buffer.
pub fn borrow<'m, T>(device: &'m Device, slice: &'m CudaSlice<T>) -> Result<Buffer<'m>> {
    lend_shared(device, slice)
}

/// Lends `slice` to `device`.
pub fn borrow_mut<'m, T: bytemuck::Pod>(
    device: &'m Device,
    slice: &'m mut CudaSlice<T>,
) -> Result<Buffer<'m>> {
    lend_exclusive(device, slice)
}

/// [`borrow`], for a part of a slice.
pub fn borrow_view<'m, T>(device: &'m Device, view: &'m CudaView<'_, T>) -> Result<Buffer<'m>> {
    lend_shared(device, view)
}

/// [`borrow_mut`], for a part of a slice.
pub fn borrow_view_mut<'m, T: bytemuck::Pod>(
    device: &'m Device,
    view: &'m mut CudaViewMut<'_, T>,
) -> Result<Buffer<'m>> {
    lend_exclusive(device, view)
}

// Safe code can implement cudarc's traits with any address, so only its own types get this far.
fn lend_shared<'m, T>(device: &'m Device, memory: &'m impl DevicePtr<T>) -> Result<Buffer<'m>> {
    let stream = stream_for(device, memory)?;
    Ok(lend(device, memory.num_bytes(), memory.device_ptr(stream), false))
}

fn lend_exclusive<'m, T>(
    device: &'m Device,
    memory: &'m mut impl DevicePtrMut<T>,
) -> Result<Buffer<'m>> {
    let stream = stream_for(device, memory)?;
    Ok(lend(device, memory.num_bytes(), memory.device_ptr_mut(stream), true))
}

fn stream_for<'d, T>(device: &'d Device, memory: &impl DeviceSlice<T>) -> Result<&'d CudaStream> {
    let (gpu, theirs) = (gpu_of(device)?, memory.stream());
    let is_ours =
        (theirs.cu_stream(), theirs.context().cu_ctx()) == (gpu.stream, gpu.context.handle);
    match &gpu.owner {
        Owner::Cudarc(stream) if is_ours => Ok(stream),
        _ => Err(Error::WrongDevice { operand: "slice" }),
    }
}

fn lend<'m>(
    device: &Device,
    len: usize,
    (address, record_use): (u64, SyncOnDrop<'m>),
    writable: bool,
) -> Buffer<'m> {
    // The guard tells cudarc's other streams when the borrow ends, also those that are made
    // meanwhile. It isn't worth an allocation for memory that has no event.
    let has_event = !matches!(record_use, SyncOnDrop::Record(None));
    let storage = Storage::Pointer(has_event.then(|| Arc::new(record_use) as Arc<dyn Shared + 'm>));
    Buffer { device: device.clone(), address, len: len as u64, writable, storage }
}
