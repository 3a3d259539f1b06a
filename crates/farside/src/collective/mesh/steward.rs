//! The thread that makes and takes a rank's calls, and listens on each link. It sleeps otherwise,
//! but for a look at its teams each second.
//!
//! When two ranks call each other at once, the lower one's call is the one that counts.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::task::{Wake, Waker};
use std::time::Instant;

use super::audit::Audit;
use super::dial::{CROSSED, Dial};
use super::news::News;
use super::notice::{self, Notice};
use super::{Links, NOTICE_SPACE};
use crate::collective::bootstrap::Directory;
use crate::collective::wire::{Reader, Writer};
use crate::sys::lock;
use crate::{Endpoint, ErrorKind, Incoming, Listener, Received, Request, Shared};

/// A reason to look at something. One that is out of date does no harm.
#[derive(Clone, Copy)]
pub(super) enum Event {
    /// A team needs the link to this rank.
    Wanted(usize),
    Dialled(usize),
    Caller,
    Heard(usize),
    Stop,
}

struct Messenger(Event, Sender<Event>);

impl Wake for Messenger {
    fn wake(self: Arc<Self>) {
        _ = self.1.send(self.0);
    }
}

pub(super) struct Steward {
    job: u64,
    rank: usize,
    directory: Directory,
    events: Sender<Event>,
    caller: Request<Incoming, Shared>,
    listener: Listener<Shared>,
    dials: HashMap<usize, Dial>,
    /// The receive of the next notice, on each link that has not ended.
    ears: HashMap<usize, Ear>,
    /// The far end of the rank's link to itself.
    mirror: Option<Endpoint<Shared>>,
    news: News,
    audit: Audit,
    links: Arc<Links>,
}

struct Ear {
    endpoint: Endpoint<Shared>,
    next: Request<Received<Vec<u8>>, Shared>,
}

impl Steward {
    pub fn new(
        links: Arc<Links>,
        listener: Listener<Shared>,
        (job, rank): (u64, usize),
        directory: Directory,
        events: Sender<Event>,
    ) -> Self {
        let (caller, news) = (listener.start_incoming(), News::new(links.clone()));
        let (dials, ears, mirror) = Default::default();
        Self {
            job,
            rank,
            directory,
            events,
            caller,
            listener,
            dials,
            ears,
            mirror,
            news,
            audit: Audit::new(),
            links,
        }
    }

    pub fn run(mut self, inbox: &Receiver<Event>) {
        let mut event = Some(Event::Caller);
        while !matches!(event, Some(Event::Stop)) {
            // Using the worker can run a user's waker or destructor, whose panic must not end the thread.
            _ = catch_unwind(AssertUnwindSafe(|| self.attend(event)));
            let due = self.dials.values().filter_map(Dial::due).chain(self.news.due());
            let due = due.fold(self.audit.due, Instant::min);
            event = inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok();
        }
    }

    fn attend(&mut self, event: Option<Event>) {
        match event {
            Some(Event::Wanted(rank)) => self.call(rank),
            Some(Event::Dialled(rank)) => self.advance_dial(rank),
            Some(Event::Caller) => self.answer_callers(),
            Some(Event::Heard(rank)) => self.listen_to(rank),
            Some(Event::Stop) | None => {}
        }
        let now = Instant::now();
        let is_due = |dial: &Dial| dial.due().is_some_and(|due| due <= now);
        let due: Vec<_> =
            self.dials.iter().filter(|(_, dial)| is_due(dial)).map(|(rank, _)| *rank).collect();
        due.into_iter().for_each(|rank| self.advance_dial(rank));
        self.news.end_grace(now);
        self.audit.run(&self.links, &self.news, now);
    }

    fn waker(&self, event: Event) -> Waker {
        Arc::new(Messenger(event, self.events.clone())).into()
    }

    fn is_linked(&self, rank: usize) -> bool {
        lock(&self.links.table).endpoint(rank).is_some()
    }

    fn call(&mut self, rank: usize) {
        if !self.is_linked(rank) {
            let greeting =
                Writer::default().number(self.job).number(rank as u64).number(self.rank as u64);
            self.dials.insert(rank, Dial::new(self.directory.addresses(rank), greeting.0));
        }
    }

    fn advance_dial(&mut self, rank: usize) {
        let waker = self.waker(Event::Dialled(rank));
        match self.dials.get_mut(&rank).and_then(|dial| dial.advance(&self.links.worker, &waker)) {
            Some(Ok(endpoint)) => self.link(rank, endpoint),
            Some(Err(error)) => {
                // Only a call that needs the rank fails: it may just have left in good order.
                self.dials.remove(&rank);
                let error = error.context(format_args!("cannot reach rank {rank} of the job"));
                self.links.change(rank, |link| link.ending = Some(error));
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
        let mut greeting = Reader(caller.data());
        let is_for_us = greeting.number() == Some(self.job) && greeting.index() == Some(self.rank);
        let Some(rank) = greeting.index().filter(|rank| is_for_us && *rank < self.directory.size())
        else {
            return caller.reject("this is a rank of a job, and not the one that was called");
        };
        let has_crossed = match rank == self.rank {
            true => self.mirror.is_some(),
            false => self.is_linked(rank) || rank > self.rank && self.dials.contains_key(&rank),
        };
        if has_crossed {
            return caller.reject(CROSSED);
        }
        match self.links.worker.accept(caller) {
            Ok(endpoint) if rank == self.rank => self.mirror = Some(endpoint),
            Ok(endpoint) => self.link(rank, endpoint),
            Err(error) => tracing::warn!("cannot take the call of rank {rank}: {error}"),
        }
    }

    fn link(&mut self, rank: usize, endpoint: Endpoint<Shared>) {
        self.dials.remove(&rank);
        endpoint.set_name(format!("rank {rank}"));
        self.links
            .change(rank, |link| (link.endpoint, link.ending) = (Some(endpoint.clone()), None));
        match &self.mirror {
            // What the rank sends itself comes out at the mirror, and must not pile up there.
            Some(mirror) if rank == self.rank => self.ears.insert(rank, Ear::new(mirror.clone())),
            _ => self.ears.insert(rank, Ear::new(endpoint)),
        };
        self.listen_to(rank);
    }

    fn listen_to(&mut self, rank: usize) {
        let waker = self.waker(Event::Heard(rank));
        while let Some(ear) = self.ears.get_mut(&rank)
            && let Some(outcome) = ear.next.outcome_or_wake(&waker)
        {
            match outcome {
                Ok(Received { buffer, envelope }) => {
                    let notice = Notice::decode(&buffer[..envelope.len]);
                    ear.next = ear.endpoint.start_recv_in(NOTICE_SPACE, 0, buffer);
                    if let Some(notice) = notice.filter(|_| rank != self.rank) {
                        self.news.hear(rank, &ear.endpoint, notice);
                    }
                }
                Err(failed) => {
                    self.ears.remove(&rank);
                    self.links.change(rank, |link| link.ending = Some(failed.error.clone()));
                    if failed.error.kind() != ErrorKind::Closed {
                        self.news.lose(rank, failed.error);
                    }
                }
            }
        }
    }
}

impl Ear {
    fn new(endpoint: Endpoint<Shared>) -> Self {
        Self { next: endpoint.start_recv_in(NOTICE_SPACE, 0, vec![0; notice::LONGEST]), endpoint }
    }
}
