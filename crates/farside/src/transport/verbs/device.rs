//! What a worker's queue pairs on one adapter share: completion queues, buffers and memory windows.
//!
//! Each queue pair has a small share of its own, so none can starve another. It borrows more while it
//! is busy, and never more than half of what is left.

use std::sync::Arc;

use farside_verbs::raw::Window;
use farside_verbs::{Access, CompletionChannel, CompletionQueue, RemoteAddress};

use super::buffers::{BUFFER, Buffer, Pool};
use crate::error::{Error, Result};
use crate::memory::registry::RegisteredPages;
use crate::protocol::receive_credit::LEAST_WINDOW;
use crate::route::{Adapter, QueueSizes, from_verbs};

/// The send requests that a queue pair may always have outstanding.
pub(super) const LEAST_SENDS: u32 = 12;

pub(super) struct Device {
    pub(super) queues: Vec<Queue>,
    pub(super) channel: CompletionChannel,
    /// Windows that are not bound.
    pub(super) windows: Vec<Window>,
    pub(super) pool: Pool,
    /// How many more buffers may be borrowed.
    spare_buffers: usize,
    /// A word that peers read to learn that their writes have landed, and where such reads of ours land.
    probe: RegisteredPages,
    pub(super) adapter: Arc<Adapter>,
    pub(super) sizes: QueueSizes,
    pub(super) failure: Option<Error>,
}

/// A completion queue. After a failure every request takes an entry, so each must have one set aside.
pub(super) struct Queue {
    pub(super) completions: CompletionQueue,
    /// How many more queue pairs it can take.
    vacancies: u32,
    /// Entries that may be borrowed.
    pub(super) spare: u32,
    pub(super) is_armed: bool,
}

impl Device {
    pub(super) fn new(adapter: &Arc<Adapter>) -> Result<Self> {
        let probe = RegisteredPages::new(adapter, 8, Access::REMOTE_READ | Access::LOCAL_WRITE)?;
        let sizes = adapter.sizes();
        Ok(Self {
            queues: Vec::new(),
            channel: adapter.device.completion_channel().map_err(from_verbs)?,
            windows: Vec::new(),
            pool: Pool::default(),
            spare_buffers: sizes.buffer_bytes / BUFFER,
            probe,
            adapter: adapter.clone(),
            sizes,
            failure: None,
        })
    }

    /// The probe's word, and its local key.
    pub(super) fn probe(&self) -> (RemoteAddress, u32) {
        (self.probe.remote_address(), self.probe.local_key())
    }

    /// Takes a place for a queue pair, and returns which completion queue has it.
    pub(super) fn join(&mut self) -> Result<usize> {
        let found = self.queues.iter().position(|queue| queue.vacancies > 0);
        if found.is_none() {
            let share = LEAST_SENDS + LEAST_WINDOW;
            let entries = self.sizes.completions.max(2 * share);
            let completions = self.channel.completion_queue(entries).map_err(from_verbs)?;
            let (vacancies, spare) = (entries / 2 / share, entries / 2);
            self.queues.push(Queue { completions, vacancies, spare, is_armed: false });
        }
        let queue = found.unwrap_or(self.queues.len() - 1);
        self.queues[queue].vacancies -= 1;
        Ok(queue)
    }

    pub(super) fn leave(&mut self, queue: usize) {
        self.queues[queue].vacancies += 1;
    }

    /// Up to `wanted` entries of a completion queue.
    pub(super) fn borrow_entries(&mut self, queue: usize, wanted: u32) -> u32 {
        let spare = &mut self.queues[queue].spare;
        let count = wanted.min(*spare / 2);
        *spare -= count;
        count
    }

    /// Up to `wanted` buffers.
    pub(super) fn borrow_buffers(&mut self, wanted: usize) -> Vec<Buffer> {
        let count = wanted.min(self.spare_buffers / 2);
        let taken = self.pool.take(&self.adapter, count);
        // After a failure, ask for less.
        self.spare_buffers -= count;
        taken.unwrap_or_default()
    }

    pub(super) fn return_buffers(&mut self, buffers: impl ExactSizeIterator<Item = Buffer>) {
        self.spare_buffers += buffers.len();
        self.pool.give_back(buffers);
    }
}
