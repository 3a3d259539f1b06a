//! The task that dials and accepts for a rank, and receives the notices on each endpoint. It runs
//! when one of those has an outcome, and once a second for a look at the rank's teams.
//!
//! When two ranks dial each other at once, the lower one's call is the one that counts.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::Peers;
use super::dial::{self, Dial};
use crate::connect::Incoming;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, contain_panic};
use crate::listener::Listener;
use crate::message::Received;
use crate::protocol::matching::NOTICE_SPACE;
use crate::request::Request;
use crate::sys::lock;
use crate::sys::tasks::Task;
use crate::team::contact::Directory;
use crate::team::failure::Detector;
use crate::team::failure::notice::{self, Notice};
use crate::worker::Shared;

/// A reason to look at something. One that is out of date does no harm.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Event {
    /// A team needs the endpoint to this rank.
    Wanted(usize),
    Dialled(usize),
    Caller,
    Received(usize),
    Agreement,
}

pub(super) struct Inbox {
    events: Mutex<VecDeque<Event>>,
    pub task: Arc<Task>,
}

impl Inbox {
    pub fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self { events: Mutex::default(), task: context.task() })
    }

    pub fn post(&self, event: Event) {
        lock(&self.events).push_back(event);
        self.task.wake_in(Duration::ZERO);
    }

    fn take(&self) -> VecDeque<Event> {
        std::mem::take(&mut lock(&self.events))
    }
}

struct Trigger(Event, Arc<Inbox>);

impl Wake for Trigger {
    fn wake(self: Arc<Self>) {
        self.1.post(self.0);
    }
}

pub(super) struct Manager {
    job: u64,
    directory: Directory,
    caller: Request<Incoming, Shared>,
    listener: Listener<Shared>,
    dials: HashMap<usize, Dial>,
    /// The receive of the next notice, on each endpoint that has not ended.
    receives: HashMap<usize, Receive>,
    /// A request that is asked again must get the same one, or it would wake the first.
    wakers: HashMap<Event, Waker>,
    detector: Detector,
    peers: Arc<Peers>,
}

struct Receive {
    endpoint: Endpoint<Shared>,
    next: Request<Received<Vec<u8>>, Shared>,
}

impl Manager {
    pub fn start(peers: Arc<Peers>, listener: Listener<Shared>, job: u64, directory: Directory) {
        let (caller, detector) = (listener.start_incoming(), Detector::new(peers.clone()));
        let ((dials, receives, wakers), inbox) = (Default::default(), peers.inbox.clone());
        let mut manager =
            Self { job, directory, caller, listener, dials, receives, wakers, detector, peers };
        inbox.task.start(move |_| Some(manager.run().saturating_duration_since(Instant::now())));
        inbox.post(Event::Caller);
    }

    /// Says when it is next due.
    fn run(&mut self) -> Instant {
        for event in self.peers.inbox.take() {
            // A user's waker or destructor may run in there, and its panic must not cost the other events.
            contain_panic(|| match event {
                Event::Wanted(rank) => self.call(rank),
                Event::Dialled(rank) => self.advance_dial(rank),
                Event::Caller => self.answer_callers(),
                Event::Received(rank) => self.receive_from(rank),
                Event::Agreement => {}
            });
        }
        let now = Instant::now();
        let table = self.peers.table();
        let is_due = |(rank, dial): &(&usize, &Dial)| {
            dial.due().is_some_and(|due| due <= now) || table.lost.contains_key(rank)
        };
        let due: Vec<_> = self.dials.iter().filter(is_due).map(|(rank, _)| *rank).collect();
        drop(table);
        due.into_iter().for_each(|rank| self.advance_dial(rank));
        let due = self.detector.run(now);
        self.dials.values().filter_map(Dial::due).fold(due, Instant::min)
    }

    fn waker(&mut self, event: Event) -> Waker {
        let make = || Arc::new(Trigger(event, self.peers.inbox.clone())).into();
        self.wakers.entry(event).or_insert_with(make).clone()
    }

