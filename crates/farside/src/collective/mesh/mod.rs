//! The endpoints among a job's ranks, which all its teams share, and the news that travels on them.
//!
//! A pair of ranks has at most one endpoint, made when either first needs it. A thread, the
//! `steward`, makes and takes the calls and reads the notices, so a rank that computes still answers.

mod audit;
mod dial;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod news;
mod notice;
mod steward;

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use notice::{Notice, Reason};
use steward::{Event, Steward};

use super::bootstrap::Directory;
use super::ledger::{Ledger, Verdict};
use super::tuning::FORMER_TEAMS;
use crate::sys::lock;
use crate::{Context, Endpoint, Error, Listener, Result, Shared, Worker};

/// The tag space of collectives' messages.
pub(super) const DATA_SPACE: u32 = 1;
const NOTICE_SPACE: u32 = 2;

/// Its ranks are the job's, unless a ledger is given. The last clone ends the steward.
#[derive(Clone)]
pub(super) struct Mesh(Arc<Owner>);

struct Owner {
    links: Arc<Links>,
    steward: Option<JoinHandle<()>>,
    events: Sender<Event>,
}

/// What the steward shares with the teams.
struct Links {
    /// Not held while the worker is used, which may run a user's destructor that drops a team.
    table: Mutex<Table>,
    linked: Condvar,
    worker: Worker<Shared>,
}

#[derive(Default)]
struct Table {
    /// A rank that is here with neither an endpoint nor an ending is being called.
    links: HashMap<usize, Link>,
    teams: HashMap<u64, Arc<Ledger>>,
    /// Those among them that this rank has left, oldest first.
    former: VecDeque<u64>,
}

#[derive(Default)]
struct Link {
    /// Kept after it ends, since what came before that can still be received.
    endpoint: Option<Endpoint<Shared>>,
    /// Why it ended, or could not be made.
    ending: Option<Error>,
}

impl Mesh {
    pub fn new(
        worker: Worker<Shared>,
        listener: Listener<Shared>,
        job: u64,
        rank: usize,
        directory: Directory,
    ) -> Result<Self> {
        let links = Arc::new(Links { table: Mutex::default(), linked: Condvar::new(), worker });
        let (events, inbox) = mpsc::channel();
        let steward = Steward::new(links.clone(), listener, (job, rank), directory, events.clone());
        let steward = thread::Builder::new()
            .name("farside-steward".into())
            .spawn(move || steward.run(&inbox));
        let steward = steward.map_err(|cause| Error::system("start a team's thread", cause))?;
        Ok(Self(Arc::new(Owner { links, steward: Some(steward), events })))
    }

    #[inline]
    pub fn worker(&self) -> &Worker<Shared> {
        &self.0.links.worker
    }

    pub fn context(&self) -> &Context {
        self.worker().context()
    }

    /// The endpoint to `rank` if there is one. Otherwise has that rank called, unless it was before.
    pub fn dial(&self, rank: usize) -> Option<Endpoint<Shared>> {
        let mut table = lock(&self.0.links.table);
        let call = || {
            _ = self.0.events.send(Event::Wanted(rank));
            Link::default()
        };
        table.links.entry(rank).or_insert_with(call).endpoint.clone()
    }

    /// Waits for the endpoint to `rank`, for at most `timeout`.
    pub fn await_endpoint(&self, rank: usize, timeout: Duration) -> Option<Endpoint<Shared>> {
        let Links { table, linked, .. } = &*self.0.links;
        let is_missing = |table: &mut Table| table.endpoint(rank).is_none();
        let waited = linked.wait_timeout_while(lock(table), timeout, is_missing);
        waited.unwrap_or_else(PoisonError::into_inner).0.endpoint(rank).cloned()
    }

    /// Calls `rank` if need be, and waits for the outcome.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint<Shared>> {
        self.dial(rank);
        let mut table = lock(&self.0.links.table);
        loop {
            match &table.links[&rank] {
                Link { endpoint: Some(endpoint), .. } => return Ok(endpoint.clone()),
                Link { ending: Some(error), .. } => return Err(error.clone()),
                _ => {
                    table = self.0.links.linked.wait(table).unwrap_or_else(PoisonError::into_inner)
                }
            }
        }
    }

    /// Why nothing more will come from `rank`, if that is known.
    pub fn ending(&self, rank: usize) -> Option<Error> {
        lock(&self.0.links.table).links.get(&rank)?.ending.clone()
    }

    /// Has news of this team taken from now on.
    pub fn enrol(&self, ledger: &Arc<Ledger>) {
        lock(&self.0.links.table).teams.insert(ledger.id, ledger.clone());
    }

    /// Has a rank of the team compare its calls with this one's. False if it must be called first.
    pub fn probe(&self, ledger: &Ledger, rank: usize) -> bool {
        let endpoint = self.dial(ledger.members[rank]);
        self.0.links.send(&endpoint, &Notice::calls(ledger, Reason::Stalled));
        endpoint.is_some()
    }

    /// Tells the team's other ranks that it has failed.
    pub fn announce(&self, ledger: &Ledger, verdict: &Verdict) {
        let notice = Notice::Failed { team: ledger.id, verdict: verdict.clone() };
        self.0.links.spread(&notice, |rank| ledger.rank_of(rank).is_some());
    }

    /// Tells the team's other ranks that this one will finish no more calls.
    pub fn leave(&self, ledger: &Ledger) {
        let notice = Notice::calls(ledger, Reason::Leaving);
        self.0.links.spread(&notice, |rank| ledger.rank_of(rank).is_some());
        let mut table = lock(&self.0.links.table);
        table.former.push_back(ledger.id);
        if table.former.len() > FORMER_TEAMS
            && let Some(oldest) = table.former.pop_front()
        {
            table.teams.remove(&oldest);
        }
    }
}

impl Table {
    fn endpoint(&self, rank: usize) -> Option<&Endpoint<Shared>> {
        self.links.get(&rank)?.endpoint.as_ref()
    }
}

impl Links {
    /// Sends to each linked rank that is `wanted`.
    fn spread(&self, notice: &Notice, wanted: impl Fn(usize) -> bool) {
        let table = lock(&self.table);
        let open =
            table.links.iter().filter(|(rank, link)| link.ending.is_none() && wanted(**rank));
        let endpoints: Vec<_> = open.filter_map(|(_, link)| link.endpoint.clone()).collect();
        drop(table);
        self.send(&endpoints, notice);
    }

    /// The notice leaves at once, since the process may be about to exit.
    fn send<'a>(&self, endpoints: impl IntoIterator<Item = &'a Endpoint<Shared>>, notice: &Notice) {
        let bytes: Arc<[u8]> = notice.encode().into();
        self.worker.gather(|| {
            for endpoint in endpoints {
                drop(endpoint.start_send_in(NOTICE_SPACE, 0, bytes.clone()));
            }
        });
    }

    fn change(&self, rank: usize, change: impl FnOnce(&mut Link)) {
        change(lock(&self.table).links.entry(rank).or_default());
        self.linked.notify_all();
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        _ = self.events.send(Event::Stop);
        // A user's buffer, dropped on that thread, can hold a team's last handle.
        if let Some(steward) =
            self.steward.take().filter(|it| it.thread().id() != thread::current().id())
        {
            _ = steward.join();
        }
    }
}
