//! One opened GPU: its memory, its loaded kernels, and launches on any stream of its context.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction, CUmodule, CUresult, CUstream};

use super::capture::Captures;
use super::context::Context;
use super::fault::FaultWord;
use super::fences::Fences;
use super::launch::{Grid, Launcher};
use super::nvrtc::Nvrtc;
use super::probe::Card;
use super::{check, driver, libraries, unavailable};
use crate::DeviceInfo;
use crate::backend::native::{Driver, KernelCache};
use crate::backend::{StreamId, Timeline};
use crate::error::{Error, Result};
use crate::plan::native::{Kernel, Launch, Target, TensorCores, source};

/// A kernel has to ask for more shared memory than this.
const USUAL_SHARED_BYTES: u32 = 48 << 10;
/// The driver copies this much pageable memory without waiting for the stream.
const STAGED_BYTES: usize = 64 << 10;
const FIRST_WITH_ASYNC_COPIES: u32 = 80;
const FIRST_WITH_DEPENDENT_LAUNCH: u32 = 90;
/// Graphs have had an edge for a dependent launch since this driver.
const FIRST_TO_CAPTURE_IT: (i32, i32) = (12, 3);

/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
pub(super) const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

/// Who keeps the device's own stream alive.
pub(super) enum Owner {
    This,
    Caller,
    Cudarc(Arc<CudaStream>),
}

pub(super) struct Gpu {
    pub stream: CUstream,
    pub context: Context,
    pub dependent_launch: AtomicBool,
    pub early_release: AtomicBool,
    info: DeviceInfo,
    architecture: u32,
    has_dependent_launch: bool,
    nvrtc: Nvrtc,
    pub launcher: Launcher,
    captures: Captures,
    fault: FaultWord,
    fences: Fences,
    target: Target,
    /// Whether memory can be allocated and freed in stream order.
    pooled: bool,
    cache: KernelCache,
    modules: Mutex<Vec<CUmodule>>,
    /// Last, since dropping it can end the context.
    pub owner: Owner,
}

// SAFETY: the driver's handles aren't tied to a thread, and each call makes the context current.
unsafe impl Send for Gpu {}
// SAFETY: the driver's functions are thread-safe, and this struct's own state is synchronised.
unsafe impl Sync for Gpu {}

#[derive(Clone, Copy)]
pub(super) struct Function {
    handle: CUfunction,
    shared_bytes: u32,
}

