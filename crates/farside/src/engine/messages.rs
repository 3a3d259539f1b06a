//! Starting sends and receives.

use super::operations::{Completion, OperationId, Purpose};
use super::peer::PeerId;
use super::peer::outbox::{LONGEST_JOINED, Message};
use super::{Engine, Started};
use crate::error::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{Header, Kind, flag};
use crate::protocol::matching::Pattern;

impl Engine {
    /// Sends a very short message, in a stream of such. False if it did nothing.
    #[inline(always)]
    pub(crate) fn send_short(&mut self, id: PeerId, space: u32, tag: u64, data: Span<'_>) -> bool {
        self.peers[id].send_short(Header::new(Kind::Eager, [tag, space.into(), 0]), data)
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        id: PeerId,
        space: u32,
        tag: u64,
        data: Span<'static>,
    ) -> Started {
        if self.peers[id].send_at_once(Header::new(Kind::Eager, [tag, space.into(), 0]), data) {
            return self.submit(id).map(|()| None);
        }
        self.hold(id, Message { tag, space, active: None, data })
    }

    pub(crate) fn send_active(
        &mut self,
        id: PeerId,
        handler: u16,
        header: &[u8],
        data: Span<'static>,
    ) -> Started {
        let peer = &mut self.peers[id];
        // Only the peer knows whether it has the handler.
        peer.order.has_unflushed = true;
        if header.len() + data.len() <= LONGEST_JOINED {
            let joined = &mut self.scratch.bytes;
            joined.clear();
            joined.extend_from_slice(header);
            data.append_to(joined);
            let frame = Header::new(Kind::Eager, [handler.into(), 0, header.len() as u64]);
            if peer.send_at_once(frame.flagged(flag::ACTIVE), Span::of(joined)) {
                return self.submit(id).map(|()| None);
            }
        }
        self.hold(
            id,
            Message { tag: handler.into(), space: 0, active: Some(header.to_vec()), data },
        )
    }

    #[inline(never)]
    fn hold(&mut self, id: PeerId, message: Message) -> Started {
        self.peers[id].check()?;
        let operation = self.operations.begin(id, Purpose::Plain);
        self.peers[id].hold(operation, message, &mut self.operations);
        Ok(Some(self.launch(id, operation)))
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        pattern: Pattern,
        sink: SpanMut<'static>,
    ) -> Result<OperationId> {
        let waiting = self.inbox.find(&pattern, &self.peers)?;
        let operation = self.operations.begin_receive(PeerId(pattern.label.source), sink);
        match waiting {
            None => self.inbox.receives.post(operation.index, pattern),
            Some(number) => self.deliver_waiting(number, operation),
        }
        Ok(operation)
    }

    /// Receives an active message.
    pub(crate) fn receive_claimed(&mut self, number: u32, sink: SpanMut<'static>) -> OperationId {
        let operation = self.operations.begin_receive(PeerId::NONE, sink);
        self.deliver_waiting(number, operation);
        // There is no queue to put it back into, should the receive be dropped.
        self.operations.get(operation).into_iter().for_each(|it| it.purpose = Purpose::Plain);
        operation
    }

    fn deliver_waiting(&mut self, number: u32, operation: OperationId) {
        let message = self.inbox.take(number);
        self.inbox.deliver(message, operation, &mut self.peers, &mut self.operations);
        // The caller may not poll for a while, and the sender should not have to wait for that.
        self.take_turns();
    }

    /// Drops an active message that was not received.
    pub(crate) fn discard_claimed(&mut self, number: u32) {
        let message = self.inbox.take(number);
        self.inbox.discard(message, &mut self.peers, &mut self.operations);
        self.take_turns();
    }

    pub(crate) fn probe(&self, pattern: &Pattern) -> Result<Option<Completion>> {
        Ok(self.inbox.find(pattern, &self.peers)?.map(|number| self.inbox.describe(number)))
    }

    /// The envelope and the header of an active message.
    pub(crate) fn claim(&mut self, number: u32) -> (Completion, Vec<u8>) {
        (self.inbox.describe(number), self.inbox.take_active_header(number))
    }

    pub(crate) fn add_handler(&mut self, handler: u16) {
        self.inbox.handlers.insert(handler);
    }

    pub(crate) fn clear_handlers(&mut self) {
        self.inbox.handlers.clear();
    }
}
