//! A connection, from resolving its address to its end.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::id::{Id, Notice};
use super::{Carrier, MAX_CONNECT_DATA, Options, Route, failure};
use crate::{Error, ErrorKind, Path, Result, sys, wait};

/// One RDMA-CM connection. Dropping it disconnects.
///
/// Call [`poll`](Self::poll) when its descriptor is readable or its [`deadline`](Self::deadline) has passed.
#[derive(Debug)]
pub struct Connection {
    // Declared before the carrier, whose number must stay taken as long as the identifier lives.
    id: Id,
    carrier: Option<Carrier>,
    state: State,
    deadline: Option<Instant>,
    peer: SocketAddr,
    options: Options,
    route: Option<Route>,
    path: Option<Path>,
    data: Vec<u8>,
}

#[derive(Debug)]
enum State {
    Resolving,
    Resolved,
    Connecting,
    Established,
    Closed,
    Failed(Error),
}

/// A step in a connection's life. Failures come as errors instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The [route](Connection::route) is known, and the client may connect.
    Resolved,
    /// Both sides have agreed, and the [path](Connection::path) is known.
    Established,
    /// One side has disconnected.
    Disconnected,
    /// The local interface's hardware address changed, as in a bond's failover.
    AddressChanged,
    /// An event that this crate has no use for or does not know, with its number.
    Other(u32),
}

impl Connection {
    /// Finds the device and route that reach `peer`, and waits for them.
    pub fn resolve(peer: SocketAddr, options: &Options) -> Result<Self> {
        let mut connection = Self::start(peer, options)?;
        while connection.wait(Duration::MAX)? != Some(Event::Resolved) {}
        Ok(connection)
    }

    /// Starts to resolve `peer`, without waiting. The connection will report [`Event::Resolved`].
    pub fn start(peer: SocketAddr, options: &Options) -> Result<Self> {
        // A dual-stack socket shows IPv4 peers as mapped addresses, for which RDMA-CM has no route.
        let mut peer = peer;
        peer.set_ip(peer.ip().to_canonical());
        let mut source = None;
        if let Some(ip) = options.source.map(|ip| ip.to_canonical()) {
            if ip.is_ipv4() != peer.is_ipv4() {
                let text = format!(
                    "cannot reach {peer} from {ip}: the source must be of the same address family"
                );
                return Err(Error::invalid(text));
            }
            // Starting from the peer's address keeps the scope that a link-local source needs.
            let address = source.insert(peer);
            address.set_ip(ip);
            address.set_port(0);
        }
        let mut id = Id::new()?;
        for (name, option, value) in [
            ("traffic class", sys::RDMA_OPTION_ID_TOS, options.traffic_class),
            ("ACK timeout", sys::RDMA_OPTION_ID_ACK_TIMEOUT, options.ack_timeout),
        ] {
            if let Some(value) = value {
                id.set_option(option, value)
                    .map_err(|errno| Error::os(format_args!("set the {name} to {value}"), errno))?;
            }
        }
        id.resolve_address(source, peer, options.resolve_timeout)
            .map_err(|errno| failure::unresolved(peer, options.source, errno))?;
        Ok(Self {
            id,
            carrier: None,
            state: State::Resolving,
            deadline: wait::deadline(options.resolve_timeout),
            peer,
            options: options.clone(),
            route: None,
            path: None,
            data: Vec::new(),
        })
    }

    pub(super) fn accepting(
        id: Id,
        route: Route,
        path: Path,
        carrier: Carrier,
        data: Vec<u8>,
    ) -> Self {
        let options = Options::default();
        Self {
            id,
            carrier: Some(carrier),
            state: State::Connecting,
            deadline: wait::deadline(options.connect_timeout),
            peer: route.peer,
            options,
            route: Some(route),
            path: Some(path),
            data,
        }
    }

    /// Asks the listener to connect, and waits for its answer. Post receives first.
    pub fn connect(&mut self, carrier: impl Into<Carrier>, data: &[u8]) -> Result<()> {
        self.start_connect(carrier, data)?;
        self.wait_established()
    }

    /// Asks the listener to connect, without waiting. The connection will report [`Event::Established`].
    pub fn start_connect(&mut self, carrier: impl Into<Carrier>, data: &[u8]) -> Result<()> {
        let (carrier, peer) = (carrier.into(), self.peer);
        self.id.creator().check()?;
        if !matches!(self.state, State::Resolved) {
            let text = format!(
                "cannot connect with {peer}: a connection connects once, after it is resolved"
            );
            return Err(Error::invalid(text));
        }
        failure::check_private_data(data, MAX_CONNECT_DATA)?;
        carrier.check_device(self.route()?)?;
        self.id
            .connect(carrier.number, carrier.shared_receives, data)
            .map_err(|errno| Error::os(format_args!("connect with {peer}"), errno))?;
        self.carrier = Some(carrier);
        self.enter(State::Connecting, Some(self.options.connect_timeout));
        Ok(())
    }

    /// The device and addresses in use. It fails until the connection is resolved.
    pub fn route(&self) -> Result<&Route> {
        let early = || Error::invalid(format!("the route to {} is not resolved yet", self.peer));
        self.route.as_ref().ok_or_else(early)
    }

