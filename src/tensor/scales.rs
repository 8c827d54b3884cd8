//! A tensor of codes that carries its scales and its arithmetic.

use std::sync::Arc;

use super::Tensor;
use crate::error::{Error, LayoutError, Result};
use crate::format::{DType, Quantiser};
use crate::tensor::Layout;

/// What a group's size is a multiple of, unless it is a whole head.
const LEAST_GROUP: u64 = 16;

#[derive(Clone, Debug, Default)]
pub(crate) struct Scaling<'m> {
    pub scales: Option<Tensor<'m>>,
    /// The elements that share each of `scales`, if those are dynamic.
    pub group: Option<u64>,
    pub quantiser: Quantiser,
}

/// One of the ways to derive a view.
#[derive(Clone, Copy)]
pub(super) enum Change<'a> {
    Narrow { axis: usize, start: u64, len: u64 },
    Permute(&'a [usize]),
    Reshape(&'a [u64]),
}

impl<'m> Tensor<'m> {
    /// Multiplies the codes by `scales`, which are f32: one for all, or one for each entry of the
    /// axis before the last, which is the heads'. Each launch reads their latest values.
    pub fn with_static_scales(&self, scales: &Tensor<'m>) -> Result<Self> {
        self.check_scales(scales, &[DType::F32])?;
        let heads = self.layout.sizes[2];
        if !matches!(*scales.shape(), [count] if count == 1 || count == heads) {
            return Err(wrong_shape(scales, format!("be [1] or [{heads}]")));
        }
        Ok(self.rescaled(|old| Scaling { scales: Some(scales.clone()), group: None, ..old }))
    }

    /// Gives each group of the last axis a scale of its own, which is computed and written with
    /// its codes.
    ///
    /// `scales` has this tensor's shape, with one entry a group on the last axis. A group is that
    /// whole axis, or a multiple of 16. The dtype is `f32`, `f8e4m3`, or `u8` for `2^(byte − 127)`.
    pub fn with_dynamic_scales(&self, scales: &Tensor<'m>) -> Result<Self> {
        self.check_scales(scales, &[DType::F32, DType::F8E4M3, DType::U8])?;
        let ([rows @ .., width], [own_rows @ .., groups]) =
            (self.layout.sizes, scales.layout.sizes);
        let group = width.checked_div(groups).filter(|group| {
            group * groups == width && *group > 0 && (groups == 1 || group % LEAST_GROUP == 0)
        });
        if group.is_none() || rows != own_rows || scales.shape().len() != self.shape().len() {
            let expected = format!(
                "be {:?} but for its last axis, which cuts {width} into one group or into \
                 multiples of {LEAST_GROUP}",
                self.shape()
            );
            return Err(wrong_shape(scales, expected));
        }
        Ok(self.rescaled(|old| Scaling { scales: Some(scales.clone()), group, ..old }))
    }

    /// Sets how values become this tensor's codes and dynamic scales.
    pub fn with_quantiser(&self, quantiser: Quantiser) -> Result<Self> {
        self.check_is_codes()?;
        quantiser.check()?;
        Ok(self.rescaled(|old| Scaling { quantiser, ..old }))
    }

    /// Its static or dynamic scales.
    pub fn scales(&self) -> Option<&Tensor<'m>> {
        self.scaling.as_ref()?.scales.as_ref()
    }

    /// How values become its codes.
    pub fn quantiser(&self) -> Quantiser {
        self.scaling.as_ref().map_or_else(Quantiser::new, |scaling| scaling.quantiser)
    }

    /// Whether it is more than a plain strided view, which only the kernels for heads can take.
    #[inline]
    pub(crate) fn has_scales_or_runs(&self) -> bool {
        self.scaling.is_some() || self.layout.run() > 1
    }

    /// The same memory with no scales in a tensor, and no quantiser.
    pub(crate) fn codes(&self) -> Self {
        Self::fitting(self.buffer.clone(), self.layout)
    }

    fn rescaled(&self, change: impl FnOnce(Scaling<'m>) -> Scaling<'m>) -> Self {
        let scaling = change(self.scaling.as_deref().cloned().unwrap_or_default());
        let is_needed = scaling.scales.is_some() || scaling.quantiser != Quantiser::new();
        Self { scaling: is_needed.then(|| Arc::new(scaling)), ..self.codes() }
    }

    fn check_is_codes(&self) -> Result<()> {
        let codes = DType::ALL.iter().copied().filter(|dtype| dtype.takes_scale());
        require_dtype("codes", self.dtype(), codes)
    }

    fn check_scales(&self, scales: &Tensor<'_>, dtypes: &[DType]) -> Result<()> {
        self.check_is_codes()?;
        require_dtype("scales", scales.dtype(), dtypes.iter().copied())?;
        if scales.has_scales_or_runs() || scales.layout.scale() != 1.0 {
            let expected = "be a plain view; a global scale belongs to the codes".into();
            return Err(wrong_shape(scales, expected));
        }
        if scales.buffer.device != self.buffer.device {
            return Err(Error::WrongDevice { operand: "scales" });
        }
        Ok(())
    }

    /// Views the buffer through `layout`, which `change` made, and changes the scales to match.
    pub(super) fn derived(&self, layout: Layout, change: Change<'_>) -> Result<Self> {
        let view =
            Self { scaling: self.scaling.clone(), ..Self::new(self.buffer.clone(), layout)? };
        let (Some(scales), Some(scaling)) = (self.scales(), &self.scaling) else { return Ok(view) };
        let last = self.shape().len() - 1;
        let scales = match scaling.group {
            Some(group) => grouped(scales, group, last, change),
            None if scales.shape() == [1] => return Ok(view),
            None => by_head(scales, self, &layout, change),
        };
        let scales = Some(scales.ok_or(LayoutError::SplitsScales)??);
        Ok(view.rescaled(|old| Scaling { scales, ..old }))
    }
}

fn grouped<'m>(
    scales: &Tensor<'m>,
    group: u64,
    last: usize,
    change: Change<'_>,
) -> Option<Result<Tensor<'m>>> {
    let in_groups = |elements: u64| elements.is_multiple_of(group).then_some(elements / group);
    Some(match change {
        Change::Narrow { axis, start, len } if axis == last => {
            scales.narrow(axis, in_groups(start)?, in_groups(len)?)
        }
        Change::Narrow { axis, start, len } => scales.narrow(axis, start, len),
        Change::Permute(order) => (order[last] == last).then(|| scales.permute(order))?,
        Change::Reshape(shape) => {
            let (&width, rows) = shape.split_last()?;
            let is_valid = group.is_multiple_of(LEAST_GROUP) || width == group;
            scales.reshape(&[rows, &[in_groups(width).filter(|_| is_valid)?]].concat())
        }
    })
}

fn by_head<'m>(
    scales: &Tensor<'m>,
    old: &Tensor<'m>,
    new: &Layout,
    change: Change<'_>,
) -> Option<Result<Tensor<'m>>> {
    let heads = old.shape().len() - 2;
    let keeps_heads = match change {
        Change::Narrow { axis, start, len } if axis == heads => {
            return Some(scales.narrow(0, start, len));
        }
        Change::Narrow { .. } => true,
        Change::Permute(order) => order[heads] == heads,
        Change::Reshape(_) => new.sizes[2..] == old.layout.sizes[2..] && new.shape().len() > 1,
    };
    keeps_heads.then(|| Ok(scales.clone()))
}

fn require_dtype(
    operand: &'static str,
    found: DType,
    accepted: impl Iterator<Item = DType> + Clone,
) -> Result<()> {
    if accepted.clone().any(|dtype| dtype == found) {
        return Ok(());
    }
    Err(Error::dtype(operand, found, accepted))
}

fn wrong_shape(scales: &Tensor<'_>, expected: String) -> Error {
    Error::Shape { operand: "scales", found: scales.shape().to_vec(), expected }
}
