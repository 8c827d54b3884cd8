//! What a back end provides. Only the modules below this one name a vendor's crate or use `unsafe`.
//!
//! Calls arrive validated, so a back end fails only for what a caller can't foresee.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod host;
#[cfg(any(feature = "cuda", feature = "sycl"))]
mod native;
pub(crate) mod reference;
#[cfg(feature = "sycl")]
pub(crate) mod sycl;
#[cfg(feature = "bench")]
pub(crate) mod timing;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::any::Any;
use std::fmt::Display;
use std::pin::Pin;
use std::sync::Arc;
use std::thread::ThreadId;

use crate::error::{Error, Result};
use crate::op::{Call, Op};
use crate::tensor::Storage;
use crate::{Backend, Bound, Buffer, Device, DeviceInfo};

/// `Send + Sync`, except in a browser, where GPU handles are neither.
#[cfg(not(target_arch = "wasm32"))]
pub(crate) trait Shared: Send + Sync {}
#[cfg(not(target_arch = "wasm32"))]
impl<T: Send + Sync> Shared for T {}
#[cfg(not(target_arch = "wasm32"))]
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

#[cfg(target_arch = "wasm32")]
pub(crate) trait Shared {}
#[cfg(target_arch = "wasm32")]
impl<T> Shared for T {}
#[cfg(target_arch = "wasm32")]
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// The outcome of work that didn't have to wait.
pub(crate) fn ready<'a, T: Shared + 'a>(result: Result<T>) -> Pending<'a, T> {
    Box::pin(std::future::ready(result))
}

/// Where work goes. A back end with one queue is only ever given its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamId {
    Own,
    /// The caller's `CUstream`, or the address of its `sycl::queue`.
    Lent(usize),
}

/// Launches that are known to run one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timeline {
    pub stream: StreamId,
    /// For a handle that names another stream on each thread.
    pub thread: Option<ThreadId>,
    /// For a stream that is being captured, since its graph can be replayed on any other.
    pub capture: Option<u64>,
}

impl Timeline {
    pub fn of(stream: StreamId) -> Self {
        Self { stream, thread: None, capture: None }
    }
}

/// One GPU, with its memory, its kernels and its row fault. Memory is allocated, freed and
/// transferred in the order of its own stream.
pub(crate) trait Engine: Shared + Any {
    fn info(&self) -> &DeviceInfo;

    /// `len` zeroed bytes, possibly none, and their address.
    fn allocate(&self, len: u64) -> Result<(u64, Storage<'static>)>;

    /// The bytes of [`Role::Scratch`](crate::op::Role::Scratch) that `op` gets. They hold anything
    /// at first. A need that doesn't grow with a call's sizes keeps prepared calls from allocating.
    fn scratch_bytes(&self, _op: &Op) -> u64 {
        0
    }

    /// Memory that any stream can use at once, also one that is being captured.
    fn allocate_scratch(&self, len: u64) -> Result<(u64, Storage<'static>)> {
        self.allocate(len)
    }

    /// For how many timelines preparing a call reserves scratch.
    fn expected_timelines(&self) -> usize {
        1
    }

    fn timeline(&self, stream: StreamId) -> Result<Timeline> {
        Ok(Timeline::of(stream))
    }

    /// Keeps `token` for as long as the graph that `stream` is being captured into can run.
    fn give_to_graph(&self, _stream: StreamId, _token: Arc<()>) -> Result<()> {
        Ok(())
    }

    /// Moves the fence of this number behind the work that `stream` has now. Says whether it could.
    fn place_fence(&self, _fence: usize, _stream: StreamId) -> bool {
        false
    }

    /// Whether all the work before a placed fence is known to be done.
    fn has_passed(&self, _fence: usize) -> bool {
        false
    }

    /// The range is inside `buffer` and not empty, and may start and end at any byte.
    fn write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Like [`write`](Self::write), for a back end whose `write` waits for the stream.
    fn enqueue_write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write(buffer, offset, bytes)
    }

