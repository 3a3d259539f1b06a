//! Starting puts, gets, atomics and flushes that do not go through a mapping, and taking their replies.
//!
//! Callers have checked bounds, alignment and rights.

use std::sync::atomic::{Ordering, fence};

use zerocopy::IntoBytes;

use super::inbound::Target;
use super::operations::{OperationId, Purpose};
use super::outbound::{Awaited, Job, Payload};
use super::peer::PeerId;
use super::unpacked_key::UnpackedKey;
use super::{Engine, Peers, Started};
use crate::memory::atomic::{Operator, Update};
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind, Refusal, Terms, WHOLE, flag};
use crate::protocol::violation;
use crate::transport::Link;
use crate::transport::verbs::Native;
use crate::{Result, Signal};

/// Local bytes, and the offset in the region that they go to or come from.
pub(crate) type Transfer<const WRITE: bool> = (Span<'static, WRITE>, usize);

/// An operation being started. It gets an operation when the first of its parts has to wait.
struct Starting {
    peer: PeerId,
    operation: Option<OperationId>,
}

impl Engine {
    /// Does a small put within this call, if nothing is in its way.
    #[inline(always)]
    pub(crate) fn put_at_once(
        &mut self,
        key: &UnpackedKey,
        data: Span<'_>,
        offset: usize,
    ) -> Option<Result<()>> {
        let (id, peer) = (key.peer, &mut self.peers[key.peer.index()]);
        (peer.clear && key.holds() && key.mapped.is_none() && self.gathering == 0).then_some(())?;
        let header = Header::new(Kind::Put, [key.handle, offset as u64, 0]).carrying(data.len());
        let is_native = key.has(Terms::NATIVE);
        let is_taken = match &mut peer.link {
            Link::Verbs(link) if is_native => {
                link.write_inline(&mut self.fabric, data, key.remote(offset), false)
            }
            link => link.send_whole(&mut self.fabric, header, data),
        };
        is_taken.then_some(())?;
        peer.unflushed |= !is_native;
        peer.counters.puts += 1;
        peer.counters.bytes_sent += data.len() as u64;
        Some(match &mut peer.link {
            Link::Verbs(link) => link.post().map_err(|error| self.lose(id, error)),
            _ => self.end_operation(id),
        })
    }

    #[inline]
    pub(crate) fn put(
        &mut self,
        key: &UnpackedKey,
        pieces: impl Iterator<Item = Transfer<false>>,
        signal: Option<Signal>,
    ) -> Started {
        let mut starting = self.begin(key)?;
        for (data, offset) in pieces {
            let peer = &mut self.peers[key.peer.index()];
            peer.counters.puts += 1;
            peer.counters.bytes_sent += data.len() as u64;
            match &mut peer.link {
                _ if data.is_empty() => {}
                Link::Verbs(link) if key.has(Terms::NATIVE) => {
                    let (remote, keep) = (key.remote(offset), self.gathering > 0);
                    if !(peer.clear && link.write_inline(&mut self.fabric, data, remote, keep)) {
                        self.queue(&mut starting, Job::Native(Native::write(data, remote)));
                    }
                }
                _ => {
                    let header = Header::new(Kind::Put, [key.handle, offset as u64, 0]);
                    if !self.try_unanswered(key.peer, header, data) {
                        self.queue(&mut starting, Job::local(header, data));
                    }
                }
            }
        }
        if let Some(Signal { offset, update }) = signal {
            let header = Header::new(Kind::Signal, [key.handle, offset as u64, update.operand])
                .flagged(update.operator as u8);
            if !self.try_unanswered(key.peer, header, Span::EMPTY) {
                self.queue(&mut starting, Job::bare(header));
            }
        }
        self.end(starting)
    }

    pub(crate) fn get(
        &mut self,
        key: &UnpackedKey,
        pieces: impl Iterator<Item = Transfer<true>>,
    ) -> Started {
        let mut starting = self.begin(key)?;
        for (sink, offset) in pieces {
            let counters = &mut self.peers[key.peer.index()].counters;
            counters.gets += 1;
            counters.bytes_received = counters.bytes_received.wrapping_add(sink.len() as u64);
            let header = Header::new(Kind::Get, [key.handle, offset as u64, sink.len() as u64]);
            match sink.len() {
                0 => {}
                _ if key.has(Terms::NATIVE) => {
                    self.queue(&mut starting, Job::Native(Native::read(sink, key.remote(offset))))
                }
                _ => self.queue(&mut starting, Job::Frame(header, Payload::Reply(sink), None)),
            }
        }
        self.end(starting)
    }

    pub(crate) fn atomic(
        &mut self,
        key: &UnpackedKey,
        offset: usize,
        update: Update,
        fetch: bool,
    ) -> Started {
        let mut starting = self.begin(key)?;
        self.peers[key.peer.index()].counters.atomics += 1;
        let compares = update.operator == Operator::CompareSwap;
        // An adapter has only these two. The owner makes the others out of them.
        if key.has(Terms::NATIVE_ATOMICS)
            && update.wide
            && (compares || update.operator == Operator::Add)
        {
            let native = Native::Atomic(
                key.remote(offset),
                update.operand,
                compares.then_some(update.expected),
            );
            self.queue(&mut starting, Job::Native(native));
            return self.end(starting);
        }
        let flags = update.operator as u8
            | if update.wide { flag::WIDE } else { 0 }
            | if fetch { flag::FETCH } else { 0 };
        let header =
            Header::new(Kind::Atomic, [key.handle, offset as u64, update.operand]).flagged(flags);
        let expected = update.expected.to_le_bytes();
        if fetch || !self.try_unanswered(key.peer, header, Span::of(expected.as_bytes())) {
            self.queue(
                &mut starting,
                Job::Frame(header.carrying(8), Payload::Word(expected), None),
            );
        }
        self.end(starting)
    }

    /// Tells a mapped region's owner, who sleeps, of a signal.
    pub(crate) fn notify(&mut self, key: &UnpackedKey) {
        if self.check_key(key).is_ok() {
            self.request(
                key.peer,
                OperationId::NONE,
                Job::bare(Header::with(Kind::Notify, key.handle)),
            );
            self.launch(key.peer, OperationId::NONE);
        }
    }

    pub(crate) fn flush(&mut self, id: PeerId) -> Started {
        let peer = &mut self.peers[id.index()];
        peer.check()?;
        // For what went through a mapping.
        fence(Ordering::SeqCst);
        let mut starting = Starting { peer: id, operation: None };
        let is_served =
            std::mem::take(&mut peer.unflushed) || !peer.awaited.is_empty() || peer.has_backlog();
        let (has_written, is_reading) = match &mut peer.link {
            Link::Verbs(link) => (link.has_unflushed_writes(), link.is_reading()),
            _ => (false, false),
        };
        if is_served {
            self.queue(&mut starting, Job::Drain);
            self.queue(&mut starting, Job::bare(Header::with(Kind::Flush, 0)));
        } else if has_written || is_reading {
            self.queue(&mut starting, Job::Native(Native::Probe));
        }
        let started = self.end(starting);
        self.pump_all();
        started
    }

    /// Orders what has started before what will. That takes a flush where the link does not keep order.
    pub(crate) fn fence(&mut self, id: PeerId) -> Started {
        let peer = &self.peers[id.index()];
        let in_order = match &peer.link {
            Link::Tcp(_) => true,
            Link::Verbs(link) => !peer.unflushed && !link.is_reading(),
            _ => !peer.unflushed,
        };
        if in_order && peer.clear && peer.awaited.is_empty() {
            fence(Ordering::SeqCst);
            return Ok(None);
        }
        self.flush(id)
    }

    #[inline(always)]
    fn begin(&mut self, key: &UnpackedKey) -> Result<Starting> {
        self.check_key(key).map(|()| Starting { peer: key.peer, operation: None })
    }

    /// Puts a frame that gets no reply straight into the link, if that is possible.
    #[inline(always)]
    fn try_unanswered(&mut self, id: PeerId, header: Header, payload: Span<'_>) -> bool {
        let peer = &mut self.peers[id.index()];
        peer.unflushed = true;
        peer.clear
            && peer.link.send_whole(&mut self.fabric, header.carrying(payload.len()), payload)
    }

    #[inline(never)]
    fn queue(&mut self, starting: &mut Starting, job: Job) {
        let operation = *starting
            .operation
            .get_or_insert_with(|| self.operations.begin(starting.peer, Purpose::Plain));
        self.request(starting.peer, operation, job);
    }

    #[inline(always)]
    fn end(&mut self, Starting { peer, operation }: Starting) -> Started {
        match operation {
            Some(operation) => Ok(Some(self.launch(peer, operation))),
            None => self.end_operation(peer).map(|()| None),
        }
    }

    pub(super) fn on_reply(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let peer = self.peers.live(id).ok_or_else(|| violation("a frame after its end"))?;
        let Awaited { operation, request, sink } =
            peer.awaited.pop_front().ok_or_else(|| violation("a reply to nothing"))?;
        let refusal = Refusal::from_code(header.flags());
        if request.is(Kind::Get) && refusal.is_none() && header.len() == sink.len() {
            return self.begin_payload(id, header.len(), Target::Operation(operation, sink), bytes);
        }
        if header.len() > WHOLE || request.is(Kind::Get) && refusal.is_none() {
            return Err(violation("a reply of the wrong length"));
        }
        if let Some(refusal) = refusal {
            let attempt = if request.is(Kind::Unpack) { "unpack a key" } else { "use the region" };
            let error = refusal.to_error(header.a, &bytes.to_vec());
            self.operations.fail_part(
                operation,
                error.context(format_args!("cannot {attempt} of {}", peer.info)),
            );
        } else if request.is(Kind::Unpack) {
            self.on_terms(
                id,
                operation,
                bytes.read().ok_or_else(|| violation("a short answer to a key"))?,
            );
        } else if let Some(pending) = self.operations.pending(operation) {
            pending.value = header.a;
            if request.is(Kind::Flush) {
                pending.error = peer.refusal.take();
            }
            self.operations.finish_part(operation);
        } else if request.is(Kind::Flush) {
            // The flush was cancelled, so the next one must not take it for done.
            peer.unflushed = true;
        }
        Ok(())
    }
}
