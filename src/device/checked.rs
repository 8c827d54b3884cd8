//! An accepted call that owns its operands.

use std::fmt;

use super::Device;
use crate::error::{Error, Result};
use crate::op::{Call, Memory, Op, Role, Validate};
use crate::rope::RopeTable;
use crate::tensor::Tensor;

/// An operation that [`Device::check`] has accepted.
///
/// It keeps its operands alive, so a function can build a call from views of its own and return it.
/// It is an [`Operation`](crate::Operation) itself, and is not validated again.
#[derive(Clone)]
pub struct Checked<'m> {
    pub(super) device: Device,
    pub(super) op: Box<Op>,
    tensors: Box<[Option<Tensor<'m>>; Role::ALL.len()]>,
    table: Option<RopeTable>,
}

impl<'m> Checked<'m> {
    pub(crate) fn new(device: &Device, call: &Call<'_, 'm>) -> Self {
        Self {
            device: device.clone(),
            op: Box::new(call.op.clone()),
            tensors: Box::new(call.memory.tensors.map(Option::<&_>::cloned)),
            table: call.memory.table.cloned(),
        }
    }

    pub(crate) fn call(&self) -> Call<'_, 'm> {
        let tensors = self.tensors.each_ref().map(Option::as_ref);
        Call { op: (*self.op).clone(), memory: Memory { tensors, table: self.table.as_ref() } }
    }
}

impl<'m> Validate<'m> for Checked<'m> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        if self.device == *device {
            Ok(self.call())
        } else {
            Err(Error::WrongDevice { operand: "call" })
        }
    }
}

impl fmt::Debug for Checked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checked").field("device", &self.device).finish_non_exhaustive()
    }
}
