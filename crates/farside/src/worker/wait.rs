//! Waiting: spin briefly, then yield, then sleep.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::calls::run_calls;
use super::{Handle, Mode, WorkerInner};
use crate::engine::operations::{Completion, OperationId};
use crate::engine::{Engine, Entered};
use crate::error::Result;

/// Spinning this long covers a round trip on any transport.
const SPIN: Duration = Duration::from_micros(25);
/// Waking a sleeper takes tens of microseconds, which is little after this.
const YIELD: Duration = Duration::from_millis(1);
/// A yield that takes longer has let another thread run.
const SWITCH: Duration = Duration::from_micros(4);
/// Reading the clock takes as long as several polls.
const POLLS_PER_LOOK: u32 = 32;
const QUICK_LOOKS: u32 = 2048;

/// How far one wait has come.
pub(crate) struct Pace {
    deadline: Option<Instant>,
    polls: u32,
    idle_since: Option<Instant>,
    is_yielding: bool,
}

enum Step {
    Poll,
    Sleep,
    GiveUp,
}

impl Pace {
    #[inline(always)]
    pub(crate) fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, polls: 0, idle_since: None, is_yielding: false }
    }

    /// Lets the wait go on to a new deadline, from where it had come to.
    pub(crate) fn postpone(&mut self, deadline: Instant) {
        self.deadline = Some(deadline);
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    #[inline(always)]
    fn after_poll<M: Mode>(&mut self, worker: &WorkerInner<M>, was_busy: bool) -> Step {
        self.polls = self.polls.wrapping_add(1);
        if was_busy {
            (self.idle_since, self.is_yielding) = (None, false);
        }
        let is_due = self.polls.is_multiple_of(POLLS_PER_LOOK) || self.deadline.is_some();
        if is_due
            || self.is_yielding
            || worker.is_crowded.load(Relaxed)
            || M::IS_SHARED && worker.core.is_wanted()
        {
            return self.look_at_clock(worker, was_busy);
        }
        Step::Poll
    }

    #[inline(never)]
    fn look_at_clock<M: Mode>(&mut self, worker: &WorkerInner<M>, was_busy: bool) -> Step {
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Step::GiveUp;
        } else if idle >= YIELD {
            return Step::Sleep;
        }
        self.is_yielding = idle >= SPIN;
        if self.is_yielding
            || worker.core.is_wanted()
            || !was_busy && worker.is_crowded.load(Relaxed)
        {
            std::thread::yield_now();
            worker.is_crowded.store(now.elapsed() >= SWITCH, Relaxed);
        }
        Step::Poll
    }
}

/// Advances the engine until `look` finds something. `None` at the deadline or, without `may_sleep`,
/// when it is time to sleep.
#[inline(always)]
pub(crate) fn poll_until<M: Mode, T>(
    worker: &Handle<M>,
    pace: &mut Pace,
    may_sleep: bool,
    mut look: impl FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    loop {
        let mut engine = worker.enter()?;
        if let Some(found) = look(&mut engine) {
            return Ok(Some(found));
        }
        let mut was_busy = engine.poll();
        let (found, has_calls) = (look(&mut engine), engine.has_calls());
        drop(engine);
        if found.is_some() {
            return Ok(found);
        } else if has_calls {
            was_busy |= run_calls::<M>(worker);
        }
        match pace.after_poll(worker, was_busy) {
            Step::Poll => {}
            Step::Sleep if may_sleep => {
                if let Some(found) = sleep(worker, pace, &mut look)? {
                    return Ok(Some(found));
                }
            }
            Step::Sleep | Step::GiveUp => return Ok(None),
        }
    }
}

/// Waits at the same pace for something that is no engine's, such as a flag in shared memory. `sleep`
/// is given the time that is left, and gives up with false. So does the deadline.
pub(crate) fn watch_until<M: Mode>(
    worker: &WorkerInner<M>,
    pace: &mut Pace,
    mut look: impl FnMut() -> bool,
    mut sleep: impl FnMut(Option<Duration>) -> bool,
) -> bool {
    while !look() {
        match pace.after_poll(worker, false) {
            Step::Poll => std::hint::spin_loop(),
            Step::Sleep if sleep(pace.time_left()) => {}
            Step::Sleep | Step::GiveUp => return false,
        }
    }
    true
}

#[cold]
fn sleep<M: Mode, T>(
    worker: &WorkerInner<M>,
    pace: &mut Pace,
    look: &mut dyn FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    let mut engine = worker.enter()?;
    let found = look(&mut engine);
    if let Some(sleep) =
        (found.is_none() && !engine.has_calls()).then(|| engine.lie_down()).flatten()
    {
        drop(engine);
        sleep.until(pace.time_left());
        if worker.enter()?.get_up(sleep) {
            *pace = Pace::until(pace.deadline);
        }
    }
    Ok(found)
}

/// Ends an operation on borrowed memory if its wait is cut short, as by a handler or a waker that panics.
pub(crate) struct Abandon<'a, M: Mode>(&'a Handle<M>, OperationId);

impl<'a, M: Mode> Abandon<'a, M> {
    #[inline(always)]
    pub(crate) fn new(worker: &'a Handle<M>, operation: OperationId) -> Self {
        Self(worker, operation)
    }

    /// Leaves the engine, if the caller is inside, and waits for the operation.
    #[inline(never)]
    pub(crate) fn finish(self, engine: Option<Entered<'_>>, mut pace: Pace) -> Result<Completion> {
        drop(engine);
        loop {
            if let Some(result) =
                poll_until::<M, _>(self.0, &mut pace, true, |engine| engine.take(self.1))?
            {
                std::mem::forget(self);
                return result;
            }
        }
    }
}

impl<M: Mode> Drop for Abandon<'_, M> {
    fn drop(&mut self) {
        // Entering fails only in a forked child, where nothing advances the operation.
        _ = self.0.enter().map(|mut engine| engine.abandon(self.1));
    }
}

impl<M: Mode> WorkerInner<M> {
    /// How often to look at a ring or a word alone, before a wait does more.
    #[inline(always)]
    pub(crate) fn quick_looks(&self) -> u32 {
        if self.is_crowded.load(Relaxed) { 1 } else { QUICK_LOOKS }
    }
}
