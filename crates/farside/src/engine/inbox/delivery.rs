//! Giving a waiting message to its receive, or a reply to its call.

use super::{Body, Inbox, Waiting};
use crate::engine::operations::{OperationId, Operations, Orphan, Output, Purpose, Takes};
use crate::engine::peer::PeerId;
use crate::engine::peers::Peers;
use crate::error::{Error, ErrorKind};
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Refusal};
use crate::protocol::heading::Class;
use crate::protocol::matching::Messages;

impl Inbox {
    pub(in crate::engine) fn deliver(
        &mut self,
        number: u32,
        receive: OperationId,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let message @ &Waiting { heading, len, arrival, .. } = &self.waiting[number as usize];
        let immediate = heading.immediate.filter(|_| heading.class == Class::Tagged);
        let label = message.label();
        operations.tie(receive, PeerId(label.source));
        let Some(operation) = operations.pending(receive) else {
            return self.discard(number, peers, operations);
        };
        operation.match_up(label, immediate, len, arrival);
        let sinks = operation.sinks();
        operation.filled = 0;
        match operation.takes {
            Takes::Claim => {
                self.unqueue(number);
                operations.deliver(receive, Output::Message(number));
                return;
            }
            Takes::Whole if len > sinks.len() => {
                operations.fail(receive, truncated(heading.tag, len, sinks.len()));
                return self.discard(number, peers, operations);
            }
            Takes::Whole | Takes::Prefix => {}
        }
        let Waiting { source, body, .. } = self.take(number, peers);
        match body {
            Body::Bytes(bytes, header_len) => {
                sinks.copy_from(Span::of(&bytes).skip(header_len));
                self.spare.keep(bytes);
                operations.finish_part(receive);
            }
            Body::Offer(offer) => {
                let wanted = len.min(sinks.len());
                peers.tell(source, |peer| {
                    peer.accept(offer, receive, wanted, wanted < len, operations)
                });
            }
            Body::Arriving(orphan) => operations.set_orphan(orphan, Some(Orphan::Next(receive))),
            Body::Lost(error) => operations.fail(receive, error),
        }
    }

    /// A reply that comes after its call has ended is dropped.
    pub(super) fn answer_call(
        &mut self,
        number: u32,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let Waiting { heading, source, .. } = self.waiting[number as usize];
        match heading.immediate.and_then(|call| end_wait_for_reply(call, source, operations)) {
            Some(call) => _ = operations.deliver(call, Output::Message(number)),
            None => self.discard(number, peers, operations),
        }
    }

    pub(in crate::engine) fn on_unanswered(
        id: PeerId,
        header: Header,
        peers: &Peers,
        operations: &mut Operations,
    ) {
        if let Some(call) = end_wait_for_reply(header.a, id, operations) {
            let refusal = Refusal::from_code(header.flags()).unwrap_or(Refusal::Unanswered);
            let error = refusal
                .to_error(header.b, &[])
                .context(format_args!("cannot call {}", peers[id].info));
            operations.end_part(call, Some(error));
        }
    }

    /// Undoes the claim of a message that the user never got to see. A reply is dropped.
    pub(in crate::engine) fn unclaim(
        &mut self,
        number: u32,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        match &self.waiting[number as usize] {
            Waiting { body: Body::Lost(_), .. } => self.discard(number, peers, operations),
            _ => self.route(number, Messages::restore, peers, operations),
        }
    }
}

/// The call that a peer names, if it was made to that peer and still waits.
fn end_wait_for_reply(call: u64, peer: PeerId, operations: &mut Operations) -> Option<OperationId> {
    let id = OperationId::from_word(call);
    let call =
        operations.pending(id).filter(|it| (it.purpose, it.peer) == (Purpose::Call, peer))?;
    std::mem::take(&mut call.extra().awaits_reply).then_some(id)
}

#[cold]
fn truncated(tag: u64, len: usize, room: usize) -> Error {
    let text = format!(
        "the message with tag {tag} has {len} bytes, and its buffer only {room}; it was dropped (use a larger buffer, or claim the message to learn its length first)"
    );
    Error::new(ErrorKind::Truncated, text)
}
