//! The control lane: short frames, which reach the peer in the order in which they are queued.

use std::collections::VecDeque;

use super::Peer;
use super::awaited::Request;
use super::turn::{Current, Step};
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Refusal, WHOLE};
use crate::transport::link::Sent;

#[derive(Default)]
pub(in crate::engine) struct ControlLane {
    /// These never wait for anything but room in the link, so two peers cannot block each other.
    replies: VecDeque<Frame>,
    requests: VecDeque<Frame>,
}

/// A frame that is one part of an operation, or of none.
pub(in crate::engine) struct Frame {
    pub(super) operation: OperationId,
    header: Header,
    payload: Payload,
    /// What awaits its answer, if it gets one. That takes over its part of the operation.
    request: Option<Request>,
}

enum Payload {
    /// Part of the operation's buffer.
    Local(Span<'static>),
    Word([u8; 8]),
    Bytes(Vec<u8>),
}

impl Frame {
    pub(in crate::engine) fn bare(header: Header) -> Self {
        Self::local(header, Span::EMPTY)
    }

    pub(super) fn local(header: Header, data: Span<'static>) -> Self {
        Self::new(header.carrying(data.len()), Payload::Local(data))
    }

    pub(super) fn word(header: Header, word: u64) -> Self {
        Self::new(header.carrying(8), Payload::Word(word.to_le_bytes()))
    }

    pub(super) fn bytes(header: Header, bytes: Vec<u8>) -> Self {
        Self::new(header.carrying(bytes.len()), Payload::Bytes(bytes))
    }

    pub(super) fn refusal(header: Header, refusal: Refusal, text: &str) -> Self {
        Self::bytes(
            header.flagged(refusal as u8),
            text.as_bytes()[..text.len().min(WHOLE)].to_vec(),
        )
    }

    /// The same frame, as a part that the operation has counted.
    pub(super) fn of(self, operation: OperationId) -> Self {
        Self { operation, ..self }
    }

    /// It is sent even if its operation is cancelled, since what awaits it keeps order for others.
    pub(super) fn awaited_by(self, request: Request) -> Self {
        Self { request: Some(request), ..self }
    }

    fn new(header: Header, payload: Payload) -> Self {
        Self { operation: OperationId::NONE, header, payload, request: None }
    }
}

impl ControlLane {
    #[inline(always)]
    pub(in crate::engine) fn has_work(&self) -> bool {
        !self.replies.is_empty() || !self.requests.is_empty()
    }

    pub(in crate::engine) fn len(&self) -> usize {
        self.replies.len() + self.requests.len()
    }

    pub(in crate::engine) fn replies(&self) -> usize {
        self.replies.len()
    }
}

impl Peer {
    /// Queues a frame that answers the peer, or that must not wait behind our requests.
    pub(in crate::engine) fn reply(&mut self, frame: Frame) {
        if self.may_send() && !self.is_down() {
            self.control.replies.push_back(frame);
            self.is_clear = false;
        }
    }

    pub(in crate::engine) fn request(&mut self, frame: Frame) {
        if self.may_send() && !self.is_down() {
            self.control.requests.push_back(frame);
            self.is_clear = false;
        }
    }

    /// Queues the last frame. Nothing else may be queued.
    pub(in crate::engine) fn send_close(&mut self, close: Header) {
        self.reply(Frame::bare(close));
        self.closing.get_or_insert_default().sent = true;
    }

    /// Moves the next control frame into the link.
    pub(super) fn step_control(&mut self, operations: &mut Operations) -> Result<Step> {
        let is_reply = !self.control.replies.is_empty();
        let ControlLane { replies, requests } = &mut self.control;
        let Some(mut frame) = replies.pop_front().or_else(|| requests.pop_front()) else {
            return Ok(Step::Waiting);
        };
        if frame.operation != OperationId::NONE && operations.pending(frame.operation).is_none() {
            return Ok(Step::Moved(0));
        }
        let mut sent = None;
        let step = match &frame.request {
            Some(request) if !self.may_await(request) => Step::Waiting,
            _ => self.send_frame(&mut frame, &mut sent, operations)?,
        };
        match step {
            Step::Moved(_) => {}
            _ if sent.is_some() => self.current = Some(Current::Control(frame, sent)),
            _ if is_reply => self.control.replies.push_front(frame),
            _ => self.control.requests.push_front(frame),
        }
        Ok(step)
    }

    pub(super) fn send_frame(
        &mut self,
        frame: &mut Frame,
        sent: &mut Sent,
        operations: &mut Operations,
    ) -> Result<Step> {
        let payload = match &frame.payload {
            Payload::Local(span) => *span,
            Payload::Word(word) => Span::of(word),
            Payload::Bytes(bytes) => Span::of(bytes),
        };
        let header = if frame.request.is_some() {
            frame.header.for_request(self.awaited.next_id())
        } else {
            frame.header
        };
        if !self.send_counted(header, payload, sent)? {
            return Ok(Step::Full);
        }
        match frame.request.take() {
            Some(request) => self.awaited.insert(request),
            None => operations.finish_part(frame.operation),
        }
        Ok(Step::Moved(payload.len()))
    }
}
