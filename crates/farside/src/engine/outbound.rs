//! Getting work into a link: at once if there is room, and otherwise through a peer's queues.

use std::mem::replace;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::operations::{OperationId, Operations};
use super::peer::{Peer, PeerId};
use super::{Engine, Peers, token};
use crate::memory::grant::Grant;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{Header, Kind, MOST_AWAITED, Offer, Refusal};
use crate::transport::shm::MOST_DESCRIPTORS;
use crate::transport::verbs::{Fabric, Native};
use crate::transport::{Link, Sent};
use crate::{Error, ErrorKind, Result};

/// After this many fences, a stream of sends is worth the ticks that make them needless.
const FENCED_SENDS: u32 = 8;

/// One part of an operation's operation.
pub(super) struct Work {
    pub(super) operation: OperationId,
    pub(super) job: Job,
}

pub(super) enum Job {
    Frame(Header, Payload, Sent),
    Native(Native),
    /// Holds later work back until the adapter's reads and atomics are done, which it could overtake.
    Drain,
}

pub(super) enum Payload {
    /// Part of the operation's buffer.
    Local(Span<'static>),
    Word([u8; 8]),
    Offer(Offer),
    Bytes(Vec<u8>),
    /// The answer to a get, from this offset.
    Served(Arc<Grant>, usize),
    /// No payload, but a place in the operation's buffer for the reply's.
    Reply(SpanMut<'static>),
}

impl Job {
    pub(super) fn bare(header: Header) -> Self {
        Self::Frame(header, Payload::Local(Span::EMPTY), None)
    }

    pub(super) fn bytes(header: Header, bytes: Vec<u8>) -> Self {
        Self::Frame(header.carrying(bytes.len()), Payload::Bytes(bytes), None)
    }

    /// `prefix` is an active message's header.
    pub(super) fn offer(header: Header, offer: Offer, prefix: &[u8]) -> Self {
        match prefix {
            [] => Self::Frame(header.carrying(size_of::<Offer>()), Payload::Offer(offer), None),
            _ => Self::bytes(header, [offer.as_bytes(), prefix].concat()),
        }
    }

    pub(super) fn local(header: Header, data: Span<'static>) -> Self {
        Self::Frame(header.carrying(data.len()), Payload::Local(data), None)
    }
}

/// A request that has been sent, and whose reply has not come.
pub(super) struct Awaited {
    pub(super) operation: OperationId,
    pub(super) request: Header,
    pub(super) sink: SpanMut<'static>,
}

/// Why a job is not finished.
enum Stuck {
    /// The link has no room.
    Full,
    /// It waits for a reply or completion, which will mark the peer dirty.
    Waiting,
}

impl Engine {
    /// Queues a frame that answers the peer, or that must not wait behind our requests.
    pub(super) fn reply(&mut self, id: PeerId, job: Job) {
        self.reply_for(id, OperationId::NONE, job);
    }

    pub(super) fn reply_for(&mut self, id: PeerId, operation: OperationId, job: Job) {
        let Some(peer) = self.peers.live(id) else { return };
        if peer.closing.as_ref().is_none_or(|closing| !closing.sent) {
            peer.replies.push_back(Work { operation, job });
            self.mark_dirty(id);
        }
    }

    /// Queues one more part of an operation's operation.
    pub(super) fn request(&mut self, id: PeerId, operation: OperationId, job: Job) {
        if let Job::Native(native) = &job {
            self.pin_ahead(id, native.local());
        }
        let Some(peer) = self.peers.live(id) else { return };
        if let Some(operation) = self.operations.pending(operation) {
            operation.parts += 1;
        }
        peer.requests.push_back(Work { operation, job });
        peer.clear = false;
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, id: PeerId) {
        let Some(peer) = self.peers.live(id) else { return };
        peer.clear &= peer.replies.is_empty();
        if !replace(&mut peer.dirty, true) {
            self.dirty.push(id);
            self.disarm();
        }
    }

    /// Sends on their way the frames that an operation has put into the link.
    #[inline(always)]
    pub(super) fn end_operation(&mut self, id: PeerId) -> Result<()> {
        let peer = &mut self.peers[id.index()];
        match &peer.link {
            Link::Shm(link) if peer.unconfirmed => {
                link.alert();
                Ok(())
            }
            _ => self.kick(id),
        }
    }

    #[inline(never)]
    fn kick(&mut self, id: PeerId) -> Result<()> {
        let peer = &mut self.peers[id.index()];
        let drained = match &mut peer.link {
            Link::Shm(link) if self.rest.armed && self.rest.fenced_sends < FENCED_SENDS => {
                self.rest.fenced_sends += 1;
                link.confirm();
                Ok(true)
            }
            Link::Shm(link) => {
                link.alert();
                if !replace(&mut peer.unconfirmed, true) {
                    self.unconfirmed.push(id);
                }
                self.disarm();
                return Ok(());
            }
            Link::Down => return peer.check(),
            Link::Tcp(link) if self.gathering == 0 => {
                link.end_operation(self.waits, &mut peer.tally)
            }
            Link::Verbs(link) if self.gathering == 0 => link.post().map(|()| true),
            Link::Tcp(_) | Link::Verbs(_) => {
                // The gathering's end sends it, so no tick need come sooner.
                self.mark_dirty(id);
                return Ok(());
            }
        };
        match drained {
            Ok(true) => {}
            Ok(false) if peer.dirty => {}
            Ok(false) => {
                self.mailbox.hurry();
                self.mark_dirty(id);
            }
            Err(error) => return Err(self.lose(id, error)),
        }
        Ok(())
    }

    /// Starts what an operation has queued, and gives up the part that its operation began with.
    pub(super) fn launch(&mut self, id: PeerId, operation: OperationId) -> OperationId {
        if self.pump(id) {
            self.mark_dirty(id);
        }
        if self.peers.live(id).is_some() {
            // A failure ends the operation, which reports it.
            _ = self.end_operation(id);
        }
        self.operations.finish_part(operation);
        operation
    }

    /// While a gathering lasts, operations only fill their links.
    pub(crate) fn begin_gathering(&mut self) {
        self.gathering += 1;
    }

    pub(crate) fn end_gathering(&mut self) {
        self.gathering -= 1;
        self.pump_all();
        if !self.dirty.is_empty() {
            self.mailbox.hurry();
        }
    }

    /// Sends all that can go, of every peer.
    pub(super) fn pump_all(&mut self) {
        let mut position = 0;
        while let Some(&id) = self.dirty.get(position) {
            let full = self.pump(id) | self.flush_link(id);
            if full || self.advance_close(id) {
                position += usize::from(full);
                continue;
            }
            self.dirty.swap_remove(position);
            if let Some(peer) = self.peers.live(id) {
                peer.dirty = false;
            }
        }
    }

    /// True if the link still holds bytes that it could not send.
    fn flush_link(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.live(id) else { return false };
        let drained = match &mut peer.link {
            Link::Tcp(link) => link.flush(&mut peer.tally),
            Link::Verbs(link) => link.post().map(|()| true),
            _ => self.end_operation(id).map(|()| true),
        };
        !drained.map_err(|error| self.lose(id, error)).unwrap_or(true)
    }

    /// Moves a peer's queues into its link. True if that ran out of room.
    fn pump(&mut self, id: PeerId) -> bool {
        self.release_held(id);
        let Some(peer) = self.peers.live(id) else { return false };
        let activity = peer.liveness.activity;
        let open = match &mut peer.link {
            Link::Verbs(link)
                if peer.current.is_some()
                    || !peer.replies.is_empty()
                    || !peer.requests.is_empty() =>
            {
                link.open(&mut self.fabric, id.0, &self.mailbox.descriptors, token::ADAPTER)
            }
            _ => Ok(()),
        };
        let stuck = open.and_then(|()| peer.pump(&mut self.operations, &mut self.fabric));
        peer.clear = peer.error.is_none() && !peer.has_backlog() && peer.held.is_empty();
        self.busy |= peer.liveness.activity != activity;
        matches!(stuck.map_err(|error| self.lose(id, error)), Ok(Some(Stuck::Full)))
    }
}

impl Peer {
    fn pump(&mut self, operations: &mut Operations, fabric: &mut Fabric) -> Result<Option<Stuck>> {
        loop {
            let is_request = self.current.is_none() && self.replies.is_empty();
            let next = self.current.take().or_else(|| self.replies.pop_front());
            let Some(mut work) = next.or_else(|| self.requests.pop_front()) else {
                return Ok(None);
            };
            if work.operation != OperationId::NONE && operations.pending(work.operation).is_none() {
                // The next flush must do what a cancelled one did not.
                self.unflushed |=
                    matches!(work.job, Job::Frame(header, ..) if header.is(Kind::Flush));
                continue;
            }
            let Some(stuck) = self.run(&mut work, operations, fabric)? else { continue };
            match work.job {
                Job::Frame(_, _, Some(_)) => self.current = Some(work),
                _ if is_request => self.requests.push_front(work),
                _ => self.replies.push_front(work),
            }
            return Ok(Some(stuck));
        }
    }

    fn run(
        &mut self,
        work: &mut Work,
        operations: &mut Operations,
        fabric: &mut Fabric,
    ) -> Result<Option<Stuck>> {
        if matches!(&work.job, Job::Frame(header, ..) if self.must_wait(header)) {
            return Ok(Some(Stuck::Waiting));
        }
        match (&mut work.job, &mut self.link) {
            (Job::Frame(header, payload, sent), link) => {
                let before = *sent;
                let mut send = |header, payload: Span<'_>| {
                    link.send(fabric, header, payload, sent, &mut self.tally)
                };
                let done = match payload {
                    Payload::Local(span) => send(*header, *span),
                    Payload::Word(word) => send(*header, Span::of(word)),
                    Payload::Offer(offer) => send(*header, Span::of(offer.as_bytes())),
                    Payload::Bytes(bytes) => send(*header, Span::of(bytes)),
                    Payload::Reply(_) => send(*header, Span::EMPTY),
                    Payload::Served(grant, offset) => {
                        match grant.with(|span| {
                            send(*header, span.readable().skip(*offset).first(header.len()))
                        }) {
                            Some(done) => done,
                            None if before.is_some() => Err(revoked_midway()),
                            None => {
                                work.job = Job::bare(
                                    Header::with(Kind::Reply, 0).flagged(Refusal::Stale as u8),
                                );
                                return self.run(work, operations, fabric);
                            }
                        }
                    }
                }?;
                self.liveness.activity +=
                    u64::from((done || *sent != before) && !header.is(Kind::Ping));
                if !done {
                    return Ok(Some(if matches!(link, Link::Verbs(_)) {
                        Stuck::Waiting
                    } else {
                        Stuck::Full
                    }));
                }
                if header.expects_reply() {
                    let sink = if let Payload::Reply(sink) = payload { *sink } else { Span::EMPTY };
                    self.awaited.push_back(Awaited {
                        operation: work.operation,
                        request: *header,
                        sink,
                    });
                    return Ok(None);
                }
            }
            (Job::Native(native), Link::Verbs(link)) => {
                let (done, in_flight) = link.issue(fabric, native, work.operation);
                if let Some(operation) = operations.pending(work.operation) {
                    (operation.parts, operation.pins) =
                        (operation.parts + in_flight, operation.pins + in_flight);
                }
                self.liveness.activity += u64::from(done || in_flight > 0);
                if !done {
                    return Ok(Some(Stuck::Waiting));
                }
            }
            (Job::Drain, Link::Verbs(link)) if link.is_reading() => {
                return Ok(Some(Stuck::Waiting));
            }
            (Job::Native(_) | Job::Drain, _) => {}
        }
        operations.finish_part(work.operation);
        Ok(None)
    }

    fn must_wait(&self, header: &Header) -> bool {
        let most = if header.is(Kind::Unpack) { MOST_DESCRIPTORS } else { MOST_AWAITED };
        // A peer that has closed answers nothing, and what is queued behind should still reach it.
        let answers = self.closing.as_ref().is_none_or(|closing| !closing.received);
        self.awaited.len() >= most && header.expects_reply() && answers
    }
}

#[cold]
fn revoked_midway() -> Error {
    Error::new(
        ErrorKind::StaleKey,
        "a grant ended while the peer was in the middle of a get from it",
    )
}
