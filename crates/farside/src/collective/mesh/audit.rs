//! Finds disagreements that make no rank wait, as when each takes itself for a broadcast's root.
//!
//! Each second, a rank whose latest call has a root compares its calls with those of its parent in
//! the team's tree. If any ranks differ, so does some such pair.

use std::time::Instant;

use super::Links;
use super::news::News;
use super::notice::{Notice, Reason};
use crate::collective::tuning::STALL;
use crate::sys::lock;

pub(super) struct Audit {
    pub due: Instant,
}

impl Audit {
    pub fn new() -> Self {
        Self { due: Instant::now() + STALL }
    }

    pub fn run(&mut self, links: &Links, news: &News, now: Instant) {
        if now < self.due {
            return;
        }
        self.due = now + STALL;
        let teams: Vec<_> = lock(&links.table).teams.values().cloned().collect();
        for ledger in teams {
            let Some(parent) = ledger.parent.filter(|_| ledger.is_unconfirmed()) else { continue };
            match ledger.last_calls_of(parent) {
                Some(history) => {
                    if let Some(verdict) = ledger.compare(parent, &history) {
                        news.condemn(&ledger, verdict, None);
                    }
                }
                None => {
                    let endpoint = lock(&links.table).endpoint(ledger.members[parent]).cloned();
                    links.send(&endpoint, &Notice::calls(&ledger, Reason::Unconfirmed));
                }
            }
        }
    }
}
