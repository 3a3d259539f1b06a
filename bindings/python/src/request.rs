//! Operations in flight, and the two things that a call does with one: wait for it, or hand it out.

use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use farside::{Answered, ErrorKind, Foreign, Outcome, Received, Shared};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::buffer::Sweep;
use crate::endpoint::Endpoint;
use crate::error::{Result, exception};
use crate::handle::{Handle, locked};
use crate::listener::Incoming;
use crate::message::{Envelope, Message};
use crate::notifier::{Awaiters, Notifier};
use crate::remote::RemoteRegion;
use crate::several::Several;
use crate::wait::{duration, in_slices};

pub type Object = Py<PyAny>;

/// An outcome that Python can be given.
pub trait Answer: Outcome<Shared> {
    fn answer(self, py: Python<'_>) -> PyResult<Object>;
}

macro_rules! answers {
    ($($type:ty => |$outcome:pat_param| $value:expr;)*) => {$(
        impl Answer for $type {
            #[inline]
            fn answer(self, py: Python<'_>) -> PyResult<Object> {
                let $outcome = self;
                $value.into_py_any(py)
            }
        }
    )*};
}

answers! {
    () => |()| None::<bool>;
    Foreign => |_| None::<bool>;
    farside::RegionRange => |_| None::<bool>;
    u32 => |word| word;
    u64 => |word| word;
    Received<Foreign> => |received| Envelope::from(received.envelope);
    Received<farside::RegionRange> => |received| Envelope::from(received.envelope);
    farside::Endpoint<Shared> => |endpoint| Endpoint(endpoint.into());
    farside::RemoteRegion<Shared> => |remote| RemoteRegion(remote.into());
    farside::Message<Shared> => |message| Message::from(message);
    Answered<Foreign, Shared> => |answered| Message::from(answered.reply);
    Answered<farside::RegionRange, Shared> => |answered| Message::from(answered.reply);
    farside::Incoming => |incoming| Incoming::from(incoming);
}

/// What a call does with the operation that it has started.
#[derive(Clone, Copy)]
pub enum Then {
    Wait(Option<Duration>),
    HandOut,
}

impl Then {
    pub fn wait(timeout: Option<f64>) -> PyResult<Self> {
        duration(timeout).map(Self::Wait)
    }

    #[inline]
    pub fn apply<T: Answer>(
        self,
        py: Python<'_>,
        mut request: farside::Request<T, Shared>,
    ) -> Result<Object>
    where
        farside::Request<T, Shared>: Send + Sync,
    {
        let _sweep = Sweep(py);
        let Self::Wait(_) = self else { return Ok(Request::new(request).into_py_any(py)?) };
        if !request.is_done() {
            request = self.limit(request);
            in_slices(py, None, |slice| Ok(py.detach(|| request.done_within(slice))))
                .inspect_err(|_| request.cancel())?;
        }
        Ok(request.wait().map_err(Into::<farside::Error>::into)?.answer(py)?)
    }

    /// Gives an operation the call's timeout.
    pub fn limit<T: Answer>(
        self,
        request: farside::Request<T, Shared>,
    ) -> farside::Request<T, Shared> {
        match self {
            Self::Wait(Some(timeout)) => request.timeout(timeout),
            _ => request,
        }
    }

