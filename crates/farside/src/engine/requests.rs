//! What a request can do with its slot: take the result, cancel, set a deadline, or walk away.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::outbound::Job;
use super::slots::{Completion, Extra, Keepsake, Parcel, Purpose, SlotId};
use super::{Call, Engine, Peers};
use crate::protocol::frame::{Header, Kind};
use crate::{Error, ErrorKind, Result};

/// How long an overdue operation that cannot be cancelled may stand still before its endpoint is ended.
const GRACE: Duration = Duration::from_secs(1);

impl Engine {
    #[inline(always)]
    pub(crate) fn is_done(&mut self, id: SlotId) -> bool {
        self.slots.pending(id).is_none()
    }

    /// The result of a slot that is done, which frees it.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: SlotId) -> Option<Result<Completion>> {
        if !self.slots.get(id)?.is_done() {
            return None;
        }
        if !self.slots.ended.is_empty() {
            self.settle();
        }
        Some(self.free(id))
    }

    #[inline(always)]
    fn free(&mut self, id: SlotId) -> Result<Completion> {
        let (slot, has_extra) = self.slots.free(id);
        let mut completion = Completion {
            value: slot.value,
            tag: slot.label.tag,
            source: slot.peer.0,
            parcel: None,
        };
        let error = slot.error.take();
        if has_extra {
            completion.parcel = self.free_extra(id);
        }
        error.map_or(Ok(completion), Err)
    }

    #[inline(never)]
    fn free_extra(&mut self, id: SlotId) -> Option<Box<Parcel>> {
        let mut extra = self.slots.take_extra(id.index);
        if let Some(deadline) = extra.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        let parcel = extra.parcel.take();
        if extra.keepsake.is_some() || extra.waker.is_some() {
            self.leave_for_later(extra);
        }
        parcel
    }

    fn leave_for_later(&mut self, leftover: Extra) {
        self.rest.leftovers.push(leftover);
        self.slots.aftermath = true;
    }

    /// A slot that is done already, so that a callback can run in its turn like any other.
    pub(crate) fn done_slot(&mut self, result: Result<u64>) -> SlotId {
        let id = self.slots.begin(super::PeerId::NONE, Purpose::Plain);
        if let Some(slot) = self.slots.get(id) {
            (slot.value, slot.error) = (*result.as_ref().unwrap_or(&0), result.err());
        }
        self.slots.finish_part(id);
        id
    }

    /// Does what the slots that have ended ask for.
    pub(super) fn settle(&mut self) {
        let mut position = 0;
        while let Some(&id) = self.slots.ended.get(position) {
            position += 1;
            let Some(slot) = self.slots.get(id) else { continue };
            let (peer, extra) = (slot.peer, slot.extra());
            let (waker, pull, orphan, detached) =
                (extra.waker.take(), extra.pull.take(), extra.orphan.take(), extra.detached);
            if std::mem::take(&mut extra.has_callback) {
                self.calls.push_back(Call::Completed(id));
            }
            if waker.is_some() {
                self.leave_for_later(Extra { waker, ..Extra::default() });
            }
            if let Some(offer) = pull {
                self.answer_offer(peer, offer, 0, None);
            }
            if let Some(orphan) = orphan {
                self.bequeath(id, orphan);
            }
            if detached {
                self.throw_away(id);
            }
        }
        self.slots.ended.clear();
    }

    /// Has `waker` woken when the slot ends.
    pub(crate) fn set_waker(&mut self, id: SlotId, waker: Waker) {
        let old = match self.slots.pending(id) {
            Some(slot) => slot.extra().waker.replace(waker),
            None => Some(waker),
        };
        if old.is_some() {
            self.leave_for_later(Extra { waker: old, ..Extra::default() });
        }
    }

    pub(crate) fn has_waker(&mut self, id: SlotId, waker: &Waker) -> bool {
        self.slots
            .pending(id)
            .is_some_and(|slot| slot.extra().waker.as_ref().is_some_and(|set| set.will_wake(waker)))
    }

    pub(crate) fn set_callback(&mut self, id: SlotId) {
        match self.slots.pending(id) {
            Some(slot) => slot.extra().has_callback = true,
            None => {
                self.calls.push_back(Call::Completed(id));
                self.slots.news += 1;
            }
        }
    }

    /// Ends an operation with `why`, now if that is possible. Otherwise it runs to its end.
    pub(crate) fn cancel(&mut self, id: SlotId, why: Error) {
        let Some(slot) = self.slots.pending(id) else { return };
        let peer = slot.peer;
        let is_current = self
            .peers
            .live(peer)
            .and_then(|peer| peer.current.as_ref())
            .is_some_and(|work| work.slot == id);
        if slot.pins == 0 && !is_current {
            if slot.purpose == Purpose::Posted {
                self.receives.remove(id.index);
            }
            self.slots.fail(id, why);
        } else if let Some(offer) = slot.extra().offer
            && slot.extra().stop.replace(why).is_none()
        {
            self.request(peer, SlotId::NONE, Job::bare(Header::with(Kind::Withdraw, offer.into())));
            self.launch(peer, SlotId::NONE);
        }
    }

    /// Ends an operation now, with its endpoint if need be, and frees its slot.
    pub(crate) fn abandon(&mut self, id: SlotId) {
        self.cancel(id, Error::new(ErrorKind::Cancelled, "the operation was abandoned"));
        if let Some(peer) = self.slots.pending(id).map(|slot| slot.peer) {
            let why = "an operation was abandoned while its bytes were moving";
            self.take_down(peer, Error::new(ErrorKind::Cancelled, why));
        }
        self.detach(id, None);
    }

    /// Lets an operation go on with nobody to hear of it. A receive is undone instead.
    pub(crate) fn detach(&mut self, id: SlotId, keepsake: Option<Keepsake>) {
        self.settle();
        let Some(slot) = self.slots.get(id) else { return };
        let extra = slot.extra();
        (extra.detached, extra.keepsake) = (true, keepsake);
        match slot.purpose {
            Purpose::Matched => self.give_back(id),
            Purpose::Posted | Purpose::Waiting | Purpose::Ending => {
                self.cancel(id, Error::new(ErrorKind::Cancelled, ""))
            }
            Purpose::Plain | Purpose::Closing => {}
        }
        if self.is_done(id) {
            self.throw_away(id);
        }
    }

    fn throw_away(&mut self, id: SlotId) {
        if let Ok(Completion { parcel: Some(parcel), .. }) = self.free(id) {
            self.dispose(*parcel);
        }
    }

    /// Undoes the making of something that nobody wants any more.
    pub(super) fn dispose(&mut self, parcel: Parcel) {
        match parcel {
            Parcel::Endpoint(info) => self.drop_handle(info.id),
            Parcel::Lease(lease) if lease.holds() => self.end_lease(lease.peer, lease.handle),
            Parcel::Lease(_) => {}
            Parcel::Caller(listener, incoming) => self.on_caller(listener, incoming, true),
        }
    }

    pub(crate) fn set_deadline(&mut self, id: SlotId, deadline: Instant) {
        let Some(slot) = self.slots.pending(id) else { return };
        if let Some(old) = slot.extra().deadline.replace(deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.insert((deadline, id));
        self.wake_at(deadline);
    }

    /// Returns the next deadline.
    pub(super) fn expire_deadlines(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(deadline, id)) = self.deadlines.first() {
            if deadline > now {
                return Some(deadline);
            }
            self.deadlines.pop_first();
            let Some(peer) = self.slots.pending(id).map(|slot| slot.peer) else { continue };
            let with = self
                .peers
                .live(peer)
                .map(|peer| format!(" with {}", peer.info))
                .unwrap_or_default();
            let text = format!(
                "an operation{with} did not finish before its deadline (allow more time, or check what the peer is doing)"
            );
            self.cancel(id, Error::new(ErrorKind::TimedOut, text));
            let (Some(slot), Some(live)) = (self.slots.pending(id), self.peers.live(peer)) else {
                continue;
            };
            if slot.extra().overdue.replace(live.liveness.activity) == Some(live.liveness.activity)
            {
                let why = "an operation passed its deadline and then stood still, and only this could free its buffer";
                self.take_down(peer, Error::new(ErrorKind::TimedOut, why));
            } else {
                self.set_deadline(id, now + GRACE);
            }
        }
        None
    }
}
