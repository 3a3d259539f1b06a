//! Asynchronous events: what a device reports outside any completion.

use std::fmt;
use std::os::fd::AsFd;
use std::time::Duration;

use crate::{Context, EventKind, Result, sys, wait};

/// Something that happened to a device, port or queue. It has already been acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// The port, if it concerns one.
    pub port: Option<u8>,
    /// The queue pair's number, if it concerns one.
    pub qp_number: Option<u32>,
    /// The completion queue's [`id`](crate::CompletionQueue::id), if it concerns one.
    pub cq_id: Option<usize>,
}

impl Context {
    /// Takes the next event, without waiting. Each event reaches one caller.
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        self.creator().check()?;
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open, and `raw` is writable.
        match sys::check(unsafe { (self.verbs().ibv_get_async_event)(self.raw(), &raw mut raw) }) {
            Ok(()) => {}
            Err(libc::EAGAIN | libc::EINTR) => return Ok(None),
            Err(errno) => return Err(self.error("read an event", errno)),
        }
        let kind = EventKind::from_code(raw.event_type);
        let mut event = AsyncEvent { kind, port: None, qp_number: None, cq_id: None };
        // SAFETY: the kind selects the union's member, and destroying the object that it names
        // blocks until the acknowledgement below.
        unsafe {
            match kind {
                EventKind::COMPLETION_QUEUE_ERROR => {
                    event.cq_id = Some((*raw.element.cq).cq_context)
                }
                EventKind::QUEUE_PAIR_FATAL
                | EventKind::QUEUE_PAIR_REQUEST_ERROR
                | EventKind::QUEUE_PAIR_ACCESS_ERROR
                | EventKind::COMMUNICATION_ESTABLISHED
                | EventKind::SEND_QUEUE_DRAINED
                | EventKind::PATH_MIGRATED
                | EventKind::PATH_MIGRATION_ERROR
                | EventKind::LAST_RECEIVE_REACHED => {
                    event.qp_number = Some((*raw.element.qp).qp_num)
                }
                EventKind::PORT_ACTIVE
                | EventKind::PORT_ERROR
                | EventKind::LID_CHANGED
                | EventKind::PKEY_CHANGED
                | EventKind::SUBNET_MANAGER_CHANGED
                | EventKind::CLIENT_REREGISTER
                | EventKind::GID_CHANGED => event.port = raw.element.port_num.try_into().ok(),
                _ => {}
            }
            (self.verbs().ibv_ack_async_event)(&raw mut raw);
        }
        Ok(Some(event))
    }

    /// Waits up to `timeout` for the next event.
    pub fn wait_event(&self, timeout: Duration) -> Result<Option<AsyncEvent>> {
        let deadline = wait::deadline(timeout);
        loop {
            let event = self.next_event()?;
            if event.is_some() || wait::has_passed(deadline) {
                return Ok(event);
            }
            wait::sleep(self.as_fd(), deadline)?;
        }
    }
}

impl fmt::Display for AsyncEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, self.qp_number) {
            (Some(port), _) => write!(f, "port {port}: {}", self.kind),
            (_, Some(number)) => write!(f, "queue pair {number}: {}", self.kind),
            _ => write!(f, "{}", self.kind),
        }
    }
}
