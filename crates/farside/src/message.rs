//! Tags, and what receiving a message gives.

use std::fmt;

use crate::endpoint::{Endpoint, EndpointId};
use crate::engine::operations::Completion;
use crate::engine::peer::PeerId;
use crate::error::{Error, Failed, Result};
use crate::lend;
use crate::memory::local::{Owned, Sink};
use crate::memory::shared::SpanMut;
use crate::protocol::matching::{Label, Pattern};
use crate::request::Request;
use crate::request::sealed::Finish;
use crate::worker::{Handle, Local, Mode};

/// Teams keep their tags in other spaces.
pub(crate) const USER_SPACE: u32 = 0;
/// Those of teams: for the data of collectives, for news of failures, and for setting a team up.
pub(crate) const COLLECTIVE_SPACE: u32 = 1;
pub(crate) const NOTICE_SPACE: u32 = 2;
pub(crate) const FORMING_SPACE: u32 = 3;

/// Which messages a receive takes. A plain `u64` stands for exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    value: u64,
    mask: u64,
}

impl Tag {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that agree with `value` in the bits that are set in `mask`.
    pub const fn masked(value: u64, mask: u64) -> Self {
        Self { value, mask }
    }

    #[inline(always)]
    pub(crate) fn pattern(self, space: u32, source: PeerId) -> Pattern {
        Pattern { label: Label { tag: self.value, source: source.0, space }, mask: self.mask }
    }
}

impl From<u64> for Tag {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// What is known of a tagged message besides its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The endpoint that it came through.
    pub source: EndpointId,
    /// Its tag, or an active message's handler id.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl Envelope {
    #[inline(always)]
    pub(crate) fn of(completion: Completion) -> Self {
        Self {
            source: EndpointId(completion.source),
            tag: completion.tag,
            len: completion.value as usize,
        }
    }
}

/// A buffer that starts with a message.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<B> {
    /// The buffer, whose length is unchanged.
    pub buffer: B,
    /// The message's source, tag and length.
    pub envelope: Envelope,
}

impl<M: Mode, B: Owned> Finish<M> for Received<B> {
    type Held = B;
    type Failure = Failed<B>;

    #[inline(always)]
    fn finish(buffer: B, result: Result<Completion>, _: &Handle<M>) -> Result<Self, Failed<B>> {
        match result {
            Ok(completion) => Ok(Self { buffer, envelope: Envelope::of(completion) }),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

#[inline(always)]
pub(crate) fn recv<M: Mode>(
    worker: &Handle<M>,
    pattern: Pattern,
    sink: SpanMut<'_>,
) -> Result<Envelope> {
    if pattern.label.source != PeerId::NONE.0
        && let Some(mut engine) = worker.step_in()
        && let Some(completion) = engine.receive_short(&pattern, sink, || worker.quick_looks())
    {
        return Ok(Envelope::of(completion));
    }
    recv_any::<M>(worker, pattern, sink)
}

#[inline(never)]
fn recv_any<M: Mode>(worker: &Handle<M>, pattern: Pattern, sink: SpanMut<'_>) -> Result<Envelope> {
    if pattern.label.source != PeerId::NONE.0
        && let Some(completion) = worker.enter()?.receive_directly(&pattern, sink)
    {
        return Ok(Envelope::of(completion));
    }
    lend::borrowed::<M, true>(worker, sink, |engine, sink| engine.receive(pattern, sink).map(Some))
        .map(Envelope::of)
}

#[inline]
pub(crate) fn start_recv<M: Mode, B: Owned + Sink>(
    worker: &Handle<M>,
    pattern: Pattern,
    buffer: B,
) -> Request<Received<B>, M> {
    lend::sink(worker, buffer, |engine, sink| engine.receive(pattern, sink).map(Some))
}

pub(crate) fn probe<M: Mode>(worker: &Handle<M>, pattern: Pattern) -> Result<Option<Envelope>> {
    let mut engine = worker.enter()?;
    engine.poll();
    engine.probe(&pattern).map(|found| found.map(Envelope::of))
}

/// An active message. Its handler may take the payload at once, or keep the message and do so later.
///
/// Until then a short payload counts against the sender's credit, and a long one stays with the
/// sender. Dropping the message discards the payload.
pub struct Message<M: Mode = Local> {
    worker: Handle<M>,
    /// `None` once the payload is being received.
    number: Option<u32>,
    envelope: Envelope,
    header: Vec<u8>,
}

impl<M: Mode> Message<M> {
    /// Returns the handler's id too.
    pub(crate) fn claim(worker: &Handle<M>, number: u32) -> Result<(u16, Self)> {
        let (completion, header) = worker.enter()?.claim(number);
        let envelope = Envelope::of(completion);
        Ok((
            envelope.tag as u16,
            Self { worker: worker.clone(), number: Some(number), envelope, header },
        ))
    }

    /// The header that it was sent with.
    pub fn header(&self) -> &[u8] {
        &self.header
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

    /// Receives the payload into the start of `buffer`.
    pub fn recv(self, buffer: &mut (impl Sink + ?Sized)) -> Result<Envelope> {
        let (worker, number) = self.into_parts();
        lend::borrowed::<M, true>(&worker, buffer.span_mut(), |engine, sink| {
            Ok(Some(engine.receive_claimed(number, sink)))
        })
        .map(Envelope::of)
    }

    /// Starts a [`recv`](Self::recv).
    pub fn start_recv<B: Owned + Sink>(self, buffer: B) -> Request<Received<B>, M> {
        let (worker, number) = self.into_parts();
        lend::sink(&worker, buffer, |engine, sink| Ok(Some(engine.receive_claimed(number, sink))))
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

    fn into_parts(mut self) -> (Handle<M>, u32) {
        (self.worker.clone(), self.number.take().expect("only this and dropping take the number"))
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
