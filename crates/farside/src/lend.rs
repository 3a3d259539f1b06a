//! Lending memory to an operation. The engine keeps spans with no lifetime, and these are the two
//! ways in which that is sound.

#![allow(unsafe_code, reason = "lends an operation's buffer until it ends")]

use crate::engine::operations::Completion;
use crate::engine::{Engine, Started};
use crate::error::{Failed, Result};
use crate::memory::local::{List, Movable, Sink, Source};
use crate::memory::shared::{Span, SpanMut};
use crate::memory::spans::Spans;
use crate::request::sealed::Finish;
use crate::request::{Outcome, Request};
use crate::worker::wait::{Abandon, Pace};
use crate::worker::{Handle, Mode};

/// Starts an operation on `span`, and waits for it. `begin` may keep the span only in the operation that it returns.
#[inline(always)]
pub(crate) fn borrowed<M: Mode, const WRITE: bool>(
    worker: &Handle<M>,
    span: Span<'_, WRITE>,
    begin: impl FnOnce(&mut Engine, Span<'static, WRITE>) -> Started,
) -> Result<Completion> {
    let mut engine = worker.enter()?;
    // SAFETY: the guard ends the operation before this call returns or unwinds.
    let span = unsafe { span.extend() };
    let Some(operation) = without_unwinding(
        #[inline(always)]
        || begin(&mut engine, span),
    )?
    else {
        return Ok(Completion::default());
    };
    Abandon::<M>::new(worker, operation).finish(Some(engine), Pace::until(None))
}

/// As [`borrowed`], and runs `meanwhile` before it waits. If that fails, the operation is abandoned.
pub(crate) fn borrowed_during<M: Mode, const WRITE: bool>(
    worker: &Handle<M>,
    span: Span<'_, WRITE>,
    begin: impl FnOnce(&mut Engine, Span<'static, WRITE>) -> Started,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<Completion> {
    let mut engine = worker.enter()?;
    // SAFETY: the guard ends the operation before this call returns or unwinds.
    let span = unsafe { span.extend() };
    let begun = without_unwinding(|| begin(&mut engine, span))?;
    let guard = begun.map(|operation| Abandon::<M>::new(worker, operation));
    drop(engine);
    meanwhile()?;
    guard.map_or(Ok(Completion::default()), |guard| guard.finish(None, Pace::until(None)))
}

/// Nothing should panic while an operation is being started. The engine would then keep a span that
/// nobody answers for.
#[inline(always)]
pub(crate) fn without_unwinding<T>(work: impl FnOnce() -> T) -> T {
    struct Abort;

    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }

    let guard = Abort;
    let result = work();
    std::mem::forget(guard);
    result
}

/// As [`borrowed`], for an operation with no local bytes.
#[inline(always)]
pub(crate) fn nothing<M: Mode>(
    worker: &Handle<M>,
    begin: impl FnOnce(&mut Engine) -> Started,
) -> Result<Completion> {
    borrowed::<M, false>(worker, Span::EMPTY, |engine, _| begin(engine))
}

/// Starts an operation that reads `buffer`.
#[inline(always)]
pub(crate) fn source<B: Movable, T: Outcome<M, Held = B>, M: Mode>(
    worker: &Handle<M>,
    buffer: B,
    begin: impl FnOnce(&mut Engine, Span<'static>) -> Started,
) -> Request<T, M> {
    Request::start(
        worker,
        buffer,
        #[inline(always)]
        |engine, buffer: &mut B| {
            // SAFETY: an owned buffer's bytes do not move, and the request keeps it untouched until the operation is done.
            begin(engine, unsafe { buffer.span().extend() })
        },
    )
}

/// Starts an operation that writes `buffer`.
#[inline(always)]
pub(crate) fn sink<B: Movable + Sink, T: Outcome<M, Held = B>, M: Mode>(
    worker: &Handle<M>,
    buffer: B,
    begin: impl FnOnce(&mut Engine, SpanMut<'static>) -> Started,
) -> Request<T, M> {
    Request::start(
        worker,
        buffer,
        #[inline(always)]
        |engine, buffer: &mut B| {
            // SAFETY: as in `source`.
            begin(engine, unsafe { buffer.span_mut().extend() })
        },
    )
}

/// As [`borrowed`], for an operation that reads a list.
pub(crate) fn borrowed_sources<M: Mode>(
    worker: &Handle<M>,
    list: &[impl Source],
    begin: impl FnOnce(&mut Engine, Spans) -> Started,
) -> Result<Completion> {
    // SAFETY: the operation ends before this call does.
    let spans = list.iter().map(|buffer| unsafe { buffer.span().extend() }).collect();
    nothing::<M>(worker, |engine| begin(engine, spans))
}

/// As [`borrowed`], for an operation that writes a list.
pub(crate) fn borrowed_sinks<M: Mode>(
    worker: &Handle<M>,
    list: &mut [impl Sink],
    begin: impl FnOnce(&mut Engine, Spans<true>) -> Started,
) -> Result<Completion> {
    // SAFETY: the operation ends before this call does.
    let spans = list.iter_mut().map(|buffer| unsafe { buffer.span_mut().extend() }).collect();
    nothing::<M>(worker, |engine| begin(engine, spans))
}

/// Starts an operation that reads `list`.
pub(crate) fn sources<B: Movable, M: Mode>(
    worker: &Handle<M>,
    list: List<B>,
    begin: impl FnOnce(&mut Engine, Spans) -> Started,
) -> Request<List<B>, M> {
    Request::start(worker, list, |engine, list: &mut List<B>| {
        // SAFETY: as in `source`.
        begin(engine, list.0.iter().map(|buffer| unsafe { buffer.span().extend() }).collect())
    })
}

/// Starts an operation that writes `list`.
pub(crate) fn sinks<B: Movable + Sink, T: Outcome<M, Held = List<B>>, M: Mode>(
    worker: &Handle<M>,
    list: List<B>,
    begin: impl FnOnce(&mut Engine, Spans<true>) -> Started,
) -> Request<T, M> {
    Request::start(worker, list, |engine, list: &mut List<B>| {
        // SAFETY: as in `source`.
        begin(
            engine,
            list.0.iter_mut().map(|buffer| unsafe { buffer.span_mut().extend() }).collect(),
        )
    })
}

impl<M: Mode, B: Movable> Finish<M> for List<B> {
    type Held = Self;
    type Failure = Failed<Self>;

    fn finish(
        buffer: Self,
        result: Result<Completion>,
        _: &Handle<M>,
    ) -> Result<Self, Failed<Self>> {
        match result {
            Ok(_) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

/// A buffer whose bytes an operation may be using. Moving a bare `Box` would assert that nothing else
/// points into it.
#[expect(missing_debug_implementations, reason = "public only in name, for sealed traits")]
pub struct InFlight<B>(std::mem::MaybeUninit<B>);

impl<B> InFlight<B> {
    #[inline(always)]
    pub(crate) fn new(buffer: B) -> Self {
        Self(std::mem::MaybeUninit::new(buffer))
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> &mut B {
        // SAFETY: it is initialised for as long as it lives.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    pub(crate) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and is not dropped again.
        unsafe { std::mem::ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for InFlight<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is initialised, and this is its last use.
        unsafe { self.0.assume_init_drop() }
    }
}
