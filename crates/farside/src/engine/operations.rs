//! The operations in flight, by their ids.
//!
//! An operation has parts, such as slices, and ends with the last. Whatever refers to its buffer checks
//! that it is still pending before touching that, so ending it is all that it takes to cancel. One that
//! cannot end at once is pinned.

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use smallbox::SmallBox;
use smallbox::space::S4;

use super::calls::Calls;
use super::completions::{CompletionQueues, Entry};
use super::peer::keys::UnpackedKey;
use super::peer::{Info, PeerId};
use crate::connect::Incoming;
use crate::error::Error;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::spans::Spans;
use crate::protocol::matching::Label;

/// Names an operation. A later one in the same place has another generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OperationId(NonZeroU64);

impl OperationId {
    /// For work that nobody waits for. No other is ordered after it.
    pub(crate) const NONE: Self = Self(NonZeroU64::MAX);
    /// No other is ordered before it.
    pub(super) const FIRST: Self = Self(NonZeroU64::MIN);

    /// It is one word, so that results which hold it stay in registers.
    #[inline(always)]
    fn new(index: u32, generation: NonZeroU32) -> Self {
        Self(NonZeroU64::from(generation) | u64::from(index) << 32)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        (self.0.get() >> 32) as u32
    }

    #[inline(always)]
    fn names(self, operation: &Operation) -> bool {
        self.0.get() as u32 == operation.generation.get()
    }

    /// The form in which a call's id travels.
    pub(super) fn to_word(self) -> u64 {
        self.0.get()
    }

    pub(super) fn from_word(word: u64) -> Self {
        NonZeroU64::new(word).map_or(Self::NONE, Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Something that code outside the engine carries out.
    Plain,
    Send,
    /// A send, with one more part for its reply.
    Call,
    Put,
    Get,
    Atomic,
    Flush,
    Unpack,
    /// A receive that waits for a message.
    Posted,
    /// A receive that has its message.
    Matched,
    /// Such a receive that was dropped. No adapter begins to write its buffer any more.
    Dropped,
    /// The receive of a message that the user has claimed.
    Claimed,
    Connect,
    Accept,
    /// A wait for a word.
    Waiting,
    /// A wait for a completion queue's next entry.
    Dequeue,
    /// A wait for the endpoint to end, in whatever way.
    Ending,
    /// A wait for a close, which fails unless everything was delivered.
    Closing,
}

/// What a receive does with its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takes {
    /// All its bytes, or else it fails.
    Whole,
    /// As many bytes as fit.
    Prefix,
    /// No bytes: it gives the message itself.
    Claim,
}

/// What an operation made.
#[derive(Debug)]
pub enum Output {
    Endpoint(Arc<Info>),
    UnpackedKey(Arc<UnpackedKey>),
    /// With its listener's number.
    Caller(u64, Incoming),
    /// A message that is claimed, by its number in the inbox.
    Message(u32),
}

/// What a finished operation reports.
#[derive(Debug, Default)]
pub struct Completion {
    /// A word, or a message's length.
    pub(crate) value: u64,
    pub(crate) tag: u64,
    pub(crate) source: u64,
    pub(crate) immediate: Option<u64>,
    pub(crate) output: Option<Box<Output>>,
}

/// The buffer of a request that was dropped in flight.
pub type Retained = SmallBox<dyn Send, S4>;

/// What becomes of the message that a dropped receive is still getting.
#[derive(Clone, Copy, Debug)]
pub(super) enum Orphan {
    /// It waits, under this number, for another receive.
    Waiting(u32),
    /// This receive has matched it since.
    Next(OperationId),
}

/// The engine's lists that must hear of an operation's end, even if its request is dropped.
#[derive(Default)]
pub(super) struct Listeners {
    /// Whether a thread has gone to sleep until it ends.
    pub(super) has_follower: bool,
    /// Whether it waits for a word.
    pub(super) is_watch: bool,
}

/// What most operations never need.
#[derive(Default)]
pub(super) struct Extra {
    pub(super) waker: Option<Waker>,
    pub(super) has_callback: bool,
    pub(super) listeners: Listeners,
    /// Where a connect goes.
    pub(super) address: Option<Box<str>>,
    /// The worker's flush that this flush is a part of, and the parts of a worker's flush.
    pub(super) whole: Option<OperationId>,
    pub(super) flushes: Vec<OperationId>,
    pub(super) detached: bool,
    pub(super) retained: Option<Retained>,
    pub(super) orphan: Option<Orphan>,
    pub(super) deadline: Option<Instant>,
    /// The endpoint's activity when a deadline last found the operation impossible to cancel.
    pub(super) overdue: Option<u64>,
    /// Why it is being cancelled.
    pub(super) stop: Option<Error>,
    /// A send's offer that is not accepted yet.
    pub(super) offer: Option<u32>,
    /// A send's number among the messages that are held back.
    pub(super) held_back: Option<u32>,
    pub(super) awaits_reply: bool,
    /// A receive's buffers, if it has a list of them.
    pub(super) list: Option<Spans<true>>,
    pub(super) output: Option<Box<Output>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    Pending,
    Done,
}

pub(super) struct Operation {
    generation: NonZeroU32,
    state: State,
    pub(super) purpose: Purpose,
    has_extra: bool,
    /// Steps still to finish.
    pub(super) parts: u32,
    pub(super) pins: u32,
    /// The endpoint whose end ends the operation.
    pub(super) peer: PeerId,
    pub(super) value: u64,
    /// A receive's buffer, and then its message's label and place in time.
    pub(super) sink: SpanMut<'static>,
    pub(super) takes: Takes,
    pub(super) label: Label,
    pub(super) immediate: Option<u64>,
    pub(super) arrival: u64,
    /// No byte of the buffer beyond this has been written.
    pub(super) filled: usize,
    pub(super) error: Option<Error>,
    /// Its place in a completion queue, until it ends.
    pub(super) entry: Option<Entry>,
    extra: Extra,
}

impl Operation {
    #[inline(always)]
    pub(super) fn is_done(&self) -> bool {
        self.state == State::Done
    }

