//! A caller that waits to be accepted.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::choose::Agreement;
use super::stream::Stream;
use super::waiter::{Waiter, block_on};
use super::{ACCEPTED, Connection, LONGEST_DATA, REJECTED};
use crate::error::{Error, ErrorKind, Result};
use crate::resources::Resources;
use crate::sys::wait_readable;

/// A caller that has proved the secret. Any worker of the same context may
/// [`accept`](crate::Worker::accept) it, on any thread. Dropping it turns the caller down.
pub struct Incoming(Box<(Agreement, Arc<Resources>)>);

impl Incoming {
    pub(super) fn new(agreement: Agreement, resources: Arc<Resources>) -> Self {
        Self(Box::new((agreement, resources)))
    }

    /// Where it calls from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.0.address
    }

    /// What it gave to [`Worker::connect_with`](crate::Worker::connect_with).
    pub fn data(&self) -> &[u8] {
        &self.0.0.data
    }

    /// Turns the caller down. Its error shows `reason`.
    pub fn reject(self, reason: &str) {
        _ = self
            .answer(&[&[REJECTED], &reason.as_bytes()[..reason.len().min(LONGEST_DATA)]].concat());
    }

    /// False once the caller has given up.
    pub(crate) fn is_waiting(&self) -> bool {
        !wait_readable([self.0.0.socket.as_fd()], Some(Duration::ZERO))
    }

    pub(crate) fn accept(self, resources: &Arc<Resources>) -> Result<Connection> {
        if !Arc::ptr_eq(resources, &self.0.1) {
            let text = "cannot accept a caller of another context (make the worker from the listener's context)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // If the caller has gone meanwhile, its endpoint tells of that like of any later loss.
        _ = self.answer(&[ACCEPTED]);
        Ok(self.0.0.into_connection())
    }

    /// The socket is empty, so this does not wait.
    fn answer(&self, message: &[u8]) -> Result<()> {
        self.0.1.creator.check()?;
        let waiter = &Waiter::new(None, Duration::ZERO);
        block_on(Stream { socket: self.0.0.socket.as_fd(), waiter }.send(message))
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("peer_addr", &self.peer_addr()).finish_non_exhaustive()
    }
}
