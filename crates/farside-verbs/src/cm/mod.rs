//! RDMA-CM: connections by IP address, where the kernel picks the device and the GID.
//!
//! ```no_run
//! use farside_verbs::{Context, cm};
//!
//! let server = "192.0.2.1:7471".parse()?;
//! let mut connection = cm::Connection::resolve(server, &cm::Options::default())?;
//! let context = Context::open(&connection.route()?.device)?;
//! let completions = context.completion_queue(128)?;
//! let pair = context.protection_domain()?.queue_pair(&completions).build()?;
//! connection.connect(&pair, b"hello")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each [`Listener`] and [`Connection`] has a nonblocking descriptor of its own. The calls that
//! wait have twins that do not: [`Listener::poll`], [`Connection::start`],
//! [`Connection::start_connect`], [`Request::start_accept`] and [`Connection::poll`].
//!
//! A connection is made for a [`Carrier`]: a queue pair, which it connects, or a
//! [`HandshakeNumber`], when it is to carry only private data and the news of a disconnect. Its
//! [`path`](Connection::path) then serves to connect any number of queue pairs.

mod address;
mod carrier;
mod connection;
mod failure;
mod id;
mod listener;
mod number;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

pub use carrier::Carrier;
pub use connection::{Connection, Event};
pub use listener::{Listener, Request};
pub use number::{HandshakeNumber, HandshakeNumbers, Reservation};

use crate::Gid;

/// The most private data in a request.
pub const MAX_CONNECT_DATA: usize = 56;
/// The most private data in an acceptance.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data in a rejection.
pub const MAX_REJECT_DATA: usize = 148;

/// Succeeds if librdmacm loads and the kernel offers RDMA-CM. Otherwise the error says what is missing.
pub fn availability() -> crate::Result<()> {
    id::Id::new().map(drop)
}

/// How to reach a listener. Change the fields of [`Options::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The local address to start from. By default the routing table decides.
    pub source: Option<IpAddr>,
    /// The limit on resolving the address, and again on resolving the route. The default is 10 s.
    pub resolve_timeout: Duration,
    /// The limit on the listener's answer. The default is 30 s.
    pub connect_timeout: Duration,
    /// The [traffic class](crate::Path::traffic_class) of both directions. The default is the fabric's.
    pub traffic_class: Option<u8>,
    /// The [ACK timeout](crate::Path::ack_timeout). The default is the kernel's.
    pub ack_timeout: Option<u8>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            source: None,
            resolve_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(30),
            traffic_class: None,
            ack_timeout: None,
        }
    }
}

/// The two ends that the kernel chose for a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The local device's name. Make the [`Carrier`] on any context of this device.
    pub device: String,
    /// The local port.
    pub port: u8,
    /// The local address.
    pub local: SocketAddr,
    /// The peer's address.
    pub peer: SocketAddr,
    /// The local GID.
    pub local_gid: Gid,
    /// The peer's GID.
    pub peer_gid: Gid,
    /// The partition key.
    pub pkey: u16,
}
