//! A peer's turn: moving a bounded number of bytes from its two lanes into its link.

use super::Peer;
use super::bulk::Transfer;
use super::control::Frame;
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header};
use crate::transport::io::Io;
use crate::transport::link::{Full, Sent};

/// The bytes that a CPU moves for one peer before the others get their turn.
pub(in crate::engine) const TURN: usize = 1 << 20;
/// Control frames go first, but after this many bytes of them a slice does.
const CONTROL_SHARE: usize = 256 << 10;

pub(in crate::engine) enum Current {
    Control(Frame, Sent),
    Slice(Transfer, Sent),
}

/// What came of trying to move one thing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// With the bytes that took.
    Moved(usize),
    /// The link has no room.
    Full,
    /// There is nothing, or it waits for the peer.
    Waiting,
}

/// How a turn ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) enum Turn {
    /// Whatever is left waits for an event, which will mark the peer dirty.
    Over,
    /// The link has no room, and must be tried again.
    Full,
    /// More could be done at once.
    Unfinished,
}

impl Current {
    pub(in crate::engine) fn operation(&self) -> OperationId {
        match self {
            Self::Control(frame, _) => frame.operation,
            Self::Slice(transfer, _) => transfer.operation,
        }
    }
}

impl Peer {
    pub(in crate::engine) fn take_turn(
        &mut self,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<Turn> {
        self.link.advance(io)?;
        let turn = self.move_bytes(operations, io);
        self.is_clear = self.error.is_none()
            && self.current.is_none()
            && !self.control.has_work()
            && !self.outbox.has_queued();
        turn
    }

    fn move_bytes(&mut self, operations: &mut Operations, io: &mut Io) -> Result<Turn> {
        let (mut moved, mut of_control) = (0, 0);
        loop {
            if self.bulk.has_flights() {
                self.take_slice_events(operations, io)?;
            }
            self.release_messages(operations, io);
            self.release_ordered(operations);
            if self.current.is_none() && !self.control.has_work() && !self.bulk.has_queued() {
                if self.bulk.has_flights() && self.link.has_events() {
                    continue;
                }
                return Ok(Turn::Over);
            } else if moved >= TURN {
                return Ok(Turn::Unfinished);
            }
            match self.step(operations, io, &mut of_control)? {
                Step::Moved(bytes) => moved += HEADER + bytes,
                _ if self.link.has_events() => {}
                Step::Waiting => return Ok(Turn::Over),
                Step::Full => match self.link.when_full(io)? {
                    Full::Retry => {}
                    Full::Poll => return Ok(Turn::Full),
                    Full::Wait => return Ok(Turn::Over),
                },
            }
        }
    }

    /// `of_control` counts the bytes of control frames since a slice had its chance.
    fn step(
        &mut self,
        operations: &mut Operations,
        io: &mut Io,
        of_control: &mut usize,
    ) -> Result<Step> {
        if let Some(mut current) = self.current.take() {
            let step = match &mut current {
                Current::Control(frame, sent) => self.send_frame(frame, sent, operations)?,
                Current::Slice(transfer, sent) => self.send_slice(transfer, sent, operations)?,
            };
            self.current = (step == Step::Full).then_some(current);
            return Ok(step);
        }
        if *of_control >= CONTROL_SHARE {
            *of_control = 0;
            let step = self.step_bulk(operations, io)?;
            if matches!(step, Step::Moved(_)) || self.current.is_some() {
                return Ok(step);
            }
        }
        match self.step_control(operations)? {
            Step::Moved(bytes) => {
                *of_control += HEADER + bytes;
                Ok(Step::Moved(bytes))
            }
            control if self.current.is_some() => Ok(control),
            control => Ok(Some(self.step_bulk(operations, io)?)
                .filter(|&it| it != Step::Waiting)
                .unwrap_or(control)),
        }
    }

    /// Gives the link as much more of a frame as it takes. True once it has all.
    pub(super) fn send_counted(
        &mut self,
        header: Header,
        payload: Span<'_>,
        sent: &mut Sent,
    ) -> Result<bool> {
        let before = *sent;
        let is_done = self.link.send(header, payload, sent)?;
        self.liveness.activity += u64::from(is_done || *sent != before);
        Ok(is_done)
    }
}