    fn is_connected(&self, rank: usize) -> bool {
        self.peers.table().endpoint(rank).is_some()
    }

    fn call(&mut self, rank: usize) {
        if !self.is_connected(rank) {
            let greeting = dial::greeting(self.job, rank, self.directory.rank());
            self.dials
                .entry(rank)
                .or_insert_with(|| Dial::new(self.directory.addresses(rank), greeting));
        }
    }

    fn advance_dial(&mut self, rank: usize) {
        let (waker, lost) =
            (self.waker(Event::Dialled(rank)), self.peers.table().lost.get(&rank).cloned());
        let Some(dial) = self.dials.get_mut(&rank) else { return };
        match lost.map(Err).or_else(|| dial.advance(&self.peers.worker, &waker)) {
            Some(Ok(endpoint)) => self.add(rank, endpoint),
            Some(Err(error)) => {
                // Only a call that needs the rank fails: it may just have left in good order.
                self.dials.remove(&rank);
                let error = error.context(format_args!("cannot reach rank {rank} of the job"));
                self.peers.settle(rank, Err(error));
            }
            None => {}
        }
    }

    fn answer_callers(&mut self) {
        let waker = self.waker(Event::Caller);
        while let Some(caller) = self.caller.outcome_or_wake(&waker) {
            self.caller = self.listener.start_incoming();
            let Ok(caller) = caller else { return };
            self.answer(caller);
        }
    }

    fn answer(&mut self, caller: Incoming) {
        let me = self.directory.rank();
        let rank = dial::caller(caller.data(), self.job, me);
        let Some(rank) = rank.filter(|rank| *rank < self.directory.size()) else {
            return caller.reject("this is a rank of a job, and not the one that was called");
        };
        let has_crossed = match rank == me {
            true => self.peers.table().loopback.is_some(),
            false => {
                self.is_connected(rank)
                    || rank > me && self.dials.get(&rank).is_some_and(Dial::is_calling)
            }
        };
        if has_crossed {
            return caller.reject("another call joins these two ranks");
        }
        match self.peers.worker.accept(caller) {
            Ok(endpoint) if rank == me => self.peers.table().loopback = Some(endpoint),
            Ok(endpoint) => self.add(rank, endpoint),
            Err(error) => tracing::warn!("cannot take the call of rank {rank}: {error}"),
        }
    }

    fn add(&mut self, rank: usize, endpoint: Endpoint<Shared>) {
        self.dials.remove(&rank);
        endpoint.set_name(format!("rank {rank}"));
        self.peers.settle(rank, Ok(endpoint.clone()));
        // What the rank sends itself comes out at the other end, and must not pile up there.
        let loopback = self.peers.table().loopback.clone();
        let endpoint = loopback.filter(|_| rank == self.directory.rank()).unwrap_or(endpoint);
        let next = endpoint.start_recv_in(NOTICE_SPACE, 0, vec![0; notice::LONGEST]);
        self.receives.insert(rank, Receive { endpoint, next });
        self.receive_from(rank);
    }

    fn receive_from(&mut self, rank: usize) {
        let waker = self.waker(Event::Received(rank));
        while let Some(receive) = self.receives.get_mut(&rank)
            && let Some(outcome) = receive.next.outcome_or_wake(&waker)
        {
            match outcome {
                Ok(Received { buffer, envelope }) => {
                    let notice = Notice::decode(&buffer[..envelope.len]);
                    receive.next = receive.endpoint.start_recv_in(NOTICE_SPACE, 0, buffer);
                    if let Some(notice) = notice.filter(|_| rank != self.directory.rank()) {
                        self.detector.hear(rank, &receive.endpoint, notice);
                    }
                }
                Err(failed) => self.end(rank, failed.error),
            }
        }
    }

    fn end(&mut self, rank: usize, error: Error) {
        self.receives.remove(&rank);
        self.peers.settle(rank, Err(error.clone()));
        if error.kind() != ErrorKind::Closed {
            self.detector.lose(rank, error);
        }
    }
}
