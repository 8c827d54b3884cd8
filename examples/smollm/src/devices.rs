//! Where candle and kvrope meet: a device of each, and candle's tensors as kvrope's.

use std::cell::Cell;

use anyhow::{Result, anyhow};
use arrayvec::ArrayVec;
use candle_core::{CpuStorage, InplaceOp1, Layout, Tensor};
use kvrope::{Backend, Buffer, DType};

/// With `cpu` and `cuda`, the two devices share their memory. candle has no other back end in
/// common with kvrope, so with `wgpu` and `sycl` it runs on the CPU.
#[derive(Clone)]
pub struct Devices {
    pub candle: candle_core::Device,
    pub kvrope: kvrope::Device,
}

impl Devices {
    pub fn open(backend: Backend) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if backend == Backend::Cuda {
            let cuda = candle_core::CudaDevice::new_with_stream(0)?;
            // SAFETY: events order work between streams, and all work is on this one.
            unsafe { cuda.disable_event_tracking() };
            let kvrope = kvrope::cudarc019::adopt_stream(&cuda.cuda_stream())?;
            return Ok(Self { candle: candle_core::Device::Cuda(cuda), kvrope });
        }
        Ok(Self { candle: candle_core::Device::Cpu, kvrope: kvrope::Device::open(backend)? })
    }

    pub(crate) fn share_memory(&self) -> bool {
        self.candle.is_cuda() || self.kvrope.backend() == Backend::Cpu
    }

    /// Lets `work` read and write an f32 tensor of candle's. Where the devices share their memory,
    /// nothing is copied and nothing waits.
    ///
    /// candle gives out a tensor's memory only inside an in-place operation, hence the closure.
    pub(crate) fn lend(&self, tensor: &Tensor, work: impl Work) -> Result<()> {
        Ok(tensor.inplace_op1(&Loan { device: &self.kvrope, work: Cell::new(Some(work)) })?)
    }
}

pub(crate) trait Work: FnOnce(&kvrope::Tensor<'_>) -> Result<()> {}

impl<F: FnOnce(&kvrope::Tensor<'_>) -> Result<()>> Work for F {}

struct Loan<'d, F> {
    device: &'d kvrope::Device,
    work: Cell<Option<F>>,
}

impl<F: Work> Loan<'_, F> {
    fn run(&self, buffer: Buffer<'_>, layout: &Layout) -> Result<()> {
        let work = self.work.take().ok_or_else(|| anyhow!("candle ran an operation twice"))?;
        work(&kvrope::Tensor::new(buffer, in_bytes(layout)?)?)
    }

    fn run_on_host(&self, data: &mut [f32], layout: &Layout) -> Result<()> {
        if self.device.backend() == Backend::Cpu {
            return self.run(self.device.borrow_mut(data)?, layout);
        }
        let staged = self.device.tensor(data, &[data.len() as u64])?;
        self.run(staged.buffer().clone(), layout)?;
        data.copy_from_slice(&staged.to_vec()?);
        Ok(())
    }
}

impl<F: Work> InplaceOp1 for Loan<'_, F> {
    fn name(&self) -> &'static str {
        "kvrope"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let CpuStorage::F32(data) = storage else { candle_core::bail!("expected f32") };
        self.run_on_host(data, layout).map_err(candle_core::Error::msg)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &mut candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<()> {
        let slice = storage.as_cuda_slice_mut::<f32>()?;
        let buffer = kvrope::cudarc019::borrow_mut(self.device, slice);
        self.run(buffer.map_err(candle_core::Error::msg)?, layout).map_err(candle_core::Error::msg)
    }
}

/// candle counts strides and offsets in elements, and kvrope in bytes.
fn in_bytes(layout: &Layout) -> Result<kvrope::Layout> {
    let bytes = |elements: usize| (elements * size_of::<f32>()) as u64;
    let shape: ArrayVec<u64, 4> = layout.dims().iter().map(|&size| size as u64).collect();
    let strides: ArrayVec<u64, 4> = layout.stride().iter().copied().map(bytes).collect();
    Ok(kvrope::Layout::strided(DType::F32, &shape, &strides, bytes(layout.start_offset()))?)
}