    /// As `apply`, for operations that have their `limit`.
    pub fn apply_to_several(self, py: Python<'_>, several: Several) -> Result<Object> {
        let request = Request::new(several);
        match self {
            Self::Wait(_) => request.wait(py).inspect_err(|_| request.cancel()),
            Self::HandOut => Ok(request.into_py_any(py)?),
        }
    }
}

/// An operation of any type.
pub trait Flight: Send + Sync {
    fn done_within(&self, py: Python<'_>, timeout: Duration) -> bool;
    fn cancel(&self);
    /// Gives the outcome of an operation that is done.
    fn land(self: Box<Self>, py: Python<'_>) -> Landed;
    /// Gives the outcome, or has the task woken when there is one.
    fn poll(&mut self, py: Python<'_>, task: &mut Context<'_>) -> Poll<Landed>;
}

pub type Landed = PyResult<farside::Result<Object>>;

impl<T: Answer> Flight for farside::Request<T, Shared>
where
    Self: Send + Sync,
{
    fn done_within(&self, py: Python<'_>, timeout: Duration) -> bool {
        self.is_done() || !timeout.is_zero() && py.detach(|| self.done_within(timeout))
    }

    fn cancel(&self) {
        self.cancel();
    }

    fn land(self: Box<Self>, py: Python<'_>) -> Landed {
        landed(py, self.wait())
    }

    fn poll(&mut self, py: Python<'_>, task: &mut Context<'_>) -> Poll<Landed> {
        Future::poll(Pin::new(self), task).map(|result| landed(py, result))
    }
}

fn landed<T: Answer>(py: Python<'_>, result: Result<T, T::Error>) -> Landed {
    match result {
        Ok(outcome) => outcome.answer(py).map(Ok),
        Err(failure) => Ok(Err(failure.into())),
    }
}

/// An operation in flight. It keeps its buffers alive and their sizes fixed until it ends.
///
/// It can be awaited in asyncio, where cancelling the task cancels the operation.
/// If it is dropped, the operation goes on unheard, except that a receive, a wait or a connect is undone.
#[pyclass(frozen, generic, module = "farside")]
pub struct Request(Mutex<State>);

/// Locked only with the GIL, and never while Python code runs.
struct State {
    /// Each thread that waits has a clone, and the last to return lands it.
    flight: Option<Arc<Box<dyn Flight>>>,
    outcome: Option<farside::Result<Object>>,
    awaiters: Option<Arc<Awaiters>>,
    forks: u32,
}

impl State {
    fn has_outcome(&self) -> Result<bool> {
        if self.outcome.is_none() && self.forks != FORKS.load(Relaxed) {
            let text = "this request was inherited through fork (make a new Context in the child)";
            return Err(exception(ErrorKind::Forked, text));
        }
        Ok(self.outcome.is_some())
    }

    /// Tasks cannot poll the operation while a thread waits for it, and so try again whenever one leaves.
    fn wake_awaiters(&self) {
        self.awaiters.iter().for_each(Wake::wake_by_ref);
    }
}

#[pymethods]
impl Request {
    /// Waits for the operation, and returns its result or raises its error, as often as it is called.
    ///
    /// After Ctrl-C the operation goes on.
    fn wait(&self, py: Python<'_>) -> Result<Object> {
        in_slices(py, None, |slice| self.advance(py, slice))?;
        match self.state().outcome.as_ref().expect("a request keeps its outcome") {
            Ok(value) => Ok(value.clone_ref(py)),
            Err(error) => Err(error.clone().into()),
        }
    }

    /// Whether `wait` would return at once.
    pub fn is_done(&self, py: Python<'_>) -> Result<bool> {
        self.advance(py, Duration::ZERO)
    }

    /// Waits until the operation is done or `timeout` seconds have passed, and says which. It cancels nothing.
    fn done_within(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool> {
        in_slices(py, duration(timeout)?, |slice| self.advance(py, slice))
    }

    /// Asks the operation to end with `CancelledError`. One whose bytes are moving ends as usual.
    ///
    /// Cancelling a collective that is not done aborts its team.
    fn cancel(&self) {
        if let Some(flight) = &self.state().flight {
            flight.cancel();
        }
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py()
            .import("farside._asyncio")?
            .call_method1("outcome", (this,))?
            .call_method0("__await__")
    }

    /// True if the outcome is there. Otherwise `token` is posted when it may be.
    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> Result<bool> {
        let _sweep = Sweep(py);
        let mut state = self.state();
        if state.has_outcome()? {
            return Ok(true);
        }
        let awaiters = state.awaiters.get_or_insert_default().clone();
        awaiters.add(notifier, token);
        let flight = state.flight.take_if(|flight| Arc::strong_count(flight) == 1);
        drop(state);
        let Some(mut flight) = flight.and_then(Arc::into_inner) else { return Ok(false) };
        match flight.poll(py, &mut Context::from_waker(&Waker::from(awaiters.clone()))) {
            Poll::Pending => {
                self.state().flight = Some(Arc::new(flight));
                Ok(false)
            }
            Poll::Ready(outcome) => {
                self.state().outcome = Some(outcome?);
                awaiters.remove(notifier, token);
                awaiters.wake();
                Ok(true)
            }
        }
    }
}

impl Request {
    pub fn new(flight: impl Flight + 'static) -> Self {
        let flight = Some(Arc::new(Box::new(flight) as _));
        Self(Mutex::new(State {
            flight,
            outcome: None,
            awaiters: None,
            forks: FORKS.load(Relaxed),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.0)
    }

    /// Waits for at most `slice`, and says whether the outcome is there.
    fn advance(&self, py: Python<'_>, slice: Duration) -> Result<bool> {
        let _sweep = Sweep(py);
        let state = self.state();
        if state.has_outcome()? {
            return Ok(true);
        }
        let flight = state.flight.clone();
        drop(state);
        if flight.is_some_and(|flight| !flight.done_within(py, slice)) {
            self.state().wake_awaiters();
            return Ok(false);
        }
        let last = self.state().flight.take_if(|flight| Arc::strong_count(flight) == 1);
        match last.and_then(Arc::into_inner) {
            Some(flight) => {
                let outcome = flight.land(py)?;
                self.state().outcome = Some(outcome);
            }
            // Another thread is about to land it, and needs the GIL for that.
            None => py.detach(std::thread::yield_now),
        }
        let state = self.state();
        state.wake_awaiters();
        Ok(state.outcome.is_some())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let flight = self.state().flight.take();
        drop(flight.map(Handle::from));
    }
}

/// A forked child lacks the threads that were waiting for a request, and must not wait for them to land it.
static FORKS: AtomicU32 = AtomicU32::new(0);

#[pyfunction]
pub fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}
