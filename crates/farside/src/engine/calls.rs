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
    due: VecDeque<Call>,
    /// Whether a thread is running them.
    is_running: bool,
}

impl Calls {
    pub(super) fn push(&mut self, call: Call) {
        self.due.push_back(call);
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
        self.operations.calls.due.pop_front()
    }

    pub(crate) fn end_calls(&mut self) {
        self.operations.calls.is_running = false;
        // A thread that came for the rest meanwhile may have gone to sleep.
        self.operations.news += u64::from(self.has_calls());
    }
}
