//! The server's side of handshakes. Strangers hold up nobody, and take a bounded number of descriptors.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};

use super::incoming::Incoming;
use super::stream::Stream;
use super::waiter::Waiter;
use super::{auth, choose, ports};
use crate::address;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::protocol::handshake::Role;
use crate::resources::Resources;
use crate::sys::deadline::Deadline;
use crate::sys::future::{Spawned, spawn, wait};
use crate::sys::tasks::Task;
use crate::sys::{Creator, Fd, Interest, lock};

const MOST_HANDSHAKES: usize = 256;
/// Callers that have proved themselves and are not accepted yet. Further ones wait in the kernel.
const MOST_WAITING: usize = 1024;
const BACKLOG: i32 = 4096;
/// A caller makes way once it has kept others waiting this long, and has proved nothing.
const SUSPECT: Duration = Duration::from_millis(500);
/// How long callers are left in the kernel's queue when there is no room for them.
const PAUSE: Duration = Duration::from_millis(20);

/// A socket that listens, and whose callers nobody answers yet.
pub(crate) struct ListeningSocket {
    socket: Fd,
    pub(crate) address: SocketAddr,
}

/// Answers a socket's callers on the service thread, and queues those that prove themselves.
/// Dropping it stops listening, and hangs up on them all.
pub(crate) struct Acceptor {
    shared: Arc<Shared>,
    creator: Creator,
    _task: Spawned,
}

struct Shared {
    listening: ListeningSocket,
    resources: Arc<Resources>,
    callers: Mutex<VecDeque<Incoming>>,
    /// Says that `callers` has grown.
    notify: Box<dyn Fn() + Send + Sync>,
}

struct Handshake {
    task: Spawned,
    from: SocketAddr,
    is_proven: Arc<AtomicBool>,
    grace: Deadline,
}

impl ListeningSocket {
    /// Blocks while it reads the secret and resolves the address.
    pub(crate) fn bind(resources: &Resources, address: &str) -> Result<Self> {
        // Without a secret no caller could get in.
        resources.config.secret()?;
        let attempt = format!("listen on {address}");
        let mut outcome = Err(Error::system(&attempt, io::ErrorKind::AddrNotAvailable));
        for candidate in address::resolve(address)? {
            let explain = |cause| match ports::lacking_to_bind(candidate, &cause) {
                Some(lack) => lack.context(format_args!("cannot {attempt}")),
                None => Error::system(&attempt, cause),
            };
            outcome = outcome.or_else(|_| Self::bind_to(candidate).map_err(explain));
        }
        outcome
    }

    fn bind_to(address: SocketAddr) -> io::Result<Self> {
        let kind = Type::STREAM.nonblocking();
        let fd = Fd::new(Socket::new(Domain::for_address(address), kind, None)?);
        let socket = SockRef::from(&fd);
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { socket: fd, address })
    }
}

impl Acceptor {
    /// The service thread calls `notify` each time that it has queued a caller.
    pub(crate) fn start(
        resources: &Arc<Resources>,
        listening: ListeningSocket,
        notify: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            listening,
            resources: resources.clone(),
            callers: Mutex::default(),
            notify: Box::new(notify),
        });
        let task = spawn(&resources.tasks, |task| shared.clone().run(task));
        Self { shared, creator: resources.creator, _task: task }
    }

    /// The caller that has waited longest, of those that have not given up.
    pub(crate) fn next_caller(&self) -> Option<Incoming> {
        let mut callers = lock(&self.shared.callers);
        std::iter::from_fn(|| callers.pop_front()).find(Incoming::is_waiting)
    }

    /// Takes back a caller that nobody wanted after all. It keeps its turn.
    pub(crate) fn put_back(&self, caller: Incoming) {
        lock(&self.shared.callers).push_front(caller);
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        // The service thread may hold the socket a moment longer, but the port must be free now.
        if self.creator.is_here() {
            _ = SockRef::from(&self.shared.listening.socket).shutdown(Shutdown::Read);
        }
    }
}

impl Shared {
    async fn run(self: Arc<Self>, task: Arc<Task>) {
        let ListeningSocket { socket, address } = &self.listening;
        let (mut handshakes, mut has_warned) = (Vec::<Handshake>::new(), false);
        let mut pruned = Instant::now();
        loop {
            let called = wait(&task, Some((socket.as_fd(), Interest::IN)), None).await;
            handshakes.retain(|handshake| !handshake.task.has_ended());
            if pruned.elapsed() >= PAUSE {
                lock(&self.callers).retain(Incoming::is_waiting);
                pruned = Instant::now();
            }
            match called.and_then(|()| self.admit(&mut handshakes)) {
                Ok(true) => continue,
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    contain_panic(|| tracing::warn!("callers at {address} have to wait: {error}"));
                }
                _ => {}
            }
            evict(&mut handshakes);
            _ = wait(&task, None, Some(PAUSE)).await;
        }
    }

    /// Starts a handshake with each caller in the kernel's queue. False if it ran out of room.
    fn admit(self: &Arc<Self>, handshakes: &mut Vec<Handshake>) -> Result<bool> {
        let room = MOST_HANDSHAKES.min(MOST_WAITING.saturating_sub(lock(&self.callers).len()));
        let listening = SockRef::from(&self.listening.socket);
        while handshakes.len() < room {
            let (socket, from) = match listening.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok(caller) => caller,
                Err(cause) => match cause.kind() {
                    // A socket that was shut down gives the second.
                    io::ErrorKind::WouldBlock | io::ErrorKind::InvalidInput => return Ok(true),
                    io::ErrorKind::ConnectionAborted => continue,
                    _ => return Err(Error::system("accept a caller", cause)),
                },
            };
            _ = socket.set_tcp_nodelay(true);
            let from = from.as_socket().unwrap_or(self.listening.address);
            let (socket, is_proven) = (Fd::new(socket), Arc::<AtomicBool>::default());
            let answer = |task| self.clone().answer(task, socket, from, is_proven.clone());
            let task = spawn(&self.resources.tasks, answer);
            handshakes.push(Handshake { task, from, is_proven, grace: Deadline::after(SUSPECT) });
        }
        Ok(false)
    }

    async fn answer(
        self: Arc<Self>,
        task: Arc<Task>,
        socket: Fd,
        from: SocketAddr,
        is_proven: Arc<AtomicBool>,
    ) {
        let resources = &self.resources;
        let waiter = &Waiter::new(Some(task), resources.config.connect_timeout);
        let handshake = async {
            let stream = Stream { socket: socket.as_fd(), waiter };
            let protocol = auth::greet(resources, stream, Role::Server).await?;
            is_proven.store(true, Relaxed);
            choose::agree(resources, socket, waiter, Role::Server, protocol, &[]).await
        };
        match handshake.await {
            Ok(agreement) => {
                lock(&self.callers).push_back(Incoming::new(agreement, resources.clone()));
                (self.notify)();
            }
            // Port scans and health checks are not worth a warning.
            Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut) => {
                tracing::debug!("turned away {from}: {error}");
            }
            Err(error) => tracing::warn!("turned away {from}: {error}"),
        }
    }
}

/// Hangs up on some of the oldest callers that have had their time to prove the secret.
fn evict(handshakes: &mut Vec<Handshake>) {
    let is_suspect = |Handshake { is_proven, grace, .. }: &mut Handshake| {
        grace.time_left().is_zero() && !is_proven.load(Relaxed)
    };
    for Handshake { from, .. } in handshakes.extract_if(.., is_suspect).take(MOST_HANDSHAKES / 4) {
        contain_panic(|| tracing::debug!("turned away {from}: it was slow, and others waited"));
    }
}
