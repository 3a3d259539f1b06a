//! Messages for which the receiver has no room, and how it still gets those that it waits for.
//!
//! The receiver names the patterns of its posted receives. The oldest message that fits one is offered
//! out of turn, and no other tagged message leaves until the receiver has said whether it took that.

use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

use super::Peer;
use super::control::Frame;
use super::outbox::{Message, Release};
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::protocol::frame::{Header, Kind, MOST_SOUGHT, flag};
use crate::protocol::heading::{Allowance, Class};
use crate::protocol::matching::{Label, Messages, Pattern, Receives};
use crate::protocol::violation;
use crate::transport::io::Io;

/// The source in all labels here.
const THIS_SIDE: u64 = 1;

#[derive(Default)]
pub(in crate::engine) struct HeldBack {
    /// Each is one part of its operation.
    entries: Slab<Entry>,
    /// Their numbers by their places in time: of tagged ones, and of active ones.
    order: [BTreeMap<u64, u32>; 2],
    places: u64,
    tagged: Messages,
    /// The patterns that the receiver seeks, and that no message fits.
    sought: Receives,
    sought_ids: Slab<()>,
    /// Those that one may fit.
    due: VecDeque<Pattern>,
    /// The number and the offer of the message that is out of turn.
    out: Option<(u32, u32)>,
}

struct Entry {
    operation: OperationId,
    message: Message,
    place: u64,
}

impl HeldBack {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has(&self, class: Class) -> bool {
        self.order.get(class as usize).is_some_and(|order| !order.is_empty())
    }

    pub(super) fn is_out(&self, offer: u32) -> bool {
        self.out.is_some_and(|(_, out)| out == offer)
    }

    pub(super) fn into_unannounced(self) -> impl Iterator<Item = OperationId> {
        let out = self.out.map(|(number, _)| number as usize);
        let others = self.entries.into_iter().filter(move |(number, _)| Some(*number) != out);
        others.map(|(_, entry)| entry.operation)
    }

    fn add(&mut self, operation: OperationId, message: Message) -> u32 {
        self.places += 1;
        let (heading, place) = (message.heading, self.places);
        let number = self.entries.insert(Entry { operation, message, place }) as u32;
        self.order[heading.class as usize].insert(place, number);
        if heading.class == Class::Tagged {
            let label = heading.label(THIS_SIDE);
            self.tagged.push(number, label, place);
            while let Some(id) = self.sought.find(&label) {
                self.due.push_back(self.sought.pattern(id));
                self.sought.remove(id);
                self.sought_ids.remove(id as usize);
            }
        }
        number
    }

    fn remove(&mut self, number: u32, operations: &mut Operations) {
        let Entry { operation, message, place } = self.entries.remove(number as usize);
        self.order[message.heading.class as usize].remove(&place);
        if message.heading.class == Class::Tagged {
            self.tagged.remove(number);
        }
        operations.pending(operation).into_iter().for_each(|it| it.extra().held_back = None);
    }

    /// The next message that is sought, with the mask of its pattern.
    fn next_sought(&mut self) -> Option<(u32, u64)> {
        while let Some(pattern) = self.due.pop_front() {
            match self.tagged.find(&pattern) {
                Some(number) => return Some((number, pattern.mask)),
                None => self.sought.post(self.sought_ids.insert(()) as u32, pattern),
            }
        }
        None
    }
}

impl Peer {
    /// Keeps a tagged or an active message until the peer has room for it, or seeks it.
    pub(super) fn hold_back(
        &mut self,
        id: OperationId,
        message: Message,
        operations: &mut Operations,
    ) {
        if self.outbox.held_back.is_none() {
            self.request(Frame::bare(Header::with(Kind::Holding, 1)));
        }
        let number = self.outbox.held_back.get_or_insert_default().add(id, message);
        operations.pending(id).into_iter().for_each(|it| it.extra().held_back = Some(number));
    }

    /// Forgets a message whose send is being cancelled.
    pub(in crate::engine) fn drop_held_back(&mut self, number: u32, operations: &mut Operations) {
        if let Some(held) = &mut self.outbox.held_back {
            held.remove(number, operations);
        }
    }

    /// Tells the peer once nothing is held back any more. Doing so only now and then saves it from
    /// naming all its receives again and again.
    pub(in crate::engine) fn end_holding_if_done(&mut self) {
        if self.outbox.held_back.take_if(|held| held.len() == 0).is_some() {
            self.request(Frame::bare(Header::with(Kind::Holding, 0)));
        }
    }

    #[inline(never)]
    pub(super) fn release_held_back(&mut self, operations: &mut Operations, io: &mut Io) {
        let Some(mut held) = self.outbox.held_back.take() else { return };
        self.release_oldest(&mut held, Class::Active, operations, io);
        if held.out.is_none() {
            self.release_oldest(&mut held, Class::Tagged, operations, io);
            if let Some((number, mask)) = held.next_sought() {
                let Entry { operation, message, .. } = &held.entries[number as usize];
                let offer =
                    self.announce(*operation, message, Allowance::Sought(mask), operations, io);
                held.out = Some((number, offer));
            }
        }
        self.outbox.held_back = Some(held);
    }

    fn release_oldest(
        &mut self,
        held: &mut HeldBack,
        class: Class,
        operations: &mut Operations,
        io: &mut Io,
    ) {
        while let Some((_, &number)) = held.order[class as usize].first_key_value()
            && let Entry { operation, message, .. } = &held.entries[number as usize]
            && self.release_message(*operation, message, operations, io) == Release::Gone
        {
            held.remove(number, operations);
        }
    }

    pub(in crate::engine) fn on_seek(&mut self, header: Header) -> Result<()> {
        let Some(held) = &mut self.outbox.held_back else { return Ok(()) };
        if header.flags() & flag::FORGET != 0 {
            (held.sought, held.sought_ids, held.due) = Default::default();
        } else if held.sought.len() + held.due.len() < 2 * MOST_SOUGHT {
            let label = Label { tag: header.a, source: THIS_SIDE, space: header.b as u32 };
            held.due.push_back(Pattern::new(label, header.c));
        } else {
            return Err(violation("it seeks too many messages"));
        }
        Ok(())
    }

    pub(in crate::engine) fn on_matched(
        &mut self,
        header: Header,
        operations: &mut Operations,
    ) -> Result<()> {
        let unasked = || violation("it matched a message that was not sought");
        let held = self.outbox.held_back.as_mut().ok_or_else(unasked)?;
        let (number, offer) =
            held.out.take_if(|(_, offer)| *offer == header.a as u32).ok_or_else(unasked)?;
        if header.b != 0 {
            held.remove(number, operations);
            return Ok(());
        }
        let id = held.entries[number as usize].operation;
        let stop = operations.pending(id).and_then(|operation| {
            operation.pins -= 1;
            operation.extra().offer = None;
            operation.extra().stop.take()
        });
        if stop.is_some() {
            held.remove(number, operations);
            operations.end_part(id, stop);
        }
        self.outbox.void_offer(offer);
        Ok(())
    }
}
