//! Lending memory to a call. The queue and the engine keep spans with no lifetime, and these are the
//! three ways in which that is sound.

#![allow(unsafe_code, reason = "lends a call's buffers until it ends")]

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use smallbox::smallbox;

use super::call::{Buffers, Recipe};
use super::executor::Transfers;
use super::operand::Operand;
use super::queue::{Compiled, Locked, Queue, Queued};
use super::tuning::KEPT_SCRATCH;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::lend::without_unwinding;
use crate::memory::buf::Buf;
use crate::memory::local::sealed::Write;
use crate::memory::shared::{Span, SpanMut};

/// # Safety
/// The memory must stay valid until the call that uses it has ended.
unsafe fn extend(buffers: Buffers<'_>) -> Buffers<'static> {
    let Buffers { input, output, in_place } = buffers;
    // SAFETY: the caller's promise.
    unsafe { Buffers { input: input.extend(), output: output.extend(), in_place } }
}

/// Makes a call on borrowed buffers, and waits for it. It takes its arguments apart and by value, so
/// that the short cut can keep them in registers.
#[inline(never)]
pub(super) fn borrowed(
    queue: &Queue,
    held: Option<Locked<'_>>,
    recipe: Recipe,
    input: Span<'_>,
    output: SpanMut<'_>,
    in_place: bool,
) -> Result<()> {
    let buffers = Buffers { input, output, in_place };
    let mut state = held.map_or_else(|| queue.lock(), Ok)?;
    let compiled = queue.compile(&mut state, &recipe, queue.shape(&recipe, &buffers)?);
    // SAFETY: a call that is queued is waited for below, with no way out before its end.
    let (buffers, looks) = (unsafe { extend(buffers) }, queue.comm.worker.0.quick_looks());
    let Some(queued) = queue.submit(state, &recipe, compiled, buffers, looks)? else {
        return Ok(());
    };
    without_unwinding(|| {
        assert!(
            matches!(queue.wait(queued.number, None), Ok(true)),
            "this thread has just had the lock"
        );
    });
    take_outcome(queue, queued)?
}

/// For a call that has ended. The outer error says that the engine cannot be entered.
fn take_outcome(queue: &Queue, queued: Queued) -> Result<Result<()>> {
    let outcome = queue.comm.worker.0.enter()?.take(queued.operation);
    Ok(outcome.expect("a call's operation ends with it").map(drop))
}

/// A call that owns its buffers, and can be started again and again.
pub(crate) struct OwnedCall<B: Send + 'static> {
    /// Gone only once the call is being taken apart.
    buffers: Option<B>,
    /// Its spans stay valid when `B` is moved or forgotten, as an operand's do.
    spans: fn(&mut B) -> Buffers<'_>,
    pub recipe: Recipe,
    compiled: Option<Compiled>,
    /// The last start, until its outcome has been taken. Meanwhile nothing may touch `buffers`.
    queued: Option<Queued>,
    outcome: Result<()>,
    queue: Arc<Queue>,
}

impl<I: Send + 'static, O: Send + 'static> OwnedCall<(I, O)> {
    pub fn apart<T>(queue: Arc<Queue>, recipe: Recipe, input: I, output: O) -> Self
    where
        I: Operand<T>,
        O: Operand<T>,
    {
        Self::new(queue, recipe, (input, output), |(input, output)| {
            Buffers::apart(input.bytes_mut().readable(), output.bytes_mut())
        })
    }
}

