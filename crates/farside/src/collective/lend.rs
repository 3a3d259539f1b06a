//! Lending memory to a call. The queue and the engine keep spans with no lifetime, and these are the
//! three ways in which that is sound.

#![allow(unsafe_code, reason = "lends a call's buffers until it ends")]

use std::mem::ManuallyDrop;
use std::task::Waker;
use std::time::{Duration, Instant};

use smallbox::smallbox;

use super::call::{Buffers, Recipe};
use super::direct::Patience;
use super::executor::Transfers;
use super::operand::Operand;
use super::queue::{Attempt, Compiled, Direct, Locked, Queue};
use super::tuning::KEPT_SCRATCH;
use crate::context::Context;
use crate::engine::operations::OperationId;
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
/// that the direct path can keep them in registers. `held` is the lock, if that path left the call open.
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
    // SAFETY: a call that is queued is waited for below, with no way out before its end.
    let lent = unsafe { extend(buffers) };
    let number = match held.zip(queue.direct(&recipe, &buffers)) {
        Some((state, direct)) => {
            queue.refuse_reentry()?;
            queue.defer(state, direct, &recipe, lent)?
        }
        None => {
            let mut state = queue.lock()?;
            let compiled = queue.compile(&mut state, &recipe, queue.shape(&recipe, &buffers)?);
            let looks = queue.comm.worker.0.quick_looks();
            let Some(number) = queue.submit(state, &recipe, compiled, lent, looks)? else {
                return Ok(());
            };
            number
        }
    };
    without_unwinding(|| {
        assert!(matches!(queue.wait(number, None), Ok(true)), "this thread has just had the lock");
    });
    queue.outcome(number)
}

/// A handle that keeps a queue open.
pub(crate) trait Handle: Clone {
    fn queue(&self) -> &Queue;
}

/// Finds the bytes of buffers. They stay valid when `B` is moved or forgotten, as an operand's do.
pub(crate) struct Spans<B>(fn(&mut B) -> Buffers<'_>);

impl<I, O> Spans<(I, O)> {
    #[inline(always)]
    pub fn apart<T>() -> Self
    where
        I: Operand<T>,
        O: Operand<T>,
    {
        Self(|(input, output)| Buffers::apart(input.bytes_mut().readable(), output.bytes_mut()))
    }
}

impl<B> Spans<B> {
    #[inline(always)]
    pub fn in_place<T>() -> Self
    where
        B: Operand<T>,
    {
        Self(|data| Buffers::in_place(data.bytes_mut()))
    }
}

/// What a plan keeps of its one recipe from one start to the next.
#[derive(Default)]
pub(crate) struct Kept {
    /// With the lengths of the buffers.
    direct: Option<([usize; 2], Direct)>,
    compiled: Option<Compiled>,
}

impl Kept {
    #[inline(always)]
    fn direct(&mut self, queue: &Queue, recipe: &Recipe, buffers: &Buffers) -> Option<Direct> {
        let lens = [buffers.input.len(), buffers.output.len()];
        if self.direct.is_none_or(|(known, _)| known != lens) {
            self.direct = queue.direct(recipe, buffers).map(|direct| (lens, direct));
        }
        self.direct.map(|(_, direct)| direct)
    }

    /// Checks a call that needs a schedule, and compiles it unless it has the last one's shape.
    fn update<'a>(
        &mut self,
        queue: &'a Queue,
        recipe: &Recipe,
        buffers: &Buffers,
    ) -> Result<(Locked<'a>, &Compiled)> {
        let (mut state, shape) = (queue.lock()?, queue.shape(recipe, buffers)?);
        let known = self.compiled.take().filter(|compiled| compiled.shape == shape);
        let compiled = known.unwrap_or_else(|| queue.compile(&mut state, recipe, shape));
        Ok((state, self.compiled.insert(compiled)))
    }
}

/// The buffers of a call, which can be started again and again, always through the same team.
pub(crate) struct OwnedCall<B: Send + 'static, H: Handle> {
    /// Gone only once the call is being taken apart.
    buffers: Option<B>,
    /// The last start, until its outcome has been taken. Meanwhile nothing may touch `buffers`.
    queued: Option<Queued>,
    outcome: Result<()>,
    /// Taken when a start is first queued.
    handle: Option<H>,
}

