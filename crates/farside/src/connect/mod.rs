//! From an address to a link.
//!
//! On a TCP socket the two ends prove the secret ([`auth`]), exchange their parameters and try
//! transports in the client's order ([`choose`]). The client then waits until the server's user
//! accepts or rejects.
//!
//! Each handshake is a task on the context's service thread, and dropping the task ends it. Only
//! steps that block take a thread of a pool ([`waiter`]).

mod acceptor;
pub(crate) mod auth;
mod choose;
mod dial;
pub(crate) mod hello;
mod incoming;
pub(crate) mod ports;
mod shm;
mod stream;
mod verbs;
mod waiter;

use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use acceptor::{Acceptor, ListeningSocket};
pub use choose::PassedOver;
#[cfg(any(test, fuzzing))]
pub(crate) use choose::agree_blocking;
pub(crate) use dial::{dial, dial_blocking};
pub use incoming::Incoming;

use crate::protocol::handshake::Protocol;
use crate::protocol::transport::Transport;
use crate::route::Path;
use crate::transport::Link;

/// The most bytes of connect data, and of a reason for rejecting.
const LONGEST_DATA: usize = 4096;

/// What the server's last message starts with.
const ACCEPTED: u8 = 1;
const REJECTED: u8 = 2;

/// A link that both ends have agreed to use.
pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) transport: Transport,
    /// What the two ends speak on it.
    pub(crate) protocol: Protocol,
    pub(crate) address: SocketAddr,
    pub(crate) local_address: SocketAddr,
    pub(crate) paths: Vec<Path>,
    pub(crate) passed_over: Vec<PassedOver>,
    /// How long the peer lets us be silent.
    pub(crate) peer_timeout: Duration,
}
