//! Numbered events, which tell when a stream that may be gone by then has finished.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};

use super::driver;
use crate::error::Result;

/// All its methods need the device's context to be current.
#[derive(Default)]
pub(super) struct Fences(Mutex<HashMap<usize, CUevent>>);

impl Fences {
    fn events(&self) -> MutexGuard<'_, HashMap<usize, CUevent>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// `stream` is a stream of the current context.
    pub unsafe fn place(&self, fence: usize, stream: CUstream) -> Result<()> {
        let mut events = self.events();
        let event = events.entry(fence).or_insert(null_mut());
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the event is created before it is recorded, and the caller vouches for the stream.
        unsafe {
            if event.is_null() {
                driver!(cuEventCreate(event, flags))?;
            }
            driver!(cuEventRecord(*event, stream))
        }
    }

    pub fn has_passed(&self, fence: usize) -> bool {
        // SAFETY: the event is alive while the lock is held, or is null, which the driver refuses.
        let query = |&event| unsafe { sys::cuEventQuery(event) };
        self.events().get(&fence).map(query) == Some(CUresult::CUDA_SUCCESS)
    }

    pub fn clear(&self) {
        for (_, event) in self.events().drain() {
            // SAFETY: the event is not used again, or is null, which the driver refuses.
            unsafe { sys::cuEventDestroy_v2(event) };
        }
    }
}