#[derive(Clone, Copy)]
struct Queued {
    number: u64,
    operation: Option<OperationId>,
}

impl<B: Send + 'static, H: Handle> OwnedCall<B, H> {
    #[inline(always)]
    pub fn new(buffers: B) -> Self {
        Self { buffers: Some(buffers), queued: None, outcome: Ok(()), handle: None }
    }

    #[inline(always)]
    fn running(&self) -> Option<(&Queue, Queued)> {
        self.queued.map(|queued| (self.handle.as_ref().expect("a start took one").queue(), queued))
    }

    /// Checks and compiles a call.
    pub fn prepare(
        &mut self,
        handle: &H,
        recipe: &Recipe,
        spans: &Spans<B>,
        kept: &mut Kept,
    ) -> Result<()> {
        let buffers = spans.0(self.buffers().as_mut().expect("a call has its buffers"));
        kept.update(handle.queue(), recipe, &buffers).map(drop)
    }

    /// Fails only if the call does not count, and then that is its outcome too. The buffers may have been
    /// replaced since the last start, so they are checked each time.
    #[inline(always)]
    pub fn start(
        &mut self,
        handle: &H,
        recipe: &Recipe,
        spans: &Spans<B>,
        kept: Option<&mut Kept>,
    ) -> Result<()> {
        if self.queued.is_some() {
            self.make_way()?;
        }
        self.begin(handle, recipe, spans, kept)
            .inspect_err(|error| self.outcome = Err(error.clone()))
    }

    /// No start may be queued.
    #[inline(always)]
    fn begin(
        &mut self,
        handle: &H,
        recipe: &Recipe,
        spans: &Spans<B>,
        mut kept: Option<&mut Kept>,
    ) -> Result<()> {
        let queue = handle.queue();
        let buffers = spans.0(self.buffers.as_mut().expect("a call has its buffers"));
        // SAFETY: see `Spans` and `queued`. Dropping gives the buffers to the call's operation.
        let buffers = unsafe { extend(buffers) };
        let direct = match &mut kept {
            Some(kept) => kept.direct(queue, recipe, &buffers),
            None => queue.direct(recipe, &buffers),
        };
        let started = match direct.filter(|_| !buffers.clash()) {
            Some(direct) => match queue.attempt(direct, recipe, buffers, Patience::None)? {
                Attempt::Ended => Ok(None),
                Attempt::Open(state) => {
                    let number = queue.defer(state, direct, recipe, buffers)?;
                    queue.keep_service_looking(number);
                    Ok(Some(number))
                }
            },
            None => {
                let Buffers { input, output, in_place } = buffers;
                start_schedule(queue, recipe.clone(), input, output, in_place, kept)?
            }
        };
        if let Ok(Some(number)) = started {
            self.handle.get_or_insert_with(|| handle.clone());
            self.queued = Some(Queued { number, operation: None });
        }
        self.outcome = started.map(drop);
        Ok(())
    }

    /// Takes the outcome of a start that nobody has waited for.
    #[cold]
    fn make_way(&mut self) -> Result<()> {
        if !self.has_ended() {
            let text = "cannot start a plan that is running (wait for it first)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.settle()
    }

    /// Whether the last start has ended, without advancing it.
    pub fn has_ended(&self) -> bool {
        self.running().is_none_or(|(queue, queued)| queue.has_ended(queued.number))
    }

    /// Says whether the last start has ended within `timeout`. In a forked child nothing runs, so it has.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let Some((queue, Queued { number, .. })) = self.running() else { return true };
        queue.has_ended(number)
            || queue.end_directly(number, false)
            || (queue.wait(number, Instant::now().checked_add(timeout)))
                .unwrap_or_else(|error| error.kind() == ErrorKind::Forked)
    }

    /// Has `waker` woken when the last start ends. False if it has.
    pub fn wake_when_ended(&mut self, waker: &Waker) -> bool {
        let (Some(queued), Some(handle)) = (&mut self.queued, &self.handle) else { return false };
        let (queue, waker) = (handle.queue(), waker.clone());
        queued.operation = queued.operation.or_else(|| queue.operation_for(queued.number).ok()?);
        let Some(operation) = queued.operation else { return false };
        let Ok(mut engine) = queue.comm.worker.0.enter() else { return false };
        if engine.is_done(operation) {
            return false;
        }
        engine.set_waker(operation, waker);
        drop(engine);
        queue.hurry();
        true
    }

    /// Waits for the last start to end, and gives its outcome.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<()> {
        self.settle()?;
        self.outcome.clone()
    }

    /// Waits for the last start to end, and notes its outcome. It fails if it cannot wait.
    #[inline(always)]
    fn settle(&mut self) -> Result<()> {
        if let Some((queue, queued @ Queued { number, operation })) = self.running() {
            let is_plain = operation.is_none() && !queue.has_ended(number);
            self.outcome = match is_plain && queue.end_directly(number, true) {
                true => queue.outcome(number),
                false => wait_long(queue, queued)?,
            };
            self.queued = None;
        }
        Ok(())
    }

    /// Waits first, and gives the place of the buffers.
    ///
    /// # Panics
    /// If it cannot wait, as within one of the team's own calls.
    #[inline(always)]
    pub fn buffers(&mut self) -> &mut Option<B> {
        if let Err(error) = self.settle() {
            panic!("{error}");
        }
        &mut self.buffers
    }

    /// As [`Self::buffers`], and takes them and the outcome.
    #[inline(always)]
    pub fn finish(&mut self) -> (Option<B>, Result<()>) {
        (self.buffers().take(), std::mem::replace(&mut self.outcome, Ok(())))
    }
}

