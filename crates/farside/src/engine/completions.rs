//! The engine's side of completion queues: which of their entries have ended.

use std::collections::VecDeque;
use std::mem::take;

use slab::Slab;

use super::Engine;
use super::operations::{OperationId, Operations, Purpose};
use super::peer::PeerId;
use crate::error::{Error, ErrorKind, Result};

/// Names a completion queue. No serial is used twice, so an operation may outlive its queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueId {
    index: usize,
    serial: u64,
}

/// Names an entry of a completion queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) queue: QueueId,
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
    queues: Slab<Queue>,
    made: u64,
}

impl CompletionQueues {
    #[inline(always)]
    fn get(&mut self, id: QueueId) -> Option<&mut Queue> {
        self.queues.get_mut(id.index).filter(|queue| queue.serial == id.serial)
    }
}

#[derive(Default)]
struct Queue {
    serial: u64,
    pending: usize,
    ended: VecDeque<usize>,
    /// They all end with the next entry.
    waits: Vec<OperationId>,
}

impl Operations {
    #[inline(never)]
    pub(super) fn end_entry(&mut self, entry: Entry) {
        let Some(queue) = self.completions.get(entry.queue) else { return };
        queue.pending -= 1;
        queue.ended.push_back(entry.index);
        self.news += 1;
        while let Some(wait) = self.completions.get(entry.queue).and_then(|it| it.waits.pop()) {
            self.finish_part(wait);
        }
    }
}

impl Engine {
    pub(crate) fn open_queue(&mut self) -> QueueId {
        let CompletionQueues { queues, made } = &mut self.operations.completions;
        *made += 1;
        QueueId { index: queues.insert(Queue { serial: *made, ..Queue::default() }), serial: *made }
    }

    pub(crate) fn close_queue(&mut self, queue: QueueId) {
        self.operations.completions.queues.remove(queue.index);
    }

    /// Has `entry` end with the operation, or at once if there is none.
    pub(crate) fn enqueue(&mut self, entry: Entry, operation: Option<OperationId>) -> Result<()> {
        let operations = &mut self.operations;
        let earlier = operation.and_then(|id| operations.peek(id)?.entry);
        if earlier.is_some_and(|earlier| operations.completions.get(earlier.queue).is_some()) {
            let text = "the request is in a completion queue already (add it to one only, once)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        operations.completions.get(entry.queue).into_iter().for_each(|queue| queue.pending += 1);
        match operation.and_then(|id| operations.pending(id)) {
            Some(pending) => pending.entry = Some(entry),
            None => operations.end_entry(entry),
        }
        Ok(())
    }

    pub(crate) fn dequeue(&mut self, queue: QueueId) -> Next {
        // A worker's flush ends when its parts are settled.
        if !self.operations.ended.is_empty() {
            self.settle();
        }
        let Some(queue) = self.operations.completions.get(queue) else { return Next::Empty };
        let otherwise = if queue.pending == 0 { Next::Empty } else { Next::Pending };
        queue.ended.pop_front().map_or(otherwise, Next::Ended)
    }

    /// An operation that ends with the queue's next entry. `None` if one has ended already or,
    /// without `even_if_empty`, if none is pending.
    pub(crate) fn await_entry(
        &mut self,
        queue: QueueId,
        even_if_empty: bool,
    ) -> Option<OperationId> {
        let is_idle = |it: &&mut Queue| it.ended.is_empty() && (even_if_empty || it.pending > 0);
        let operations = &mut self.operations;
        let mut waits = take(&mut operations.completions.get(queue).filter(is_idle)?.waits);
        waits.retain(|&wait| operations.pending(wait).is_some());
        let wait = operations.begin(PeerId::NONE, Purpose::Dequeue);
        waits.push(wait);
        operations.completions.get(queue)?.waits = waits;
        Some(wait)
    }
}
