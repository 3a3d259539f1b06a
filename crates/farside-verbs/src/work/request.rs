//! One send, write, read or atomic.

use std::ops::Range;

use crate::raw::{SendChain, SendFlags};
use crate::{Buffer, Error, ErrorKind, Operation, QueuePair, RemoteAddress, Result};

/// A request for [`QueuePair::post`], with the buffer that it uses.
#[derive(Debug)]
#[must_use]
pub struct Work {
    pub(super) id: u64,
    pub(super) buffer: Buffer,
    pub(super) range: Range<usize>,
    action: Action,
    immediate: Option<u32>,
    flags: SendFlags,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Send,
    Write(RemoteAddress),
    Read(RemoteAddress),
    FetchAdd(RemoteAddress, u64),
    CompareSwap(RemoteAddress, u64, u64),
}

impl Work {
    fn new(action: Action, len: usize, buffer: Buffer) -> Self {
        Self { id: 0, buffer, range: 0..len, action, immediate: None, flags: SendFlags::SIGNALED }
    }

    /// Sends the buffer into the peer's next receive.
    pub fn send(source: Buffer) -> Self {
        Self::new(Action::Send, source.len(), source)
    }

    /// Writes the buffer to the peer's memory.
    pub fn write(source: Buffer, target: RemoteAddress) -> Self {
        Self::new(Action::Write(target), source.len(), source)
    }

    /// Fills the buffer from the peer's memory.
    pub fn read(target: Buffer, source: RemoteAddress) -> Self {
        Self::new(Action::Read(source), target.len(), target)
    }

    /// Adds to an aligned 8-byte word of the peer's. See [`Completion::fetched`](crate::Completion::fetched).
    pub fn fetch_add(result: Buffer, word: RemoteAddress, add: u64) -> Self {
        Self::new(Action::FetchAdd(word, add), 8, result)
    }

    /// Replaces an aligned 8-byte word of the peer's if it equals `expected`.
    /// See [`Completion::fetched`](crate::Completion::fetched).
    pub fn compare_swap(result: Buffer, word: RemoteAddress, expected: u64, new: u64) -> Self {
        Self::new(Action::CompareSwap(word, expected, new), 8, result)
    }

    /// Sets the number that its completion will carry. The default is 0.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Uses only this part of the buffer.
    pub fn range(self, range: Range<usize>) -> Self {
        Self { range, ..self }
    }

    /// Makes a send or write deliver a number too. A write then uses up one of the peer's receives.
    pub fn immediate(self, immediate: u32) -> Self {
        Self { immediate: Some(immediate), ..self }
    }

    /// Starts it only when earlier reads and atomics have finished.
    pub fn fence(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    /// Wakes a receiver that [waits for solicited messages](crate::CompletionQueue::arm_solicited).
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    pub(super) fn operation(&self) -> Operation {
        match self.action {
            Action::Send => Operation::Send,
            Action::Write(_) => Operation::Write,
            Action::Read(_) => Operation::Read,
            Action::FetchAdd(..) => Operation::FetchAdd,
            Action::CompareSwap(..) => Operation::CompareSwap,
        }
    }

    /// Catches the mistakes that would otherwise end the connection.
    pub(super) fn check(&self, pair: &QueuePair, max_message: u32) -> Result<()> {
        let refuse = |kind, reason: &str| {
            Err(Error::new(kind, format!("cannot post a {}: {reason}", self.operation())))
        };
        let invalid = |reason: &str| refuse(ErrorKind::InvalidInput, reason);
        let (range, size) = (&self.range, self.buffer.len());
        if max_message == 0 {
            return invalid("the queue pair is not connected yet");
        } else if self.buffer.domain() != pair.domain() {
            return invalid("its buffer belongs to another protection domain");
        } else if range.start > range.end || range.end > size {
            return invalid(&format!(
                "the range {range:?} is not within its buffer of {size} bytes"
            ));
        } else if range.len() > max_message as usize {
            let reason = format!(
                "it has {} bytes, and the port allows {max_message} (split it)",
                range.len()
            );
            return refuse(ErrorKind::LimitExceeded, &reason);
        }
        match self.action {
            Action::Send | Action::Write(_) => Ok(()),
            _ if self.immediate.is_some() => invalid("only sends and writes carry an immediate"),
            Action::Read(_) => Ok(()),
            _ if !pair.domain().context().attributes().has_atomics() => {
                refuse(ErrorKind::Unsupported, "the device has no atomic operations")
            }
            _ if range.len() != 8 => invalid("its result takes exactly 8 bytes"),
            Action::FetchAdd(word, _) | Action::CompareSwap(word, ..) if word.address % 8 != 0 => {
                invalid("the remote word is not aligned to 8 bytes")
            }
            _ => Ok(()),
        }
    }

    /// The request has passed [`check`](Self::check).
    pub(super) fn add_to(&self, chain: &mut SendChain, token: u64, inline_limit: u32) {
        let piece = self.buffer.piece(self.range.start, self.range.len() as u32);
        let flags = self.flags;
        let mut outbound = flags;
        outbound.set(SendFlags::INLINE, (1..=inline_limit).contains(&piece.len));
        match (self.action, self.immediate) {
            (Action::Send, None) => chain.send(token, piece, outbound),
            (Action::Send, Some(value)) => chain.send_with_immediate(token, piece, value, outbound),
            (Action::Write(to), None) => chain.write(token, piece, to, outbound),
            (Action::Write(to), Some(value)) => {
                chain.write_with_immediate(token, piece, to, value, outbound)
            }
            (Action::Read(from), _) => chain.read(token, piece, from, flags),
            (Action::FetchAdd(word, add), _) => chain.fetch_add(token, piece, word, add, flags),
            (Action::CompareSwap(word, old, new), _) => {
                chain.compare_swap(token, piece, word, old, new, flags)
            }
        }
    }
}
