//! The endpoints among a job's ranks, which all its teams share, and the notices that travel on them.
//!
//! A pair of ranks has at most one endpoint, made when either first needs it. A task of the service
//! thread, the `manager`, dials, accepts and reads the notices, so a rank that computes still answers.

pub(super) mod dial;
mod manager;
mod table;

use std::sync::Arc;
use std::time::Instant;

use manager::{Event, Inbox, Manager};
pub(super) use table::Peers;

use super::contact::Directory;
use super::failure::notice::{Notice, Reason};
use super::status::{Failure, Status};
use crate::collective::group::Connecting;
use crate::endpoint::Endpoint;
use crate::engine::operations::OperationId;
use crate::error::{Error, Result};
use crate::listener::Listener;
use crate::request::Request;
use crate::worker::{Shared, Worker};

/// Its ranks are the job's, unless a status is given. The last clone ends the manager.
#[derive(Clone)]
pub(super) struct Connections(Arc<Owner>);

struct Owner(Arc<Peers>);

impl Connections {
    pub fn new(
        worker: Worker<Shared>,
        listener: Listener<Shared>,
        job: u64,
        directory: Directory,
    ) -> Self {
        let inbox = Inbox::new(worker.context());
        let peers = Arc::new(Peers::new(worker, inbox));
        Manager::start(peers.clone(), listener, job, directory);
        Self(Arc::new(Owner(peers)))
    }

    fn peers(&self) -> &Peers {
        &self.0.0
    }

    #[inline]
    pub fn worker(&self) -> &Worker<Shared> {
        &self.peers().worker
    }

    /// The endpoint to `rank` if there is one. Otherwise has that rank dialled.
    pub fn dial(&self, rank: usize) -> Option<Endpoint<Shared>> {
        self.peers().dial(&mut self.peers().table(), rank)
    }

    pub fn connect(&self, rank: usize) -> Result<Connecting> {
        let peers = self.peers();
        if let Some(endpoint) = peers.table().endpoint(rank) {
            return Ok(Connecting::Done(endpoint.clone()));
        }
        let operation = self.worker().0.enter()?.begin_external();
        let mut table = peers.table();
        if peers.dial(&mut table, rank).is_none() {
            table.peers.entry(rank).or_default().waiters.push(operation);
        } else {
            drop(table);
            peers.finish([operation], Ok(()));
        }
        Ok(Connecting::Awaits(operation))
    }

    /// Dials `rank` if need be, and waits for the outcome.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint<Shared>> {
        self.endpoint_by(rank, Request::wait)
    }

    /// Where what the rank sends itself comes out, once it is connected to itself.
    pub fn loopback(&self) -> Option<Endpoint<Shared>> {
        self.peers().table().loopback.clone()
    }

    /// As [`Self::endpoint`], with the caller's own way to wait.
    pub fn endpoint_by(
        &self,
        rank: usize,
        mut wait: impl FnMut(Request<(), Shared>) -> Result<()>,
    ) -> Result<Endpoint<Shared>> {
        loop {
            match self.connect(rank)? {
                Connecting::Done(endpoint) => return Ok(endpoint),
                Connecting::Awaits(operation) => wait(self.request(operation))?,
            }
        }
    }

    fn request(&self, operation: OperationId) -> Request<(), Shared> {
        Request::start(&self.worker().0, (), |_, ()| Ok(Some(operation)))
    }

    /// Why nothing more will come from `rank`: its endpoint has ended, or dialling it has failed since `start`.
    pub fn ending(&self, rank: usize, start: Instant) -> Option<Error> {
        let table = self.peers().table();
        let peer = table.peers.get(&rank)?;
        let (error, when) = peer.ending.as_ref()?;
        (peer.endpoint.is_some() || *when >= start).then(|| error.clone())
    }

    /// Has news of this team taken from now on.
    pub fn enrol(&self, status: &Arc<Status>) {
        let mut table = self.peers().table();
        table.teams.insert(status.id, status.clone());
        table.lost.iter().for_each(|(rank, cause)| status.record_loss(*rank, cause));
    }

    /// Has a rank of the team compare its calls with this one's. False if it must be dialled first.
    pub fn probe(&self, status: &Status, rank: usize) -> bool {
        let endpoint = self.dial(status.members[rank]);
        self.peers().send(&endpoint, &Notice::calls(status, Reason::Stalled));
        endpoint.is_some()
    }

    /// Tells the team's other ranks that it has failed.
    pub fn announce(&self, status: &Status, failure: &Failure) {
        let notice = Notice::Failed { team: status.id, failure: failure.clone() };
        self.peers().flood(&notice, |rank| status.rank_of(rank).is_some());
    }

    /// Agrees with the team's other survivors on which of its ranks are lost.
    pub fn agree(&self, status: &Status) -> Result<Vec<usize>> {
        let peers = self.peers();
        let operation = self.worker().0.enter()?.begin_external();
        let mut table = peers.table();
        let (agreement, waiter) = table.agreements.entry(status.id).or_default();
        agreement.begin(status.members[status.rank], status.members.clone());
        *waiter = Some(operation);
        drop(table);
        peers.inbox.post(Event::Agreement);
        self.request(operation).wait()?;
        let table = peers.table();
        Ok(table
            .agreements
            .get(&status.id)
            .and_then(|(agreement, _)| agreement.lost())
            .unwrap_or_default())
    }

    /// Tells the team's other ranks that this one will finish no more calls.
    pub fn leave(&self, status: &Status) {
        let peers = self.peers();
        peers.flood(&Notice::calls(status, Reason::Leaving), |rank| status.rank_of(rank).is_some());
        if peers.table().leave(status.id) {
            peers.inbox.post(Event::Agreement);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.inbox.task.stop();
    }
}
