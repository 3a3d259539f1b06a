//! Operations in flight.

use std::fmt;
use std::future::Future;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use smallbox::smallbox;

use crate::engine::operations::{Completion, OperationId, Retained};
use crate::engine::{Engine, Started};
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::lend::{InFlight, without_unwinding};
use crate::memory::local::Movable;
use crate::worker::calls::{Callback, run_calls};
use crate::worker::wait::{Pace, finish, wait_for};
use crate::worker::{Handle, Keep, Keepable, Local, Mode};

/// What a [`Request`] gives.
pub trait Outcome<M: Mode>: sealed::Finish<M, Failure = Self::Error> {
    /// [`Failed`] if the operation owns a buffer, and otherwise [`Error`].
    type Error: std::error::Error + Into<Error>;
}

impl<M: Mode, T: sealed::Finish<M>> Outcome<M> for T {
    type Error = T::Failure;
}

pub(crate) mod sealed {
    use super::*;

    pub trait Finish<M: Mode>: Sized + 'static {
        /// What the operation owns while it is in flight.
        type Held: Send + 'static;
        type Failure: std::error::Error + Into<Error>;

        fn finish(
            held: Self::Held,
            result: Result<Completion>,
            worker: &Handle<M>,
        ) -> Result<Self, Self::Failure>;
    }
}

use sealed::Finish;

impl<M: Mode, B: Movable> Finish<M> for B {
    type Held = B;
    type Failure = Failed<B>;

