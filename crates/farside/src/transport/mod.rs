//! The three ways to reach a peer, behind one contract.
//!
//! A link carries frames in order, in pieces. A frame's first piece has its header, and all of a
//! payload of up to [`WHOLE`](crate::protocol::frame::WHOLE) bytes. No call on a link blocks.

mod kind;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod verbs;

use std::io;
use std::os::fd::BorrowedFd;

pub use kind::Transport;
use rustix::net::{RecvFlags, SendFlags};
use shm::ShmLink;
use tcp::TcpLink;
pub(crate) use verbs::route::Path;
use verbs::{Fabric, VerbsLink};

use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header};
use crate::{Error, ErrorKind, Result};

pub(crate) enum Link {
    Shm(ShmLink),
    Tcp(TcpLink),
    Verbs(Box<VerbsLink>),
    Down,
}

/// How much of a frame's payload has gone. `None` until its header has.
pub(crate) type Sent = Option<usize>;

/// A link's share of an endpoint's counters.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) posts: u64,
    pub(crate) work_requests: u64,
    pub(crate) inlined: u64,
    pub(crate) signalled: u64,
}

/// A part of a frame. The header means nothing unless the piece is the frame's first.
pub(crate) struct Piece<'a> {
    pub(crate) header: Header,
    pub(crate) bytes: Span<'a>,
}

impl<'a> Piece<'a> {
    #[inline(always)]
    fn more(bytes: Span<'a>) -> Self {
        Self { header: Header::from_words([0; 4]), bytes }
    }

    /// `left` is what the payload at hand still lacks.
    #[inline]
    pub(crate) fn parse(bytes: Span<'a>, left: usize) -> Option<Self> {
        if left > 0 {
            return Some(Self::more(bytes));
        }
        Some(Self { header: Header::from_words(bytes.read()?), bytes: bytes.skip(HEADER) })
    }
}

impl Link {
    /// Takes a whole frame, or nothing of it.
    #[inline(always)]
    pub(crate) fn send_whole(
        &mut self,
        fabric: &mut Fabric,
        header: Header,
        payload: Span<'_>,
    ) -> bool {
        match self {
            Self::Shm(link) => link.send_whole(header, payload),
            Self::Tcp(link) => link.send_whole(header, payload),
            Self::Verbs(link) => link.send_whole(fabric, header, payload),
            Self::Down => false,
        }
    }

    /// Takes as much more of a frame as there is room for. True once it has all.
    pub(crate) fn send(
        &mut self,
        fabric: &mut Fabric,
        header: Header,
        payload: Span<'_>,
        sent: &mut Sent,
        tally: &mut Tally,
    ) -> Result<bool> {
        match self {
            Self::Shm(link) => Ok(link.send(header, payload, sent)),
            Self::Tcp(link) => link.send(header, payload, sent, tally),
            Self::Verbs(link) => Ok(link.send(fabric, header, payload, sent)),
            Self::Down => Ok(false),
        }
    }

    /// The next piece of a ring, or of a stream's buffer. Verbs pieces come from the fabric instead.
    #[inline(always)]
    pub(crate) fn peek(&self, left: usize) -> Result<Option<Piece<'_>>> {
        match self {
            Self::Shm(link) => link.peek(),
            Self::Tcp(link) => Ok(link.peek(left)),
            _ => Ok(None),
        }
    }

    /// Passes the piece of `len` bytes that `peek` gave.
    #[inline(always)]
    pub(crate) fn consume(&mut self, len: usize, with_header: bool) {
        match self {
            Self::Shm(link) => link.consume(len),
            Self::Tcp(link) => link.consume(len, with_header),
            _ => {}
        }
    }

    pub(crate) fn socket(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Shm(link) => Some(link.socket()),
            Self::Tcp(link) => Some(link.socket()),
            Self::Verbs(link) => Some(link.socket()),
            Self::Down => None,
        }
    }

    /// A longer message waits for its receive, since the round trip then costs less than keeping it would.
    pub(crate) fn longest_eager(&self) -> usize {
        match self {
            Self::Shm(_) => 256 << 10,
            Self::Tcp(_) => 1 << 20,
            Self::Verbs(_) | Self::Down => 64 << 10,
        }
    }

    /// After this, nothing touches memory on the link's behalf.
    pub(crate) fn stop(self, fabric: &mut Fabric) {
        if let Self::Verbs(link) = self {
            link.stop(fabric);
        }
    }
}

/// Writes what a socket takes without waiting. The system call is inlined, unlike libc's: with the
/// kernel's mitigations, each return that follows one is mispredicted.
#[inline(always)]
fn send_now(socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
}

/// As [`send_now`], for reading.
#[inline(always)]
fn receive_now(socket: BorrowedFd<'_>, room: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, room, RecvFlags::DONTWAIT)?.0)
}

#[cold]
fn hung_up() -> Error {
    let text = "it hung up without closing: its process ended, or it aborted the endpoint (see its log, and connect again)";
    Error::new(ErrorKind::PeerLost, text)
}

#[cold]
fn broken(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => hung_up(),
        _ => Error::new(
            ErrorKind::PeerLost,
            format!("the connection broke: {cause} (check the network, and connect again)"),
        ),
    }
}

/// Passes over the errors that only mean "not now".
fn retry(cause: io::Error) -> Result<()> {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(()),
        _ => Err(broken(cause)),
    }
}
