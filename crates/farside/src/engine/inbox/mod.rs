//! Receiving messages: matching them with receives, and keeping those that nobody awaits.

mod arrival;
mod backlog;
mod delivery;
mod dropped;
mod seeking;
mod spare;

use std::time::Duration;

pub(super) use arrival::{Eager, label};
pub(crate) use backlog::Selection;
use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::operations::{Completion, OperationId, Operations, Orphan};
use super::peer::PeerId;
use super::peers::Peers;
use crate::error::{Error, Result, contain_panic};
use crate::memory::shared::Span;
use crate::protocol::credit::Budget;
use crate::protocol::frame::Refusal;
use crate::protocol::heading::{Class, Heading};
use crate::protocol::matching::{ANY_PEER, Label, Messages, Pattern, Receives};

pub(super) struct Inbox {
    pub(super) receives: Receives,
    /// The queues of tagged messages, and of active ones whose handlers have yet to run.
    tagged: Messages,
    active: Messages,
    /// Those, and the messages that the user has claimed, by their numbers.
    waiting: Slab<Waiting>,
    /// The credit that they tie up.
    charged: usize,
    /// The peers that hold messages back.
    holders: HashMap<PeerId, seeking::Holder>,
    spare: spare::Spare,
    arrivals: u64,
    pub(super) budget: Budget,
    has_warned: bool,
    pub(super) handlers: HashSet<u16>,
}

/// A message that no receive has taken.
pub(super) struct Waiting {
    heading: Heading,
    source: PeerId,
    len: usize,
    arrival: u64,
    since: Duration,
    /// The credit that it ties up.
    charge: usize,
    /// Whether it is in the queue of its class.
    is_queued: bool,
    /// That of an active message or a reply.
    header: Vec<u8>,
    body: Body,
}

enum Body {
    /// After this many bytes of a header.
    Bytes(Vec<u8>, usize),
    /// With its sender, under this offer's id.
    Offer(u32),
    /// On its way into the buffer of a receive that was dropped.
    Arriving(OperationId),
    Lost(Error),
}

impl Waiting {
    fn new(heading: Heading, source: PeerId, len: usize, arrival: u64, body: Body) -> Self {
        let (since, header) = (backlog::coarse_now(), Vec::new());
        Self { heading, source, len, arrival, since, charge: 0, is_queued: false, header, body }
    }

    pub(super) fn append(&mut self, piece: Span<'_>) {
        if let Body::Bytes(bytes, _) = &mut self.body {
            piece.append_to(bytes);
        }
    }

    fn label(&self) -> Label {
        self.heading.label(self.source.0)
    }
}

impl Inbox {
    pub(super) fn new(limit: usize) -> Self {
        let (receives, tagged, active, waiting, holders, spare, handlers) = Default::default();
        Self {
            receives,
            tagged,
            active,
            waiting,
            charged: 0,
            holders,
            spare,
            arrivals: 0,
            budget: Budget::new(limit),
            has_warned: false,
            handlers,
        }
    }

