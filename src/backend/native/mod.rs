//! What CUDA and SYCL share: planning, a table of loaded kernels, and the row fault. A vendor
//! supplies a [`Driver`].

#[cfg(feature = "cuda")]
mod cache;
#[cfg(all(test, feature = "conformance"))]
pub(super) mod recorder;
mod symbols;
#[cfg(all(test, feature = "conformance"))]
mod tests;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

#[cfg(feature = "cuda")]
pub(crate) use cache::KernelCache;
pub(crate) use symbols::symbols;

use super::{Engine, Kernels, Launches, Pending, Program, StreamId, Timeline, ready};
use crate::error::{Error, Result};
use crate::op::{Call, Op};
use crate::plan::native::{Kernel, Launch, Target, attention, plan, reachable};
use crate::tensor::{Storage, zeroed_vec};
use crate::{Bound, Buffer, DeviceInfo};

/// One GPU. Whatever names no stream happens in the order of its own.
///
/// Every address that these methods get, in a [`Launch`] too, lies with its whole range in memory
/// that is alive during the call: validation has checked it against its buffer.
pub(crate) trait Driver: Send + Sync + 'static {
    /// A loaded kernel, valid for as long as the driver.
    type Function: Copy + Send + Sync;

    fn info(&self) -> &DeviceInfo;

    fn target(&self) -> Target;

    /// The word that kernels know as [`Target::fault`]. It lies in the host's memory, so looking at
    /// it takes no copy and no wait, and doesn't disturb a capture.
    fn row_fault(&self) -> &AtomicU32;

    /// `len` zeroed bytes, at least one, aligned to 16.
    fn allocate(&self, len: u64) -> Result<u64>;

    /// As [`Engine::allocate_scratch`].
    fn allocate_scratch(&self, len: u64) -> Result<u64> {
        let address = self.allocate(len)?;
        self.synchronize(StreamId::Own).map(|()| address).inspect_err(|_| self.free(address))
    }

    fn timeline(&self, stream: StreamId) -> Result<Timeline> {
        Ok(Timeline::of(stream))
    }

    /// As [`Engine::give_to_graph`].
    fn give_to_graph(&self, _stream: StreamId, _token: Arc<()>) -> Result<()> {
        Ok(())
    }

    /// As [`Engine::place_fence`].
    fn place_fence(&self, _fence: usize, _stream: StreamId) -> bool {
        false
    }

    /// As [`Engine::has_passed`].
    fn has_passed(&self, _fence: usize) -> bool {
        false
    }

    /// Frees what [`allocate`](Self::allocate) gave, after the work in flight.
    fn free(&self, address: u64);

    /// Has finished when it returns, as has [`read`](Self::read).
    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Takes a copy of `bytes`, and doesn't wait.
    fn enqueue_write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    fn synchronize(&self, stream: StreamId) -> Result<()>;

    fn load(&self, kernel: &Kernel) -> Result<Self::Function>;

    /// `function` is the loaded `launch.kernel`.
    fn launch(&self, stream: StreamId, function: Self::Function, launch: &Launch) -> Result<()>;
}

pub(crate) struct Native<D: Driver> {
    pub driver: Arc<D>,
    target: Target,
    functions: Mutex<HashMap<Kernel, D::Function>>,
}

struct Allocation<D: Driver> {
    driver: Arc<D>,
    address: u64,
}

impl<D: Driver> Drop for Allocation<D> {
    fn drop(&mut self) {
        self.driver.free(self.address);
    }
}

impl<D: Driver> Native<D> {
    pub fn open(driver: D) -> Arc<dyn Engine> {
        let (target, driver) = (driver.target(), Arc::new(driver));
        Arc::new(Self { driver, target, functions: Mutex::default() })
    }

    /// Frees `address` when the storage is dropped.
    fn own(&self, address: u64) -> (u64, Storage<'static>) {
        let allocation = Allocation { driver: Arc::clone(&self.driver), address };
        (address, Storage::Pointer(Some(Arc::new(allocation))))
    }

    fn functions(&self) -> MutexGuard<'_, HashMap<Kernel, D::Function>> {
        self.functions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock is not held while compiling, so that other threads go on launching.
    fn function(&self, kernel: &Kernel) -> Result<D::Function> {
        if let Some(&function) = self.functions().get(kernel) {
            return Ok(function);
        }
        let function = self.driver.load(kernel)?;
        Ok(*self.functions().entry(*kernel).or_insert(function))
    }

    /// Compiles the missing ones side by side. What fails here is tried again, and reported, by
    /// [`function`](Self::function).
    fn compile_together(&self, kernels: &[Kernel]) {
        /// A main thread's, which compilers expect.
        const STACK_BYTES: usize = 8 << 20;
        let mut missing = kernels.to_vec();
        missing.retain(|kernel| !self.functions().contains_key(kernel));
        thread::scope(|scope| {
            for kernel in missing.iter().filter(|_| missing.len() > 1) {
                let compiler = thread::Builder::new().stack_size(STACK_BYTES);
                drop(compiler.spawn_scoped(scope, || drop(self.function(kernel))));
            }
        });
    }
}

impl<D: Driver> Engine for Native<D> {
    fn info(&self) -> &DeviceInfo {
        self.driver.info()
    }

