//! One CUDA stream: its memory, its loaded kernels and its launches.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction, CUmodule, CUresult, CUstream};

use super::context::Context;
use super::probe::Gpu;
use super::{check, compile, driver, unavailable};
use crate::DeviceInfo;
use crate::backend::native::{Driver, KernelCache};
use crate::error::{Error, Result};
use crate::plan::native::{Kernel, Launch, Target};

const WARP: u32 = 32;
const FIRST_WITH_DEPENDENT_LAUNCH: u32 = 90;

/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
pub(super) const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

/// Who keeps the stream alive.
pub(super) enum Owner {
    This,
    Caller,
    Cudarc(Arc<CudaStream>),
}

pub(super) struct Stream {
    pub handle: CUstream,
    pub context: Context,
    pub dependent_launch: AtomicBool,
    info: DeviceInfo,
    architecture: u32,
    resident_threads: u64,
    /// Whether memory can be allocated and freed in stream order.
    pooled: bool,
    cache: KernelCache,
    modules: Mutex<Vec<CUmodule>>,
    /// Last, since dropping it can end the context.
    pub owner: Owner,
}

// SAFETY: the driver's handles aren't tied to a thread, and each call makes the context current.
unsafe impl Send for Stream {}
// SAFETY: the driver's functions are thread-safe, and this struct's own state is synchronised.
unsafe impl Sync for Stream {}

#[derive(Clone, Copy)]
pub(super) struct Function {
    handle: CUfunction,
    shared_bytes: u32,
}

// SAFETY: a function is an immutable handle that any thread may launch.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

impl Stream {
    pub fn open(ordinal: usize) -> Result<Self> {
        let mut stream =
            Self::new(Context::primary(Gpu::at(ordinal)?)?, null_mut(), Owner::Caller)?;
        let _current = stream.context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a field.
        unsafe { driver!(cuStreamCreate(&mut stream.handle, flags)) }?;
        stream.owner = Owner::This;
        Ok(stream)
    }

    /// # Safety
    /// `handle` is a stream, and it and its context outlive the result.
    pub unsafe fn adopt(handle: CUstream, owner: Owner) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Self::new(unsafe { Context::of(handle) }?, handle, owner)
    }

    fn new(context: Context, handle: CUstream, owner: Owner) -> Result<Self> {
        use CUdevice_attribute::*;
        let gpu = context.gpu;
        let processors = gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        let stream = Self {
            handle,
            context,
            dependent_launch: AtomicBool::new(true),
            info: gpu.describe()?,
            architecture: gpu.architecture()?,
            resident_threads: u64::from(processors * threads),
            pooled: gpu.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0
                && handle != PER_THREAD,
            cache: KernelCache::from_environment(),
            modules: Mutex::default(),
            owner,
        };
        stream.launch_empty(stream.probe_toolchain()?).map(|()| stream)
    }

    /// Only trying tells whether this NVRTC knows the GPU, and whether the driver takes its output.
    fn probe_toolchain(&self) -> Result<CUfunction> {
        let cubin = compile::cubin("extern \"C\" __global__ void probe() {}", self.architecture);
        cubin.and_then(|cubin| self.load_function(&cubin, "probe")).map_err(|error| {
            unavailable(format!(
                "{} can't build kernels for sm_{}; use an NVRTC that supports this GPU and has the \
                 driver's major version, with its folder on LD_LIBRARY_PATH ({error})",
                self.info.driver, self.architecture
            ))
        })
    }

    /// cudarc allocates when it first calls a driver function, and a prepared call must not.
    fn launch_empty(&self, probe: CUfunction) -> Result<()> {
        let _current = self.context.enter()?;
        let config = self.launch_config(1, 1);
        // SAFETY: the probe has no parameters and does nothing.
        unsafe { driver!(cuLaunchKernelEx(&config, probe, null_mut(), null_mut())) }
    }

    fn launch_config(&self, groups: u32, threads: u32) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: groups,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.handle,
            attrs: null_mut(),
            numAttrs: 0,
        }
    }

    fn load_function(&self, cubin: &[u8], name: &str) -> Result<CUfunction> {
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

impl Driver for Stream {
    type Function = Function;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Target {
        let resident_threads = self.resident_threads;
        Target { subgroup: WARP, resident_threads, chunk_counts: &[1, 2, 4], fault: 0 }
    }

    fn allocate(&self, len: u64) -> Result<u64> {
        let _current = self.context.enter()?;
        let (mut address, size) = (0, len as usize);
        // SAFETY: the context is current, and the pointer is to a local.
        let status = unsafe {
            match self.pooled {
                true => sys::cuMemAllocAsync(&mut address, size, self.handle),
                false => sys::cuMemAlloc_v2(&mut address, size),
            }
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { bytes: len });
        }
        check("cuMemAlloc", status)?;
        // SAFETY: these bytes were just allocated, in this stream's order.
        let cleared = unsafe { driver!(cuMemsetD8Async(address, 0, size, self.handle)) };
        cleared.map(|()| address).inspect_err(|_| self.free(address))
    }

    fn free(&self, address: u64) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: `allocate` gave the address, and the free comes after all work that uses it.
        unsafe {
            if self.pooled {
                sys::cuMemFreeAsync(address, self.handle);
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
            driver!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.handle))
        }?;
        self.synchronize()
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _current = self.context.enter()?;
        let (host, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: as in `write`.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(host, address, len, self.handle)) }?;
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream lives as long as `self`.
        unsafe { driver!(cuStreamSynchronize(self.handle)) }
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let cubin = compile::cached(kernel, self.architecture, &self.cache)?;
        let handle = self.load_function(&cubin, &format!("kvrope_{}", kernel.family()))?;
        Ok(Function { handle, shared_bytes: kernel.shared_bytes(WARP) })
    }

    fn launch(&self, function: Function, launch: &Launch) -> Result<()> {
        let _current = self.context.enter()?;
        let is_dependent =
            self.architecture >= FIRST_WITH_DEPENDENT_LAUNCH && self.dependent_launch.load(Relaxed);
        let mut dependent = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            sharedMemBytes: function.shared_bytes,
            attrs: &mut dependent,
            numAttrs: is_dependent.into(),
            ..self.launch_config(launch.groups, launch.kernel.threads())
        };
        let mut parameters = [launch.args.bytes().as_ptr().cast_mut().cast()];
        // SAFETY: the kernel's one parameter is the struct that `launch.args` mirrors, which the
        // driver only copies. The trait's contract covers the addresses in it, and memory is freed
        // in stream order.
        unsafe {
            driver!(cuLaunchKernelEx(&config, function.handle, parameters.as_mut_ptr(), null_mut()))
        }
    }

    #[cfg(feature = "bench")]
    fn copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the trait's contract covers both ranges.
        unsafe { driver!(cuMemcpyDtoDAsync_v2(to, from, len as usize, self.handle)) }
    }

    #[cfg(feature = "bench")]
    fn time(
        &self,
        submit: &dyn Fn() -> Result<()>,
        replays: u32,
        samples: u32,
    ) -> Result<Vec<f64>> {
        super::graph::time(self, submit, replays, samples)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: the stream is drained first, so no kernel of these modules runs any more, and
        // only a stream that `open` made is destroyed.
        unsafe {
            sys::cuStreamSynchronize(self.handle);
            for module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
                sys::cuModuleUnload(module);
            }
            if matches!(self.owner, Owner::This) {
                sys::cuStreamDestroy_v2(self.handle);
            }
        }
    }
}
