//! Starting puts, gets, atomics and flushes, and the order between them.
//!
//! Callers have checked bounds, alignment and rights.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Peer;
use super::awaited::{Expected, Request};
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::keys::UnpackedKey;
use crate::engine::operations::{self, OperationId, Operations};
use crate::error::Result;
use crate::memory::atomic::{Operator, Signal, Update};
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::epochs::{Epoch, Epochs};
use crate::protocol::frame::{Header, Kind, flag};
use crate::transport::slice::Unflushed;

/// What waits for transfers that started before it.
#[derive(Default)]
pub(in crate::engine) struct Order {
    pub(super) epochs: Epochs<Barrier>,
    /// Each waits for the rest of its own put, and for the signals before it.
    signals: VecDeque<(OperationId, Epoch, Arc<UnpackedKey>, Signal)>,
    /// Whether the peer's CPU has been given work without a reply since the last flush.
    pub(in crate::engine) has_unflushed: bool,
}

pub(super) enum Barrier {
    /// Of this key, or of the endpoint.
    Flush(OperationId, Option<Arc<UnpackedKey>>),
    /// Of this handle.
    Release(u64),
}

/// An operation being started. It gets its id when the first of its parts has to wait.
pub(in crate::engine) struct Starting<'a> {
    pub(in crate::engine) id: Option<OperationId>,
    pub(in crate::engine) purpose: operations::Purpose,
    pub(in crate::engine) operations: &'a mut Operations,
}

impl Order {
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.epochs.is_idle()
    }

    pub(super) fn has_signals(&self) -> bool {
        !self.signals.is_empty()
    }
}

impl Peer {
    /// Puts a short put into the link, if nothing is in its way.
    #[inline(always)]
    pub(in crate::engine) fn put_at_once(
        &mut self,
        key: &UnpackedKey,
        data: Span<'_>,
        offset: usize,
    ) -> bool {
        let is_taken = match key.terms.rails {
            _ if !self.is_clear => false,
            0 => {
                key.mapped.is_none()
                    && self.send_unanswered(
                        Header::new(Kind::Put, [key.handle(), offset as u64, 0]),
                        data,
                    )
            }
            _ => self.link.write_short(key.place(offset), data),
        };
        if is_taken {
            self.count_put(data.len());
        }
        is_taken
    }

    /// Gives a short put to an adapter, if that needs no further care.
    #[inline(always)]
    pub(in crate::engine) fn write_now(
        &mut self,
        key: &UnpackedKey,
        data: Span<'_>,
        offset: usize,
    ) -> bool {
        let is_taken = self.is_clear && self.link.write_now(key.place(offset), data);
        if is_taken {
            self.count_put(data.len());
        }
        is_taken
    }

    #[inline(always)]
    fn count_put(&mut self, len: usize) {
        self.counters.puts += 1;
        self.counters.bytes_sent += len as u64;
    }

    #[inline(always)]
    pub(in crate::engine) fn put(
        &mut self,
        starting: &mut Starting<'_>,
        key: &Arc<UnpackedKey>,
        data: Span<'static>,
        offset: usize,
    ) {
        if data.is_empty() || !self.put_at_once(key, data, offset) {
            self.count_put(data.len());
            self.queue(starting, Purpose::Put(key.clone()), data, offset);
        }
    }

    pub(in crate::engine) fn get(
        &mut self,
        starting: &mut Starting<'_>,
        key: &Arc<UnpackedKey>,
        sink: SpanMut<'static>,
        offset: usize,
    ) {
        self.counters.gets += 1;
        self.counters.bytes_received = self.counters.bytes_received.wrapping_add(sink.len() as u64);
        self.queue(starting, Purpose::Get(key.clone(), sink), sink.readable(), offset);
    }