    fn allocate(&self, len: u64) -> Result<(u64, Storage<'static>)> {
        self.driver.allocate(len.max(1)).map(|address| self.own(address))
    }

    fn scratch_bytes(&self, op: &Op) -> u64 {
        if matches!(op, Op::Attention(_)) { attention::SCRATCH_BYTES } else { 0 }
    }

    fn allocate_scratch(&self, len: u64) -> Result<(u64, Storage<'static>)> {
        self.driver.allocate_scratch(len).map(|address| self.own(address))
    }

    fn expected_timelines(&self) -> usize {
        4
    }

    fn timeline(&self, stream: StreamId) -> Result<Timeline> {
        self.driver.timeline(stream)
    }

    fn give_to_graph(&self, stream: StreamId, token: Arc<()>) -> Result<()> {
        self.driver.give_to_graph(stream, token)
    }

    fn place_fence(&self, fence: usize, stream: StreamId) -> bool {
        self.driver.place_fence(fence, stream)
    }

    fn has_passed(&self, fence: usize) -> bool {
        self.driver.has_passed(fence)
    }

    fn write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        self.driver.write(buffer.address + offset, bytes)
    }

    fn enqueue_write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        self.driver.enqueue_write(buffer.address + offset, bytes)
    }

    fn read<'a>(&'a self, buffer: &'a Buffer<'_>, offset: u64, len: u64) -> Pending<'a, Vec<u8>> {
        ready(zeroed_vec(len).and_then(|mut bytes| {
            self.driver.read(buffer.address + offset, &mut bytes)?;
            Ok(bytes)
        }))
    }

    fn synchronize(&self, stream: StreamId) -> Pending<'_, ()> {
        ready(self.driver.synchronize(stream))
    }

    fn take_row_fault(&self) -> bool {
        self.driver.row_fault().swap(0, Relaxed) != 0
    }

    fn check(&self, call: &Call<'_, '_>, show: &mut dyn FnMut(&dyn Display)) -> Result<()> {
        let show = |launch: &Launch| {
            show(&launch.kernel);
            Ok(())
        };
        plan(&call.op, &self.target, |_| true, show)
    }

    fn run(&self, stream: StreamId, call: &Call<'_, '_>) -> Result<()> {
        let launch =
            |launch: &Launch| self.driver.launch(stream, self.function(&launch.kernel)?, launch);
        plan(&call.op, &self.target, |_| true, launch)
    }

    fn prepare(self: Arc<Self>, call: &Call<'_, '_>) -> Result<Box<dyn Program>> {
        let kernels = reachable(&call.op, &self.target);
        self.compile_together(&kernels);
        let functions = kernels.into_iter().map(|kernel| Ok((kernel, self.function(&kernel)?)));
        Ok(Box::new(Compiled { functions: functions.collect::<Result<_>>()?, engine: self }))
    }

    fn kernel_count(&self) -> usize {
        self.functions().len()
    }
}

struct Compiled<D: Driver> {
    engine: Arc<Native<D>>,
    /// So few that a search beats a hash.
    functions: Vec<(Kernel, D::Function)>,
}

impl<D: Driver> Compiled<D> {
    fn plan(
        &self,
        call: &Call<'_, '_>,
        mut emit: impl FnMut(D::Function, &Launch) -> Result<()>,
    ) -> Result<()> {
        let find = |kernel: &Kernel| self.functions.iter().find(|(own, _)| own == kernel);
        plan(
            &call.op,
            &self.engine.target,
            |kernel| find(kernel).is_some(),
            |launch| match find(&launch.kernel) {
                Some(&(_, function)) => emit(function, launch),
                None => {
                    Err(Error::NotPrepared { difference: format!("its kernel, {}", launch.kernel) })
                }
            },
        )
    }
}

impl<D: Driver> Program for Compiled<D> {
    fn run(&self, stream: StreamId, call: &Call<'_, '_>) -> Result<()> {
        self.plan(call, |function, launch| self.engine.driver.launch(stream, function, launch))
    }

    fn bind(&self, call: &Call<'_, '_>) -> Result<Box<dyn Launches>> {
        let mut launches = Vec::new();
        self.plan(call, |function, launch| {
            launches.push((function, *launch));
            Ok(())
        })?;
        Ok(Box::new(Planned { driver: Arc::clone(&self.engine.driver), launches }))
    }

    fn is_general(&self, call: &Call<'_, '_>, among: Kernels) -> Result<bool> {
        let is_prepared = |kernel: &Kernel| self.functions.iter().any(|(own, _)| own == kernel);
        let mut largest = (0, false);
        let note = |launch: &Launch| {
            largest = largest.max((launch.groups, launch.kernel.is_general()));
            Ok(())
        };
        plan(&call.op, &self.engine.target, |k| among == Kernels::Any || is_prepared(k), note)?;
        Ok(largest.1)
    }
}

struct Planned<D: Driver> {
    driver: Arc<D>,
    launches: Vec<(D::Function, Launch)>,
}

impl<D: Driver> Launches for Planned<D> {
    fn launch(&self, stream: StreamId, _: &Bound<'_>) -> Result<()> {
        self.launches
            .iter()
            .try_for_each(|(function, launch)| self.driver.launch(stream, *function, launch))
    }

    fn kernels(&self) -> Vec<String> {
        self.launches.iter().map(|(_, launch)| launch.kernel.to_string()).collect()
    }
}
