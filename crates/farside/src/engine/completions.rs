//! The engine's side of completion queues: which of their entries have ended.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Engine;
use super::operations::{OperationId, Purpose};
use super::peer::PeerId;
use crate::error::{Error, ErrorKind, Result};

/// Names an entry of a completion queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) queue: u64,
    pub(crate) index: usize,
}

/// What a queue has to give.
pub(crate) enum Next {
    /// The index of an entry that has ended.
    Ended(usize),
    Pending,
    Empty,
}

#[derive(Default)]
pub(super) struct CompletionQueues {
    /// No number is used twice, so an operation may outlive its queue.
    queues: HashMap<u64, Queue>,
    made: u64,
}

#[derive(Default)]
struct Queue {
    pending: usize,
    ended: VecDeque<usize>,
    /// They all end with the next entry.
    waits: Vec<OperationId>,
}

impl Engine {
    pub(crate) fn open_queue(&mut self) -> u64 {
        self.completions.made += 1;
        self.completions.queues.insert(self.completions.made, Queue::default());
        self.completions.made
    }

    pub(crate) fn close_queue(&mut self, queue: u64) {
        self.completions.queues.remove(&queue);
    }

    /// Has `entry` end with the operation, or at once if there is none.
    pub(crate) fn enqueue(&mut self, entry: Entry, operation: Option<OperationId>) -> Result<()> {
        let queues = &mut self.completions.queues;
        let pending = operation.and_then(|id| self.operations.pending(id)).map(|it| it.extra());
        let earlier = pending.as_ref().and_then(|extra| extra.listeners.entry);
        if earlier.is_some_and(|earlier| queues.contains_key(&earlier.queue)) {
            let text = "the request is in a completion queue already (add it to one only, once)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        queues.entry(entry.queue).or_default().pending += 1;
        match pending {
            Some(extra) => extra.listeners.entry = Some(entry),
            None => self.end_entry(entry),
        }
        Ok(())
    }

    pub(super) fn end_entry(&mut self, entry: Entry) {
        let Some(queue) = self.completions.queues.get_mut(&entry.queue) else { return };
        queue.pending -= 1;
        queue.ended.push_back(entry.index);
        queue.waits.drain(..).for_each(|wait| self.operations.finish_part(wait));
        self.operations.news += 1;
    }

    pub(crate) fn dequeue(&mut self, queue: u64) -> Next {
        self.settle();
        let Some(queue) = self.completions.queues.get_mut(&queue) else { return Next::Empty };
        let otherwise = if queue.pending == 0 { Next::Empty } else { Next::Pending };
        queue.ended.pop_front().map_or(otherwise, Next::Ended)
    }

    /// An operation that ends with the queue's next entry. `None` if one has ended already or,
    /// without `even_if_empty`, if none is pending.
    pub(crate) fn await_entry(&mut self, queue: u64, even_if_empty: bool) -> Option<OperationId> {
        let is_idle = |it: &&mut Queue| it.ended.is_empty() && (even_if_empty || it.pending > 0);
        let queue = self.completions.queues.get_mut(&queue).filter(is_idle)?;
        queue.waits.retain(|&wait| self.operations.pending(wait).is_some());
        let wait = self.operations.begin(PeerId::NONE, Purpose::Dequeue);
        queue.waits.push(wait);
        Some(wait)
    }
}
