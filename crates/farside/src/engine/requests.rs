//! What a request can do with its operation: take the result, cancel, set a deadline, or walk away.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::Engine;
use super::mailbox::attention;
use super::operations::{Completion, Extra, Listeners, OperationId, Output, Purpose, Retained};
use super::peer::PeerId;
use super::peer::control::Frame;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::frame::{Header, Kind};

/// How long an overdue operation that cannot be cancelled may stand still before its endpoint is ended.
const GRACE: Duration = Duration::from_secs(1);

impl Engine {
    #[inline(always)]
    pub(crate) fn is_done(&mut self, id: OperationId) -> bool {
        self.operations.pending(id).is_none()
    }

    /// The result of an operation that is done, which frees it.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: OperationId) -> Option<Result<Completion>> {
        if !self.operations.get(id)?.is_done() {
            return None;
        }
        if !self.operations.ended.is_empty() {
            self.settle();
        }
        Some(self.free(id))
    }

    /// As [`Self::take`], if the operation has succeeded and needs nothing more.
    #[inline(always)]
    pub(crate) fn take_plain(&mut self, id: OperationId) -> Option<Completion> {
        let completion = self.operations.get(id).filter(|it| it.is_plain_success())?.completion();
        self.operations.free(id);
        Some(completion)
    }

    #[inline(always)]
    fn free(&mut self, id: OperationId) -> Result<Completion> {
        let (operation, has_extra) = self.operations.free(id);
        let mut completion = operation.completion();
        let error = operation.error.take();
        if has_extra {
            completion.output = self.free_extra(id, error.is_some());
        }
        error.map_or(Ok(completion), Err)
    }

    #[inline(never)]
    fn free_extra(&mut self, id: OperationId, has_failed: bool) -> Option<Box<Output>> {
        let mut extra = self.operations.take_extra(id.index());
        if let Some(deadline) = extra.deadline {
            self.operations.deadlines.remove(&(deadline, id));
        }
        // A dropped request can be freed before it is settled.
        self.tell_listeners(id, std::mem::take(&mut extra.listeners));
        self.waiters.wakers -= usize::from(extra.waker.is_some());
        let output = extra.output.take();
        if extra.retained.is_some() || extra.waker.is_some() {
            self.leave_for_later(extra);
        }
        match output {
            Some(output) if has_failed => {
                self.dispose(*output);
                None
            }
            output => output,
        }
    }

    fn tell_listeners(&mut self, id: OperationId, listeners: Listeners) {
        if listeners.has_follower {
            self.waiters.wake_followers_of(id);
        }
        if listeners.is_watch {
            self.watches.remove(id);
        }
    }

    pub(super) fn leave_for_later(&mut self, leftover: Extra) {
        self.waiters.leftovers.push(leftover);
        self.operations.has_deferred = true;
    }

    /// An operation that is done already, so that a callback can run in its turn like any other.
    pub(crate) fn done_operation(&mut self, result: Result<u64>) -> OperationId {
        let id = self.operations.begin(PeerId::NONE, Purpose::Plain);
        if let Some(operation) = self.operations.get(id) {
            (operation.value, operation.error) = (*result.as_ref().unwrap_or(&0), result.err());
        }
        self.operations.finish_part(id);
        id
    }

    /// Does what the operations that have ended ask for.
    pub(super) fn settle(&mut self) {
        let mut position = 0;
        while let Some(&id) = self.operations.ended.get(position) {
            position += 1;
            let Some(operation) = self.operations.get(id) else { continue };
            let extra = operation.extra();
            let (waker, orphan, detached) =
                (extra.waker.take(), extra.orphan.take(), extra.detached);
            let (listeners, flushes) =
                (std::mem::take(&mut extra.listeners), std::mem::take(&mut extra.flushes));
            let has_callback = std::mem::take(&mut extra.has_callback);
            if let Some((whole, error)) = extra.whole.take().map(|it| (it, operation.error.take()))
            {
                self.end_flush(whole, error);
            }
            if has_callback {
                self.operations.calls.push(id);
            }
            self.tell_listeners(id, listeners);
            // Those that are left must leave their endpoints' refusals to a later flush.
            for flush in flushes {
                self.cancel(flush, Error::new(ErrorKind::Cancelled, ""));
            }
            if waker.is_some() {
                self.waiters.wakers -= 1;
                self.leave_for_later(Extra { waker, ..Extra::default() });
            }
            if let Some(orphan) = orphan {
                self.inbox.pass_on(id, orphan, &mut self.operations);
            }
            if detached {
                self.throw_away(id);
            }
        }
        self.operations.ended.clear();
    }

    /// Has `waker` woken when the operation ends.
    pub(crate) fn set_waker(&mut self, id: OperationId, waker: Waker) {
        let old = match self.operations.pending(id) {
            Some(operation) => operation.extra().waker.replace(waker),
            None => Some(waker),
        };
        self.waiters.wakers += usize::from(old.is_none());
        if old.is_some() {
            self.leave_for_later(Extra { waker: old, ..Extra::default() });
        }
    }

    pub(crate) fn has_waker(&mut self, id: OperationId, waker: &Waker) -> bool {
        self.operations.pending(id).is_some_and(|operation| {
            operation.extra().waker.as_ref().is_some_and(|set| set.will_wake(waker))
        })
    }

    pub(crate) fn set_callback(&mut self, id: OperationId) {
        match self.operations.pending(id) {
            Some(operation) => operation.extra().has_callback = true,
            None => {
                self.operations.calls.push(id);
                self.operations.news += 1;
            }
        }
    }

    /// Ends an operation with `why`, now if that is possible. Otherwise a put or a get ends with its
    /// slices in flight, and a message that is moving runs to its end.
    pub(crate) fn cancel(&mut self, id: OperationId, why: Error) {
        self.give_up_reply(id, &why);
        let Some(operation) = self.operations.pending(id) else { return };
        let peer = operation.peer;
        let is_current = self
            .peers
            .live(peer)
            .and_then(|peer| peer.current.as_ref())
            .is_some_and(|current| current.operation() == id);
        if operation.pins == 0 && !is_current {
            if operation.purpose == Purpose::Posted {
                self.inbox.receives.remove(id.index());
            } else if let Some(number) = operation.extras().held_back {
                self.peers[peer].drop_held_back(number, &mut self.operations);
            }
            self.handshakes.cancel(id);
            self.operations.fail(id, why);
            // A signal or a flush may have been waiting for it.
            self.peers.mark_dirty(peer);
        } else if operation.extra().stop.replace(why).is_none() {
            if let Some(offer) = operation.extra().offer {
                self.peers.tell(peer, |peer| {
                    peer.request(Frame::bare(Header::with(Kind::Withdraw, offer.into())))
                });
            }
            self.launch(peer, OperationId::NONE);
        }
    }

    /// Ends a call's wait for its reply, which leaves it a send.
    fn give_up_reply(&mut self, id: OperationId, why: &Error) {
        if let Some(call) = self.operations.pending(id).filter(|it| it.extras().awaits_reply) {
            call.extra().awaits_reply = false;
            self.operations.end_part(id, Some(why.clone()));
        }
    }

    /// Ends an operation now, with its endpoint if need be, and frees its operation.
    pub(crate) fn abandon(&mut self, id: OperationId) {
        self.cancel(id, Error::new(ErrorKind::Cancelled, "the operation was abandoned"));
        if let Some(peer) = self.operations.pending(id).map(|operation| operation.peer) {
            let why = "an operation was abandoned while its bytes were moving";
            self.take_down(peer, Error::new(ErrorKind::Cancelled, why));
        }
        self.detach(id, None);
    }

    /// Lets an operation go on with nobody to hear of it. A receive is undone instead.
    pub(crate) fn detach(&mut self, id: OperationId, retained: Option<Retained>) {
        self.end_reads_into(id);
        self.settle();
        let Some(operation) = self.operations.get(id) else { return };
        let extra = operation.extra();
        (extra.detached, extra.retained) = (true, retained);
        match operation.purpose {
            Purpose::Matched | Purpose::Dropped => {
                self.inbox.give_back(id, &mut self.peers, &mut self.operations)
            }
            Purpose::Posted
            | Purpose::Connect
            | Purpose::Accept
            | Purpose::Waiting
            | Purpose::Dequeue
            | Purpose::Ending => self.cancel(id, Error::new(ErrorKind::Cancelled, "")),
            Purpose::Call => self.give_up_reply(id, &Error::new(ErrorKind::Cancelled, "")),
            _ => {}
        }
        if self.is_done(id) {
            self.throw_away(id);
        }
    }

    /// Waits until no adapter writes the buffer of a receive that is being dropped. That takes as long
    /// as the slices in flight do, or as their rail takes to fail.
    fn end_reads_into(&mut self, id: OperationId) {
        let Some(receive) = self.operations.pending(id).filter(|it| it.purpose == Purpose::Matched)
        else {
            return;
        };
        receive.purpose = Purpose::Dropped;
        let gathering = std::mem::take(&mut self.peers.io.gathering);
        // It has one pin of its own, and one for each slice.
        while self.operations.pending(id).is_some_and(|receive| receive.pins > 1) {
            if !self.attend(attention::MAIL | attention::DESCRIPTORS) {
                std::thread::yield_now();
            }
        }
        self.peers.io.gathering = gathering;
    }

    fn throw_away(&mut self, id: OperationId) {
        if let Ok(Completion { output: Some(output), .. }) = self.free(id) {
            self.dispose(*output);
        }
    }

    /// Undoes the making of something that nobody wants any more.
    pub(super) fn dispose(&mut self, output: Output) {
        match output {
            Output::Endpoint(info) => self.drop_handle(info.id),
            Output::UnpackedKey(key) => _ = self.peers.tell(key.peer, |peer| peer.drop_key(&key)),
            Output::Message(number) => {
                self.inbox.unclaim(number, &mut self.peers, &mut self.operations)
            }
            Output::Caller(listener, incoming) => {
                self.handshakes.put_back(listener, incoming, &mut self.operations)
            }
        }
    }

    pub(crate) fn set_deadline(&mut self, id: OperationId, deadline: Instant) {
        let Some(operation) = self.operations.pending(id) else { return };
        if let Some(old) = operation.extra().deadline.replace(deadline) {
            self.operations.deadlines.remove(&(old, id));
        }
        self.operations.deadlines.insert((deadline, id));
        self.peers.io.wake_at(deadline);
    }

    /// Returns the next deadline.
    pub(super) fn expire_deadlines(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(deadline, id)) = self.operations.deadlines.first() {
            if deadline > now {
                return Some(deadline);
            }
            self.operations.deadlines.pop_first();
            let Some(operation) = self.operations.peek(id) else { continue };
            let (peer, (what, awaited)) = (operation.peer, self.explain(id, operation));
            let text = format!(
                "{what} passed its deadline while it waited for {awaited} (allow more time, or check what the peer is doing)"
            );
            let blamed = self.first_awaited(operation).peer;
            let address = self.peers.live(blamed).map(|peer| peer.info.address);
            self.cancel(id, Error::new(ErrorKind::TimedOut, text).with_peer(address));
            let (Some(operation), Some(live)) =
                (self.operations.pending(id), self.peers.live(peer))
            else {
                continue;
            };
            if operation.extra().overdue.replace(live.liveness.activity)
                == Some(live.liveness.activity)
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
