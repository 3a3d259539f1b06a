//! The handlers and callbacks that are due. A user's thread runs them, in order and one at a time.

use std::collections::VecDeque;

use super::Engine;
use super::operations::OperationId;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Completed(OperationId),
    /// The active message with this number.
    Message(u32),
}

#[derive(Default)]
pub(super) struct Calls {
    /// An operation, or else the active message whose turn it is by then.
    due: VecDeque<Option<OperationId>>,
    /// How many of those are for messages.
    messages: usize,
    /// Whether a thread is running them.
    is_running: bool,
}

impl Calls {
    pub(super) fn push(&mut self, operation: OperationId) {
        self.due.push_back(Some(operation));
    }

    /// Another active message has come, and `count` are waiting now.
    pub(super) fn ensure_messages(&mut self, count: usize) {
        if self.messages < count {
            self.messages += 1;
            self.due.push_back(None);
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn has_calls(&self) -> bool {
        !self.operations.calls.due.is_empty() && !self.operations.calls.is_running
    }

    /// True if it is this thread's turn, until `end_calls`.
    pub(crate) fn begin_calls(&mut self) -> bool {
        self.has_calls() && !std::mem::replace(&mut self.operations.calls.is_running, true)
    }

    pub(crate) fn next_call(&mut self) -> Option<Call> {
        loop {
            if let Some(operation) = self.operations.calls.due.pop_front()? {
                return Some(Call::Completed(operation));
            }
            self.operations.calls.messages -= 1;
            if let Some(number) = self.inbox.next_active() {
                return Some(Call::Message(number));
            }
        }
    }

    pub(crate) fn end_calls(&mut self) {
        self.operations.calls.is_running = false;
        // A thread that came for the rest meanwhile may have gone to sleep.
        self.operations.news += u64::from(self.has_calls());
    }
}
