//! Waiting: spin briefly, then yield, then sleep.

use std::time::{Duration, Instant};

use super::calls::run_calls;
use super::{Handle, Mode, WorkerInner};
use crate::engine::operations::{Completion, OperationId};
use crate::engine::{Engine, Entered};
use crate::error::Result;

/// Spinning this long covers a round trip on any transport.
pub(super) const SPIN: Duration = Duration::from_micros(25);
/// Waking a sleeper takes tens of microseconds, which is little after this.
const YIELD: Duration = Duration::from_millis(1);
/// While another thread polls, a waiter's naps grow between these. So it notices the end of that
/// polling within about as long as it has lasted.
const NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(1));
/// Reading the clock takes as long as several polls.
const POLLS_PER_LOOK: u32 = 32;
const QUICK_LOOKS: u32 = 2048;

/// How far one wait has come.
pub(crate) struct Pace {
    deadline: Option<Instant>,
    polls: u32,
    stage: Stage,
    /// `None` until the clock has been read.
    times: Option<Times>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// A poll has done something since the clock was read.
    Busy,
    Spinning,
    Yielding,
}

struct Times {
    idle_since: Instant,
    /// When other threads' polls were last counted, and their count.
    others: (Instant, u32),
}

/// Why a wait polls no longer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    Idle,
    OthersPoll,
    Deadline,
}

impl Pace {
    #[inline(always)]
    pub(crate) fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, polls: 0, stage: Stage::Busy, times: None }
    }

    /// Lets the wait go on to a new deadline, from where it had come to.
    pub(crate) fn postpone(&mut self, deadline: Instant) {
        self.deadline = Some(deadline);
    }

    /// Has the wait go on yielding, where it would soon have slept.
    pub(crate) fn stay_awake(&mut self, now: Instant) {
        if let Some(Times { idle_since, .. }) = &mut self.times {
            *idle_since = (*idle_since).max(now - SPIN);
        }
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    #[inline(always)]
    fn after_poll<M: Mode>(&mut self, worker: &WorkerInner<M>, was_busy: bool) -> Option<Stop> {
        self.polls = self.polls.wrapping_add(1);
        if was_busy {
            self.stage = Stage::Busy;
        }
        let is_due = self.polls.is_multiple_of(POLLS_PER_LOOK) || self.deadline.is_some();
        if is_due
            || self.stage == Stage::Yielding
            || worker.crowding.is_crowded()
            || M::IS_SHARED && worker.core.is_wanted()
        {
            return self.look_at_clock(worker, was_busy);
        }
        None
    }

    #[inline(never)]
    fn look_at_clock<M: Mode>(&mut self, worker: &WorkerInner<M>, was_busy: bool) -> Option<Stop> {
        let now = Instant::now();
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Some(Stop::Deadline);
        }
        let others = (now, worker.core.mailbox.polls().wrapping_sub(self.polls));
        let times = self.times.get_or_insert(Times { idle_since: now, others });
        if M::IS_SHARED && now - times.others.0 >= YIELD {
            // A wait that does not poll the engine makes this negative.
            let count = others.1.wrapping_sub(std::mem::replace(&mut times.others, others).1);
            if u32::try_from(count as i32).is_ok_and(|count| is_polling(count, YIELD)) {
                return Some(Stop::OthersPoll);
            }
        }
        if self.stage == Stage::Busy {
            times.idle_since = now;
        }
        let idle = now - times.idle_since;
        self.stage = if idle >= SPIN { Stage::Yielding } else { Stage::Spinning };
        let yields =
            idle >= SPIN || worker.core.is_wanted() || !was_busy && worker.crowding.is_crowded();
        (idle >= YIELD || yields && !worker.crowding.yield_cpu(now) && !was_busy)
            .then_some(Stop::Idle)
    }
}

/// Whether so many polls in that time leave no message waiting for long.
fn is_polling(polls: u32, time: Duration) -> bool {
    polls > 0 && SPIN * polls >= time
}

/// Advances the engine until `look` finds something, which it can only once `awaited` has ended or,
/// if that is [`OperationId::NONE`], after news. `None` at the deadline.
#[inline(always)]
pub(crate) fn wait_for<M: Mode, T>(
    worker: &Handle<M>,
    pace: &mut Pace,
    awaited: OperationId,
    mut look: impl FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    match poll::<M, T>(worker, pace, &mut look)? {
        Ok(found) => Ok(Some(found)),
        Err(Stop::Deadline) => Ok(None),
        Err(stop) => wait_long::<M, T>(worker, pace, awaited, stop, &mut look),
    }
}

/// Waits for an operation, and takes its result.
#[inline(never)]
pub(crate) fn finish<M: Mode>(
    worker: &Handle<M>,
    operation: OperationId,
    mut pace: Pace,
) -> Result<Result<Completion>> {
    loop {
        if let Some(result) =
            wait_for::<M, _>(worker, &mut pace, operation, |engine| engine.take(operation))?
        {
            return Ok(result);
        }
    }
}

