//! Prepare once, run many times.

use std::fmt;
use std::sync::Arc;

use super::{Device, require_memory};
use crate::backend::{Launches, Program};
use crate::error::Result;
use crate::op::{Call, Memory, Op, Role, Signature};
use crate::{Operation, RopeTable, Tensor};

/// The compiled kernels for one kind of operation, from [`Device::prepare`].
///
/// Preparing fixes the operation, which operands it has, their dtypes, the stages and the head
/// size. Token counts, offsets, strides, buffers and the [`RopeTable`] may change from call to
/// call, and nothing is compiled again. A call that differs from the prepared one in its
/// alignment, head counts or rotated elements can run on a slower, general kernel.
pub struct Prepared {
    device: Device,
    signature: Signature,
    program: Box<dyn Program>,
}

impl Prepared {
    pub(super) fn new(device: &Device, call: &Call<'_, '_>) -> Result<Self> {
        let program = Arc::clone(&device.0.engine).prepare(call)?;
        Ok(Self { device: device.clone(), signature: Signature::of(call), program })
    }

    /// Checks `op` and launches it. On CUDA that allocates, uploads and waits for nothing.
    pub fn run<'m>(&self, op: &impl Operation<'m>) -> Result<()> {
        // By reference, since a call is large and `?` would copy it.
        match &op.validate(&self.device) {
            Ok(call) => self.admit(call).and_then(|()| self.program.run(call)),
            Err(error) => Err(error.clone()),
        }
    }

    /// Checks and plans `op` now, which leaves only the launch for later.
    pub fn bind<'m>(&self, op: &impl Operation<'m>) -> Result<Bound<'m>> {
        let call = op.validate(&self.device)?;
        self.admit(&call)?;
        Ok(Bound {
            launches: self.program.bind(&call)?,
            device: self.device.clone(),
            tensors: Box::new(call.memory.tensors.map(Option::<&_>::cloned)),
            table: call.memory.table.cloned(),
            op: Box::new(call.op),
        })
    }

    fn admit(&self, call: &Call<'_, '_>) -> Result<()> {
        require_memory(call)?;
        self.signature.admit(call)
    }
}

/// One call with its memory, ready to launch any number of times. It keeps its operands alive.
///
/// Positions, row indices and data are read on the device, so each launch sees their latest values.
pub struct Bound<'m> {
    pub(crate) launches: Box<dyn Launches>,
    device: Device,
    op: Box<Op>,
    tensors: Box<[Option<Tensor<'m>>; Role::ALL.len()]>,
    table: Option<RopeTable>,
}

impl<'m> Bound<'m> {
    /// Launches the call without waiting for it.
    pub fn launch(&self) -> Result<()> {
        self.launches.launch(self)
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A description of each launch. For tests; not stable.
    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<String> {
        self.launches.kernels()
    }

    pub(crate) fn call(&self) -> Call<'_, 'm> {
        let tensors = self.tensors.each_ref().map(Option::as_ref);
        Call { op: (*self.op).clone(), memory: Memory { tensors, table: self.table.as_ref() } }
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for Bound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bound").field("device", &self.device).finish_non_exhaustive()
    }
}
