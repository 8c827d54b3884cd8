//! The CPU and each GPU, opened once, with PyTorch's memory and streams lent to them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU8;
use std::sync::{Mutex, PoisonError};

use kvrope::cudarc019::cudarc::driver::sys::{
    CUstreamCaptureMode, cuThreadExchangeStreamCaptureMode,
};
use kvrope::{Backend, Buffer, Device, RopeTable, Stream};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::memo::Memo;
use crate::settings::parse_rope;
use crate::torch::Torch;

pub struct Place {
    /// `None` is the CPU.
    pub gpu: Option<i32>,
    pub device: Device,
    tables: Memo<RopeTable>,
    /// The tables that a graph was captured with, which it can read at any time.
    captured: Mutex<BTreeMap<String, RopeTable>>,
}

impl Place {
    pub fn get(py: Python<'_>, gpu: Option<i32>) -> PyResult<&'static Self> {
        static PLACES: Mutex<BTreeMap<Option<i32>, &Place>> = Mutex::new(BTreeMap::new());
        let places = || PLACES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(place) = places().get(&gpu) {
            return Ok(place);
        }
        let device = match gpu {
            None => Device::cpu(),
            Some(index) => {
                py.import("kvrope._nvrtc")?.call_method0("load")?;
                let open = || Device::open_at(Backend::Cuda, index as usize);
                beside_any_capture(gpu, open).or_raise(&[])?
            }
        };
        let place = Self { gpu, device, tables: Memo::new(), captured: Mutex::default() };
        Ok(places().entry(gpu).or_insert_with(|| Box::leak(Box::new(place))))
    }

    pub fn table(&self, py: Python<'_>, spec: &str) -> PyResult<RopeTable> {
        let is_capturing = self.gpu.is_some() && Torch::get(py)?.is_capturing(py)?;
        let make = || {
            let rope = parse_rope(spec)?;
            beside_any_capture(self.gpu, || self.device.rope(&rope)).or_raise(&[])
        };
        // A launch on any stream may still read a table that is about to go.
        let may_drop = || match self.gpu {
            Some(gpu) if !is_capturing => {
                py.import("torch.cuda")?.call_method1("synchronize", (gpu,)).map(|_| true)
            }
            _ => Ok(!is_capturing),
        };
        let table = self.tables.get_and_drop_if(spec, make, may_drop)?;
        if !is_capturing {
            return Ok(table);
        }
        let mut captured = self.captured.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(captured.entry(spec.into()).or_insert(table).clone())
    }

    /// # Safety
    /// These bytes are a tensor's on this device, which outlives the buffer. Work on them is
    /// launched only on PyTorch's current stream.
    pub unsafe fn lend(&self, address: u64, len: u64) -> kvrope::Result<Buffer<'static>> {
        match self.gpu {
            // SAFETY: PyTorch reuses memory in the order of its streams, as for its own kernels.
            Some(_) => unsafe { kvrope::cuda::adopt_memory(&self.device, address, len) },
            None if len == 0 => self.device.borrow_shared(&[]),
            // SAFETY: the caller vouches for the bytes, and atomics may be shared among operands.
            None => self.device.borrow_shared(unsafe {
                std::slice::from_raw_parts(address as *const AtomicU8, len as usize)
            }),
        }
    }

    pub fn current_stream(&self, py: Python<'_>) -> PyResult<Stream> {
        let Some(gpu) = self.gpu else { return Ok(self.device.stream()) };
        let stream = Torch::get(py)?.current_stream(py, gpu)?;
        // SAFETY: both libraries use the GPU's primary context, and PyTorch never destroys a stream.
        // The device is never dropped, and `table` keeps a table until no launch can read it.
        unsafe { kvrope::cuda::borrow_stream(&self.device, stream) }.or_raise(&[])
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu {
            None => f.write_str("cpu"),
            Some(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// Runs set-up that allocates and waits on kvrope's own stream. That disturbs no capture, but the
/// driver would fail one unless it is told so.
fn beside_any_capture<T>(gpu: Option<i32>, work: impl FnOnce() -> T) -> T {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: PyTorch has a GPU, so the driver is there, and the pointer is to a local.
    let mut exchange = || gpu.map(|_| unsafe { cuThreadExchangeStreamCaptureMode(&mut mode) });
    exchange();
    let result = work();
    exchange();
    result
}

/// A tensor names the device, so that only one that PyTorch has opened is asked.
#[pyfunction]
pub fn take_row_fault(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = tensor.py();
    let gpu = Torch::get(py)?.view("device", tensor)?.gpu;
    let stream = Place::get(py, gpu)?.current_stream(py)?;
    py.detach(|| stream.take_row_fault()).or_raise(&[])
}
