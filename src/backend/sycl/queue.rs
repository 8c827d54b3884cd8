//! One SYCL device with its own in-order queue: its memory, its compiled kernels, and launches on
//! any queue of its context.

use std::ffi::{CString, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, PoisonError};

use bytemuck::Zeroable;

use super::interface::{Description, Handle, Interface, Status, Variant};
use super::library::interface;
use crate::backend::StreamId;
use crate::backend::native::Driver;
use crate::error::{Error, Result};
use crate::plan::native::{Kernel, Launch, Target};
use crate::{Buffer, DeviceInfo};

/// Two chunks are enough for a thread to hold whole pairs. `KVROPE_SYCL_CHUNKS` asks for another of
/// CUDA's counts, which `kernels/sycl` instantiates only for tests.
fn chunk_counts() -> Result<&'static [u32]> {
    match std::env::var("KVROPE_SYCL_CHUNKS").unwrap_or_default().as_str() {
        "" | "2" => Ok(&[2]),
        "1" => Ok(&[1]),
        "4" => Ok(&[4]),
        other => {
            let (name, known) = (other.into(), "1, 2, 4".into());
            Err(Error::UnknownName { what: "KVROPE_SYCL_CHUNKS", name, known })
        }
    }
}

pub(in crate::backend) struct Queue {
    interface: &'static Interface,
    handle: Handle,
    info: DeviceInfo,
    subgroup: u32,
    multiprocessors: u32,
    chunk_counts: &'static [u32],
    kernels: Mutex<Vec<Handle>>,
    /// The address of the row fault's word, on the host and on the device alike.
    fault: u64,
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
        let (interface, chunk_counts) = (interface()?, chunk_counts()?);
        let (mut description, mut handle) = (Description::zeroed(), Handle::default());
        open(interface, &mut description, &mut handle).check()?;
        // Made first, so that a refusal closes the handle.
        let (info, kernels) = (description.info(), Mutex::default());
        // Intel's compute unit is a vector engine, and four of those are as wide as a multiprocessor.
        let multiprocessors = (description.compute_units / 4).max(4);
        let mut queue = Self {
            interface,
            handle,
            info,
            subgroup: 0,
            multiprocessors,
            chunk_counts,
            kernels,
            fault: 0,
        };
        queue.subgroup = description.subgroup()?;
        // SAFETY: the handle was just opened, and closing it frees the word.
        unsafe { (interface.allocate_fault)(handle, &mut queue.fault) }.check()?;
        Ok(queue)
    }

    /// The `sycl::queue` itself.
    pub fn native(&self) -> *mut c_void {
        // SAFETY: the handle lives as long as `self`.
        unsafe { (self.interface.queue)(self.handle) }
    }

    /// Refuses a queue that can't run this device's kernels in order.
    ///
    /// # Safety
    /// As for [`adopt`](Self::adopt).
    pub unsafe fn admit(&self, queue: *const c_void) -> Result<()> {
        // SAFETY: the handle lives as long as `self`, and the caller vouches for the queue.
        unsafe { (self.interface.admit)(self.handle, queue) }.check()
    }

    /// The vendor's own copy, for the benchmark runner, which holds both buffers on this device.
    pub fn copy(&self, from: &Buffer<'_>, to: &Buffer<'_>) -> Result<()> {
        // SAFETY: both buffers hold that many bytes, and `free` waits for the copy.
        unsafe { self.enqueue_copy(from.address, to.address, from.len.min(to.len)) }
    }

    /// # Safety
    /// Both ranges are the host's or the device's memory until the copy has finished.
    unsafe fn enqueue_copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        // SAFETY: the handle lives as long as `self`, and the caller vouches for the ranges.
        unsafe { (self.interface.copy)(self.handle, to, from, len) }.check()
    }
}

/// The library takes null for the own queue.
fn lent(stream: StreamId) -> *const c_void {
    match stream {
        StreamId::Own => std::ptr::null(),
        StreamId::Lent(queue) => queue as *const c_void,
    }
}

impl Driver for Queue {
    type Function = Handle;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Target {
        let Self { subgroup, multiprocessors, chunk_counts, fault, .. } = *self;
        // With one count of chunks, the number of threads decides nothing.
        let (resident_threads, tensor_cores) = (0, None);
        Target { subgroup, resident_threads, multiprocessors, tensor_cores, chunk_counts, fault }
    }

    fn row_fault(&self) -> &AtomicU32 {
        // SAFETY: the word lives as long as `self`, and kernels only store whole words to it.
        unsafe { AtomicU32::from_ptr(self.fault as *mut u32) }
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
        self.synchronize(StreamId::Own)
    }

    fn enqueue_write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr(), bytes.len() as u64);
        // SAFETY: the trait's contract covers the device range, and the library copies the bytes.
        unsafe { (self.interface.stage)(self.handle, address, from, len) }.check()
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        unsafe { self.enqueue_copy(address, bytes.as_mut_ptr() as u64, bytes.len() as u64) }?;
        self.synchronize(StreamId::Own)
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        // SAFETY: the handle lives as long as `self`, and a lent queue's owner vouches for it.
        unsafe { (self.interface.wait)(self.handle, lent(stream)) }.check()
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

    fn launch(&self, stream: StreamId, function: Handle, launch: &Launch) -> Result<()> {
        let args = launch.args.bytes().as_ptr();
        // SAFETY: the bytes mirror the kernel's arguments, and the library copies them. The trait's
        // contract covers the addresses in them, and `free` waits for the own queue. Whoever lends
        // another keeps the memory alive for it.
        unsafe { (self.interface.launch)(self.handle, lent(stream), function, args, launch.groups) }
            .check()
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
