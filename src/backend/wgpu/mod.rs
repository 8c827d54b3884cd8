//! WGSL kernels through wgpu, on WebGPU's default limits and with no optional feature.
//!
//! [`plan::wgsl`](crate::plan::wgsl) gives the dispatches and their source. This talks to the device.

mod adapters;
mod counted;
mod errors;
mod launch;
mod memory;
mod pipelines;
#[cfg(feature = "bench")]
mod timing;
mod upload;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use adapters::{list, open};
pub(crate) use launch::Recording;
pub(crate) use memory::Allocation;

use super::{Engine, Pending, Program, StreamId};
use crate::error::{Error, Result};
use crate::op::{Call, Op};
use crate::plan::wgsl::{Dialect, Kernel, Limits, OPERANDS, THREADS};
use crate::tensor::Storage;
use crate::{Backend, Buffer, Device, DeviceInfo};
use errors::Errors;

const NVIDIA: u32 = 0x10de;
const FAULT_BYTES: u64 = 4;

/// One wgpu device and its queue.
pub(crate) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    info: DeviceInfo,
    limits: Limits,
    dialect: Dialect,
    uploads: upload::Uploads,
    errors: Errors,
    pipelines: Mutex<HashMap<Kernel, Arc<pipelines::Pipeline>>>,
    row_fault: wgpu::Buffer,
    /// Every download brings the fault along, and leaves it here until it is taken.
    fetched_fault: AtomicBool,
    /// What read-only and writable bindings hold when a dispatch doesn't use them.
    spares: [wgpu::Buffer; 2],
}

impl Gpu {
    pub fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        adapter: &wgpu::AdapterInfo,
        index: usize,
    ) -> Result<Self> {
        let info = adapters::describe(index, adapter, &device.limits());
        let limits = limits(&device.limits(), info.kind.is_gpu())?;
        let errors = Errors::default();
        let create = |size, usage| {
            let usage = wgpu::BufferUsages::STORAGE | usage;
            let label = Some("kvrope");
            let descriptor =
                wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
            errors.catch(&device, size, || device.create_buffer(&descriptor))
        };
        let spare =
            || create(OPERANDS as u64 * limits.binding_alignment, wgpu::BufferUsages::empty());
        Ok(Self {
            row_fault: create(
                FAULT_BYTES,
                wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
            )?,
            fetched_fault: AtomicBool::new(false),
            spares: [spare()?, spare()?],
            dialect: Dialect {
                exact_f16_builtins: adapter.backend == wgpu::Backend::Vulkan
                    && adapter.vendor == NVIDIA
                    && adapter.driver == "NVIDIA",
                keeps_loops: adapter.name.contains("SwiftShader")
                    || adapter.backend == wgpu::Backend::BrowserWebGpu && !info.kind.is_gpu(),
                is_software: !info.kind.is_gpu(),
            },
            uploads: Default::default(),
            pipelines: Mutex::default(),
            device,
            queue,
            info,
            limits,
            errors,
        })
    }

    pub fn of(device: &Device) -> Result<&Self> {
        device.engine_as(Backend::Wgpu)
    }

    fn catch<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> Result<T> {
        self.errors.catch(&self.device, bytes, work)
    }

    fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.catch(0, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()]);
            self.uploads.note_submission();
        })
    }
}

fn limits(device: &wgpu::Limits, is_gpu: bool) -> Result<Limits> {
    let threads =
        device.max_compute_invocations_per_workgroup.min(device.max_compute_workgroup_size_x);
    if threads < THREADS || device.max_compute_workgroups_per_dimension == 0 {
        let reason = format!("the device's limits allow no workgroups of {THREADS} threads");
        return Err(Error::Unavailable { backend: Backend::Wgpu, reason });
    }
    Ok(Limits {
        binding_bytes: device.max_storage_buffer_binding_size.min(1 << 31),
        binding_alignment: memory::PADDING.max(device.min_storage_buffer_offset_alignment.into()),
        storage_bindings: device.max_storage_buffers_per_shader_stage as usize,
        uniform_bytes: device.max_uniform_buffer_binding_size,
        groups_per_axis: device.max_compute_workgroups_per_dimension,
        deep_elements: if is_gpu { Limits::WEBGPU.deep_elements } else { 1 << 14 },
        busy_groups: if is_gpu { Limits::WEBGPU.busy_groups } else { 32 },
        // lavapipe silently ends a shader's loops after 65,535 rounds in all.
        entries_a_group: if is_gpu { Limits::WEBGPU.entries_a_group } else { 2048 },
    })
}

/// Nothing that these locks guard is left half changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, len: u64) -> Result<(u64, Storage<'static>)> {
        Ok((0, Storage::Wgpu(self.allocate_padded(len)?)))
    }

    fn write(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_bytes(buffer, offset, bytes)
    }

    fn read<'a>(&'a self, buffer: &'a Buffer<'_>, offset: u64, len: u64) -> Pending<'a, Vec<u8>> {
        Box::pin(self.read_bytes(buffer, offset, len))
    }

    fn synchronize(&self, _: StreamId) -> Pending<'_, ()> {
        // Unlike a callback, a download also shows that an adopted device is lost.
        Box::pin(self.download(0, |_, _| {}, |_| {}))
    }

    fn take_row_fault(&self) -> bool {
        self.fetched_fault.swap(false, Relaxed)
    }

    fn scratch_bytes(&self, op: &Op) -> u64 {
        crate::plan::wgsl::scratch_bytes(op, &self.limits)
    }

    fn check(&self, call: &Call<'_, '_>, show: &mut dyn FnMut(&dyn Display)) -> Result<()> {
        let dispatches = crate::plan::wgsl::plan(call, &self.limits, None)?;
        dispatches.iter().for_each(|dispatch| show(&dispatch.kernel));
        Ok(())
    }

    fn run(&self, _: StreamId, call: &Call<'_, '_>) -> Result<()> {
        self.bind(call, None)?.submit(self)
    }

    fn prepare(self: Arc<Self>, call: &Call<'_, '_>) -> Result<Box<dyn Program>> {
        Ok(Box::new(launch::Compiled::new(self, call)?))
    }

    fn kernel_count(&self) -> usize {
        lock(&self.pipelines).len()
    }
}
