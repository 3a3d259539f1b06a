//! Finds disagreements that make no rank wait, as when each takes itself for a broadcast's root.
//!
//! A rank whose last call had a root, and that has rested since, shows its calls to its parent in
//! the team's tree. If any ranks differ, so does some such pair.

use std::collections::HashMap;
use std::time::Instant;

use super::Links;
use super::notice::{Notice, Reason};
use crate::collective::tuning::STALL;
use crate::sys::lock;

pub(super) struct Audit {
    pub due: Instant,
    /// For each team, how many calls it had finished at the last look.
    seen: HashMap<u64, u64>,
}

impl Audit {
    pub fn new() -> Self {
        Self { due: Instant::now() + STALL, seen: HashMap::new() }
    }

    pub fn run(&mut self, links: &Links, now: Instant) {
        if now < self.due {
            return;
        }
        self.due = now + STALL;
        let table = lock(&links.table);
        self.seen.retain(|team, _| table.teams.contains_key(team));
        let mut questions = Vec::new();
        for ledger in table.teams.values() {
            let finished = ledger.finished();
            if self.seen.insert(ledger.id, finished) == Some(finished)
                && let Some(parent) = ledger.parent
                && ledger.rests_unconfirmed(parent)
            {
                let endpoint = table.endpoint(ledger.members[parent]).cloned();
                questions.push((endpoint, Notice::calls(ledger, Reason::Stalled)));
            }
        }
        drop(table);
        questions.iter().for_each(|(endpoint, notice)| links.send(endpoint, notice));
    }
}
