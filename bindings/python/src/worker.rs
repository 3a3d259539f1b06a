//! Workers, and the running of Python's handlers.

use std::collections::HashMap;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Wake;
use std::time::Duration;

use farside::{Discard, Shared};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::buffer::Sweep;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::handle::{Closable, locked};
use crate::listener::{Incoming, Listener};
use crate::local::with_local;
use crate::message::{EndpointId, Envelope, Message, pattern};
use crate::metrics;
use crate::notifier::{Awaiters, Notifier};
use crate::region::Region;
use crate::request::{Object, Then};
use crate::wait::{duration, in_slices};
use crate::word::Until;

type Delivery = (u16, farside::Message<Shared>);

/// A set of queues, with the endpoints and listeners that use them.
///
/// Its operations advance while a thread waits on it, and otherwise on the context's service thread.
#[pyclass(frozen, module = "farside")]
pub struct Worker {
    handlers: Mutex<Handlers>,
    /// The tasks in `serve`.
    servers: Arc<Awaiters>,
    inner: Closable<farside::Worker<Shared>>,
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
    fn context(&self) -> Result<Context> {
        Ok(Context(self.inner.get()?.context().clone().into()))
    }

    /// Listens at `host:port`, `[v6]:port`, or a bare host with the default port. Port 0 takes any free one.
    fn listen(&self, py: Python<'_>, address: &str) -> Result<Listener> {
        let worker = self.inner.get()?;
        Ok(Listener(py.detach(|| worker.listen(address))?.into()))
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
        Then::wait(timeout)?
            .apply(py, self.inner.get()?.start_connect(address, data.unwrap_or_default()))
    }

    /// Starts a `connect`.
    #[pyo3(signature = (address, data=None))]
    fn start_connect(&self, py: Python<'_>, address: &str, data: Option<&[u8]>) -> Result<Object> {
        Then::HandOut.apply(py, self.inner.get()?.start_connect(address, data.unwrap_or_default()))
    }

    /// Takes on a caller, which may come from another worker's listener.
    fn accept(&self, incoming: &Incoming) -> Result<Endpoint> {
        Ok(Endpoint(self.inner.get()?.accept(incoming.take()?)?.into()))
    }

    /// Another handle to an endpoint, such as the source of a message.
    fn endpoint(&self, id: &EndpointId) -> Result<Endpoint> {
        Ok(Endpoint(self.inner.get()?.endpoint(id.0)?.into()))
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

    /// Waits for a message from any endpoint, and takes it out of the queue without receiving its bytes.
    ///
    /// So its `len` can choose the buffer.
    #[pyo3(signature = (tag, *, timeout=None))]
    fn claim(&self, tag: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(tag.py(), self.inner.get()?.start_claim(pattern(tag)?))
    }

    /// Starts a `claim`.
    fn start_claim(&self, tag: &Bound<'_, PyAny>) -> Result<Object> {
        Then::HandOut.apply(tag.py(), self.inner.get()?.start_claim(pattern(tag)?))
    }

    /// Describes the message that a receive would get now, without taking it or waiting.
    fn probe(&self, tag: &Bound<'_, PyAny>) -> Result<Option<Envelope>> {
        Ok(self.inner.get()?.probe(pattern(tag)?)?.map(Into::into))
    }

    /// Drops the tagged messages that no receive has taken and that meet all given conditions, and counts them.
    #[pyo3(signature = (*, source=None, tag=None, older_than=None))]
    fn discard(
        &self,
        source: Option<&EndpointId>,
        tag: Option<&Bound<'_, PyAny>>,
        older_than: Option<f64>,
    ) -> Result<usize> {
        let age = duration(older_than.or(Some(0.0)))?.unwrap_or(Duration::MAX);
        let which = Discard::all().tag(tag.map_or(Ok(farside::Tag::ANY), pattern)?).older_than(age);
        Ok(self.inner.get()?.discard(source.map_or(which, |source| which.from(source.0)))?)
    }

    /// Its counters and queue depths, for itself and for each endpoint and rail, as Rust's `Metrics`.
    fn metrics<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        Ok(metrics::worker(py, &self.inner.get()?.metrics()?)?)
    }

