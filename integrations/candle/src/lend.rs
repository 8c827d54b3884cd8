//! candle's tensors as kvrope's, for the length of one call.
//!
//! Each storage is behind a lock that isn't re-entrant, and Q, K and V are often views of one. So a
//! storage is locked once however many operands view it, and all are locked in the order of their
//! addresses, as candle's own operations do. candle lends memory for writing only inside an in-place
//! operation, which is why the loans nest.

use std::cell::{Cell, RefCell};

use arrayvec::ArrayVec;
use candle_core::{CpuStorage, DType, InplaceOp1, Storage, Tensor};
use kvrope::{Backend, Buffer, Device, Layout};

use crate::{Error, Result, Rotary};

/// The most operands that a call has.
const MOST: usize = 12;

/// Evaluates `$body` on the elements of a storage of any dtype that an [`Operand`] can have.
macro_rules! on_elements {
    ($kind:ident, $storage:expr, |$elements:ident| $body:expr) => {
        match $storage {
            $kind::F32($elements) => $body,
            $kind::F16($elements) => $body,
            $kind::BF16($elements) => $body,
            $kind::U8($elements) => $body,
            $kind::U32($elements) => $body,
            $kind::I32($elements) => $body,
            $kind::I64($elements) => $body,
            _ => unreachable!("no operand has another dtype"),
        }
    };
}
#[cfg(feature = "cuda")]
pub(crate) use on_elements;

/// One of candle's tensors, and how kvrope is to see its storage.
pub(crate) struct Operand<'t> {
    name: &'static str,
    tensor: &'t Tensor,
    pub layout: Layout,
    is_written: bool,
}

impl<'t> Operand<'t> {
    pub fn input(name: &'static str, tensor: &'t Tensor) -> Result<Self> {
        let dtype = match tensor.dtype() {
            DType::F32 => kvrope::DType::F32,
            DType::F16 => kvrope::DType::F16,
            DType::BF16 => kvrope::DType::Bf16,
            DType::U8 => kvrope::DType::U8,
            DType::U32 => kvrope::DType::U32,
            DType::I32 => kvrope::DType::I32,
            DType::I64 => kvrope::DType::I64,
            found => return Err(Error::DType { operand: name, found }),
        };
        if tensor.rank() > 4 {
            let (found, expected) = (tensor.dims().into(), "of at most four axes");
            return Err(Error::Shape { operand: name, found, expected });
        }
        // candle counts strides and offsets in elements, and kvrope in bytes.
        let bytes = |elements: usize| elements as u64 * dtype.block_bytes();
        let shape: ArrayVec<u64, 4> = tensor.dims().iter().map(|&size| size as u64).collect();
        let strides: ArrayVec<u64, 4> = tensor.stride().iter().copied().map(bytes).collect();
        let layout =
            Layout::strided(dtype, &shape, &strides, bytes(tensor.layout().start_offset()))?;
        Ok(Self { name, tensor, layout, is_written: false })
    }

    /// Takes candle's `[B, H, T, D]` as kvrope's `[B, T, H, D]`.
    pub fn heads(name: &'static str, tensor: &'t Tensor) -> Result<Self> {
        heads_shape(name, tensor)?;
        let operand = Self::input(name, tensor)?;
        Ok(Self { layout: operand.layout.permute(&[0, 2, 1, 3])?, ..operand })
    }

    /// Takes a storage with a layout that candle knows nothing of.
    pub fn laid_out(name: &'static str, tensor: &'t Tensor, layout: Layout) -> Self {
        Self { name, tensor, layout, is_written: false }
    }

    pub fn written(self) -> Self {
        Self { is_written: true, ..self }
    }
}

pub(crate) fn heads_shape(operand: &'static str, tensor: &Tensor) -> Result<[usize; 4]> {
    let expected = "[batch, heads, tokens, head size]";
    tensor.dims().try_into().map_err(|_| Error::Shape {
        operand,
        found: tensor.dims().into(),
        expected,
    })
}

