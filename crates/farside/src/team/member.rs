//! A rank's place in one team, as its collectives see it.

use std::sync::Arc;
use std::time::Instant;

use super::connections::Connections;
use super::status::{Failure, Status};
use super::tuning::{GRACE, STALL};
use crate::collective::group::{Connecting, Group, Stall};
use crate::error::{Error, Result, contain_panic};

pub(super) struct Member {
    pub status: Arc<Status>,
    pub connections: Connections,
}

impl Group for Member {
    fn connect(&self, rank: usize) -> Result<Connecting> {
        self.connections.connect(self.status.members[rank])
    }

    fn admit(&self, call: u64) -> Result<()> {
        self.status.failure_at(call).map_or(Ok(()), |failure| Err(self.fail(call, failure.error)))
    }

    fn fail(&self, call: u64, error: Error) -> Error {
        let failure = Failure { from_call: call, error };
        self.status.record(failure.clone());
        let is_first = self.status.report();
        let failure = self.status.failure_at(call).unwrap_or(failure);
        if is_first {
            self.connections.announce(&self.status, &failure);
        }
        failure.error
    }

    fn review(&self, stall: &mut Stall, call: u64, rank: usize) -> Result<()> {
        let Self { status, connections } = self;
        match stall.broken.as_ref().filter(|(broken, ..)| *broken == rank) {
            // A rank may have gone because another failed, and news of that makes the better error.
            Some((_, _, since)) if since.elapsed() < 2 * GRACE => return Ok(()),
            Some((_, cause, _)) => return Err(status.explain_silence(rank, call, cause)),
            None => {}
        }
        let waited = stall.since.elapsed();
        if let Some(cause) = connections.ending(status.members[rank], stall.since) {
            stall.broken = Some((rank, cause, Instant::now()));
        } else if waited / (stall.probes + 1) >= STALL {
            // A rank that is too far ahead no longer remembers the call, so only time can tell.
            if stall.probes > 0
                && waited > connections.worker().context().config().peer_timeout
                && status.has_passed(rank, call)
            {
                return Err(status.unsent(rank, call));
            }
            stall.probes += u32::from(connections.probe(status, rank));
            if stall.probes >= 4 && stall.probes.is_power_of_two() {
                let (me, number, seconds) = (status.rank, call + 1, waited.as_secs());
                let name = status.log.name_of(call);
                contain_panic(|| {
                    tracing::info!(
                        "rank {me} has waited {seconds} s for rank {rank} in call {number} ({name})"
                    )
                });
            }
        }
        Ok(())
    }
}
