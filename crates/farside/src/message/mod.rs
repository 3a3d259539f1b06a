//! Tags, and what receiving a message gives.

mod call;
mod claimed;
mod discard;
mod list;

pub use call::{Answered, Responder};
pub use claimed::Message;
pub use discard::Discard;

use crate::engine::operations::{Completion, Takes};
use crate::engine::peer::{EndpointId, PeerId};
use crate::error::{Failed, Result};
use crate::lend;
use crate::memory::local::{Movable, Sink};
use crate::memory::shared::SpanMut;
use crate::protocol::matching::{Label, Pattern, USER_SPACE};
use crate::request::Request;
use crate::request::sealed::Finish;
use crate::worker::{Handle, Mode};

/// Which messages a receive takes. A plain `u64` stands for exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    value: u64,
    mask: u64,
    takes: Takes,
}

impl Tag {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that agree with `value` in the bits that are set in `mask`.
    pub const fn masked(value: u64, mask: u64) -> Self {
        Self { value, mask, takes: Takes::Whole }
    }

    /// Has a receive take as much of a message as fits its buffer, and succeed. The rest is dropped, and
    /// [`Envelope::len`] is still the whole length.
    pub const fn truncating(self) -> Self {
        Self { takes: Takes::Prefix, ..self }
    }

    #[inline(always)]
    pub(crate) fn pattern(self, space: u32, source: PeerId) -> Pattern {
        Pattern::new(Label { tag: self.value, source: source.0, space }, self.mask)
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
    /// The number that [`send_with`](crate::Endpoint::send_with) gave it.
    pub immediate: Option<u64>,
}

impl Envelope {
    #[inline(always)]
    pub(crate) fn of(completion: Completion) -> Self {
        Self {
            source: EndpointId(completion.source),
            tag: completion.tag,
            len: completion.value as usize,
            immediate: completion.immediate,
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

impl<M: Mode, B: Send + 'static> Finish<M> for Received<B> {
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

/// As [`recv`], but it first looks for a very short message in the peer's ring.
#[inline(always)]
pub(crate) fn recv_polling<M: Mode>(
    worker: &Handle<M>,
    tag: Tag,
    source: PeerId,
    sink: SpanMut<'_>,
) -> Result<Envelope> {
    if let Some(mut engine) = worker.step_in()
        && let Some(completion) =
            engine.receive_short(&tag.pattern(USER_SPACE, source), sink, || worker.quick_looks())
    {
        return Ok(Envelope::of(completion));
    }
    recv::<M>(worker, tag, source, sink)
}

#[inline(never)]
pub(crate) fn recv<M: Mode>(
    worker: &Handle<M>,
    tag: Tag,
    source: PeerId,
    sink: SpanMut<'_>,
) -> Result<Envelope> {
    let (pattern, takes) = (tag.pattern(USER_SPACE, source), tag.takes);
    if pattern.label.source != PeerId::NONE.0
        && let Some(completion) = worker.enter()?.receive_directly(&pattern, sink)
    {
        return Ok(Envelope::of(completion));
    }
    lend::borrowed::<M, true>(
        worker,
        sink,
        #[inline(always)]
        |engine, sink| engine.receive_as(pattern, takes, sink).map(Some),
    )
    .map(Envelope::of)
}

#[inline(always)]
pub(crate) fn start_recv<M: Mode, B: Movable + Sink>(
    worker: &Handle<M>,
    tag: Tag,
    space: u32,
    source: PeerId,
    buffer: B,
) -> Request<Received<B>, M> {
    lend::sink(
        worker,
        buffer,
        #[inline(always)]
        |engine, sink| engine.receive_as(tag.pattern(space, source), tag.takes, sink).map(Some),
    )
}

pub(crate) fn probe<M: Mode>(worker: &Handle<M>, pattern: Pattern) -> Result<Option<Envelope>> {
    let mut engine = worker.enter()?;
    engine.poll();
    engine.probe(pattern).map(|found| found.map(Envelope::of))
}
