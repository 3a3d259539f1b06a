//! Workers, and the running of Python's handlers.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};

use farside::Shared;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::buffer::Sweep;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::listener::{Incoming, Listener};
use crate::local::with_local;
use crate::message::{EndpointId, Envelope, Message, pattern};
use crate::region::Region;
use crate::request::{Object, Then};
use crate::wait::{Handle, duration, in_slices};
use crate::word::Until;

type Delivery = (u16, farside::Message<Shared>);

/// A set of queues, with the endpoints and listeners that use them.
///
/// Its operations advance while a thread waits on it, and otherwise on the context's service thread.
#[pyclass(frozen, module = "farside")]
pub struct Worker {
    handlers: Mutex<Handlers>,
    inner: Handle<farside::Worker<Shared>>,
}

/// Any thread may run the library's handlers, so those only queue messages for `progress`.
/// It is locked only with the GIL, and never while Python code runs.
struct Handlers {
    by_id: HashMap<u16, Object>,
    sender: Sender<Delivery>,
    arrived: Receiver<Delivery>,
}

#[pymethods]
impl Worker {
    /// The context that it was made from.
    #[getter]
    fn context(&self) -> Context {
        Context(self.inner.context().clone().into())
    }

    /// Listens at `host:port`, `[v6]:port`, or a bare host with the default port. Port 0 takes any free one.
    fn listen(&self, py: Python<'_>, address: &str) -> Result<Listener> {
        Ok(Listener(py.detach(|| self.inner.listen(address))?.into()))
    }

    /// Connects to a listener over the best transport that works, and waits until it accepts.
    ///
    /// The listener sees up to 4 KiB of `data` before it decides.
    #[pyo3(signature = (address, data=None, *, timeout=None))]
    fn connect(
        &self,
        py: Python<'_>,
        address: &str,
        data: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.inner.start_connect(address, data.unwrap_or_default()))
    }

    /// Starts a `connect`.
    #[pyo3(signature = (address, data=None))]
    fn start_connect(&self, py: Python<'_>, address: &str, data: Option<&[u8]>) -> Result<Object> {
        Then::HandOut.apply(py, self.inner.start_connect(address, data.unwrap_or_default()))
    }

    /// Takes on a caller, which may come from another worker's listener.
    fn accept(&self, incoming: &Incoming) -> Result<Endpoint> {
        Ok(Endpoint(self.inner.accept(incoming.take()?)?.into()))
    }

    /// Another handle to an endpoint, such as the source of a message.
    fn endpoint(&self, id: &EndpointId) -> Result<Endpoint> {
        Ok(Endpoint(self.inner.endpoint(id.0)?.into()))
    }

    /// Receives a message from any endpoint into the start of `buffer`.
    ///
    /// The loss of an endpoint ends this wait only once its message has begun to arrive.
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

    /// Describes the message that a receive would get now, without taking it or waiting.
    fn probe(&self, tag: &Bound<'_, PyAny>) -> Result<Option<Envelope>> {
        Ok(self.inner.probe(pattern(tag)?)?.map(Into::into))
    }

    /// Waits for the aligned 64-bit word at `offset` of a local region, and returns its value.
    ///
    /// A signal wakes it at once, and any other write within 20 ms.
    #[pyo3(signature = (region, offset, until, *, timeout=None))]
    fn wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: usize,
        until: &Until,
        timeout: Option<f64>,
    ) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.inner.start_wait_until(&region.0, offset, until.0))
    }

    /// Starts a `wait_until`.
    fn start_wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: usize,
        until: &Until,
    ) -> Result<Object> {
        Then::HandOut.apply(py, self.inner.start_wait_until(&region.0, offset, until.0))
    }

    /// Has `handler` called with each active message that is sent to `id`, in place of any earlier handler.
    ///
    /// Handlers run only inside `progress` and `wait`, which pass on their exceptions.
    fn on_message(&self, id: u16, handler: Bound<'_, PyAny>) -> Result<()> {
        if !handler.is_callable() {
            return Err(PyTypeError::new_err("a handler must be callable").into());
        }
        let sender = self.handlers().sender.clone();
        self.inner.on_message(id, move |message| _ = sender.send((id, message)))?;
        let _replaced = self.handlers().by_id.insert(id, handler.unbind());
        Ok(())
    }

    /// Does what can be done without waiting, and runs handlers. True if a request has finished or a
    /// message has come since the last call of this or `wait`.
    fn progress(&self, py: Python<'_>) -> Result<bool> {
        let _sweep = Sweep(py);
        Ok(self.inner.progress()? | self.run_handlers(py)?)
    }

    /// Calls `progress` until it returns true, and sleeps meanwhile. False after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool> {
        in_slices(py, duration(timeout)?, |slice| {
            Ok(self.progress(py)?
                || py.detach(|| self.inner.wait(slice))? | self.run_handlers(py)?)
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.handlers().by_id.values().try_for_each(|handler| visit.call(handler))
    }

    fn __clear__(&self) {
        let _handlers = std::mem::take(&mut self.handlers().by_id);
    }
}

impl Worker {
    fn handlers(&self) -> MutexGuard<'_, Handlers> {
        self.handlers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// True if there was a message.
    fn run_handlers(&self, py: Python<'_>) -> PyResult<bool> {
        // A handler that waits lets more messages in, and could keep the caller here for ever.
        for count in 0..1024 {
            let Ok((id, message)) = self.handlers().arrived.try_recv() else {
                return Ok(count > 0);
            };
            let handler = self.handlers().by_id.get(&id).map(|handler| handler.clone_ref(py));
            if let Some(handler) = handler {
                handler.call1(py, (Message::new(py, message)?,))?;
            }
        }
        Ok(true)
    }

    fn recv_then(
        &self,
        then: Then,
        tag: farside::Tag,
        buffer: &Bound<'_, PyAny>,
    ) -> Result<Object> {
        with_local!(buffer, Write, |sink| self.inner.start_recv(tag, sink), |request| then
            .apply(buffer.py(), request))
    }
}

impl From<farside::Worker<Shared>> for Worker {
    fn from(worker: farside::Worker<Shared>) -> Self {
        let (sender, arrived) = channel();
        Self {
            handlers: Handlers { by_id: HashMap::new(), sender, arrived }.into(),
            inner: worker.into(),
        }
    }
}