    /// The range is as in [`write`](Self::write).
    fn read<'a>(&'a self, buffer: &'a Buffer<'_>, offset: u64, len: u64) -> Pending<'a, Vec<u8>>;

    fn synchronize(&self, stream: StreamId) -> Pending<'_, ()>;

    /// Takes the row fault without waiting. It covers at least the launches that a
    /// [`read`](Self::read) or a [`synchronize`](Self::synchronize) has waited for.
    fn take_row_fault(&self) -> bool;

    /// Plans `call`, to see whether it is within this back end's limits, and shows each kernel that
    /// it would launch. Operands may be placeholders.
    fn check(&self, _call: &Call<'_, '_>, _show: &mut dyn FnMut(&dyn Display)) -> Result<()> {
        Ok(())
    }

    /// Launches `call`, compiling only the kernels that it needs.
    fn run(&self, stream: StreamId, call: &Call<'_, '_>) -> Result<()>;

    /// Compiles enough to run every call with this one's [`Signature`](crate::op::Signature).
    /// Operands may be empty or placeholders.
    fn prepare(self: Arc<Self>, call: &Call<'_, '_>) -> Result<Box<dyn Program>>;

    /// Kernels compiled or loaded so far.
    fn kernel_count(&self) -> usize;
}

/// The kernels of one signature. No method compiles.
pub(crate) trait Program: Shared {
    fn run(&self, stream: StreamId, call: &Call<'_, '_>) -> Result<()>;

    fn bind(&self, call: &Call<'_, '_>) -> Result<Box<dyn Launches>>;

    /// Whether the largest launch of `call` is of a general kernel, given these to choose from.
    fn is_general(&self, _call: &Call<'_, '_>, _among: Kernels) -> Result<bool> {
        Ok(false)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kernels {
    Prepared,
    Any,
}

/// One call, planned and with its arguments fixed.
pub(crate) trait Launches: Shared + Any {
    /// `bound` owns `self`, and keeps the operands alive.
    fn launch(&self, stream: StreamId, bound: &Bound<'_>) -> Result<()>;

    /// Makes later launches take only the first `tokens` of `whole`, the call as it was first bound.
    /// A back end for which binding that part is as cheap declines, with `false`.
    fn set_tokens(
        &mut self,
        _device: &Device,
        _whole: &Call<'_, '_>,
        _tokens: u64,
    ) -> Result<bool> {
        Ok(false)
    }

    /// A description of each launch, which starts with its kernel family.
    fn kernels(&self) -> Vec<String>;
}

/// The devices of `backend`: at least one, or [`Error::Unavailable`] with the remedy.
pub(crate) async fn list(backend: Backend) -> Result<Vec<DeviceInfo>> {
    #[cfg(feature = "sycl")]
    if backend == Backend::Wgpu {
        sycl::load_before_other_drivers();
    }
    match backend {
        #[cfg(feature = "cuda")]
        Backend::Cuda => cuda::list(),
        #[cfg(feature = "sycl")]
        Backend::Sycl => sycl::list(),
        Backend::Cpu => Ok(vec![host::info(&cpu::Cpu::detect())]),
        Backend::Reference => Ok(vec![host::info(&reference::Reference)]),
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => wgpu::list().await,
        #[allow(unreachable_patterns, reason = "a build can have every back end")]
        _ => Err(not_built(backend)),
    }
}

/// Opens a device that [`list`] gave.
pub(crate) async fn open(info: &DeviceInfo) -> Result<Arc<dyn Engine>> {
    match info.backend {
        #[cfg(feature = "cuda")]
        Backend::Cuda => cuda::open(info),
        #[cfg(feature = "sycl")]
        Backend::Sycl => sycl::open(info),
        Backend::Cpu => Ok(host::open(cpu::Cpu::detect())),
        Backend::Reference => Ok(host::open(reference::Reference)),
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => wgpu::open(info).await,
        #[allow(unreachable_patterns, reason = "a build can have every back end")]
        backend => Err(not_built(backend)),
    }
}

fn not_built(backend: Backend) -> Error {
    let reason = format!("this build leaves it out; enable the cargo feature `{backend}`");
    Error::Unavailable { backend, reason }
}
