//! Working on an engine's own CUDA stream and memory, by raw handles.
//!
//! No cudarc type appears here, so this serves an engine on any cudarc version or on none.
//! [`cudarc019`](crate::cudarc019) does the same safely.

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::graph::Executable;
use super::stream::{Owner, Stream};
use super::stream_of;
use crate::backend::native::Native;
use crate::error::Result;
use crate::tensor::Storage;
use crate::{Buffer, Device};

/// A device that launches on the caller's `CUstream` or `cudaStream_t`.
///
/// # Safety
///
/// - `stream` and its context stay alive until the device, and all that was made from it, is
///   dropped.
/// - The null, legacy and per-thread handles mean the context that is current on this thread. With
///   the per-thread handle, the device is used from this thread only.
/// - While the stream is being captured, the rules of [`Graph::capture`] hold.
pub unsafe fn adopt_stream(stream: *mut c_void) -> Result<Device> {
    // SAFETY: the caller's promise is the same.
    Native::open(unsafe { Stream::adopt(stream.cast(), Owner::Caller) }?).map(Device::new)
}

/// Views `len` bytes of the caller's device memory as a buffer. This allocates nothing.
///
/// # Safety
///
/// - The bytes from `address` on are memory that the device's GPU can read, and write if an
///   operation or [`Buffer::write`] has them as its output.
/// - They stay allocated for `'m`, and until the work launched on them has finished. Freeing them
///   in the order of the device's stream is enough for the latter.
/// - Any use of them on another stream or on the host is ordered against that work.
pub unsafe fn adopt_memory<'m>(device: &Device, address: u64, len: u64) -> Result<Buffer<'m>> {
    stream_of(device)?;
    Ok(Buffer {
        device: device.clone(),
        address,
        len,
        writable: true,
        storage: Storage::Pointer(None),
    })
}

/// The device's `CUstream`, for the caller's own kernels. It lives as long as the device does, and
/// must not be destroyed.
pub fn stream(device: &Device) -> Result<*mut c_void> {
    Ok(stream_of(device)?.handle.cast())
}

/// The device pointer to the buffer's first byte, valid as long as the buffer is.
pub fn address(buffer: &Buffer<'_>) -> Result<u64> {
    buffer.require_memory()?;
    stream_of(buffer.device()).map(|_| buffer.address)
}

/// Switches programmatic dependent launch, which is on by default from sm_90 on.
///
/// With it, a kernel works out its addresses while the one before it finishes. It reads no operand
/// until that kernel is done, so results are the same either way.
pub fn set_dependent_launch(device: &Device, enabled: bool) -> Result<()> {
    stream_of(device).map(|stream| stream.dependent_launch.store(enabled, Relaxed))
}

/// Calls captured in a CUDA graph. Each replay reads the latest positions, slots and data.
///
/// An engine with graphs of its own needs none of this: calls on its stream are captured like any
/// other launch, under the same rules.
pub struct Graph {
    executable: Executable,
    device: Device,
}

impl Graph {
    /// Records the launches that `calls` makes on `device`, without running them.
    ///
    /// # Safety
    ///
    /// - Every operand and [`RopeTable`](crate::RopeTable) of those calls outlives the last replay,
    ///   and memory that was only lent stays lent.
    /// - Until this returns, nothing allocates, drops, reads or writes a buffer of the device, and
    ///   no other thread uses it.
    pub unsafe fn capture(device: &Device, calls: impl FnOnce() -> Result<()>) -> Result<Self> {
        Ok(Self {
            executable: Executable::capture(stream_of(device)?, calls)?,
            device: device.clone(),
        })
    }

    /// Replays the calls without waiting for them.
    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: this is the stream it was captured on, and `capture`'s caller vouched for the
        // memory.
        unsafe { self.executable.launch(stream_of(&self.device)?) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