    #[inline(always)]
    fn finish(buffer: B, result: Result<Completion>, _: &Handle<M>) -> Result<B, Failed<B>> {
        match result {
            Ok(_) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

/// Implements [`Finish`] for an outcome that holds no buffer.
macro_rules! outcome {
    ($type:ty, |$completion:pat_param, $worker:pat_param| $make:expr) => {
        impl<M: $crate::worker::Mode> $crate::request::sealed::Finish<M> for $type {
            type Held = ();
            type Failure = $crate::error::Error;

            #[inline]
            fn finish(
                (): (),
                result: $crate::error::Result<$crate::engine::operations::Completion>,
                $worker: &$crate::worker::Handle<M>,
            ) -> $crate::error::Result<Self> {
                result.and_then(|$completion| $make)
            }
        }
    };
}
pub(crate) use outcome;

outcome!((), |_, _| Ok(()));
outcome!(u32, |completion, _| Ok(completion.value as u32));
outcome!(u64, |completion, _| Ok(completion.value));

/// An operation in flight, which owns its buffer and hands it back at the end, on an error too.
///
/// Test it, wait for it, await it on any executor, or give it a callback. If it is dropped, the
/// operation goes on unheard, except that a receive, a wait or a connect is undone.
#[must_use = "only a request tells whether its operation failed"]
pub struct Request<T: Outcome<M>, M: Mode = Local> {
    /// `None` once the outcome has been given.
    flight: Option<Flight<T::Held, M>>,
}

struct Flight<H, M: Mode> {
    worker: Handle<M>,
    state: State,
    held: InFlight<H>,
}

enum State {
    Operation(OperationId),
    /// These two ended within the call that started them.
    Succeeded(u64),
    Failed(Error),
}

impl<T: Outcome<M>, M: Mode> Request<T, M> {
    /// `begin` may let the operation use the bytes of `held` until its operation is done.
    #[inline(always)]
    pub(crate) fn start(
        worker: &Handle<M>,
        held: T::Held,
        begin: impl FnOnce(&mut Engine, &mut T::Held) -> Started,
    ) -> Self {
        let mut held = InFlight::new(held);
        let begun = match worker.enter() {
            Ok(engine) => without_unwinding(
                #[inline(always)]
                || {
                    let mut engine = engine;
                    begin(&mut engine, held.get_mut())
                },
            ),
            Err(error) => Err(error),
        };
        let state = match begun {
            Ok(Some(operation)) => State::Operation(operation),
            Ok(None) => State::Succeeded(0),
            Err(error) => State::Failed(error),
        };
        Self { flight: Some(Flight { worker: M::reuse(worker), state, held }) }
    }

    #[inline(always)]
    pub(crate) fn ready(worker: &Handle<M>, held: T::Held, result: Result<u64>) -> Self {
        let state = result.map_or_else(State::Failed, State::Succeeded);
        let held = InFlight::new(held);
        Self { flight: Some(Flight { worker: M::reuse(worker), state, held }) }
    }

    /// Waits for the outcome.
    ///
    /// # Panics
    /// If the request has given its outcome already, as a future.
    #[inline(always)]
    pub fn wait(self) -> Result<T, T::Error> {
        if let Some((worker, operation)) = self.pending() {
            let plain = match worker.step_in() {
                Some(mut engine) => engine.take_plain(operation),
                None => None,
            };
            if let Some(completion) = plain {
                return self.into_flight().finish::<T>(Ok(completion));
            }
            let taken = finish::<M>(worker, operation, Pace::until(None));
            return self.into_flight().conclude::<T>(Some(taken));
        }
        self.into_flight().conclude::<T>(None)
    }

    /// Whether [`wait`](Self::wait) would return at once. It advances the worker, and never sleeps.
    pub fn is_done(&self) -> bool {
        self.done_within(Duration::ZERO)
    }

    /// Waits until the operation is done or `timeout` has passed, and says which. The operation goes on either way.
    pub fn done_within(&self, timeout: Duration) -> bool {
        let Some((worker, operation)) = self.pending() else { return true };
        let mut pace = Pace::until(Instant::now().checked_add(timeout));
        !matches!(
            wait_for::<M, _>(worker, &mut pace, operation, |engine| engine
                .is_done(operation)
                .then_some(())),
            Ok(None)
        )
    }

    /// As [`Self::is_done`], without advancing the worker.
    #[cfg(test)]
    pub(crate) fn has_ended(&self) -> bool {
        self.pending().is_none_or(|(worker, id)| worker.enter().unwrap().is_done(id))
    }

    /// Gives the operation a [`deadline`](Self::deadline) that is `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.deadline(deadline),
            None => self,
        }
    }

    /// Has the operation cancelled at `deadline`, with [`ErrorKind::TimedOut`].
    ///
    /// One that can no longer be cancelled goes on while its endpoint moves bytes. If that stands
    /// still for a second, the endpoint is aborted to free the buffer.
    pub fn deadline(self, deadline: Instant) -> Self {
        self.with_operation(|engine, operation| engine.set_deadline(operation, deadline));
        self
    }

    /// Asks the operation to end with [`ErrorKind::Cancelled`]. One whose bytes are moving ends as usual.
    ///
    /// A cancelled send or receive has moved no message. A cancelled put or atomic may have taken effect.
    pub fn cancel(&self) {
        self.with_operation(|engine, operation| {
            engine
                .cancel(operation, Error::new(ErrorKind::Cancelled, "the operation was cancelled"))
        });
    }

    /// Has `callback` called with the outcome, inside a later call that waits on the worker or polls it.
    /// It is dropped instead if the last [`Worker`](crate::Worker) handle goes first.
    pub fn on_complete(mut self, callback: impl FnOnce(Result<T, T::Error>) + Keepable<M>) {
        let Some(Flight { worker, state, .. }) = &self.flight else { return };
        let Ok(operation) = worker.enter().map(|mut engine| match state {
            State::Operation(operation) => *operation,
            State::Succeeded(value) => engine.done_operation(Ok(*value)),
            State::Failed(error) => engine.done_operation(Err(error.clone())),
        }) else {
            return;
        };
        if let Some(Flight { worker, held, .. }) = self.flight.take() {
            worker.set_callback(operation, Keep::<M>::keep_callback::<T>(callback, held));
            M::release(worker);
        }
    }

    /// Whether it still has to do with a worker other than this.
    pub(crate) fn is_of_another(&self, worker: &Handle<M>) -> bool {
        self.flight.as_ref().is_some_and(|flight| !std::ptr::eq(&*flight.worker, &**worker))
    }

    /// `None` if it ended within the call that started it, or has given its outcome.
    #[inline(always)]
    pub(crate) fn pending(&self) -> Option<(&Handle<M>, OperationId)> {
        match &self.flight {
            Some(Flight { worker, state: State::Operation(id), .. }) => Some((worker, *id)),
            _ => None,
        }
    }

    fn with_operation(&self, work: impl FnOnce(&mut Engine, OperationId)) {
        if let Some((worker, operation)) = self.pending() {
            _ = worker.enter().map(|mut engine| work(&mut engine, operation));
        }
    }

    #[inline(always)]
    fn take_flight(&mut self) -> Flight<T::Held, M> {
        self.flight.take().expect("a request gives its outcome once")
    }

    #[inline(always)]
    fn into_flight(self) -> Flight<T::Held, M> {
        ManuallyDrop::new(self).take_flight()
    }

    /// The outcome, or else `waker` is woken when there is one. Unlike polling the future, this
    /// neither advances the worker nor runs its handlers.
    pub(crate) fn outcome_or_wake(&mut self, waker: &Waker) -> Option<Result<T, T::Error>> {
        let take = |(worker, operation): (&Handle<M>, _)| {
            let mut engine = worker.enter()?;
            let result = engine.take(operation);
            // A waker that is replaced is woken.
            if result.is_none() && !engine.has_waker(operation, waker) {
                engine.set_waker(operation, waker.clone());
            }
            Ok(result)
        };
        match self.pending().map(|pending| take(pending).transpose()) {
            Some(None) => None,
            taken => Some(self.take_flight().conclude::<T>(taken.flatten())),
        }
    }
}

/// Takes the operation's result, or sees to it that the task is woken.
fn poll_operation<M: Mode>(
    worker: &Handle<M>,
    operation: OperationId,
    task: &Context<'_>,
) -> Result<Option<Result<Completion>>> {
    let mut engine = worker.enter()?;
    if let Some(result) = engine.take(operation) {
        return Ok(Some(result));
    }
    engine.poll();
    if let Some(result) = engine.take(operation) {
        #[cfg(feature = "tokio")]
        worker.leave_task(engine);
        return Ok(Some(result));
    }
    let (has_calls, has_waker) = (engine.has_calls(), engine.has_waker(operation, task.waker()));
    drop(engine);
    if has_calls {
        run_calls::<M>(worker);
    }
    // Cloning is the user's code, and so happens outside.
    let waker = (!has_waker).then(|| task.waker().clone());
    let mut engine = worker.enter()?;
    waker.into_iter().for_each(|waker| engine.set_waker(operation, waker));
    #[cfg(feature = "tokio")]
    let Some(mut engine) = worker.poll_for_task(engine, operation, !has_waker, task.waker())?
    else {
        return Ok(None);
    };
    let is_handed_over = engine.hand_over();
    drop(engine);
    if !is_handed_over {
        task.waker().wake_by_ref();
    }
    Ok(None)
}

impl<T: Outcome<M>, M: Mode> Unpin for Request<T, M> {}

impl<T: Outcome<M>, M: Mode> Future for Request<T, M> {
    type Output = Result<T, T::Error>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        match self.pending().map(|(worker, id)| poll_operation::<M>(worker, id, task).transpose()) {
            Some(None) => Poll::Pending,
            taken => Poll::Ready(self.take_flight().conclude::<T>(taken.flatten())),
        }
    }
}

