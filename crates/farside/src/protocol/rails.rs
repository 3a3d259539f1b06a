//! How the two ends of an endpoint agree on which of its queue pairs exist.
//!
//! Any one path may be cut, so neither end relies on a message arriving. Each sends its whole state,
//! as a [`Report`], over every path whenever that changes, and acts on the newest that it has of the other.

use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::violation;
use crate::error::{Result, printable};

const LONGEST_CAUSE: usize = 512;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// While no lane works, none is left out for longer than this.
const URGENT_PAUSE: Duration = Duration::from_millis(100);
/// A lane that lasts this long is not flapping.
const STABLE: Duration = Duration::from_secs(10);

/// How far one end's queue pair of a lane has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// There is none, so no packet of this or an earlier generation can land any more.
    Down,
    Made,
    Connected,
}

/// One end of a lane. Each new pair of queue pairs has the next generation, from 1.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LaneEnd {
    pub(crate) generation: U32,
    pub(crate) phase: u8,
    pub(crate) number: U32,
    pub(crate) psn: U32,
    /// A word that the peer reads to learn that its writes have landed.
    pub(crate) probe: U64,
    pub(crate) probe_key: U32,
}

/// What one end does about a lane, given the other's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Destroy the queue pair, if there is one, and go to this generation.
    Destroy(u32),
    Make(u32),
    Connect,
}

impl LaneEnd {
    pub(crate) fn down(generation: u32) -> Self {
        Self { generation: generation.into(), ..Self::new_zeroed() }
    }

    pub(crate) fn phase(&self) -> Phase {
        let known = [Phase::Down, Phase::Made, Phase::Connected];
        known.get(usize::from(self.phase)).copied().unwrap_or(Phase::Down)
    }

    /// Whether this end's queue pair of `generation` is gone for good.
    pub(crate) fn has_destroyed(&self, generation: u32) -> bool {
        let own = self.generation.get();
        own > generation || own == generation && self.phase() == Phase::Down
    }

    pub(crate) fn is_connected(&self, generation: u32) -> bool {
        self.generation.get() == generation && self.phase() == Phase::Connected
    }

    pub(crate) fn next_step(&self, peer: &Self) -> Option<Step> {
        let (own, theirs) = (self.generation.get(), peer.generation.get());
        match (self.phase(), peer.phase()) {
            (Phase::Down, Phase::Down) if theirs > own => Some(Step::Destroy(theirs)),
            (Phase::Down, _) if theirs > own => Some(Step::Make(theirs)),
            (Phase::Down, _) => None,
            _ if peer.has_destroyed(own) => Some(Step::Destroy(own)),
            (Phase::Made, _) if theirs == own => Some(Step::Connect),
            _ => None,
        }
    }
}

/// What a report says besides the lanes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Summary {
    /// Higher in a later report.
    pub(crate) version: U64,
    /// How many pieces of frames have arrived, on all paths.
    pub(crate) received: U64,
    /// The generation that pieces have on the socket, in the reporter's direction and in the other.
    /// A sender leaves the socket by raising it, and older pieces are ignored from then on.
    pub(crate) socket_sending: U32,
    pub(crate) socket_taking: U32,
    /// Not zero once the reporter's socket has timed out, so its end does not mean the reporter's.
    pub(crate) socket_is_lost: u8,
}

/// One end's state.
#[derive(Clone, Debug)]
pub(crate) struct Report {
    pub(crate) summary: Summary,
    pub(crate) lanes: Vec<LaneEnd>,
    /// Why it last gave up a lane on its own account.
    pub(crate) cause: String,
}

impl Report {
    pub(crate) fn new(lanes: usize) -> Self {
        let lanes = vec![LaneEnd::down(0); lanes];
        Self { summary: Summary::new_zeroed(), lanes, cause: String::new() }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let cause = &self.cause[..self.cause.floor_char_boundary(LONGEST_CAUSE)];
        [self.summary.as_bytes(), self.lanes.as_bytes(), cause.as_bytes()].concat()
    }

    /// Takes on an encoded report, if it is newer than this one.
    pub(crate) fn update(&mut self, bytes: &[u8]) -> Result<()> {
        let parts = Summary::read_from_prefix(bytes).ok().and_then(|(summary, rest)| {
            Some((summary, rest.split_at_checked(self.lanes.as_bytes().len())?))
        });
        let (summary, (lanes, cause)) =
            parts.ok_or_else(|| violation("a short report on its rails"))?;
        if summary.version.get() > self.summary.version.get() {
            self.lanes.as_mut_bytes().copy_from_slice(lanes);
            (self.summary, self.cause) = (summary, printable(cause));
        }
        Ok(())
    }
}

/// How long a lane that has failed stays out.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    /// Losses in a row, each soon after a return.
    flaps: u32,
    /// Attempts that have failed since the last loss.
    attempts: u32,
}

impl Backoff {
    /// `lasted` is how long the lane had worked, if it had.
    pub(crate) fn count_failure(&mut self, lasted: Option<Duration>) {
        match lasted {
            None => self.attempts = self.attempts.saturating_add(1),
            Some(lasted) if lasted >= STABLE => *self = Self { flaps: 1, attempts: 0 },
            Some(_) => (self.flaps, self.attempts) = (self.flaps.saturating_add(1), 0),
        }
    }

    /// For when the cause of the failed attempts is known to have gone.
    pub(crate) fn forget_attempts(&mut self) {
        self.attempts = 0;
    }

    pub(crate) fn pause(&self, is_urgent: bool) -> Duration {
        match self.flaps.saturating_add(self.attempts) {
            0 | 1 => Duration::ZERO,
            count => FIRST_PAUSE * (1 << (count - 2).min(16)),
        }
        .min(if is_urgent { URGENT_PAUSE } else { LONGEST_PAUSE })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_lane_stays_out_for_longer_until_it_has_lasted() {
        let mut backoff = Backoff::default();
        let mut pause_after = |lasted| {
            backoff.count_failure(Some(Duration::from_secs(lasted)));
            backoff.pause(false).as_millis()
        };
        assert_eq!([1, 1, 1, 1, 60, 1].map(&mut pause_after), [0, 10, 20, 40, 0, 10]);
        assert_eq!((0..100).map(|_| pause_after(0)).last(), Some(5000));
    }
}
