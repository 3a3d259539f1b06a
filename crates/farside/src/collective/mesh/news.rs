//! What a rank does with the notices that it hears. Whatever is new to it, it passes on.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::Links;
use super::notice::{Notice, Reason};
use crate::collective::ledger::{self, History, Ledger, Verdict};
use crate::collective::tuning::GRACE;
use crate::sys::lock;
use crate::{Endpoint, Error, Shared};

pub(super) struct News {
    links: Arc<Links>,
    lost: HashSet<usize>,
    /// Lost ranks whose teams have not failed yet, with the time when they will.
    in_grace: VecDeque<(Instant, usize, Error)>,
}

impl News {
    pub fn new(links: Arc<Links>) -> Self {
        Self { links, lost: HashSet::new(), in_grace: VecDeque::new() }
    }

    pub fn hear(&mut self, sender: usize, endpoint: &Endpoint<Shared>, notice: Notice) {
        let find = |team| lock(&self.links.table).teams.get(&team).cloned();
        match notice {
            Notice::Lost { rank, error } => self.lose(rank, error),
            Notice::Failed { team, verdict } => {
                find(team).inspect(|ledger| self.condemn(ledger, verdict, Some(sender)));
            }
            Notice::Calls { team, reason, history } => match find(team) {
                Some(ledger) => self.compare(&ledger, sender, endpoint, reason, history),
                None if reason == Reason::Stalled => {
                    let verdict = ledger::forgotten(history.finished);
                    self.links.send([endpoint], &Notice::Failed { team, verdict });
                }
                None => {}
            },
        }
    }

    fn compare(
        &self,
        ledger: &Ledger,
        sender: usize,
        endpoint: &Endpoint<Shared>,
        reason: Reason,
        history: History,
    ) {
        let Some(rank) = ledger.rank_of(sender) else { return };
        let verdict = match reason {
            Reason::Leaving => Some(ledger.see_off(rank, history)),
            _ => ledger.compare(rank, &history),
        };
        if let Some(verdict) = verdict {
            self.condemn(ledger, verdict, None);
        }
        if matches!(reason, Reason::Stalled | Reason::Unconfirmed) {
            // The sender may have been out of reach when the verdict went round.
            if let Some(verdict) = ledger.verdict_on(u64::MAX) {
                self.links.send([endpoint], &Notice::Failed { team: ledger.id, verdict });
            }
            self.links.send([endpoint], &Notice::calls(ledger, Reason::Answer));
        }
    }

    /// `source` is the rank that the verdict came from, and need not be told.
    pub fn condemn(&self, ledger: &Ledger, verdict: Verdict, source: Option<usize>) {
        if ledger.condemn(verdict.clone()) {
            let wanted = |rank| Some(rank) != source && ledger.rank_of(rank).is_some();
            self.links.spread(&Notice::Failed { team: ledger.id, verdict }, wanted);
        }
    }

    pub fn lose(&mut self, rank: usize, error: Error) {
        if self.lost.insert(rank) {
            self.links.spread(&Notice::Lost { rank, error: error.clone() }, |other| other != rank);
            self.in_grace.push_back((Instant::now() + GRACE, rank, error));
        }
    }

    /// When [`Self::end_grace`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.in_grace.front().map(|(due, ..)| *due)
    }

    /// Fails the teams of the ranks that have been lost for long enough.
    pub fn end_grace(&mut self, now: Instant) {
        while let Some((_, member, cause)) = self.in_grace.pop_front_if(|(due, ..)| *due <= now) {
            for ledger in lock(&self.links.table).teams.values() {
                if let Some(verdict) =
                    ledger.rank_of(member).and_then(|rank| ledger.mourn(rank, &cause))
                {
                    ledger.condemn(verdict);
                }
            }
        }
    }
}
