//! Waiting for words in local regions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::operations::{OperationId, Purpose};
use super::peer::PeerId;
use crate::memory::backing::{Memory, Sleeper};
use crate::{Result, Until};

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
        if peer != PeerId::NONE && !is_met && self.peers[peer.index()].is_down() {
            self.peers[peer.index()].check()?;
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
        self.disarm();
        self.check_watches();
        Ok(operation)
    }

    pub(super) fn check_watches(&mut self) {
        self.watches.list.retain(|watch| {
            let Some(operation) = self.operations.pending(watch.operation) else { return false };
            let Some(word) =
                watch.memory.load(watch.offset).filter(|&word| watch.until.holds(word))
            else {
                return true;
            };
            (operation.value, self.busy) = (word, true);
            self.operations.finish_part(watch.operation);
            false
        });
    }

    /// Asks to be woken by signals. False if a wait has ended meanwhile.
    ///
    /// A peer looks for sleepers without a fence after its signal, so it can miss one that is just
    /// lying down. The first pause bounds what that costs.
    pub(super) fn arm_watches(&mut self) -> bool {
        if self.watches.is_empty() {
            return true;
        }
        for watch in &mut self.watches.list {
            watch
                .sleeper
                .get_or_insert_with(|| Sleeper::new(watch.memory.clone(), self.mailbox.clone()));
        }
        let (news, pause) = (self.operations.news, self.watches.pause);
        self.check_watches();
        self.watches.pause = (pause * 2).min(PAUSES.1);
        self.wake_at(Instant::now() + pause);
        self.operations.news == news
    }
}
