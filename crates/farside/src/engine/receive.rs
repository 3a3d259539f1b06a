//! Receiving messages: matching them, keeping those that nobody awaits, and fetching offered ones.

use std::mem::replace;

use super::inbound::Target;
use super::operations::{Completion, OperationId, Orphan, Purpose};
use super::outbound::Job;
use super::peer::PeerId;
use super::{Engine, Peers};
use crate::error::contain_panic;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::credit::cost;
use crate::protocol::frame::{
    Header, Kind, LONGEST, LONGEST_ACTIVE_HEADER, MOST_OFFERS, Offer, Refusal, flag,
};
use crate::protocol::matching::{ANY_PEER, Label, Pattern};
use crate::protocol::violation;
use crate::transport::Link;
use crate::transport::verbs::{Native, Remote};
use crate::{Error, ErrorKind, Result};

/// Something for a user's thread to run.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Completed(OperationId),
    /// The active message with this number.
    Message(u32),
}

/// A message that no receive has taken.
pub(super) struct Waiting {
    label: Label,
    len: usize,
    arrival: u64,
    /// The credit that it ties up.
    charge: usize,
    /// An active message's header.
    active: Option<Vec<u8>>,
    body: Body,
}

enum Body {
    /// After this many bytes of an active header.
    Bytes(Vec<u8>, usize),
    Offer(Offer),
    /// On its way into the buffer of a receive that was dropped.
    Arriving(OperationId),
    Lost(Error),
}

impl Waiting {
    pub(super) fn append(&mut self, piece: Span<'_>) {
        if let Body::Bytes(bytes, _) = &mut self.body {
            piece.append_to(bytes);
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        pattern: Pattern,
        sink: SpanMut<'static>,
    ) -> Result<OperationId> {
        let source = PeerId(pattern.label.source);
        let waiting = self.find_waiting(&pattern)?;
        let operation = self.begin_receive(source, sink);
        match waiting {
            None => self.receives.post(operation.index, pattern),
            Some(number) => {
                self.messages.remove(number);
                self.deliver_waiting(number, operation);
            }
        }
        Ok(operation)
    }

    /// Receives an active message.
    pub(crate) fn receive_claimed(&mut self, number: u32, sink: SpanMut<'static>) -> OperationId {
        let operation = self.begin_receive(PeerId::NONE, sink);
        self.deliver_waiting(number, operation);
        // There is no queue to put it back into, should the receive be dropped.
        if let Some(operation) = self.operations.get(operation) {
            operation.purpose = Purpose::Plain;
        }
        operation
    }

    #[inline(always)]
    fn begin_receive(&mut self, source: PeerId, sink: SpanMut<'static>) -> OperationId {
        let id = self.operations.begin(source, Purpose::Posted);
        if let Some(operation) = self.operations.get(id) {
            operation.sink = sink;
        }
        id
    }

    pub(crate) fn probe(&self, pattern: &Pattern) -> Result<Option<Completion>> {
        Ok(self.find_waiting(pattern)?.map(|number| self.describe(number)))
    }

    /// The oldest waiting message that fits. It is an error if there is none, and none can come.
    #[inline(always)]
    fn find_waiting(&self, pattern: &Pattern) -> Result<Option<u32>> {
        let (waiting, source) = (self.messages.find(pattern), PeerId(pattern.label.source));
        if waiting.is_none() && source.0 != ANY_PEER && self.peers[source.index()].is_down() {
            self.peers[source.index()].check()?;
        }
        Ok(waiting)
    }

    pub(crate) fn describe(&self, number: u32) -> Completion {
        let message = &self.waiting[number as usize];
        Completion {
            value: message.len as u64,
            tag: message.label.tag,
            source: message.label.source,
            output: None,
        }
    }

    pub(crate) fn take_active_header(&mut self, number: u32) -> Vec<u8> {
        self.waiting[number as usize].active.replace(Vec::new()).unwrap_or_default()
    }

    /// False if the frame was left for later.
    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        may_leave: bool,
    ) -> Result<bool> {
        let (label, len) = (label(id, &header), header.len());
        let receive = if header.flags() == 0 { self.receives.find(&label) } else { None };
        if receive.is_none() && may_leave && header.flags() == 0 {
            return Ok(false);
        }
        self.peers[id.index()].window.charge(cost(len))?;
        let arrival = self.count_arrival(id, len);
        let Some(index) = receive else {
            return self.keep_eager(id, header, bytes, arrival).map(|()| true);
        };
        self.receives.remove(index);
        self.free_credit(id, cost(len));
        let operation = self.operations.id_at(index);
        match self.match_up(operation, label, len, arrival) {
            Some(sink) if bytes.len() == len => {
                sink.copy_from(bytes);
                self.operations.finish_part(operation);
            }
            sink => self.begin_payload(
                id,
                len,
                sink.map_or(Target::Nowhere, |sink| Target::Operation(operation, sink)),
                bytes,
            )?,
        }
        Ok(true)
    }

