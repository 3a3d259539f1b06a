//! Operations that code outside the engine carries out, such as collectives. They are waited for,
//! awaited and detached like any other. Nothing may cancel one.

use super::Engine;
use super::operations::{OperationId, Purpose};
use super::peer::PeerId;
use crate::error::Result;

impl Engine {
    pub(crate) fn begin_external(&mut self) -> OperationId {
        self.operations.begin(PeerId::NONE, Purpose::Plain)
    }

    pub(crate) fn end_external(&mut self, id: OperationId, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.operations.finish_part(id),
            Err(error) => self.operations.fail(id, error),
        }
    }
}
