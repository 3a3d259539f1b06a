//! A collective that is compiled once and started many times.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use farside::{ErrorKind, Team};
use pyo3::prelude::*;

use crate::buffer::Use;
use crate::collective::Collective;
use crate::error::{Result, exception};
use crate::handle::{Closable, locked};
use crate::request::{Flight, Landed, Request};
use crate::started::{Array, export, foreign};

/// A collective that is compiled once and started many times, on the same arrays.
///
/// It keeps them alive and their sizes fixed, and the rank in its team, until it is closed or dropped.
#[pyclass(frozen, module = "farside")]
pub struct Plan {
    inner: Closable<Arc<Idle>>,
    last: Mutex<Option<Py<Request>>>,
}

/// Holds the library's plan, except while a request does.
struct Idle {
    plan: Mutex<Option<Box<dyn Compiled>>>,
    team: Team,
}

#[pymethods]
impl Plan {
    /// Starts the collective on what the arrays hold now. The start before must have ended.
    fn start(&self, py: Python<'_>) -> Result<Py<Request>> {
        let idle = Arc::clone(&**self.inner.get()?);
        // A request that is found to be done gives the plan back.
        let last = locked(&self.last).as_ref().map(|last| last.clone_ref(py));
        last.map(|last| last.get().is_done(py)).transpose()?;
        let text = "the plan is still running (wait for its request first)";
        let plan = locked(&idle.plan).take();
        let mut plan = plan.ok_or_else(|| exception(ErrorKind::InvalidInput, text))?;
        let started = py.detach(|| plan.start());
        let run = Run { plan: Some(plan), idle };
        started?;
        let request = Py::new(py, Request::new(run))?;
        let _last = locked(&self.last).replace(request.clone_ref(py));
        Ok(request)
    }

    /// Lets go of the arrays and the team. A start that is running goes on.
    fn close(&self) {
        let _last = locked(&self.last).take();
        self.inner.close();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

impl Plan {
    pub fn apart(
        team: &Team,
        collective: &Collective,
        input: Array,
        output: Array,
    ) -> Result<Self> {
        let (input, output) = (export(input, Use::Read)?, export(output, Use::Write)?);
        let collective = collective.resolve([input.as_ref(), output.as_ref()])?;
        let plan = team.plan(&collective, foreign(input), foreign(output));
        Ok(Self::new(team, plan.map_err(|failed| failed.error)?))
    }

    pub fn in_place(team: &Team, collective: &Collective, data: Array) -> Result<Self> {
        let data = export(data, Use::Write)?;
        let plan = team.plan_in_place(&collective.resolve([data.as_ref(), None])?, foreign(data));
        Ok(Self::new(team, plan.map_err(|failed| failed.error)?))
    }

    fn new(team: &Team, plan: impl Compiled + 'static) -> Self {
        let idle = Idle { plan: Mutex::new(Some(Box::new(plan))), team: team.clone() };
        Self { inner: Arc::new(idle).into(), last: Mutex::default() }
    }
}

/// One start of a plan.
struct Run {
    /// Only dropping takes it.
    plan: Option<Box<dyn Compiled>>,
    idle: Arc<Idle>,
}

impl Flight for Run {
    fn done_within(&self, py: Python<'_>, timeout: Duration) -> bool {
        py.detach(|| self.plan.iter().all(|plan| plan.wait_timeout(timeout)))
    }

    fn cancel(&self) {
        if !self.plan.iter().all(|plan| plan.wait_timeout(Duration::ZERO)) {
            self.idle.team.abort("a collective was cancelled");
        }
    }

    fn land(mut self: Box<Self>, py: Python<'_>) -> Landed {
        Ok(self.plan.iter_mut().try_for_each(|plan| plan.wait()).map(|()| py.None()))
    }

    fn poll(&mut self, py: Python<'_>, task: &mut Context<'_>) -> Poll<Landed> {
        let polled = self.plan.as_mut().map_or(Poll::Ready(Ok(())), |plan| plan.poll_wait(task));
        polled.map(|result| Ok(result.map(|()| py.None())))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        *locked(&self.idle.plan) = self.plan.take();
    }
}

/// A plan on one array or on two.
trait Compiled: Send + Sync {
    fn start(&mut self) -> farside::Result<()>;
    fn wait_timeout(&self, timeout: Duration) -> bool;
    fn wait(&mut self) -> farside::Result<()>;
    fn poll_wait(&mut self, task: &mut Context<'_>) -> Poll<farside::Result<()>>;
}

impl<B: Send + Sync> Compiled for farside::Plan<B> {
    fn start(&mut self) -> farside::Result<()> {
        self.start()
    }

    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_timeout(timeout)
    }

    fn wait(&mut self) -> farside::Result<()> {
        self.wait()
    }

    fn poll_wait(&mut self, task: &mut Context<'_>) -> Poll<farside::Result<()>> {
        self.poll_wait(task)
    }
}
