//! Taking pieces out of links, and sending each frame to the step that handles it.

use std::mem::take;
use std::sync::Arc;

use super::operations::{OperationId, Operations};
use super::peer::PeerId;
use super::receive::Waiting;
use super::{Engine, Peers, token};
use crate::Result;
use crate::memory::bulk;
use crate::memory::grant::Grant;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{Header, Kind, MOST_AWAITED, MOST_OFFERS, Refusal, WHOLE, flag};
use crate::protocol::violation;
use crate::sys::Interest;
use crate::transport::verbs::{Event, Filled};
use crate::transport::{Link, Piece};

/// Pieces taken from one link before the others get their turn.
const TURN: usize = 256;
/// A payload of this length would not stay in the caches, so it is written around them.
const HUGE: usize = 8 << 20;

/// The payload that is arriving.
#[derive(Default)]
pub(super) struct Inbound {
    pub(super) left: usize,
    is_huge: bool,
    target: Target,
}

#[derive(Default)]
pub(super) enum Target {
    #[default]
    Nowhere,
    /// From this offset on.
    Put(Arc<Grant>, usize),
    /// The rest of a part of the operation's buffer.
    Operation(OperationId, SpanMut<'static>),
    Message(Waiting),
}

impl Inbound {
    /// Lets `fill` write the start of what is left, if that has a place in memory now. `fill`
    /// returns how many bytes it wrote or dropped.
    fn fill<T>(
        &mut self,
        operations: &mut Operations,
        mut fill: impl FnMut(SpanMut<'_>) -> (usize, T),
    ) -> T {
        let filled = match &self.target {
            Target::Put(grant, offset) => {
                grant.with(|span| fill(span.skip(*offset).first(self.left)))
            }
            Target::Operation(operation, rest) => {
                operations.pending(*operation).map(|_| fill(rest.first(self.left)))
            }
            Target::Nowhere | Target::Message(_) => None,
        };
        let (count, result) = filled.unwrap_or_else(|| fill(Span::EMPTY));
        match &mut self.target {
            Target::Put(_, offset) => *offset += count,
            Target::Operation(_, rest) => *rest = rest.skip(count),
            Target::Nowhere | Target::Message(_) => {}
        }
        self.left -= count;
        result
    }

    /// The message that was arriving, if nobody had asked for it.
    pub(super) fn abandon(&mut self) -> Option<Waiting> {
        if let Target::Message(message) = take(self).target { Some(message) } else { None }
    }
}

impl Engine {
    /// False if the peer need not be polled any longer.
    #[inline(always)]
    pub(super) fn poll_hot(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.live(id) else { return false };
        let is_ring = match &peer.link {
            Link::Shm(link) if !link.has_piece() => return true,
            link => matches!(link, Link::Shm(_)),
        };
        let stays = self
            .take_pieces(id, self.operations.news)
            .map_err(|error| self.take_down(id, error))
            .is_ok_and(|more| more || is_ring);
        if !stays && let Some(peer) = self.peers.live(id) {
            peer.hot = false;
        }
        stays
    }

    /// Handles pieces that a ring or stream holds. True if some are left. `news` is the count
    /// when the caller began.
    pub(super) fn take_pieces(&mut self, id: PeerId, news: u64) -> Result<bool> {
        for _ in 0..TURN {
            let peer = &self.peers[id.index()];
            let starts_frame = peer.inbound.left == 0;
            let Some(Piece { header, bytes }) = peer.link.peek(peer.inbound.left)? else {
                return Ok(false);
            };
            // SAFETY: the bytes stay put until the link is read, consumed or dropped. Handlers only
            // queue and return errors, and none keeps the span.
            let bytes = unsafe { bytes.extend() };
            // Once there is news, a message that nobody awaits is better left where it is: its
            // receive is probably about to be posted.
            if !self.take_piece(id, header, bytes, self.operations.news != news)? {
                break;
            }
            self.peers[id.index()].link.consume(bytes.len(), starts_frame);
        }
        Ok(true)
    }

    /// False if the piece was left for later.
    #[inline(always)]
    fn take_piece(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        may_leave: bool,
    ) -> Result<bool> {
        let peer = &mut self.peers[id.index()];
        peer.liveness.heard = (true, true);
        self.busy |= peer.inbound.left > 0 || !header.is(Kind::Ping);
        peer.liveness.activity += 1;
        if peer.inbound.left > 0 {
            return self.continue_payload(id, bytes).map(|()| true);
        }
        if bytes.len() != header.len() && (bytes.len() > header.len() || header.len() <= WHOLE) {
            return Err(violation("a frame whose piece does not fit its length"));
        }
        if header.is(Kind::Eager) {
            return self.on_eager(id, header, bytes, may_leave);
        }
        self.on_frame(id, header, bytes).map(|()| true)
    }