    #[inline(always)]
    pub(super) fn is_plain_success(&self) -> bool {
        self.is_done() && !self.has_extra && self.error.is_none()
    }

    /// Without what it has made.
    #[inline(always)]
    pub(super) fn completion(&self) -> Completion {
        let (tag, source) = (self.label.tag, self.peer.0);
        Completion { value: self.value, tag, source, immediate: self.immediate, output: None }
    }

    /// Tells a receive what message it has.
    #[inline(always)]
    pub(super) fn match_up(
        &mut self,
        label: Label,
        immediate: Option<u64>,
        len: usize,
        arrival: u64,
    ) {
        (self.purpose, self.pins) = (Purpose::Matched, 1);
        (self.label, self.immediate) = (label, immediate);
        (self.value, self.arrival) = (len as u64, arrival);
    }

    /// Why it is being cancelled, if it is.
    pub(super) fn stop(&self) -> Option<&Error> {
        self.extra.stop.as_ref()
    }

    /// Where a receive puts its message.
    pub(super) fn sinks(&self) -> Spans<true> {
        self.extra.list.clone().unwrap_or(Spans::One(self.sink))
    }

    /// What it has besides, to look at.
    pub(super) fn extras(&self) -> &Extra {
        &self.extra
    }

    pub(super) fn extra(&mut self) -> &mut Extra {
        self.has_extra = true;
        &mut self.extra
    }
}

#[derive(Default)]
pub(super) struct Operations {
    operations: Vec<Operation>,
    free: Vec<u32>,
    /// Operations that have ended and whose [`Extra`] may ask for something.
    pub(super) ended: Vec<OperationId>,
    /// By a peer's index, the operations that end with it, and some that have ended.
    by_peer: Vec<Vec<OperationId>>,
    pub(super) deadlines: BTreeSet<(Instant, OperationId)>,
    pub(super) calls: Calls,
    pub(super) completions: CompletionQueues,
    /// Counts all that a waiter could be waiting for.
    pub(super) news: u64,
    /// Whether leaving the engine takes more than unlocking it.
    pub(super) has_deferred: bool,
}

impl Operations {
    /// A pending operation with one part.
    #[inline(always)]
    pub(super) fn begin(&mut self, peer: PeerId, purpose: Purpose) -> OperationId {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let operation = &mut self.operations[index as usize];
        (operation.state, operation.purpose, operation.peer) = (State::Pending, purpose, peer);
        (operation.parts, operation.pins, operation.value) = (1, 0, 0);
        let id = OperationId::new(index, operation.generation);
        self.list_with(peer, id);
        id
    }

