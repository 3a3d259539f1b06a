//! The engine's side of completion queues: which of their entries have ended.

use std::collections::VecDeque;

use slab::Slab;

use super::Engine;
use super::operations::{OperationId, Purpose};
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

impl Engine {
    pub(crate) fn open_queue(&mut self) -> QueueId {
        self.completions.made += 1;
        let serial = self.completions.made;
        QueueId {
            index: self.completions.queues.insert(Queue { serial, ..Queue::default() }),
            serial,
        }
    }

    pub(crate) fn close_queue(&mut self, queue: QueueId) {
        self.completions.queues.remove(queue.index);
    }

    /// Has `entry` end with the operation, or at once if there is none.
    pub(crate) fn enqueue(&mut self, entry: Entry, operation: Option<OperationId>) -> Result<()> {
        let queues = &mut self.completions;
        let pending = operation.and_then(|id| self.operations.pending(id)).map(|it| it.extra());
        let earlier = pending.as_ref().and_then(|extra| extra.listeners.entry);
        if earlier.is_some_and(|earlier| queues.get(earlier.queue).is_some()) {
            let text = "the request is in a completion queue already (add it to one only, once)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        queues.get(entry.queue).into_iter().for_each(|queue| queue.pending += 1);
        match pending {
            Some(extra) => extra.listeners.entry = Some(entry),
            None => self.end_entry(entry),
        }
        Ok(())
    }

    pub(super) fn end_entry(&mut self, entry: Entry) {
        let Some(queue) = self.completions.get(entry.queue) else { return };
        queue.pending -= 1;
        queue.ended.push_back(entry.index);
        queue.waits.drain(..).for_each(|wait| self.operations.finish_part(wait));
        self.operations.news += 1;
    }

    pub(crate) fn dequeue(&mut self, queue: QueueId) -> Next {
        self.settle();
        let Some(queue) = self.completions.get(queue) else { return Next::Empty };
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
        let queue = self.completions.get(queue).filter(is_idle)?;
        queue.waits.retain(|&wait| self.operations.pending(wait).is_some());
        let wait = self.operations.begin(PeerId::NONE, Purpose::Dequeue);
        queue.waits.push(wait);
        Some(wait)
    }
}
