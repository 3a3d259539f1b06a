//! The messages that a peer has announced, from their announcement to their last byte.

use foldhash::HashMap;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::payload::Target;
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::credit::Window;
use crate::protocol::frame::{Header, Kind, MOST_OFFERS, ReadOutcome, Refusal, SliceKey, split};
use crate::protocol::violation;

#[derive(Default)]
pub(in crate::engine) struct Offers {
    /// The peer's credit for whole messages.
    pub(in crate::engine) window: Window,
    /// By their ids.
    waiting: HashMap<u32, Waiting>,
    accepted: HashMap<u32, Accepted>,
    /// The numbers in the inbox of those that can no longer be fetched.
    pub(in crate::engine) lost: Vec<u32>,
}

struct Waiting {
    /// Its number in the inbox.
    number: u32,
    /// The `Readable` frame of a first slice.
    early: Option<Box<(Header, SliceKey)>>,
}

/// It is one part of its receive, until all its bytes have been counted.
struct Accepted {
    operation: OperationId,
    sink: SpanMut<'static>,
    left: usize,
}

impl Offers {
    pub(super) fn has_accepted(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub(in crate::engine) fn admits(&self, offer: u32) -> bool {
        self.waiting.len() + self.accepted.len() < MOST_OFFERS
            && !self.waiting.contains_key(&offer)
            && !self.accepted.contains_key(&offer)
    }

    pub(in crate::engine) fn add_waiting(&mut self, offer: u32, number: u32) {
        self.waiting.insert(offer, Waiting { number, early: None });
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

    /// The receive of an accepted offer, its whole length, and the part of its buffer that a frame names.
    fn locate(
        &self,
        offer: u32,
        offset: u64,
        len: usize,
    ) -> Result<(OperationId, usize, SpanMut<'static>)> {
        let accepted =
            self.accepted.get(&offer).filter(|accepted| (1..=accepted.left).contains(&len));
        let found = accepted
            .and_then(|it| Some((it.operation, it.sink.len(), it.sink.get(offset as usize, len)?)));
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
    /// Has an offered message come into `sink`, which has its length.
    pub(in crate::engine) fn accept(
        &mut self,
        offer: u32,
        operation: OperationId,
        sink: SpanMut<'static>,
        operations: &mut Operations,
    ) {
        if sink.is_empty() {
            self.decline(offer, None);
            return operations.finish_part(operation);
        }
        self.reply(Frame::bare(Header::new(Kind::Accept, [offer.into(), sink.len() as u64, 0])));
        self.offers.accepted.insert(offer, Accepted { operation, sink, left: sink.len() });
        if let Some(early) = self.offers.waiting.remove(&offer).and_then(|waiting| waiting.early) {
            // It was checked against the offer's length when it came.
            _ = self.fetch(early.0, early.1, operations);
        }
    }

    /// Answers an offer without asking for its bytes.
    pub(in crate::engine) fn decline(&mut self, offer: u32, refusal: Option<Refusal>) {
        self.offers.waiting.remove(&offer);
        let header = Header::with(Kind::Accept, offer.into());
        self.reply(Frame::bare(header.flagged(refusal.map_or(0, |refusal| refusal as u8))));
    }

    /// Where the bytes of a `Body` frame go.
    pub(in crate::engine) fn on_body(
        &mut self,
        header: Header,
        operations: &mut Operations,
    ) -> Result<Target> {
        let (operation, _, sink) = self.offers.locate(header.a as u32, header.b, header.len())?;
        operations.add_part(operation);
        self.offers.count(header.a as u32, header.len(), operations);
        Ok(Target::Operation(operation, sink, None))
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
            Some(Waiting { number, early: early @ None })
                if header.b == 0 && (1..=len_of(*number) as u64).contains(&header.c) =>
            {
                *early = Some(Box::new((header, key)));
                Ok(())
            }
            Some(_) => Err(violation("a slice of a message that was not accepted")),
            // The early slice of a message that has been declined.
            None if !self.offers.accepted.contains_key(&offer) => Ok(()),
            None => self.fetch(header, key, operations),
        }
    }

    fn fetch(
        &mut self,
        readable: Header,
        key: SliceKey,
        operations: &mut Operations,
    ) -> Result<()> {
        let (offer, slice) = split(readable.a);
        let (operation, total, sink) =
            self.offers.locate(offer, readable.b, readable.c as usize)?;
        // The peer takes its slices back when it hears of our close.
        if self.may_send() && !self.is_down() {
            operations.add_part(operation);
            let purpose = Purpose::Fetch { offer, slice, key, sink };
            self.bulk
                .push(Transfer { total, ..Transfer::new(operation, purpose, sink.readable(), 0) });
        }
        Ok(())
    }

    /// Tells the peer what became of a slice that it left for us to read.
    pub(super) fn end_fetch(
        &mut self,
        transfer: &mut Transfer,
        outcome: ReadOutcome,
        operations: &mut Operations,
    ) {
        if let Purpose::Fetch { offer, slice, .. } = transfer.purpose {
            self.reply(Frame::bare(Header::with(Kind::Read, slice.into()).flagged(outcome as u8)));
            if outcome == ReadOutcome::Arrived {
                self.offers.count(offer, transfer.len, operations);
            }
        }
        self.retire(transfer, None, operations);
    }
}
