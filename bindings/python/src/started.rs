//! A collective in flight.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use farside::{ErrorKind, Foreign, Pending, Team};
use pyo3::prelude::*;

use crate::buffer::{Export, Use};
use crate::collective::Collective;
use crate::error::{Result, exception};
use crate::request::{Flight, Landed};
use crate::wait::{in_slices, moving};

/// `None` stands for an array that the rank has no use for.
pub type Array<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub struct Started<B: Send + 'static> {
    pending: Pending<B>,
    team: Team,
}

impl Started<(Foreign, Foreign)> {
    pub fn apart(
        py: Python<'_>,
        team: &Team,
        collective: &Collective,
        input: Array,
        output: Array,
    ) -> Result<Self> {
        let (input, output) = (export(input, Use::Read)?, export(output, Use::Write)?);
        let collective = collective.resolve([input.as_ref(), output.as_ref()])?;
        let len = input.iter().chain(&output).map(Export::len).sum();
        let pending = moving(py, len, || team.start(&collective, foreign(input), foreign(output)));
        Ok(Self { pending, team: team.clone() })
    }
}

impl Started<Foreign> {
    pub fn in_place(
        py: Python<'_>,
        team: &Team,
        collective: &Collective,
        data: Array,
    ) -> Result<Self> {
        let data = export(data, Use::Write)?;
        let collective = collective.resolve([data.as_ref(), None])?;
        let len = data.as_ref().map_or(0, Export::len);
        let pending = moving(py, len, || team.start_in_place(&collective, foreign(data)));
        Ok(Self { pending, team: team.clone() })
    }
}

impl<B: Send + Sync + Unpin + 'static> Started<B> {
    /// Waits as a blocking call does: however it ends, the arrays are no longer in use.
    pub fn finish(self, py: Python<'_>, timeout: Option<Duration>) -> Result<()> {
        let waited = in_slices(py, timeout, |slice| Ok(self.done_within(py, slice)));
        let reason = match waited {
            Ok(true) => return Ok(self.pending.wait().map(drop).map_err(|failed| failed.error)?),
            Ok(false) => {
                format!("a collective took over {} s", timeout.unwrap_or_default().as_secs_f64())
            }
            Err(_) => "it was interrupted".into(),
        };
        py.detach(|| {
            self.team.abort(&reason);
            _ = self.pending.wait();
        });
        waited?;
        // The team's error says which rank was late.
        let cause = self.team.check().map_or_else(|error| error.to_string(), |()| reason);
        let remedy = "make the timeout longer, or check that every rank makes the call";
        Err(exception(ErrorKind::TimedOut, format!("{cause}: {remedy}")))
    }
}

impl<B: Send + Sync + Unpin + 'static> Flight for Started<B> {
    fn done_within(&self, py: Python<'_>, timeout: Duration) -> bool {
        py.detach(|| self.pending.wait_timeout(timeout))
    }

    fn cancel(&self) {
        if !self.pending.is_done() {
            self.team.abort("a collective was cancelled");
        }
    }

    fn land(self: Box<Self>, py: Python<'_>) -> Landed {
        Ok(self.pending.wait().map(|_| py.None()).map_err(|failed| failed.error))
    }

    fn poll(&mut self, py: Python<'_>, task: &mut Context<'_>) -> Poll<Landed> {
        let polled = Pin::new(&mut self.pending).poll(task);
        polled.map(|result| Ok(result.map(|_| py.None()).map_err(|failed| failed.error)))
    }
}

pub fn export(array: Array, purpose: Use) -> PyResult<Option<Export>> {
    array.map(|array| Export::of(array, purpose)).transpose()
}

pub fn foreign(export: Option<Export>) -> Foreign {
    export.map_or_else(crate::buffer::nothing, Export::into_foreign)
}
