//! kvrope's errors as Python's, under the names that the caller used.

use kvrope::{Error, ErrorCode};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// Operands as the library names them, each with the name of its Python argument.
pub type Names<'a> = &'a [(&'a str, &'a str)];

pub trait OrRaise<T> {
    fn or_raise(self, names: Names<'_>) -> PyResult<T>;

    /// For errors that name no operand.
    fn or_blame(self, argument: &str) -> PyResult<T>;
}

impl<T> OrRaise<T> for kvrope::Result<T> {
    fn or_raise(self, names: Names<'_>) -> PyResult<T> {
        self.map_err(|error| {
            let rename = |message: String, (own, given): &(&str, &str)| {
                message.replace(&format!("`{own}`"), &format!("`{given}`"))
            };
            exception(&error, names.iter().fold(error.to_string(), rename))
        })
    }

    fn or_blame(self, argument: &str) -> PyResult<T> {
        self.map_err(|error| exception(&error, format!("`{argument}`: {error}")))
    }
}

fn exception(error: &Error, message: String) -> PyErr {
    match error.code() {
        ErrorCode::DType => PyTypeError::new_err(message),
        ErrorCode::RowFault => PyIndexError::new_err(message),
        ErrorCode::OutOfMemory => PyMemoryError::new_err(message),
        ErrorCode::Unavailable | ErrorCode::DeviceLost | ErrorCode::Driver => {
            PyRuntimeError::new_err(message)
        }
        _ => PyValueError::new_err(message),
    }
}

/// Returns a `ValueError` with this message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(pyo3::exceptions::PyValueError::new_err(format!($($message)*)))
    };
}
pub(crate) use refuse;
