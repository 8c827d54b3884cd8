//! Finding, choosing and opening devices.

use std::sync::atomic::Ordering::Relaxed;

use super::{Backend, Device, DeviceInfo, DeviceKind, Survey, Unavailable};
use crate::backend;
use crate::error::{Error, Result};

const INTEL: u32 = 0x8086;

/// A device's place in the automatic choice, or `None` if it is only used when asked for.
fn preference(device: &DeviceInfo) -> Option<u8> {
    let (is_intel, is_discrete) = (device.vendor == INTEL, device.kind == DeviceKind::DiscreteGpu);
    match device.backend {
        Backend::Cpu => Some(6),
        Backend::Reference => None,
        _ if !device.kind.is_gpu() => None,
        Backend::Cuda => Some(0),
        Backend::Sycl if is_intel => Some(if is_discrete { 1 } else { 3 }),
        Backend::Sycl => None,
        // Another vendor's card beats Intel's integrated graphics; Intel's own goes to SYCL.
        Backend::Wgpu if is_discrete => Some(if is_intel { 4 } else { 2 }),
        Backend::Wgpu => Some(5),
    }
}

/// The devices to try when none is asked for, the best first.
fn automatic_order(devices: &[DeviceInfo]) -> Vec<&DeviceInfo> {
    let mut order: Vec<_> = devices.iter().filter(|device| preference(device).is_some()).collect();
    order.sort_by_key(|device| preference(device));
    order
}

impl Survey {
    async fn of(backends: &[Backend]) -> Self {
        let mut survey = Self::default();
        for &backend in backends {
            match backend::list(backend).await {
                Ok(devices) => survey.devices.extend(devices),
                Err(error) => survey.unavailable.push(Unavailable::new(backend, error)),
            }
        }
        survey
    }

    /// Why the automatic choice leaves out each back end that it does.
    fn passed_over(&self) -> Vec<Unavailable> {
        let rivals = Backend::ALL.iter().filter(|&&backend| backend != Backend::Reference);
        let only_on_request = rivals.filter_map(|&backend| {
            let mut own = self.devices.iter().filter(|device| device.backend == backend);
            let first = own.clone().next()?;
            own.all(|device| preference(device).is_none()).then(|| Unavailable {
                backend,
                reason: format!("{} ({}) is used only when asked for", first.name, first.kind),
            })
        });
        self.unavailable.iter().cloned().chain(only_on_request).collect()
    }
}

impl Device {
    /// Sets how many threads share a large call on the CPU, for the whole process. 0, the default,
    /// is rayon's global pool. A call that is made inside a rayon pool always stays in that one.
    pub fn set_cpu_threads(threads: usize) {
        backend::cpu::threads::THREADS.store(threads, Relaxed);
    }

    /// Lists every device of every back end, and why a back end has none.
    pub async fn survey_async() -> Survey {
        Survey::of(Backend::ALL).await
    }

    /// Opens the fastest device: CUDA on NVIDIA, SYCL on an Intel GPU, else wgpu on a real GPU,
    /// else the CPU. [`passed_over`](Self::passed_over) says why it isn't a faster one.
    pub async fn best_async() -> Result<Self> {
        let mut passed_over = Vec::new();
        // Nothing outranks CUDA, so the other drivers are loaded only if it fails.
        for backends in [&Backend::ALL[..1], &Backend::ALL[1..]] {
            let survey = Survey::of(backends).await;
            passed_over.extend(survey.passed_over());
            for info in automatic_order(&survey.devices) {
                match backend::open(info).await {
                    Ok(engine) => return Ok(Self::with_history(engine, passed_over)),
                    Err(error) => passed_over.push(Unavailable::new(info.backend, error)),
                }
            }
        }
        Self::open_async(Backend::Cpu).await
    }

