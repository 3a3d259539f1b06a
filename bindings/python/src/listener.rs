//! Listening for peers.

use std::sync::Mutex;

use farside::{ErrorKind, Shared};
use pyo3::prelude::*;

use crate::error::{Result, exception};
use crate::handle::{Closable, locked};
use crate::request::{Object, Then};

/// An address at which peers connect. Only callers that have proved the secret come out.
///
/// Dropping it stops the listening.
#[pyclass(frozen, module = "farside")]
pub struct Listener(pub Closable<farside::Listener<Shared>>);

#[pymethods]
impl Listener {
    /// The address, with the port that was chosen.
    #[getter]
    fn local_addr(&self) -> Result<String> {
        Ok(self.0.get()?.local_addr().to_string())
    }

    /// Waits for a caller, and accepts it on this worker.
    #[pyo3(signature = (*, timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        let (then, request) = (Then::wait(timeout)?, self.0.get()?.start_accept());
        then.apply(py, request)
    }

    /// Starts an `accept`. The caller is accepted when the request is found to be done.
    fn start_accept(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.get()?.start_accept())
    }

    /// Waits for a caller, and leaves the decision open.
    #[pyo3(signature = (*, timeout=None))]
    fn incoming(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        let (then, request) = (Then::wait(timeout)?, self.0.get()?.start_incoming());
        then.apply(py, request)
    }

    /// Starts an `incoming`.
    fn start_incoming(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.get()?.start_incoming())
    }

    /// Stops the listening. Calls that wait for a caller raise `ClosedError`.
    fn close(&self) {
        self.0.close();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

/// A caller that has proved the secret. `Worker.accept` takes it on, and dropping it turns it down.
#[pyclass(frozen, module = "farside")]
pub struct Incoming {
    /// Where it calls from.
    #[pyo3(get)]
    peer_addr: String,
    /// What it gave to `Worker.connect`.
    #[pyo3(get)]
    data: Vec<u8>,
    caller: Mutex<Option<farside::Incoming>>,
}

#[pymethods]
impl Incoming {
    /// Turns the caller down. Its error shows `reason`.
    fn reject(&self, reason: &str) -> Result<()> {
        self.take().map(|caller| caller.reject(reason))
    }
}

impl Incoming {
    pub fn take(&self) -> Result<farside::Incoming> {
        let answered =
            || exception(ErrorKind::InvalidInput, "the caller was accepted or rejected before");
        locked(&self.caller).take().ok_or_else(answered)
    }
}

impl From<farside::Incoming> for Incoming {
    fn from(caller: farside::Incoming) -> Self {
        let (peer_addr, data) = (caller.peer_addr().to_string(), caller.data().into());
        Self { peer_addr, data, caller: Some(caller).into() }
    }
}
