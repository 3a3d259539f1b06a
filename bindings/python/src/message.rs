//! Tags, and what receiving a message gives.

use std::sync::{Mutex, PoisonError};

use farside::{ErrorKind, Shared};
use pyo3::prelude::*;

use crate::endpoint::Endpoint;
use crate::error::{Result, exception};
use crate::local::with_local;
use crate::request::{Object, Then};

/// Which messages a receive takes. A plain `int` stands for exactly that tag.
#[pyclass(frozen, module = "farside")]
pub struct Tag(farside::Tag);

#[pymethods]
impl Tag {
    /// Every tag.
    #[classattr]
    const ANY: Self = Self(farside::Tag::ANY);

    /// The tags that agree with `value` in the bits that are set in `mask`.
    #[staticmethod]
    fn masked(value: u64, mask: u64) -> Self {
        Self(farside::Tag::masked(value, mask))
    }
}

/// Reads a `Tag` or an `int`.
pub fn pattern(tag: &Bound<'_, PyAny>) -> PyResult<farside::Tag> {
    match tag.cast_exact::<Tag>() {
        Ok(tag) => Ok(tag.get().0),
        Err(_) => tag.extract::<u64>().map(Into::into),
    }
}

/// What is known of a tagged message besides its bytes.
#[pyclass(frozen, get_all, module = "farside")]
pub struct Envelope {
    /// The `id` of the endpoint that it came through.
    source: EndpointId,
    /// Its tag.
    tag: u64,
    /// Its length in bytes.
    len: usize,
}

/// Names an endpoint. No other endpoint of this process ever gets the same.
#[pyclass(frozen, eq, hash, module = "farside")]
#[derive(Clone, PartialEq, Hash)]
pub struct EndpointId(pub farside::EndpointId);

#[pymethods]
impl EndpointId {
    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pymethods]
impl Envelope {
    fn __repr__(&self) -> String {
        format!("Envelope(source={:?}, tag={}, len={})", self.source.0, self.tag, self.len)
    }
}

impl From<farside::Envelope> for Envelope {
    fn from(envelope: farside::Envelope) -> Self {
        Self { source: EndpointId(envelope.source), tag: envelope.tag, len: envelope.len }
    }
}

/// An active message. Its handler may take the payload at once, or keep the message and do so later.
///
/// Dropping it discards the payload.
#[pyclass(frozen, module = "farside")]
pub struct Message {
    /// The header that it was sent with.
    #[pyo3(get)]
    header: Vec<u8>,
    /// The payload's length in bytes. The sender chose it.
    #[pyo3(get)]
    len: usize,
    /// The endpoint that it came through, or `None` if that has ended and was dropped.
    #[pyo3(get)]
    endpoint: Option<Py<Endpoint>>,
    payload: Mutex<Option<farside::Message<Shared>>>,
}

#[pymethods]
impl Message {
    /// Receives the payload into the start of `buffer`.
    #[pyo3(signature = (buffer, *, timeout=None))]
    fn recv(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        self.recv_then(Then::wait(timeout)?, buffer)
    }

    /// Starts a `recv`.
    fn start_recv(&self, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        self.recv_then(Then::HandOut, buffer)
    }
}

impl Message {
    pub fn new(py: Python<'_>, message: farside::Message<Shared>) -> PyResult<Self> {
        let endpoint =
            message.endpoint().ok().map(|endpoint| Py::new(py, Endpoint(endpoint.into())));
        Ok(Self {
            header: message.header().into(),
            len: message.len(),
            endpoint: endpoint.transpose()?,
            payload: Some(message).into(),
        })
    }

    fn recv_then(&self, then: Then, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        // A bad buffer must leave the payload where it is.
        let take = || self.payload.lock().unwrap_or_else(PoisonError::into_inner).take();
        let taken = || exception(ErrorKind::InvalidInput, "the payload was received before");
        with_local!(
            buffer,
            Write,
            |sink| take().map(|message| message.start_recv(sink)),
            |request: Option<_>| then.apply(buffer.py(), request.ok_or_else(taken)?)
        )
    }
}
