//! Ranks that run collectives together.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::channel;

use farside::Shared;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::buffer::Sweep;
use crate::collective::Collective;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::{Failure, Result};
use crate::handle::{Closable, locked};
use crate::plan::Plan;
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::Request;
use crate::started::{Array, Started};
use crate::wait::{Aside, duration, receive};
use crate::worker::Worker;

/// Ranks that run collectives together. Every rank must make the same calls in the same order.
///
/// A call with bad arguments fails alone and does not count. A lost rank, a disagreement, a timeout or
/// Ctrl-C in a blocking call fails the team on all ranks, for good. The rank leaves when it closes or drops the team.
#[pyclass(frozen, module = "farside")]
pub struct Team {
    /// The worker of the team's endpoints, for receiving from any rank.
    #[pyo3(get)]
    worker: Py<Worker>,
    endpoints: Mutex<HashMap<usize, farside::Endpoint<Shared>>>,
    inner: Closable<farside::Team>,
}

#[pymethods]
impl Team {
    /// Joins the job that `farside run`, mpirun, mpiexec, srun or torchrun started this process in.
    ///
    /// Without a launcher, it makes a team of one.
    #[staticmethod]
    #[pyo3(signature = (context=None))]
    fn from_env(py: Python<'_>, context: Option<&Context>) -> Result<Self> {
        let context = match context {
            Some(given) => farside::Context::clone(&**given.0.get()?),
            None => farside::Context::new()?,
        };
        Self::new(py, Aside::start(move || farside::Team::from_env_in(&context))?.wait(py)?)
    }

    /// Whether a launcher started this process as a rank.
    #[staticmethod]
    fn is_launched() -> bool {
        farside::Team::is_launched()
    }

