//! Tags, and what receiving a message gives.

use std::sync::Mutex;

use farside::{ErrorKind, Responder, Shared};
use pyo3::prelude::*;

use crate::endpoint::Endpoint;
use crate::error::{Result, exception};
use crate::handle::{Handle, locked};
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

/// A message whose payload has yet to be received: an active one, a reply, or a tagged one that was claimed.
///
/// Closing or dropping it discards the payload, and fails a call that has had no reply.
#[pyclass(frozen, module = "farside")]
pub struct Message {
    /// The header that it was sent with.
    #[pyo3(get)]
    header: Vec<u8>,
    /// Its tag, or an active message's handler id.
    #[pyo3(get)]
    tag: u64,
    /// The payload's length in bytes. The sender chose it.
    #[pyo3(get)]
    len: usize,
    /// Whether its sender waits for a `reply`.
    #[pyo3(get)]
    is_call: bool,
    endpoint: Option<Handle<farside::Endpoint<Shared>>>,
    payload: Mutex<Option<farside::Message<Shared>>>,
    responder: Mutex<Option<Responder<Shared>>>,
}

#[pymethods]
impl Message {
    /// The endpoint that it came through, or `None` if that has ended and was dropped.
    #[getter]
    fn endpoint(&self) -> Option<Endpoint> {
        self.endpoint.as_deref().map(|endpoint| Endpoint(endpoint.clone().into()))
    }

    /// Receives the payload into the start of `buffer`.
    #[pyo3(signature = (buffer, *, timeout=None))]
    fn recv(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        self.recv_then(Then::wait(timeout)?, buffer)
    }

    /// Starts a `recv`.
    fn start_recv(&self, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        self.recv_then(Then::HandOut, buffer)
    }

    /// Answers a call, with a header of up to 256 bytes, and returns once `payload` is free again.
    ///
    /// That may depend on the caller, so a server whose clients can stall uses `start_reply`.
    #[pyo3(signature = (header, payload, *, timeout=None))]
    fn reply(
        &self,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.reply_then(Then::wait(timeout)?, header, payload)
    }

    /// Starts a `reply`.
    fn start_reply(&self, header: &[u8], payload: &Bound<'_, PyAny>) -> Result<Object> {
        self.reply_then(Then::HandOut, header, payload)
    }

    /// Discards the payload unless it was received, and fails the call unless it was answered.
    fn close(&self) {
        let _parts = (locked(&self.payload).take(), locked(&self.responder).take());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

impl From<farside::Message<Shared>> for Message {
    fn from(mut message: farside::Message<Shared>) -> Self {
        let responder = message.responder();
        Self {
            header: message.header().into(),
            tag: message.envelope().tag,
            len: message.len(),
            is_call: responder.is_some(),
            endpoint: message.endpoint().ok().map(Into::into),
            payload: Some(message).into(),
            responder: responder.into(),
        }
    }
}

impl Message {
    fn reply_then(&self, then: Then, header: &[u8], payload: &Bound<'_, PyAny>) -> Result<Object> {
        // A bad buffer must leave the call open.
        let take = || locked(&self.responder).take();
        let taken = || {
            exception(
                ErrorKind::InvalidInput,
                "the message is no call, or was answered or closed before",
            )
        };
        with_local!(
            payload,
            Read,
            |source| take().map(|responder| responder.start_reply(header, source)),
            |request: Option<_>| then.apply(payload.py(), request.ok_or_else(taken)?)
        )
    }

    fn recv_then(&self, then: Then, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        // A bad buffer must leave the payload where it is.
        let take = || locked(&self.payload).take();
        let taken =
            || exception(ErrorKind::InvalidInput, "the payload was received before, or discarded");
        with_local!(
            buffer,
            Write,
            |sink| take().map(|message| message.start_recv(sink)),
            |request: Option<_>| then.apply(buffer.py(), request.ok_or_else(taken)?)
        )
    }
}