    #[inline(never)]
    fn keep_eager(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        arrival: u64,
    ) -> Result<()> {
        let is_active = header.flags() & flag::ACTIVE != 0;
        let prefix = if is_active { header.c as usize } else { 0 };
        let body = match self.spare.take(header.len()) {
            _ if prefix > LONGEST_ACTIVE_HEADER.min(header.len()) => {
                return Err(violation("an overlong active header"));
            }
            Ok(storage) => Body::Bytes(storage, prefix),
            Err(_) => Body::Lost(Error::system("keep a message", rustix::io::Errno::NOMEM)),
        };
        let (label, len, charge) = (label(id, &header), header.len() - prefix, cost(header.len()));
        let mut message =
            Waiting { label, len, arrival, charge, active: is_active.then(Vec::new), body };
        if bytes.len() < header.len() {
            return self.begin_payload(id, header.len(), Target::Message(message), bytes);
        }
        message.append(bytes);
        self.file(message);
        Ok(())
    }

    pub(super) fn on_offer(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let offer = bytes.read::<Offer>().ok_or_else(|| violation("a short offer"))?;
        let active =
            (header.flags() & flag::ACTIVE != 0).then(|| bytes.skip(size_of::<Offer>()).to_vec());
        let (offered, prefix) =
            (&self.peers[id.index()].offered, active.as_ref().map_or(0, Vec::len));
        let is_sane = header.c <= LONGEST as u64 && prefix <= LONGEST_ACTIVE_HEADER;
        if !is_sane || offered.len() >= MOST_OFFERS || offered.contains_key(&offer.id.get()) {
            return Err(violation("an offer beyond the limits"));
        }
        let len = header.c as usize;
        let arrival = self.count_arrival(id, prefix + len);
        self.file(Waiting {
            label: label(id, &header),
            len,
            arrival,
            charge: 0,
            active,
            body: Body::Offer(offer),
        });
        Ok(())
    }

    #[inline(always)]
    fn count_arrival(&mut self, id: PeerId, len: usize) -> u64 {
        let counters = &mut self.peers[id.index()].counters;
        counters.messages_received += 1;
        counters.bytes_received = counters.bytes_received.wrapping_add(len as u64);
        self.arrivals += 1;
        self.arrivals
    }

    /// Gives a message to its receive or handler, or keeps it.
    pub(super) fn file(&mut self, mut message: Waiting) {
        let (id, label, arrival) = (PeerId(message.label.source), message.label, message.arrival);
        if let (Some(active), Body::Bytes(bytes, prefix)) = (&mut message.active, &message.body) {
            active.extend_from_slice(&bytes[..*prefix]);
        }
        let is_active = message.active.is_some();
        if !is_active && let Some(index) = self.receives.find(&label) {
            self.receives.remove(index);
            return self.deliver(message, self.operations.id_at(index));
        }
        if is_active
            && !u16::try_from(label.tag).is_ok_and(|handler| self.handlers.contains(&handler))
        {
            if !self.peers[id.index()].has_refused {
                let (peer, handler) = (&self.peers[id.index()].info, label.tag);
                contain_panic(
                    || tracing::warn!(%peer, handler, "dropped an active message: no handler has its id"),
                );
            }
            self.refuse(id, Refusal::UnknownHandler, label.tag, "");
            return self.discard(message);
        }
        let number = self.waiting.vacant_key() as u32;
        match &message.body {
            Body::Offer(offer) => _ = self.peers[id.index()].offered.insert(offer.id.get(), number),
            Body::Arriving(orphan) => self.adopt(*orphan, Some(Orphan::Waiting(number))),
            Body::Bytes(..) | Body::Lost(_) => {}
        }
        // A message that comes back from a dropped receive is the only kind that has no charge and no offer.
        let is_back = message.charge == 0 && !matches!(message.body, Body::Offer(_));
        self.waiting.insert(message);
        match (is_active, is_back) {
            (true, _) => self.calls.push_back(Call::Message(number)),
            (_, true) => self.messages.restore(number, label, arrival),
            _ => self.messages.push(number, label, arrival),
        }
        self.operations.news += 1;
    }