impl<B: Send + 'static> OwnedCall<B> {
    pub fn in_place<T>(queue: Arc<Queue>, recipe: Recipe, data: B) -> Self
    where
        B: Operand<T>,
    {
        Self::new(queue, recipe, data, |data| Buffers::in_place(data.bytes_mut()))
    }

    fn new(
        queue: Arc<Queue>,
        recipe: Recipe,
        buffers: B,
        spans: fn(&mut B) -> Buffers<'_>,
    ) -> Self {
        Self {
            buffers: Some(buffers),
            spans,
            recipe,
            compiled: None,
            queued: None,
            outcome: Ok(()),
            queue,
        }
    }

    /// Checks and compiles the call, and with `starts` starts it. The buffers may have been replaced
    /// since the last start, so they are checked each time.
    pub fn prepare(&mut self, starts: bool) -> Result<()> {
        if let Some(queued) = self.queued {
            if !self.queue.has_ended(queued.number) {
                let text = "cannot start a plan that is running (wait for it first)";
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
            (self.outcome, self.queued) = (take_outcome(&self.queue, queued)?, None);
        }
        let (queue, recipe) = (&*self.queue, &self.recipe);
        let mut state = queue.lock()?;
        let buffers = (self.spans)(self.buffers.as_mut().expect("a call has its buffers"));
        let shape = queue.shape(recipe, &buffers)?;
        let known = self.compiled.take().filter(|compiled| compiled.shape == shape);
        let compiled =
            self.compiled.insert(known.unwrap_or_else(|| queue.compile(&mut state, recipe, shape)));
        if starts {
            let issued = queue.comm.log.issued();
            // SAFETY: see `spans` and `queued`. Dropping gives the buffers to the operation.
            let submitted =
                queue.submit(state, recipe, compiled.clone(), unsafe { extend(buffers) }, 1);
            self.queued = submitted.as_ref().ok().copied().flatten();
            self.outcome = submitted.map(drop);
            if self.queued.is_some() {
                queue.leave_to_service();
            } else if queue.comm.log.issued() == issued {
                return self.outcome.clone();
            }
        }
        Ok(())
    }

    /// Makes `error` the outcome of a start that has failed.
    pub fn refuse(&mut self, error: Error) {
        self.outcome = Err(error);
    }

    /// Whether the last start has ended, without advancing it.
    pub fn has_ended(&self) -> bool {
        self.queued.is_none_or(|queued| self.queue.has_ended(queued.number))
    }

    /// Says whether the last start has ended by `deadline`. In a forked child nothing runs, so it has.
    pub fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let waited =
            self.queued.map_or(Ok(true), |queued| self.queue.wait(queued.number, deadline));
        waited.unwrap_or_else(|error| error.kind() == ErrorKind::Forked)
    }

    /// Has `waker` woken when the last start ends. False if it has.
    pub fn wake_when_ended(&self, waker: &Waker) -> bool {
        let (Some(queued), waker) = (self.queued, waker.clone()) else { return false };
        let Ok(mut engine) = self.queue.comm.worker.0.enter() else { return false };
        if engine.is_done(queued.operation) {
            return false;
        }
        engine.set_waker(queued.operation, waker);
        drop(engine);
        self.queue.hurry();
        true
    }

    /// Waits for the last start to end, and gives its outcome.
    pub fn wait(&mut self) -> Result<()> {
        if let Some(queued) = self.queued {
            match self
                .queue
                .wait(queued.number, None)
                .and_then(|_| take_outcome(&self.queue, queued))
            {
                Ok(outcome) => self.outcome = outcome,
                Err(error) if error.kind() == ErrorKind::Forked => self.outcome = Err(error),
                Err(error) => return Err(error),
            }
            self.queued = None;
        }
        self.outcome.clone()
    }

    /// Waits first, and gives the place of the buffers.
    ///
    /// # Panics
    /// If it cannot wait, as within one of the team's own calls.
    pub fn buffers(&mut self) -> &mut Option<B> {
        if let (Err(error), Some(_)) = (self.wait(), self.queued) {
            panic!("{error}");
        }
        &mut self.buffers
    }
}

impl<B: Send + 'static> Drop for OwnedCall<B> {
    fn drop(&mut self) {
        let Some(queued) = self.queued else { return };
        let buffers = self.buffers.take();
        match self.queue.comm.worker.0.enter() {
            Ok(mut engine) => engine.detach(queued.operation, Some(smallbox!(buffers))),
            Err(_) => std::mem::forget(buffers),
        }
    }
}

/// An executor's own memory. It is given up only when no transfer is in flight, and an executor is
/// dropped only when its calls have ended.
#[derive(Default)]
pub(super) struct Scratch(Option<Buf>);

impl Scratch {
    pub fn reserve(&mut self, context: &Context, len: usize, transfers: &Transfers) -> Result<()> {
        if self.0.as_ref().map_or(0, |scratch| scratch.len()) < len {
            self.release(transfers);
            self.0 = Some(context.buf(len)?);
        }
        Ok(())
    }

    /// Gives a large one back to the pool.
    #[inline]
    pub fn trim(&mut self, transfers: &Transfers) {
        if self.0.as_ref().is_some_and(|scratch| scratch.len() > KEPT_SCRATCH) {
            self.release(transfers);
        }
    }

    fn release(&mut self, transfers: &Transfers) {
        assert!(transfers.is_idle(), "a transfer may still use the scratch");
        self.0 = None;
    }

    /// For one advance of the executor, and the transfers that it starts.
    #[inline]
    pub fn span(&mut self) -> SpanMut<'static> {
        // SAFETY: `release` checks that those transfers have ended.
        unsafe { self.0.as_mut().map_or(Span::EMPTY, Write::span_mut).extend() }
    }
}
