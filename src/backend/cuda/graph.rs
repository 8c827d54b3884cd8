//! CUDA graphs: capturing, replaying, and timing replays.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraphExec};

use super::driver;
use super::stream::Stream;
use crate::error::Result;

/// An instantiated graph.
pub(super) struct Executable(CUgraphExec);

// SAFETY: a graph isn't tied to a thread.
unsafe impl Send for Executable {}
// SAFETY: a graph must not be used by two threads at once, and each use takes `&mut self`.
unsafe impl Sync for Executable {}

impl Executable {
    /// Records what `submit` puts on `stream`, without running it.
    pub fn capture(stream: &Stream, submit: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _current = stream.context.enter()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive and its context current.
        unsafe { driver!(cuStreamBeginCapture_v2(stream.handle, mode)) }?;
        // A panic must not leave the stream capturing.
        let submitted = catch_unwind(AssertUnwindSafe(submit));
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: as above, and the pointers are to locals. An executable doesn't need its graph,
        // and destroying a null graph is refused.
        let instantiated = unsafe {
            let ended = driver!(cuStreamEndCapture(stream.handle, &mut graph));
            let result = submitted.map(|submitted| {
                submitted.and(ended)?;
                driver!(cuGraphInstantiateWithFlags(&mut executable, graph, 0))
            });
            sys::cuGraphDestroy(graph);
            result
        };
        instantiated.unwrap_or_else(|panic| resume_unwind(panic)).map(|()| Self(executable))
    }

    /// # Safety
    /// The graph was captured on `stream`, and all memory that it uses is still alive.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let _current = stream.context.enter()?;
        // SAFETY: the graph is alive, and the caller vouches for its memory.
        unsafe { driver!(cuGraphLaunch(self.0, stream.handle)) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the graph is not used again, and the driver waits for a replay in flight.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// Times replays of one graph with events, so that the host's launch cost is not in the figures.
#[cfg(feature = "bench")]
pub(super) fn time(
    stream: &Stream,
    submit: &dyn Fn() -> Result<()>,
    replays: u32,
    samples: u32,
) -> Result<Vec<f64>> {
    struct Event(sys::CUevent);

    impl Drop for Event {
        fn drop(&mut self) {
            // SAFETY: the event is not used again, or is null, which the driver refuses.
            unsafe { sys::cuEventDestroy_v2(self.0) };
        }
    }

    // cudarc would panic on the missing symbol.
    if sys::CUDA_VERSION >= 13_000 && stream.context.gpu.driver_version < (12, 8) {
        return Err(super::unavailable(
            "timing needs a driver for CUDA 12.8, or a build with CUDARC_CUDA_VERSION=12000",
        ));
    }
    let _current = stream.context.enter()?;
    let mut graph = Executable::capture(stream, submit)?;
    let (mut start, mut end) = (Event(null_mut()), Event(null_mut()));
    // SAFETY: the context is current, the pointers are to locals, and `submit` borrows the graph's
    // memory until this function, which waits for each replay, returns.
    unsafe {
        driver!(cuEventCreate(&mut start.0, 0))?;
        driver!(cuEventCreate(&mut end.0, 0))?;
        let sample = |_| {
            // An untimed replay warms up, and keeps the GPU busy while the timed ones are queued.
            graph.launch(stream)?;
            driver!(cuEventRecord(start.0, stream.handle))?;
            (0..replays).try_for_each(|_| graph.launch(stream))?;
            driver!(cuEventRecord(end.0, stream.handle))?;
            driver!(cuEventSynchronize(end.0))?;
            let milliseconds = cudarc::driver::result::event::elapsed(start.0, end.0)
                .map_err(|error| super::failure("cuEventElapsedTime", error.0))?;
            Ok(f64::from(milliseconds) / 1e3)
        };
        (0..samples).map(sample).collect()
    }
}
