//! The bulk lane: transfers, which go in bounded slices and in no order.
//!
//! A slice is moved by the link's adapters if they can, by a copy if the region is mapped, and
//! otherwise in a frame. A transfer ends when its bytes have been counted.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::Peer;
use super::awaited::{Expected, Request};
use super::control::Frame;
use super::keys::UnpackedKey;
use super::slices::Flight;
use super::turn::{Current, Step, TURN};
use crate::engine::operations::{self, OperationId, Operations};
use crate::error::{Error, Result};
use crate::memory::atomic::Update;
use crate::memory::bulk;
use crate::memory::grant::Grant;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::epochs::Epoch;
use crate::protocol::frame::{Header, Kind, Refusal, SliceKey, WHOLE, flag};
use crate::transport::io::Io;
use crate::transport::link::Sent;

/// A transfer of this length would not stay in the caches, so it is written around them.
const HUGE: usize = 16 << 20;
/// A longer transfer may take several slices.
const SHORT: usize = 64 << 10;
/// This many of the oldest long transfers take turns. More would make all of them end late.
const SHARING: usize = 4;

#[derive(Default)]
pub(in crate::engine) struct BulkLane {
    /// Short and long transfers that the peer asked for, and then our own. They take turns, so a
    /// short one never waits for a long one, nor an answer for something that waits for the peer.
    queues: [VecDeque<Transfer>; 4],
    next: usize,
    /// How many are queued, and their bytes.
    queued: usize,
    pub(in crate::engine) backlog: usize,
    /// Slices that the link is moving, by the ids that it knows them by.
    pub(super) flights: Slab<Flight>,
}

/// A range of some bytes to move. It is one part of its operation, and one piece of work of its epoch.
#[derive(Clone)]
pub(in crate::engine) struct Transfer {
    pub(super) operation: OperationId,
    pub(super) epoch: Option<Epoch>,
    pub(super) purpose: Purpose,
    /// The local bytes of the range, unless they are a grant's.
    pub(super) local: Span<'static>,
    /// Where the range lies in the region or the message.
    pub(super) offset: usize,
    pub(super) len: usize,
    /// The length of what it is a range of.
    pub(super) total: usize,
    /// Whether the link's adapters are not to be asked.
    pub(super) in_frames: bool,
    /// Whether a lane has failed under it before.
    pub(super) was_lost: bool,
    /// Whether an earlier slice has been split off.
    pub(super) is_continued: bool,
}

#[derive(Clone)]
pub(super) enum Purpose {
    Put(Arc<UnpackedKey>),
    /// With the local bytes again, for writing.
    Get(Arc<UnpackedKey>, SpanMut<'static>),
    Atomic(Arc<UnpackedKey>, Update),
    /// A flush of the key, or of the endpoint, that the adapter carries out.
    Probe(Option<Arc<UnpackedKey>>),
    /// The message with this offer's id.
    Message(u32),
    /// A slice of the peer's message that it has left for us to read.
    Fetch {
        offer: u32,
        slice: u32,
        key: SliceKey,
        sink: SpanMut<'static>,
    },
    /// The answer to the get with this id, which starts at `start` in the grant.
    Answer {
        grant: Arc<Grant>,
        request: u32,
        start: usize,
    },
}

impl Transfer {
    pub(super) fn new(
        operation: OperationId,
        purpose: Purpose,
        local: Span<'static>,
        offset: usize,
    ) -> Self {
        let len = local.len();
        Self {
            operation,
            epoch: None,
            purpose,
            local,
            offset,
            len,
            total: len,
            in_frames: false,
            was_lost: false,
            is_continued: false,
        }
    }

    /// The key, if this is a put or a get.
    fn key(&self) -> Option<&Arc<UnpackedKey>> {
        if let Purpose::Put(key) | Purpose::Get(key, _) = &self.purpose { Some(key) } else { None }
    }

    fn queue(&self) -> usize {
        let is_own = !matches!(self.purpose, Purpose::Fetch { .. } | Purpose::Answer { .. });
        2 * usize::from(is_own) + usize::from(self.total > SHORT)
    }

    fn keep(&mut self, skipped: usize, len: usize) {
        (self.local, self.offset, self.len) =
            (self.local.skip(skipped).first(len), self.offset + skipped, len);
        if let Purpose::Get(_, sink) = &mut self.purpose {
            *sink = sink.skip(skipped).first(len);
        }
    }
}

impl BulkLane {
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.queued == 0 && self.flights.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_queued(&self) -> bool {
        self.queued > 0
    }

    #[inline(always)]
    pub(super) fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    /// How many transfers the peer has asked for, and not yet got.
    pub(in crate::engine) fn answers(&self) -> usize {
        self.queues[0].len() + self.queues[1].len()
    }

    pub(super) fn push(&mut self, transfer: Transfer) {
        self.insert(usize::MAX, transfer);
    }