impl<T: Outcome<M>, M: Mode> Drop for Request<T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(flight) = self.flight.take() {
            flight.detach();
        }
    }
}

impl<H: Send + 'static, M: Mode> Flight<H, M> {
    /// `taken` is what the operation gave, or why the engine could not be entered.
    #[inline(always)]
    fn conclude<T: Outcome<M, Held = H>>(
        self,
        taken: Option<Result<Result<Completion>>>,
    ) -> Result<T, T::Error> {
        let result = match (taken, &self.state) {
            // In a forked child the buffer is free. A log subscriber that waits from within the engine cannot have it.
            (Some(Err(error)), _) if error.kind() != ErrorKind::Forked => {
                without_unwinding(|| panic!("{error}"))
            }
            (Some(result), _) => result.flatten(),
            (None, &State::Succeeded(value)) => Ok(Completion { value, ..Completion::default() }),
            (None, State::Failed(error)) => Err(error.clone()),
            (None, State::Operation(_)) => {
                unreachable!("an operation is taken before its request concludes")
            }
        };
        self.finish::<T>(result)
    }

    #[inline(always)]
    fn finish<T: Outcome<M, Held = H>>(self, result: Result<Completion>) -> Result<T, T::Error> {
        let Self { worker, state, held } = self;
        if let State::Failed(error) = state {
            drop(error);
        }
        let outcome = T::finish(held.into_inner(), result, &worker);
        M::release(worker);
        outcome
    }

    fn detach(self) {
        let Self { worker, state, held } = self;
        if let State::Operation(operation) = state {
            // Entering runs no code of the user's, so nothing unwinds while the buffer is held here.
            match worker.enter() {
                Ok(mut engine) => engine.detach(operation, Some(smallbox!(held))),
                Err(_) => std::mem::forget(held),
            }
        }
        M::release(worker);
    }
}

impl<T: Outcome<M>, M: Mode> fmt::Debug for Request<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

pub(crate) struct Pending<T: Outcome<M>, M: Mode, F> {
    held: Option<InFlight<T::Held>>,
    callback: Option<F>,
}

impl<T: Outcome<M>, M: Mode, F> Pending<T, M, F> {
    pub(crate) fn new(held: InFlight<T::Held>, callback: F) -> Self {
        Self { held: Some(held), callback: Some(callback) }
    }
}

impl<T: Outcome<M>, M: Mode, F: FnOnce(Result<T, T::Error>)> Callback<M> for Pending<T, M, F> {
    fn run(&mut self, result: Result<Completion>, worker: &Handle<M>) {
        if let Some((held, callback)) = self.held.take().zip(self.callback.take()) {
            callback(T::finish(held.into_inner(), result, worker));
        }
    }

    fn retained(&mut self) -> Option<Retained> {
        self.held.take().map(|held| -> Retained { smallbox!(held) })
    }
}
