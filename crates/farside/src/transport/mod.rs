//! The three ways to reach a peer, behind one [interface](link::Driver).

pub(crate) mod counts;
pub(crate) mod io;
pub(crate) mod link;
pub(crate) mod shm;
pub(crate) mod slice;
pub(crate) mod tcp;
pub(crate) mod verbs;

use std::os::fd::BorrowedFd;

pub(crate) use link::Link;
use rustix::net::{RecvFlags, SendFlags};

use crate::error::{Error, ErrorKind, Result};

/// Writes what a socket takes without waiting. The system call is inlined, unlike libc's: with the
/// kernel's mitigations, each return that follows one is mispredicted.
#[inline(always)]
fn send_now(socket: BorrowedFd<'_>, bytes: &[u8]) -> std::io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
}

/// As [`send_now`], for reading.
#[inline(always)]
fn receive_now(socket: BorrowedFd<'_>, room: &mut [u8]) -> std::io::Result<usize> {
    Ok(rustix::net::recv(socket, room, RecvFlags::DONTWAIT)?.0)
}

#[cold]
fn hung_up() -> Error {
    let text = "it hung up without closing: its process ended, or it aborted the endpoint (see its log, and connect again)";
    Error::new(ErrorKind::PeerLost, text)
}

#[cold]
pub(crate) fn broken(cause: std::io::Error) -> Error {
    match cause.kind() {
        std::io::ErrorKind::ConnectionReset
        | std::io::ErrorKind::BrokenPipe
        | std::io::ErrorKind::NotConnected => hung_up(),
        _ => Error::new(
            ErrorKind::PeerLost,
            format!("the connection broke: {cause} (check the network, and connect again)"),
        ),
    }
    .with_os_error(cause.raw_os_error())
}

/// Passes over the errors that only mean "not now".
fn retry(cause: std::io::Error) -> Result<()> {
    match cause.kind() {
        std::io::ErrorKind::WouldBlock | std::io::ErrorKind::Interrupted => Ok(()),
        _ => Err(broken(cause)),
    }
}
