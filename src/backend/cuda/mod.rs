//! NVIDIA GPUs, through cudarc's raw bindings to the driver, and NVRTC.
#![expect(unsafe_code, reason = "the driver and NVRTC are C libraries")]

mod capture;
mod context;
pub mod cudarc019;
mod fault;
mod fences;
mod gpu;
mod graph;
mod launch;
mod libraries;
mod nvrtc;
mod probe;
pub mod raw;
#[cfg(all(test, feature = "conformance"))]
mod tests;
#[cfg(feature = "bench")]
pub(super) mod timing;

use std::sync::Arc;

use cudarc::driver::sys::CUresult;

pub(crate) use probe::list;

use super::Engine;
use super::native::Native;
use crate::error::{Error, Result};
use crate::{Backend, Device, DeviceInfo};
use gpu::Gpu;

pub(crate) fn open(info: &DeviceInfo) -> Result<Arc<dyn Engine>> {
    Gpu::open(info.index).map(Native::open)
}

fn gpu_of(device: &Device) -> Result<&Gpu> {
    Ok(&device.engine_as::<Native<Gpu>>(Backend::Cuda)?.driver)
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: Backend::Cuda, reason: reason.into() }
}

/// Turns the status of the driver's function `call` into a result.
#[inline]
fn check(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &str, status: CUresult) -> Error {
    let message = format!("{call} gave {status:?}");
    match status {
        // After these, every call in the context fails.
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUresult::CUDA_ERROR_ASSERT
        | CUresult::CUDA_ERROR_LAUNCH_FAILED
        | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
        | CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUresult::CUDA_ERROR_DEINITIALIZED => Error::DeviceLost { reason: message },
        _ => Error::Driver { backend: Backend::Cuda, message },
    }
}

/// Calls a driver function, and gives a result that names it. Needs an `unsafe` block around it.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use driver;
