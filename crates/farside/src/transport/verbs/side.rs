//! The TCP socket beside the queue pairs. It carries reports, closes when the peer dies, and is the last
//! path for frames when no rail works.

use std::os::fd::AsFd;

use crate::error::{Error, Result};
use crate::memory::shared::Span;
use crate::protocol::violation;
use crate::sys::{Fd, Interest, Poller};
use crate::transport::{broken, hung_up, receive_now, send_now};

/// A kind, and the length of what follows.
const PREFIX: usize = 3;
/// Nothing more is added while this much waits to be written.
const MOST_UNWRITTEN: usize = 128 << 10;
const READ: usize = 64 << 10;

const REPORT: u8 = 1;
const PIECE: u8 = 2;
const GOODBYE: u8 = 3;

pub(super) enum Note<'a> {
    Report(&'a [u8]),
    /// A piece of a frame, with the generation in which it was sent.
    Piece(u32, &'a [u8]),
    /// The sender closes, and never made a queue pair.
    Goodbye,
}

pub(super) struct Side {
    /// `None` once it has timed out, at either end.
    socket: Option<Fd>,
    token: u64,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Whether it was full, and has not been reported writable since.
    is_full: bool,
}

/// Why reading has ended.
pub(super) enum End {
    /// The peer's process has closed it.
    HungUp(Error),
    /// The network between has been cut for minutes. The peer may live on.
    TimedOut(Error),
}

impl Side {
    pub(super) fn new(socket: Fd) -> Self {
        Self {
            socket: Some(socket),
            token: 0,
            input: Vec::new(),
            output: Vec::new(),
            is_full: false,
        }
    }

    pub(super) fn attach(&mut self, poller: &Poller, token: u64) -> Result<()> {
        self.token = token;
        self.socket.iter().try_for_each(|socket| poller.add(socket, token, Interest::IN))
    }

    pub(super) fn close(&mut self, poller: &Poller) {
        self.socket.take().iter().for_each(|socket| poller.remove(socket));
        self.output = Vec::new();
    }

    pub(super) fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    #[inline(always)]
    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn add_report(&mut self, report: &[u8]) -> bool {
        self.add(REPORT, report, Span::EMPTY)
    }

    pub(super) fn add_piece(&mut self, generation: u32, piece: &[u8]) -> bool {
        self.add(PIECE, &generation.to_le_bytes(), Span::of(piece))
    }

    pub(super) fn add_goodbye(&mut self) {
        self.add(GOODBYE, &[], Span::EMPTY);
    }

    fn add(&mut self, kind: u8, head: &[u8], rest: Span<'_>) -> bool {
        let has_room = self.is_open() && self.output.len() < MOST_UNWRITTEN;
        if has_room {
            self.output.push(kind);
            self.output.extend(((head.len() + rest.len()) as u16).to_le_bytes().iter().chain(head));
            rest.append_to(&mut self.output);
        }
        has_room
    }

    /// Writes what the socket takes, and asks for an event if that is not all. If it is broken, reading tells.
    pub(super) fn write(&mut self, poller: &Poller) {
        let Some(socket) = self.socket.as_ref().filter(|_| self.has_output() && !self.is_full)
        else {
            return;
        };
        let taken = send_now(socket.as_fd(), &self.output).unwrap_or(0);
        self.output.drain(..taken);
        if self.has_output() {
            poller.change(socket, self.token, Interest::IN | Interest::OUT);
            self.is_full = true;
        }
    }

    pub(super) fn on_writable(&mut self, poller: &Poller) {
        self.socket.iter().for_each(|socket| poller.change(socket, self.token, Interest::IN));
        self.is_full = false;
    }

    /// Reads once, and returns whole notes for [`next_note`].
    pub(super) fn read(&mut self) -> Result<Vec<u8>, End> {
        use std::io::ErrorKind::*;

        let Some(socket) = &self.socket else { return Ok(Vec::new()) };
        let mut bytes = [0; READ];
        match receive_now(socket.as_fd(), &mut bytes) {
            Ok(0) => return Err(End::HungUp(hung_up())),
            Ok(count) => self.input.extend_from_slice(&bytes[..count]),
            Err(cause) if matches!(cause.kind(), WouldBlock | Interrupted) => {}
            Err(cause)
                if matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable) =>
            {
                return Err(End::TimedOut(broken(cause)));
            }
            Err(cause) => return Err(End::HungUp(broken(cause))),
        }
        let mut rest = &self.input[..];
        while split_note(&mut rest).is_some() {}
        let partial = self.input.split_off(self.input.len() - rest.len());
        Ok(std::mem::replace(&mut self.input, partial))
    }

    /// Gives back memory that a time without rails has left.
    pub(super) fn tidy(&mut self) {
        self.output.shrink_to_fit();
    }
}

fn split_note<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&[kind, low, high], rest) = bytes.split_first_chunk::<PREFIX>()?;
    let (body, rest) = rest.split_at_checked(u16::from_le_bytes([low, high]).into())?;
    *bytes = rest;
    Some((kind, body))
}

pub(super) fn next_note<'a>(bytes: &mut &'a [u8]) -> Result<Option<Note<'a>>> {
    let Some((kind, body)) = split_note(bytes) else { return Ok(None) };
    Ok(Some(match (kind, body.split_first_chunk()) {
        (REPORT, _) => Note::Report(body),
        (PIECE, Some((generation, piece))) => Note::Piece(u32::from_le_bytes(*generation), piece),
        (GOODBYE, _) => Note::Goodbye,
        _ => return Err(violation("a note of an unknown kind")),
    }))
}
