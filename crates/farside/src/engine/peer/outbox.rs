//! Sending messages: whole if they are short and there is credit, and otherwise by rendezvous.

use std::collections::VecDeque;

use slab::Slab;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::held_back::HeldBack;
use crate::engine::operations::{OperationId, Operations};
use crate::error::{Error, Result};
use crate::memory::shared::Span;
use crate::memory::spans::Spans;
use crate::protocol::credit::{Credit, Short, UNPAID_OFFERS, cost, offer_cost};
use crate::protocol::frame::{Header, Kind, MOST_OFFERS, Refusal};
use crate::protocol::heading::{Allowance, Class, Heading, Offer};
use crate::protocol::matching::NOTICE_SPACE;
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
    /// Messages that have just been started, or wait for the answer to a request for credit.
    queue: VecDeque<(OperationId, Message)>,
    /// Messages for which the peer has no room. It has been told so, if there is this.
    pub(super) held_back: Option<Box<HeldBack>>,
    offers: Slab<Offered>,
    /// How many of those are unpaid and unanswered: tagged ones, and active ones.
    unpaid: [usize; 2],
    /// How many slices the peer may read or soon will, and how many of them it has not accepted.
    pub(super) exposed: usize,
    early: usize,
}

pub(in crate::engine) struct Message {
    pub(in crate::engine) heading: Heading,
    /// That of an active message or a reply.
    pub(in crate::engine) header: Vec<u8>,
    pub(in crate::engine) data: Spans,
}

/// What came of trying to let a message go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Release {
    Gone,
    /// An answer is on its way, which may let it go.
    Wait,
    /// The peer has no room even for its announcement.
    NoRoom,
}

/// A message that has been announced. It is one part of its operation until all its bytes are counted.
struct Offered {
    operation: OperationId,
    data: Spans,
    /// Its class, while it counts as unpaid.
    unpaid: Option<Class>,
    left: usize,
    is_accepted: bool,
    /// The id and length of a first slice that went with the offer, until that is answered.
    early: Option<(u32, usize)>,
}

impl Outbox {
    #[inline(always)]
    pub(super) fn has_queued(&self) -> bool {
        !self.queue.is_empty() || self.held_back.as_ref().is_some_and(|held| held.len() > 0)
    }

    /// The messages that have been neither sent nor announced.
    pub(in crate::engine) fn queued(&self) -> usize {
        self.queue.len() + self.held_back.as_ref().map_or(0, |held| held.len())
    }

    pub(in crate::engine) fn undelivered(&self) -> usize {
        self.queued() + self.offers.len()
    }

    /// Forgets an offer that was sought, and that no receive has taken.
    pub(super) fn void_offer(&mut self, offer: u32) {
        self.offers.remove(offer as usize);
    }

    pub(super) fn is_accepted(&self, offer: u32) -> bool {
        self.offers.get(offer as usize).is_some_and(|offered| offered.is_accepted)
    }

    /// An offer's send, if no more than `len` of its bytes are left.
    pub(super) fn ends_within(&self, offer: u32, len: usize) -> Option<OperationId> {
        self.offers.get(offer as usize).filter(|it| it.left <= len).map(|it| it.operation)
    }

    pub(super) fn count_delivered(&mut self, offer: u32, len: usize, operations: &mut Operations) {
        let Some(offered) = self.offers.get_mut(offer as usize) else { return };
        offered.left -= len;
        if offered.left == 0 {
            operations.finish_part(self.offers.remove(offer as usize).operation);
        }
    }

