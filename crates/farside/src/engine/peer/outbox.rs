//! Sending messages: whole if they are short and there is credit, and otherwise by rendezvous.

use std::collections::VecDeque;

use slab::Slab;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use crate::engine::operations::{OperationId, Operations};
use crate::error::{Error, Result};
use crate::memory::shared::Span;
use crate::protocol::credit::{Credit, Short, cost};
use crate::protocol::frame::{Header, Kind, MOST_OFFERS, Refusal, flag, join};
use crate::protocol::violation;
use crate::transport::io::Io;
use crate::transport::slice::Taken;

/// An active message's header and payload are joined by a copy up to this length.
pub(in crate::engine) const LONGEST_JOINED: usize = 16 << 10;
/// This many offers may bring their first slice, which saves the receiver a round trip.
const MOST_EARLY: usize = 4;

#[derive(Default)]
pub(in crate::engine) struct Outbox {
    pub(in crate::engine) credit: Credit,
    /// Messages that wait for credit, or for room to be announced.
    held: VecDeque<(OperationId, Message)>,
    offers: Slab<Offered>,
    /// How many slices the peer may read or soon will, and how many of them it has not accepted.
    pub(super) exposed: usize,
    early: usize,
}

pub(in crate::engine) struct Message {
    pub(in crate::engine) tag: u64,
    pub(in crate::engine) space: u32,
    /// An active message's header.
    pub(in crate::engine) active: Option<Vec<u8>>,
    pub(in crate::engine) data: Span<'static>,
}

/// A message that has been announced. It is one part of its operation until all its bytes are counted.
struct Offered {
    operation: OperationId,
    data: Span<'static>,
    left: usize,
    is_accepted: bool,
    /// The id and length of a first slice that went with the offer, until that is answered.
    early: Option<(u32, usize)>,
}

impl Outbox {
    #[inline(always)]
    pub(super) fn has_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub(in crate::engine) fn undelivered(&self) -> usize {
        self.held.len() + self.offers.len()
    }

    pub(super) fn is_accepted(&self, offer: u32) -> bool {
        self.offers.get(offer as usize).is_some_and(|offered| offered.is_accepted)
    }

    pub(super) fn count_delivered(&mut self, offer: u32, len: usize, operations: &mut Operations) {
        let Some(offered) = self.offers.get_mut(offer as usize) else { return };
        offered.left -= len;
        if offered.left == 0 {
            operations.finish_part(self.offers.remove(offer as usize).operation);
        }
    }

    /// Forgets an early slice that has failed, if its offer has not been answered yet.
    pub(super) fn take_back_early(&mut self, offer: u32) -> bool {
        let was_early =
            self.offers.get_mut(offer as usize).is_some_and(|it| it.early.take().is_some());
        self.early -= usize::from(was_early);
        was_early
    }
}

impl Peer {
    /// Sends a very short message, in a stream of such. False if it did nothing.
    #[inline(always)]
    pub(in crate::engine) fn send_short(&mut self, header: Header, data: Span<'_>) -> bool {
        self.may_send_eagerly(data.len())
            && self.link.send_short(header.carrying(data.len()), data)
            && self.count_eager(data.len())
    }

    /// Puts a whole message into the link, if nothing is in its way.
    #[inline(always)]
    pub(in crate::engine) fn send_at_once(&mut self, header: Header, data: Span<'_>) -> bool {
        self.may_send_eagerly(data.len())
            && self.link.send_whole(header.carrying(data.len()), data)
            && self.count_eager(data.len())
    }

    #[inline(always)]
    fn may_send_eagerly(&self, len: usize) -> bool {
        self.is_clear && self.outbox.credit.covers(cost(len))
    }

    #[inline(always)]
    fn count_eager(&mut self, len: usize) -> bool {
        self.outbox.credit.spend(cost(len));
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
        true
    }

    /// Queues a message, as one more part of its operation.
    pub(in crate::engine) fn hold(
        &mut self,
        operation: OperationId,
        message: Message,
        operations: &mut Operations,
    ) {
        operations.add_part(operation);
        self.counters.messages_sent += 1;
        self.counters.bytes_sent +=
            (message.active.as_ref().map_or(0, Vec::len) + message.data.len()) as u64;
        self.outbox.held.push_back((operation, message));
    }

