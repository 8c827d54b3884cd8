//! Working on an engine's own CUDA stream and memory, by raw handles.
//!
//! No cudarc type appears here, so this serves an engine on any cudarc version or on none.
//! [`cudarc019`](crate::cudarc019) does the same safely.

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::gpu::{Gpu, Owner};
use super::gpu_of;
use super::graph::Executable;
use crate::backend::StreamId;
use crate::backend::native::Native;
use crate::error::Result;
use crate::tensor::Storage;
use crate::{Buffer, Device, Stream};

/// A device whose own stream is the caller's `CUstream` or `cudaStream_t`.
///
/// This opens a device, with kernels of its own. For each further stream, use [`borrow_stream`].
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
    unsafe { Gpu::adopt(stream.cast(), Owner::Caller) }.map(Native::open).map(Device::new)
}

/// Names another `CUstream` or `cudaStream_t` of the device's context, to launch on.
///
/// This calls no driver function, so it may be done for every launch, and during a capture. The
/// device's kernels, tables, prepared calls and memory all serve the stream as they are.
///
/// # Safety
///
/// - `stream` belongs to the device's context, and stays alive while the result is used.
/// - The device, and every operand and [`RopeTable`](crate::RopeTable) of a call, stays alive until
///   the work on `stream` has finished: a drop waits only for the device's own stream.
/// - That work is ordered against any other use of the same memory. New memory is cleared on the
///   device's own stream, so call [`Device::synchronize`] after allocating.
/// - While the stream is being captured, the rules of [`Graph::capture`] hold.
pub unsafe fn borrow_stream(device: &Device, stream: *mut c_void) -> Result<Stream> {
    gpu_of(device).map(|_| Stream::new(device, StreamId::Lent(stream as usize)))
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
    gpu_of(device)?;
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
    Ok(gpu_of(device)?.stream.cast())
}

/// The device pointer to the buffer's first byte, valid as long as the buffer is.
pub fn address(buffer: &Buffer<'_>) -> Result<u64> {
    buffer.require_memory()?;
    gpu_of(buffer.device()).map(|_| buffer.address)
}

/// Switches programmatic dependent launch, which is on by default from sm_90 and CUDA 12.3 on.
///
/// With it, a kernel works out its addresses while the one before it finishes. It reads no operand
/// until that kernel is done, so results are the same either way.
pub fn set_dependent_launch(device: &Device, enabled: bool) -> Result<()> {
    gpu_of(device).map(|gpu| gpu.dependent_launch.store(enabled, Relaxed))
}

/// Lets the kernel after each of this device's start before that one has stored anything. It is off
/// by default, and saves a few tenths of a microsecond a launch from sm_90 on.
///
/// Switch it on only if every dependent launch that can follow reads none of the outputs before its
/// own `griddepcontrol.wait`, in its machine code too: compilers hoist `__restrict__` loads above
/// the wait, as they do in llama.cpp's attention. This crate's kernels and ordinary launches are
/// always fine. A captured graph keeps the setting that it was captured with.
pub fn set_early_release(device: &Device, enabled: bool) -> Result<()> {
    gpu_of(device).map(|gpu| gpu.early_release.store(enabled, Relaxed))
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
            executable: Executable::capture(gpu_of(device)?, calls)?,
            device: device.clone(),
        })
    }

    /// Replays the calls without waiting for them.
    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: this is the stream it was captured on, and `capture`'s caller vouched for the
        // memory.
        unsafe { self.executable.launch(gpu_of(&self.device)?) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
