//! The service thread advances the calls that nobody is waiting for.
//!
//! It steps in a moment after a call has started, so a caller that waits at once does the work
//! itself, and costs no wake-up. While calls keep starting, it looks at intervals, and leaves the
//! queue's lock alone unless a call has stayed from one look to the next. The intervals grow while
//! callers do all the work, since each look takes the CPU from one of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{EMPTY, Queue};
use crate::collective::executor::{Blocked, Turn};
use crate::collective::tuning::{
    LINGER, LONGEST_SLEEP, SLOWEST_LOOK, SLOWEST_TAKEOVER, TAKEOVER, TURN,
};
use crate::engine::operations::OperationId;
use crate::worker::wait::{Pace, watch_until};

/// What the service thread keeps from one look to the next.
struct LastLook {
    /// The calls that had started.
    issued: u64,
    /// The executor's count, and when it changed.
    last_move: (u64, Instant),
    interval: Duration,
}

impl Queue {
    pub(super) fn start_task(self: &Arc<Self>) {
        let (queue, mut last) = (
            self.clone(),
            LastLook { issued: 0, last_move: (0, Instant::now()), interval: TAKEOVER },
        );
        self.task.start(move |waker| queue.look(waker, &mut last));
    }

    /// Has the service thread take over the calls before `end` at its next look.
    #[inline(never)]
    pub(in crate::collective) fn leave_to_service(&self, end: u64) {
        if self.overdue.fetch_max(end, SeqCst) == 0 {
            self.task.wake_in(TAKEOVER);
        }
    }

    /// The same for a direct call, which can wait for the look after that.
    #[inline(always)]
    pub(in crate::collective) fn keep_service_looking(&self, number: u64) {
        if self.overdue.load(Relaxed) == 0 {
            self.leave_to_service(number + 1);
        }
    }

    /// Has the service thread take over at once, for a caller that will not wait.
    pub(in crate::collective) fn hurry(&self) {
        self.overdue.store(EMPTY, SeqCst);
        self.task.wake_in(Duration::ZERO);
    }

    /// Lets go of everything, once the calls in the queue have ended. The team must forbid them first.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        // A user's function or buffer can hold the team's last handle, and so bring a thread here
        // that cannot wait.
        if !self.task.is_on_this_thread() {
            _ = self.wait(EMPTY - 1, None);
        }
        if self.is_empty() { self.task.stop() } else { self.hurry() }
    }

    /// Says when to come back.
    fn look(&self, waker: &Waker, last: &mut LastLook) -> Option<Duration> {
        let overdue = self.overdue.swap(0, SeqCst);
        let is_unattended = self.waiters.load(SeqCst) == 0;
        let is_due = is_unattended && self.oldest.load(SeqCst) < overdue.max(last.issued);
        let issued = self.comm.log.issued();
        let is_needless = !is_due && overdue != 0 && issued != last.issued;
        if is_needless {
            // Tells callers that the next look is scheduled.
            self.overdue.fetch_max(1, SeqCst);
        }
        last.interval =
            if is_needless { (last.interval * 2).min(SLOWEST_TAKEOVER) } else { TAKEOVER };
        let pause = match is_due {
            true => self.serve(waker, &mut last.last_move),
            false => (!self.is_empty() && is_unattended).then_some(TAKEOVER),
        };
        last.issued = self.comm.log.issued();
        if self.is_empty() && self.is_closed.load(SeqCst) {
            self.task.stop();
        }
        // A call that is starting may have counted on this look, and not be visible to it yet.
        pause.into_iter().chain((overdue != 0).then_some(last.interval)).min()
    }

    /// Takes one turn, and says when to come back.
    fn serve(&self, waker: &Waker, last_move: &mut (u64, Instant)) -> Option<Duration> {
        let end = Instant::now() + TURN;
        while !self.is_empty() && self.waiters.load(SeqCst) == 0 {
            if Instant::now() >= end {
                return Some(Duration::ZERO);
            }
            let Some(state) = self.state.try_lock() else { return Some(TAKEOVER) };
            let Some((blocked, moves)) = self.advance(state, Turn { looks: 1, end: Some(end) })
            else {
                continue;
            };
            let now = Instant::now();
            if last_move.0 != moves {
                *last_move = (moves, now);
            }
            let linger = last_move.1 + LINGER;
            match (blocked, &self.comm.segment) {
                (Blocked::Slot(awaited), Some(segment)) => {
                    let (worker, pace) = (&self.comm.worker.0, &mut Pace::until(Some(linger)));
                    if !watch_until(worker, pace, || segment.is_ready(awaited), |_| false) {
                        return Some(((now - last_move.1) / 8).clamp(LINGER, SLOWEST_LOOK));
                    }
                }
                (Blocked::Operation(operation), _) if self.poll(operation, linger, waker) => {}
                (Blocked::Turn, _) => return Some(Duration::ZERO),
                _ => return Some(LONGEST_SLEEP),
            }
        }
        None
    }

    /// True if it is worth trying again at once. Otherwise `waker` is woken when the operation ends.
    /// Unlike a user's wait, it runs no handlers.
    fn poll(&self, operation: OperationId, until: Instant, waker: &Waker) -> bool {
        while let Ok(mut engine) = self.comm.worker.0.enter() {
            let is_busy = engine.progress();
            if is_busy || engine.is_done(operation) {
                return true;
            } else if Instant::now() >= until {
                if !engine.has_waker(operation, waker) {
                    engine.set_waker(operation, waker.clone());
                }
                return !engine.hand_over();
            }
        }
        false
    }
}
