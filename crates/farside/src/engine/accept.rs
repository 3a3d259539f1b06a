//! Listeners and connects, as far as the engine sees them. Handshakes run on threads of their own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mailbox::Mail;
use super::operations::{OperationId, Output, Purpose};
use super::peer::PeerId;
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
    waiters: VecDeque<OperationId>,
    paused_until: Option<Instant>,
}

impl Engine {
    pub(crate) fn connect(&mut self, address: &str, data: &[u8]) -> Result<OperationId> {
        let operation = self.operations.begin(PeerId::NONE, Purpose::Waiting);
        let mailbox = Arc::downgrade(&self.mailbox);
        let dialling = dial(self.resources.clone(), address, data, move |connection| {
            mailbox.upgrade().inspect(|mailbox| {
                mailbox.post(Mail::Connected(operation, connection.map(Box::new)))
            });
        });
        if let Err(error) = dialling {
            self.operations.fail(operation, error);
        }
        Ok(operation)
    }

    pub(super) fn on_connected(
        &mut self,
        operation: OperationId,
        connection: Result<Box<Connection>>,
    ) {
        match connection.and_then(|connection| self.attach(*connection)) {
            Ok(info) => self
                .operations
                .deliver(operation, Output::Endpoint(info))
                .map_or((), |unwanted| self.dispose(unwanted)),
            Err(error) => self.operations.fail(operation, error),
        }
    }

    /// Returns the listener's number.
    pub(crate) fn listen(&mut self, reception: Reception) -> Result<u64> {
        self.listens += 1;
        let number = self.listens;
        self.mailbox.descriptors.add(&reception, token::LISTENER + number, Interest::IN)?;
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
            self.mailbox.descriptors.remove(&listener.reception);
            for operation in listener.waiters {
                self.operations
                    .fail(operation, Error::new(ErrorKind::Closed, "the listener was dropped"));
            }
        }
    }

    pub(super) fn admit_callers(&mut self, number: u64) {
        let Some(listener) = self.listeners.iter_mut().find(|listener| listener.number == number)
        else {
            return;
        };
        listener.callers.retain(Incoming::is_waiting);
        let mailbox = Arc::downgrade(&self.mailbox);
        let has_room = listener.reception.admit(listener.callers.len(), move |incoming| {
            mailbox.upgrade().inspect(|mailbox| mailbox.post(Mail::Caller(number, incoming)));
        });
        if !has_room {
            let until = *listener.paused_until.insert(Instant::now() + PAUSE);
            self.mailbox.descriptors.change(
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
                self.mailbox.descriptors.change(
                    &listener.reception,
                    token::LISTENER + listener.number,
                    Interest::IN,
                );
            }
        }
        self.listeners.iter().filter_map(|listener| listener.paused_until).min()
    }

    pub(crate) fn await_caller(&mut self, number: u64) -> OperationId {
        let operation = self.operations.begin(PeerId::NONE, Purpose::Waiting);
        if let Some(listener) = self.listeners.iter_mut().find(|listener| listener.number == number)
        {
            listener.waiters.retain(|&waiter| self.operations.pending(waiter).is_some());
            listener.waiters.push_back(operation);
        }
        self.pair_callers(number);
        operation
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
        while let Some(&operation) = listener.waiters.front() {
            if self.operations.pending(operation).is_some() {
                let Some(caller) =
                    std::iter::from_fn(|| listener.callers.pop_front()).find(Incoming::is_waiting)
                else {
                    return;
                };
                self.operations.deliver(operation, Output::Caller(number, caller));
            }
            listener.waiters.pop_front();
        }
    }
}