    /// Whether no receive and no message could come before a new receive.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, pattern: &Pattern) -> bool {
        self.receives.has_none_beside(&pattern.label) && self.tagged.is_empty()
    }

    /// The waiting message that a receive would take. It is an error if there is none, and none can come.
    #[inline(always)]
    pub(super) fn find(&mut self, pattern: &Pattern, peers: &Peers) -> Result<Option<u32>> {
        let (waiting, source) = (self.tagged.find(pattern), PeerId(pattern.label.source));
        if waiting.is_none() && source.0 != ANY_PEER && peers[source].is_down() {
            peers[source].check()?;
        }
        Ok(waiting)
    }

    /// Takes the next active message out of its queue. Senders take turns.
    pub(super) fn next_active(&mut self) -> Option<u32> {
        self.active.find(&Pattern::default()).inspect(|&number| self.unqueue(number))
    }

    pub(super) fn describe(&self, number: u32) -> Completion {
        let Waiting { heading, source, len, .. } = &self.waiting[number as usize];
        describe(heading, *source, *len)
    }

    /// The header of a claimed message, with the id of the call that it makes.
    pub(super) fn take_header(&mut self, number: u32) -> (Vec<u8>, Option<u64>) {
        let message = &mut self.waiting[number as usize];
        (std::mem::take(&mut message.header), message.heading.call())
    }

    /// Gives a message that has come whole, or been announced, to whoever takes it, or queues it.
    pub(super) fn file(
        &mut self,
        message: Waiting,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let number = self.store(message, operations);
        self.route(number, Messages::push, peers, operations);
    }

    fn store(&mut self, mut message: Waiting, operations: &mut Operations) -> u32 {
        let number = self.waiting.vacant_key() as u32;
        match &message.body {
            Body::Bytes(bytes, header) => message.header.extend_from_slice(&bytes[..*header]),
            Body::Arriving(orphan) => operations.set_orphan(*orphan, Some(Orphan::Waiting(number))),
            Body::Offer(_) | Body::Lost(_) => {}
        }
        self.charged += message.charge;
        self.waiting.insert(message);
        number
    }

    /// `enqueue` finds its place, should it have to wait.
    fn route(
        &mut self,
        number: u32,
        enqueue: fn(&mut Messages, u32, Label, u64),
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let message = &mut self.waiting[number as usize];
        let (label, arrival) = (message.label(), message.arrival);
        match message.heading.class {
            Class::Tagged => match self.receives.find(&label) {
                Some(receive) => {
                    self.receives.remove(receive);
                    return self.deliver(number, operations.id_at(receive), peers, operations);
                }
                None => enqueue(&mut self.tagged, number, label, arrival),
            },
            Class::Active if self.handlers.contains(&(label.tag as u16)) => {
                enqueue(&mut self.active, number, label, arrival);
                operations.calls.ensure_messages(self.active.len());
            }
            Class::Active => return self.refuse(number, peers, operations),
            Class::Reply => return self.answer_call(number, peers, operations),
        }
        message.is_queued = true;
        operations.news += 1;
    }

    /// Drops an active message that has no handler.
    #[cold]
    fn refuse(&mut self, number: u32, peers: &mut Peers, operations: &mut Operations) {
        let Waiting { heading, source, .. } = self.waiting[number as usize];
        if let Some(call) = heading.call() {
            peers.tell(source, |peer| peer.refuse_call(call, heading.tag, Refusal::UnknownHandler));
        } else if peers.tell(source, |peer| peer.refuse_message(heading.tag)) == Some(true) {
            let (peer, handler) = (&peers[source].info, heading.tag);
            contain_panic(
                || tracing::warn!(%peer, handler, "dropped an active message: no handler has its id"),
            );
        }
        self.discard(number, peers, operations);
    }

    fn unqueue(&mut self, number: u32) {
        let message = &mut self.waiting[number as usize];
        if std::mem::take(&mut message.is_queued) {
            let is_tagged = message.heading.class == Class::Tagged;
            if is_tagged { &mut self.tagged } else { &mut self.active }.remove(number);
        }
    }

    /// Takes a message out for good, and frees its credit.
    fn take(&mut self, number: u32, peers: &mut Peers) -> Waiting {
        self.unqueue(number);
        let message = self.waiting.remove(number as usize);
        self.charged -= message.charge;
        self.free_credit(message.source, message.charge, peers);
        message
    }

    pub(super) fn discard(&mut self, number: u32, peers: &mut Peers, operations: &mut Operations) {
        let Waiting { source, body, .. } = self.take(number, peers);
        match body {
            Body::Offer(offer) => _ = peers.tell(source, |peer| peer.decline(offer, None)),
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

    pub(super) fn on_withdraw(&mut self, id: PeerId, offer: u32, peers: &mut Peers) {
        let Some(number) = peers[id].offers.number_of(offer) else { return };
        match &mut self.waiting[number as usize] {
            Waiting { is_queued: true, .. } => drop(self.take(number, peers)),
            Waiting { body, .. } => *body = Body::Lost(Refusal::Withdrawn.to_error(0, &[])),
        }
        peers.tell(id, |peer| peer.decline(offer, Some(Refusal::Withdrawn)));
    }

    /// Gives up the message that was arriving when its link went down.
    pub(super) fn abandon(&mut self, partial: Waiting) {
        self.budget.repay(partial.charge);
    }

    /// A peer's offers can no longer be fetched. Receives that match them learn why.
    pub(super) fn void_offers(&mut self, id: PeerId, error: &Error, peers: &mut Peers) {
        self.holders.remove(&id);
        for &number in peers[id].offers.void_waiting() {
            self.waiting[number as usize].body = Body::Lost(error.clone());
        }
    }

    /// Forgets those of `numbers` that are still voided offers of a peer which has gone. Some cost no
    /// credit, so nothing else would bound them.
    pub(super) fn drop_lost(&mut self, id: PeerId, numbers: &[u32], peers: &mut Peers) {
        let is_void = |message: &Waiting| {
            matches!(message.body, Body::Lost(_))
                && (message.source, message.heading.class, message.is_queued)
                    == (id, Class::Tagged, true)
        };
        for &number in numbers {
            if self.waiting.get(number as usize).is_some_and(is_void) {
                self.take(number, peers);
            }
        }
    }
}

fn describe(heading: &Heading, source: PeerId, len: usize) -> Completion {
    let immediate = heading.immediate.filter(|_| heading.class == Class::Tagged);
    Completion { value: len as u64, tag: heading.tag, source: source.0, immediate, output: None }
}
