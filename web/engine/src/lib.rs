//! kvrope as the demo's worker calls it. Every value that the page shows is computed here.
//!
//! A call that takes `&mut self` must finish before the next one on that object starts.

mod accuracy;
mod attention;
mod benchmark;
mod cache;
mod checks;
mod model;
mod plain_rope;
mod playground;
mod refusal;

use kvrope::{Backend, Device, DeviceKind, Error};
use serde::Serialize;
use tsify::{Ts, Tsify};
use wasm_bindgen::prelude::*;

type Result<T> = std::result::Result<T, JsError>;

/// The browser's WebGPU device, or the CPU back end where there is none.
#[wasm_bindgen]
pub struct Engine {
    device: Device,
    fallback_reason: Option<String>,
}

#[derive(Serialize, Tsify)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Hardware {
    Gpu,
    Software,
    Cpu { reason: String },
}

#[wasm_bindgen]
impl Engine {
    pub async fn open() -> Self {
        console_error_panic_hook::set_once();
        match Device::open_async(Backend::Wgpu).await {
            Ok(device) => Self { device, fallback_reason: None },
            Err(error) => Self { device: Device::cpu(), fallback_reason: Some(error.to_string()) },
        }
    }

    pub fn hardware(&self) -> Result<Ts<Hardware>> {
        let hardware = match (&self.fallback_reason, self.device.info().kind()) {
            (Some(reason), _) => Hardware::Cpu { reason: reason.clone() },
            (None, DeviceKind::Software) => Hardware::Software,
            (None, _) => Hardware::Gpu,
        };
        Ok(hardware.into_ts()?)
    }

    #[wasm_bindgen(js_name = isLost)]
    pub async fn is_lost(&self) -> bool {
        require_alive(&self.device).await.is_err()
    }
}

impl Engine {
    /// For the parts that would say nothing about the visitor's GPU on the CPU.
    fn gpu(&self) -> Result<&Device> {
        self.fallback_reason.as_deref().map_or(Ok(&self.device), |reason| Err(JsError::new(reason)))
    }
}

/// Tells one failed piece of work from a device on which all the rest would fail too.
async fn require_alive(device: &Device) -> Result<()> {
    match device.synchronize_async().await {
        Err(lost @ Error::DeviceLost { .. }) => Err(lost.into()),
        _ => Ok(()),
    }
}

/// The largest difference between two arrays, or NaN if there is one.
fn largest_error(found: &[f32], exact: &[f32]) -> f32 {
    let errors = found.iter().zip(exact).map(|(found, exact)| (found - exact).abs());
    errors.max_by(f32::total_cmp).unwrap_or(0.0)
}

/// The Euclidean length.
fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt()
}
