//! Long waits: how they sleep, and how they find out that they would never end.

use std::time::{Duration, Instant};

use super::board::{Awaited, Board};
use super::state::Facts;
use super::tuning::{GRACE, NAP, STALL, YIELD_FOR};
use crate::error::contain_panic;
use crate::{Error, Result};

/// How long whoever advances a call is willing to wait.
#[derive(Clone, Copy, Debug)]
pub(super) enum Patience {
    None,
    Until(Instant),
    Forever,
}

impl Patience {
    pub fn lasting(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Forever, Self::Until)
    }

    /// How long the next stretch of a wait may be, or `None` if it is time to give up.
    #[inline]
    pub fn next(self, longest: Duration) -> Option<Duration> {
        match self {
            Self::None => None,
            Self::Until(deadline) => {
                deadline.checked_duration_since(Instant::now()).map(|left| left.min(longest))
            }
            Self::Forever => Some(longest),
        }
    }
}

/// One step's wait, which may pass from thread to thread.
#[derive(Default)]
pub(super) struct Stall {
    since: Option<Instant>,
    probes: u32,
    /// The awaited rank, why nothing more can come from it, and since when that is known.
    broken: Option<(usize, Error, Instant)>,
}

impl Stall {
    /// Waits by giving `attempt` one stretch after another. It names the rank that is in the way.
    /// False means that patience ran out.
    pub fn wait(
        &mut self,
        facts: &Facts,
        call: u64,
        patience: Patience,
        mut attempt: impl FnMut(Duration) -> Result<(), usize>,
    ) -> Result<bool> {
        while let Some(stretch) = patience.next(NAP) {
            match attempt(stretch) {
                Ok(()) => return Ok(true),
                Err(rank) => self.review(facts, call, rank)?,
            }
        }
        Ok(false)
    }

    /// For a wait that spinning did not end.
    pub fn on_board(
        &mut self,
        facts: &Facts,
        call: u64,
        board: &mut Board,
        awaited: Awaited,
        patience: Patience,
    ) -> Result<bool> {
        if self.since.is_none()
            && patience.next(YIELD_FOR).is_some_and(|limit| board.give_way(awaited, limit))
        {
            return Ok(true);
        }
        let members = facts.topology.neighbours(facts.ledger.rank);
        self.wait(facts, call, patience, |stretch| {
            board
                .sleep(awaited, stretch)
                .then_some(())
                .ok_or_else(|| members[board.culprit(awaited)])
        })
    }

    /// Makes ready for the next wait.
    #[inline]
    pub fn end(&mut self) {
        if self.since.is_some() {
            *self = Self::default();
        }
    }

    /// Notes that nothing more can come from `rank`, which it returns.
    pub fn break_off(&mut self, rank: usize, cause: Error) -> usize {
        self.broken = Some((rank, cause, Instant::now()));
        rank
    }

    #[inline]
    pub fn broken(&self) -> Option<usize> {
        self.broken.as_ref().map(|(rank, ..)| *rank)
    }

    /// Looks for a reason to stop waiting for `rank`, after a stretch in which it did not come.
    #[cold]
    pub fn review(&mut self, facts: &Facts, call: u64, rank: usize) -> Result<()> {
        let (ledger, mesh) = (&facts.ledger, &facts.mesh);
        if let Some(verdict) = ledger.verdict_on(call) {
            return Err(verdict.error);
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        match self.broken.as_ref().filter(|(broken, ..)| *broken == rank) {
            // A rank may have gone because another failed, and news of that makes the better error.
            Some((_, _, since)) if since.elapsed() < 2 * GRACE => return Ok(()),
            Some((_, cause, _)) => return Err(ledger.explain_silence(rank, call, cause)),
            None => {}
        }
        if let Some(cause) = mesh.ending(ledger.members[rank]) {
            self.break_off(rank, cause);
        } else if waited / (self.probes + 1) >= STALL {
            // A rank that is too far ahead no longer remembers the call, so only time can tell.
            if self.probes > 0
                && waited > mesh.context().config().peer_timeout
                && ledger.has_passed(rank, call)
            {
                return Err(ledger.unsent(rank, call));
            }
            self.probes += u32::from(mesh.probe(ledger, rank));
            if self.probes >= 4 && self.probes.is_power_of_two() {
                let (me, number, seconds) = (ledger.rank, call + 1, waited.as_secs());
                contain_panic(|| {
                    tracing::info!(
                        "rank {me} has waited {seconds} s for rank {rank} in call {number}"
                    )
                });
            }
        }
        Ok(())
    }
}