/// What is done with a storage while it is lent.
pub(crate) type Work<'w> = &'w mut dyn FnMut(Buffer<'_>) -> Result<()>;

impl Rotary {
    /// Gives `work` the operands as kvrope's tensors. Nothing is copied, and nothing waits.
    pub(crate) fn lend(
        &self,
        operands: ArrayVec<Operand<'_>, MOST>,
        work: impl Fn(&[kvrope::Tensor<'_>]) -> kvrope::Result<()>,
    ) -> Result<()> {
        let mut storages = ArrayVec::<(usize, &Operand<'_>), MOST>::new();
        let addresses = operands.iter().map(|operand| address(operand.tensor));
        let addresses: ArrayVec<usize, MOST> = addresses.collect();
        for (operand, &address) in operands.iter().zip(&addresses) {
            if !operand.tensor.device().same_device(self.candle()) {
                let found = operand.tensor.device().location();
                return Err(Error::Device { operand: operand.name, found });
            }
            match storages.binary_search_by_key(&address, |&(address, _)| address) {
                Err(place) => storages.insert(place, (address, operand)),
                Ok(place) => check_shareable(storages[place].1, operand)?,
            }
        }
        // On CUDA this is an earlier launch's fault, which is found with no wait.
        self.kvrope().check_row_fault()?;
        let has_faulted = Cell::new(false);
        nest(self.kvrope(), &storages, ArrayVec::new(), &|buffers| {
            let mut tensors = ArrayVec::<_, MOST>::new();
            for (operand, &address) in operands.iter().zip(&addresses) {
                let buffer = &buffers[storages.partition_point(|&(other, _)| other < address)];
                tensors.push(kvrope::Tensor::new(buffer.clone(), operand.layout)?);
            }
            work(&tensors)?;
            // Taking it here lets a staged call still copy its results back.
            has_faulted.set(self.candle().is_cpu() && self.take_row_fault()?);
            Ok(())
        })?;
        if has_faulted.get() { Err(kvrope::Error::RowFault.into()) } else { Ok(()) }
    }
}

/// A storage stays where it is while a tensor of it lives.
fn address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

fn check_shareable(a: &Operand<'_>, b: &Operand<'_>) -> Result<()> {
    let (input, output) = if a.is_written { (b, a) } else { (a, b) };
    if output.is_written {
        return Err(Error::Aliased { operand: input.name, output: output.name });
    }
    Ok(())
}

/// Borrows the storages that follow those in `lent`, one inside the other, and then does `work`.
fn nest(
    device: &Device,
    storages: &[(usize, &Operand<'_>)],
    lent: ArrayVec<Buffer<'_>, MOST>,
    work: &dyn Fn(&[Buffer<'_>]) -> Result<()>,
) -> Result<()> {
    let Some(&(_, operand)) = storages.get(lent.len()) else { return work(&lent) };
    let mut lent = Some(lent);
    let inner: Work<'_> = &mut |buffer| {
        let mut lent: ArrayVec<Buffer<'_>, MOST> = lent.take().unwrap_or_default();
        lent.push(buffer);
        nest(device, storages, lent, work)
    };
    // candle takes the strides of an empty tensor for an overlap.
    if operand.is_written && operand.tensor.elem_count() > 0 {
        let loan = Loan { device, work: RefCell::new(inner), result: RefCell::new(Ok(())) };
        operand.tensor.inplace_op1(&loan)?;
        return loan.result.into_inner();
    }
    match &*operand.tensor.storage_and_layout().0 {
        Storage::Cpu(storage) => read(device, storage, inner),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => crate::cuda::read(device, storage, inner),
        _ => unreachable!("every operand is on the device of the `Rotary`"),
    }
}

/// The in-place operation inside which an output is lent.
struct Loan<'a> {
    device: &'a Device,
    work: RefCell<Work<'a>>,
    /// candle's error has no room for this crate's.
    result: RefCell<Result<()>>,
}

impl InplaceOp1 for Loan<'_> {
    fn name(&self) -> &'static str {
        "kvrope"
    }

    fn cpu_fwd(
        &self,
        storage: &mut CpuStorage,
        _: &candle_core::Layout,
    ) -> candle_core::Result<()> {
        *self.result.borrow_mut() = write(self.device, storage, *self.work.borrow_mut());
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &mut candle_core::CudaStorage,
        _: &candle_core::Layout,
    ) -> candle_core::Result<()> {
        *self.result.borrow_mut() =
            crate::cuda::write(self.device, storage, *self.work.borrow_mut());
        Ok(())
    }
}

fn is_on_host(device: &Device) -> bool {
    matches!(device.backend(), Backend::Cpu | Backend::Reference)
}

fn read(device: &Device, storage: &CpuStorage, work: Work<'_>) -> Result<()> {
    let bytes: &[u8] = on_elements!(CpuStorage, storage, |values| bytemuck::cast_slice(values));
    work(if is_on_host(device) { device.borrow(bytes)? } else { device.upload(bytes)? })
}

fn write(device: &Device, storage: &mut CpuStorage, work: Work<'_>) -> Result<()> {
    let bytes: &mut [u8] =
        on_elements!(CpuStorage, storage, |values| bytemuck::cast_slice_mut(values));
    if is_on_host(device) {
        return work(device.borrow_mut(bytes)?);
    }
    let staged = device.upload(bytes)?;
    work(staged.clone())?;
    bytes.copy_from_slice(&staged.read(0, staged.len())?);
    Ok(())
}
