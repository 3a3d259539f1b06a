//! The TCP socket beside a queue pair. It sets the pair up, carries pings, and closes when the peer dies.

use std::os::fd::{AsFd, BorrowedFd};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Result;
use crate::error::printable;
use crate::protocol::violation;
use crate::sys::Fd;
use crate::transport::{hung_up, receive_now, retry, send_now};

/// A kind, and the length of what follows.
const PREFIX: usize = 3;
const LONGEST: usize = 1024;

pub(super) enum Note {
    /// The sender has made its queue pair.
    Open(Address),
    /// The sender's queue pair can receive.
    Ready,
    Ping,
    /// The sender closes, and never made a queue pair.
    Goodbye,
    /// Why the sender could not make its queue pair.
    Failed(String),
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Address {
    pub(super) number: U32,
    pub(super) psn: U32,
    pub(super) probe: U64,
    pub(super) probe_key: U32,
}

pub(super) struct Side {
    socket: Fd,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Side {
    pub(super) fn new(socket: Fd) -> Self {
        Self { socket, input: Vec::new(), output: Vec::new() }
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// What the socket cannot take goes with the next ping. If it is broken, reading it tells.
    pub(super) fn send(&mut self, note: Note) {
        let (kind, body) = match &note {
            Note::Open(address) => (1, address.as_bytes()),
            Note::Ready => (2, &[][..]),
            Note::Ping => (3, &[][..]),
            Note::Goodbye => (4, &[][..]),
            Note::Failed(why) => (5, &why.as_bytes()[..why.len().min(LONGEST)]),
        };
        if self.output.is_empty() || !matches!(note, Note::Ping) {
            self.output.push(kind);
            self.output.extend((body.len() as u16).to_le_bytes().iter().chain(body));
        }
        let taken = send_now(self.socket.as_fd(), &self.output).unwrap_or(0);
        self.output.drain(..taken);
    }

    pub(super) fn receive(&mut self) -> Result<Option<Note>> {
        loop {
            if let Some(note) = self.parse()? {
                return Ok(Some(note));
            }
            let mut bytes = [0; 256];
            match receive_now(self.socket.as_fd(), &mut bytes) {
                Ok(0) => return Err(hung_up()),
                Ok(count) => self.input.extend(&bytes[..count]),
                Err(cause) => return retry(cause).map(|()| None),
            }
        }
    }

    fn parse(&mut self) -> Result<Option<Note>> {
        let Some((&[kind, low, high], rest)) = self.input.split_first_chunk() else {
            return Ok(None);
        };
        let Some(body) = rest.get(..u16::from_le_bytes([low, high]).into()) else {
            return Ok(None);
        };
        let note = match kind {
            1 => Note::Open(
                Address::read_from_bytes(body)
                    .map_err(|_| violation("a malformed queue pair address"))?,
            ),
            2 => Note::Ready,
            3 => Note::Ping,
            4 => Note::Goodbye,
            5 => Note::Failed(printable(body)),
            _ => return Err(violation("a note of an unknown kind")),
        };
        let len = PREFIX + body.len();
        self.input.drain(..len);
        Ok(Some(note))
    }
}
