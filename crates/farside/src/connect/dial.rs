//! The client's side of a handshake.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use super::stream::Stream;
use super::waiter::{Ready, Waiter, block_on};
use super::{ACCEPTED, Connection, LONGEST_DATA, REJECTED, auth, choose, ports};
use crate::address;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::handshake::Role;
use crate::protocol::violation;
use crate::resources::Resources;
use crate::sys::Fd;
use crate::sys::future::{Spawned, spawn};
use crate::sys::tasks::Task;

/// Starts to connect. The service thread gives the outcome to `deliver`, unless the handle is dropped
/// first, which closes the socket.
pub(crate) fn dial(
    resources: &Arc<Resources>,
    address: &str,
    data: &[u8],
    deliver: impl FnOnce(Result<Connection>) + Send + 'static,
) -> Result<Spawned> {
    check(address, data)?;
    let (own, address, data) = (resources.clone(), address.to_owned(), data.to_vec());
    Ok(spawn(&resources.tasks, |task| async move {
        deliver(connect(&own, Some(task), &address, &data).await)
    }))
}

/// Connects on the calling thread. That is for the service thread, which cannot wait for its own tasks.
pub(crate) fn dial_blocking(
    resources: &Arc<Resources>,
    address: &str,
    data: &[u8],
) -> Result<Connection> {
    check(address, data).and_then(|()| block_on(connect(resources, None, address, data)))
}

fn check(address: &str, data: &[u8]) -> Result<()> {
    address::parse(address)?;
    if data.len() > LONGEST_DATA {
        let text = format!(
            "connect data may have {LONGEST_DATA} bytes, not {} (send the rest as a message)",
            data.len()
        );
        return Err(Error::new(ErrorKind::LimitExceeded, text));
    }
    Ok(())
}

async fn connect(
    resources: &Arc<Resources>,
    task: Option<Arc<Task>>,
    address: &str,
    data: &[u8],
) -> Result<Connection> {
    let waiter = Waiter::new(task, resources.config.connect_timeout);
    let outcome = shake_hands(resources, &waiter, address, data).await;
    outcome.map_err(|error| error.context(format_args!("cannot connect to {address}")))
}

async fn shake_hands(
    resources: &Arc<Resources>,
    waiter: &Waiter,
    address: &str,
    data: &[u8],
) -> Result<Connection> {
    let (socket, peer) = reach_any(&resolve(resources, waiter, address).await?, waiter).await?;
    introduce(resources, waiter, socket, data).await.map_err(|error| error.with_peer(peer))
}

async fn introduce(
    resources: &Arc<Resources>,
    waiter: &Waiter,
    socket: Fd,
    data: &[u8],
) -> Result<Connection> {
    let stream = Stream { socket: socket.as_fd(), waiter };
    let protocol = auth::greet(resources, stream, Role::Client).await?;
    let agreement = choose::agree(resources, socket, waiter, Role::Client, protocol, data).await?;
    let verdict = Stream { socket: agreement.socket.as_fd(), waiter }.recv().await;
    let verdict = verdict.map_err(|error| match error.kind() {
        ErrorKind::TimedOut => Error::new(
            ErrorKind::TimedOut,
            "it listens, but did not accept in time \
             (have it call accept, or raise FARSIDE_CONNECT_TIMEOUT)",
        ),
        ErrorKind::PeerLost => {
            Error::new(ErrorKind::Rejected, "it hung up without accepting (see its log)")
        }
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

async fn resolve(resources: &Resources, waiter: &Waiter, text: &str) -> Result<Vec<SocketAddr>> {
    let address = address::parse(text)?;
    if let Ok(ip) = address.host.parse() {
        return Ok(vec![SocketAddr::new(ip, address.port)]);
    }
    let late = "the name was not resolved in time (check the name servers, or give an IP address)";
    let text = text.to_owned();
    waiter.offload(&resources.pools.names, late, move || address::resolve(&text)).await
}

/// Tries a name's addresses in turn, each with a share of the time.
async fn reach_any(addresses: &[SocketAddr], waiter: &Waiter) -> Result<(Fd, SocketAddr)> {
    let mut failures = Vec::new();
    for (tried, &address) in addresses.iter().enumerate() {
        match reach(address, &waiter.share((addresses.len() - tried) as u32)).await {
            Ok(socket) => return Ok((socket, address)),
            Err(error) if error.kind() == ErrorKind::LimitExceeded || addresses.len() == 1 => {
                return Err(error.with_peer(address));
            }
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(Error::new(ErrorKind::Unreachable, failures.join("; "))
        .with_peer(addresses.first().copied()))
}

async fn reach(address: SocketAddr, waiter: &Waiter) -> Result<Fd> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    let socket = Fd::new(socket.map_err(|cause| Error::system("create a socket", cause))?);
    let attempt = || match rustix::net::connect(&socket, &address) {
        Err(Errno::INPROGRESS | Errno::ALREADY) => Err(Errno::AGAIN),
        Err(Errno::ISCONN) => Ok(Ok(())),
        outcome => Ok(outcome),
    };
    let reached = Stream { socket: socket.as_fd(), waiter }.retry(Ready::ToWrite, attempt).await;
    // Where nobody listens, the kernel may choose the same port for our end, and join the two.
    let own = || SockRef::from(&socket).local_addr().ok()?.as_socket();
    let reached = reached
        .map(|outcome| if own() == Some(address) { Err(Errno::CONNREFUSED) } else { outcome });
    let unreachable = |why: &str| Error::new(ErrorKind::Unreachable, why);
    match reached {
        Ok(Ok(())) => {
            _ = SockRef::from(&socket).set_tcp_nodelay(true);
            Ok(socket)
        }
        Ok(Err(Errno::CONNREFUSED)) => Err(unreachable(
            "the connection was refused (start the listener first, and check the port)",
        )
        .with_os_error(libc::ECONNREFUSED)),
        Ok(Err(cause)) => {
            let cause = io::Error::from(cause);
            Err(ports::lacking_to_connect(address, &cause)
                .unwrap_or_else(|| {
                    unreachable(&format!("{cause} (check the address and the routes to it)"))
                })
                .with_os_error(cause.raw_os_error()))
        }
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(unreachable(
            "nothing answered in time \
             (check the address and any firewall, or raise FARSIDE_CONNECT_TIMEOUT)",
        )),
        Err(error) => Err(error),
    }
}
