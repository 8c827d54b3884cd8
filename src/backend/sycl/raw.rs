//! Working on an engine's own `sycl::queue` and USM memory, by raw pointers.
//!
//! The engine's SYCL code must use the same `libsycl.so` as this crate's, so build both with one
//! version of oneAPI.

use std::ffi::c_void;

use super::queue::Queue;
use super::queue_of;
use crate::backend::StreamId;
use crate::backend::native::Native;
use crate::error::Result;
use crate::tensor::Storage;
use crate::{Buffer, Device, Stream};

/// A device that launches on the caller's `sycl::queue`, which is refused unless it is in-order.
///
/// The device keeps a copy of the queue, so the original may go. Asynchronous errors stay with the
/// queue's own handler, for the caller's next `wait_and_throw`.
///
/// # Safety
///
/// `queue` points to a `sycl::queue` of the SYCL runtime that this crate uses.
pub unsafe fn adopt_queue(queue: *const c_void) -> Result<Device> {
    // SAFETY: the caller's promise is the same.
    unsafe { Queue::adopt(queue) }.map(Native::open).map(Device::new)
}

/// Names another in-order `sycl::queue` of the device and its context, to launch on.
///
/// This compiles, allocates and waits for nothing. The device's kernels, tables, prepared calls and
/// memory all serve the queue as they are.
///
/// # Safety
///
/// - `queue` points to a `sycl::queue` of the SYCL runtime that this crate uses, for as long as the
///   result is used.
/// - The device, and every operand and [`RopeTable`](crate::RopeTable) of a call, stays alive until
///   the work on `queue` has finished: a drop waits only for the device's own queue.
/// - That work is ordered against any other use of the same memory. New memory is cleared on the
///   device's own queue, so call [`Device::synchronize`] after allocating.
pub unsafe fn borrow_queue(device: &Device, queue: *const c_void) -> Result<Stream> {
    // SAFETY: the caller's promise is the same.
    unsafe { queue_of(device)?.admit(queue) }?;
    Ok(Stream::new(device, StreamId::Lent(queue as usize)))
}

/// Views `len` bytes of the caller's USM memory as a buffer. This allocates nothing.
///
/// # Safety
///
/// - The bytes from `address` on are a device, shared or host allocation in the context of the
///   device's queue, and one that its device can access.
/// - They stay allocated for `'m`, and until the work launched on them has finished. `sycl::free`
///   does not wait for that.
/// - Any use of them on another queue or on the host is ordered against that work.
pub unsafe fn adopt_memory<'m>(device: &Device, address: u64, len: u64) -> Result<Buffer<'m>> {
    queue_of(device)?;
    Ok(Buffer {
        device: device.clone(),
        address,
        len,
        writable: true,
        storage: Storage::Pointer(None),
    })
}

/// A pointer to the device's `sycl::queue`, for the caller's own kernels. It lives as long as the
/// device does, and must not be deleted.
pub fn queue(device: &Device) -> Result<*mut c_void> {
    queue_of(device).map(Queue::native)
}

/// The USM pointer to the buffer's first byte, valid as long as the buffer is.
pub fn address(buffer: &Buffer<'_>) -> Result<u64> {
    buffer.require_memory()?;
    queue_of(buffer.device()).map(|_| buffer.address)
}
