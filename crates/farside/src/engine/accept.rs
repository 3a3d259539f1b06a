//! Listeners and connects, as far as the engine sees them.
//!
//! Handshakes run outside the engine, on the service thread, and report to it by mail.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Engine;
use super::mailbox::Mail;
use super::operations::{OperationId, Operations, Output, Purpose};
use super::peer::PeerId;
use crate::connect::{Acceptor, Connection, Incoming, ListeningSocket, dial};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::future::Spawned;

/// An engine's connects in progress, and its listeners.
#[derive(Default)]
pub(super) struct Handshakes {
    connects: BTreeMap<OperationId, Spawned>,
    listeners: BTreeMap<u64, Listening>,
    last_listener: u64,
}

struct Listening {
    acceptor: Acceptor,
    waiters: VecDeque<OperationId>,
}

/// What a handshake reports.
pub(crate) enum HandshakeEvent {
    Connected(OperationId, Result<Box<Connection>>),
    /// The listener with this number has a caller.
    Called(u64),
}

impl Handshakes {
    /// If the operation is a connect, ends its handshake and closes its socket.
    pub(super) fn cancel(&mut self, operation: OperationId) {
        self.connects.remove(&operation);
    }

    /// Ends every connect and listener.
    pub(super) fn stop(&mut self, operations: &mut Operations) {
        while let Some((operation, _)) = self.connects.pop_first() {
            operations.fail(operation, Error::new(ErrorKind::Closed, "the worker was dropped"));
        }
        while let Some((_, listener)) = self.listeners.pop_first() {
            listener.stop(operations);
        }
    }

    /// Takes back the caller of a request that was dropped.
    pub(super) fn put_back(&mut self, number: u64, caller: Incoming, operations: &mut Operations) {
        if let Some(listener) = self.listeners.get(&number) {
            listener.acceptor.put_back(caller);
        }
        self.pair_callers(number, operations);
    }

    fn pair_callers(&mut self, number: u64, operations: &mut Operations) {
        let Some(listener) = self.listeners.get_mut(&number) else { return };
        while let Some(&operation) = listener.waiters.front() {
            if operations.pending(operation).is_some() {
                let Some(caller) = listener.acceptor.next_caller() else { return };
                operations.deliver(operation, Output::Caller(number, caller));
            }
            listener.waiters.pop_front();
        }
    }
}

impl Listening {
    fn stop(self, operations: &mut Operations) {
        for operation in self.waiters {
            operations.fail(operation, Error::new(ErrorKind::Closed, "the listener was dropped"));
        }
    }
}

impl Engine {
    pub(crate) fn connect(&mut self, address: &str, data: &[u8]) -> Result<OperationId> {
        let (operation, report) =
            (self.operations.begin(PeerId::NONE, Purpose::Connect), self.reporter());
        self.operations
            .get(operation)
            .into_iter()
            .for_each(|it| it.extra().address = Some(address.into()));
        let deliver = move |outcome: Result<Connection>| {
            report(HandshakeEvent::Connected(operation, outcome.map(Box::new)))
        };
        match dial(&self.resources, address, data, deliver) {
            Ok(task) => _ = self.handshakes.connects.insert(operation, task),
            Err(error) => self.operations.fail(operation, error),
        }
        Ok(operation)
    }

    /// Returns the listener's number.
    pub(crate) fn listen(&mut self, socket: ListeningSocket) -> u64 {
        self.handshakes.last_listener += 1;
        let (number, report) = (self.handshakes.last_listener, self.reporter());
        let notify = move || report(HandshakeEvent::Called(number));
        let acceptor = Acceptor::start(&self.resources, socket, notify);
        self.handshakes.listeners.insert(number, Listening { acceptor, waiters: VecDeque::new() });
        number
    }

    pub(crate) fn stop_listening(&mut self, number: u64) {
        if let Some(listener) = self.handshakes.listeners.remove(&number) {
            listener.stop(&mut self.operations);
        }
    }

    pub(crate) fn await_caller(&mut self, number: u64) -> OperationId {
        let operation = self.operations.begin(PeerId::NONE, Purpose::Accept);
        if let Some(Listening { waiters, .. }) = self.handshakes.listeners.get_mut(&number) {
            // Sweeping out cancelled waits only before the queue grows keeps the cost linear.
            if waiters.len() == waiters.capacity() {
                waiters.retain(|&waiter| self.operations.pending(waiter).is_some());
                waiters.reserve(waiters.len());
            }
            waiters.push_back(operation);
        }
        self.handshakes.pair_callers(number, &mut self.operations);
        operation
    }

    pub(super) fn on_handshake(&mut self, event: HandshakeEvent) {
        match event {
            HandshakeEvent::Called(number) => {
                self.handshakes.pair_callers(number, &mut self.operations)
            }
            HandshakeEvent::Connected(operation, outcome) => {
                self.handshakes.connects.remove(&operation);
                match outcome.and_then(|connection| self.attach(*connection)) {
                    Ok(info) => self
                        .operations
                        .deliver(operation, Output::Endpoint(info))
                        .map_or((), |unwanted| self.dispose(unwanted)),
                    Err(error) => self.operations.fail(operation, error),
                }
            }
        }
    }

    fn reporter(&self) -> impl Fn(HandshakeEvent) + Send + Sync + use<> {
        let mailbox = Arc::downgrade(&self.mailbox);
        move |event| _ = mailbox.upgrade().map(|mailbox| mailbox.post(Mail::Handshake(event)))
    }
}
