//! Receiving messages: matching them with receives, and keeping those that nobody awaits.

mod dropped;
mod spare;

use foldhash::HashSet;
use slab::Slab;

use super::calls::Call;
use super::operations::{Completion, OperationId, Operations, Orphan, Purpose};
use super::peer::PeerId;
use super::peer::payload::Target;
use super::peers::Peers;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::credit::{Budget, cost};
use crate::protocol::frame::{Header, LONGEST, LONGEST_ACTIVE_HEADER, Refusal, flag, split};
use crate::protocol::matching::{ANY_PEER, Label, Messages, Pattern, Receives};
use crate::protocol::violation;

pub(super) struct Inbox {
    pub(super) receives: Receives,
    messages: Messages,
    /// By their numbers.
    waiting: Slab<Waiting>,
    spare: spare::Spare,
    arrivals: u64,
    pub(super) budget: Budget,
    pub(super) handlers: HashSet<u16>,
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
    /// With its sender, under this offer's id.
    Offer(u32),
    /// On its way into the buffer of a receive that was dropped.
    Arriving(OperationId),
    Lost(Error),
}

/// What became of a whole message's frame.
pub(super) enum Eager {
    Taken,
    /// It was left in its link.
    Left,
    /// More of its payload is to come.
    Partial(Target),
}

impl Waiting {
    pub(super) fn append(&mut self, piece: Span<'_>) {
        if let Body::Bytes(bytes, _) = &mut self.body {
            piece.append_to(bytes);
        }
    }
}

impl Inbox {
    pub(super) fn new(limit: usize) -> Self {
        let (receives, messages, waiting, spare, handlers) = Default::default();
        Self {
            receives,
            messages,
            waiting,
            spare,
            arrivals: 0,
            budget: Budget::new(limit),
            handlers,
        }
    }

