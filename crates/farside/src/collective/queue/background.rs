//! The service thread advances the calls that nobody is waiting for.
//!
//! It steps in a moment after a call has started, so a caller that waits at once does the work
//! itself, and costs no wake-up.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{EMPTY, Queue};
use crate::collective::executor::{Blocked, Turn};
use crate::collective::tuning::{LINGER, LONGEST_SLEEP, SLOWEST_LOOK, TAKEOVER, TURN};
use crate::engine::operations::OperationId;
use crate::worker::wait::{Pace, watch_until};

impl Queue {
    pub(super) fn start_task(self: &Arc<Self>) {
        let (queue, mut last_move) = (self.clone(), (0, Instant::now()));
        self.task.start(move |waker| queue.serve(waker, &mut last_move));
    }

    pub(in crate::collective) fn leave_to_service(&self) {
        self.task.wake_in(TAKEOVER);
    }

    /// Has the service thread take over at once, for a caller that will not wait.
    pub(in crate::collective) fn hurry(&self) {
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

    /// Takes one turn, and says when to come back. `last_move` is the executor's count, and when it changed.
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
        if self.is_empty() && self.is_closed.load(SeqCst) {
            self.task.stop();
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
