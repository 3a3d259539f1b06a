//! Sending messages: whole if they are small and there is credit, and otherwise by an offer.

use super::operations::{OperationId, Purpose};
use super::outbound::{Job, Work};
use super::peer::{Peer, PeerId};
use super::{Engine, Peers, Started};
use crate::Result;
use crate::memory::shared::Span;
use crate::protocol::credit::{Short, cost};
use crate::protocol::frame::{Header, Kind, MOST_OFFERS, Offer, Refusal, flag};
use crate::protocol::violation;
use crate::transport::Link;

/// An active message's header and payload are joined by a copy up to this length.
const LONGEST_JOINED: usize = 16 << 10;

/// A message that has not left yet.
pub(super) struct Held {
    pub(super) operation: OperationId,
    tag: u64,
    space: u32,
    /// An active message's header.
    active: Option<Vec<u8>>,
    data: Span<'static>,
}

/// A message that has been announced.
pub(super) struct Offered {
    pub(super) operation: OperationId,
    data: Span<'static>,
}

impl Engine {
    /// Sends a message that fits a ring's cell, in a stream of such. False if it did nothing.
    #[inline(always)]
    pub(crate) fn send_short(&mut self, id: PeerId, space: u32, tag: u64, data: Span<'_>) -> bool {
        let peer = &mut self.peers[id.index()];
        let header = Header::new(Kind::Eager, [tag, space.into(), 0]).carrying(data.len());
        let may_go = peer.clear && peer.unconfirmed && peer.credit.covers(cost(data.len()));
        let Link::Shm(link) = &mut peer.link else { return false };
        if !(may_go && link.send_short(header, data)) {
            return false;
        }
        link.alert();
        peer.count_sent(data.len());
        true
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        id: PeerId,
        space: u32,
        tag: u64,
        data: Span<'static>,
    ) -> Started {
        if self.send_at_once(id, Header::new(Kind::Eager, [tag, space.into(), 0]), data) {
            return self.end_operation(id).map(|()| None);
        }
        self.hold(id, Held { operation: OperationId::NONE, tag, space, active: None, data })
    }

    pub(crate) fn send_active(
        &mut self,
        id: PeerId,
        handler: u16,
        header: &[u8],
        data: Span<'static>,
    ) -> Started {
        // Only the peer knows whether it has the handler.
        self.peers[id.index()].unflushed = true;
        if header.len() + data.len() <= LONGEST_JOINED {
            let mut joined = std::mem::take(&mut self.scratch);
            joined.clear();
            joined.extend_from_slice(header);
            data.append_to(&mut joined);
            let frame = Header::new(Kind::Eager, [handler.into(), 0, header.len() as u64])
                .flagged(flag::ACTIVE);
            let sent = self.send_at_once(id, frame, Span::of(&joined));
            self.scratch = joined;
            if sent {
                return self.end_operation(id).map(|()| None);
            }
        }
        self.hold(
            id,
            Held {
                operation: OperationId::NONE,
                tag: handler.into(),
                space: 0,
                active: Some(header.to_vec()),
                data,
            },
        )
    }

    #[inline(always)]
    fn send_at_once(&mut self, id: PeerId, header: Header, data: Span<'_>) -> bool {
        let peer = &mut self.peers[id.index()];
        let sent = peer.clear
            && peer.credit.covers(cost(data.len()))
            && peer.link.send_whole(&mut self.fabric, header.carrying(data.len()), data);
        if sent {
            peer.count_sent(data.len());
        }
        sent
    }

    #[inline(never)]
    fn hold(&mut self, id: PeerId, mut message: Held) -> Started {
        // The receiver reads such a message for itself.
        if message.data.len() > self.peers[id.index()].link.longest_eager()
            && message.data.registry().is_some_and(|registry| registry.is_readable)
        {
            self.pin_ahead(id, message.data);
        }
        let peer = &mut self.peers[id.index()];
        peer.check()?;
        let operation = self.operations.begin(id, Purpose::Plain);
        if let Some(operation) = self.operations.pending(operation) {
            operation.parts += 1;
        }
        peer.counters.messages_sent += 1;
        peer.counters.bytes_sent +=
            (message.active.as_ref().map_or(0, Vec::len) + message.data.len()) as u64;
        message.operation = operation;
        peer.held.push_back(message);
        Ok(Some(self.launch(id, operation)))
    }