/// Advances the engine until `look` finds something. `None` when it is time to sleep.
#[inline(always)]
pub(crate) fn poll_until<M: Mode, T>(
    worker: &Handle<M>,
    pace: &mut Pace,
    look: impl FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    poll::<M, T>(worker, pace, look).map(Result::ok)
}

#[inline(always)]
fn poll<M: Mode, T>(
    worker: &Handle<M>,
    pace: &mut Pace,
    mut look: impl FnMut(&mut Engine) -> Option<T>,
) -> Result<Result<T, Stop>> {
    loop {
        let mut engine = worker.enter()?;
        if let Some(found) = look(&mut engine) {
            return Ok(Ok(found));
        }
        let mut was_busy = engine.poll();
        let (found, has_calls) = (look(&mut engine), engine.has_calls());
        drop(engine);
        if let Some(found) = found {
            return Ok(Ok(found));
        } else if has_calls && run_calls::<M>(worker) {
            // Their polls must not count as another thread's.
            (was_busy, pace.times) = (true, None);
        }
        if let Some(stop) = pace.after_poll(worker, was_busy) {
            return Ok(Err(stop));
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
            None | Some(Stop::OthersPoll) => std::hint::spin_loop(),
            Some(Stop::Idle) if sleep(pace.time_left()) => {}
            Some(Stop::Idle | Stop::Deadline) => return false,
        }
    }
    true
}

/// The rest of a wait, from its first sleep.
#[cold]
fn wait_long<M: Mode, T>(
    worker: &Handle<M>,
    pace: &mut Pace,
    awaited: OperationId,
    mut stop: Stop,
    look: &mut dyn FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    struct LongWait<'a, M: Mode>(&'a WorkerInner<M>);

    impl<M: Mode> Drop for LongWait<'_, M> {
        fn drop(&mut self) {
            _ = self.0.enter().map(|mut engine| engine.end_long_wait());
        }
    }

    let _wait = worker.enter().map(|mut engine| {
        engine.begin_long_wait();
        LongWait::<M>(worker)
    })?;
    while stop != Stop::Deadline {
        let nap = (stop == Stop::OthersPoll).then_some(NAPS.0);
        if let Some(found) = sleep(worker, pace, awaited, nap, look)? {
            return Ok(Some(found));
        }
        match poll::<M, T>(worker, pace, &mut *look)? {
            Ok(found) => return Ok(Some(found)),
            Err(next) => stop = next,
        }
    }
    Ok(None)
}

/// Sleeps once, and again for as long as other threads poll.
fn sleep<M: Mode, T>(
    worker: &WorkerInner<M>,
    pace: &mut Pace,
    awaited: OperationId,
    mut nap: Option<Duration>,
    look: &mut dyn FnMut(&mut Engine) -> Option<T>,
) -> Result<Option<T>> {
    let mut engine = worker.enter()?;
    loop {
        let (found, left) = (look(&mut engine), pace.time_left());
        if found.is_some() || engine.has_calls() || left == Some(Duration::ZERO) {
            return Ok(found);
        }
        let Some(sleep) = engine.begin_sleep(awaited, nap) else { return Ok(None) };
        let polls = worker.core.mailbox.polls();
        drop(engine);
        sleep.until(left);
        engine = worker.enter()?;
        let is_busy = engine.end_sleep(sleep);
        let (others, napped) =
            (worker.core.mailbox.polls().wrapping_sub(polls), nap.unwrap_or_default());
        // A leader that keeps coming back would otherwise have to wake a follower at the end of each wait.
        let is_attended = is_polling(others, napped) || others > 0 && engine.has_sleeper();
        if !M::IS_SHARED || !is_attended {
            if is_busy {
                *pace = Pace::until(pace.deadline);
            }
            return Ok(None);
        }
        engine.progress();
        nap = Some((napped * 2).clamp(NAPS.0, NAPS.1));
    }
}

/// Ends an operation on borrowed memory if its wait is cut short, as by a handler or a waker that panics.
pub(crate) struct Abandon<'a, M: Mode>(&'a Handle<M>, OperationId);

impl<'a, M: Mode> Abandon<'a, M> {
    #[inline(always)]
    pub(crate) fn new(worker: &'a Handle<M>, operation: OperationId) -> Self {
        Self(worker, operation)
    }

    /// Leaves the engine, if the caller is inside, and waits for the operation.
    #[inline(always)]
    pub(crate) fn finish(self, engine: Option<Entered<'_>>, pace: Pace) -> Result<Completion> {
        drop(engine);
        let result = finish::<M>(self.0, self.1, pace)?;
        std::mem::forget(self);
        result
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
        if self.crowding.is_crowded() { 1 } else { QUICK_LOOKS }
    }
}
