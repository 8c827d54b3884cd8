//! The functions and structs of `kernels/sycl/interface.cpp`, which explains them.

use std::ffi::{CStr, c_char, c_void};

use bytemuck::Zeroable;

use crate::Backend;
use crate::backend::native::symbols;
use crate::error::{Error, Result};

/// A C++ object that only the library looks into.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(in crate::backend) struct Handle(*mut c_void);

// SAFETY: a handle is to a queue or a kernel, and SYCL's objects aren't tied to a thread.
unsafe impl Send for Handle {}
// SAFETY: SYCL's objects are thread-safe, and the library locks what it adds to them.
unsafe impl Sync for Handle {}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct Description {
    pub name: [u8; 256],
    pub driver: [u8; 256],
    pub memory: u64,
    pub largest_buffer: u64,
    pub index: u32,
    pub vendor: u32,
    pub is_gpu: u32,
    pub shares_host_memory: u32,
    pub has_aspects: u32,
    pub subgroups: u32,
    pub compute_units: u32,
    pub padding: u32,
}

#[repr(C)]
pub(super) struct Variant {
    pub family: *const c_char,
    pub spec: *const u32,
    pub subgroup: u32,
    pub shared_bytes: u32,
}

/// Null, or the message of the exception that a call caught.
#[must_use]
#[repr(transparent)]
pub(super) struct Status(*const c_char);

impl Status {
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only the library makes a status. It can't leave its thread, and points to a C
        // string that lives as long as that thread.
        let message = unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned();
        // SYCL has no error code for this, but its runtime names the driver's.
        Err(match message.contains("UR_RESULT_ERROR_DEVICE_LOST") {
            true => Error::DeviceLost { reason: message },
            false => Error::Driver { backend: Backend::Sycl, message },
        })
    }
}

symbols! {
    pub(super) struct Interface in "kvrope_" {
        fn count_devices(count: &mut u32) -> Status;
        fn describe(index: u32, description: &mut Description) -> Status;
        fn open(index: u32, description: &mut Description, opened: &mut Handle) -> Status;
        fn adopt(queue: *const c_void, description: &mut Description, opened: &mut Handle) -> Status;
        fn close(own: Handle);
        fn allocate_fault(own: Handle, word: &mut u64) -> Status;
        fn queue(own: Handle) -> *mut c_void;
        fn admit(own: Handle, lent: *const c_void) -> Status;
        fn wait(own: Handle, lent: *const c_void) -> Status;
        fn allocate(own: Handle, len: u64, memory: &mut u64) -> Status;
        fn free(own: Handle, memory: u64);
        fn copy(own: Handle, to: u64, from: u64, len: u64) -> Status;
        fn stage(own: Handle, to: u64, from: *const u8, len: u64) -> Status;
        fn load(own: Handle, variant: &Variant, kernel: &mut Handle) -> Status;
        fn unload(kernel: Handle);
        fn launch(own: Handle, lent: *const c_void, kernel: Handle, args: *const u8, groups: u32) -> Status;
    }
}
