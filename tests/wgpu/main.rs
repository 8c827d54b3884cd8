//! What only the wgpu back end has: an engine's device, buffers and encoders, and its limits.

#[path = "../common/mod.rs"]
mod common;

#[cfg(feature = "bench")]
mod amd;
#[cfg(feature = "bench")]
mod compiler;
mod failures;
mod limits;
mod sharing;
mod steps;

use kvrope::wgpu30::{self, wgpu};
use kvrope::{Backend, Device};
use pollster::block_on;

/// A device as an engine opens it, with no optional feature, and adopted.
struct Engine {
    instance: wgpu::Instance,
    gpu: wgpu::Device,
    queue: wgpu::Queue,
    device: Device,
}

impl Engine {
    fn open(limits: wgpu::Limits) -> Option<Self> {
        let (instance, gpu, queue) = request(limits)?;
        let device = wgpu30::adopt(&gpu, &queue).unwrap();
        Some(Self { instance, gpu, queue, device })
    }

    /// Submits one encoder.
    fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
        let mut encoder = self.gpu.create_command_encoder(&Default::default());
        record(&mut encoder);
        self.queue.submit([encoder.finish()]);
    }
}

/// wgpu's own error handler stays in place, so whatever breaks `limits` fails the test.
fn request(required_limits: wgpu::Limits) -> Option<(wgpu::Instance, wgpu::Device, wgpu::Queue)> {
    common::open(Backend::Wgpu)?;
    let from_env = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    let instance = wgpu::Instance::new(from_env);
    let adapter = block_on(instance.request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (gpu, queue) = block_on(adapter.request_device(&descriptor)).unwrap();
    Some((instance, gpu, queue))
}
