//! Starting sends, calls and receives.

use super::operations::{Completion, OperationId, Purpose, Takes};
use super::peer::PeerId;
use super::peer::outbox::{LONGEST_JOINED, Message};
use super::{Engine, Selection, Started};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::shared::{Span, SpanMut};
use crate::memory::spans::Spans;
use crate::protocol::frame::{LONGEST, LONGEST_ACTIVE_HEADER, Refusal};
use crate::protocol::heading::Heading;
use crate::protocol::matching::Pattern;

impl Engine {
    /// Sends a very short message, in a stream of such. False if it did nothing.
    #[inline(always)]
    pub(crate) fn send_short(&mut self, id: PeerId, space: u32, tag: u64, data: Span<'_>) -> bool {
        self.peers[id].send_short(Heading::tagged(space, tag, None).eager(0), data)
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        id: PeerId,
        space: u32,
        tag: u64,
        data: Span<'static>,
    ) -> Started {
        self.send_tagged(id, Heading::tagged(space, tag, None), data)
    }

    #[inline(always)]
    pub(crate) fn send_tagged(
        &mut self,
        id: PeerId,
        heading: Heading,
        data: Span<'static>,
    ) -> Started {
        if self.peers[id].send_at_once(heading.eager(0), data) {
            return self.submit(id).map(|()| None);
        }
        self.queue_send(id, Message { heading, header: Vec::new(), data: Spans::One(data) })
    }

