//! Ways to spoil a valid case.

use super::Suite;
use crate::conformance::generate::Sketch;
use crate::conformance::{Case, Recipe, Region, RopeSpec, TensorSpec};
use crate::{DType, RopeMode};

/// A kind of error with a reason, and how to provoke it.
pub(super) type Spoiler = (&'static str, fn(&mut Case));

impl Suite {
    pub(super) fn spoil(&mut self, sketch: impl Sketch + Clone, spoilers: &[Spoiler]) {
        self.spoil_in("refused", sketch, spoilers);
    }

    pub(super) fn spoil_in(
        &mut self,
        group: &str,
        sketch: impl Sketch + Clone,
        spoilers: &[Spoiler],
    ) {
        for &(why, spoil) in spoilers {
            let finish = move |mut case: Case| {
                spoil(&mut case);
                case.expect.refused = Some(why.into());
                case
            };
            let name = format!("{}/{group}/{why}", sketch.op());
            self.recipes.push(Recipe::finished_by(name, self.seed, sketch.clone(), finish));
        }
    }
}

impl Case {
    pub(super) fn edit(&mut self, name: &str, change: impl FnOnce(&mut TensorSpec)) {
        self.tensors.get_mut(name).map(change);
    }

    pub(super) fn edit_rope(&mut self, change: impl FnOnce(&mut RopeSpec)) {
        self.rope.as_mut().map(change);
    }

    /// Gives `name` a new dense view, of a buffer of its own that is large enough.
    pub(super) fn replace(&mut self, name: &str, dtype: DType, shape: &[u64]) {
        let (last, outer) = (shape[shape.len() - 1], &shape[..shape.len() - 1]);
        let len =
            outer.iter().product::<u64>() * dtype.bytes(last.next_multiple_of(dtype.block_len()));
        self.add_dense(name, dtype, shape, vec![1; len as usize]);
    }

    pub(super) fn retype(&mut self, name: &str, dtype: DType) {
        self.replace(name, dtype, &self.tensors[name].shape.clone());
    }

    pub(super) fn resize(&mut self, name: &str, shape: &[u64]) {
        self.replace(name, self.tensors[name].dtype, shape);
    }

    /// Moves `name` to start `skip` bytes into `other`.
    pub(super) fn move_into(&mut self, name: &str, other: &str, skip: u64) {
        self.resize(name, &self.tensors[name].shape.clone());
        let TensorSpec { buffer, offset, .. } = self.tensors[other].clone();
        let bytes = &mut self.buffers.entry(buffer.clone()).or_default().0;
        bytes.resize(2 * bytes.len(), 1);
        self.edit(name, |tensor| (tensor.buffer, tensor.offset) = (buffer, offset + skip));
    }

    pub(super) fn set_region(&mut self, offset: u64, strides: &[u64]) {
        self.region = Some(Region { offset, strides: strides.to_vec() });
    }

    pub(super) fn set_mode(
        &mut self,
        mode: RopeMode,
        dims: u32,
        sections: [u32; 4],
        positions: &[u64],
    ) {
        self.edit_rope(|r| (r.mode, r.dims, r.sections) = (Some(mode), Some(dims), Some(sections)));
        self.resize("positions", positions);
    }

    pub(super) fn set_hadamard(&mut self, lane: &str, n: u32) {
        self.hadamard.insert(lane.into(), n);
    }
}
