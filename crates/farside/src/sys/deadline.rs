//! A time limit that does not run while the process is stopped.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::lock;

/// A wait wakes about this many times before its limit.
const LOOKS: u32 = 20;
/// How much later than asked a thread may wake, and still have been running.
const LATENESS: Duration = Duration::from_millis(100);

/// No clock leaves out the time between SIGSTOP and SIGCONT. So a waiter sleeps in short steps, as
/// [`pause`](Self::pause) tells it, and a step that takes far too long counts only as a late one.
#[derive(Debug)]
pub(crate) struct Deadline {
    step: Duration,
    /// The time left, and when that was worked out.
    state: Mutex<(Duration, Instant)>,
}

impl Deadline {
    pub(crate) fn after(limit: Duration) -> Self {
        let step = (limit / LOOKS).max(Duration::from_millis(1));
        Self { step, state: Mutex::new((limit, Instant::now())) }
    }

    pub(crate) fn time_left(&self) -> Duration {
        let (left, looked) = &mut *lock(&self.state);
        let now = Instant::now();
        *left = left.saturating_sub((now - *looked).min(self.step + LATENESS));
        *looked = now;
        *left
    }

    /// How long to sleep before asking again. `None` once no more than `reserve` is left.
    pub(crate) fn pause(&self, reserve: Duration) -> Option<Duration> {
        let left = self.time_left().saturating_sub(reserve);
        (!left.is_zero()).then(|| left.min(self.step))
    }
}
