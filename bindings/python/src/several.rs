//! Several operations as one request.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::request::{Flight, Landed};

/// It ends when all have, with the error of the first that failed.
#[derive(Default)]
pub struct Several {
    /// They are landed from the last on, which is most often the last to end.
    flights: Vec<Box<dyn Flight>>,
    error: Option<farside::Error>,
}

impl Several {
    pub fn push(&mut self, flight: impl Flight + 'static) {
        self.flights.push(Box::new(flight));
    }

    fn outcome(&mut self, py: Python<'_>) -> Landed {
        Ok(self.error.take().map_or_else(|| Ok(py.None()), Err))
    }
}

impl Flight for Several {
    fn done_within(&self, py: Python<'_>, timeout: Duration) -> bool {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        self.flights.iter().rev().all(|flight| flight.done_within(py, left()))
    }

    fn cancel(&self) {
        self.flights.iter().rev().for_each(|flight| flight.cancel());
    }

    fn land(mut self: Box<Self>, py: Python<'_>) -> Landed {
        while let Some(flight) = self.flights.pop() {
            self.error = flight.land(py)?.err().or(self.error.take());
        }
        self.outcome(py)
    }

    fn poll(&mut self, py: Python<'_>, task: &mut Context<'_>) -> Poll<Landed> {
        while let Some(flight) = self.flights.last_mut() {
            let landed = ready!(flight.poll(py, task));
            self.flights.pop();
            self.error = landed?.err().or(self.error.take());
        }
        Poll::Ready(self.outcome(py))
    }
}
