//! Working on an engine's own cudarc 0.19 stream and slices, safely and with no copy.
//!
//! A slice must belong to the adopted stream. cudarc frees it in that stream's order, so it may be
//! dropped as soon as its borrow ends, even with work in flight. To capture the stream in a graph,
//! follow the rules of [`Graph::capture`](crate::cuda::Graph::capture), and switch off cudarc's
//! event tracking first.

use std::sync::Arc;

pub use cudarc;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::context::Context;
use super::stream::{Owner, PER_THREAD, Stream};
use super::{failure, stream_of, unavailable};
use crate::backend::Shared;
use crate::backend::native::Native;
use crate::error::{Error, Result};
use crate::tensor::Storage;
use crate::{Buffer, Device};

/// A device that launches on `stream`, and keeps it alive.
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
    let stream = unsafe { Stream::adopt(stream.cu_stream(), Owner::Cudarc(Arc::clone(stream))) }?;
    Native::open(stream).map(Device::new)
}

/// Lends `slice` to `device` as a read-only buffer.
pub fn borrow<'m, T>(device: &'m Device, slice: &'m CudaSlice<T>) -> Result<Buffer<'m>> {
    let stream = stream_for(device, slice)?;
    Ok(lend(device, stream, slice.num_bytes(), slice.device_ptr(stream), false))
}

/// Lends `slice` to `device`.
pub fn borrow_mut<'m, T: bytemuck::Pod>(
    device: &'m Device,
    slice: &'m mut CudaSlice<T>,
) -> Result<Buffer<'m>> {
    let stream = stream_for(device, slice)?;
    Ok(lend(device, stream, slice.num_bytes(), slice.device_ptr_mut(stream), true))
}

fn stream_for<'d, T>(device: &'d Device, slice: &CudaSlice<T>) -> Result<&'d CudaStream> {
    let Stream { handle, context: Context { handle: context, .. }, owner, .. } = stream_of(device)?;
    let theirs = (slice.stream().cu_stream(), slice.context().cu_ctx());
    match owner {
        Owner::Cudarc(stream) if theirs == (*handle, *context) => Ok(stream),
        _ => Err(Error::WrongDevice { operand: "slice" }),
    }
}

fn lend<'m>(
    device: &Device,
    stream: &CudaStream,
    len: usize,
    (address, record_use): (u64, SyncOnDrop<'m>),
    writable: bool,
) -> Buffer<'m> {
    // The guard tells cudarc's other streams when the borrow ends. It does nothing, and so isn't
    // worth an allocation, unless cudarc tracks events.
    let tracks_events = stream.context().is_managing_stream_synchronization();
    let guard = tracks_events.then(|| Arc::new(record_use) as Arc<dyn Shared + 'm>);
    Buffer {
        device: device.clone(),
        address,
        len: len as u64,
        writable,
        storage: Storage::Pointer(guard),
    }
}
