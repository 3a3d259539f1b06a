//! Receives that were dropped after they had matched. Their messages go to the next.

use super::{Body, Inbox, Waiting};
use crate::engine::operations::{OperationId, Operations, Orphan};
use crate::engine::peers::Peers;

impl Inbox {
    /// Puts the message of a receive that was dropped back among the waiting ones.
    pub(in crate::engine) fn give_back(
        &mut self,
        id: OperationId,
        peers: &mut Peers,
        operations: &mut Operations,
    ) {
        let Some(operation) = operations.get(id).filter(|operation| operation.error.is_none())
        else {
            return;
        };
        let (label, len, arrival) = (operation.label, operation.value as usize, operation.arrival);
        let body = match operation.is_done() {
            true => Body::Bytes(operation.sink.first(len).to_vec(), 0),
            false => Body::Arriving(id),
        };
        self.file(
            Waiting { label, len, arrival, charge: 0, active: None, body },
            peers,
            operations,
        );
    }

    /// Passes on what a dropped receive has got since.
    pub(in crate::engine) fn pass_on(
        &mut self,
        id: OperationId,
        orphan: Orphan,
        operations: &mut Operations,
    ) {
        let Some(operation) = operations.get(id) else { return };
        let bytes = operation.sink.first(operation.value as usize).readable();
        match (orphan, operation.error.clone()) {
            (Orphan::Waiting(number), error) => {
                self.waiting[number as usize].body =
                    error.map_or_else(|| Body::Bytes(bytes.to_vec(), 0), Body::Lost);
            }
            (Orphan::Next(next), Some(error)) => operations.fail(next, error),
            (Orphan::Next(next), None) => {
                operations.pending(next).inspect(|next| next.sink.copy_from(bytes));
                operations.finish_part(next);
            }
        }
    }
}
