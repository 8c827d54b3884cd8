//! The caller's CUDA streams and SYCL queues.

use std::ffi::c_void;

use kvrope::{Backend, Stream};

use crate::argument::give;
use crate::device::{Device, device_at};
use crate::status::{Failure, Result, Status, guard};

/// Null can't stand for the device's own stream, since it is CUDA's default one.
pub const OWN_STREAM: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

pub(crate) unsafe fn stream_at(device: &kvrope::Device, stream: *mut c_void) -> Result<Stream> {
    match device.backend() {
        _ if stream == OWN_STREAM => Ok(device.stream()),
        #[cfg(feature = "cuda")]
        // SAFETY: by the contract, it is a stream of the device's context.
        Backend::Cuda => Ok(unsafe { kvrope::cuda::borrow_stream(device, stream) }?),
        #[cfg(feature = "sycl")]
        Backend::Sycl if !stream.is_null() => {
            // SAFETY: by the contract, it is a queue of the device's context.
            Ok(unsafe { kvrope::sycl::borrow_queue(device, stream) }?)
        }
        backend => Err(Failure::argument(format!(
            "`stream` is {stream:p}, which names no stream of a {backend} device; use \
             KVROPE_OWN_STREAM"
        ))),
    }
}

pub(crate) unsafe fn adopt(backend: Backend, stream: *mut c_void) -> Result<kvrope::Device> {
    match backend {
        #[cfg(feature = "cuda")]
        Backend::Cuda if stream != OWN_STREAM => {
            // SAFETY: by the contract, it is a stream that outlives the device.
            Ok(unsafe { kvrope::cuda::adopt_stream(stream) }?)
        }
        #[cfg(feature = "sycl")]
        Backend::Sycl if stream != OWN_STREAM && !stream.is_null() => {
            // SAFETY: by the contract, it is a queue.
            Ok(unsafe { kvrope::sycl::adopt_queue(stream) }?)
        }
        _ => {
            // Where this build or machine lacks the back end, that is the better explanation.
            kvrope::Device::list(backend)?;
            Err(Failure::argument(format!("`stream` is {stream:p}, which {backend} can't adopt")))
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_synchronize(device: *const Device, stream: *mut c_void) -> Status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { stream_at(device_at(device)?, stream) }?.synchronize()?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_take_row_fault(
    device: *const Device,
    stream: *mut c_void,
    raised: *mut u32,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        give("raised", raised, || {
            Ok(stream_at(device_at(device)?, stream)?.take_row_fault()?.into())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_check_row_fault(device: *const Device) -> Status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { device_at(device) }?.check_row_fault()?))
}
