//! Receives that were dropped after they had matched. Their messages go to the next.

use super::{Body, Inbox, Waiting};
use crate::engine::operations::{Operation, OperationId, Operations, Orphan, Takes};
use crate::engine::peer::PeerId;
use crate::engine::peers::Peers;
use crate::protocol::heading::Heading;
use crate::protocol::matching::Messages;

impl Inbox {
    /// Puts the message of a receive that was dropped back among the waiting ones. What has yet to
    /// come goes to other memory, since the user may have a second handle to the buffer. No adapter
    /// may be writing that.
    pub(in crate::engine) fn give_back(
        &mut self,
        id: OperationId,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let is_whole = |it: &&mut Operation| it.error.is_none() && it.takes != Takes::Claim;
        let Some(operation) = operations.get(id).filter(is_whole) else { return };
        let (label, len, sinks) = (operation.label, operation.value as usize, operation.sinks());
        let (source, kept) = (PeerId(label.source), len.min(sinks.len()));
        let body = if operation.is_done() {
            let mut bytes = Vec::new();
            sinks.append_to(kept, &mut bytes);
            Body::Bytes(bytes, 0)
        } else {
            operation.move_to_own_sink(kept);
            let sink = operation.sink;
            peers.live(source).into_iter().for_each(|peer| peer.payload.redirect(id, sink));
            Body::Arriving(id)
        };
        // What was cut off a message is gone, so the rest is of no use to another receive.
        if kept == len {
            let heading = Heading::tagged(label.space, label.tag, operation.immediate);
            let message = Waiting::new(heading, source, len, operation.arrival, body);
            let number = self.store(message, operations);
            self.route(number, Messages::restore, peers, operations);
        }
    }

    /// Passes on what a dropped receive has got since.
    pub(in crate::engine) fn pass_on(
        &mut self,
        id: OperationId,
        orphan: Orphan,
        operations: &mut Operations,
    ) {
        let Some(operation) = operations.get(id) else { return };
        let bytes = operation.sink.readable();
        match (orphan, operation.error.clone()) {
            (Orphan::Waiting(number), error) => {
                self.waiting[number as usize].body =
                    error.map_or_else(|| Body::Bytes(bytes.to_vec(), 0), Body::Lost);
            }
            (Orphan::Next(next), Some(error)) => operations.fail(next, error),
            (Orphan::Next(next), None) => {
                operations.pending(next).inspect(|next| next.sinks().copy_from(bytes));
                operations.finish_part(next);
            }
        }
    }
}