    #[inline(always)]
    pub(super) fn begin_receive(
        &mut self,
        source: PeerId,
        sink: SpanMut<'static>,
        takes: Takes,
    ) -> OperationId {
        let id = self.begin(source, Purpose::Posted);
        let operation = &mut self.operations[id.index() as usize];
        (operation.sink, operation.takes) = (sink, takes);
        id
    }

    /// The place for all of a message of `len` bytes, if the posted receive has one in one piece.
    #[inline(always)]
    pub(super) fn room_for(&self, receive: u32, len: usize) -> Option<SpanMut<'static>> {
        let operation = &self.operations[receive as usize];
        operation.sink.get(0, len).filter(|_| operation.takes != Takes::Claim)
    }

    /// Has a receive end with the peer whose message it has matched.
    #[inline(always)]
    pub(super) fn tie(&mut self, id: OperationId, peer: PeerId) {
        if self
            .pending(id)
            .is_some_and(|operation| std::mem::replace(&mut operation.peer, peer) != peer)
        {
            self.list_with(peer, id);
        }
    }

    #[inline(always)]
    fn list_with(&mut self, peer: PeerId, id: OperationId) {
        match self.by_peer.get_mut(peer.index()) {
            _ if peer == PeerId::NONE => {}
            Some(list) if list.len() < list.capacity() => list.push(id),
            _ => self.sweep_and_list(peer, id),
        }
    }

    /// Sweeping out ended operations only before a list would grow keeps the cost constant.
    #[inline(never)]
    fn sweep_and_list(&mut self, peer: PeerId, id: OperationId) {
        self.by_peer.resize_with(self.by_peer.len().max(peer.index() + 1), Vec::new);
        let mut list = std::mem::take(&mut self.by_peer[peer.index()]);
        list.retain(|&id| self.pending(id).is_some());
        list.reserve(list.len().max(16));
        list.push(id);
        self.by_peer[peer.index()] = list;
    }

    pub(super) fn add_part(&mut self, id: OperationId) {
        self.pending(id).into_iter().for_each(|operation| operation.parts += 1);
    }

    pub(super) fn set_orphan(&mut self, id: OperationId, orphan: Option<Orphan>) {
        self.get(id).into_iter().for_each(|operation| operation.extra().orphan = orphan);
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.operations.push(Operation {
            generation: NonZeroU32::MIN,
            state: State::Free,
            purpose: Purpose::Plain,
            has_extra: false,
            parts: 0,
            pins: 0,
            peer: PeerId::NONE,
            value: 0,
            sink: Span::EMPTY,
            takes: Takes::Whole,
            label: Label::default(),
            immediate: None,
            arrival: 0,
            filled: 0,
            error: None,
            entry: None,
            extra: Extra::default(),
        });
        self.operations.len() as u32 - 1
    }

    /// An operation that has not been freed since.
    #[inline(always)]
    pub(super) fn get(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.operations.get_mut(id.index() as usize).filter(|operation| id.names(operation))
    }

    #[inline(always)]
    pub(super) fn pending(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.get(id).filter(|operation| operation.state == State::Pending)
    }

    /// As [`Self::pending`], to look at.
    pub(super) fn peek(&self, id: OperationId) -> Option<&Operation> {
        let operation = self.operations.get(id.index() as usize)?;
        (id.names(operation) && operation.state == State::Pending).then_some(operation)
    }

