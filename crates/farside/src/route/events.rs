//! An adapter's asynchronous events. Each reaches only one reader, so what other workers need to
//! know is kept here.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use farside_verbs::{AsyncEvent, EventKind, Port};

use super::{Adapter, from_verbs};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{EventFd, lock};

#[derive(Debug)]
pub(super) struct Events {
    failure: OnceLock<Error>,
    /// Written at every change of a port and at a failure, and never read.
    changes: EventFd,
    /// For each port, from the first.
    is_up: Vec<AtomicBool>,
    /// Held from taking an event to noting it, so that events are noted in their order.
    reading: Mutex<()>,
}

impl Events {
    pub(super) fn new(ports: &[Port]) -> Result<Self> {
        let (failure, reading) = Default::default();
        let is_up = ports.iter().map(|port| port.is_active().into()).collect();
        Ok(Self { failure, changes: EventFd::new()?, is_up, reading })
    }
}

impl Adapter {
    /// The first is readable when [`take_events`](Self::take_events) has work. The second is written
    /// when any thread has found that a port changed or the device failed. It is never read, so
    /// watch it edge-triggered.
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.device.as_fd(), self.events.changes.as_fd()]
    }

    /// As of the last event that was taken.
    pub(crate) fn is_port_up(&self, port: u8) -> bool {
        self.events.failure.get().is_none()
            && self.port_state(port).is_some_and(|is_up| is_up.load(Relaxed))
    }

    fn port_state(&self, port: u8) -> Option<&AtomicBool> {
        self.events.is_up.get(usize::from(port).checked_sub(1)?)
    }

    /// Takes and logs pending events, without waiting. After an error the adapter is of no further
    /// use, and its descriptors must not be watched any longer.
    pub(crate) fn take_events(&self) -> Result<()> {
        let _reading = lock(&self.events.reading);
        while self.events.failure.get().is_none() {
            match self.device.next_event() {
                Ok(Some(event)) => self.note(event),
                Ok(None) => return Ok(()),
                Err(error) => self.fail(from_verbs(error)),
            }
        }
        self.check_health()
    }

    pub(crate) fn check_health(&self) -> Result<()> {
        self.events.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn note(&self, event: AsyncEvent) {
        let name = &self.name;
        match event.kind {
            EventKind::DEVICE_FATAL
            | EventKind::COMPLETION_QUEUE_ERROR
            | EventKind::SHARED_QUEUE_ERROR => {
                let text = format!("{name} failed: {event} (see the kernel's log)");
                self.fail(Error::new(ErrorKind::PeerLost, text));
            }
            // A queue pair's failure is its link's to report.
            _ if event.qp_number.is_some() => {
                tracing::debug!("{name}: {event}");
            }
            EventKind::PORT_ACTIVE | EventKind::PORT_ERROR => {
                if let Some(is_up) = event.port.and_then(|port| self.port_state(port)) {
                    is_up.store(event.kind == EventKind::PORT_ACTIVE, Relaxed);
                }
                self.note_change(event);
            }
            _ if event.port.is_some() => self.note_change(event),
            _ => tracing::warn!("{name}: {event}"),
        }
    }

    fn note_change(&self, event: AsyncEvent) {
        self.history.clear();
        self.events.changes.ring();
        tracing::debug!("{}: {event}", self.name);
    }

    fn fail(&self, error: Error) {
        tracing::warn!("{error}");
        _ = self.events.failure.set(error);
        self.history.clear();
        self.events.changes.ring();
    }
}
