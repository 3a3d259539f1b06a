//! Whether other threads want a waiter's CPU, and whether it can afford to yield to them.
//!
//! A thread that itself waits gives the CPU back within microseconds, which makes yielding the cheapest
//! way for many ranks to share few CPUs. One that computes keeps it for a whole time slice, and the
//! kernel cuts that short only for a thread that wakes from sleep.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::sys::lock;

/// A yield that takes longer has let another thread run.
const SWITCH: Duration = Duration::from_micros(4);
/// A yield that takes longer has given away a time slice.
const SLICE: Duration = Duration::from_millis(1);
/// How much longer each ban on yielding is than the last, while slices go on being lost.
const GROWTH: u32 = 4;
/// Only another yield can tell whether the CPU is still wanted. A ban grows to this many times what that costs.
const MOST_SLICES: u32 = 64;
const LONGEST_BAN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Crowding {
    /// Whether other threads wanted the CPU at the last yield.
    is_crowded: AtomicBool,
    ban: Mutex<Option<Ban>>,
}

/// A time without yields.
#[derive(Clone, Copy, Debug)]
struct Ban {
    start: Instant,
    len: Duration,
}

impl Crowding {
    #[inline(always)]
    pub(super) fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// Lets other threads run. False if that would take too long, and the caller should sleep instead.
    pub(super) fn yield_cpu(&self, now: Instant) -> bool {
        if self.is_crowded() && lock(&self.ban).is_some_and(|ban| now < ban.end()) {
            return false;
        }
        std::thread::yield_now();
        let lost = now.elapsed();
        self.is_crowded.store(lost >= SWITCH, Relaxed);
        if lost >= SLICE {
            let mut ban = lock(&self.ban);
            *ban = Some(Ban::after(*ban, now, lost));
        }
        true
    }
}

impl Ban {
    /// The ban for a yield that began at `start`, and took `lost`.
    fn after(last: Option<Self>, start: Instant, lost: Duration) -> Self {
        let len = match last {
            Some(last) if start < last.end() + lost * GROWTH => {
                (last.len * GROWTH).clamp(lost, lost * MOST_SLICES)
            }
            _ => lost,
        };
        Self { start: start + lost, len: len.min(LONGEST_BAN) }
    }

    fn end(self) -> Instant {
        self.start + self.len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ban_grows_only_while_slices_are_lost_one_after_another() {
        let slice = Duration::from_millis(4);
        let mut ban = Ban::after(None, Instant::now(), slice);
        let mut lens = vec![ban.len.as_millis()];
        for pause in [0, 1, 0, 0, 100, 100] {
            ban = Ban::after(Some(ban), ban.end() + Duration::from_millis(pause), slice);
            lens.push(ban.len.as_millis());
        }
        assert_eq!(lens, [4, 16, 64, 256, 256, 4, 4]);
        assert_eq!(Ban::after(None, Instant::now(), Duration::from_secs(60)).len, LONGEST_BAN);
    }
}