    /// Opens the best device of `backend`, a software one if need be, and never another back end.
    pub async fn open_async(backend: Backend) -> Result<Self> {
        let mut devices = backend::list(backend).await?;
        devices
            .sort_by_key(|device| (!device.kind.is_gpu(), preference(device).unwrap_or(u8::MAX)));
        let mut first_error = None;
        for info in &devices {
            match backend::open(info).await {
                Ok(engine) => return Ok(Self::new(engine)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or(Error::Unavailable { backend, reason: "no device".into() }))
    }

    /// Opens the device of `backend` that has this [index](DeviceInfo::index), and loads no other
    /// back end's driver. Each call gives a stream or queue of its own.
    pub async fn open_at_async(backend: Backend, index: usize) -> Result<Self> {
        let devices = backend::list(backend).await?;
        let Some(info) = devices.iter().find(|device| device.index == index) else {
            let indices = Vec::from_iter(devices.iter().map(DeviceInfo::index));
            let reason = format!("it has no device {index}, only {indices:?}");
            return Err(Error::Unavailable { backend, reason });
        };
        backend::open(info).await.map(Self::new)
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Device {
    /// [`survey_async`](Self::survey_async), blocking.
    pub fn survey() -> Survey {
        pollster::block_on(Self::survey_async())
    }

    /// [`best_async`](Self::best_async), blocking.
    pub fn best() -> Result<Self> {
        pollster::block_on(Self::best_async())
    }

    /// [`open_async`](Self::open_async), blocking.
    pub fn open(backend: Backend) -> Result<Self> {
        pollster::block_on(Self::open_async(backend))
    }

    /// Lists the devices of `backend`. Unlike a [`survey`](Self::survey), it loads no other driver.
    pub fn list(backend: Backend) -> Result<Vec<DeviceInfo>> {
        pollster::block_on(backend::list(backend))
    }

    /// [`open_at_async`](Self::open_at_async), blocking.
    pub fn open_at(backend: Backend, index: usize) -> Result<Self> {
        pollster::block_on(Self::open_at_async(backend, index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Backend::{Cuda, Sycl, Wgpu};
    use DeviceKind::{DiscreteGpu, IntegratedGpu, Software};

    const NVIDIA: u32 = 0x10de;
    const AMD: u32 = 0x1002;

    fn survey(devices: &[(Backend, DeviceKind, u32)]) -> Survey {
        let cpu = Device::cpu().info().clone();
        let describe =
            |&(backend, kind, vendor)| DeviceInfo { backend, kind, vendor, ..cpu.clone() };
        let devices = std::iter::once(cpu.clone()).chain(devices.iter().map(describe)).collect();
        Survey { devices, unavailable: Vec::new() }
    }

    fn choice(devices: &[(Backend, DeviceKind, u32)]) -> (Backend, u32) {
        let survey = survey(devices);
        let best = automatic_order(&survey.devices)[0];
        (best.backend, best.vendor)
    }

    #[test]
    fn nvidia_gets_cuda_and_else_wgpu() {
        let [cuda, sycl, wgpu] = [Cuda, Sycl, Wgpu].map(|backend| (backend, DiscreteGpu, NVIDIA));
        assert_eq!(choice(&[wgpu, sycl, cuda]), (Cuda, NVIDIA));
        assert_eq!(choice(&[sycl, wgpu]), (Wgpu, NVIDIA));
    }

    #[test]
    fn intel_gets_sycl_and_else_wgpu() {
        for (sycl_kind, wgpu_kind) in [
            (DiscreteGpu, DiscreteGpu),
            (IntegratedGpu, IntegratedGpu),
            (IntegratedGpu, DiscreteGpu),
        ] {
            let wgpu = (Wgpu, wgpu_kind, INTEL);
            assert_eq!(choice(&[wgpu, (Sycl, sycl_kind, INTEL)]), (Sycl, INTEL));
            assert_eq!(choice(&[wgpu, (Sycl, DeviceKind::Cpu, INTEL)]), (Wgpu, INTEL));
        }
    }

    #[test]
    fn a_card_beats_integrated_graphics() {
        assert_eq!(choice(&[(Sycl, IntegratedGpu, INTEL), (Wgpu, DiscreteGpu, AMD)]), (Wgpu, AMD));
    }

    #[test]
    fn software_devices_are_passed_over_with_a_reason() {
        let devices = [(Sycl, DeviceKind::Cpu, INTEL), (Wgpu, Software, 0)];
        assert_eq!(choice(&devices).0, Backend::Cpu);
        let reasons = survey(&devices).passed_over();
        assert_eq!(reasons.iter().map(Unavailable::backend).collect::<Vec<_>>(), [Sycl, Wgpu]);
        assert!(reasons[1].reason().contains("only when asked for"));
    }
}