    fn adopt(&mut self, orphan: OperationId, fate: Option<Orphan>) {
        if let Some(operation) = self.operations.get(orphan) {
            operation.extra().orphan = fate;
        }
    }

    /// Gives a receive its message's label. Returns where the bytes go, unless they do not fit.
    #[inline(always)]
    fn match_up(
        &mut self,
        id: OperationId,
        label: Label,
        len: usize,
        arrival: u64,
    ) -> Option<SpanMut<'static>> {
        let operation = self.operations.pending(id)?;
        (operation.purpose, operation.pins, operation.peer) =
            (Purpose::Matched, 1, PeerId(label.source));
        (operation.label, operation.value, operation.arrival) = (label, len as u64, arrival);
        let room = operation.sink.len();
        let sink = operation.sink.get(0, len);
        if sink.is_none() {
            self.operations.fail(id, truncated(label.tag, len, room));
        }
        sink
    }

    fn deliver_waiting(&mut self, number: u32, operation: OperationId) {
        let message = self.waiting.remove(number as usize);
        self.deliver(message, operation);
        // The caller may not poll for a while, and the sender should not have to wait for that.
        self.pump_all();
    }

    fn deliver(&mut self, message: Waiting, operation: OperationId) {
        let Some(sink) = self.match_up(operation, message.label, message.len, message.arrival)
        else {
            return self.discard(message);
        };
        let id = PeerId(message.label.source);
        self.free_credit(id, message.charge);
        match message.body {
            Body::Bytes(bytes, prefix) => {
                sink.copy_from(Span::of(&bytes).skip(prefix));
                self.spare.keep(bytes);
                self.operations.finish_part(operation);
            }
            Body::Offer(offer) => self.fetch(id, offer, operation, sink),
            Body::Arriving(orphan) => self.adopt(orphan, Some(Orphan::Heir(operation))),
            Body::Lost(error) => self.operations.fail(operation, error),
        }
    }

    fn fetch(&mut self, id: PeerId, offer: Offer, operation: OperationId, sink: SpanMut<'static>) {
        let (number, peer) = (offer.id.get(), &mut self.peers[id.index()]);
        peer.offered.remove(&number);
        if sink.is_empty() {
            self.answer_offer(id, number, 0, None);
        } else if offer.address != 0 && matches!(peer.link, Link::Verbs(_)) {
            if let Some(operation) = self.operations.pending(operation) {
                operation.extra().pull = Some(number);
            }
            let remote = Remote { address: offer.address.get(), rkey: offer.rkey.get() };
            self.request(id, operation, Job::Native(Native::read(sink, remote)));
            self.mark_dirty(id);
        } else {
            peer.accepted.push_back(operation);
            return self.answer_offer(id, number, sink.len(), None);
        }
        self.operations.finish_part(operation);
    }

    pub(super) fn answer_offer(
        &mut self,
        id: PeerId,
        number: u32,
        len: usize,
        refusal: Option<Refusal>,
    ) {
        let header = Header::new(Kind::Accept, [number.into(), len as u64, 0]);
        self.reply(id, Job::bare(header.flagged(refusal.map_or(0, |refusal| refusal as u8))));
    }

    pub(super) fn on_data(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let operation = self.peers[id.index()].accepted.pop_front().unwrap_or(OperationId::NONE);
        let sink = self
            .operations
            .pending(operation)
            .filter(|operation| operation.value == header.len() as u64)
            .map(|operation| operation.sink);
        let sink = sink.ok_or_else(|| violation("data that was not accepted"))?;
        self.begin_payload(id, header.len(), Target::Operation(operation, sink), bytes)
    }

    pub(super) fn on_withdraw(&mut self, id: PeerId, offer: u32) {
        let Some(number) = self.peers[id.index()].offered.remove(&offer) else { return };
        let message = &mut self.waiting[number as usize];
        if message.active.is_some() {
            message.body = Body::Lost(Refusal::Withdrawn.to_error(0, &[]));
        } else {
            self.messages.remove(number);
            self.waiting.remove(number as usize);
        }
        self.answer_offer(id, offer, 0, Some(Refusal::Withdrawn));
    }

    /// Drops an active message that was not received.
    pub(crate) fn discard_claimed(&mut self, number: u32) {
        let message = self.waiting.remove(number as usize);
        self.discard(message);
        self.pump_all();
    }

    pub(super) fn discard(&mut self, message: Waiting) {
        let id = PeerId(message.label.source);
        self.free_credit(id, message.charge);
        match message.body {
            Body::Offer(offer) => {
                self.peers[id.index()].offered.remove(&offer.id.get());
                self.answer_offer(id, offer.id.get(), 0, None);
            }
            Body::Arriving(orphan) => self.adopt(orphan, None),
            Body::Bytes(..) | Body::Lost(_) => {}
        }
    }

    #[inline(always)]
    fn free_credit(&mut self, id: PeerId, charge: usize) {
        match self.peers.live(id).map(|peer| peer.window.free(charge)) {
            Some(None | Some(0)) => {}
            Some(Some(credit)) => self.send_credit(id, credit, 0),
            None => self.budget.repay(charge),
        }
    }

    /// A peer's offers can no longer be fetched. Receives that match them learn why.
    pub(super) fn void_offers(&mut self, id: PeerId, error: &Error) {
        for (_, number) in std::mem::take(&mut self.peers[id.index()].offered) {
            self.waiting[number as usize].body = Body::Lost(error.clone());
        }
    }

    /// Forgets the messages of a peer that has gone, as far as they could only fail a receive. They
    /// cost no credit, so nothing else would bound them.
    pub(super) fn drop_lost_messages(&mut self, id: PeerId) {
        self.waiting.retain(|number, message| {
            let is_void = matches!(message.body, Body::Lost(_))
                && (message.label.source, message.charge) == (id.0, 0)
                && message.active.is_none();
            if is_void {
                self.messages.remove(number as u32);
            }
            !is_void
        });
    }

    /// Puts the message of a receive that was dropped back among the waiting ones.
    pub(super) fn give_back(&mut self, id: OperationId) {
        let Some(operation) = self.operations.get(id).filter(|operation| operation.error.is_none())
        else {
            return;
        };
        let len = operation.value as usize;
        let body = if operation.is_done() {
            Body::Bytes(operation.sink.first(len).to_vec(), 0)
        } else {
            Body::Arriving(id)
        };
        let message = Waiting {
            label: operation.label,
            len,
            arrival: operation.arrival,
            charge: 0,
            active: None,
            body,
        };
        self.file(message);
    }

    /// Passes on what a dropped receive has got.
    pub(super) fn bequeath(&mut self, id: OperationId, orphan: Orphan) {
        let Some(operation) = self.operations.get(id) else { return };
        let outcome = operation
            .error
            .clone()
            .map_or(Ok(operation.sink.first(operation.value as usize).readable()), Err);
        match (orphan, outcome) {
            (Orphan::Waiting(number), outcome) => {
                let body = outcome.map_or_else(Body::Lost, |bytes| Body::Bytes(bytes.to_vec(), 0));
                drop(replace(&mut self.waiting[number as usize].body, body));
            }
            (Orphan::Heir(heir), Err(error)) => self.operations.fail(heir, error),
            (Orphan::Heir(heir), Ok(bytes)) => {
                if let Some(operation) = self.operations.pending(heir) {
                    operation.sink.copy_from(bytes);
                }
                self.operations.finish_part(heir);
            }
        }
    }

    pub(crate) fn add_handler(&mut self, handler: u16) {
        self.handlers.insert(handler);
    }

    pub(crate) fn clear_handlers(&mut self) {
        self.handlers.clear();
    }

    #[inline(always)]
    pub(crate) fn has_calls(&self) -> bool {
        !self.calls.is_empty() && !self.is_calling
    }

    /// Calls run in order and one at a time. True if it is this thread's turn, until `end_calls`.
    pub(crate) fn begin_calls(&mut self) -> bool {
        self.has_calls() && !replace(&mut self.is_calling, true)
    }

    pub(crate) fn next_call(&mut self) -> Option<Call> {
        self.calls.pop_front()
    }

    pub(crate) fn end_calls(&mut self) {
        self.is_calling = false;
        // A thread that came for the rest meanwhile may have gone to sleep.
        self.operations.news += u64::from(self.has_calls());
    }
}

#[inline(always)]
pub(super) fn label(id: PeerId, header: &Header) -> Label {
    Label { tag: header.a, source: id.0, space: header.b as u32 }
}

#[cold]
fn truncated(tag: u64, len: usize, room: usize) -> Error {
    let text = format!(
        "the message with tag {tag} has {len} bytes, and its buffer only {room}; it was dropped (use a larger buffer, or probe for the length first)"
    );
    Error::new(ErrorKind::Truncated, text)
}