    /// An operation that is not free.
    #[inline(always)]
    pub(super) fn at(&mut self, index: u32) -> &mut Operation {
        &mut self.operations[index as usize]
    }

    /// The present use of an operation that is not free.
    #[inline(always)]
    pub(super) fn id_at(&self, index: u32) -> OperationId {
        OperationId::new(index, self.operations[index as usize].generation)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = (OperationId, &Operation)> {
        let all = (0..).zip(&self.operations).filter(|(_, it)| it.state == State::Pending);
        all.map(|(index, operation)| (self.id_at(index), operation))
    }

    /// The operations that must end with a peer.
    pub(super) fn take_pending_on(&mut self, peer: PeerId) -> Vec<OperationId> {
        let mut list = self.by_peer.get_mut(peer.index()).map(std::mem::take).unwrap_or_default();
        list.retain(|&id| self.pending(id).is_some_and(|operation| operation.peer == peer));
        list
    }

    /// Finishes one part, and with the last the operation.
    #[inline(always)]
    pub(super) fn finish_part(&mut self, id: OperationId) {
        let Some(operation) = self.pending(id) else { return };
        operation.parts -= 1;
        if operation.parts == 0 {
            self.end_at(id.index());
        }
    }

    /// Finishes one part, which may have failed. The others still run their course.
    #[inline]
    pub(super) fn end_part(&mut self, id: OperationId, error: Option<Error>) {
        if let Some((error, operation)) = error.zip(self.pending(id)) {
            operation.error.get_or_insert(error);
        }
        self.finish_part(id);
    }

    /// Ends an operation, whatever its parts. Nothing may be using its buffer.
    pub(super) fn fail(&mut self, id: OperationId, error: Error) {
        if let Some(operation) = self.pending(id) {
            operation.error.get_or_insert(error);
            self.end_at(id.index());
        }
    }

    /// Finishes the part that makes something, or hands that back if the operation has ended already.
    pub(super) fn deliver(&mut self, id: OperationId, output: Output) -> Option<Output> {
        let Some(operation) = self.pending(id) else { return Some(output) };
        operation.extra().output = Some(Box::new(output));
        self.finish_part(id);
        None
    }

    /// Ends an operation that is pending.
    #[inline(always)]
    pub(super) fn end_at(&mut self, index: u32) {
        let operation = &mut self.operations[index as usize];
        operation.state = State::Done;
        self.news += 1;
        if operation.has_extra {
            self.ended.push(OperationId::new(index, operation.generation));
            self.has_deferred = true;
        }
        if let Some(entry) = operation.entry {
            operation.entry = None;
            self.end_entry(entry);
        }
    }

    /// Frees an operation that is in use, and returns it with whether its [`Extra`] must be taken.
    #[inline(always)]
    pub(super) fn free(&mut self, id: OperationId) -> (&mut Operation, bool) {
        let operation = &mut self.operations[id.index() as usize];
        operation.state = State::Free;
        operation.generation = operation.generation.saturating_add(1);
        // A stopped peer can keep an old id alive for any time, so generations must not come round.
        if operation.generation < NonZeroU32::MAX {
            self.free.push(id.index());
        }
        let has_extra = operation.has_extra;
        (operation, has_extra)
    }

    pub(super) fn take_extra(&mut self, index: u32) -> Extra {
        let operation = &mut self.operations[index as usize];
        operation.has_extra = false;
        std::mem::take(&mut operation.extra)
    }
}

impl Completion {
    pub(crate) fn into_output(self) -> Output {
        *self.output.expect("an operation that makes something delivers it or fails")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_never_names_a_later_operation() {
        let mut operations = Operations::default();
        let old = operations.begin(PeerId::NONE, Purpose::Plain);
        operations.free(old);
        operations.operations[0].generation = NonZeroU32::new(u32::MAX - 3).unwrap();
        for _ in 0..8 {
            let new = operations.begin(PeerId::NONE, Purpose::Plain);
            assert!(operations.pending(old).is_none());
            operations.free(new);
        }
    }
}
