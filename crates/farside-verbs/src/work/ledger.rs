//! Holds the buffers of work in flight.
//!
//! A buffer leaves only when the device has reported its token, which is never used twice, or
//! when its queue pair has been destroyed. If a ledger is dropped with buffers in it, each is
//! deregistered before it is freed, so the device cannot reach freed memory either.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::queue_pair::Inner;
use crate::raw::WorkCompletion;
use crate::{Buffer, Completion, CompletionQueue, Operation, Result};

/// One posted request.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) range: Range<usize>,
    pub(super) buffer: Buffer,
    /// Which queue of a queue pair it occupies; `None` in a shared receive queue.
    pub(super) slot: Option<Slots>,
}

/// Counts the requests in one queue: each holds a clone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Slots(Arc<()>);

impl Slots {
    pub(super) fn taken(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// Posted requests by token. The lock is held across a post, so that no completion comes before its entry.
#[derive(Debug, Default)]
pub(crate) struct Posted(Mutex<BTreeMap<u64, Entry>>);

impl Posted {
    pub(super) fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The first of `count` consecutive tokens that no other request in this process has.
pub(super) fn tokens(count: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(count as u64, Ordering::Relaxed)
}

/// The safe side of a completion queue.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(super) posted: Posted,
    /// Locked before any `Posted`.
    polled: Mutex<Polled>,
}

#[derive(Debug, Default)]
struct Polled {
    ready: VecDeque<Completion>,
    /// The shared receive queues whose work may complete here.
    shared: Vec<Weak<Posted>>,
}

impl Ledger {
    fn polled(&self) -> MutexGuard<'_, Polled> {
        self.polled.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn attach(&self, posted: &Arc<Posted>) {
        let (shared, new) = (&mut self.polled().shared, Arc::downgrade(posted));
        shared.retain(|old| old.strong_count() > 0 && !old.ptr_eq(&new));
        shared.push(new);
    }

    pub(super) fn next(&self, queue: &CompletionQueue) -> Result<Option<Completion>> {
        let mut polled = self.polled();
        while polled.ready.is_empty() && self.fetch(queue, &mut polled)? {}
        Ok(polled.ready.pop_front())
    }

    /// Moves a batch from the device to `ready`, and says whether there was one.
    fn fetch(&self, queue: &CompletionQueue, polled: &mut Polled) -> Result<bool> {
        let mut batch = [WorkCompletion::default(); 16];
        let count = queue.poll_raw(&mut batch)?;
        for raw in &batch[..count] {
            let own = self.posted.lock().remove(&raw.id());
            let mut shared = polled.shared.iter().filter_map(Weak::upgrade);
            let entry = own.or_else(|| shared.find_map(|posted| posted.lock().remove(&raw.id())));
            polled.ready.extend(entry.map(|entry| Completion::new(entry, *raw)));
        }
        Ok(count > 0)
    }
}

/// What destroying a queue pair does about its buffers.
impl Inner {
    pub(crate) fn owns_buffers(&self) -> bool {
        self.send_slots.taken() + self.receive_slots.taken() > 0
            || self.shared.as_ref().is_some_and(|shared| !shared.posted().lock().is_empty())
    }

    pub(crate) fn collect_completions(&self) {
        for queue in [&self.send_queue, &self.receive_queue] {
            let mut polled = queue.ledger().polled();
            while let Ok(true) = queue.ledger().fetch(queue, &mut polled) {}
        }
    }

    /// Only once the queue pair is gone from the device.
    pub(crate) fn flush_remaining(&self, number: u32) {
        for (queue, slots) in
            [(&self.send_queue, &self.send_slots), (&self.receive_queue, &self.receive_slots)]
        {
            let mut polled = queue.ledger().polled();
            let mut posted = queue.ledger().posted.lock();
            let ours = |_: &u64, entry: &mut Entry| {
                entry.slot.as_ref().is_some_and(|slot| Arc::ptr_eq(&slot.0, &slots.0))
            };
            for (_, entry) in posted.extract_if(.., ours) {
                polled.ready.push_back(Completion::new(entry, WorkCompletion::flushed(number)));
            }
        }
    }
}
