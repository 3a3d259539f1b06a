//! Messages that the user holds before their bytes have a buffer.

use std::fmt;
use std::time::Duration;

use super::{Envelope, Received, Responder, Tag};
use crate::endpoint::Endpoint;
use crate::engine::operations::{Output, Takes};
use crate::engine::peer::{EndpointId, PeerId};
use crate::engine::{Engine, Started};
use crate::error::{Error, ErrorKind, Result};
use crate::lend;
use crate::memory::local::{Movable, Sink};
use crate::memory::shared::Span;
use crate::memory::spans::Spans;
use crate::protocol::matching::USER_SPACE;
use crate::request::{Request, outcome};
use crate::worker::{Handle, Local, Mode, Worker};

/// How long `try_claim` waits for a message that it knows of, and that its sender still holds back.
const FETCHING: Duration = Duration::from_secs(1);

/// A message whose payload has yet to be received: an active one, a reply, or a tagged one that was
/// [claimed](Worker::claim). Its holder may take the payload at once, or keep the message and do so later.
///
/// Until then a short payload counts against the sender's credit, and a long one stays with the
/// sender. Dropping the message discards the payload.
pub struct Message<M: Mode = Local> {
    worker: Handle<M>,
    /// `None` once the payload is being received.
    number: Option<u32>,
    takes: Takes,
    envelope: Envelope,
    header: Vec<u8>,
    responder: Option<Responder<M>>,
}

outcome!(Message<M>, |completion, worker| match completion.into_output() {
    Output::Message(number) => Message::open(worker, number),
    _ => unreachable!("a claim or a call brings a message"),
});

impl<M: Mode> Message<M> {
    /// Takes over the claimed message that has this number in the inbox.
    pub(crate) fn open(worker: &Handle<M>, number: u32) -> Result<Self> {
        let (completion, (header, call)) = worker.enter()?.open(number);
        let envelope = Envelope::of(completion);
        let responder = call.map(|call| Responder::new(worker, envelope, call));
        Ok(Self {
            worker: worker.clone(),
            number: Some(number),
            takes: Takes::Whole,
            envelope,
            header,
            responder,
        })
    }

    /// The header that it was sent with.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// Its source, tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// The payload's length in bytes.
    pub fn len(&self) -> usize {
        self.envelope.len
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The id of the endpoint that it came through.
    pub fn source(&self) -> EndpointId {
        self.envelope.source
    }

    /// That endpoint, to answer on.
    pub fn endpoint(&self) -> Result<Endpoint<M>> {
        Endpoint::find(&self.worker, PeerId(self.source().0))
    }

    /// The way to reply, if the message is a [call](Endpoint::call). Take it before the payload:
    /// if the message goes first, the caller learns that no reply will come.
    pub fn responder(&mut self) -> Option<Responder<M>> {
        self.responder.take()
    }

    /// Has its receive take as much as fits, as [`Tag::truncating`] does.
    pub fn truncating(mut self) -> Self {
        self.takes = Takes::Prefix;
        self
    }

    /// Receives the payload into the start of `buffer`.
    pub fn recv(self, buffer: &mut (impl Sink + ?Sized)) -> Result<Envelope> {
        let (worker, receive) = self.into_parts();
        lend::borrowed::<M, true>(&worker, buffer.span_mut(), |engine, sink| {
            receive(engine, Spans::One(sink))
        })
        .map(Envelope::of)
    }

    /// Starts a [`recv`](Self::recv).
    pub fn start_recv<B: Movable + Sink>(self, buffer: B) -> Request<Received<B>, M> {
        let (worker, receive) = self.into_parts();
        lend::sink(&worker, buffer, |engine, sink| receive(engine, Spans::One(sink)))
    }

    /// Receives the payload into a new vector. The sender chose its [`len`](Self::len), so check that first.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let no_room = |_| {
            Error::system(
                format_args!("allocate {} bytes for a message", self.len()),
                rustix::io::Errno::NOMEM,
            )
        };
        bytes.try_reserve_exact(self.len()).map_err(no_room)?;
        bytes.resize(self.len(), 0u8);
        self.recv(&mut bytes).map(|_| bytes)
    }

    /// The worker, and what starts the receive.
    pub(super) fn into_parts(
        mut self,
    ) -> (Handle<M>, impl FnOnce(&mut Engine, Spans<true>) -> Started) {
        let (number, takes) =
            (self.number.take().expect("only this and dropping take the number"), self.takes);
        (self.worker.clone(), move |engine: &mut Engine, sinks| {
            Ok(Some(engine.receive_claimed(number, takes, sinks)))
        })
    }
}

impl<M: Mode> Drop for Message<M> {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            _ = self.worker.enter().map(|mut engine| engine.discard_claimed(number));
        }
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("envelope", &self.envelope).finish_non_exhaustive()
    }
}

impl<M: Mode> Worker<M> {
    /// Waits for a message from any endpoint, and takes it out of the queue without receiving its
    /// bytes. So its length can choose the buffer, and no other thread can get it meanwhile.
    pub fn claim(&self, tag: impl Into<Tag>) -> Result<Message<M>> {
        self.start_claim(tag).wait()
    }

    /// Starts a [`claim`](Self::claim). If the request is dropped, its message goes to the next receive.
    pub fn start_claim(&self, tag: impl Into<Tag>) -> Request<Message<M>, M> {
        start_claim(&self.0, tag.into(), PeerId::NONE)
    }

    /// [Claims](Self::claim) the message that a [`probe`](Self::probe) would describe, if there is one.
    pub fn try_claim(&self, tag: impl Into<Tag>) -> Result<Option<Message<M>>> {
        try_claim(&self.0, tag.into(), PeerId::NONE)
    }
}

impl<M: Mode> Endpoint<M> {
    /// As [`Worker::claim`], for a message from this peer.
    pub fn claim(&self, tag: impl Into<Tag>) -> Result<Message<M>> {
        self.start_claim(tag).wait()
    }

    /// Starts a [`claim`](Self::claim). If the request is dropped, its message goes to the next receive.
    pub fn start_claim(&self, tag: impl Into<Tag>) -> Request<Message<M>, M> {
        start_claim(&self.0.worker, tag.into(), self.0.id)
    }

    /// [Claims](Self::claim) the message that a [`probe`](Self::probe) would describe, if there is one.
    pub fn try_claim(&self, tag: impl Into<Tag>) -> Result<Option<Message<M>>> {
        try_claim(&self.0.worker, tag.into(), self.0.id)
    }
}

fn start_claim<M: Mode>(worker: &Handle<M>, tag: Tag, source: PeerId) -> Request<Message<M>, M> {
    Request::start(worker, (), |engine, ()| begin_claim(engine, tag, source))
}

fn begin_claim(engine: &mut Engine, tag: Tag, source: PeerId) -> Started {
    engine.receive_as(tag.pattern(USER_SPACE, source), Takes::Claim, Span::EMPTY).map(Some)
}

fn try_claim<M: Mode>(worker: &Handle<M>, tag: Tag, source: PeerId) -> Result<Option<Message<M>>> {
    let mut is_there = true;
    let claim = Request::<Message<M>, M>::start(worker, (), |engine, ()| {
        engine.poll();
        is_there = engine.probe(tag.pattern(USER_SPACE, source))?.is_some();
        if is_there { begin_claim(engine, tag, source) } else { Ok(None) }
    });
    match is_there.then(|| claim.timeout(FETCHING).wait()).transpose() {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        claimed => claimed,
    }
}
