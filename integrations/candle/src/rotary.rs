//! Where candle's device and kvrope's meet.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use kvrope::{ConfigError, HfConfig, Rope, RopeTable, Stream};

use crate::{Error, Result};

/// A model's rotation on one of candle's devices. Clones share its table, its kernels and its row
/// fault.
#[derive(Clone)]
pub struct Rotary(Arc<Shared>);

pub(crate) struct Shared {
    pub candle: Device,
    stream: Stream,
    /// A layer without RoPE has none.
    table: Option<RopeTable>,
}

impl Rotary {
    /// Opens kvrope on `device`, which is the CPU or, with the feature `cuda`, an NVIDIA GPU.
    /// With `None` for `rope`, nothing is rotated.
    pub fn new<'r>(rope: impl Into<Option<&'r Rope>>, device: &Device) -> Result<Self> {
        let stream = match device {
            Device::Cpu => kvrope::Device::cpu().stream(),
            #[cfg(feature = "cuda")]
            Device::Cuda(cuda) => crate::cuda::stream(cuda)?,
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => return Err(Error::CudaLeftOut),
            Device::Metal(_) => return Err(Error::Metal),
        };
        Self::on(rope.into(), device, stream)
    }

    /// [`new`](Self::new), with the rotation of a Hugging Face `config.json`.
    ///
    /// One that depends on the sequence's length or on the layer needs [`for_layers`](Self::for_layers).
    pub fn from_hf_config(json: &str, device: &Device) -> Result<Self> {
        Self::new(&Rope::from_hf_config(json)?, device)
    }

    /// The rotation of each of a model's first `layers`, which is none for a layer without RoPE.
    ///
    /// The `longrope` and `dynamic` scalings take their length from [`HfConfig::seq_len`].
    pub fn for_layers(config: &HfConfig, layers: usize, device: &Device) -> Result<Vec<Self>> {
        let plain = Self::new(None, device)?;
        let of_layer = |layer| match config.clone().layer(layer).rope() {
            Err(kvrope::Error::Config(ConfigError::NoRope { .. })) => Ok(plain.clone()),
            rope => plain.with_rope(&rope?),
        };
        (0..layers).map(of_layer).collect()
    }

    /// Serves candle's CPU tensors with any device of kvrope's. If that isn't the processor, each
    /// call copies its tensors there and back, the whole cache included. That tests a back end with
    /// a real model, and is never fast.
    pub fn staged(rope: &Rope, device: &kvrope::Device) -> Result<Self> {
        Self::on(Some(rope), &Device::Cpu, device.stream())
    }

    /// Another rotation or none on the same device, as for a layer of another type.
    pub fn with_rope<'r>(&self, rope: impl Into<Option<&'r Rope>>) -> Result<Self> {
        Self::on(rope.into(), self.candle(), self.stream().clone())
    }

    fn on(rope: Option<&Rope>, device: &Device, stream: Stream) -> Result<Self> {
        let table = rope.map(|rope| stream.device().rope(rope)).transpose()?;
        // The table goes up in kvrope's own stream, and may be read in another.
        stream.device().synchronize()?;
        Ok(Self(Arc::new(Shared { candle: device.clone(), stream, table })))
    }

    /// The device that does the work.
    pub fn kvrope(&self) -> &kvrope::Device {
        self.stream().device()
    }

    /// Waits for the device, and says whether a slot or a page was past the end of its cache in a
    /// call for which no [`kvrope::Error::RowFault`] has been returned yet.
    pub fn take_row_fault(&self) -> Result<bool> {
        Ok(self.stream().take_row_fault()?)
    }

    pub(crate) fn candle(&self) -> &Device {
        &self.0.candle
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.0.stream
    }

    pub(crate) fn table(&self) -> Option<&RopeTable> {
        self.0.table.as_ref()
    }

    /// A tensor that the next launch fills.
    pub(crate) fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if self.candle().is_cuda() {
            return crate::cuda::uncleared(shape.into(), dtype, self.candle());
        }
        Ok(Tensor::zeros(shape, dtype, self.candle())?)
    }
}

impl fmt::Debug for Rotary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rotary").field(self.kvrope()).field(&self.0.table).finish()
    }
}