    #[inline(never)]
    fn queue(
        &mut self,
        starting: &mut Starting<'_>,
        purpose: Purpose,
        local: Span<'static>,
        offset: usize,
    ) {
        if !local.is_empty() || matches!(purpose, Purpose::Atomic(..)) {
            let (operation, epoch) = (self.add_part(starting), Some(self.order.epochs.join()));
            self.bulk.push(Transfer { epoch, ..Transfer::new(operation, purpose, local, offset) });
        }
    }

    fn add_part(&self, Starting { id, purpose, operations }: &mut Starting<'_>) -> OperationId {
        let id = *id.get_or_insert_with(|| operations.begin(self.id, *purpose));
        operations.add_part(id);
        id
    }

    /// Gives a signal after the pieces of the put that is being started.
    pub(in crate::engine) fn signal(
        &mut self,
        starting: &mut Starting<'_>,
        key: &Arc<UnpackedKey>,
        signal: Signal,
    ) {
        let is_next = starting.id.is_none() && !self.order.has_signals() && key.mapped.is_none();
        if !(is_next
            && self.is_clear
            && self.send_unanswered(signal_header(key, signal), Span::EMPTY))
        {
            let (operation, epoch) = (self.add_part(starting), self.order.epochs.join());
            self.order.signals.push_back((operation, epoch, key.clone(), signal));
        }
    }

    pub(in crate::engine) fn atomic(
        &mut self,
        starting: &mut Starting<'_>,
        key: &Arc<UnpackedKey>,
        offset: usize,
        update: Update,
        fetch: bool,
    ) {
        self.counters.atomics += 1;
        // An adapter has only these two. The owner makes the others out of them.
        if key.terms.atomic_rails != 0
            && update.wide
            && matches!(update.operator, Operator::Add | Operator::CompareSwap)
        {
            return self.queue(starting, Purpose::Atomic(key.clone(), update), Span::EMPTY, offset);
        } else if fetch {
            let (operation, epoch) = (self.add_part(starting), self.order.epochs.join());
            return self.request_atomic(key, offset, update, operation, Some(epoch));
        }
        let (header, expected) =
            (atomic_header(key, offset, update), update.expected.to_le_bytes());
        if !(self.is_clear && self.send_unanswered(header, Span::of(&expected))) {
            let operation = self.add_part(starting);
            self.order.has_unflushed = true;
            self.request(Frame::word(header, update.expected).of(operation));
        }
    }

    /// Has the peer's CPU run an atomic, and answer.
    pub(super) fn request_atomic(
        &mut self,
        key: &UnpackedKey,
        offset: usize,
        update: Update,
        operation: OperationId,
        epoch: Option<Epoch>,
    ) {
        let frame =
            Frame::word(atomic_header(key, offset, update).flagged(flag::FETCH), update.expected);
        self.request(frame.awaited_by(Request { operation, epoch, expected: Expected::Word }));
    }

    /// Puts a frame that gets no reply straight into the link, if there is room.
    #[inline(always)]
    fn send_unanswered(&mut self, header: Header, payload: Span<'_>) -> bool {
        self.order.has_unflushed = true;
        self.link.send_whole(header.carrying(payload.len()), payload)
    }

    /// Flushes the endpoint. With a key, only that key's refusals are reported.
    #[inline]
    pub(in crate::engine) fn flush(
        &mut self,
        starting: &mut Starting<'_>,
        key: Option<&Arc<UnpackedKey>>,
    ) -> Result<()> {
        if !self.has_unflushed() {
            // For what went through a mapping.
            fence(Ordering::SeqCst);
            return self.keys.take_refusal(key.map(|key| &**key), true).map_or(Ok(()), Err);
        }
        let operation = self.add_part(starting);
        self.order.epochs.close(Barrier::Flush(operation, key.cloned()));
        Ok(())
    }

    /// Whether what has started will take effect before whatever starts now, with no flush.
    #[inline]
    pub(in crate::engine) fn is_in_order(&self) -> bool {
        self.is_clear
            && self.order.is_idle()
            && (self.unflushed() == Unflushed::Nothing || self.link.keeps_order())
    }

