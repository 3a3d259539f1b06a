//! Whether a peer still gives signs of life, and whether anything moves.

use std::mem::{replace, take};
use std::time::Duration;

#[derive(Debug, Default)]
pub(in crate::engine) struct Liveness {
    /// Counts frames, pieces and slices in either direction, except pings.
    pub(in crate::engine) activity: u64,
    /// Whether a piece has come since the last heartbeat, and since the last tick.
    pub(in crate::engine) heard: (bool, bool),
    activity_before: u64,
    /// The link's unsent bytes at the last heartbeat of a close.
    unsent: usize,
    /// For how long nothing has come, and for how long a close has stood still.
    pub(in crate::engine) silent: Duration,
    pub(in crate::engine) stalled: Duration,
    since_ping: Duration,
    /// How often the peer wants to hear from us.
    ping_every: Duration,
}

impl Liveness {
    pub(super) fn new(ping_every: Duration) -> Self {
        Self { ping_every, ..Self::default() }
    }

    /// Whether to ping in this heartbeat, since the next would come too late.
    pub(in crate::engine) fn is_ping_due(&mut self, elapsed: Duration, period: Duration) -> bool {
        let since = self.since_ping + elapsed;
        let is_due = since + period > self.ping_every;
        self.since_ping = if is_due { Duration::ZERO } else { since };
        is_due
    }

    /// Counts it as activity, and says so, if the link has fewer unsent bytes than last time.
    pub(in crate::engine) fn count_unsent(&mut self, unsent: usize) -> bool {
        let has_drained = unsent < replace(&mut self.unsent, unsent);
        self.activity += u64::from(has_drained);
        has_drained
    }

    pub(in crate::engine) fn count_time(
        &mut self,
        elapsed: Duration,
        link_has_heard: bool,
        is_closing: bool,
    ) {
        let has_moved = replace(&mut self.activity_before, self.activity) != self.activity;
        let has_heard = take(&mut self.heard.0) || link_has_heard;
        self.silent = if has_heard { Duration::ZERO } else { self.silent + elapsed };
        self.stalled =
            if has_moved || !is_closing { Duration::ZERO } else { self.stalled + elapsed };
    }
}