// SAFETY: a function is an immutable handle that any thread may launch.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let mut gpu = Self::new(Context::primary(Card::at(ordinal)?)?, null_mut(), Owner::Caller)?;
        let _current = gpu.context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a field.
        unsafe { driver!(cuStreamCreate(&mut gpu.stream, flags)) }?;
        gpu.owner = Owner::This;
        Ok(gpu)
    }

    /// # Safety
    /// `handle` is a stream, and it and its context outlive the result.
    pub unsafe fn adopt(handle: CUstream, owner: Owner) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Self::new(unsafe { Context::of(handle) }?, handle, owner)
    }

    fn new(context: Context, handle: CUstream, owner: Owner) -> Result<Self> {
        use CUdevice_attribute::*;
        let card = context.card;
        let (nvrtc, architecture) = (card.nvrtc()?, card.architecture()?);
        let captures = Captures::new()?;
        let gpu = Self {
            stream: handle,
            dependent_launch: AtomicBool::new(true),
            early_release: AtomicBool::new(false),
            info: card.describe(&nvrtc)?,
            architecture,
            has_dependent_launch: architecture >= FIRST_WITH_DEPENDENT_LAUNCH
                && card.driver_version >= FIRST_TO_CAPTURE_IT,
            nvrtc,
            launcher: Launcher::new()?,
            target: target_of(card)?,
            pooled: card.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0
                && handle != PER_THREAD,
            cache: KernelCache::from_environment(),
            modules: Mutex::default(),
            fences: Fences::default(),
            owner,
            // Nothing can fail between this and the struct that frees it.
            fault: FaultWord::new(&context, &captures)?,
            captures,
            context,
        };
        gpu.probe_toolchain().map(|()| gpu)
    }

    /// Only trying tells whether the kernels compile for this card, and whether the driver takes
    /// them. The probe uses every primitive, and is never launched.
    fn probe_toolchain(&self) -> Result<()> {
        self.load_function(source::PROBE, "kvrope_probe").map(drop).map_err(|error| {
            let (driver, architecture) = (self.context.card.driver_version.0, self.architecture);
            unavailable(format!(
                "{} can't build kernels for sm_{architecture}; try `pip install '{}'`, with its \
                 folder first on the loader's path ({error})",
                self.info.driver,
                libraries::nvrtc_package(driver, architecture)
            ))
        })
    }

    fn handle(&self, stream: StreamId) -> CUstream {
        match stream {
            StreamId::Own => self.stream,
            StreamId::Lent(handle) => handle as CUstream,
        }
    }

    pub fn load_function(&self, source: &str, name: &str) -> Result<CUfunction> {
        let cubin = self.nvrtc.cached(source, self.architecture, &self.cache)?;
        let _current = self.context.enter()?;
        let (mut module, mut function) = (null_mut(), null_mut());
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the context is current, and the image is NVRTC's output, checksummed if cached.
        unsafe { driver!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(module);
        // SAFETY: the module was just loaded, and the name is a C string.
        unsafe { driver!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok(function)
    }
}

/// `KVROPE_ATTENTION` lets small cases check the kernels that older cards (`portable`) and larger
/// calls (`long`) get.
fn target_of(card: Card) -> Result<Target> {
    use CUdevice_attribute::*;
    let multiprocessors = card.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let threads = card.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    let shared_bytes = card.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    let forced = std::env::var_os("KVROPE_ATTENTION").unwrap_or_default();
    let has_tensor_cores = card.architecture()? >= FIRST_WITH_ASYNC_COPIES && forced != "portable";
    let tensor_cores =
        has_tensor_cores.then_some(TensorCores { shared_bytes, has_short_calls: forced != "long" });
    let resident_threads = u64::from(multiprocessors * threads);
    Ok(Target { multiprocessors, resident_threads, tensor_cores, ..Target::H100 })
}

fn check_allocation(status: CUresult, bytes: u64) -> Result<()> {
    match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
        _ => check("cuMemAlloc", status),
    }
}

impl Driver for Gpu {
    type Function = Function;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Target {
        Target { fault: self.fault.address, ..self.target }
    }

    fn row_fault(&self) -> &AtomicU32 {
        self.fault.get()
    }

    fn allocate(&self, len: u64) -> Result<u64> {
        let _current = self.context.enter()?;
        let (mut address, size) = (0, len as usize);
        // SAFETY: the context is current, and the pointer is to a local.
        let status = unsafe {
            match self.pooled {
                true => sys::cuMemAllocAsync(&mut address, size, self.stream),
                false => sys::cuMemAlloc_v2(&mut address, size),
            }
        };
        check_allocation(status, len)?;
        // SAFETY: these bytes were just allocated, in this stream's order.
        let cleared = unsafe { driver!(cuMemsetD8Async(address, 0, size, self.stream)) };
        cleared.map(|()| address).inspect_err(|_| self.free(address))
    }

    fn allocate_scratch(&self, len: u64) -> Result<u64> {
        let (_current, mut address) = (self.context.enter()?, 0);
        // SAFETY: the context is current, and the pointer is to a local.
        let allocate = || unsafe { sys::cuMemAlloc_v2(&mut address, len as usize) };
        check_allocation(self.captures.relaxed(allocate), len).map(|()| address)
    }

    fn timeline(&self, stream: StreamId) -> Result<Timeline> {
        let (_current, handle) = (self.context.enter()?, self.handle(stream));
        // SAFETY: the own stream lives as long as `self`, and a lent one's owner vouches for it.
        let capture = unsafe { self.captures.of(handle) }?.map(|(id, _)| id);
        let thread = (handle == PER_THREAD).then(|| std::thread::current().id());
        Ok(Timeline { stream, thread, capture })
    }

