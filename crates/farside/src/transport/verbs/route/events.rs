//! An adapter's asynchronous events. Each reaches only one reader, so what other workers need to
//! know is kept here.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use farside_verbs::{AsyncEvent, EventKind, Port};

use super::{Adapter, from_verbs};
use crate::sys::{EventFd, lock, wait_readable};
use crate::{Error, ErrorKind, Result};

/// How long a stopped queue pair may take to let go of its last receive.
const PATIENCE: Duration = Duration::from_millis(50);
/// Another thread may take the awaited event, and then the descriptor never becomes readable.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Events {
    failure: OnceLock<Error>,
    /// Written at every change of a port and at a failure, and never read.
    changes: EventFd,
    /// For each port, from the first.
    is_up: Vec<AtomicBool>,
    /// Held from taking an event to noting it, so that events are noted in their order.
    reading: Mutex<()>,
    /// The stopped queue pairs that will take no further receive.
    drained: Mutex<HashSet<u32>>,
    reports_drained: AtomicBool,
    /// Soft-RoCE never says when a queue pair has drained, and is waited for only once.
    was_silent: AtomicBool,
}

impl Events {
    pub(super) fn new(ports: &[Port]) -> Result<Self> {
        let (failure, drained, reports_drained, was_silent, reading) = Default::default();
        let is_up = ports.iter().map(|port| port.is_active().into()).collect();
        Ok(Self {
            failure,
            changes: EventFd::new()?,
            is_up,
            reading,
            drained,
            reports_drained,
            was_silent,
        })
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
    #[allow(dead_code)]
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

    /// Waits until a stopped queue pair has completed the last shared receive that it took.
    pub(crate) fn await_drained(&self, number: u32) {
        let (events, start) = (&self.events, Instant::now());
        while self.take_events().is_ok() && !lock(&events.drained).remove(&number) {
            if events.was_silent.load(Relaxed) && !events.reports_drained.load(Relaxed) {
                return;
            } else if start.elapsed() > PATIENCE {
                return events.was_silent.store(true, Relaxed);
            }
            wait_readable([self.device.as_fd()], Some(LOOK_AGAIN));
        }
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
            EventKind::LAST_RECEIVE_REACHED => {
                self.events.reports_drained.store(true, Relaxed);
                lock(&self.events.drained).extend(event.qp_number);
            }
            EventKind::COMMUNICATION_ESTABLISHED | EventKind::SEND_QUEUE_DRAINED => {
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