    /// The path to the peer, for further queue pairs. It fails until the listener has accepted.
    pub fn path(&self) -> Result<Path> {
        let early =
            || Error::invalid(format!("the path to {} is known once it accepts", self.peer));
        self.path.ok_or_else(early)
    }

    /// What the peer sent with its request, acceptance or rejection, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// When the step under way times out.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Advances without waiting, and reports the next event. After a failure it gives that error for good.
    pub fn poll(&mut self) -> Result<Option<Event>> {
        if let State::Failed(error) = &self.state {
            let error = error.clone();
            // Later events would keep the descriptor readable.
            while let Ok(Some(_)) = self.id.next_notice() {}
            return Err(error);
        }
        self.advance().inspect_err(|error| {
            self.enter(State::Failed(error.clone()), None);
            self.stop_carrier();
        })
    }

    /// Waits up to `timeout` for the next event.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let deadline = wait::deadline(timeout);
        loop {
            let event = self.poll()?;
            if event.is_some() || wait::has_passed(deadline) {
                return Ok(event);
            }
            wait::sleep(self.as_fd(), deadline.into_iter().chain(self.deadline).min())?;
        }
    }

    /// Tells the peer, and flushes the queue pair's outstanding work. Both sides will report
    /// [`Event::Disconnected`]. It does nothing unless the connection is established.
    pub fn disconnect(&mut self) -> Result<()> {
        self.id.creator().check()?;
        if !matches!(self.state, State::Established) {
            return Ok(());
        }
        self.enter(State::Closed, None);
        self.stop_carrier();
        self.id
            .disconnect()
            .map_err(|errno| Error::os(format_args!("disconnect from {}", self.peer), errno))
    }

    pub(super) fn wait_established(&mut self) -> Result<()> {
        loop {
            match self.wait(Duration::MAX)? {
                Some(Event::Established) => return Ok(()),
                Some(Event::Disconnected) => {
                    let text =
                        format!("{} disconnected before the connection was established", self.peer);
                    return Err(Error::new(ErrorKind::Disconnected, text));
                }
                _ => {}
            }
        }
    }

    fn advance(&mut self) -> Result<Option<Event>> {
        while let Some(notice) = self.id.next_notice()? {
            if let Some(event) = self.handle(notice)? {
                return Ok(Some(event));
            }
        }
        match self.state {
            _ if !wait::has_passed(self.deadline) => Ok(None),
            State::Resolving => Err(self.unresolved(libc::ETIMEDOUT)),
            _ => Err(failure::unanswered(self.peer)),
        }
    }

    fn handle(&mut self, notice: Notice) -> Result<Option<Event>> {
        let peer = self.peer;
        Ok(Some(match notice.code {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                let timeout = self.options.resolve_timeout;
                self.id.resolve_route(timeout).map_err(|errno| self.unresolved(errno))?;
                self.enter(State::Resolving, Some(timeout));
                return Ok(None);
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                self.route = self.id.route();
                self.enter(State::Resolved, None);
                Event::Resolved
            }
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                self.data = notice.data;
                self.confirm()?;
                self.enter(State::Established, None);
                Event::Established
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => {
                self.enter(State::Established, None);
                Event::Established
            }
            sys::RDMA_CM_EVENT_DISCONNECTED => {
                // The peer waits for this reply. It fails harmlessly if we disconnected first.
                let _ = self.id.disconnect();
                self.enter(State::Closed, None);
                self.stop_carrier();
                Event::Disconnected
            }
            sys::RDMA_CM_EVENT_ADDR_CHANGE => Event::AddressChanged,
            sys::RDMA_CM_EVENT_TIMEWAIT_EXIT => return Ok(None),
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => {
                return Err(self.unresolved(notice.status));
            }
            sys::RDMA_CM_EVENT_REJECTED => {
                self.data = notice.data;
                return Err(failure::rejected(peer, notice.status));
            }
            sys::RDMA_CM_EVENT_UNREACHABLE => return Err(failure::unanswered(peer)),
            sys::RDMA_CM_EVENT_CONNECT_ERROR => {
                return Err(Error::os(
                    format_args!("connect with {peer}"),
                    notice.status.saturating_abs(),
                ));
            }
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(failure::device_removed(peer)),
            other => Event::Other(other),
        }))
    }

    /// The client's last step: its queue pair must be ready before the server may send.
    fn confirm(&mut self) -> Result<()> {
        let peer = self.peer;
        let failed = |errno| Error::os(format_args!("finish connecting with {peer}"), errno);
        let agreed = self.id.agreement().map_err(failed)?;
        if let Some(carrier) = &self.carrier {
            carrier.connect(&agreed)?;
        }
        self.path = Some(agreed.path);
        self.id.establish().map_err(failed)
    }

    fn enter(&mut self, state: State, timeout: Option<Duration>) {
        self.state = state;
        self.deadline = timeout.and_then(wait::deadline);
    }

    fn stop_carrier(&self) {
        if let Some(carrier) = &self.carrier {
            carrier.stop();
        }
    }

    fn unresolved(&self, errno: i32) -> Error {
        failure::unresolved(self.peer, self.options.source, errno)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Destroying the identifier tells the peer.
        self.stop_carrier();
    }
}
