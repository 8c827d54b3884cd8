//! What is asked of PyTorch: a tensor's memory and the current stream, by DLPack's table of C
//! functions, and autograd's bookkeeping.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use dlpack_ffi::{DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyModule, PyTuple, PyType};

use crate::error::refuse;
use crate::view::View;

pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
    forward_ad: Py<PyModule>,
    is_functional: Py<PyAny>,
    is_capturing: Py<PyAny>,
    threads: Py<PyAny>,
    increment_version: Py<PyAny>,
    describe: unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> i32,
    current_stream: unsafe extern "C" fn(DLDeviceType, i32, *mut *mut c_void) -> i32,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::import(py))
    }

    fn import(py: Python<'_>) -> PyResult<Self> {
        let find = |module, name| py.import(module)?.getattr(name);
        let tensor = find("torch", "Tensor")?;
        let capsule = tensor.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
        let table = table.cast::<DLPackExchangeAPI>().as_ptr();
        // SAFETY: a capsule of this name holds a table that lives as long as the process. Every
        // version of it starts with the header, and the rest is read only in the known one.
        let functions = unsafe {
            ((*table).header.version.major == DLPACK_MAJOR_VERSION)
                .then(|| (*table).dltensor_from_py_object_no_sync.zip((*table).current_work_stream))
        };
        let Some((describe, current_stream)) = functions.flatten() else {
            return Err(PyRuntimeError::new_err(
                "this PyTorch lacks DLPack 1's exchange functions",
            ));
        };
        Ok(Self {
            tensor: tensor.extract()?,
            parameter: find("torch.nn", "Parameter")?.extract()?,
            is_grad_enabled: find("torch", "is_grad_enabled")?.unbind(),
            forward_ad: py.import("torch.autograd.forward_ad")?.unbind(),
            is_functional: find("torch", "_is_functional_tensor")?.unbind(),
            is_capturing: find("torch.cuda", "is_current_stream_capturing")?.unbind(),
            threads: find("torch", "get_num_threads")?.unbind(),
            increment_version: find("torch.autograd.graph", "increment_version")?.unbind(),
            describe,
            current_stream,
        })
    }

    fn is_plain(&self, class: &Bound<'_, PyType>) -> bool {
        class.is(&self.tensor) || class.is(&self.parameter)
    }

    pub fn view(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<View> {
        let (py, class) = (tensor.py(), tensor.get_type());
        if !self.is_plain(&class) && !class.is_subclass(self.tensor.bind(py))? {
            let found = class.name()?;
            return Err(PyTypeError::new_err(format!("`{name}` is a {found}, not a tensor")));
        }
        // DLPack describes both of these as if their memory held their values.
        if self.is_functional.call1(py, (tensor,))?.is_truthy(py)? {
            refuse!("`{name}` comes from torch.func.functionalize, and has no memory");
        }
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            refuse!("`{name}` has PyTorch's negative bit; pass its `resolve_neg()`");
        }
        let mut described = MaybeUninit::uninit();
        // SAFETY: the object has the type that the table came from, and this thread is attached.
        if unsafe { (self.describe)(tensor.as_ptr().cast(), described.as_mut_ptr()) } != 0 {
            let error = PyTypeError::new_err(format!("`{name}` is not a dense CPU or CUDA tensor"));
            error.set_cause(py, PyErr::take(py));
            return Err(error);
        }
        // SAFETY: success has filled it in, with pointers that last until Python runs again.
        unsafe { View::new(name, described.assume_init_ref()) }
    }

    pub fn current_stream(&self, py: Python<'_>, gpu: i32) -> PyResult<*mut c_void> {
        let mut stream = null_mut();
        // SAFETY: this thread is attached, and the pointer is to a local.
        match unsafe { (self.current_stream)(DLDeviceType::kDLCUDA, gpu, &mut stream) } {
            0 => Ok(stream),
            _ => Err(PyErr::fetch(py)),
        }
    }

    pub fn is_capturing(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_capturing.call0(py)?.is_truthy(py)
    }

    pub fn threads(&self, py: Python<'_>) -> PyResult<usize> {
        self.threads.call0(py)?.extract(py)
    }

    pub fn autograd(&'static self, py: Python<'_>) -> PyResult<Autograd> {
        let level: i64 = self.forward_ad.getattr(py, intern!(py, "_current_level"))?.extract(py)?;
        Ok(Autograd {
            is_recording: self.is_grad_enabled.call0(py)?.is_truthy(py)?,
            forward_ad: (level >= 0).then_some(&self.forward_ad),
        })
    }

    /// Lets autograd notice that a tensor which it saved has been overwritten.
    pub fn mark_written(&self, py: Python<'_>, tensors: &[Bound<'_, PyAny>]) -> PyResult<()> {
        self.increment_version.call1(py, (PyTuple::new(py, tensors)?,)).map(drop)
    }
}

/// The derivatives that PyTorch is taking during a call.
pub struct Autograd {
    is_recording: bool,
    forward_ad: Option<&'static Py<PyModule>>,
}

impl Autograd {
    pub fn refuse_derivatives(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        if self.is_recording && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
            refuse!("`{name}` requires grad, but kvrope has no backward; use torch.no_grad()");
        }
        if let Some(module) = self.forward_ad
            && !module.bind(py).call_method1("unpack_dual", (tensor,))?.get_item(1)?.is_none()
        {
            refuse!("`{name}` has a tangent, but kvrope has no forward-mode derivative");
        }
        Ok(())
    }
}

/// Whether an argument is a tensor that may have behaviour of its own, as a fake one has.
#[pyfunction]
pub fn has_tensor_subclass(
    arguments: &Bound<'_, PyTuple>,
    keywords: &Bound<'_, PyDict>,
) -> PyResult<bool> {
    let py = arguments.py();
    let torch = Torch::get(py)?;
    for value in arguments.iter().chain(keywords.iter().map(|(_, value)| value)) {
        let class = value.get_type();
        if !torch.is_plain(&class) && class.is_subclass(torch.tensor.bind(py))? {
            return Ok(true);
        }
    }
    Ok(false)
}