    /// Says what each of its operations that has not ended waits for.
    fn unfinished(&self) -> Result<Vec<String>> {
        Ok(self.inner.get()?.unfinished()?.iter().map(ToString::to_string).collect())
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
        Then::wait(timeout)?
            .apply(py, self.inner.get()?.start_wait_until(&**region.inner.get()?, offset, until.0))
    }

    /// Starts a `wait_until`.
    fn start_wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: usize,
        until: &Until,
    ) -> Result<Object> {
        Then::HandOut
            .apply(py, self.inner.get()?.start_wait_until(&**region.inner.get()?, offset, until.0))
    }

    /// Has `handler` called with each active message that is sent to `id`, in place of any earlier handler.
    ///
    /// Handlers run only inside `progress`, `wait` and `serve`, which pass on their exceptions. An
    /// `async` handler becomes a task of the running loop.
    fn on_message(&self, id: u16, handler: Bound<'_, PyAny>) -> Result<()> {
        if !handler.is_callable() {
            return Err(PyTypeError::new_err("a handler must be callable").into());
        }
        let (sender, servers) = (self.handlers().sender.clone(), self.servers.clone());
        self.inner.get()?.on_message(id, move |message| {
            _ = sender.send((id, message));
            servers.wake_by_ref();
        })?;
        let _replaced = self.handlers().by_id.insert(id, handler.unbind());
        Ok(())
    }

    /// Does what can be done without waiting, and runs handlers. True if a request has finished or a
    /// message has come since the last call of this or `wait`.
    fn progress(&self, py: Python<'_>) -> Result<bool> {
        let _sweep = Sweep(py);
        Ok(self.inner.get()?.progress()? | self.run_handlers(py)?)
    }

    /// Calls `progress` until it returns true, and sleeps meanwhile. False after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool> {
        in_slices(py, duration(timeout)?, |slice| {
            let worker = self.inner.get()?;
            Ok(self.progress(py)? || py.detach(|| worker.wait(slice))? | self.run_handlers(py)?)
        })
    }

    /// A coroutine that runs handlers as their messages come, until it is cancelled or the worker is closed.
    fn serve(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py().import("farside._asyncio")?.call_method1("serve", (this,))
    }

    /// A new descriptor for the caller to close. After `_poll`, it becomes readable when there is news.
    fn _descriptor(&self) -> Result<RawFd> {
        Ok(self.inner.get()?.descriptor()?.try_clone_to_owned().map_err(PyErr::from)?.into_raw_fd())
    }

    /// False if the caller may sleep. Another thread that takes a message from the library posts `token`.
    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> Result<bool> {
        self.servers.add(notifier, token);
        Ok(self.progress(py)? || !self.inner.get()?.arm()?)
    }

    /// Whether `close` has been called.
    #[getter]
    fn _is_closed(&self) -> bool {
        self.inner.get().is_err()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.handlers().by_id.values().try_for_each(|handler| visit.call(handler))
    }

    fn __clear__(&self) {
        let _handlers = std::mem::take(&mut self.handlers().by_id);
    }

    /// Lets go of the worker and its handlers. It ends once its endpoints, listeners and requests have.
    fn close(&self) {
        self.__clear__();
        let _unread: Vec<_> = self.handlers().arrived.try_iter().collect();
        self.inner.close();
        self.servers.wake_by_ref();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

impl Worker {
    fn handlers(&self) -> MutexGuard<'_, Handlers> {
        locked(&self.handlers)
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
                let result = handler.call1(py, (Message::from(message),))?;
                if !result.is_none(py) && result.bind(py).hasattr("cr_frame")? {
                    py.import("farside._asyncio")?.call_method1("spawn", (result,))?;
                }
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
        let worker = &**self.inner.get()?;
        with_local!(buffer, Write, |sink| worker.start_recv(tag, sink), |request| then
            .apply(buffer.py(), request))
    }
}

impl From<farside::Worker<Shared>> for Worker {
    fn from(worker: farside::Worker<Shared>) -> Self {
        let (sender, arrived) = channel();
        Self {
            handlers: Handlers { by_id: HashMap::new(), sender, arrived }.into(),
            servers: Arc::default(),
            inner: worker.into(),
        }
    }
}
