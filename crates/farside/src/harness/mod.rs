//! The real engine, driven by hand on one thread, for the simulation and the fuzzers.
//!
//! This exists only in builds for tests and for `cargo fuzz`.

#[cfg(test)]
mod cases;
mod parsers;
#[cfg(test)]
mod replay;
mod rogue;
#[cfg(test)]
mod simulation;

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

pub use parsers::{address, handshake, key, settings};
pub use rogue::{frames, ring};

use crate::config::Config;
use crate::connect::Connection;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::Error;
use crate::protocol::transport::Transport;
pub use crate::route::fuzz::route;
use crate::sys::Fd;
pub use crate::team::{bootstrap, notice};
use crate::transport::Link;
use crate::transport::tcp::TcpLink;
use crate::worker::Worker;

/// A worker with one endpoint, which does nothing until it is given a turn.
struct Node {
    worker: Worker,
    endpoint: Endpoint,
    clock: Cell<Instant>,
}

impl Node {
    fn new(link: Link, unexpected_limit: usize) -> Self {
        let mut config = Config::default();
        (config.unexpected_limit, config.peer_timeout) =
            (unexpected_limit, Duration::from_secs(3600));
        let worker = Context::without_service(config).unwrap().worker().unwrap();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        let connection = Connection {
            transport: if matches!(link, Link::Shm(_)) { Transport::Shm } else { Transport::Tcp },
            link,
            protocol: crate::protocol::handshake::Protocol::NEWEST,
            address,
            local_address: address,
            paths: Vec::new(),
            passed_over: Vec::new(),
            peer_timeout: Duration::from_secs(5),
        };
        let id = worker.0.enter().unwrap().attach(connection).unwrap().id;
        let endpoint = Endpoint::find(&worker.0, id).unwrap();
        worker.0.enter().unwrap().drop_handle(id);
        let node =
            Self { worker, endpoint, clock: Cell::new(Instant::now() + Duration::from_secs(3600)) };
        node.beat();
        node
    }

    /// False if it sleeps.
    fn take_turn(&self) -> bool {
        self.worker.0.enter().unwrap().take_turn()
    }

    fn beat(&self) {
        self.clock.set(self.clock.get() + Duration::from_secs(1));
        self.worker.0.enter().unwrap().beat_at(self.clock.get());
    }
}

impl Drop for Node {
    /// Nobody would answer a close.
    fn drop(&mut self) {
        self.endpoint.abort();
    }
}

/// A link over a stream that holds about `room` bytes each way, and the stream's other end.
fn stream(room: usize) -> (Link, UnixStream) {
    let (near, far) = sockets(room);
    (Link::Tcp(TcpLink::new(near)), far)
}

fn sockets(room: usize) -> (Fd, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    for socket in [&near, &far] {
        socket.set_nonblocking(true).unwrap();
        socket2::SockRef::from(socket).set_send_buffer_size(room).unwrap();
    }
    (Fd::new(near), far)
}

pub(crate) fn assert_fit_for_a_terminal(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{:?}", error.to_string());
}
