//! Finding and opening adapters.

use std::sync::Arc;

use super::Gpu;
use super::errors::driver_error;
use super::memory::PADDING;
use crate::backend::Engine;
use crate::error::{Error, Result};
use crate::{Backend, DeviceInfo, DeviceKind};

pub(crate) async fn list() -> Result<Vec<DeviceInfo>> {
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        describe(index, &adapter.get_info(), &adapter.limits())
    };
    Ok(adapters().await?.iter().enumerate().map(describe).collect())
}

pub(crate) async fn open(info: &DeviceInfo) -> Result<Arc<dyn Engine>> {
    let adapter = adapters().await?.into_iter().nth(info.index);
    let adapter = adapter.ok_or_else(|| unavailable(format!("{} is gone", info.name)))?;
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("kvrope"),
        required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
        required_limits: adapter.limits(),
        // Otherwise wgpu reserves memory in blocks of up to 256 MiB, for tensors of any size.
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let (device, queue) = adapter.request_device(&descriptor).await.map_err(driver_error)?;
    let gpu = Gpu::new(device, queue, &adapter.get_info(), info.index)?;
    gpu.errors.watch(&gpu.device);
    Ok(Arc::new(gpu))
}

pub(super) fn describe(
    index: usize,
    info: &wgpu::AdapterInfo,
    limits: &wgpu::Limits,
) -> DeviceInfo {
    let kind = match info.device_type {
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        wgpu::DeviceType::DiscreteGpu => DeviceKind::DiscreteGpu,
        wgpu::DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => DeviceKind::OtherGpu,
    };
    let driver = [info.backend.to_str(), &info.driver, &info.driver_info].join(" ");
    DeviceInfo {
        backend: Backend::Wgpu,
        index,
        name: if info.name.is_empty() { "unnamed adapter".into() } else { info.name.clone() },
        driver: driver.trim().to_owned(),
        kind,
        vendor: info.vendor,
        memory: None,
        largest_buffer: limits.max_buffer_size / PADDING * PADDING,
    }
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: Backend::Wgpu, reason: reason.into() }
}

/// OpenGL lists the same hardware again, so it is tried only if nothing else is there.
#[cfg(not(target_arch = "wasm32"))]
async fn adapters() -> Result<Vec<wgpu::Adapter>> {
    let allowed = wgpu::Backends::from_env().unwrap_or_default();
    for tier in [wgpu::Backends::PRIMARY, wgpu::Backends::SECONDARY] {
        let backends = tier & allowed;
        let from_env = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor { backends, ..from_env });
        let mut adapters = instance.enumerate_adapters(backends).await;
        adapters.retain(|adapter| {
            let flags = adapter.get_downlevel_capabilities().flags;
            flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
        });
        if !adapters.is_empty() {
            return Ok(adapters);
        }
    }
    Err(unavailable(
        "no Vulkan, Metal, Direct3D 12 or OpenGL adapter with compute shaders; install your GPU's \
         driver, or Mesa's lavapipe to run on the processor",
    ))
}

#[cfg(target_arch = "wasm32")]
async fn adapters() -> Result<Vec<wgpu::Adapter>> {
    const REMEDY: &str = "this browser offers no WebGPU adapter; use one that has WebGPU, on a \
                          page served over HTTPS or from localhost";
    if !wgpu::util::is_browser_webgpu_supported().await {
        return Err(unavailable(REMEDY));
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    let adapter = instance.request_adapter(&options).await;
    adapter.map(|adapter| vec![adapter]).map_err(|_| unavailable(REMEDY))
}
