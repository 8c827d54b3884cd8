//! What the two back ends on the processor share: host memory, and calls that have finished when
//! they return.

mod memory;
mod planned;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use memory::HostBytes;
use planned::Planned;
pub(crate) use planned::Task;

use super::{Engine, Launches, Pending, Program, StreamId, ready};
use crate::error::Result;
use crate::op::{Call, Op};
use crate::tensor::{Storage, zeroed_vec};
use crate::{Backend, Bound, Buffer, Device, DeviceInfo, DeviceKind};

/// How one of the two does its work.
pub(crate) trait Executor: Send + Sync + 'static {
    fn backend(&self) -> Backend;

    /// What follows the architecture in the device's name.
    fn name(&self) -> &'static str;

    /// As [`Engine::scratch_bytes`].
    fn scratch_bytes(&self, _: &Op) -> u64 {
        0
    }

    fn run(&self, call: &Call<'_, '_>, row_fault: &AtomicBool) -> Result<()>;

    /// Does beforehand all that the launches of a bound call have in common, if that is anything.
    /// The tasks may borrow only `self`, the row fault, and the bytes of the call's buffers.
    fn plan<'a>(&'a self, _: &Call<'a, '_>, _row_fault: &'a AtomicBool) -> Option<Vec<Task<'a>>> {
        None
    }

    fn read(&self, memory: &HostBytes<'_>, offset: u64, into: &mut [u8]);

    fn write(&self, memory: &HostBytes<'_>, offset: u64, bytes: &[u8]);
}

pub(crate) fn info(executor: &dyn Executor) -> DeviceInfo {
    DeviceInfo {
        backend: executor.backend(),
        index: 0,
        name: format!("{} {}", std::env::consts::ARCH, executor.name()),
        driver: "built in".into(),
        kind: DeviceKind::Cpu,
        vendor: 0,
        memory: None,
        largest_buffer: isize::MAX as u64,
    }
}

pub(crate) fn open(executor: impl Executor) -> Arc<dyn Engine> {
    let info = info(&executor);
    Arc::new(Host { info, executor: Box::new(executor), row_fault: AtomicBool::new(false) })
}

struct Host {
    info: DeviceInfo,
    executor: Box<dyn Executor>,
    row_fault: AtomicBool,
}

impl Engine for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, len: u64) -> Result<(u64, Storage<'static>)> {
        let memory = HostBytes::zeroed(len)?;
        Ok((memory.address(), Storage::Host(memory)))
    }

    fn scratch_bytes(&self, op: &Op) -> u64 {
        self.executor.scratch_bytes(op)
    }

    fn write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        HostBytes::of(buffer).map(|memory| self.executor.write(memory, offset, bytes))
    }

    fn read<'a>(&'a self, buffer: &'a Buffer<'_>, offset: u64, len: u64) -> Pending<'a, Vec<u8>> {
        ready(zeroed_vec(len).and_then(|mut bytes| {
            self.executor.read(HostBytes::of(buffer)?, offset, &mut bytes);
            Ok(bytes)
        }))
    }

    fn synchronize(&self, _: StreamId) -> Pending<'_, ()> {
        ready(Ok(()))
    }

    fn take_row_fault(&self) -> bool {
        self.row_fault.swap(false, Relaxed)
    }

    fn run(&self, _: StreamId, call: &Call<'_, '_>) -> Result<()> {
        self.executor.run(call, &self.row_fault)
    }

    fn prepare(self: Arc<Self>, _: &Call<'_, '_>) -> Result<Box<dyn Program>> {
        Ok(Box::new(Interpreter(self)))
    }

    fn kernel_count(&self) -> usize {
        0
    }
}

/// There is nothing to compile, and each launch works from the call itself.
struct Interpreter(Arc<Host>);

impl Program for Interpreter {
    fn run(&self, stream: StreamId, call: &Call<'_, '_>) -> Result<()> {
        self.0.run(stream, call)
    }

    fn bind(&self, call: &Call<'_, '_>) -> Result<Box<dyn Launches>> {
        Ok(match Planned::new(&self.0, call) {
            Some(planned) => Box::new(planned),
            None => Box::new(Self(Arc::clone(&self.0))),
        })
    }
}

impl Launches for Interpreter {
    fn launch(&self, stream: StreamId, bound: &Bound<'_>) -> Result<()> {
        self.0.run(stream, &bound.call())
    }

    fn set_tokens(&mut self, _: &Device, _: &Call<'_, '_>, _: u64) -> Result<bool> {
        Ok(true)
    }

    fn kernels(&self) -> Vec<String> {
        vec![self.0.executor.name().into()]
    }
}
