//! The server's side of handshakes. Strangers hold up nobody, and take a bounded number of threads.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};

use super::auth::{Role, authenticate};
use super::{Incoming, choose, spawn};
use crate::error::contain_panic;
use crate::resources::Resources;
use crate::sys::Fd;
use crate::{Error, ErrorKind, Result, address};

const MOST_HANDSHAKES: usize = 256;
/// Callers that have proved themselves and are not accepted yet. Further ones wait in the kernel.
const MOST_WAITING: usize = 1024;
const BACKLOG: i32 = 4096;
/// When all threads are taken, a caller that has proved nothing in this time makes way.
const SUSPECT: Duration = Duration::from_millis(500);

pub(crate) struct Reception {
    socket: Fd,
    pub(crate) address: SocketAddr,
    resources: Arc<Resources>,
    /// Each handshake's thread holds a clone.
    threads: Arc<()>,
    /// Callers that have yet to prove the secret, oldest first.
    unproven: VecDeque<(Instant, Weak<Fd>)>,
    has_warned: bool,
}

impl Reception {
    pub(crate) fn new(resources: Arc<Resources>, address: &str) -> Result<Self> {
        // Without a secret no caller could get in.
        resources.config.secret()?;
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for candidate in address::resolve(address)? {
            outcome = outcome.or_else(|_| bind(candidate));
        }
        let (socket, address) =
            outcome.map_err(|cause| Error::system(format_args!("listen on {address}"), cause))?;
        Ok(Self {
            socket,
            address,
            resources,
            threads: Arc::default(),
            unproven: VecDeque::new(),
            has_warned: false,
        })
    }

    /// Starts a handshake with each caller in the kernel's queue. False if it ran out of room.
    pub(crate) fn admit(
        &mut self,
        waiting: usize,
        deliver: impl Fn(Incoming) + Clone + Send + 'static,
    ) -> bool {
        self.unproven.retain(|(_, socket)| socket.strong_count() > 0);
        loop {
            let running = Arc::strong_count(&self.threads) - 1;
            if running >= MOST_HANDSHAKES || running + waiting >= MOST_WAITING {
                self.evict(MOST_HANDSHAKES / 4, SUSPECT);
                return false;
            }
            let started = match SockRef::from(&self.socket)
                .accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
            {
                Ok((socket, address)) => {
                    self.start(socket, address.as_socket().unwrap_or(self.address), deliver.clone())
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return true,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => Ok(()),
                Err(cause) => Err(Error::system("accept a caller", cause)),
            };
            if let Err(error) = started {
                if !std::mem::replace(&mut self.has_warned, true) {
                    contain_panic(|| {
                        tracing::warn!("callers at {} have to wait: {error}", self.address)
                    });
                }
                self.evict(MOST_HANDSHAKES / 4, SUSPECT);
                return false;
            }
        }
    }

    fn start(
        &mut self,
        socket: Socket,
        address: SocketAddr,
        deliver: impl Fn(Incoming) + Send + 'static,
    ) -> Result<()> {
        _ = socket.set_tcp_nodelay(true);
        let (socket, resources, thread) =
            (Arc::new(Fd::new(socket)), self.resources.clone(), self.threads.clone());
        self.unproven.push_back((Instant::now(), Arc::downgrade(&socket)));
        spawn(move || {
            match shake_hands(resources, socket) {
                Ok(incoming) => deliver(incoming),
                // Port scans and health checks are not worth a warning.
                Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut) => {
                    tracing::debug!("turned away {address}: {error}");
                }
                Err(error) => tracing::warn!("turned away {address}: {error}"),
            }
            drop(thread);
        })
    }

    fn evict(&mut self, most: usize, age: Duration) {
        let suspects =
            std::iter::from_fn(|| self.unproven.pop_front_if(|(since, _)| since.elapsed() >= age));
        for socket in suspects.filter_map(|(_, socket)| socket.upgrade()).take(most) {
            _ = SockRef::from(&*socket).shutdown(Shutdown::Both);
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<(Fd, SocketAddr)> {
    let fd = Fd::new(Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?);
    let socket = SockRef::from(&fd);
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((fd, bound))
}

fn shake_hands(resources: Arc<Resources>, socket: Arc<Fd>) -> Result<Incoming> {
    let deadline = Instant::now() + resources.config.connect_timeout;
    authenticate(socket.as_fd(), Role::Server, &resources.config, deadline)?;
    let evicted = || Error::new(ErrorKind::TimedOut, "it was too slow while others were waiting");
    let socket = Arc::into_inner(socket).ok_or_else(evicted)?;
    let agreement = choose::agree(&resources, socket, Role::Server, &[], deadline)?;
    Ok(Incoming::new(agreement, resources))
}

impl AsFd for Reception {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Reception {
    fn drop(&mut self) {
        self.evict(usize::MAX, Duration::ZERO);
    }
}
