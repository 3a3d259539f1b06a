//! The first frame of a message.

use super::{Body, Inbox, Waiting};
use crate::engine::operations::Operations;
use crate::engine::peer::payload::Target;
use crate::engine::peer::{Counters, PeerId};
use crate::engine::peers::Peers;
use crate::error::{Error, Result};
use crate::memory::shared::Span;
use crate::memory::spans::Spans;
use crate::protocol::credit::{cost, offer_cost};
use crate::protocol::frame::{Header, flag, split};
use crate::protocol::heading::{Allowance, Heading, Offer};
use crate::protocol::matching::{Label, Messages};
use crate::protocol::violation;

/// What became of a whole message's frame.
pub(in crate::engine) enum Eager {
    Taken,
    /// It was left in its link.
    Left,
    /// More of its payload is to come.
    Partial(Target),
}

impl Inbox {
    #[inline(always)]
    pub(in crate::engine) fn on_eager(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        may_leave: bool,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<Eager> {
        let (label, len) = (label(id, &header), header.len());
        let is_tagged = header.flags() & flag::CLASS == 0;
        let receive = if is_tagged { self.receives.find(&label) } else { None };
        if receive.is_none() && may_leave && is_tagged {
            return Ok(Eager::Left);
        }
        let peer = &mut peers[id];
        peer.offers.window.charge(cost(len))?;
        let arrival = self.count_arrival(&mut peer.counters, len);
        let Some((index, sink)) = receive.and_then(|it| Some((it, operations.room_for(it, len)?)))
        else {
            return self.keep_eager(id, header, bytes, arrival, peers, operations);
        };
        self.receives.remove(index);
        if let Some(credit @ 1..) = peer.offers.window.free(cost(len)) {
            peers.send_credit(id, credit, 0);
        }
        let operation = operations.at(index);
        operation.match_up(label, Heading::immediate_of_eager(&header), len, arrival);
        operation.filled = len;
        if bytes.len() < len {
            let receive = operations.id_at(index);
            operations.tie(receive, id);
            return Ok(Eager::Partial(Target::Operation(receive, Spans::One(sink), 0, None)));
        }
        sink.copy_from(bytes);
        operation.peer = id;
        operations.end_at(index);
        Ok(Eager::Taken)
    }

    #[inline(never)]
    fn keep_eager(
        &mut self,
        id: PeerId,
        frame: Header,
        bytes: Span<'_>,
        arrival: u64,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<Eager> {
        let charge = cost(frame.len());
        let (heading, header_len) =
            Heading::of_eager(&frame).inspect_err(|_| self.free_credit(id, charge, peers))?;
        let body = match self.spare.take(frame.len()) {
            Ok(storage) => Body::Bytes(storage, header_len),
            Err(_) => Body::Lost(Error::system("keep a message", rustix::io::Errno::NOMEM)),
        };
        let mut message = Waiting {
            charge,
            ..Waiting::new(heading, id, frame.len() - header_len, arrival, body)
        };
        if bytes.len() < frame.len() {
            return Ok(Eager::Partial(Target::Message(message)));
        }
        message.append(bytes);
        self.file(message, peers, operations);
        Ok(Eager::Taken)
    }

    pub(in crate::engine) fn on_offer(
        &mut self,
        id: PeerId,
        frame: Header,
        bytes: Span<'_>,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<()> {
        let payload = bytes.to_vec();
        let offer = Offer::parse(&frame, &payload)?;
        if !peers[id].offers.admits(&offer) {
            return Err(violation("an offer beyond the limits"));
        }
        let mut charge = 0;
        match offer.allowance {
            Allowance::Paid => {
                charge = offer_cost(offer.header.len());
                peers[id].offers.window.charge(charge)?;
            }
            Allowance::Sought(mask) if !self.on_sought(id, &offer, mask, peers, operations) => {
                return Ok(());
            }
            _ => {}
        }
        let arrival = self.count_arrival(&mut peers[id].counters, offer.header.len() + offer.len);
        let message = Waiting::new(offer.heading, id, offer.len, arrival, Body::Offer(offer.id));
        let number =
            self.store(Waiting { charge, header: offer.header.to_vec(), ..message }, operations);
        peers[id].offers.add_waiting(&offer, number);
        self.route(number, Messages::push, peers, operations);
        if let Allowance::Sought(mask) = offer.allowance {
            self.seek_next(id, &offer, mask, peers);
        }
        Ok(())
    }

    #[inline(always)]
    fn count_arrival(&mut self, counters: &mut Counters, len: usize) -> u64 {
        counters.messages_received += 1;
        counters.bytes_received = counters.bytes_received.wrapping_add(len as u64);
        self.arrivals += 1;
        self.arrivals
    }
}

#[inline(always)]
pub(in crate::engine) fn label(id: PeerId, header: &Header) -> Label {
    Label { tag: header.a, source: id.0, space: split(header.b).0 }
}