    pub(super) fn insert(&mut self, place: usize, transfer: Transfer) {
        (self.queued, self.backlog) = (self.queued + 1, self.backlog.wrapping_add(transfer.len));
        let queue = &mut self.queues[transfer.queue()];
        queue.insert(place.min(queue.len()), transfer);
    }

    fn pop(&mut self, queue: usize) -> Option<Transfer> {
        let transfer = self.queues[queue].pop_front()?;
        (self.queued, self.backlog) = (self.queued - 1, self.backlog.wrapping_sub(transfer.len));
        Some(transfer)
    }
}

impl Peer {
    /// Moves one slice, of the next queue that can.
    pub(super) fn step_bulk(&mut self, operations: &mut Operations, io: &mut Io) -> Result<Step> {
        let mut outcome = Step::Waiting;
        for _ in 0..self.bulk.queues.len() {
            self.bulk.next = (self.bulk.next + 1) % self.bulk.queues.len();
            let Some(transfer) = self.bulk.pop(self.bulk.next) else { continue };
            match self.step_transfer(transfer, operations, io)? {
                Step::Waiting => {}
                Step::Full if self.current.is_none() => outcome = Step::Full,
                step => return Ok(step),
            }
        }
        Ok(outcome)
    }

    fn step_transfer(
        &mut self,
        mut transfer: Transfer,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<Step> {
        if let Some(key) = transfer.key() {
            // Between two slices, a put or a get can still be called off.
            let stop = match operations.pending(transfer.operation) {
                None => None,
                Some(_) if key.is_stale() => Some(self.refuse_transfer(&transfer)),
                Some(operation) if operation.stop().is_some() => operation.stop().cloned(),
                Some(_) if key.mapped.is_some() => {
                    return Ok(self.copy_mapped(transfer, operations));
                }
                Some(_) => return self.move_slice(transfer, operations, io),
            };
            self.retire(&mut transfer, stop, operations);
            return Ok(Step::Moved(0));
        } else if matches!(transfer.purpose, Purpose::Fetch { .. })
            && operations
                .pending(transfer.operation)
                .is_none_or(|it| it.purpose == operations::Purpose::Dropped)
        {
            return Ok(self.do_without_adapter(transfer, operations));
        }
        self.move_slice(transfer, operations, io)
    }

    fn refuse_transfer(&mut self, transfer: &Transfer) -> Error {
        let error = self.stale_key();
        if let Purpose::Put(key) = &transfer.purpose {
            self.keys.note_refusal(Some(key), error.clone());
        }
        error
    }

    fn move_slice(
        &mut self,
        mut transfer: Transfer,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<Step> {
        if !transfer.in_frames {
            transfer = match self.start_slice(transfer, operations, io) {
                Ok(step) => return Ok(step),
                Err(unable) => unable,
            };
        }
        match transfer.purpose {
            Purpose::Put(_) | Purpose::Message(_) | Purpose::Answer { .. } => {
                self.start_frame(transfer, operations)
            }
            Purpose::Get(..) => self.ask_for(transfer),
            _ => Ok(self.do_without_adapter(transfer, operations)),
        }
    }

    /// Takes a transfer's first `len` bytes as a part of their own, and queues the rest again.
    pub(super) fn split(
        &mut self,
        mut transfer: Transfer,
        len: usize,
        operations: &mut Operations,
    ) -> Transfer {
        if len < transfer.len {
            let mut rest = Transfer { is_continued: true, ..transfer.clone() };
            rest.keep(len, transfer.len - len);
            transfer.keep(0, len);
            operations.add_part(rest.operation);
            rest.epoch.inspect(|&epoch| self.order.epochs.rejoin(epoch));
            self.bulk.insert(if rest.total > SHORT { SHARING - 1 } else { 0 }, rest);
        }
        transfer
    }

    /// Ends a transfer's part of its operation, and counts its bytes unless it has failed.
    pub(super) fn retire(
        &mut self,
        transfer: &mut Transfer,
        error: Option<Error>,
        operations: &mut Operations,
    ) {
        transfer.epoch.take().inspect(|&epoch| self.order.epochs.leave(epoch));
        if let (Purpose::Message(offer), None) = (&transfer.purpose, &error) {
            self.outbox.count_delivered(*offer, transfer.len, operations);
        }
        operations.end_part(transfer.operation, error);
    }

    fn copy_mapped(&mut self, transfer: Transfer, operations: &mut Operations) -> Step {
        let mut slice = self.split(transfer, TURN / 4, operations);
        let (offset, is_huge) = (slice.offset, slice.total >= HUGE);
        match (&slice.purpose, slice.key().and_then(|key| key.mapped.as_ref())) {
            (Purpose::Get(_, sink), Some(mapped)) => {
                copy(*sink, mapped.for_get().skip(offset), is_huge)
            }
            (_, Some(mapped)) => copy(mapped.for_put().skip(offset), slice.local, is_huge),
            _ => {}
        }
        self.liveness.activity += 1;
        self.retire(&mut slice, None, operations);
        Step::Moved(slice.len)
    }

    /// Sends a get as one request, which the peer answers in slices.
    fn ask_for(&mut self, transfer: Transfer) -> Result<Step> {
        let Purpose::Get(key, sink) = &transfer.purpose else { return Ok(Step::Waiting) };
        let header =
            Header::new(Kind::Get, [key.handle(), transfer.offset as u64, transfer.len as u64]);
        let expected = Expected::Bytes { sink: *sink, left: sink.len(), needs_reply: false };
        let request = Request { operation: transfer.operation, epoch: transfer.epoch, expected };
        let step = match self.may_await(&request) {
            false => Step::Waiting,
            true if self.send_counted(
                header.for_request(self.awaited.next_id()),
                Span::EMPTY,
                &mut None,
            )? =>
            {
                self.awaited.insert(request);
                return Ok(Step::Moved(0));
            }
            true => Step::Full,
        };
        self.bulk.insert(0, transfer);
        Ok(step)
    }

    fn start_frame(&mut self, transfer: Transfer, operations: &mut Operations) -> Result<Step> {
        // A slice that finds no room is not begun, so it holds up nothing and can still be called off.
        let (len, mut sent) = (transfer.len.min(self.link.limits().slice), None);
        let is_done = self.send_range(&transfer, len, &mut sent)?;
        if !is_done && sent.is_none() {
            if let Purpose::Answer { grant, request, .. } = &transfer.purpose
                && !grant.is_live()
            {
                self.refuse_request(*request, Refusal::Stale, "");
                return Ok(Step::Moved(0));
            }
            self.bulk.insert(0, transfer);
            return Ok(Step::Full);
        }
        let mut slice = self.split(transfer, len, operations);
        if !is_done {
            self.current = Some(Current::Slice(slice, sent));
            return Ok(Step::Full);
        }
        Ok(self.end_frame(&mut slice, operations))
    }

    /// Goes on with the frame of a slice.
    pub(super) fn send_slice(
        &mut self,
        slice: &mut Transfer,
        sent: &mut Sent,
        operations: &mut Operations,
    ) -> Result<Step> {
        let is_done = self.send_range(slice, slice.len, sent)?;
        Ok(if is_done { self.end_frame(slice, operations) } else { Step::Full })
    }

    /// Sends a transfer's first `len` bytes as a frame.
    fn send_range(&mut self, transfer: &Transfer, len: usize, sent: &mut Sent) -> Result<bool> {
        let flags = if transfer.total >= HUGE { flag::HUGE } else { 0 };
        let header = |kind, id| {
            Header::new(kind, [id, transfer.offset as u64, 0]).flagged(flags).carrying(len)
        };
        let (grant, header, start) = match &transfer.purpose {
            Purpose::Put(key) => {
                self.order.has_unflushed = true;
                return self.send_counted(
                    header(Kind::Put, key.handle()).flagged(if transfer.is_continued {
                        flag::CONTINUED
                    } else {
                        0
                    }),
                    transfer.local.first(len),
                    sent,
                );
            }
            Purpose::Message(offer) => {
                return self.send_counted(
                    header(Kind::Body, (*offer).into()),
                    transfer.local.first(len),
                    sent,
                );
            }
            Purpose::Answer { grant, request, start } => {
                (grant, header(Kind::Data, 0).for_request(*request), start)
            }
            _ => return Ok(true),
        };
        let header =
            header.flagged(if is_provisional(grant, transfer) { flag::PROVISIONAL } else { 0 });
        let lasting = grant.lasting_span().filter(|_| sent.is_some());
        let mut send = |span: Span<'_>| {
            self.send_counted(header, span.skip(start + transfer.offset).first(len), sent)
        };
        match lasting.map(&mut send).or_else(|| grant.read(send)) {
            Some(is_done) => is_done,
            // The grant has ended. A frame that has begun must be finished, and its bytes will not count.
            None if sent.is_none() => Ok(false),
            None => self.send_counted(header, Span::of(&vec![0; len]), sent),
        }
    }

    fn end_frame(&mut self, slice: &mut Transfer, operations: &mut Operations) -> Step {
        if let Purpose::Answer { grant, request, .. } = &slice.purpose
            && slice.offset + slice.len == slice.total
            && is_provisional(grant, slice)
        {
            match grant.is_live() {
                true => self.reply(Frame::bare(Header::with(Kind::Reply, 0).for_request(*request))),
                false => self.refuse_request(*request, Refusal::Stale, ""),
            }
        }
        self.retire(slice, None, operations);
        Step::Moved(slice.len)
    }
}

/// Whether an answer's bytes could be cut short by a revocation.
fn is_provisional(grant: &Grant, answer: &Transfer) -> bool {
    grant.is_revocable() && answer.total > WHOLE
}

fn copy(to: SpanMut<'_>, from: Span<'_>, is_huge: bool) {
    if is_huge { bulk::stream(to, from) } else { to.copy_from(from) }
}