    fn end_allowance(&mut self, offer: u32) {
        if let Some(class) = self.offers[offer as usize].unpaid.take() {
            self.unpaid[class as usize] -= 1;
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
    pub(in crate::engine) fn queue_message(
        &mut self,
        operation: OperationId,
        message: Message,
        operations: &mut Operations,
    ) {
        operations.add_part(operation);
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += (message.header.len() + message.data.len()) as u64;
        self.outbox.queue.push_back((operation, message));
    }

    /// Passes the messages that may go now to the control lane.
    #[inline]
    pub(super) fn release_messages(&mut self, operations: &mut Operations, io: &mut Io) {
        while let Some((id, message)) = self.outbox.queue.pop_front() {
            let release = match &self.outbox.held_back {
                _ if operations.pending(id).is_none() => continue,
                Some(held) if held.has(message.heading.class) => Release::NoRoom,
                _ => self.release_message(id, &message, operations, io),
            };
            match release {
                Release::Gone => {}
                Release::NoRoom => self.hold_back(id, message, operations),
                Release::Wait => {
                    self.outbox.queue.push_front((id, message));
                    break;
                }
            }
        }
        if self.outbox.held_back.is_some() {
            self.release_held_back(operations, io);
        }
    }

    /// Sends or announces a message if the peer has room for that. From then on it cannot simply be dropped.
    pub(super) fn release_message(
        &mut self,
        id: OperationId,
        message: &Message,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Release {
        let Message { heading, header, data } = message;
        let len = header.len() + data.len();
        if len <= if header.is_empty() { self.link.limits().eager } else { LONGEST_JOINED } {
            match self.pay(cost(len)) {
                Release::Gone => return self.send_eagerly(id, message, operations),
                Release::Wait => return Release::Wait,
                Release::NoRoom => {}
            }
        }
        // Replies must get through whatever else is announced, and so must one message that is sought.
        let offers = self.outbox.offers.len();
        let allowance = match heading.class {
            Class::Reply if offers + 1 < MOST_OFFERS => Allowance::Reply,
            Class::Reply => return Release::Wait,
            _ if offers >= MOST_OFFERS / 2 => return Release::NoRoom,
            class if self.outbox.unpaid[class as usize] < UNPAID_OFFERS => Allowance::Unpaid,
            _ => match self.pay(offer_cost(header.len())) {
                Release::Gone => Allowance::Paid,
                lack => return lack,
            },
        };
        self.announce(id, message, allowance, operations, io);
        Release::Gone
    }

    /// Spends credit, or else asks for it.
    fn pay(&mut self, cost: usize) -> Release {
        if self.outbox.credit.covers(cost) {
            self.outbox.credit.spend(cost);
            return Release::Gone;
        }
        match self.outbox.credit.fall_short(cost) {
            Short::Ask => {
                self.counters.credit_stalls += 1;
                self.reply(Frame::bare(Header::with(Kind::Want, cost as u64)));
                Release::Wait
            }
            Short::Wait => Release::Wait,
            Short::Announce => Release::NoRoom,
        }
    }

    fn send_eagerly(
        &mut self,
        id: OperationId,
        Message { heading, header, data }: &Message,
        operations: &mut Operations,
    ) -> Release {
        let frame = match data {
            Spans::One(data) if header.is_empty() => Frame::local(heading.eager(0), *data),
            _ => {
                let mut joined = header.clone();
                data.append_to(usize::MAX, &mut joined);
                Frame::bytes(heading.eager(header.len()), joined)
            }
        };
        operations.pending(id).into_iter().for_each(|operation| operation.pins += 1);
        self.note_message(heading);
        self.request(frame.of(id));
        Release::Gone
    }

    /// Returns the offer's id.
    pub(super) fn announce(
        &mut self,
        operation: OperationId,
        Message { heading, header, data }: &Message,
        allowance: Allowance,
        operations: &mut Operations,
        io: &mut Io,
    ) -> u32 {
        let (id, len) = (self.outbox.offers.vacant_key() as u32, data.len());
        if let Some(operation) = operations.pending(operation) {
            operation.pins += 1;
            operation.extra().offer = Some(id);
        }
        let (frame, payload) = Offer { heading: *heading, id, len, allowance, header }.to_frame();
        self.note_message(heading);
        self.request(Frame::bytes(frame, payload));
        let early = match (data, allowance) {
            (Spans::Many(_), _) | (_, Allowance::Sought(_)) => None,
            (Spans::One(data), _) => {
                let whole = Transfer::new(operation, Purpose::Message(id), *data, 0);
                self.expose_early(whole, operations, io)
            }
        };
        let unpaid = (allowance == Allowance::Unpaid).then_some(heading.class);
        unpaid.inspect(|&class| self.outbox.unpaid[class as usize] += 1);
        let data = data.clone();
        self.outbox.offers.insert(Offered {
            operation,
            data,
            unpaid,
            left: len,
            is_accepted: false,
            early,
        });
        id
    }

    /// Only the peer knows whether it has an active message's handler, and only a flush asks.
    #[inline]
    pub(in crate::engine) fn note_message(&mut self, heading: &Heading) {
        self.order.has_unflushed |= heading.class == Class::Active && heading.call().is_none();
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
        let is_undecided = self.outbox.held_back.as_ref().is_some_and(|held| held.is_out(offer));
        let offered = self
            .outbox
            .offers
            .get_mut(offer as usize)
            .filter(|it| !it.is_accepted && !is_undecided);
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
        } else if header.b > offered.data.len() as u64 {
            return Err(violation("it accepted more than a message has"));
        }
        let (operation, data, len) = (offered.operation, offered.data.clone(), header.b as usize);
        let early = offered.early.take();
        (offered.is_accepted, offered.left) = (true, len);
        self.outbox.end_allowance(offer);
        self.outbox.early -= usize::from(early.is_some());
        let mut start = 0;
        match early {
            // A receiver that takes only a part reads no early slice.
            Some((slice, _)) if len < data.len() => self.void_slice(slice, io),
            Some((_, early)) => start = early,
            None => {}
        }
        for (part, offset) in data.parts(start, len - start) {
            operations.add_part(operation);
            let transfer = Transfer::new(operation, Purpose::Message(offer), part, offset);
            self.bulk.push(Transfer { total: start + part.len(), ..transfer });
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
        self.outbox.end_allowance(offer);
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
        let queued = std::mem::take(&mut self.outbox.queue).into_iter().map(|(id, _)| id);
        for operation in queued.chain(
            self.outbox.held_back.take().into_iter().flat_map(|held| held.into_unannounced()),
        ) {
            count += usize::from(is_missed(operation, operations));
            operations.fail(operation, error.clone());
        }
        let open = self.outbox.offers.iter().filter(|(_, offered)| !offered.is_accepted);
        for offer in open.map(|(offer, _)| offer as u32).collect::<Vec<_>>() {
            count +=
                usize::from(is_missed(self.outbox.offers[offer as usize].operation, operations));
            self.drop_offer(offer, Some(error.clone()), operations, io);
        }
        count
    }
}

/// Whether a send is one that a peer which has closed should have taken. A team's news is of no use to a rank that has left.
fn is_missed(send: OperationId, operations: &Operations) -> bool {
    operations.peek(send).is_some_and(|send| send.label.space != NOTICE_SPACE)
}
