//! Finished work, and waiting for it.

use std::fmt;
use std::os::fd::AsFd;
use std::time::Duration;

use super::ledger::Entry;
use crate::raw::WorkCompletion;
use crate::{Buffer, CompletionQueue, Error, ErrorKind, Result, Status, wait};

/// The kind of work that completed. Unlike a device's own opcode, it is known after a failure too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A message was sent.
    Send,
    /// A message arrived.
    Receive,
    /// A peer's write with an immediate used up this receive, and left its buffer alone.
    RemoteWrite,
    /// A write.
    Write,
    /// A read.
    Read,
    /// A fetch-and-add.
    FetchAdd,
    /// A compare-and-swap.
    CompareSwap,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::RemoteWrite => "remote write",
            Self::Write => "write",
            Self::Read => "read",
            Self::FetchAdd => "fetch-and-add",
            Self::CompareSwap => "compare-and-swap",
        })
    }
}

/// Work that has ended, well or badly, with its buffer.
#[derive(Debug)]
pub struct Completion {
    raw: WorkCompletion,
    id: u64,
    operation: Operation,
    range: std::ops::Range<usize>,
    buffer: Buffer,
}

impl Completion {
    pub(super) fn new(entry: Entry, raw: WorkCompletion) -> Self {
        let Entry { id, mut operation, mut range, buffer, .. } = entry;
        if operation == Operation::Receive && raw.is_remote_write() {
            operation = Operation::RemoteWrite;
        }
        if !raw.status().is_success() || operation == Operation::RemoteWrite {
            range = 0..0;
        } else if operation == Operation::Receive {
            range.end = range.end.min(raw.byte_len() as usize);
        }
        Self { raw, id, operation, range, buffer }
    }

    /// The number that the work was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What kind of work it was.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How it ended.
    pub fn status(&self) -> Status {
        self.raw.status()
    }

    /// Turns a failure into an error that gives its status and usual cause.
    pub fn check(&self) -> Result<()> {
        self.raw.check_as(self.operation)
    }

    /// The number of the local queue pair.
    pub fn qp_number(&self) -> u32 {
        self.raw.qp_number()
    }

    /// How many bytes moved; 0 after a failure.
    pub fn byte_len(&self) -> usize {
        match self.operation {
            Operation::RemoteWrite => self.raw.byte_len() as usize,
            _ => self.range.len(),
        }
    }

    /// The part of the buffer that was sent or filled; empty after a failure.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }

    /// The immediate that the peer sent along.
    pub fn immediate(&self) -> Option<u32> {
        let inbound = matches!(self.operation, Operation::Receive | Operation::RemoteWrite);
        self.raw.immediate().filter(|_| inbound)
    }

    /// What the remote word held before a successful atomic.
    pub fn fetched(&self) -> Option<u64> {
        let atomic = matches!(self.operation, Operation::FetchAdd | Operation::CompareSwap);
        let bytes = self.bytes().try_into().ok().filter(|_| atomic)?;
        Some(u64::from_ne_bytes(bytes))
    }

    /// The whole buffer, to use again.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

impl CompletionQueue {
    /// Takes the next completion, without waiting. [`Completion::check`] says whether the work succeeded.
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.ledger().next(self)
    }

    /// Waits up to `timeout` for the next completion.
    ///
    /// With a channel it sleeps, and takes all of the channel's events, so only one thread should
    /// wait on a channel at a time. Without one it polls.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let deadline = wait::deadline(timeout);
        let mut armed = false;
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            if wait::has_passed(deadline) {
                let text =
                    format!("no work completed on {} within {timeout:?}", self.context().name());
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            match self.channel() {
                None => std::thread::yield_now(),
                Some(channel) if armed => {
                    wait::sleep(channel.as_fd(), deadline)?;
                    channel.drain()?;
                }
                Some(_) => self.arm()?,
            }
            armed = !armed;
        }
    }
}
