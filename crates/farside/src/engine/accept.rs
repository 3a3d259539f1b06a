//! Listeners and connects, as far as the engine sees them. Handshakes run on threads of their own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hub::Mail;
use super::peer::PeerId;
use super::slots::{Parcel, Purpose, SlotId};
use super::{Engine, token};
use crate::connect::{Connection, Incoming, Reception, dial};
use crate::sys::Interest;
use crate::{Error, ErrorKind, Result};

/// How long callers are left in the kernel's queue when there is no room for them.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Listening {
    number: u64,
    reception: Reception,
    /// Callers that have proved themselves.
    callers: VecDeque<Incoming>,
    waiters: VecDeque<SlotId>,
    paused_until: Option<Instant>,
}

impl Engine {
    pub(crate) fn connect(&mut self, address: &str, data: &[u8]) -> Result<SlotId> {
        let slot = self.slots.begin(PeerId::NONE, Purpose::Waiting);
        let hub = Arc::downgrade(&self.hub);
        let dialling = dial(self.commons.clone(), address, data, move |connection| {
            hub.upgrade().inspect(|hub| hub.post(Mail::Connected(slot, connection.map(Box::new))));
        });
        if let Err(error) = dialling {
            self.slots.fail(slot, error);
        }
        Ok(slot)
    }

    pub(super) fn on_connected(&mut self, slot: SlotId, connection: Result<Box<Connection>>) {
        match connection.and_then(|connection| self.attach(*connection)) {
            Ok(info) => self
                .slots
                .deliver(slot, Parcel::Endpoint(info))
                .map_or((), |unwanted| self.dispose(unwanted)),
            Err(error) => self.slots.fail(slot, error),
        }
    }

    /// Returns the listener's number.
    pub(crate) fn listen(&mut self, reception: Reception) -> Result<u64> {
        self.listens += 1;
        let number = self.listens;
        self.hub.descriptors.add(&reception, token::LISTENER + number, Interest::IN)?;
        let (callers, waiters) = Default::default();
        self.listeners.push(Listening { number, reception, callers, waiters, paused_until: None });
        Ok(number)
    }

    /// Stops one listener, or all.
    pub(crate) fn stop_listening(&mut self, number: Option<u64>) {
        for listener in self
            .listeners
            .extract_if(.., |listener| number.is_none_or(|number| number == listener.number))
        {
            self.hub.descriptors.remove(&listener.reception);
            for slot in listener.waiters {
                self.slots.fail(slot, Error::new(ErrorKind::Closed, "the listener was dropped"));
            }
        }
    }

    pub(super) fn admit_callers(&mut self, number: u64) {
        let Some(listener) = self.listeners.iter_mut().find(|listener| listener.number == number)
        else {
            return;
        };
        listener.callers.retain(Incoming::is_waiting);
        let hub = Arc::downgrade(&self.hub);
        let has_room = listener.reception.admit(listener.callers.len(), move |incoming| {
            hub.upgrade().inspect(|hub| hub.post(Mail::Caller(number, incoming)));
        });
        if !has_room {
            let until = *listener.paused_until.insert(Instant::now() + PAUSE);
            self.hub.descriptors.change(
                &listener.reception,
                token::LISTENER + number,
                Interest::empty(),
            );
            self.wake_at(until);
        }
    }

    /// Returns when the next pause ends.
    pub(super) fn resume_listeners(&mut self, now: Instant) -> Option<Instant> {
        for listener in &mut self.listeners {
            if listener.paused_until.take_if(|until| *until <= now).is_some() {
                self.hub.descriptors.change(
                    &listener.reception,
                    token::LISTENER + listener.number,
                    Interest::IN,
                );
            }
        }
        self.listeners.iter().filter_map(|listener| listener.paused_until).min()
    }

    pub(crate) fn await_caller(&mut self, number: u64) -> SlotId {
        let slot = self.slots.begin(PeerId::NONE, Purpose::Waiting);
        if let Some(listener) = self.listeners.iter_mut().find(|listener| listener.number == number)
        {
            listener.waiters.retain(|&waiter| self.slots.pending(waiter).is_some());
            listener.waiters.push_back(slot);
        }
        self.pair_callers(number);
        slot
    }

    /// With `is_back`, the caller comes from a request that was dropped, and keeps its turn.
    pub(super) fn on_caller(&mut self, number: u64, incoming: Incoming, is_back: bool) {
        match self.listeners.iter_mut().find(|listener| listener.number == number) {
            Some(listener) if is_back => listener.callers.push_front(incoming),
            Some(listener) => listener.callers.push_back(incoming),
            None => return,
        }
        self.pair_callers(number);
    }

    fn pair_callers(&mut self, number: u64) {
        let Some(listener) = self.listeners.iter_mut().find(|listener| listener.number == number)
        else {
            return;
        };
        while let Some(&slot) = listener.waiters.front() {
            if self.slots.pending(slot).is_some() {
                let Some(caller) =
                    std::iter::from_fn(|| listener.callers.pop_front()).find(Incoming::is_waiting)
                else {
                    return;
                };
                self.slots.deliver(slot, Parcel::Caller(number, caller));
            }
            listener.waiters.pop_front();
        }
    }
}
