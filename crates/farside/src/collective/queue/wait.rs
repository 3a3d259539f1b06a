//! A user's thread waits for a call, and advances the queue meanwhile.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::{EMPTY, Queue, State};
use crate::collective::direct::Patience;
use crate::collective::executor::{Blocked, Turn};
use crate::collective::tuning::{HOOK_PERIOD, LONGEST_SLEEP};
use crate::error::{Result, caught};
use crate::worker::Shared;
use crate::worker::wait::{Pace, wait_for, watch_until};

/// The last to leave hands the remaining calls to the service thread.
struct Waiter<'a>(&'a Queue);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.0.waiters.fetch_sub(1, SeqCst) == 1 && !self.0.is_empty() {
            self.0.leave_to_service(self.0.comm.log.issued());
        }
    }
}

impl Queue {
    /// Ends the direct calls up to `number`, for as long as that needs no sleep. Says whether that one has ended.
    #[inline(never)]
    pub(in crate::collective) fn end_directly(&self, number: u64, may_wait: bool) -> bool {
        let Ok(mut state) = self.lock_often() else { return false };
        let State { calls, executor, .. } = &mut *state;
        let patience = if may_wait { Patience::Awake } else { Patience::None };
        while let Some((call, operation)) = calls.front().filter(|(call, _)| call.number <= number)
        {
            let has_ended = operation.is_none() && executor.try_direct(&self.comm, call, patience);
            self.moves.store(executor.moves, Relaxed);
            if !has_ended {
                return false;
            }
            let next = call.number + 1;
            calls.pop_front();
            self.oldest.store(if calls.is_empty() { EMPTY } else { next }, Release);
        }
        true
    }

    /// Says whether call `number` has ended by `deadline`. It fails only in a forked child, and
    /// from within one of the team's or the worker's own calls.
    pub(in crate::collective) fn wait(
        &self,
        number: u64,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        self.state.creator().check()?;
        if self.has_ended(number) {
            return Ok(true);
        }
        self.waiters.fetch_add(1, SeqCst);
        let _waiter = Waiter(self);
        let (mut pace, mut seen) = (Pace::until(None), None);
        while !self.has_ended(number) {
            let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let looks = if is_late() { 1 } else { self.comm.quick_looks() };
            let Some((blocked, moves)) = self.advance(self.lock()?, Turn { looks, end: None })
            else {
                continue;
            };
            if self.has_ended(number) {
                break;
            } else if seen.replace(moves) != Some(moves) {
                pace = Pace::until(None);
            }
            let (hook, now) = (self.comm.hook.get(), Instant::now());
            if hook.is_some() {
                // Nothing would wake a sleeper for the hook's work.
                pace.stay_awake(now);
            }
            let review = now + if hook.is_some() { HOOK_PERIOD } else { LONGEST_SLEEP };
            pace.postpone(deadline.map_or(review, |deadline| deadline.min(review)));
            // Handlers and callbacks run while a thread waits on the worker.
            let wait = || {
                let has_moved = self.wait_while(blocked, moves, &mut pace);
                hook.filter(|_| !has_moved).inspect(|hook| hook());
                has_moved
            };
            match caught(wait) {
                Some(true) => pace = Pace::until(None),
                Some(false) if is_late() => break,
                Some(false) => {}
                None => _ = self.comm.group.fail(self.comm.log.finished(), self.comm.panicked()),
            }
        }
        Ok(self.has_ended(number))
    }

    /// False at the deadline of `pace`.
    fn wait_while(&self, blocked: Blocked, moves: u64, pace: &mut Pace) -> bool {
        let worker = &self.comm.worker.0;
        // Another thread may take the step meanwhile.
        let has_moved = || self.moves.load(Relaxed) != moves;
        match (blocked, &self.comm.segment) {
            (Blocked::Slot(awaited), Some(segment)) => {
                let sleep = |left: Option<Duration>| {
                    segment.sleep(awaited, left.unwrap_or(LONGEST_SLEEP));
                    true
                };
                watch_until(worker, pace, || segment.is_ready(awaited) || has_moved(), sleep)
            }
            (Blocked::Operation(operation), _) => {
                let found = wait_for::<Shared, _>(worker, pace, operation, |engine| {
                    engine.is_done(operation).then_some(())
                });
                matches!(found, Ok(Some(())))
            }
            _ => watch_until(worker, pace, has_moved, |left| {
                std::thread::sleep(left.unwrap_or(LONGEST_SLEEP));
                true
            }),
        }
    }
}
