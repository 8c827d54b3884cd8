//! What scratch memory needs to know of a stream's capture. cudarc binds these functions under
//! names that change with the CUDA version of the build, so they are bound here.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUresult, CUstream};

use super::{check, libraries, unavailable};
use crate::backend::native::symbols;
use crate::error::Result;

type UserObject = *mut c_void;

const STATUS_ACTIVE: u32 = 1;
const MODE_RELAXED: u32 = 2;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE_TO_GRAPH: u32 = 1;

symbols! {
    struct Api in "cu" {
        fn StreamGetCaptureInfo_v2(
            stream: CUstream, status: &mut u32, id: &mut u64, graph: &mut CUgraph,
            dependencies: *mut c_void, count: *mut usize
        ) -> CUresult;
        fn ThreadExchangeStreamCaptureMode(mode: &mut u32) -> CUresult;
        fn UserObjectCreate(
            object: &mut UserObject, pointer: *const (), destroy: unsafe extern "C" fn(*const ()),
            references: u32, flags: u32
        ) -> CUresult;
        fn GraphRetainUserObject(
            graph: CUgraph, object: UserObject, references: u32, flags: u32
        ) -> CUresult;
    }
}

pub(super) struct Captures(Api);

impl Captures {
    pub fn new() -> Result<Self> {
        // SAFETY: those are the functions' types in every driver since 11.3.
        let api = libraries::driver().and_then(|driver| unsafe { Api::bind(driver) }.ok());
        api.map(Self).ok_or_else(|| unavailable("the driver has no user objects; update it"))
    }

    /// The number of the capture that `stream` is in, and its graph.
    ///
    /// # Safety
    /// The stream belongs to the current context.
    pub unsafe fn of(&self, stream: CUstream) -> Result<Option<(u64, CUgraph)>> {
        let (mut status, mut id, mut graph) = (0, 0, null_mut());
        // SAFETY: the caller vouches for the stream, and the last two outputs are optional.
        let found = unsafe {
            let ask = self.0.StreamGetCaptureInfo_v2;
            ask(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut())
        };
        check("cuStreamGetCaptureInfo", found)?;
        Ok((status == STATUS_ACTIVE).then_some((id, graph)))
    }

    /// Has the graph that `stream` is being captured into drop `token`, once the graph and all that
    /// was instantiated from it are gone and have finished.
    ///
    /// # Safety
    /// As for [`of`](Self::of).
    pub unsafe fn give(&self, stream: CUstream, token: Arc<()>) -> Result<()> {
        unsafe extern "C" fn destroy(token: *const ()) {
            // SAFETY: the driver calls this once, with the pointer from `into_raw`.
            drop(unsafe { Arc::from_raw(token) });
        }
        // SAFETY: the caller's promise is the same.
        let Some((_, graph)) = unsafe { self.of(stream) }? else { return Ok(()) };
        let (mut object, token) = (null_mut(), Arc::into_raw(token));
        // SAFETY: the graph lives while it is being captured, and takes the one reference.
        unsafe {
            let created =
                (self.0.UserObjectCreate)(&mut object, token, destroy, 1, NO_DESTRUCTOR_SYNC);
            check("cuUserObjectCreate", created)?;
            let retained = (self.0.GraphRetainUserObject)(graph, object, 1, MOVE_TO_GRAPH);
            check("cuGraphRetainUserObject", retained)
        }
    }

    /// Makes a call that a capture would refuse, although it touches no stream.
    pub fn relaxed<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut mode = MODE_RELAXED;
        // SAFETY: it only swaps this thread's mode with the local.
        let mut swap = || unsafe { (self.0.ThreadExchangeStreamCaptureMode)(&mut mode) };
        swap();
        let result = call();
        swap();
        result
    }
}
