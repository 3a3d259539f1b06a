//! How a rank learns that another is lost, or that a team has failed. Whatever is new to it, it
//! passes on over all its endpoints.

pub(super) mod agreement;
mod audit;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(super) mod notice;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use notice::{Notice, Reason};

use super::connections::Peers;
use super::status::{self, Failure, Status};
use super::tuning::{GRACE, STALL};
use crate::collective::history::History;
use crate::endpoint::Endpoint;
use crate::error::Error;
use crate::worker::Shared;

pub(super) struct Detector {
    peers: Arc<Peers>,
    /// Lost ranks whose teams have not failed yet, with the time when they will.
    in_grace: VecDeque<(Instant, usize, Error)>,
    next_audit: Instant,
}

impl Detector {
    pub fn new(peers: Arc<Peers>) -> Self {
        Self { peers, in_grace: VecDeque::new(), next_audit: Instant::now() + STALL }
    }

    pub fn hear(&mut self, sender: usize, endpoint: &Endpoint<Shared>, notice: Notice) {
        let find = |team| self.peers.table().teams.get(&team).cloned();
        match notice {
            // A rank that was stopped finds all its peers gone when it resumes.
            Notice::Lost { .. } if self.peers.table().lost.contains_key(&sender) => {}
            Notice::Lost { rank, error } => self.lose(rank, error),
            Notice::Failed { team, failure } => {
                find(team).inspect(|status| self.spread(status, failure, Some(sender)));
            }
            Notice::Calls { team, reason, history } => match find(team) {
                Some(status) => self.compare(&status, sender, endpoint, reason, history),
                None if reason == Reason::Stalled && self.peers.table().has_left(team) => {
                    let failure = status::forgotten(history.finished);
                    self.peers.send([endpoint], &Notice::Failed { team, failure });
                }
                None => {}
            },
            Notice::Shrink { team, message } => {
                self.peers.table().agreements.entry(team).or_default().0.hear(sender, message)
            }
        }
    }

    fn compare(
        &self,
        status: &Status,
        sender: usize,
        endpoint: &Endpoint<Shared>,
        reason: Reason,
        history: History,
    ) {
        let Some(rank) = status.rank_of(sender) else { return };
        let failure = match reason {
            Reason::Leaving => Some(status.note_departure(rank, history)),
            _ => status.compare(rank, &history),
        };
        if let Some(failure) = failure {
            self.spread(status, failure, None);
        }
        if matches!(reason, Reason::Stalled | Reason::Unconfirmed) {
            // The sender may have been out of reach when the failure went round.
            if let Some(failure) = status.failure_at(u64::MAX) {
                self.peers.send([endpoint], &Notice::Failed { team: status.id, failure });
            }
            self.peers.send([endpoint], &Notice::calls(status, Reason::Answer));
        }
    }

    /// `source` is the rank that the failure came from, and need not be told.
    fn spread(&self, status: &Status, failure: Failure, source: Option<usize>) {
        if status.record(failure.clone()) {
            let wanted = |rank| Some(rank) != source && status.rank_of(rank).is_some();
            self.peers.flood(&Notice::Failed { team: status.id, failure }, wanted);
        }
    }

    pub fn lose(&mut self, rank: usize, error: Error) {
        let mut table = self.peers.table();
        if let Entry::Vacant(entry) = table.lost.entry(rank) {
            entry.insert(error.clone());
            drop(table);
            self.peers.flood(&Notice::Lost { rank, error: error.clone() }, |other| other != rank);
            self.in_grace.push_back((Instant::now() + GRACE, rank, error));
        }
    }

    /// Does what is due, and says when more will be.
    pub fn run(&mut self, now: Instant) -> Instant {
        while let Some((_, rank, cause)) = self.in_grace.pop_front_if(|(due, ..)| *due <= now) {
            self.peers.table().teams.values().for_each(|status| status.record_loss(rank, &cause));
        }
        if now >= self.next_audit {
            self.next_audit = now + STALL;
            self.audit();
        }
        self.advance_agreements();
        self.in_grace.front().map_or(self.next_audit, |(due, ..)| self.next_audit.min(*due))
    }

    fn advance_agreements(&self) {
        let (mut table, mut notices, mut decided) = (self.peers.table(), Vec::new(), Vec::new());
        let mut agreements = std::mem::take(&mut table.agreements);
        for (&team, (agreement, waiter)) in &mut agreements {
            if table.has_left(team) {
                agreement.withdraw();
            }
            let messages = agreement.advance(|rank, was_dialled| table.is_gone(rank, was_dialled));
            notices.extend(
                messages
                    .into_iter()
                    .map(|(rank, message)| (rank, Notice::Shrink { team, message })),
            );
            decided.extend(waiter.take_if(|_| agreement.lost().is_some()));
        }
        agreements.retain(|team, _| !table.forgotten.contains(team));
        table.agreements = agreements;
        drop(table);
        notices.into_iter().for_each(|(rank, notice)| self.peers.deliver(rank, notice));
        if !decided.is_empty() {
            self.peers.finish(decided, Ok(()));
        }
    }
}
