//! Listening for peers.

use std::sync::{Mutex, PoisonError};

use farside::{ErrorKind, Shared};
use pyo3::prelude::*;

use crate::error::{Result, exception};
use crate::request::{Object, Then};
use crate::wait::Handle;

/// An address at which peers connect. Only callers that have proved the secret come out.
///
/// Dropping it stops the listening.
#[pyclass(frozen, module = "farside")]
pub struct Listener(pub Handle<farside::Listener<Shared>>);

#[pymethods]
impl Listener {
    /// The address, with the port that was chosen.
    #[getter]
    fn local_addr(&self) -> String {
        self.0.local_addr().to_string()
    }

    /// Waits for a caller, and accepts it on this worker.
    #[pyo3(signature = (*, timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_accept())
    }

    /// Starts an `accept`. The caller is accepted when the request is found to be done.
    fn start_accept(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.start_accept())
    }

    /// Waits for a caller, and leaves the decision open.
    #[pyo3(signature = (*, timeout=None))]
    fn incoming(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_incoming())
    }

    /// Starts an `incoming`.
    fn start_incoming(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.start_incoming())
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
        self.caller.lock().unwrap_or_else(PoisonError::into_inner).take().ok_or_else(answered)
    }
}

impl From<farside::Incoming> for Incoming {
    fn from(caller: farside::Incoming) -> Self {
        let (peer_addr, data) = (caller.peer_addr().to_string(), caller.data().into());
        Self { peer_addr, data, caller: Some(caller).into() }
    }
}
