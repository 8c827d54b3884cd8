//! Checks that all operations share: dtypes, shapes, devices and overlap.

use arrayvec::ArrayVec;

use super::heads::check_head_size;
use super::{Call, Memory, Op, Operand, Role};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::format::DType;
use crate::tensor::overlap::{overlap, self_overlap};
use crate::tensor::{Layout, Tensor};

/// A set of dtypes that an operand may have.
#[derive(Clone, Copy)]
pub(super) enum Accepts {
    Floats,
    FloatsAndI32,
    /// The floats, fp8, `i8` and the block types.
    CacheTypes,
    CacheTypesAndI32,
    Indices,
    Only(DType),
    Any,
}

impl Accepts {
    fn contains(self, dtype: DType) -> bool {
        match self {
            Self::Floats => dtype.is_float(),
            Self::FloatsAndI32 => dtype.is_float() || dtype == DType::I32,
            Self::CacheTypes => dtype.is_cache_type(),
            Self::CacheTypesAndI32 => dtype.is_cache_type() || dtype == DType::I32,
            Self::Indices => dtype.is_integer(),
            Self::Only(only) => dtype == only,
            Self::Any => true,
        }
    }

    #[cold]
    fn refusal(self, role: Role, found: DType) -> Error {
        let accepted = DType::ALL.iter().copied().filter(|&dtype| self.contains(dtype));
        Error::dtype(role.name(), found, accepted)
    }
}

impl<'t, 'm> Memory<'t, 'm> {
    /// Takes `tensor` as an operand if it is a plain view, with one of the accepted dtypes.
    #[inline]
    pub(super) fn add(
        &mut self,
        role: Role,
        tensor: &'t Tensor<'m>,
        accepts: Accepts,
    ) -> Result<Operand> {
        self.take(role, tensor, accepts)?;
        if tensor.has_scales_or_runs() {
            return Err(self.wrong_shape(role, "be a plain view, with no scales or runs".into()));
        }
        Ok(Operand::new(role, tensor))
    }

    /// Takes the source or an output of a lane, which may have scales or runs.
    #[inline]
    pub(super) fn add_side(
        &mut self,
        role: Role,
        tensor: &'t Tensor<'m>,
        accepts: Accepts,
    ) -> Result<Operand> {
        self.take(role, tensor, accepts)?;
        if !tensor.has_scales_or_runs() {
            return Ok(Operand::new(role, tensor));
        }
        let has_groups = tensor.scaling.as_ref().is_some_and(|scaling| scaling.group.is_some());
        if has_groups || tensor.layout().run() > 1 {
            check_head_size(tensor.layout().sizes[3].max(tensor.layout().run()))?;
        }
        if let Some(role) = role.scales() {
            self.tensors[role as usize] = tensor.scales();
        }
        Ok(Operand::with_scales(role, tensor))
    }

    #[inline]
    fn take(&mut self, role: Role, tensor: &'t Tensor<'m>, accepts: Accepts) -> Result<()> {
        if !accepts.contains(tensor.dtype()) {
            return Err(accepts.refusal(role, tensor.dtype()));
        }
        self.tensors[role as usize] = Some(tensor);
        Ok(())
    }

    #[cold]
    pub(super) fn wrong_shape(&self, role: Role, expected: String) -> Error {
        let found = self.tensors[role as usize].map_or(&[][..], Tensor::shape).to_vec();
        Error::Shape { operand: role.name(), found, expected }
    }

    /// Requires `view` to have the shape of `like`.
    pub(super) fn same_shape(&self, view: &Operand, like: &Operand) -> Result<()> {
        if view.shape == like.shape {
            return Ok(());
        }
        let shape = self.tensors[like.role as usize].map_or(&[][..], Tensor::shape);
        Err(self.wrong_shape(view.role, format!("be {shape:?}, like `{}`", like.role.name())))
    }

    /// Checks devices, access and overlap. `in_place` lists the inputs that an output may be.
    #[inline(always)]
    pub(super) fn finish(
        self,
        device: &Device,
        op: Op,
        in_place: &[(Role, Role)],
    ) -> Result<Call<'t, 'm>> {
        self.check_memory(device, &op, in_place)?;
        Ok(Call { op, memory: self })
    }

