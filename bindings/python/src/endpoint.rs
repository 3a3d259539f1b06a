//! A connection to one peer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use farside::{Key, Shared};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffer::Sweep;
use crate::error::Result;
use crate::handle::Handle;
use crate::local::with_local;
use crate::message::{EndpointId, Envelope, pattern};
use crate::metrics;
use crate::region::Region;
use crate::request::{Object, Then};
use crate::wait::duration;
use crate::word::Until;

/// A connection to a peer. Once it and its remote regions are dropped, it closes in the background.
#[pyclass(frozen, module = "farside")]
pub struct Endpoint(pub Handle<farside::Endpoint<Shared>>);

#[pymethods]
impl Endpoint {
    fn __repr__(&self) -> String {
        format!("<{:?}>", *self.0)
    }

    /// Its id, as messages from it show.
    #[getter]
    fn id(&self) -> EndpointId {
        EndpointId(self.0.id())
    }

    /// `"shm"`, `"verbs"` or `"tcp"`.
    #[getter]
    fn transport(&self) -> &'static str {
        self.0.transport().name()
    }

    /// The peer's end of the TCP connection on which the two met.
    #[getter]
    fn peer_addr(&self) -> String {
        self.0.peer_addr().to_string()
    }

    /// This end of that connection.
    #[getter]
    fn local_addr(&self) -> String {
        self.0.local_addr().to_string()
    }

    /// Why each better transport is not used.
    #[getter]
    fn passed_over(&self) -> BTreeMap<&str, &str> {
        self.0
            .passed_over()
            .iter()
            .map(|better| (better.transport.name(), &*better.reason))
            .collect()
    }

    /// What it has done so far, as Rust's `Counters`.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metrics::counters(py, &self.0.counters())
    }

    /// The state of each of its rails, and what that has carried. There are none unless the transport is verbs.
    fn rails<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        metrics::rails(py, &self.0.rails())
    }

    /// Raises the error that a new operation would get, if the endpoint is closed or lost.
    fn check(&self) -> Result<()> {
        Ok(self.0.check()?)
    }

    /// Asks the peer for the range and rights that one of its keys grants.
    #[pyo3(signature = (key, *, timeout=None))]
    fn unpack(&self, py: Python<'_>, key: Cow<'_, [u8]>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_unpack(&Key::from_bytes(&key)?))
    }

    /// Starts an `unpack`.
    fn start_unpack(&self, py: Python<'_>, key: Cow<'_, [u8]>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.start_unpack(&Key::from_bytes(&key)?))
    }

    /// Sends a tagged message of any size, and returns once `data` is free again.
    ///
    /// A long message waits for its receive, and so does any while the receiver holds too many that nobody asked for.
    #[pyo3(signature = (tag, data, *, timeout=None))]
    fn send(&self, tag: u64, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        self.send_then(Then::wait(timeout)?, tag, data)
    }

    /// Starts a `send`.
    fn start_send(&self, tag: u64, data: &Bound<'_, PyAny>) -> Result<Object> {
        self.send_then(Then::HandOut, tag, data)
    }

    /// Receives a message from this peer into the start of `buffer`.
    #[pyo3(signature = (tag, buffer, *, timeout=None))]
    fn recv(
        &self,
        tag: &Bound<'_, PyAny>,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.recv_then(Then::wait(timeout)?, pattern(tag)?, buffer)
    }

    /// Starts a `recv`.
    fn start_recv(&self, tag: &Bound<'_, PyAny>, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        self.recv_then(Then::HandOut, pattern(tag)?, buffer)
    }

    /// Waits for a message from this peer, and takes it out of the queue without receiving its bytes.
    ///
    /// So its `len` can choose the buffer.
    #[pyo3(signature = (tag, *, timeout=None))]
    fn claim(&self, tag: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(tag.py(), self.0.start_claim(pattern(tag)?))
    }

    /// Starts a `claim`.
    fn start_claim(&self, tag: &Bound<'_, PyAny>) -> Result<Object> {
        Then::HandOut.apply(tag.py(), self.0.start_claim(pattern(tag)?))
    }

    /// Describes the message that a receive would get now, without taking it or waiting.
    fn probe(&self, tag: &Bound<'_, PyAny>) -> Result<Option<Envelope>> {
        Ok(self.0.probe(pattern(tag)?)?.map(Into::into))
    }

    /// Sends an active message, with a header of up to 256 bytes, to the peer's handler of that id.
    ///
    /// If it has none, the next `flush` says so.
    #[pyo3(signature = (handler, header, payload, *, timeout=None))]
    fn send_active(
        &self,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.send_active_then(Then::wait(timeout)?, handler, header, payload)
    }

    /// Starts a `send_active`.
    fn start_send_active(
        &self,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
    ) -> Result<Object> {
        self.send_active_then(Then::HandOut, handler, header, payload)
    }

    /// Sends an active message, and returns the reply that its handler gives, whose payload has yet to be received.
    ///
    /// It fails if the peer has no such handler, or drops the message without a reply.
    #[pyo3(signature = (handler, header, payload, *, timeout=None))]
    fn call(
        &self,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.call_then(Then::Wait(None), handler, header, payload, timeout)
    }

    /// Starts a `call`.
    #[pyo3(signature = (handler, header, payload, *, timeout=None))]
    fn start_call(
        &self,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.call_then(Then::HandOut, handler, header, payload, timeout)
    }

    /// Waits until every put and atomic started so far has taken effect at the peer.
    #[pyo3(signature = (*, timeout=None))]
    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_flush())
    }

    /// Starts a `flush`.
    fn start_flush(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.start_flush())
    }

    /// Makes the puts, gets and atomics started so far take effect before anything that starts later.
    #[pyo3(signature = (*, timeout=None))]
    fn fence(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_fence())
    }

    /// As `Worker.wait_until`, but it fails if this endpoint ends first.
    #[pyo3(signature = (region, offset, until, *, timeout=None))]
    fn wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: usize,
        until: &Until,
        timeout: Option<f64>,
    ) -> Result<Object> {
        Then::wait(timeout)?
            .apply(py, self.0.start_wait_until(&**region.inner.get()?, offset, until.0))
    }

    /// Starts a `wait_until`.
    fn start_wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: usize,
        until: &Until,
    ) -> Result<Object> {
        Then::HandOut.apply(py, self.0.start_wait_until(&**region.inner.get()?, offset, until.0))
    }

    /// Refuses new operations, delivers all that was sent, and waits until the peer has it.
    #[pyo3(signature = (*, timeout=None))]
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.start_close())
    }

    /// A request that ends with the endpoint: well if either side closed it, and otherwise with the cause.
    fn closed(&self, py: Python<'_>) -> Result<Object> {
        Then::HandOut.apply(py, self.0.closed())
    }

    /// Ends the endpoint at once. Its operations fail, and let go of their buffers.
    fn abort(&self, py: Python<'_>) {
        let _sweep = Sweep(py);
        py.detach(|| self.0.abort());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes it, or aborts it after an exception.
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Result<()> {
        if kind.is_none() {
            return self.close(kind.py(), None).map(drop);
        }
        self.abort(kind.py());
        Ok(())
    }
}

impl Endpoint {
    fn send_then(&self, then: Then, tag: u64, data: &Bound<'_, PyAny>) -> Result<Object> {
        with_local!(data, Read, |source| self.0.start_send(tag, source), |request| then
            .apply(data.py(), request))
    }

    fn recv_then(
        &self,
        then: Then,
        tag: farside::Tag,
        buffer: &Bound<'_, PyAny>,
    ) -> Result<Object> {
        with_local!(buffer, Write, |sink| self.0.start_recv(tag, sink), |request| then
            .apply(buffer.py(), request))
    }

    fn call_then(
        &self,
        then: Then,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        let timeout = duration(timeout)?.unwrap_or(Duration::MAX);
        with_local!(
            payload,
            Read,
            |source| self.0.start_call(handler, header, source, timeout),
            |request| then.apply(payload.py(), request)
        )
    }

    fn send_active_then(
        &self,
        then: Then,
        handler: u16,
        header: &[u8],
        payload: &Bound<'_, PyAny>,
    ) -> Result<Object> {
        with_local!(
            payload,
            Read,
            |source| self.0.start_send_active(handler, header, source),
            |request| then.apply(payload.py(), request)
        )
    }
}
