//! Flushing a whole worker: one operation, whose parts are the flushes of its endpoints.

use super::operations::{Operation, OperationId, Purpose};
use super::peer::PeerId;
use super::{Engine, Started};
use crate::error::Error;

impl Engine {
    pub(crate) fn flush_all(&mut self) -> Started {
        let whole = self.operations.begin(PeerId::NONE, Purpose::Flush);
        for id in self.peers.live_ids() {
            let Some(peer) = self.peers.live(id) else { continue };
            // A close delivers all that a flush would, and no frame may follow it.
            let started = match peer.closing {
                Some(_) => Ok(peer.has_unflushed().then(|| self.await_end(id, false))),
                None => self.flush(id, None),
            };
            match started {
                Ok(Some(part)) => self.add_flush(whole, part),
                Ok(None) => {}
                Err(error) => self.add_failure(whole, error),
            }
        }
        if let Some(error) = self.unflushed_loss.take() {
            self.add_failure(whole, error);
        }
        self.operations.finish_part(whole);
        Ok(Some(whole))
    }

    fn add_flush(&mut self, whole: OperationId, part: OperationId) {
        if let Some(result) = self.take(part) {
            return result.err().into_iter().for_each(|error| self.add_failure(whole, error));
        }
        if let Some(extra) = self.operations.get(part).map(|operation| operation.extra()) {
            (extra.whole, extra.detached) = (Some(whole), true);
        }
        self.operations.add_part(whole);
        self.operations.get(whole).into_iter().for_each(|it| it.extra().flushes.push(part));
    }

    /// The first of a worker's flush's parts that is pending. Any other operation stands for itself.
    pub(super) fn first_awaited<'a>(&'a self, operation: &'a Operation) -> &'a Operation {
        let mut parts = operation.extras().flushes.iter();
        parts.find_map(|&part| self.operations.peek(part)).unwrap_or(operation)
    }

    /// One endpoint's flush has ended.
    pub(super) fn end_flush(&mut self, whole: OperationId, error: Option<Error>) {
        error.into_iter().for_each(|error| self.add_failure(whole, error));
        self.operations.finish_part(whole);
    }

    /// A refusal is reported only once, so none may hide another.
    fn add_failure(&mut self, whole: OperationId, error: Error) {
        let Some(operation) = self.operations.pending(whole) else { return };
        operation.error = Some(match operation.error.take() {
            Some(first) => Error::new(first.kind(), format!("{first}; {error}")),
            None => error,
        });
    }
}
