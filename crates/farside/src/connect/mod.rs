//! From an address to a link. Handshakes block, so each runs on a thread of its own.
//!
//! On a TCP socket the two ends prove the secret ([`auth`]), introduce themselves and try transports
//! in the client's order ([`choose`]). The client then waits until the server's user accepts or rejects.

pub(crate) mod auth;
mod choose;
mod dial;
mod incoming;
mod reception;
mod stream;

use std::net::SocketAddr;
use std::time::Duration;

pub use choose::PassedOver;
#[cfg(any(test, fuzzing))]
pub(crate) use choose::agree;
pub(crate) use dial::dial;
pub use incoming::Incoming;
pub(crate) use reception::Reception;

use crate::transport::{Link, Path};
use crate::{Error, Result, Transport};

/// The most bytes of connect data, and of a reason for rejecting.
const LONGEST_DATA: usize = 4096;

/// What the server's last message starts with.
const ACCEPTED: u8 = 1;
const REJECTED: u8 = 2;

/// A link that both ends have agreed to use.
pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) transport: Transport,
    pub(crate) address: SocketAddr,
    pub(crate) local_address: SocketAddr,
    pub(crate) paths: Vec<Path>,
    pub(crate) passed_over: Vec<PassedOver>,
    /// How long the peer lets us be silent.
    pub(crate) peer_timeout: Duration,
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("farside-connect".into()).spawn(work);
    thread.map(drop).map_err(|cause| Error::system("start a thread for a handshake", cause))
}
