//! Taking pieces out of links, and sending each frame to the part that handles it.

use super::Engine;
use super::inbox::{Eager, Inbox};
use super::peer::PeerId;
use super::peer::payload::{Payload, Target};
use super::peer::turn::TURN;
use crate::error::Result;
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind, MOST_AWAITED, MOST_OFFERS, MOST_READABLE, WHOLE, flag};
use crate::protocol::violation;
use crate::sys::Interest;
use crate::transport::link::Ready;

impl Engine {
    /// False if the peer need not be polled any longer.
    #[inline(always)]
    pub(super) fn poll_hot(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.live(id) else { return false };
        let is_polled = peer.link.is_polled();
        if is_polled && !peer.link.has_piece() {
            return true;
        }
        let taken = self.take_pieces(id, self.operations.news);
        let stays =
            taken.map_err(|error| self.take_down(id, error)).is_ok_and(|more| more || is_polled);
        if !stays && let Some(peer) = self.peers.live(id) {
            peer.is_hot = false;
        }
        stays
    }

    /// False if the piece was left for later.
    #[inline(always)]
    pub(super) fn take_piece(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        may_leave: bool,
    ) -> Result<bool> {
        let peer = &mut self.peers[id];
        peer.liveness.heard = (true, true);
        let is_traffic = peer.payload.left > 0 || !header.is(Kind::Ping);
        self.is_busy |= is_traffic;
        peer.liveness.activity += u64::from(is_traffic);
        if peer.payload.left > 0 {
            return self.continue_payload(id, bytes).map(|()| true);
        }
        if bytes.len() != header.len() && (bytes.len() > header.len() || header.len() <= WHOLE) {
            return Err(violation("a frame whose piece does not fit its length"));
        }
        if !header.is(Kind::Eager) {
            return self.on_frame(id, header, bytes).map(|()| true);
        }
        match self.inbox.on_eager(
            id,
            header,
            bytes,
            may_leave,
            &mut self.peers,
            &mut self.operations,
        )? {
            Eager::Taken => Ok(true),
            Eager::Left => Ok(false),
            Eager::Partial(target) => self.begin_payload(id, header, target, bytes).map(|()| true),
        }
    }

    fn on_frame(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let Self { peers, operations, inbox, .. } = self;
        let (peer, io) = (&mut peers.slab[id.index()], &mut peers.io);
        let kind = header.kind().ok_or_else(|| violation("a frame of an unknown kind"))?;
        if header.len() > WHOLE && !matches!(kind, Kind::Put | Kind::Body | Kind::Data) {
            return Err(violation(format_args!("a {kind:?} frame of {} bytes", header.len())));
        }
        let most_owed = 4 * (MOST_AWAITED + MOST_OFFERS + MOST_READABLE)
            + 2 * (peer.exports.len() + inbox.receives.len());
        if peer.control.replies() + peer.bulk.answers() > most_owed {
            return Err(violation("it asks without reading the answers"));
        }
        let (amount, mut target) = (usize::try_from(header.a).unwrap_or(usize::MAX), None);
        match kind {
            Kind::Eager | Kind::Ping => {}
            Kind::Offer => inbox.on_offer(id, header, bytes, peers, operations)?,
            Kind::Accept => peer.on_accept(header, operations, io)?,
            Kind::Body => target = Some(peer.on_body(header, operations)?),
            Kind::Readable => peer.on_readable(
                header,
                bytes,
                |number| inbox.describe(number).value as usize,
                operations,
            )?,
            Kind::Read => peer.on_read(header, io)?,
            Kind::Withdraw => inbox.on_withdraw(id, header.a as u32, peers),
            Kind::Want => {
                let credit = peer.offers.window.answer(amount, &mut inbox.budget);
                if !peer.offers.window.covers(amount) {
                    inbox.warn_if_full(peers);
                }
                peers.send_credit(id, credit, flag::ANSWER);
            }
            Kind::Credit => peer.outbox.credit.receive(amount, header.flags() & flag::ANSWER != 0),
            Kind::Return => peer.offers.window.take_back(amount, &mut inbox.budget)?,
            Kind::Holding => inbox.on_holding(id, header.a != 0, peers),
            Kind::Seek => peer.on_seek(header)?,
            Kind::Matched => peer.on_matched(header, operations)?,
            Kind::Unanswered => Inbox::on_unanswered(id, header, peers, operations),
            Kind::Put => target = peer.serve_put(header, bytes)?,
            Kind::Get => peer.serve_get(header)?,
            Kind::Data => target = Some(peer.on_data(header, operations)?),
            Kind::Atomic => peer.serve_atomic(header, bytes)?,
            Kind::Signal | Kind::Notify => {
                let word = peer.serve_signal(header, &self.mailbox)?;
                word.into_iter().for_each(|word| self.watches.check_word(word, operations));
            }
            Kind::Flush => peer.serve_flush(header),
            Kind::Unpack => peer.serve_unpack(header, bytes, &self.resources, &self.mailbox)?,
            Kind::Reply => peer
                .on_reply(header, bytes, operations)?
                .into_iter()
                .for_each(|unwanted| self.dispose(unwanted)),
            Kind::Refused => peer.on_refused(header, bytes),
            Kind::Release => peer.exports.on_release(header)?,
            Kind::Retired => peer.on_retired(header),
            Kind::Close => self.on_close(id),
        }
        if let Some(target) = target {
            return self.begin_payload(id, header, target, bytes);
        }
        self.wake_if_waiting(id);
        Ok(())
    }