    /// Whether no receive and no message could come before a new one.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.receives.is_empty() && self.messages.is_empty()
    }

    /// The oldest waiting message that fits. It is an error if there is none, and none can come.
    #[inline(always)]
    pub(super) fn find(&self, pattern: &Pattern, peers: &Peers) -> Result<Option<u32>> {
        let (waiting, source) = (self.messages.find(pattern), PeerId(pattern.label.source));
        if waiting.is_none() && source.0 != ANY_PEER && peers[source].is_down() {
            peers[source].check()?;
        }
        Ok(waiting)
    }

    pub(super) fn describe(&self, number: u32) -> Completion {
        let Waiting { len, label, .. } = &self.waiting[number as usize];
        Completion { value: *len as u64, tag: label.tag, source: label.source, output: None }
    }

    pub(super) fn take_active_header(&mut self, number: u32) -> Vec<u8> {
        self.waiting[number as usize].active.replace(Vec::new()).unwrap_or_default()
    }

    /// Takes a waiting message out, to be delivered or discarded.
    pub(super) fn take(&mut self, number: u32) -> Waiting {
        let message = self.waiting.remove(number as usize);
        if message.active.is_none() {
            self.messages.remove(number);
        }
        message
    }

    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        may_leave: bool,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<Eager> {
        let (label, len) = (label(id, &header), header.len());
        let receive = if header.flags() == 0 { self.receives.find(&label) } else { None };
        if receive.is_none() && may_leave && header.flags() == 0 {
            return Ok(Eager::Left);
        }
        peers[id].offers.window.charge(cost(len))?;
        let arrival = self.count_arrival(id, len, peers);
        let Some(index) = receive else {
            return self.keep_eager(label, header, bytes, arrival, peers, operations);
        };
        self.receives.remove(index);
        self.free_credit(id, cost(len), peers);
        let operation = operations.id_at(index);
        Ok(match match_up(operation, label, len, arrival, operations) {
            Some(sink) if bytes.len() == len => {
                sink.copy_from(bytes);
                operations.finish_part(operation);
                Eager::Taken
            }
            sink => Eager::Partial(
                sink.map_or(Target::Nowhere, |sink| Target::Operation(operation, sink, None)),
            ),
        })
    }

    #[inline(never)]
    fn keep_eager(
        &mut self,
        label: Label,
        header: Header,
        bytes: Span<'_>,
        arrival: u64,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<Eager> {
        let is_active = header.flags() & flag::ACTIVE != 0;
        let prefix = if is_active { header.c as usize } else { 0 };
        let body = match self.spare.take(header.len()) {
            _ if prefix > LONGEST_ACTIVE_HEADER.min(header.len()) => {
                return Err(violation("an overlong active header"));
            }
            Ok(storage) => Body::Bytes(storage, prefix),
            Err(_) => Body::Lost(Error::system("keep a message", rustix::io::Errno::NOMEM)),
        };
        let (len, charge) = (header.len() - prefix, cost(header.len()));
        let mut message =
            Waiting { label, len, arrival, charge, active: is_active.then(Vec::new), body };
        if bytes.len() < header.len() {
            return Ok(Eager::Partial(Target::Message(message)));
        }
        message.append(bytes);
        self.file(message, peers, operations);
        Ok(Eager::Taken)
    }

    pub(super) fn on_offer(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> Result<()> {
        let (offer, active) =
            (split(header.b).1, (header.flags() & flag::ACTIVE != 0).then(|| bytes.to_vec()));
        let prefix = active.as_ref().map_or(0, Vec::len);
        if header.c > LONGEST as u64
            || prefix > LONGEST_ACTIVE_HEADER
            || !peers[id].offers.admits(offer)
        {
            return Err(violation("an offer beyond the limits"));
        }
        let (label, len) = (label(id, &header), header.c as usize);
        let arrival = self.count_arrival(id, prefix + len, peers);
        self.file(
            Waiting { label, len, arrival, charge: 0, active, body: Body::Offer(offer) },
            peers,
            operations,
        );
        Ok(())
    }

    #[inline(always)]
    fn count_arrival(&mut self, id: PeerId, len: usize, peers: &mut Peers) -> u64 {
        let counters = &mut peers[id].counters;
        counters.messages_received += 1;
        counters.bytes_received = counters.bytes_received.wrapping_add(len as u64);
        self.arrivals += 1;
        self.arrivals
    }

    /// Gives a message to its receive or handler, or keeps it.
    pub(super) fn file(
        &mut self,
        mut message: Waiting,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let (id, label, arrival) = (PeerId(message.label.source), message.label, message.arrival);
        if let (Some(active), Body::Bytes(bytes, prefix)) = (&mut message.active, &message.body) {
            active.extend_from_slice(&bytes[..*prefix]);
        }
        let is_active = message.active.is_some();
        if !is_active && let Some(index) = self.receives.find(&label) {
            self.receives.remove(index);
            return self.deliver(message, operations.id_at(index), peers, operations);
        }
        if is_active
            && !u16::try_from(label.tag).is_ok_and(|handler| self.handlers.contains(&handler))
        {
            if peers.tell(id, |peer| peer.refuse_message(label.tag)) == Some(true) {
                let (peer, handler) = (&peers[id].info, label.tag);
                contain_panic(
                    || tracing::warn!(%peer, handler, "dropped an active message: no handler has its id"),
                );
            }
            return self.discard(message, peers, operations);
        }
        let number = self.waiting.vacant_key() as u32;
        match message.body {
            Body::Offer(offer) => peers[id].offers.add_waiting(offer, number),
            Body::Arriving(orphan) => operations.set_orphan(orphan, Some(Orphan::Waiting(number))),
            Body::Bytes(..) | Body::Lost(_) => {}
        }
        // A message that comes back from a dropped receive is the only kind that has no charge and no offer.
        let is_back = message.charge == 0 && !matches!(message.body, Body::Offer(_));
        self.waiting.insert(message);
        match (is_active, is_back) {
            (true, _) => operations.calls.push(Call::Message(number)),
            (_, true) => self.messages.restore(number, label, arrival),
            _ => self.messages.push(number, label, arrival),
        }
        operations.news += 1;
    }

    pub(super) fn deliver(
        &mut self,
        message: Waiting,
        receive: OperationId,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let Some(sink) = match_up(receive, message.label, message.len, message.arrival, operations)
        else {
            return self.discard(message, peers, operations);
        };
        let id = PeerId(message.label.source);
        self.free_credit(id, message.charge, peers);
        match message.body {
            Body::Bytes(bytes, prefix) => {
                sink.copy_from(Span::of(&bytes).skip(prefix));
                self.spare.keep(bytes);
                operations.finish_part(receive);
            }
            Body::Offer(offer) => {
                _ = peers.tell(id, |peer| peer.accept(offer, receive, sink, operations))
            }
            Body::Arriving(orphan) => operations.set_orphan(orphan, Some(Orphan::Next(receive))),
            Body::Lost(error) => operations.fail(receive, error),
        }
    }

    pub(super) fn on_withdraw(&mut self, id: PeerId, offer: u32, peers: &mut Peers) {
        let Some(number) = peers[id].offers.number_of(offer) else { return };
        match &mut self.waiting[number as usize] {
            Waiting { active: Some(_), body, .. } => {
                *body = Body::Lost(Refusal::Withdrawn.to_error(0, &[]))
            }
            _ => drop(self.take(number)),
        }
        peers.tell(id, |peer| peer.decline(offer, Some(Refusal::Withdrawn)));
    }

    pub(super) fn discard(
        &mut self,
        message: Waiting,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let id = PeerId(message.label.source);
        self.free_credit(id, message.charge, peers);
        match message.body {
            Body::Offer(offer) => _ = peers.tell(id, |peer| peer.decline(offer, None)),
            Body::Arriving(orphan) => operations.set_orphan(orphan, None),
            Body::Bytes(..) | Body::Lost(_) => {}
        }
    }

    #[inline(always)]
    fn free_credit(&mut self, id: PeerId, charge: usize, peers: &mut Peers) {
        match peers.live(id).map(|peer| peer.offers.window.free(charge)) {
            Some(None | Some(0)) => {}
            Some(Some(credit)) => peers.send_credit(id, credit, 0),
            None => self.budget.repay(charge),
        }
    }

    /// A peer's offers can no longer be fetched. Receives that match them learn why.
    pub(super) fn void_offers(&mut self, id: PeerId, error: &Error, peers: &mut Peers) {
        for &number in peers[id].offers.void_waiting() {
            self.waiting[number as usize].body = Body::Lost(error.clone());
        }
    }

    /// Forgets those of `numbers` that are still voided offers of a peer which has gone. They cost no
    /// credit, so nothing else would bound them.
    pub(super) fn drop_lost(&mut self, id: PeerId, numbers: &[u32]) {
        let is_void = |message: &Waiting| {
            matches!(message.body, Body::Lost(_))
                && (message.label.source, message.charge) == (id.0, 0)
                && message.active.is_none()
        };
        for &number in numbers {
            if self.waiting.get(number as usize).is_some_and(is_void) {
                self.take(number);
            }
        }
    }
}

/// Gives a receive its message's label. Returns where the bytes go, unless they do not fit.
#[inline(always)]
fn match_up(
    id: OperationId,
    label: Label,
    len: usize,
    arrival: u64,
    operations: &mut Operations,
) -> Option<SpanMut<'static>> {
    operations.tie(id, PeerId(label.source));
    let operation = operations.pending(id)?;
    (operation.purpose, operation.pins) = (Purpose::Matched, 1);
    (operation.label, operation.value, operation.arrival) = (label, len as u64, arrival);
    let room = operation.sink.len();
    let sink = operation.sink.get(0, len);
    if sink.is_none() {
        operations.fail(id, truncated(label.tag, len, room));
    }
    sink
}

#[inline(always)]
pub(super) fn label(id: PeerId, header: &Header) -> Label {
    Label { tag: header.a, source: id.0, space: split(header.b).0 }
}

#[cold]
fn truncated(tag: u64, len: usize, room: usize) -> Error {
    let text = format!(
        "the message with tag {tag} has {len} bytes, and its buffer only {room}; it was dropped (use a larger buffer, or probe for the length first)"
    );
    Error::new(ErrorKind::Truncated, text)
}
