//! Proves that two processes share memory, by sharing some.

use std::os::fd::AsFd;

use rustix::io::Errno;

use super::socket::Socket;
use super::{Doorbell, RING_LEN, ShmLink};
use crate::memory::shared::Window;
use crate::protocol::handshake::Role;
use crate::protocol::violation;
use crate::sys::{Mapping, random};
use crate::transport::Talk;
use crate::{Error, ErrorKind, Result};

const NAME: usize = 16;
const TOKEN: usize = 16;

/// Both sides call this in step. The inner error says why shared memory does not work for the pair.
pub(crate) fn attach(role: Role, talk: &mut dyn Talk) -> Result<Result<ShmLink, String>> {
    match role {
        Role::Server => {
            let invitation = random::<{ NAME + TOKEN }>()?;
            let (name, token) = invitation.split_at(NAME);
            let listener = Socket::listen(name)
                .map_err(|cause| Error::system("listen on a Unix socket", cause));
            // If there is no listener the client finds none, and says so.
            talk.send(&invitation)?;
            let verdict = hear(talk)?;
            let link = listener.map_err(|error| error.to_string()).and_then(|listener| {
                verdict?;
                welcome(&listener, token).map_err(|error| error.to_string())
            });
            tell(talk, link)
        }
        Role::Client => {
            let invitation = talk.recv()?;
            let (name, token) =
                invitation.split_at_checked(NAME).ok_or_else(|| violation("a short invitation"))?;
            let link = tell(talk, visit(name, token).map_err(|error| error.to_string()))?;
            let verdict = hear(talk)?;
            Ok(link.and_then(|link| verdict.map(|()| link)))
        }
    }
}

fn tell(talk: &mut dyn Talk, outcome: Result<ShmLink, String>) -> Result<Result<ShmLink, String>> {
    talk.send(outcome.as_ref().err().map_or(&[], String::as_bytes))?;
    Ok(outcome)
}

fn hear(talk: &mut dyn Talk) -> Result<Result<(), String>> {
    let reason = talk.recv()?;
    Ok(if reason.is_empty() { Ok(()) } else { Err(crate::error::printable(&reason)) })
}

fn visit(name: &[u8], token: &[u8]) -> Result<ShmLink> {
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

/// Any local process can connect to the name, but only the peer knows the token.
fn welcome(listener: &Socket, token: &[u8]) -> Result<ShmLink> {
    // The worker that accepts will need one, and by then it is too late to choose another transport.
    Doorbell::new()?;
    loop {
        let socket = listener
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
