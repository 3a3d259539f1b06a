//! The choice of the best transport that both ends allow, and that proves to work.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Once};
use std::time::Duration;

use socket2::SockRef;

use super::stream::Stream;
use super::waiter::Waiter;
use super::{Connection, shm, verbs};
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::protocol::handshake::{Parameters, Protocol, Role};
use crate::protocol::transport::Transport;
use crate::resources::Resources;
use crate::route::Route;
use crate::sys::Fd;
use crate::transport::shm::ShmLink;
use crate::transport::tcp::TcpLink;
use crate::transport::verbs::VerbsLink;
use crate::transport::{Link, broken};

/// Why an endpoint does not use a transport that would have been better.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// The transport.
    pub transport: Transport,
    /// What stood in its way.
    pub reason: String,
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.transport, self.reason)
    }
}

/// A connection that lacks only the server's consent.
pub(crate) struct Agreement {
    pub(super) socket: Fd,
    pub(super) address: SocketAddr,
    /// What the peer brought.
    pub(super) data: Vec<u8>,
    local_address: SocketAddr,
    protocol: Protocol,
    choice: Choice,
    passed_over: Vec<PassedOver>,
    peer_timeout: Duration,
}

enum Choice {
    Shm(Box<ShmLink>),
    /// The rails, and whether TCP may stand in when none of them works.
    Verbs(Vec<Route>, bool),
    Tcp,
}

/// Both ends call this once they are authenticated.
pub(super) async fn agree(
    resources: &Arc<Resources>,
    socket: Fd,
    waiter: &Waiter,
    role: Role,
    protocol: Protocol,
    data: &[u8],
) -> Result<Agreement> {
    let config = &resources.config;
    let (address, local_address) = addresses(&socket).map_err(broken)?;
    let socket = Arc::new(socket);
    let stream = Stream { socket: socket.as_fd(), waiter };
    let ours = Parameters {
        peer_timeout: config.peer_timeout,
        transports: config.transports.clone(),
        data: data.to_vec(),
    };
    stream.send(&ours.encode()).await?;
    let theirs = Parameters::decode(&stream.recv().await?)?;

    let order = if role == Role::Client { &ours.transports } else { &theirs.transports };
    let mut passed_over = Vec::new();
    for transport in candidates(order) {
        let attempt = match transport {
            _ if !ours.transports.contains(&transport) => {
                Err("FARSIDE_TRANSPORTS does not allow it on this side".into())
            }
            _ if !theirs.transports.contains(&transport) => {
                Err("the peer's FARSIDE_TRANSPORTS does not allow it".into())
            }
            Transport::Shm => shm::attach(stream, role).await?.map(Box::new).map(Choice::Shm),
            Transport::Verbs => {
                let ends = [local_address, address];
                let route = verbs::negotiate(resources, &socket, waiter, role, ends).await?;
                let allows_tcp =
                    [&ours, &theirs].iter().all(|side| side.transports.contains(&Transport::Tcp));
                route.map(|routes| Choice::Verbs(routes, allows_tcp)).map_err(|unusable| {
                    static WARNED: Once = Once::new();
                    if unusable.had_active_port && ours.transports.last() != Some(&transport) {
                        let warn = || {
                            tracing::warn!(
                                "RDMA is not used with {address}, although a port is active: {}",
                                unusable.reason
                            )
                        };
                        WARNED.call_once(|| contain_panic(warn));
                    }
                    unusable.reason
                })
            }
            Transport::Tcp => Ok(Choice::Tcp),
        };
        match attempt {
            Ok(choice) => {
                let Parameters { data, peer_timeout, .. } = theirs;
                return Ok(Agreement {
                    socket: Arc::into_inner(socket)
                        .expect("a negotiation that has ended holds no socket"),
                    protocol,
                    address,
                    data,
                    local_address,
                    choice,
                    passed_over,
                    peer_timeout,
                });
            }
            Err(reason) => passed_over.push(PassedOver { transport, reason }),
        }
    }
    let reasons: Vec<_> = passed_over.iter().map(PassedOver::to_string).collect();
    Err(Error::new(
        ErrorKind::Unreachable,
        format!("no allowed transport works: {}", reasons.join("; ")),
    ))
}

/// For the fuzzer: the same on the calling thread.
#[cfg(any(test, fuzzing))]
pub(crate) fn agree_blocking(resources: Resources, socket: Fd, role: Role) -> Result<()> {
    let (waiter, resources) =
        (Waiter::new(None, resources.config.connect_timeout), resources.into());
    super::waiter::block_on(agree(&resources, socket, &waiter, role, Protocol::NEWEST, &[]))
        .map(drop)
}

/// The client's transports in its order. Those that it forbids stand where they usually would, so
/// that an endpoint can say why it passed them over.
fn candidates(allowed: &[Transport]) -> Vec<Transport> {
    let mut allowed_in_order = allowed.iter().copied();
    let place =
        |usual| if allowed.contains(&usual) { allowed_in_order.next() } else { Some(usual) };
    Transport::ALL.into_iter().filter_map(place).collect()
}

/// The peer's address, then ours.
fn addresses(socket: &Fd) -> std::io::Result<(SocketAddr, SocketAddr)> {
    let plain = |address: socket2::SockAddr| {
        let mut address = address.as_socket().ok_or(std::io::ErrorKind::InvalidData)?;
        address.set_ip(address.ip().to_canonical());
        std::io::Result::Ok(address)
    };
    let socket = SockRef::from(socket);
    Ok((plain(socket.peer_addr()?)?, plain(socket.local_addr()?)?))
}

impl Agreement {
    pub(super) fn into_connection(self) -> Connection {
        let Self {
            socket,
            protocol,
            address,
            local_address,
            choice,
            passed_over,
            peer_timeout,
            ..
        } = self;
        let (transport, paths, link) = match choice {
            Choice::Shm(link) => (Transport::Shm, Vec::new(), Link::Shm(*link)),
            Choice::Verbs(routes, allows_tcp) => (
                Transport::Verbs,
                routes.iter().map(Route::path).collect(),
                Link::Verbs(Box::new(VerbsLink::new(socket, routes, allows_tcp))),
            ),
            Choice::Tcp if address.ip() == local_address.ip() || address.ip().is_loopback() => {
                (Transport::Tcp, Vec::new(), Link::Tcp(TcpLink::within_host(socket)))
            }
            Choice::Tcp => (Transport::Tcp, Vec::new(), Link::Tcp(TcpLink::new(socket))),
        };
        Connection {
            link,
            transport,
            protocol,
            address,
            local_address,
            paths,
            passed_over,
            peer_timeout,
        }
    }
}
