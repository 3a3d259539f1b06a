//! What an operator can learn of a worker.

use super::{Mode, Worker};
use crate::engine::metrics::Metrics;
use crate::engine::unfinished::Unfinished;
use crate::error::Result;

impl<M: Mode> Worker<M> {
    /// Its counters and queue depths, for itself and for each endpoint and rail. It takes time in step
    /// with what is queued, so call it now and then and not for each operation.
    pub fn metrics(&self) -> Result<Metrics> {
        let pinned = farside_verbs::pinned_bytes().unwrap_or(0);
        Ok(self.0.enter()?.metrics(pinned))
    }

    /// Says what each of its operations that has not ended waits for.
    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(self.0.enter()?.unfinished())
    }
}
