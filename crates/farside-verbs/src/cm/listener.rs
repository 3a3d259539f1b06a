//! The server's side of RDMA-CM.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::id::Id;
use super::{Carrier, Connection, MAX_ACCEPT_DATA, MAX_REJECT_DATA, Route, failure};
use crate::{Error, ErrorKind, Path, Result, sys, wait};

/// Takes connection requests. Its descriptor is readable when [`poll`](Self::poll) may have one.
#[derive(Debug)]
pub struct Listener(Id);

impl Listener {
    /// Listens on an address of an RDMA device, or on all devices with `0.0.0.0` or `::`. Port 0
    /// picks a free one. These ports are separate from TCP's.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let mut id = Id::new()?;
        id.listen(address).map_err(|errno| {
            let error = Error::os(format_args!("listen for RDMA connections on {address}"), errno);
            match errno {
                libc::ENODEV | libc::EADDRNOTAVAIL => {
                    error.advise("use an address of an interface that has an RDMA device")
                }
                _ => error,
            }
        })?;
        Ok(Self(id))
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        self.0.local_address()
    }

    /// Takes the next request, without waiting.
    pub fn poll(&mut self) -> Result<Option<Request>> {
        while let Some(notice) = self.0.next_notice()? {
            if notice.code == sys::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(failure::device_removed(self.local_address()));
            }
            if let Some(id) = notice.request
                && let Some(route) = id.route()
            {
                return Ok(Some(Request { id, route, data: notice.data }));
            }
        }
        Ok(None)
    }

    /// Waits up to `timeout` for the next request.
    pub fn wait(&mut self, timeout: Duration) -> Result<Request> {
        let deadline = wait::deadline(timeout);
        loop {
            if let Some(request) = self.poll()? {
                return Ok(request);
            }
            if wait::has_passed(deadline) {
                let text =
                    format!("nobody connected to {} within {timeout:?}", self.local_address());
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            wait::sleep(self.as_fd(), deadline)?;
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A client that wants to connect. Dropping it rejects the client.
#[derive(Debug)]
pub struct Request {
    id: Id,
    route: Route,
    data: Vec<u8>,
}

impl Request {
    /// The device that it came in on, and the two addresses.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// What the client sent along, padded with zeros to [`MAX_CONNECT_DATA`](super::MAX_CONNECT_DATA).
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// The path back to the client.
    pub fn path(&self) -> Result<Path> {
        Ok(self.id.agreement().map_err(|errno| self.gone(errno))?.path)
    }

    /// Accepts, and waits up to 30 s for the client to confirm. Post receives first.
    pub fn accept(self, carrier: impl Into<Carrier>, data: &[u8]) -> Result<Connection> {
        let mut connection = self.start_accept(carrier, data)?;
        connection.wait_established()?;
        Ok(connection)
    }

    /// Accepts without waiting. The connection will report [`Established`](super::Event::Established),
    /// though the client's first messages may come before that.
    pub fn start_accept(mut self, carrier: impl Into<Carrier>, data: &[u8]) -> Result<Connection> {
        let carrier = carrier.into();
        self.id.creator().check()?;
        failure::check_private_data(data, MAX_ACCEPT_DATA)?;
        carrier.check_device(&self.route)?;
        let agreed = self.id.agreement().map_err(|errno| self.gone(errno))?;
        carrier.connect(&agreed)?;
        if let Err(errno) = self.id.accept(carrier.number, carrier.shared_receives, data) {
            carrier.stop();
            return Err(self.gone(errno));
        }
        Ok(Connection::accepting(self.id, self.route, agreed.path, carrier, self.data))
    }

    /// Turns the client down, with a reason for it to read.
    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        self.id.creator().check()?;
        failure::check_private_data(data, MAX_REJECT_DATA)?;
        self.id.reject(data).map_err(|errno| self.gone(errno))
    }

    /// The kernel says EINVAL once the client has withdrawn its request.
    fn gone(&self, errno: i32) -> Error {
        let peer = self.route.peer;
        match errno {
            libc::EINVAL => {
                let text = format!("cannot answer {peer}: it has withdrawn its request");
                Error::explained(ErrorKind::Disconnected, errno, text)
            }
            _ => Error::os(format_args!("answer {peer}"), errno),
        }
    }
}
