//! The client's side of a handshake.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use super::auth::{Role, authenticate};
use super::stream::Stream;
use super::{ACCEPTED, Connection, LONGEST_DATA, REJECTED, choose, spawn};
use crate::error::printable;
use crate::protocol::violation;
use crate::resources::Resources;
use crate::sys::Fd;
use crate::transport::Talk;
use crate::{Error, ErrorKind, Result, address};

/// Connects on a new thread, which gives the outcome to `deliver`.
pub(crate) fn dial(
    resources: Arc<Resources>,
    address: &str,
    data: &[u8],
    deliver: impl FnOnce(Result<Connection>) + Send + 'static,
) -> Result<()> {
    address::parse(address)?;
    if data.len() > LONGEST_DATA {
        let text = format!(
            "connect data may have {LONGEST_DATA} bytes, not {} (send the rest as a message)",
            data.len()
        );
        return Err(Error::new(ErrorKind::LimitExceeded, text));
    }
    let (address, data) = (address.to_owned(), data.to_vec());
    spawn(move || {
        let outcome = shake_hands(&resources, &address, &data);
        drop(resources);
        deliver(
            outcome.map_err(|error| error.context(format_args!("cannot connect to {address}"))),
        );
    })
}

fn shake_hands(resources: &Resources, address: &str, data: &[u8]) -> Result<Connection> {
    let deadline = Instant::now() + resources.config.connect_timeout;
    let socket = reach_any(&address::resolve(address)?, deadline)?;
    authenticate(socket.as_fd(), Role::Client, &resources.config, deadline)?;
    let agreement = choose::agree(resources, socket, Role::Client, data, deadline)?;
    let verdict = Stream { socket: agreement.socket.as_fd(), deadline }.recv().map_err(|error| match error.kind() {
        ErrorKind::TimedOut => {
            Error::new(ErrorKind::TimedOut, "it listens, but did not accept in time (have it call accept, or raise FARSIDE_CONNECT_TIMEOUT)")
        }
        ErrorKind::PeerLost => Error::new(ErrorKind::Rejected, "it hung up without accepting (see its log)"),
        _ => error,
    })?;
    match verdict.split_first() {
        Some((&ACCEPTED, _)) => Ok(agreement.into_connection()),
        Some((&REJECTED, reason)) => Err(Error::new(
            ErrorKind::Rejected,
            format!("it rejected the connection: {}", printable(reason)),
        )),
        _ => Err(violation("neither an acceptance nor a rejection")),
    }
}

/// Tries a name's addresses in turn, each with a share of the time.
fn reach_any(addresses: &[SocketAddr], deadline: Instant) -> Result<Fd> {
    let mut failures = Vec::new();
    for (tried, &address) in addresses.iter().enumerate() {
        let share =
            deadline.saturating_duration_since(Instant::now()) / (addresses.len() - tried) as u32;
        match reach(address, Instant::now() + share) {
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == ErrorKind::LimitExceeded || addresses.len() == 1 => {
                return Err(error);
            }
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(Error::new(ErrorKind::Unreachable, failures.join("; ")))
}

fn reach(address: SocketAddr, deadline: Instant) -> Result<Fd> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    let socket = Fd::new(socket.map_err(|cause| Error::system("create a socket", cause))?);
    let attempt = || match rustix::net::connect(&socket, &address) {
        Err(Errno::INPROGRESS | Errno::ALREADY) => Err(Errno::AGAIN),
        Err(Errno::ISCONN) => Ok(Ok(())),
        outcome => Ok(outcome),
    };
    // Where nobody listens, the kernel may choose the same port for our end, and join the two.
    let own = || SockRef::from(&socket).local_addr().ok()?.as_socket();
    let is_itself = || own() == Some(address);
    let reached = (Stream { socket: socket.as_fd(), deadline }).retry(PollFlags::OUT, attempt);
    let why = match reached.map(|outcome| if is_itself() { Err(Errno::CONNREFUSED) } else { outcome }) {
        Ok(Ok(())) => {
            _ = SockRef::from(&socket).set_tcp_nodelay(true);
            return Ok(socket);
        }
        Ok(Err(Errno::CONNREFUSED)) => "the connection was refused (start the listener first, and check the port)".into(),
        Ok(Err(cause)) => format!("{} (check the address and the routes to it)", std::io::Error::from(cause)),
        Err(_) => "nothing answered in time (check the address and any firewall, or raise FARSIDE_CONNECT_TIMEOUT)".into(),
    };
    Err(Error::new(ErrorKind::Unreachable, why))
}
