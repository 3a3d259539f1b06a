//! Proves that two processes share memory, by sharing some.

use std::os::fd::AsFd;

use rustix::io::Errno;

use super::socket::Socket;
use super::{Doorbell, RING_LEN, ShmLink};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::shared::Window;
use crate::sys::Mapping;

const NAME: usize = 16;
const TOKEN: usize = 16;

/// Random bytes that the server sends to the client: the name of a Unix socket, and then a token.
pub(crate) type Invitation = [u8; NAME + TOKEN];

/// The client's part: makes both rings, and passes them to the server's socket. It does not block.
pub(crate) fn join(invitation: Invitation) -> Result<ShmLink> {
    let (name, token) = invitation.split_at(NAME);
    let socket = Socket::connect(name).map_err(|cause| match cause {
        Errno::CONNREFUSED => Error::new(
            ErrorKind::Unreachable,
            "the peer is on another host, or in another network namespace",
        ),
        _ => Error::system("connect to the peer's Unix socket", cause),
    })?;
    let share = || -> Result<_> {
        let (mapping, fd) = Mapping::shared("farside-ring", RING_LEN, false)?;
        socket
            .send(token, Some(fd.as_fd()))
            .map_err(|cause| Error::system("pass a descriptor", cause))?;
        Ok(Window::new(mapping))
    };
    let (outbound, inbound) = (share()?, share()?);
    Ok(ShmLink::new(socket, outbound, inbound))
}

/// The server's part.
pub(crate) struct Listener {
    socket: Socket,
    invitation: Invitation,
}

impl Listener {
    pub(crate) fn new(invitation: Invitation) -> Result<Self> {
        let socket = Socket::listen(&invitation[..NAME])
            .map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        Ok(Self { socket, invitation })
    }

    /// Takes the rings of a client that has joined. It does not block.
    ///
    /// Any local process can connect to the name, but only the peer knows the token.
    pub(crate) fn accept(self) -> Result<ShmLink> {
        let token = &self.invitation[NAME..];
        // The worker that accepts will need one, and by then it is too late to choose another transport.
        Doorbell::new()?;
        loop {
            let socket = self
                .socket
                .accept()
                .map_err(|cause| Error::system("accept the peer's Unix socket", cause))?;
            let take = || {
                let mut packet = [0; TOKEN];
                let (_, fd) = socket.receive(&mut packet).ok().filter(|_| packet == token)?;
                let fd = fd.ok_or_else(|| Error::system("receive a descriptor", Errno::MFILE));
                Some(fd.and_then(|fd| Mapping::attach(fd, RING_LEN, true)).map(Window::new))
            };
            if let (Some(inbound), Some(outbound)) = (take(), take()) {
                return Ok(ShmLink::new(socket, outbound?, inbound?));
            }
        }
    }
}
