//! The library's errors as the exceptions of `farside.errors`.

use farside::ErrorKind;
use pyo3::prelude::*;

/// The exception for `kind`. It is made only when it is raised, so any thread may call this.
#[cold]
pub fn exception(kind: ErrorKind, text: impl Into<String>) -> Failure {
    Failure::Library(Box::new((kind, text.into())))
}

/// Lets `?` take both the library's errors and Python's.
pub enum Failure {
    Library(Box<(ErrorKind, String)>),
    Python(PyErr),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<farside::Error> for Failure {
    fn from(error: farside::Error) -> Self {
        exception(error.kind(), error.to_string())
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let (kind, text) = match failure {
            Failure::Library(parts) => *parts,
            Failure::Python(error) => return error,
        };
        Python::attach(|py| {
            let made = py
                .import("farside.errors")
                .and_then(|errors| errors.call_method1("of_kind", (format!("{kind:?}"), text)));
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}
