//! Intel GPUs, through the SYCL library that `build.rs` compiles from `kernels/sycl`.
#![expect(unsafe_code, reason = "the kernels are behind a C interface")]

mod interface;
mod library;
mod probe;
mod queue;
pub mod raw;

use std::sync::Arc;

pub(crate) use probe::list;

use super::Engine;
use super::native::Native;
use crate::error::{Error, Result};
use crate::{Backend, Device, DeviceInfo};
use queue::Queue;

pub(crate) fn open(info: &DeviceInfo) -> Result<Arc<dyn Engine>> {
    Queue::open(info.index).map(Native::open)
}

/// A process gets one libstdc++, the first that is asked for. Vulkan drivers bring in the system's,
/// and with one older than its own, SYCL's runtime finds no device.
pub(crate) fn load_before_other_drivers() {
    // A failure is kept, for whoever asks for this back end.
    let _ = library::interface();
}

pub(super) fn queue_of(device: &Device) -> Result<&Queue> {
    Ok(&device.engine_as::<Native<Queue>>(Backend::Sycl)?.driver)
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: Backend::Sycl, reason: reason.into() }
}
