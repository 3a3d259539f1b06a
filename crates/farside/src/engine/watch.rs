//! Waiting for words in local regions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::mailbox::Mailbox;
use super::operations::{OperationId, Operations, Purpose};
use super::peer::PeerId;
use crate::error::Result;
use crate::memory::atomic::Until;
use crate::memory::backing::{Memory, Sleeper};
use crate::transport::io::Io;

/// Only a signal wakes a sleeper. For other writes, it looks again after pauses that grow between these.
const PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(20));

struct Watch {
    operation: OperationId,
    memory: Arc<Memory>,
    offset: usize,
    until: Until,
    sleeper: Option<Sleeper>,
}

#[derive(Default)]
pub(super) struct Watches {
    list: Vec<Watch>,
    pause: Duration,
}

impl Watches {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Ends the waits whose words are as wanted. True if there was one.
    pub(super) fn check(&mut self, operations: &mut Operations) -> bool {
        let news = operations.news;
        self.list.retain(|watch| {
            let Some(operation) = operations.pending(watch.operation) else { return false };
            let Some(word) =
                watch.memory.load(watch.offset).filter(|&word| watch.until.holds(word))
            else {
                return true;
            };
            operation.value = word;
            operations.finish_part(watch.operation);
            false
        });
        operations.news != news
    }

    /// Asks to be woken by signals. False if a wait has ended meanwhile.
    ///
    /// A peer looks for sleepers without a fence after its signal, so it can miss one that is just
    /// going to sleep. The first pause bounds what that costs.
    pub(super) fn arm(
        &mut self,
        worker: &Arc<Mailbox>,
        operations: &mut Operations,
        io: &mut Io,
    ) -> bool {
        if self.is_empty() {
            return true;
        }
        for watch in &mut self.list {
            watch.sleeper.get_or_insert_with(|| Sleeper::new(watch.memory.clone(), worker.clone()));
        }
        io.wake_at(Instant::now() + self.pause);
        self.pause = (self.pause * 2).min(PAUSES.1);
        !self.check(operations)
    }
}

impl Engine {
    /// Waits for an aligned word. The wait fails with `peer`, if one is given.
    pub(crate) fn watch(
        &mut self,
        peer: PeerId,
        memory: &Arc<Memory>,
        offset: usize,
        until: Until,
    ) -> Result<OperationId> {
        let is_met = memory.load(offset).is_some_and(|word| until.holds(word));
        if peer != PeerId::NONE && !is_met && self.peers[peer].is_down() {
            self.peers[peer].check()?;
        }
        let operation = self.operations.begin(peer, Purpose::Waiting);
        self.watches.list.push(Watch {
            operation,
            memory: memory.clone(),
            offset,
            until,
            sleeper: None,
        });
        self.watches.pause = PAUSES.0;
        self.peers.io.disarm();
        self.is_busy |= self.watches.check(&mut self.operations);
        Ok(operation)
    }
}