    fn on_frame(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let peer = &mut self.peers[id.index()];
        let kind = header.kind().ok_or_else(|| violation("a frame of an unknown kind"))?;
        if header.len() > WHOLE && !matches!(kind, Kind::Put | Kind::Data | Kind::Reply) {
            return Err(violation(format_args!("a {kind:?} frame of {} bytes", header.len())));
        }
        if peer.replies.len() > 4 * (MOST_AWAITED + MOST_OFFERS) + peer.holds.len() {
            return Err(violation("it asks without reading the answers"));
        }
        let amount = usize::try_from(header.a).unwrap_or(usize::MAX);
        match kind {
            Kind::Eager => _ = self.on_eager(id, header, bytes, false)?,
            Kind::Offer => self.on_offer(id, header, bytes)?,
            Kind::Accept => self.on_accept(id, header)?,
            Kind::Data => self.on_data(id, header, bytes)?,
            Kind::Withdraw => self.on_withdraw(id, header.a as u32),
            Kind::Want => {
                let credit = peer.window.answer(amount, &mut self.budget);
                self.send_credit(id, credit, flag::ANSWER);
            }
            Kind::Credit => peer.credit.receive(amount, header.flags() & flag::ANSWER != 0),
            Kind::Return => peer.window.take_back(amount, &mut self.budget)?,
            Kind::Put => self.serve_put(id, header, bytes)?,
            Kind::Get => self.serve_get(id, header)?,
            Kind::Atomic => self.serve_atomic(id, header, bytes)?,
            Kind::Signal | Kind::Notify => self.serve_signal(id, header)?,
            Kind::Flush => self.serve_flush(id),
            Kind::Unpack => self.serve_unpack(id, bytes),
            Kind::Reply => self.on_reply(id, header, bytes)?,
            Kind::Refused => {
                let refusal = Refusal::from_code(header.flags()).unwrap_or(Refusal::Failed);
                let error = refusal.to_error(header.a, &bytes.to_vec());
                peer.refusal.get_or_insert(
                    error.context(format_args!("{} refused an operation", peer.info)),
                );
            }
            Kind::Release => {
                _ = peer.holds.try_remove(amount).ok_or_else(|| violation("an unknown handle"))?
            }
            Kind::Retired => self.end_key(id, header.a),
            Kind::Ping => peer.liveness.activity -= 1,
            Kind::Close => self.on_close(id),
        }
        // The frame may be what queued work, or a close, was waiting for.
        if !self.peers[id.index()].clear {
            self.mark_dirty(id);
        }
        Ok(())
    }

    /// Sends a payload of `len` bytes, of which `bytes` have come, to `target`.
    pub(super) fn begin_payload(
        &mut self,
        id: PeerId,
        len: usize,
        target: Target,
        bytes: Span<'_>,
    ) -> Result<()> {
        let is_huge = len >= HUGE;
        self.peers[id.index()].inbound = Inbound { left: len, is_huge, target };
        self.continue_payload(id, bytes)
    }

    fn continue_payload(&mut self, id: PeerId, bytes: Span<'_>) -> Result<()> {
        let inbound = &mut self.peers[id.index()].inbound;
        if bytes.len() > inbound.left {
            return Err(violation("a piece beyond its frame's end"));
        }
        if let Target::Message(message) = &mut inbound.target {
            message.append(bytes);
        }
        let is_huge = inbound.is_huge;
        let copy = |place: SpanMut<'_>| {
            if is_huge { bulk::stream(place, bytes) } else { place.copy_from(bytes) }
        };
        inbound.fill(&mut self.operations, |place| (bytes.len(), copy(place)));
        self.end_payload_if_whole(id);
        Ok(())
    }

    fn end_payload_if_whole(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.index()];
        if peer.inbound.left > 0 {
            return;
        }
        match take(&mut peer.inbound.target) {
            Target::Put(grant, _) if !grant.is_live() => self.refuse(id, Refusal::Stale, 0, ""),
            Target::Put(..) | Target::Nowhere => {}
            Target::Operation(operation, _) => self.operations.finish_part(operation),
            Target::Message(message) => self.file(message),
        }
        if !self.peers[id.index()].clear {
            self.mark_dirty(id);
        }
    }