    /// Queues the held messages that may go now. From then on they cannot simply be dropped.
    pub(super) fn release_held(&mut self, id: PeerId) {
        let Some(peer) = self.peers.live(id) else { return };
        while let Some(message) = peer.held.pop_front() {
            let Some(operation) = self.operations.pending(message.operation) else { continue };
            let prefix = message.active.as_deref().unwrap_or_default();
            let (flags, len) = (
                if message.active.is_some() { flag::ACTIVE } else { 0 },
                prefix.len() + message.data.len(),
            );
            let fields = |last: usize| [message.tag, message.space.into(), last as u64];
            let is_small =
                len <= if prefix.is_empty() { peer.link.longest_eager() } else { LONGEST_JOINED };
            let short = (is_small && !peer.credit.covers(cost(len)))
                .then(|| peer.credit.fall_short(cost(len)));
            let work = if is_small && short.is_none() {
                peer.credit.spend(cost(len));
                let header = Header::new(Kind::Eager, fields(prefix.len())).flagged(flags);
                let job = match prefix {
                    [] => Job::local(header, message.data),
                    _ => Job::bytes(header, [prefix, &message.data.to_vec()].concat()),
                };
                Work { operation: message.operation, job }
            } else if matches!(short, None | Some(Short::Announce))
                && peer.offers.len() < MOST_OFFERS
            {
                let Held { data, .. } = message;
                let number =
                    peer.offers.insert(Offered { operation: message.operation, data }) as u32;
                operation.extra().offer = Some(number);
                let exposed = if let Link::Verbs(link) = &peer.link {
                    link.expose(message.data)
                } else {
                    None
                };
                let (address, rkey) = exposed.unwrap_or_default();
                let offer = Offer { id: number.into(), rkey: rkey.into(), address: address.into() };
                let header = Header::new(Kind::Offer, fields(message.data.len())).flagged(flags);
                Work { operation: OperationId::NONE, job: Job::offer(header, offer, prefix) }
            } else {
                if short == Some(Short::Ask) {
                    let job = Job::bare(Header::with(Kind::Want, cost(len) as u64));
                    peer.replies.push_back(Work { operation: OperationId::NONE, job });
                }
                return peer.held.push_front(message);
            };
            operation.pins += 1;
            peer.unflushed |= flags != 0;
            peer.requests.push_back(work);
        }
    }

    pub(super) fn on_accept(&mut self, id: PeerId, header: Header) -> Result<()> {
        let offered = self.peers[id.index()].offers.try_remove(header.a as u32 as usize);
        let Offered { operation, data } =
            offered.ok_or_else(|| violation("it accepted a message that was not offered"))?;
        let stop = self.operations.pending(operation).and_then(|operation| {
            operation.extra().offer = None;
            operation.extra().stop.take()
        });
        match Refusal::from_code(header.flags()) {
            Some(refusal) => self
                .operations
                .fail(operation, stop.unwrap_or_else(|| refusal.to_error(header.c, &[]))),
            None if header.b == 0 => self.operations.finish_part(operation),
            None if header.b == data.len() as u64 => {
                self.reply_for(id, operation, Job::local(Header::with(Kind::Data, 0), data))
            }
            None => return Err(violation("it accepted part of a message")),
        }
        Ok(())
    }

    pub(super) fn send_credit(&mut self, id: PeerId, amount: usize, flags: u8) {
        self.reply(id, Job::bare(Header::with(Kind::Credit, amount as u64).flagged(flags)));
    }
}

impl Peer {
    #[inline(always)]
    fn count_sent(&mut self, len: usize) {
        self.credit.spend(cost(len));
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }
}
