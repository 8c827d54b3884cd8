//! One call's arguments, which its operation takes by name.

use kvrope::{DType, Device, Operation, RopeTable, Stream, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};

use crate::error::{Names, OrRaise, refuse};
use crate::place::Place;
use crate::settings::{LaneStages, StagesSpec};
use crate::torch::{Autograd, Torch};

pub struct Call<'py> {
    py: Python<'py>,
    torch: &'static Torch,
    autograd: Autograd,
    /// The arguments that are not `None` and have not been taken. The caller's dict keeps them all
    /// alive until the operation returns.
    given: Vec<(PyBackedStr, Bound<'py, PyAny>)>,
    outputs: Vec<Bound<'py, PyAny>>,
    /// Outputs that were left out, each with the input that stands for it.
    in_place: Vec<(&'static str, &'static str)>,
    /// Where the first tensor lies, and its name.
    place: Option<(&'static Place, &'static str)>,
}

impl<'py> Call<'py> {
    pub fn new(arguments: &Bound<'py, PyDict>) -> PyResult<Self> {
        let py = arguments.py();
        let torch = Torch::get(py)?;
        let mut given = Vec::with_capacity(arguments.len());
        for (name, value) in arguments.iter().filter(|(_, value)| !value.is_none()) {
            given.push((name.extract()?, value));
        }
        Ok(Self {
            py,
            torch,
            autograd: torch.autograd(py)?,
            given,
            outputs: Vec::new(),
            in_place: Vec::new(),
            place: None,
        })
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.given.iter().position(|(own, _)| own == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.index(name).is_some()
    }

    fn take(&mut self, name: &str) -> Option<Bound<'py, PyAny>> {
        self.index(name).map(|index| self.given.swap_remove(index).1)
    }

    /// Drops an argument that has no effect, by design.
    pub fn ignore(&mut self, name: &str) {
        self.take(name);
    }

    /// Notes which of the arguments still to be taken are outputs.
    pub fn writes(&mut self, names: &[&str]) {
        let outputs = self.given.iter().filter(|(name, _)| names.contains(&&**name));
        self.outputs.extend(outputs.map(|(_, tensor)| tensor.clone()));
    }

    /// Takes a number, a flag or a string.
    pub fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        value.extract::<T>().map(Some).map_err(|error| {
            let error: PyErr = error.into();
            PyTypeError::new_err(format!("`{name}`: {}", error.value(self.py)))
        })
    }

    pub fn required<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
        self.value(name)?.ok_or_else(|| missing(name))
    }

    /// Takes a setting, or the string that stands for it.
    pub fn spec(&mut self, name: &str) -> PyResult<Option<PyBackedStr>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        if value.is_instance_of::<PyString>() {
            return Ok(Some(value.extract()?));
        }
        match value.getattr_opt(intern!(self.py, "spec"))? {
            Some(spec) => Ok(Some(spec.extract()?)),
            None => Err(PyTypeError::new_err(format!("`{name}` can't be {}", value.repr()?))),
        }
    }

    pub fn tensor(&mut self, name: &'static str) -> PyResult<Tensor<'static>> {
        self.tensor_as(name, None)
    }

    pub fn optional(&mut self, name: &'static str) -> PyResult<Option<Tensor<'static>>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    /// Takes an input and its output, which is the input itself unless it is given.
    pub fn in_and_out(
        &mut self,
        [input, out]: [&'static str; 2],
    ) -> PyResult<[Tensor<'static>; 2]> {
        if self.has(out) {
            self.writes(&[out]);
            return Ok([self.tensor(input)?, self.tensor(out)?]);
        }
        self.writes(&[input]);
        self.in_place.push((out, input));
        self.tensor(input).map(|tensor| [tensor.clone(), tensor])
    }

    /// Takes a tensor that has `dtype`, if there is one, or holds its bytes.
    pub fn tensor_as(
        &mut self,
        name: &'static str,
        dtype: Option<DType>,
    ) -> PyResult<Tensor<'static>> {
        let tensor = self.take(name).ok_or_else(|| missing(name))?;
        let mut view = self.torch.view(name, &tensor)?;
        self.autograd.refuse_derivatives(name, &tensor)?;
        if let Some(dtype) = dtype {
            view = view.holding(name, dtype)?;
        }
        let (place, first) = match self.place {
            Some(known) => known,
            None => *self.place.insert((Place::get(self.py, view.gpu)?, name)),
        };
        if view.gpu != place.gpu {
            refuse!("`{name}` must be on {place}, like `{first}`");
        }
        let layout = view.layout(name)?;
        // SAFETY: the layout covers the tensor's own elements, on this device. No operation keeps
        // the result after it returns, and `launch` uses the current stream.
        let buffer = unsafe { place.lend(view.address, layout.required_bytes()) };
        buffer.and_then(|buffer| Tensor::new(buffer, layout)).or_blame(name)
    }

    fn place(&self) -> PyResult<&'static Place> {
        self.place.map(|(place, _)| place).ok_or_else(|| missing("a tensor"))
    }

    pub fn table(&self, spec: &str) -> PyResult<RopeTable> {
        self.place()?.table(self.py, spec)
    }

    pub fn rope(&mut self) -> PyResult<RopeTable> {
        let spec = self.spec("rope")?.ok_or_else(|| missing("rope"))?;
        self.table(&spec)
    }

    pub fn stages(&mut self, [stages, weight, bias]: [&'static str; 3]) -> PyResult<LaneStages> {
        let spec = self.spec(stages)?.map(|spec| StagesSpec::get(&spec)).transpose()?;
        Ok(LaneStages { spec, weight: self.optional(weight)?, bias: self.optional(bias)? })
    }

    pub fn launch(&self, op: &(impl Operation<'static> + Sync), names: Names<'_>) -> PyResult<()> {
        self.launch_with(names, |stream| stream.run(op))
    }

    /// Refuses the call if an argument is left over, and otherwise runs it.
    pub fn launch_with(
        &self,
        names: Names<'_>,
        run: impl FnOnce(&Stream) -> kvrope::Result<()> + Send,
    ) -> PyResult<()> {
        if let Some((name, _)) = self.given.first() {
            refuse!("`{name}` would have no effect with the other arguments");
        }
        let place = self.place()?;
        let check_row_fault = || place.device.check_row_fault().or_raise(&[]);
        match place.gpu {
            // A GPU's fault is always left to a later call, so `take_row_fault` can ask first.
            Some(_) => check_row_fault()?,
            None => Device::set_cpu_threads(self.torch.threads(self.py)?),
        }
        let stream = place.current_stream(self.py)?;
        if let refused @ Err(_) = self.py.detach(|| run(&stream)) {
            return refused.or_raise(&[names, &self.in_place].concat());
        }
        self.torch.mark_written(self.py, &self.outputs)?;
        if place.gpu.is_none() { check_row_fault() } else { Ok(()) }
    }
}

fn missing(name: &str) -> PyErr {
    PyTypeError::new_err(format!("this call needs `{name}`"))
}