    fn give_to_graph(&self, stream: StreamId, token: Arc<()>) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: as in `timeline`.
        unsafe { self.captures.give(self.handle(stream), token) }
    }

    fn place_fence(&self, fence: usize, stream: StreamId) -> bool {
        let Ok(_current) = self.context.enter() else { return false };
        // SAFETY: the context is current, and the stream is alive as in `timeline`.
        self.captures.relaxed(|| unsafe { self.fences.place(fence, self.handle(stream)) }).is_ok()
    }

    fn has_passed(&self, fence: usize) -> bool {
        let Ok(_current) = self.context.enter() else { return false };
        self.captures.relaxed(|| self.fences.has_passed(fence))
    }

    fn free(&self, address: u64) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: `allocate` gave the address, and the free comes after all work that uses it.
        unsafe {
            if self.pooled {
                sys::cuMemFreeAsync(address, self.stream);
            } else {
                sys::cuCtxSynchronize();
                sys::cuMemFree_v2(address);
            }
        }
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the trait's contract covers the device range, and the copy ends before `bytes`
        // is given back.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream))
        }?;
        self.synchronize(StreamId::Own)
    }

    fn enqueue_write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let _current = self.context.enter()?;
        for (part, at) in bytes.chunks(STAGED_BYTES).zip((address..).step_by(STAGED_BYTES)) {
            // The caller's memory could be pinned, and would then be read after this returns.
            let pageable = part.to_vec();
            // SAFETY: the trait's contract covers the device range, and the driver has staged
            // pageable memory by the time that it returns.
            unsafe {
                driver!(cuMemcpyHtoDAsync_v2(at, pageable.as_ptr().cast(), part.len(), self.stream))
            }?;
        }
        Ok(())
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _current = self.context.enter()?;
        let (host, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: as in `write`.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(host, address, len, self.stream)) }?;
        self.synchronize(StreamId::Own)
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the own stream lives as long as `self`, and a lent one's owner vouches for it.
        unsafe { driver!(cuStreamSynchronize(self.handle(stream))) }
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let name = format!("kvrope_{}", kernel.family());
        let handle = self.load_function(&source::instance(kernel), &name)?;
        let shared_bytes = kernel.shared_bytes(self.target.subgroup);
        if shared_bytes > USUAL_SHARED_BYTES {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let _current = self.context.enter()?;
            // SAFETY: the function was just loaded in this context.
            unsafe { driver!(cuFuncSetAttribute(handle, limit, shared_bytes as i32)) }?;
        }
        Ok(Function { handle, shared_bytes })
    }

    fn launch(&self, stream: StreamId, function: Function, launch: &Launch) -> Result<()> {
        let _current = self.context.enter()?;
        let grid = Grid {
            groups: launch.groups,
            threads: launch.kernel.threads(),
            shared_bytes: function.shared_bytes,
            is_dependent: self.has_dependent_launch && self.dependent_launch.load(Relaxed),
        };
        let mut releases_early = u32::from(self.early_release.load(Relaxed));
        let args = launch.args.bytes().as_ptr().cast_mut().cast();
        let mut parameters = [(&raw mut releases_early).cast(), args];
        // SAFETY: the kernel's parameters are that word and the struct that `launch.args` mirrors.
        // The trait's contract covers the addresses in it. Memory is
        // freed in the own stream's order, and whoever lends another keeps it alive for that.
        unsafe { self.launcher.launch(self.handle(stream), function.handle, grid, &mut parameters) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: the own stream is drained first, and lent ones by their owners, so no kernel of
        // these modules runs any more or raises the fault. Only a stream that `open` made is
        // destroyed.
        unsafe {
            sys::cuStreamSynchronize(self.stream);
            for module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
                sys::cuModuleUnload(module);
            }
            self.fault.free(&self.captures);
            self.fences.clear();
            if matches!(self.owner, Owner::This) {
                sys::cuStreamDestroy_v2(self.stream);
            }
        }
    }
}
