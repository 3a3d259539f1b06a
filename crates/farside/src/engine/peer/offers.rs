//! The messages that a peer has announced, from their announcement to their last byte.

use foldhash::HashMap;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::payload::Target;
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::memory::shared::Span;
use crate::memory::spans::Spans;
use crate::protocol::credit::{UNPAID_OFFERS, Window};
use crate::protocol::frame::{
    Header, Kind, MOST_OFFERS, ReadOutcome, Refusal, SliceKey, flag, split,
};
use crate::protocol::heading::{Allowance, Offer};
use crate::protocol::violation;

/// A slice that spans more buffers of a list than this comes in frames.
const MOST_READS: usize = 64;

#[derive(Default)]
pub(in crate::engine) struct Offers {
    /// The peer's credit for its messages.
    pub(in crate::engine) window: Window,
    /// By their ids.
    waiting: HashMap<u32, Waiting>,
    accepted: HashMap<u32, Accepted>,
    /// How many of those that wait cost no credit.
    unpaid: usize,
    /// By the slices' ids.
    fetches: HashMap<u32, Fetch>,
    /// The numbers in the inbox of those that can no longer be fetched.
    pub(in crate::engine) lost: Vec<u32>,
}

struct Waiting {
    /// Its number in the inbox.
    number: u32,
    is_unpaid: bool,
    /// The `Readable` frame of a first slice.
    early: Option<Box<(Header, SliceKey)>>,
}

/// It is one part of its receive, until all its bytes have been counted.
struct Accepted {
    operation: OperationId,
    len: usize,
    /// Whether the message has more bytes than were accepted.
    is_partial: bool,
    left: usize,
}

/// A slice that is being read, with one read for each buffer that it spans.
struct Fetch {
    len: usize,
    reads: usize,
    /// The worst so far.
    outcome: ReadOutcome,
}

impl Offers {
    pub(super) fn has_accepted(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub(in crate::engine) fn admits(&self, offer: &Offer<'_>) -> bool {
        self.waiting.len() + self.accepted.len() < MOST_OFFERS
            && (offer.allowance != Allowance::Unpaid || self.unpaid < 2 * UNPAID_OFFERS)
            && !self.waiting.contains_key(&offer.id)
            && !self.accepted.contains_key(&offer.id)
    }

    pub(in crate::engine) fn add_waiting(&mut self, offer: &Offer<'_>, number: u32) {
        let is_unpaid = offer.allowance == Allowance::Unpaid;
        self.unpaid += usize::from(is_unpaid);
        self.waiting.insert(offer.id, Waiting { number, is_unpaid, early: None });
    }

    fn remove_waiting(&mut self, offer: u32) -> Option<Waiting> {
        self.waiting.remove(&offer).inspect(|it| self.unpaid -= usize::from(it.is_unpaid))
    }

    pub(in crate::engine) fn number_of(&self, offer: u32) -> Option<u32> {
        self.waiting.get(&offer).map(|waiting| waiting.number)
    }

    /// Gives up all that wait, and returns their numbers in the inbox.
    pub(in crate::engine) fn void_waiting(&mut self) -> &[u32] {
        let before = self.lost.len();
        self.lost.extend(self.waiting.drain().map(|(_, waiting)| waiting.number));
        &self.lost[before..]
    }

    /// The receive of an accepted offer, its length and its buffers, if they have the range that a frame names.
    fn locate(
        &self,
        offer: u32,
        offset: u64,
        len: usize,
        operations: &mut Operations,
    ) -> Result<(OperationId, usize, Spans<true>)> {
        let end = (offset as usize).saturating_add(len);
        let fits = |it: &&Accepted| (1..=it.left).contains(&len) && end <= it.len;
        let found = self.accepted.get(&offer).filter(fits).and_then(|accepted| {
            let receive = operations.pending(accepted.operation)?;
            receive.filled = receive.filled.max(end);
            Some((accepted.operation, accepted.len, receive.sinks()))
        });
        found.ok_or_else(|| violation("data that was not accepted"))
    }

    fn count(&mut self, offer: u32, len: usize, operations: &mut Operations) {
        let Some(accepted) = self.accepted.get_mut(&offer) else { return };
        accepted.left = accepted.left.saturating_sub(len);
        if accepted.left == 0 {
            operations.finish_part(accepted.operation);
            self.accepted.remove(&offer);
        }
    }
}

impl Peer {
    /// Has the first `len` bytes of an offered message come into the buffers of a receive.
    pub(in crate::engine) fn accept(
        &mut self,
        offer: u32,
        operation: OperationId,
        len: usize,
        is_partial: bool,
        operations: &mut Operations,
    ) {
        if len == 0 {
            self.decline(offer, None);
            return operations.finish_part(operation);
        }
        self.reply(Frame::bare(Header::new(Kind::Accept, [offer.into(), len as u64, 0])));
        if !self.offers.has_accepted() {
            self.link.await_body();
        }
        self.offers.accepted.insert(offer, Accepted { operation, len, is_partial, left: len });
        let early = self.offers.remove_waiting(offer).and_then(|waiting| waiting.early);
        if let Some(early) = early.filter(|_| !is_partial) {
            // It was checked against the offer's length when it came.
            _ = self.fetch(early.0, early.1, operations);
        }
    }

