//! One in-order SYCL queue: its memory, its compiled kernels and its launches.

use std::ffi::{CString, c_void};
use std::sync::{Mutex, PoisonError};

use bytemuck::Zeroable;

use super::interface::{Description, Handle, Interface, Status, Variant};
use super::library::interface;
use crate::DeviceInfo;
use crate::backend::native::Driver;
use crate::error::{Error, Result};
use crate::plan::native::{Kernel, Launch, Target};

/// The one count that `kernels/sycl` instantiates: enough for a thread to hold whole pairs.
const CHUNK_COUNTS: &[u32] = &[2];

pub(super) struct Queue {
    interface: &'static Interface,
    handle: Handle,
    info: DeviceInfo,
    subgroup: u32,
    kernels: Mutex<Vec<Handle>>,
}

impl Queue {
    pub fn open(index: usize) -> Result<Self> {
        // SAFETY: the library checks the index.
        Self::new(|interface, description, handle| unsafe {
            (interface.open)(index as u32, description, handle)
        })
    }

    /// # Safety
    /// `queue` is null, or points to a `sycl::queue` of the runtime that the library uses.
    pub unsafe fn adopt(queue: *const c_void) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Self::new(|interface, description, handle| unsafe {
            (interface.adopt)(queue, description, handle)
        })
    }

    fn new(open: impl FnOnce(&Interface, &mut Description, &mut Handle) -> Status) -> Result<Self> {
        let interface = interface()?;
        let (mut description, mut handle) = (Description::zeroed(), Handle::default());
        open(interface, &mut description, &mut handle).check()?;
        // Made first, so that a refusal closes the handle.
        let (info, kernels) = (description.info(), Mutex::default());
        let mut queue = Self { interface, handle, info, subgroup: 0, kernels };
        queue.subgroup = description.subgroup()?;
        Ok(queue)
    }

    /// The `sycl::queue` itself.
    pub fn native(&self) -> *mut c_void {
        // SAFETY: the handle lives as long as `self`.
        unsafe { (self.interface.queue)(self.handle) }
    }

    /// # Safety
    /// Both ranges are the host's or the device's memory until the copy has finished.
    unsafe fn enqueue_copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        // SAFETY: the handle lives as long as `self`, and the caller vouches for the ranges.
        unsafe { (self.interface.copy)(self.handle, to, from, len) }.check()
    }
}

impl Driver for Queue {
    type Function = Handle;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Target {
        // With one count of chunks, the device's size decides nothing.
        let resident_threads = 0;
        Target { subgroup: self.subgroup, resident_threads, chunk_counts: CHUNK_COUNTS, fault: 0 }
    }

    fn allocate(&self, len: u64) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { (self.interface.allocate)(self.handle, len, &mut address) };
        status.check().inspect_err(|_| self.free(address))?;
        if address == 0 { Err(Error::OutOfMemory { bytes: len }) } else { Ok(address) }
    }

    fn free(&self, address: u64) {
        // SAFETY: the address is null or `allocate`'s, and the library waits for the work in flight.
        unsafe { (self.interface.free)(self.handle, address) }
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the trait's contract covers the device range, and the copy ends before `bytes`
        // is given back.
        unsafe { self.enqueue_copy(bytes.as_ptr() as u64, address, bytes.len() as u64) }?;
        self.synchronize()
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        unsafe { self.enqueue_copy(address, bytes.as_mut_ptr() as u64, bytes.len() as u64) }?;
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { (self.interface.wait)(self.handle) }.check()
    }

    fn load(&self, kernel: &Kernel) -> Result<Handle> {
        let family = CString::new(kernel.family()).unwrap_or_default();
        let variant = Variant {
            family: family.as_ptr(),
            spec: kernel.spec_words().as_ptr(),
            subgroup: self.subgroup,
            shared_bytes: kernel.shared_bytes(self.subgroup),
        };
        let mut loaded = Handle::default();
        // SAFETY: the words mirror the spec of that family, and the library copies them.
        unsafe { (self.interface.load)(self.handle, &variant, &mut loaded) }.check()?;
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).push(loaded);
        Ok(loaded)
    }

    fn launch(&self, function: Handle, launch: &Launch) -> Result<()> {
        let args = launch.args.bytes().as_ptr();
        // SAFETY: the bytes mirror the kernel's arguments, and the library copies them. The trait's
        // contract covers the addresses in them, and `free` waits for the launch.
        unsafe { (self.interface.launch)(self.handle, function, args, launch.groups) }.check()
    }

    #[cfg(feature = "bench")]
    fn copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        // SAFETY: the trait's contract covers both ranges, and `free` waits for the copy.
        unsafe { self.enqueue_copy(from, to, len) }
    }

    /// By the host's clock: SYCL's own needs a queue that pays for profiling at every launch.
    #[cfg(feature = "bench")]
    fn time(
        &self,
        submit: &dyn Fn() -> Result<()>,
        replays: u32,
        samples: u32,
    ) -> Result<Vec<f64>> {
        submit()?;
        self.synchronize()?;
        let sample = |_| {
            let start = std::time::Instant::now();
            (0..replays).try_for_each(|_| submit())?;
            self.synchronize().map(|()| start.elapsed().as_secs_f64())
        };
        (0..samples).map(sample).collect()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let kernels = self.kernels.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: no handle is used again, and closing waits for the kernels in flight.
        unsafe {
            (self.interface.close)(self.handle);
            kernels.drain(..).for_each(|kernel| (self.interface.unload)(kernel));
        }
    }
}