/// The outer error says that the call does not count. It takes its arguments as [`borrowed`] does.
#[inline(never)]
fn start_schedule(
    queue: &Queue,
    recipe: Recipe,
    input: Span<'static>,
    output: SpanMut<'static>,
    in_place: bool,
    kept: Option<&mut Kept>,
) -> Result<Result<Option<u64>>> {
    let (buffers, mut unkept) = (Buffers { input, output, in_place }, Kept::default());
    let (state, compiled) = kept.unwrap_or(&mut unkept).update(queue, &recipe, &buffers)?;
    let issued = queue.comm.log.issued();
    match queue.submit(state, &recipe, compiled.clone(), buffers, 1) {
        Ok(Some(number)) => {
            queue.leave_to_service(number + 1);
            Ok(Ok(Some(number)))
        }
        Err(error) if queue.comm.log.issued() == issued => Err(error),
        ended => Ok(ended),
    }
}

/// The outer error says that it cannot wait.
#[inline(never)]
fn wait_long(queue: &Queue, Queued { number, operation }: Queued) -> Result<Result<()>> {
    match queue.wait(number, None) {
        Err(error) if error.kind() == ErrorKind::Forked => return Ok(Err(error)),
        waited => waited?,
    };
    if let Some(operation) = operation {
        queue.comm.worker.0.enter()?.take(operation);
    }
    Ok(queue.outcome(number))
}

impl<B: Send + 'static, H: Handle> Drop for OwnedCall<B, H> {
    #[inline(always)]
    fn drop(&mut self) {
        /// The buffers leak unless the call has ended or its operation takes them.
        #[cold]
        fn detach<B: Send + 'static>(
            queue: &Queue,
            queued: Queued,
            buffers: ManuallyDrop<Option<B>>,
        ) {
            let operation = match queued.operation {
                None if !queue.has_ended(queued.number) => queue.operation_for(queued.number),
                known => Ok(known),
            };
            let entered = |operation| Ok((queue.comm.worker.0.enter()?, operation));
            match operation.and_then(|operation| operation.map(entered).transpose()) {
                Ok(Some((mut engine, operation))) => {
                    engine.detach(operation, Some(smallbox!(ManuallyDrop::into_inner(buffers))))
                }
                Ok(None) => drop(ManuallyDrop::into_inner(buffers)),
                Err(_) => {}
            }
        }

        if let (Some(queued), Some(handle)) = (self.queued, &self.handle) {
            detach(handle.queue(), queued, ManuallyDrop::new(self.buffers.take()));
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
