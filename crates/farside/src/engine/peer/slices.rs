//! Slices that a link moves without frames, and what follows when one ends.

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::turn::Step;
use crate::engine::operations::{OperationId, Operations};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::atomic::Operator;
use crate::protocol::frame::{Header, Kind, ReadOutcome, flag, join};
use crate::protocol::violation;
use crate::transport::io::Io;
use crate::transport::slice::{Action, Slice, SliceEvent, Taken};

/// What starting a slice counts for in a turn, since no CPU moves its bytes.
const COST: usize = 4 << 10;

pub(super) struct Flight {
    transfer: Transfer,
    reading: Reading,
}

/// How far the peer has come with a slice of our message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// It does not know of it. So it is with all other slices.
    Untold,
    Told,
    Over(ReadOutcome),
    /// The message is not wanted any more.
    Void,
}

impl Peer {
    /// Offers the link the start of a transfer. The transfer comes back if it must go in frames.
    #[expect(clippy::result_large_err)]
    pub(super) fn start_slice(
        &mut self,
        transfer: Transfer,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<Step, Transfer> {
        let taken = match transfer.purpose {
            Purpose::Message(_) if self.outbox.exposed >= self.link.limits().readable => {
                self.bulk.insert(0, transfer);
                return Ok(Step::Waiting);
            }
            _ => self.offer_slice(&transfer, false, io),
        };
        self.liveness.activity += u64::from(matches!(taken, Taken::Started(_) | Taken::Copied(_)));
        match taken {
            Taken::Unable => Err(transfer),
            Taken::Busy => {
                self.bulk.insert(0, transfer);
                Ok(Step::Full)
            }
            Taken::Copied(len) => {
                let mut slice = self.split(transfer, len, operations);
                if matches!(slice.purpose, Purpose::Fetch { .. }) {
                    self.end_fetch(&mut slice, ReadOutcome::Arrived, operations);
                    // The link reads once a poll. The turn must go on, to tell the sender at once.
                    return Ok(Step::Moved(COST));
                }
                self.retire(&mut slice, None, operations);
                Ok(Step::Moved(len))
            }
            Taken::Started(len) => {
                let slice = self.split(transfer, len, operations);
                self.add_flight(slice, operations);
                Ok(Step::Moved(COST))
            }
        }
    }

    pub(super) fn offer_slice(&mut self, transfer: &Transfer, early: bool, io: &mut Io) -> Taken {
        let action = match &transfer.purpose {
            Purpose::Put(key) => Action::Write(key.place(transfer.offset)),
            Purpose::Get(key, sink) => Action::Read(key.place(transfer.offset), *sink),
            Purpose::Atomic(key, update) => {
                let expected =
                    (update.operator == Operator::CompareSwap).then_some(update.expected);
                Action::Atomic(key.place(transfer.offset), update.operand, expected)
            }
            Purpose::Probe(_) => Action::Probe,
            Purpose::Message(_) if transfer.total > self.link.limits().eager => {
                Action::Expose { early }
            }
            Purpose::Fetch { key, sink, .. } => Action::Fetch(*key, *sink),
            Purpose::Message(_) | Purpose::Answer { .. } => return Taken::Unable,
        };
        let (id, backlog) =
            (self.bulk.flights.vacant_key() as u32, self.bulk.backlog.wrapping_add(transfer.len));
        self.link.start_slice(
            io,
            Slice { id, action, local: transfer.local, total: transfer.total, backlog },
        )
    }

    /// Records the slice that the link has just started, and returns its id.
    pub(super) fn add_flight(&mut self, transfer: Transfer, operations: &mut Operations) -> u32 {
        self.outbox.exposed += usize::from(matches!(transfer.purpose, Purpose::Message(_)));
        if let Some(operation) = operations.pending(transfer.operation) {
            operation.pins += 1;
        }
        self.bulk.flights.insert(Flight { transfer, reading: Reading::Untold }) as u32
    }

    /// Hands over to the peer's CPU what the adapters did not do.
    pub(super) fn do_without_adapter(
        &mut self,
        mut transfer: Transfer,
        operations: &mut Operations,
    ) -> Step {
        let Transfer { operation, epoch, offset, .. } = transfer;
        match transfer.purpose {
            Purpose::Atomic(key, update) => {
                self.request_atomic(&key, offset, update, operation, epoch)
            }
            Purpose::Probe(key) => self.request_flush(operation, key, epoch),
            _ => self.end_fetch(&mut transfer, ReadOutcome::Declined, operations),
        }
        Step::Moved(0)
    }

    pub(in crate::engine) fn take_slice_events(
        &mut self,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<()> {
        while let Some((id, event)) = self.link.next_event() {
            self.liveness.activity += 1;
            let SliceEvent::Exposed(key) = event else {
                let flight = self.bulk.flights.remove(id as usize);
                self.end_flight(flight, event, operations);
                continue;
            };
            let Flight { transfer, reading } = &mut self.bulk.flights[id as usize];
            if let (Purpose::Message(offer), Reading::Untold) = (&transfer.purpose, *reading) {
                *reading = Reading::Told;
                let fields = [join(*offer, id), transfer.offset as u64, transfer.len as u64];
                let flags = if self.outbox.is_accepted(*offer) { 0 } else { flag::EARLY };
                self.request(Frame::bytes(
                    Header::new(Kind::Readable, fields).flagged(flags),
                    key.as_bytes().to_vec(),
                ));
            } else {
                self.link.end_exposure(io, id);
            }
        }
        Ok(())
    }

    fn end_flight(
        &mut self,
        Flight { mut transfer, reading }: Flight,
        event: SliceEvent,
        operations: &mut Operations,
    ) {
        if let Some(operation) = operations.pending(transfer.operation) {
            operation.pins -= 1;
            if let (Purpose::Atomic(..), SliceEvent::Done(old)) = (&transfer.purpose, event) {
                operation.value = old;
            }
        }
        let outcome = match (event, reading) {
            (_, Reading::Over(outcome)) => outcome,
            (SliceEvent::Done(_), _) => ReadOutcome::Arrived,
            (SliceEvent::Lost, _) => ReadOutcome::Lost,
            _ => ReadOutcome::Declined,
        };
        self.outbox.exposed -= usize::from(matches!(transfer.purpose, Purpose::Message(_)));
        match (&transfer.purpose, outcome) {
            (Purpose::Fetch { .. }, _) => self.end_fetch(&mut transfer, outcome, operations),
            _ if reading == Reading::Void => operations.finish_part(transfer.operation),
            (Purpose::Probe(key), ReadOutcome::Arrived) => {
                let refusal = self
                    .keys
                    .take_refusal(key.as_deref(), operations.pending(transfer.operation).is_some());
                self.retire(&mut transfer, refusal, operations);
            }
            (_, ReadOutcome::Arrived) => self.retire(&mut transfer, None, operations),
            (Purpose::Atomic(key, _), _) if matches!(event, SliceEvent::Uncertain) => {
                let error = if key.is_stale() { self.stale_key() } else { self.uncertain_atomic() };
                self.keys.note_refusal(Some(key), error.clone());
                self.retire(&mut transfer, Some(error), operations);
            }
            (Purpose::Message(offer), _) if self.outbox.take_back_early(*offer) => {
                operations.finish_part(transfer.operation)
            }
            // The lane of a put or a get may have failed over a revoked key, which only the peer's CPU can say.
            (purpose, outcome) => {
                let is_message = matches!(purpose, Purpose::Message(_));
                transfer.in_frames =
                    outcome == ReadOutcome::Declined || !is_message || transfer.was_lost;
                transfer.was_lost = true;
                self.bulk.insert(0, transfer);
            }
        }
    }

    /// The peer is done with a slice of our message.
    pub(in crate::engine) fn on_read(&mut self, header: Header, io: &mut Io) -> Result<()> {
        let is_open = |flight: &&mut Flight| {
            flight.reading == Reading::Told
                && matches!(flight.transfer.purpose, Purpose::Message(offer) if self.outbox.is_accepted(offer))
        };
        let flight = self.bulk.flights.get_mut(header.a as u32 as usize).filter(is_open);
        let both = flight.zip(ReadOutcome::from_code(header.flags()));
        let (flight, outcome) =
            both.ok_or_else(|| violation("it read a slice that was not left for it"))?;
        flight.reading = Reading::Over(outcome);
        self.link.end_exposure(io, header.a as u32);
        Ok(())
    }

    /// The sends whose every byte the peer may have read by now. `has_unread` says whether an
    /// `Accept` could have been in the link when it stopped.
    pub(in crate::engine) fn sends_in_doubt(&self, has_unread: bool) -> Vec<OperationId> {
        let mut readable = HashMap::<u32, usize>::default();
        for (_, Flight { transfer, reading }) in &self.bulk.flights {
            if let (Purpose::Message(offer), Reading::Told | Reading::Over(_)) =
                (&transfer.purpose, reading)
                && (has_unread || self.outbox.is_accepted(*offer))
            {
                *readable.entry(*offer).or_default() += transfer.len;
            }
        }
        readable
            .into_iter()
            .filter_map(|(offer, len)| self.outbox.ends_within(offer, len))
            .collect()
    }

    /// Takes back the early slice of a message that will not be received.
    pub(super) fn void_slice(&mut self, id: u32, io: &mut Io) {
        if std::mem::replace(&mut self.bulk.flights[id as usize].reading, Reading::Void)
            == Reading::Told
        {
            self.link.end_exposure(io, id);
        }
    }

    #[cold]
    fn uncertain_atomic(&self) -> Error {
        let text = format!(
            "the rail to {} failed during an adapter's atomic, which ran once or not at all (read the word to find out, or leave the region's atomics to the CPU, whose atomics survive this)",
            self.info
        );
        Error::new(ErrorKind::Unreachable, text).with_peer(self.info.address)
    }
}
