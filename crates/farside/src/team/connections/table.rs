//! What a job's teams share with the manager of its connections.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::manager::{Event, Inbox};
use crate::endpoint::Endpoint;
use crate::engine::operations::OperationId;
use crate::error::{Error, Result};
use crate::protocol::matching::NOTICE_SPACE;
use crate::sys::lock;
use crate::team::failure::agreement::Agreement;
use crate::team::failure::notice::Notice;
use crate::team::status::Status;
use crate::team::tuning::FORMER_TEAMS;
use crate::worker::{Shared, Worker};

pub(in crate::team) struct Peers {
    /// Not held while the worker is used, which may run a user's destructor that drops a team.
    table: Mutex<Table>,
    pub(super) inbox: Arc<Inbox>,
    pub(super) worker: Worker<Shared>,
}

#[derive(Default)]
pub(in crate::team) struct Table {
    /// A rank that is here with neither an endpoint nor an ending is being dialled.
    pub(super) peers: HashMap<usize, Peer>,
    /// The accepting end of the rank's connection to itself.
    pub(super) loopback: Option<Endpoint<Shared>>,
    /// The ranks that have died or fallen silent, as this rank has seen or heard.
    pub lost: HashMap<usize, Error>,
    pub teams: HashMap<u64, Arc<Status>>,
    /// Those among them that this rank has left, oldest first.
    former: VecDeque<u64>,
    /// The teams that it left before those.
    pub forgotten: HashSet<u64>,
    /// By team, with the operation that waits for the outcome.
    pub agreements: HashMap<u64, (Agreement, Option<OperationId>)>,
}

#[derive(Default)]
pub(super) struct Peer {
    /// Kept after it ends, since what came before that can still be received.
    pub endpoint: Option<Endpoint<Shared>>,
    /// Why and when it ended, or could not be made.
    pub ending: Option<(Error, Instant)>,
    /// What ends with the dialling, and what is sent then.
    pub waiters: Vec<OperationId>,
    pub unsent: Vec<Notice>,
}

impl Table {
    pub fn endpoint(&self, rank: usize) -> Option<&Endpoint<Shared>> {
        self.peers.get(&rank)?.endpoint.as_ref()
    }

    /// Whether `rank` is lost, or its endpoint has ended. With `was_dialled`, a failure to reach it counts too.
    pub fn is_gone(&self, rank: usize, was_dialled: bool) -> bool {
        let has_ended =
            |peer: &Peer| peer.ending.is_some() && (was_dialled || peer.endpoint.is_some());
        self.lost.contains_key(&rank) || self.peers.get(&rank).is_some_and(has_ended)
    }

    pub fn has_left(&self, team: u64) -> bool {
        self.former.contains(&team) || self.forgotten.contains(&team)
    }

    /// True if other ranks have begun to agree on the team's lost ranks.
    pub(super) fn leave(&mut self, team: u64) -> bool {
        self.former.push_back(team);
        if self.former.len() > FORMER_TEAMS
            && let Some(oldest) = self.former.pop_front()
        {
            self.teams.remove(&oldest);
            self.agreements.remove(&oldest);
            self.forgotten.insert(oldest);
        }
        self.agreements.contains_key(&team)
    }
}

impl Peers {
    pub(super) fn new(worker: Worker<Shared>, inbox: Arc<Inbox>) -> Self {
        Self { table: Mutex::default(), inbox, worker }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// The endpoint to `rank` if there is one. Otherwise has that rank dialled, again if that has failed.
    pub(super) fn dial(&self, table: &mut Table, rank: usize) -> Option<Endpoint<Shared>> {
        let is_new = !table.peers.contains_key(&rank);
        let peer = table.peers.entry(rank).or_default();
        if peer.endpoint.is_none() && (peer.ending.take().is_some() || is_new) {
            self.inbox.post(Event::Wanted(rank));
        }
        peer.endpoint.clone()
    }

    /// Sends to each connected rank that is `wanted`.
    pub fn flood(&self, notice: &Notice, wanted: impl Fn(usize) -> bool) {
        let table = self.table();
        let open =
            table.peers.iter().filter(|(rank, peer)| peer.ending.is_none() && wanted(**rank));
        let endpoints: Vec<_> = open.filter_map(|(_, peer)| peer.endpoint.clone()).collect();
        drop(table);
        self.send(&endpoints, notice);
    }

    /// Sends to `rank`, once it is connected.
    pub fn deliver(&self, rank: usize, notice: Notice) {
        let mut table = self.table();
        match self.dial(&mut table, rank) {
            None => table.peers.entry(rank).or_default().unsent.push(notice),
            endpoint => {
                drop(table);
                self.send(&endpoint, &notice);
            }
        }
    }

    /// The notice leaves at once, since the process may be about to exit.
    pub fn send<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint<Shared>>,
        notice: &Notice,
    ) {
        let bytes: Arc<[u8]> = notice.encode().into();
        self.worker.gather(|| {
            for endpoint in endpoints {
                drop(endpoint.start_send_in(NOTICE_SPACE, 0, bytes.clone()));
            }
        });
    }

    pub fn finish(&self, operations: impl IntoIterator<Item = OperationId>, outcome: Result<()>) {
        if let Ok(mut engine) = self.worker.0.enter() {
            operations
                .into_iter()
                .for_each(|operation| engine.end_external(operation, outcome.clone()));
        }
    }

    /// Records the endpoint to `rank`, or why there is none any more, and ends the waits for it.
    pub(super) fn settle(&self, rank: usize, outcome: Result<Endpoint<Shared>>) {
        let mut table = self.table();
        let peer = table.peers.entry(rank).or_default();
        match outcome.clone() {
            Ok(endpoint) => (peer.endpoint, peer.ending) = (Some(endpoint), None),
            Err(error) => peer.ending = Some((error, Instant::now())),
        }
        let (waiters, unsent) =
            (std::mem::take(&mut peer.waiters), std::mem::take(&mut peer.unsent));
        drop(table);
        unsent.iter().for_each(|notice| self.send(&outcome, notice));
        self.finish(waiters, outcome.map(drop));
    }
}