    /// Answers an offer without asking for its bytes.
    pub(in crate::engine) fn decline(&mut self, offer: u32, refusal: Option<Refusal>) {
        self.offers.remove_waiting(offer);
        let header = Header::with(Kind::Accept, offer.into());
        self.reply(Frame::bare(header.flagged(refusal.map_or(0, |refusal| refusal as u8))));
    }

    /// Where the bytes of a `Body` frame go.
    pub(in crate::engine) fn on_body(
        &mut self,
        header: Header,
        operations: &mut Operations,
    ) -> Result<Target> {
        let (operation, _, sinks) =
            self.offers.locate(header.a as u32, header.b, header.len(), operations)?;
        operations.add_part(operation);
        self.offers.count(header.a as u32, header.len(), operations);
        Ok(Target::Operation(operation, sinks, header.b as usize, None))
    }

    /// `len_of` gives the length of the message that has a number in the inbox.
    pub(in crate::engine) fn on_readable(
        &mut self,
        header: Header,
        bytes: Span<'_>,
        len_of: impl FnOnce(u32) -> usize,
        operations: &mut Operations,
    ) -> Result<()> {
        let (offer, key) =
            (split(header.a).0, bytes.read().ok_or_else(|| violation("a slice without a key"))?);
        match self.offers.waiting.get_mut(&offer) {
            Some(Waiting { number, early: early @ None, .. })
                if header.b == 0 && (1..=len_of(*number) as u64).contains(&header.c) =>
            {
                *early = Some(Box::new((header, key)));
                Ok(())
            }
            Some(_) => Err(violation("a slice of a message that was not accepted")),
            None => match self.offers.accepted.get(&offer) {
                Some(it) if !it.is_partial || header.flags() & flag::EARLY == 0 => {
                    self.fetch(header, key, operations)
                }
                // The early slice of a message that has been declined, or is taken only in part.
                _ => Ok(()),
            },
        }
    }

    fn fetch(
        &mut self,
        readable: Header,
        key: SliceKey,
        operations: &mut Operations,
    ) -> Result<()> {
        let ((offer, slice), start, len) =
            (split(readable.a), readable.b as usize, readable.c as usize);
        let (operation, total, sinks) = self.offers.locate(offer, readable.b, len, operations)?;
        let reads = sinks.parts(start, len).take(MOST_READS + 1).count();
        // The peer takes its slices back when it hears of our close.
        if !self.may_send() || self.is_down() {
            return Ok(());
        } else if reads > MOST_READS {
            self.report_read(slice, ReadOutcome::Declined);
            return Ok(());
        }
        let fetch = Fetch { len, reads, outcome: ReadOutcome::Arrived };
        if self.offers.fetches.insert(slice, fetch).is_some() {
            return Err(violation("a slice that is being read already"));
        }
        for (sink, offset) in sinks.parts(start, len) {
            operations.add_part(operation);
            let address = key.address.get().wrapping_add((offset - start) as u64).into();
            let purpose = Purpose::Fetch { offer, slice, key: SliceKey { address, ..key }, sink };
            self.bulk
                .push(Transfer { total, ..Transfer::new(operation, purpose, sink.readable(), 0) });
        }
        Ok(())
    }

    /// Ends a read. After the last of its slice, it tells the peer what became of that.
    pub(super) fn end_fetch(
        &mut self,
        transfer: &mut Transfer,
        outcome: ReadOutcome,
        operations: &mut Operations,
    ) {
        if let Purpose::Fetch { offer, slice, .. } = transfer.purpose
            && let Some(mut fetch) = self.offers.fetches.remove(&slice)
        {
            (fetch.reads, fetch.outcome) = (fetch.reads - 1, fetch.outcome.max(outcome));
            if fetch.reads > 0 {
                self.offers.fetches.insert(slice, fetch);
            } else {
                self.report_read(slice, fetch.outcome);
                if fetch.outcome == ReadOutcome::Arrived {
                    self.offers.count(offer, fetch.len, operations);
                }
            }
        }
        self.retire(transfer, None, operations);
    }

    fn report_read(&mut self, slice: u32, outcome: ReadOutcome) {
        self.reply(Frame::bare(Header::with(Kind::Read, slice.into()).flagged(outcome as u8)));
    }
}