    /// Joins a team of `size` ranks, whose rank 0 listens at `root` until all have come.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        context: &Context,
        rank: usize,
        size: usize,
        root: String,
    ) -> Result<Self> {
        let context = farside::Context::clone(&**context.0.get()?);
        Self::new(
            py,
            Aside::start(move || farside::Team::join(&context, rank, size, &root))?.wait(py)?,
        )
    }

    /// Forms a team of processes that can already talk, as through a key-value store.
    ///
    /// `exchange` is called a few times, equally often on all ranks. It must publish the bytes that it
    /// is given and return every rank's, in rank order, or raise in bounded time.
    #[staticmethod]
    fn from_exchange(
        context: &Context,
        rank: usize,
        size: usize,
        exchange: &Bound<'_, PyAny>,
    ) -> Result<Self> {
        let (py, context) = (exchange.py(), farside::Context::clone(&**context.0.get()?));
        let ((ask, mut questions), (answer, answers)) = (channel(), channel::<Vec<Vec<u8>>>());
        let forming = Aside::start(move || {
            farside::Team::from_exchange(&context, rank, size, |own| {
                ask.send(own.to_vec())?;
                Ok(answers.recv()?)
            })
        })?;
        while let Some(own) = receive(py, &mut questions)? {
            _ = answer.send(exchange.call1((own,))?.extract()?);
        }
        Self::new(py, forming.wait(py)?)
    }

    fn __repr__(&self) -> String {
        self.inner.repr("Team", |team| format!("<Team of {}, rank {}>", team.size(), team.rank()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }

    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> Result<usize> {
        Ok(self.inner.get()?.rank())
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> Result<usize> {
        Ok(self.inner.get()?.size())
    }

    /// The context that the team lives in.
    #[getter]
    fn context(&self) -> Result<Context> {
        Ok(Context(self.inner.get()?.context().clone().into()))
    }

    /// The endpoint to `rank`, which is connected on first use. Its messages never mix with collectives.
    fn endpoint(&self, py: Python<'_>, rank: usize) -> Result<Endpoint> {
        let known = || locked(&self.endpoints);
        if let Some(endpoint) = known().get(&rank) {
            return Ok(Endpoint(endpoint.clone().into()));
        }
        let team = farside::Team::clone(&**self.inner.get()?);
        let endpoint = Aside::start(move || team.endpoint(rank))?.wait(py)?;
        known().insert(rank, endpoint.clone());
        Ok(Endpoint(endpoint.into()))
    }

    /// Makes a team of the ranks that give the same `color`, ordered by `key` and then by their ranks here.
    ///
    /// It is a collective call.
    #[pyo3(signature = (color, key=0))]
    fn split(&self, py: Python<'_>, color: u32, key: i64) -> Result<Self> {
        Ok(self.sibling(py, self.together(py, move |team| team.split(color, key))?))
    }

    /// Makes a team of the ranks that are still there, and lists the others by their ranks here.
    ///
    /// Every survivor calls it once, typically after an error, and all get the same list.
    fn shrink(&self, py: Python<'_>) -> Result<(Self, Vec<usize>)> {
        let (smaller, lost) = self.together(py, farside::Team::shrink)?;
        Ok((self.sibling(py, smaller), lost))
    }

    /// Gives every rank access to each rank's `region`, its own included. It is a collective call.
    fn share(&self, py: Python<'_>, region: &Region) -> Result<Vec<RemoteRegion>> {
        let region = farside::Region::clone(&**region.inner.get()?);
        let remotes = self.together(py, move |team| team.share(&region))?;
        Ok(remotes.into_iter().map(|remote| RemoteRegion(remote.into())).collect())
    }

    /// Fails the team on all ranks: calls that wait raise `CancelledError` with `reason`, and so do later ones.
    fn abort(&self, py: Python<'_>, reason: &str) {
        if let Ok(team) = self.inner.get() {
            py.detach(|| team.abort(reason));
        }
    }

    /// Raises the error that the next call would end with, if it is known already.
    fn check(&self) -> Result<()> {
        Ok(self.inner.get()?.check()?)
    }

    /// Runs any collective. An array that this rank has no use for may be `None`.
    #[pyo3(signature = (collective, input, output, *, timeout=None))]
    fn run(
        &self,
        py: Python<'_>,
        collective: &Collective,
        input: Array,
        output: Array,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (_sweep, timeout) = (Sweep(py), duration(timeout)?);
        Started::apart(py, &**self.inner.get()?, collective, input, output)?.finish(py, timeout)
    }

    /// Runs any collective on one array: the larger of the two, with the smaller as this rank's block inside it.
    #[pyo3(signature = (collective, data, *, timeout=None))]
    fn run_in_place(
        &self,
        py: Python<'_>,
        collective: &Collective,
        data: Array,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (_sweep, timeout) = (Sweep(py), duration(timeout)?);
        Started::in_place(py, &**self.inner.get()?, collective, data)?.finish(py, timeout)
    }

    /// Starts a `run`. It goes on whether or not anyone waits.
    fn start(
        &self,
        py: Python<'_>,
        collective: &Collective,
        input: Array,
        output: Array,
    ) -> Result<Request> {
        let _sweep = Sweep(py);
        Started::apart(py, &**self.inner.get()?, collective, input, output).map(Request::new)
    }

    /// Starts a `run_in_place`.
    fn start_in_place(
        &self,
        py: Python<'_>,
        collective: &Collective,
        data: Array,
    ) -> Result<Request> {
        let _sweep = Sweep(py);
        Started::in_place(py, &**self.inner.get()?, collective, data).map(Request::new)
    }

    /// Compiles a `run` on these arrays, to be started many times. It involves no other rank.
    fn plan(
        &self,
        py: Python<'_>,
        collective: &Collective,
        input: Array,
        output: Array,
    ) -> Result<Plan> {
        let _sweep = Sweep(py);
        Plan::apart(&**self.inner.get()?, collective, input, output)
    }

    /// Compiles a `run_in_place`.
    fn plan_in_place(&self, py: Python<'_>, collective: &Collective, data: Array) -> Result<Plan> {
        let _sweep = Sweep(py);
        Plan::in_place(&**self.inner.get()?, collective, data)
    }

    /// Returns once every rank has called it. It flushes no puts.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        self.run_in_place(py, &Collective::barrier(), None, timeout)
    }

    /// Copies the root's `data` to every rank's.
    #[pyo3(signature = (data, root, *, timeout=None))]
    fn broadcast(&self, data: &Bound<'_, PyAny>, root: usize, timeout: Option<f64>) -> Result<()> {
        self.run_in_place(data.py(), &Collective::broadcast(root), Some(data), timeout)
    }

    /// Combines all ranks' `data`, item by item, into every rank's.
    #[pyo3(signature = (data, op="sum", *, timeout=None))]
    fn allreduce(&self, data: &Bound<'_, PyAny>, op: &str, timeout: Option<f64>) -> Result<()> {
        self.run_in_place(data.py(), &Collective::allreduce(op)?, Some(data), timeout)
    }

    /// Combines all ranks' `input`, item by item, into every rank's `output`.
    #[pyo3(signature = (input, output, op="sum", *, timeout=None))]
    fn allreduce_into(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        op: &str,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::allreduce(op)?, input, output, timeout)
    }

    /// Combines all ranks' `data`, item by item, into the root's. The others' stays as it is.
    #[pyo3(signature = (data, op, root, *, timeout=None))]
    fn reduce(
        &self,
        data: &Bound<'_, PyAny>,
        op: &str,
        root: usize,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run_in_place(data.py(), &Collective::reduce(op, root)?, Some(data), timeout)
    }

    /// Combines all ranks' `input`, and gives each rank its block of the result.
    #[pyo3(signature = (input, output, op="sum", *, timeout=None))]
    fn reduce_scatter(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        op: &str,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::reduce_scatter(op)?, input, output, timeout)
    }

    /// Makes each rank's `input` its block of the root's `output`. The others' `output` may be `None`.
    #[pyo3(signature = (input, output, root, *, timeout=None))]
    fn gather(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        root: usize,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::gather(root), input, output, timeout)
    }

    /// Gives each rank its block of the root's `input`. The others' `input` may be `None`.
    #[pyo3(signature = (input, output, root, *, timeout=None))]
    fn scatter(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        root: usize,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::scatter(root), input, output, timeout)
    }

    /// Makes each rank's `input` its block of every rank's `output`.
    #[pyo3(signature = (input, output, *, timeout=None))]
    fn allgather(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::allgather(), input, output, timeout)
    }

    /// Makes block `j` of rank `i`'s `input` block `i` of rank `j`'s `output`.
    #[pyo3(signature = (input, output, *, timeout=None))]
    fn alltoall(
        &self,
        py: Python<'_>,
        input: Array,
        output: Array,
        timeout: Option<f64>,
    ) -> Result<()> {
        self.run(py, &Collective::alltoall(), input, output, timeout)
    }

    /// Leaves the team, once its requests and plans have gone too. Its `worker` stays open.
    fn close(&self) {
        locked(&self.endpoints).clear();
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

impl Team {
    fn new(py: Python<'_>, team: farside::Team) -> Result<Self> {
        let worker = Py::new(py, Worker::from(team.worker().clone()))?;
        Ok(Self { worker, endpoints: Mutex::default(), inner: team.into() })
    }

    /// Teams of one job have one worker, and so one set of handlers.
    fn sibling(&self, py: Python<'_>, team: farside::Team) -> Self {
        Self { worker: self.worker.clone_ref(py), endpoints: Mutex::default(), inner: team.into() }
    }

    /// Makes a collective call that has only a blocking form.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&farside::Team) -> farside::Result<T> + Send + 'static,
    ) -> Result<T> {
        let team = farside::Team::clone(&**self.inner.get()?);
        Aside::start(move || call(&team))?.wait(py).inspect_err(|failure| {
            if let Failure::Python(_) = failure {
                self.abort(py, "it was interrupted");
            }
        })
    }
}