    fn check_memory(&self, device: &Device, op: &Op, in_place: &[(Role, Role)]) -> Result<()> {
        if self.table.is_some_and(|table| table.0.steps.device != *device) {
            return Err(Error::WrongDevice { operand: "rope" });
        }
        let mut checked = ArrayVec::<(Role, &Tensor<'_>, u64, u64), { Role::ALL.len() }>::new();
        for (role, tensor) in self.operands() {
            if tensor.buffer().device != *device {
                return Err(Error::WrongDevice { operand: role.name() });
            }
            if tensor.layout().is_empty() {
                continue;
            }
            let is_written = op.writes(role);
            check_access(role, tensor, is_written)?;
            let start = tensor.address();
            let end = start.saturating_add(tensor.layout().extent());
            let is_near = |&&(_, _, from, to): &&(_, _, u64, u64)| from < end && start < to;
            for &(earlier_role, earlier, ..) in checked.iter().filter(is_near) {
                let (output, other) = match (is_written, op.writes(earlier_role)) {
                    (true, _) => ((role, tensor), (earlier_role, earlier)),
                    (_, true) => ((earlier_role, earlier), (role, tensor)),
                    _ => continue,
                };
                check_apart(output, other, in_place)?;
            }
            checked.push((role, tensor, start, end));
        }
        Ok(())
    }
}

#[inline]
fn check_access(role: Role, tensor: &Tensor<'_>, is_written: bool) -> Result<()> {
    let (operand, address, alignment) = (role.name(), tensor.address(), tensor.dtype().alignment());
    if address & (alignment - 1) != 0 && tensor.buffer().device.needs_aligned_elements() {
        return Err(Error::Misaligned { operand, address, alignment });
    }
    match (is_written, tensor.buffer().writable) {
        (false, _) => Ok(()),
        (true, false) => Err(Error::ReadOnly { operand }),
        (true, true) => check_no_self_overlap(operand, tensor.layout()),
    }
}

pub(super) fn check_no_self_overlap(operand: &'static str, layout: &Layout) -> Result<()> {
    match self_overlap(layout) {
        Some(false) => Ok(()),
        Some(true) => {
            let (shape, strides) = (layout.shape().to_vec(), layout.strides().to_vec());
            Err(Error::SelfOverlap { operand, shape, strides })
        }
        None => Err(Error::OverlapUndecided { output: operand, other: operand }),
    }
}

#[inline]
fn check_apart(
    (output_role, output): (Role, &Tensor<'_>),
    (other_role, other): (Role, &Tensor<'_>),
    in_place: &[(Role, Role)],
) -> Result<()> {
    if !output.buffer().shares_addresses_with(other.buffer())
        || is_same_view(output, other) && in_place.contains(&(other_role, output_role))
    {
        return Ok(());
    }
    let bytes = |tensor: &Tensor<'_>| tensor.layout().offset()..tensor.layout().required_bytes();
    match overlap(output.layout(), output.address(), other.layout(), other.address()) {
        Some(false) => Ok(()),
        Some(true) => Err(Error::Overlap {
            output: output_role.name(),
            output_bytes: bytes(output),
            other: other_role.name(),
            other_bytes: bytes(other),
        }),
        None => {
            Err(Error::OverlapUndecided { output: output_role.name(), other: other_role.name() })
        }
    }
}

/// Takes two named arguments that need each other: both, or neither.
#[inline]
pub(crate) fn together<A, B>(
    (first, a): (&'static str, Option<A>),
    (second, b): (&'static str, Option<B>),
) -> Result<Option<(A, B)>> {
    match (a, b) {
        (Some(_), None) => Err(Error::Missing { given: first, missing: second }),
        (None, Some(_)) => Err(Error::Missing { given: second, missing: first }),
        (a, b) => Ok(a.zip(b)),
    }
}

pub(super) fn is_same_view(a: &Tensor<'_>, b: &Tensor<'_>) -> bool {
    a.address() == b.address()
        && a.buffer().shares_addresses_with(b.buffer())
        && a.dtype() == b.dtype()
        && a.layout().run() == b.layout().run()
        && a.layout().sizes == b.layout().sizes
        && a.layout().steps_equal(&b.layout().steps)
}
