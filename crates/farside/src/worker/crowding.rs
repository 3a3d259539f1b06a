//! Whether other threads want a waiter's CPU, and whether it can afford to yield to them.
//!
//! A thread that itself waits gives the CPU back within microseconds, which makes yielding the cheapest
//! way for many ranks to share few CPUs. One that computes keeps it for a whole time slice, and the
//! kernel cuts that short only for a thread that wakes from sleep.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crate::sys::calls::involuntary_switches;
use crate::sys::lock;

/// A yield that takes longer has let another thread run.
const SWITCH: Duration = Duration::from_micros(4);
/// On a fast CPU a quicker one may have too. The kernel is asked about so many of those at once.
const REVIEWED: u32 = 8;
/// A yield that takes longer has given away a time slice.
const SLICE: Duration = Duration::from_millis(1);
/// A thread that computes takes a slice at every few yields. After more quick ones than this, a lost
/// slice was more likely a teammate's long step, and no reason for a ban.
const FEW_YIELDS: u32 = 8;
/// How much longer each ban on yielding is than the last, while slices go on being lost.
const GROWTH: u32 = 4;
/// Only another yield can tell whether the CPU is still wanted. A ban grows to this many times what that costs.
const MOST_SLICES: u32 = 64;
const LONGEST_BAN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Crowding {
    /// Whether other threads wanted the CPU at the last yields.
    is_crowded: AtomicBool,
    /// For how many more yields the last lost slice counts.
    suspicion: AtomicU32,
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
        if let Some(is_crowded) = if lost >= SWITCH { Some(true) } else { review_quick_yields() } {
            self.is_crowded.store(is_crowded, Relaxed);
        }
        let suspicion = self.suspicion.load(Relaxed);
        let next = if lost >= SLICE { FEW_YIELDS } else { suspicion.saturating_sub(1) };
        self.suspicion.store(next, Relaxed);
        if lost >= SLICE && suspicion > 0 {
            let mut ban = lock(&self.ban);
            *ban = Some(Ban::after(*ban, now, lost));
        }
        true
    }
}

/// Counts a quick yield. After several, says whether most have let another thread run.
fn review_quick_yields() -> Option<bool> {
    thread_local! {
        static YIELDS: Cell<u32> = const { Cell::new(0) };
        static SWITCHES: Cell<u32> = const { Cell::new(0) };
    }
    YIELDS.set((YIELDS.get() + 1) % REVIEWED);
    (YIELDS.get() == 0).then(|| {
        let switches = involuntary_switches();
        switches.wrapping_sub(SWITCHES.replace(switches)) >= REVIEWED / 2
    })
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
    fn quick_yields_between_two_threads_on_one_cpu_count_as_crowding() {
        let mut cpu = rustix::thread::CpuSet::new();
        cpu.set(rustix::thread::sched_getcpu());
        let pin = || rustix::thread::sched_setaffinity(None, &cpu).unwrap();
        let (is_over, both) = (AtomicBool::new(false), std::sync::Barrier::new(2));
        let verdicts = std::thread::scope(|scope| {
            scope.spawn(|| {
                pin();
                both.wait();
                while !is_over.load(Relaxed) {
                    std::thread::yield_now();
                }
            });
            let judge = scope.spawn(|| {
                pin();
                both.wait();
                let yields = (0..20 * REVIEWED).map(|_| std::thread::yield_now());
                Vec::from_iter(yields.filter_map(|()| review_quick_yields()))
            });
            let verdicts = judge.join();
            is_over.store(true, Relaxed);
            verdicts.unwrap()
        });
        assert!(verdicts.iter().filter(|is_crowded| **is_crowded).count() >= 10, "{verdicts:?}");
    }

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
