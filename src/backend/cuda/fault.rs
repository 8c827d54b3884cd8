//! The row fault's word, in pinned host memory that the GPU writes to.

use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use cudarc::driver::sys;

use super::capture::Captures;
use super::context::Context;
use super::driver;
use crate::error::Result;

pub(super) struct FaultWord {
    host: *mut AtomicU32,
    /// Where kernels find it.
    pub address: u64,
}

impl FaultWord {
    /// A clear word. Another stream may be in a capture meanwhile.
    pub fn new(context: &Context, captures: &Captures) -> Result<Self> {
        let (_current, mut host, mut address) = (context.enter()?, null_mut(), 0);
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current, and the outputs are locals. The new memory starts a page,
        // and nothing else knows of it yet.
        captures.relaxed(|| unsafe {
            driver!(cuMemHostAlloc(&mut host, size_of::<AtomicU32>(), flags))?;
            host.cast::<AtomicU32>().write(AtomicU32::new(0));
            driver!(cuMemHostGetDevicePointer_v2(&mut address, host, 0))
                .inspect_err(|_| _ = sys::cuMemFreeHost(host))
        })?;
        Ok(Self { host: host.cast(), address })
    }

    pub fn get(&self) -> &AtomicU32 {
        // SAFETY: the memory lives until `free`, and kernels only store whole words to it.
        unsafe { &*self.host }
    }

    /// # Safety
    /// The context is current, and neither a kernel nor the host uses the word again.
    pub unsafe fn free(&mut self, captures: &Captures) {
        // SAFETY: `new` allocated it, and the caller vouches for the rest.
        captures.relaxed(|| unsafe { sys::cuMemFreeHost(self.host.cast()) });
    }
}