    pub(super) fn on_socket(&mut self, id: PeerId, events: Interest) {
        let Some(peer) = self.peers.live(id) else { return };
        peer.liveness.heard.0 |= events.contains(Interest::IN);
        let result = match &mut peer.link {
            Link::Tcp(link) => {
                if events.contains(Interest::OUT) {
                    self.mailbox.descriptors.change(
                        link.socket(),
                        token::PEER + id.0,
                        Interest::IN,
                    );
                }
                if events == Interest::OUT { Ok(false) } else { self.read_stream(id) }
            }
            Link::Shm(link) => link.read_socket(),
            Link::Verbs(link) => match link.read_socket(
                &mut self.fabric,
                id.0,
                &self.mailbox.descriptors,
                token::ADAPTER,
            ) {
                Ok(true) => return self.on_goodbye(id),
                result => result.inspect(|_| self.mark_dirty(id)),
            },
            Link::Down => return,
        };
        match result {
            Ok(true) => self.heat(id),
            Ok(false) => {}
            Err(error) => _ = self.lose(id, error),
        }
    }

    /// Reads a stream, and handles what came. True if pieces are left in its buffer.
    pub(super) fn read_stream(&mut self, id: PeerId) -> Result<bool> {
        let news = self.operations.news;
        // The buffer must have room.
        let mut more = self.peers[id.index()].hot && self.take_pieces(id, news)?;
        for _ in 0..16 {
            let peer = &mut self.peers[id.index()];
            let (Link::Tcp(link), false) = (&mut peer.link, more) else { break };
            let read = peer.inbound.fill(&mut self.operations, |place| match link.read(place) {
                Ok(Some(count)) => (count, Ok(Some(count))),
                other => (0, other),
            });
            let Some(straight) = read? else { break };
            peer.liveness.heard.0 = true;
            if straight > 0 {
                (self.busy, peer.liveness.activity) = (true, peer.liveness.activity + 1);
                self.end_payload_if_whole(id);
            }
            self.note_speaker(id);
            more = self.take_pieces(id, news)?;
            // Between frames, another read would most often find nothing.
            if self.peers[id.index()].inbound.left == 0 {
                break;
            }
        }
        Ok(more)
    }

    pub(super) fn poll_adapters(&mut self) {
        let news = self.operations.news;
        self.fabric.poll();
        while let Some((owner, event)) = self.fabric.next_event() {
            let id = PeerId(owner);
            self.busy = true;
            let result = match event {
                Event::Received(buffer) => {
                    let taken = self.take_buffer(id, &buffer, self.operations.news != news);
                    if matches!(taken, Ok(false)) {
                        self.fabric.leave(owner, buffer);
                        break;
                    }
                    self.fabric.repost(buffer);
                    taken.map(drop)
                }
                Event::Completed(number) => {
                    self.on_completion(id, number);
                    Ok(())
                }
                Event::Failed(error) => Err(error),
            };
            if let Err(error) = result {
                self.take_down(id, error);
            }
        }
        // Links share their staging buffers and completion queue, so one may have made room for another.
        while let Some(owner) = self.fabric.next_unblocked() {
            self.mark_dirty(PeerId(owner));
        }
    }

    /// False if the piece was left for later.
    fn take_buffer(&mut self, id: PeerId, buffer: &Filled, may_leave: bool) -> Result<bool> {
        let Some(left) = self.peers.live(id).map(|peer| peer.inbound.left) else { return Ok(true) };
        // SAFETY: the adapter does not write the buffer until it is reposted, and no handler keeps the span.
        let bytes = unsafe { self.fabric.bytes(buffer).extend() };
        let piece =
            Piece::parse(bytes, left).ok_or_else(|| violation("a frame without a header"))?;
        self.take_piece(id, piece.header, piece.bytes, may_leave)
    }

    fn on_completion(&mut self, id: PeerId, number: u64) {
        let Some(peer) = self.peers.live(id) else { return };
        if let Link::Verbs(link) = &mut peer.link {
            link.complete(&mut self.fabric, number, |id, value| {
                if let Some(operation) = self.operations.pending(id) {
                    (operation.pins, operation.value) =
                        (operation.pins - 1, value.unwrap_or(operation.value));
                }
                self.operations.finish_part(id);
            });
        }
        peer.liveness.activity += 1;
        if !peer.clear {
            self.mark_dirty(id);
        }
    }
}
