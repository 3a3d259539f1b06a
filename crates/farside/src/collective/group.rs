//! What collectives need from the team that makes them.

use std::time::Instant;

use crate::endpoint::Endpoint;
use crate::engine::operations::OperationId;
use crate::error::{Error, Result};
use crate::worker::Shared;

/// Ranks are the team's own, and calls count from 0. No method waits.
pub(crate) trait Group: Send + Sync {
    /// The endpoint to `rank`, which is dialled if there is none.
    fn connect(&self, rank: usize) -> Result<Connecting>;

    /// Fails if the team has failed at `call` or before.
    fn admit(&self, call: u64) -> Result<()>;

    /// Ends the team at `call`, tells the other ranks, and returns the error for the caller.
    fn fail(&self, call: u64, error: Error) -> Error;

    /// Looks for a reason to stop waiting for `rank`. It is called now and then while a step waits.
    fn review(&self, stall: &mut Stall, call: u64, rank: usize) -> Result<()>;
}

pub(crate) enum Connecting {
    Done(Endpoint<Shared>),
    /// This operation of the worker ends when the dialling does. The caller takes or detaches it.
    Awaits(OperationId),
}

/// What is known of one step's wait.
pub(crate) struct Stall {
    pub since: Instant,
    pub(super) reviewed: Instant,
    /// How often the awaited rank has been asked for its calls.
    pub probes: u32,
    /// The awaited rank, why nothing more can come from it, and since when that is known.
    pub broken: Option<(usize, Error, Instant)>,
}

impl Stall {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { since: now, reviewed: now, probes: 0, broken: None }
    }
}