    /// Whether a flush would have anything to wait for.
    #[inline(always)]
    pub(in crate::engine) fn has_unflushed(&self) -> bool {
        !self.order.is_idle() || self.unflushed() != Unflushed::Nothing
    }

    #[inline(always)]
    fn unflushed(&self) -> Unflushed {
        if self.order.has_unflushed { Unflushed::Frames } else { self.link.unflushed() }
    }

    pub(super) fn request_flush(
        &mut self,
        operation: OperationId,
        key: Option<Arc<UnpackedKey>>,
        epoch: Option<Epoch>,
    ) {
        self.order.has_unflushed = false;
        let request = Request { operation, epoch, expected: Expected::Flush(key) };
        self.request(Frame::bare(Header::with(Kind::Flush, 0)).awaited_by(request));
    }

    /// Starts the signals, flushes and releases whose transfers have ended.
    #[inline]
    pub(super) fn release_ordered(&mut self, operations: &mut Operations) {
        while let Some(&(id, ..)) = self.order.signals.front()
            && operations.pending(id).is_none_or(|operation| operation.parts == 1)
            && let Some((_, epoch, key, signal)) = self.order.signals.pop_front()
        {
            self.give_signal(id, &key, signal, operations);
            self.order.epochs.leave(epoch);
        }
        while let Some((barrier, epoch)) = self.order.epochs.next_due() {
            match (barrier, self.unflushed()) {
                (Barrier::Flush(operation, key), Unflushed::Frames) => {
                    self.request_flush(operation, key, Some(epoch))
                }
                (Barrier::Flush(operation, key), Unflushed::Writes) => {
                    let probe = Transfer::new(operation, Purpose::Probe(key), Span::EMPTY, 0);
                    self.bulk.insert(0, Transfer { epoch: Some(epoch), ..probe });
                }
                (Barrier::Flush(operation, key), Unflushed::Nothing) => {
                    fence(Ordering::SeqCst);
                    let refusal = self
                        .keys
                        .take_refusal(key.as_deref(), operations.pending(operation).is_some());
                    operations.end_part(operation, refusal);
                    self.order.epochs.leave(epoch);
                }
                (Barrier::Release(handle), _) => {
                    self.request(Frame::bare(Header::with(Kind::Release, handle)));
                    self.order.epochs.leave(epoch);
                }
            }
        }
    }

    /// A signal is never given without all of its data.
    fn give_signal(
        &mut self,
        id: OperationId,
        key: &UnpackedKey,
        signal: Signal,
        operations: &mut Operations,
    ) {
        let Some(operation) = operations.pending(id) else { return };
        match (operation.error.as_ref().or(operation.stop()).cloned(), &key.mapped) {
            (Some(error), _) => operations.end_part(id, Some(error)),
            (None, Some(mapped)) if mapped.is_live() => {
                signal.give(mapped.for_put());
                if mapped.has_sleepers() {
                    self.notify(key, signal.offset);
                }
                operations.finish_part(id);
            }
            (None, _) => {
                self.order.has_unflushed = true;
                self.request(Frame::bare(signal_header(key, signal)).of(id));
            }
        }
    }

    /// Tells a mapped region's owner, who sleeps, of a signal.
    pub(in crate::engine) fn notify(&mut self, key: &UnpackedKey, offset: usize) {
        self.request(Frame::bare(Header::new(Kind::Notify, [key.handle(), offset as u64, 0])));
    }
}

fn signal_header(key: &UnpackedKey, Signal { offset, update }: Signal) -> Header {
    Header::new(Kind::Signal, [key.handle(), offset as u64, update.operand])
        .flagged(update.operator as u8)
}

fn atomic_header(key: &UnpackedKey, offset: usize, update: Update) -> Header {
    let flags = update.operator as u8 | if update.wide { flag::WIDE } else { 0 };
    Header::new(Kind::Atomic, [key.handle(), offset as u64, update.operand]).flagged(flags)
}