    /// False if the message would have to be queued, and nothing was done.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        id: PeerId,
        heading: Heading,
        data: Span<'_>,
    ) -> Result<bool> {
        match self.peers[id].send_at_once(heading.eager(0), data) {
            true => self.submit(id).map(|()| true),
            false => self.peers[id].check().map(|()| false),
        }
    }

    /// Sends a message of any class, which may have a header and lie in several buffers.
    pub(crate) fn send_joined(
        &mut self,
        id: PeerId,
        heading: Heading,
        header: &[u8],
        data: Spans,
    ) -> Started {
        match self.join(id, heading, header, data)? {
            Some(message) => self.queue_send(id, message),
            None => self.submit(id).map(|()| None),
        }
    }

    /// Puts a short message into the link, if nothing is in its way. Otherwise it must be queued.
    fn join(
        &mut self,
        id: PeerId,
        heading: Heading,
        header: &[u8],
        data: Spans,
    ) -> Result<Option<Message>> {
        check_lengths(header.len(), data.len())?;
        let (peer, joined) = (&mut self.peers[id], &mut self.scratch.bytes);
        peer.note_message(&heading);
        let whole = match &data {
            Spans::One(data) if header.is_empty() => Some(*data),
            _ if header.len() + data.len() > LONGEST_JOINED => None,
            _ => {
                joined.clear();
                joined.extend_from_slice(header);
                data.append_to(usize::MAX, joined);
                Some(Span::of(joined))
            }
        };
        let is_sent =
            whole.is_some_and(|whole| peer.send_at_once(heading.eager(header.len()), whole));
        Ok((!is_sent).then(|| Message { heading, header: header.to_vec(), data }))
    }

    #[inline(never)]
    fn queue_send(&mut self, id: PeerId, message: Message) -> Started {
        self.peers[id].check()?;
        let operation = self.operations.begin(id, Purpose::Send);
        self.queue_message(id, operation, message);
        Ok(Some(self.launch(id, operation)))
    }

    fn queue_message(&mut self, id: PeerId, operation: OperationId, message: Message) {
        if let Some(send) = self.operations.pending(operation) {
            (send.label, send.value) = (message.heading.label(id.0), message.data.len() as u64);
        }
        self.peers[id].queue_message(operation, message, &mut self.operations);
    }

    /// Sends an active message whose operation ends with its reply.
    pub(crate) fn call(
        &mut self,
        id: PeerId,
        handler: u16,
        header: &[u8],
        data: Span<'static>,
    ) -> Result<OperationId> {
        self.peers[id].check()?;
        let operation = self.operations.begin(id, Purpose::Call);
        let heading = Heading::active(handler, Some(operation.to_word()));
        if let Some(call) = self.operations.pending(operation) {
            (call.label, call.extra().awaits_reply) = (heading.label(id.0), true);
        }
        match self.join(id, heading, header, Spans::One(data)) {
            Ok(Some(message)) => {
                self.queue_message(id, operation, message);
                self.launch(id, OperationId::NONE);
            }
            // A failure ends the operation, which reports it.
            Ok(None) => _ = self.submit(id),
            Err(error) => self.operations.fail(operation, error),
        }
        Ok(operation)
    }

    /// The caller may be gone, since no handle stands behind its id.
    pub(crate) fn reply(
        &mut self,
        id: PeerId,
        call: u64,
        header: &[u8],
        data: Span<'static>,
    ) -> Started {
        if self.peers.live(id).is_none() {
            return Err(Error::new(
                ErrorKind::Closed,
                "the caller's endpoint has ended, so nobody awaits the reply",
            ));
        }
        self.send_joined(id, Heading::reply(call), header, Spans::One(data))
    }

    /// Tells a caller that no reply will come.
    pub(crate) fn leave_unanswered(&mut self, id: PeerId, call: u64, handler: u64) {
        self.peers.tell(id, |peer| peer.refuse_call(call, handler, Refusal::Unanswered));
        self.take_turns();
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        pattern: Pattern,
        sink: SpanMut<'static>,
    ) -> Result<OperationId> {
        self.receive_as(pattern, Takes::Whole, sink)
    }

    #[inline(always)]
    pub(crate) fn receive_as(
        &mut self,
        pattern: Pattern,
        takes: Takes,
        sink: SpanMut<'static>,
    ) -> Result<OperationId> {
        let waiting = self.inbox.find(&pattern, &self.peers)?;
        let operation = self.operations.begin_receive(PeerId(pattern.label.source), sink, takes);
        Ok(self.post(operation, pattern, waiting))
    }

    pub(crate) fn receive_list(
        &mut self,
        pattern: Pattern,
        takes: Takes,
        sinks: Spans<true>,
    ) -> Result<OperationId> {
        let waiting = self.inbox.find(&pattern, &self.peers)?;
        let operation = self.begin_receive(PeerId(pattern.label.source), takes, sinks);
        Ok(self.post(operation, pattern, waiting))
    }

    /// Gives a new receive the message that is `waiting`, or else queues it.
    #[inline(always)]
    fn post(
        &mut self,
        operation: OperationId,
        pattern: Pattern,
        waiting: Option<u32>,
    ) -> OperationId {
        match waiting {
            Some(number) => self.deliver_waiting(number, operation),
            None => {
                self.inbox.receives.post(operation.index(), pattern);
                if self.inbox.has_holders() {
                    self.seek(operation);
                }
            }
        }
        operation
    }

    #[cold]
    fn seek(&mut self, receive: OperationId) {
        self.inbox.seek(self.inbox.receives.pattern(receive.index()), &mut self.peers);
        self.take_turns();
    }

    fn begin_receive(&mut self, source: PeerId, takes: Takes, sinks: Spans<true>) -> OperationId {
        match sinks {
            Spans::One(sink) => self.operations.begin_receive(source, sink, takes),
            list => {
                let id = self.operations.begin_receive(source, Span::EMPTY, takes);
                if let Some(receive) = self.operations.get(id) {
                    receive.extra().list = Some(list);
                }
                id
            }
        }
    }

    /// Receives a message that the user has claimed.
    pub(crate) fn receive_claimed(
        &mut self,
        number: u32,
        takes: Takes,
        sinks: Spans<true>,
    ) -> OperationId {
        let operation = self.begin_receive(PeerId::NONE, takes, sinks);
        self.deliver_waiting(number, operation);
        // There is no queue to put it back into, should the receive be dropped.
        self.operations.get(operation).into_iter().for_each(|it| it.purpose = Purpose::Claimed);
        operation
    }

    fn deliver_waiting(&mut self, number: u32, operation: OperationId) {
        self.inbox.deliver(number, operation, &mut self.peers, &mut self.operations);
        // The caller may not poll for a while, and the sender should not have to wait for that.
        self.take_turns();
    }

    /// Drops a claimed message that was not received.
    pub(crate) fn discard_claimed(&mut self, number: u32) {
        self.inbox.discard(number, &mut self.peers, &mut self.operations);
        self.take_turns();
    }

    /// Returns how many messages it dropped.
    pub(crate) fn discard(&mut self, selection: Selection) -> usize {
        let count = self.inbox.discard_all(selection, &mut self.peers, &mut self.operations);
        self.take_turns();
        count
    }

    pub(crate) fn probe(&mut self, pattern: Pattern) -> Result<Option<Completion>> {
        let mut found = self.inbox.find(&pattern, &self.peers)?.map(|it| self.inbox.describe(it));
        if found.is_none() && self.inbox.has_holders() {
            found = self.inbox.probe_holders(pattern, &mut self.peers);
            self.take_turns();
        }
        Ok(found)
    }

    /// The envelope and the header of a claimed message, and the id of the call that it makes.
    pub(crate) fn open(&mut self, number: u32) -> (Completion, (Vec<u8>, Option<u64>)) {
        (self.inbox.describe(number), self.inbox.take_header(number))
    }

    pub(crate) fn add_handler(&mut self, handler: u16) {
        self.inbox.handlers.insert(handler);
    }

    pub(crate) fn clear_handlers(&mut self) {
        self.inbox.handlers.clear();
    }
}

fn check_lengths(header: usize, message: usize) -> Result<()> {
    let text = if header > LONGEST_ACTIVE_HEADER {
        format!(
            "a header may have {LONGEST_ACTIVE_HEADER} bytes, not {header} (put the rest in the payload)"
        )
    } else if message > LONGEST {
        format!("a message may have {LONGEST} bytes, not {message} (send the list in parts)")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::LimitExceeded, text))
}
