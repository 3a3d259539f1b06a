//! Request and reply.

use std::fmt;
use std::time::{Duration, Instant};

use super::{Envelope, Message};
use crate::endpoint::Endpoint;
use crate::engine::operations::Completion;
use crate::engine::peer::PeerId;
use crate::engine::{Engine, Started};
use crate::error::{Failed, Result};
use crate::lend;
use crate::memory::local::{Movable, Source};
use crate::memory::shared::Span;
use crate::request::Request;
use crate::request::sealed::Finish;
use crate::worker::{Handle, Local, Mode};

/// The end of a call that was started.
#[non_exhaustive]
pub struct Answered<B, M: Mode = Local> {
    /// The buffer that held the call's payload.
    pub buffer: B,
    /// The reply, whose payload has yet to be received.
    pub reply: Message<M>,
}

impl<M: Mode, B: Movable> Finish<M> for Answered<B, M> {
    type Held = B;
    type Failure = Failed<B>;

    fn finish(
        buffer: B,
        result: Result<Completion>,
        worker: &Handle<M>,
    ) -> Result<Self, Failed<B>> {
        match Message::finish((), result, worker) {
            Ok(reply) => Ok(Self { buffer, reply }),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B, M: Mode> fmt::Debug for Answered<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answered").field("reply", &self.reply).finish_non_exhaustive()
    }
}

impl<M: Mode> Endpoint<M> {
    /// Sends an active message, as [`send_active`](Self::send_active) does, and waits for the reply that
    /// the handler gives through the message's [`responder`](Message::responder).
    ///
    /// After `timeout` it fails with [`TimedOut`](crate::ErrorKind::TimedOut), and a reply that still
    /// comes is dropped. It fails sooner if the peer has no such handler, or drops the responder.
    /// `Duration::MAX` is no limit.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let context = farside::Context::new()?;
    /// let worker = context.worker()?;
    /// worker.on_message(7, |mut message: farside::Message| {
    ///     let responder = message.responder().unwrap();
    ///     let text = message.into_vec().unwrap();
    ///     drop(responder.start_reply(&[], text.to_ascii_uppercase()));
    /// })?;
    /// let listener = worker.listen("127.0.0.1:0")?;
    /// let connecting = worker.start_connect(listener.local_addr(), &[]);
    /// let (_client, server) = (listener.accept()?, connecting.wait()?);
    ///
    /// let reply = server.call(7, &[], "hello", Duration::from_secs(20))?;
    /// assert_eq!(reply.into_vec()?, b"HELLO");
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn call(
        &self,
        handler: u16,
        header: &[u8],
        payload: &(impl Source + ?Sized),
        timeout: Duration,
    ) -> Result<Message<M>> {
        let (worker, begin) = (&self.0.worker, self.begin_call(handler, header, timeout));
        Message::finish((), lend::borrowed::<M, false>(worker, payload.span(), begin), worker)
    }

    /// Starts a [`call`](Self::call). If the request is dropped, so is the reply.
    pub fn start_call<B: Movable>(
        &self,
        handler: u16,
        header: &[u8],
        payload: B,
        timeout: Duration,
    ) -> Request<Answered<B, M>, M> {
        lend::source(&self.0.worker, payload, self.begin_call(handler, header, timeout))
    }

    fn begin_call(
        &self,
        handler: u16,
        header: &[u8],
        timeout: Duration,
    ) -> impl FnOnce(&mut Engine, Span<'static>) -> Started {
        move |engine, payload| {
            let call = engine.call(self.0.id, handler, header, payload)?;
            Instant::now()
                .checked_add(timeout)
                .inspect(|&deadline| engine.set_deadline(call, deadline));
            Ok(Some(call))
        }
    }
}

/// The way to reply to one call. It can be kept, to reply later or from another task.
///
/// If it is dropped instead, the call fails with [`Rejected`](crate::ErrorKind::Rejected).
pub struct Responder<M: Mode = Local> {
    worker: Handle<M>,
    /// Of the call's message.
    envelope: Envelope,
    /// `None` once the reply has been started.
    call: Option<u64>,
}

impl<M: Mode> Responder<M> {
    pub(super) fn new(worker: &Handle<M>, envelope: Envelope, call: u64) -> Self {
        Self { worker: worker.clone(), envelope, call: Some(call) }
    }

    /// Sends the reply, with a header of up to 256 bytes, and returns once `payload` is free again.
    ///
    /// That may depend on the caller, so a server whose clients can stall uses [`start_reply`](Self::start_reply).
    pub fn reply(mut self, header: &[u8], payload: &(impl Source + ?Sized)) -> Result<()> {
        let begin = begin_reply(self.envelope, &mut self.call, header);
        lend::borrowed::<M, false>(&self.worker, payload.span(), begin).map(drop)
    }

    /// Starts a [`reply`](Self::reply). It is sent even if the request is dropped.
    pub fn start_reply<B: Movable>(mut self, header: &[u8], payload: B) -> Request<B, M> {
        lend::source(&self.worker, payload, begin_reply(self.envelope, &mut self.call, header))
    }
}

fn begin_reply(
    envelope: Envelope,
    call: &mut Option<u64>,
    header: &[u8],
) -> impl FnOnce(&mut Engine, Span<'static>) -> Started {
    move |engine, payload| {
        let id = call.expect("a responder replies once");
        engine.reply(PeerId(envelope.source.0), id, header, payload).inspect(|_| *call = None)
    }
}

impl<M: Mode> Drop for Responder<M> {
    fn drop(&mut self) {
        if let Some(call) = self.call
            && let Ok(mut engine) = self.worker.enter()
        {
            engine.leave_unanswered(PeerId(self.envelope.source.0), call, self.envelope.tag);
        }
    }
}

impl<M: Mode> fmt::Debug for Responder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("call", &self.envelope).finish_non_exhaustive()
    }
}