    /// Queues the held messages that may go now. From then on they cannot simply be dropped.
    #[inline]
    pub(super) fn release_held(&mut self, operations: &mut Operations, io: &mut Io) {
        while let Some((id, message)) = self.outbox.held.pop_front() {
            let Some(operation) = operations.pending(id) else { continue };
            let (prefix, data) = (message.active.as_deref().unwrap_or_default(), message.data);
            let (flags, len) = (
                if message.active.is_some() { flag::ACTIVE } else { 0 },
                prefix.len() + data.len(),
            );
            let is_short =
                len <= if prefix.is_empty() { self.link.limits().eager } else { LONGEST_JOINED };
            let credit = &mut self.outbox.credit;
            let lack =
                (is_short && !credit.covers(cost(len))).then(|| credit.fall_short(cost(len)));
            if is_short && lack.is_none() {
                credit.spend(cost(len));
                operation.pins += 1;
                let header = Header::new(
                    Kind::Eager,
                    [message.tag, message.space.into(), prefix.len() as u64],
                )
                .flagged(flags);
                let frame = match prefix {
                    [] => Frame::local(header, data),
                    _ => Frame::bytes(header, [prefix, &data.to_vec()].concat()),
                };
                self.request(frame.of(id));
            } else if matches!(lack, None | Some(Short::Announce))
                && self.outbox.offers.len() < MOST_OFFERS
            {
                let offer = self.outbox.offers.vacant_key() as u32;
                operation.pins += 1;
                operation.extra().offer = Some(offer);
                let header = Header::new(
                    Kind::Offer,
                    [message.tag, join(message.space, offer), data.len() as u64],
                );
                self.request(Frame::bytes(header.flagged(flags), prefix.to_vec()));
                let early = self.expose_early(
                    Transfer::new(id, Purpose::Message(offer), data, 0),
                    operations,
                    io,
                );
                self.outbox.offers.insert(Offered {
                    operation: id,
                    data,
                    left: data.len(),
                    is_accepted: false,
                    early,
                });
            } else {
                if lack == Some(Short::Ask) {
                    self.reply(Frame::bare(Header::with(Kind::Want, cost(len) as u64)));
                }
                return self.outbox.held.push_front((id, message));
            }
            self.order.has_unflushed |= flags != 0;
        }
    }

    fn expose_early(
        &mut self,
        whole: Transfer,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Option<(u32, usize)> {
        let taken = (self.outbox.early < MOST_EARLY).then(|| self.offer_slice(&whole, true, io));
        let Some(Taken::Started(len)) = taken else { return None };
        self.outbox.early += 1;
        operations.add_part(whole.operation);
        Some((
            self.add_flight(Transfer { local: whole.local.first(len), len, ..whole }, operations),
            len,
        ))
    }

    pub(in crate::engine) fn on_accept(
        &mut self,
        header: Header,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<()> {
        let offer = header.a as u32;
        let offered = self.outbox.offers.get_mut(offer as usize).filter(|it| !it.is_accepted);
        let offered =
            offered.ok_or_else(|| violation("it accepted a message that was not offered"))?;
        let stop = operations.pending(offered.operation).and_then(|operation| {
            operation.extra().offer = None;
            operation.extra().stop.take()
        });
        let refusal = Refusal::from_code(header.flags());
        if refusal.is_some() || header.b == 0 {
            let error =
                refusal.map(|refusal| stop.unwrap_or_else(|| refusal.to_error(header.c, &[])));
            self.drop_offer(offer, error, operations, io);
            return Ok(());
        } else if header.b != offered.data.len() as u64 {
            return Err(violation("it accepted part of a message"));
        }
        offered.is_accepted = true;
        self.outbox.early -= usize::from(offered.early.is_some());
        let (start, total) = (offered.early.take().map_or(0, |(_, len)| len), offered.data.len());
        if start < total {
            let rest = Transfer::new(
                offered.operation,
                Purpose::Message(offer),
                offered.data.skip(start),
                start,
            );
            operations.add_part(rest.operation);
            self.bulk.push(Transfer { total, ..rest });
        }
        Ok(())
    }

    /// Ends an offer whose bytes will not be sent.
    fn drop_offer(
        &mut self,
        offer: u32,
        error: Option<Error>,
        operations: &mut Operations,
        io: &mut Io,
    ) {
        let Offered { operation, early, .. } = self.outbox.offers.remove(offer as usize);
        if let Some((slice, _)) = early {
            self.outbox.early -= 1;
            self.void_slice(slice, io);
        }
        operations.end_part(operation, error);
    }

    /// Fails the messages that a peer which has closed will never take, and says how many they were.
    pub(in crate::engine) fn fail_unaccepted(
        &mut self,
        error: &Error,
        operations: &mut Operations,
        io: &mut Io,
    ) -> usize {
        let mut count = 0;
        for (operation, _) in std::mem::take(&mut self.outbox.held) {
            count += usize::from(operations.pending(operation).is_some());
            operations.fail(operation, error.clone());
        }
        let open = self.outbox.offers.iter().filter(|(_, offered)| !offered.is_accepted);
        for offer in open.map(|(offer, _)| offer as u32).collect::<Vec<_>>() {
            count += 1;
            self.drop_offer(offer, Some(error.clone()), operations, io);
        }
        count
    }
}