    #[inline(always)]
    fn wake_if_waiting(&mut self, id: PeerId) {
        if self.peers[id].is_waiting() {
            self.peers.mark_dirty(id);
        }
    }

    /// Sends a frame's payload, of which `bytes` have come, to `target`.
    fn begin_payload(
        &mut self,
        id: PeerId,
        header: Header,
        target: Target,
        bytes: Span<'_>,
    ) -> Result<()> {
        self.peers[id].payload = Payload::new(header, target);
        self.continue_payload(id, bytes)
    }

    fn continue_payload(&mut self, id: PeerId, bytes: Span<'_>) -> Result<()> {
        self.peers[id].payload.take(bytes, &self.stores, &mut self.operations)?;
        self.end_payload_if_whole(id);
        Ok(())
    }

    fn end_payload_if_whole(&mut self, id: PeerId) {
        if self.peers[id].payload.left == 0 {
            if let Some(message) = self.peers[id].end_payload(&mut self.operations) {
                self.inbox.file(message, &mut self.peers, &mut self.operations);
            }
            self.wake_if_waiting(id);
        }
    }

    pub(super) fn on_socket(&mut self, id: PeerId, events: Interest) {
        if let Err(error) = self.read_socket(id, events) {
            self.lose(id, error);
        }
    }

    pub(super) fn read_socket(&mut self, id: PeerId, events: Interest) -> Result<()> {
        let Some((peer, io)) = self.peers.with_io(id) else { return Ok(()) };
        match peer.link.on_ready(io, events)? {
            Ready::Nothing => {}
            Ready::Pieces => self.peers.heat(id),
            Ready::News => self.on_link_news(id),
            Ready::Bytes if self.read_stream(id)? => self.peers.heat(id),
            Ready::Bytes => {}
            Ready::Goodbye => self.on_goodbye(id),
        }
        Ok(())
    }

    /// Gives a link a turn, and takes any pieces that it has.
    pub(super) fn on_link_news(&mut self, id: PeerId) {
        self.peers.mark_dirty(id);
        if self.peers.live(id).is_some_and(|peer| peer.link.has_piece()) {
            self.peers.heat(id);
        }
    }

    /// Reads a turn's worth of a stream, and handles what came. True if pieces are left in its buffer.
    fn read_stream(&mut self, id: PeerId) -> Result<bool> {
        let (news, mut taken) = (self.operations.news, 0);
        // The buffer must have room.
        let mut more = self.peers[id].is_hot && self.take_pieces(id, news)?;
        while !more && taken < TURN {
            let peer = &mut self.peers.slab[id.index()];
            let Some(straight) = peer.read(&mut self.operations, &mut self.peers.io)? else {
                break;
            };
            if straight > 0 {
                (self.is_busy, peer.liveness.activity) = (true, peer.liveness.activity + 1);
                self.end_payload_if_whole(id);
            }
            taken += straight.max(TURN / 16);
            more = self.take_pieces(id, news)?;
            // Between frames, another read would most often find nothing.
            if self.peers[id].payload.left == 0 {
                break;
            }
        }
        Ok(more)
    }

    /// Gives links their completions.
    pub(super) fn poll_adapters(&mut self) {
        self.peers.io.fabric.poll();
        while let Some(completion) = self.peers.io.fabric.next_completion() {
            let Some(peer) = self.peers.slab.get_mut(completion.link()) else { continue };
            let (id, outcome) = (peer.id, peer.link.complete(&mut self.peers.io, completion));
            self.is_busy = true;
            match outcome {
                Err(error) => _ = self.take_down(id, error),
                Ok(wants_turn) if wants_turn || peer.is_waiting() => self.on_link_news(id),
                Ok(_) if !peer.is_hot && peer.link.has_piece() => self.peers.heat(id),
                Ok(_) => {}
            }
        }
        if self.peers.io.fabric.take_change() {
            self.peers.live_ids().into_iter().for_each(|id| self.review_link(id));
        }
    }

    pub(super) fn review_link(&mut self, id: PeerId) {
        match self.peers.with_io(id).map(|(peer, io)| peer.link.review(io)) {
            Some(Err(error)) => _ = self.lose(id, error),
            _ => self.on_link_news(id),
        }
    }
}
