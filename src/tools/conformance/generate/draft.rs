//! A case under construction.

use super::arrangement::VECTOR;
use super::{Arrangement, Dice, Values};
use crate::DType;
use crate::conformance::coding::largest_code;
use crate::conformance::{Case, OpName, TensorSpec};

pub(in crate::tools::conformance) struct Draft {
    pub case: Case,
    pub(super) dice: Dice,
    /// For contents, as `dice` is for structure.
    pub(super) rng: fastrand::Rng,
    /// Whether all tensors lie in one buffer.
    pooled: bool,
}

impl Draft {
    pub(super) fn new(name: String, op: OpName, seed: u64) -> Self {
        let case = Case::new(name, op);
        let (mut dice, rng) = (Dice::seeded(seed), fastrand::Rng::with_seed(!seed));
        Self { case, pooled: dice.one_in(6), dice, rng }
    }

    /// A view into new memory. All of that is random, so every byte around the elements is a guard.
    pub(super) fn allocate(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[u64],
        arrangement: Arrangement,
    ) -> TensorSpec {
        let (offset, strides) = arrangement.lay_out(dtype, shape, &mut self.dice);
        let buffer = if self.pooled { "pool" } else { name }.to_owned();
        let bytes = &mut self.case.buffers.entry(buffer.clone()).or_default().0;
        let offset = offset + (bytes.len() as u64).next_multiple_of(VECTOR);
        let scale = largest_code(dtype).map(|_| self.dice.pick(&[1.0, 0.5, 0.037_f32, 3.3]).into());
        let run = arrangement.run(dtype, shape[shape.len() - 1]);
        let tensor =
            TensorSpec { scale, run, ..TensorSpec::new(buffer, dtype, offset, shape, &strides) };
        // Some buffers end with their tensor, which can be inside a word.
        let end = tensor.layout().map_or(0, |layout| layout.required_bytes()).max(offset);
        let start = bytes.len();
        bytes.resize((end + self.dice.pick(&[64, 64, 3, 0])) as usize, 0);
        self.rng.fill(&mut bytes[start..]);
        tensor
    }

    pub(super) fn bind(&mut self, name: &str, tensor: &TensorSpec) {
        self.case.tensors.insert(name.into(), tensor.clone());
    }

    /// [`allocate`](Self::allocate)s the operand `name`.
    pub(super) fn add(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[u64],
        arrangement: Arrangement,
    ) -> TensorSpec {
        let tensor = self.allocate(name, dtype, shape, arrangement);
        self.bind(name, &tensor);
        tensor
    }

    /// Fills `tensor` with `values` that are on their way to the dtype `target`.
    pub(super) fn fill(&mut self, tensor: &TensorSpec, values: Values, target: DType) {
        let dense = values.bytes(tensor, target, &mut self.rng);
        self.write(tensor, &dense);
    }

    pub(super) fn write(&mut self, tensor: &TensorSpec, dense: &[u8]) {
        if let Some(buffer) = self.case.buffers.get_mut(&tensor.buffer) {
            tensor.scatter(dense, &mut buffer.0);
        }
    }
}
