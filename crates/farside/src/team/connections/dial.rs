//! A call to one rank, at each of its addresses in turn until one answers, and again if none does.

use std::net::SocketAddr;
use std::task::Waker;
use std::time::Instant;

use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::request::Request;
use crate::team::tuning::{DIAL_ROUNDS, NEXT_ADDRESS, REDIAL};
use crate::team::wire::{Reader, Writer};
use crate::worker::{Shared, Worker};

/// What the callee is shown. `purpose` tells a job's calls from another job's.
pub(in crate::team) fn greeting(purpose: u64, callee: usize, caller: usize) -> Vec<u8> {
    Writer::default().number(purpose).number(callee as u64).number(caller as u64).0
}

/// The caller's rank, if the greeting is meant for `callee`.
pub(in crate::team) fn caller(greeting: &[u8], purpose: u64, callee: usize) -> Option<usize> {
    let mut reader = Reader(greeting);
    let is_meant = reader.number()? == purpose && reader.index()? == callee;
    reader.index().filter(|_| is_meant)
}

pub(in crate::team) struct Dial {
    greeting: Vec<u8>,
    addresses: Vec<SocketAddr>,
    /// How many of them the present round has tried.
    tried: usize,
    rounds: u32,
    attempts: Vec<Request<Endpoint<Shared>, Shared>>,
    /// Those of the present round.
    failures: Vec<Error>,
    /// When the next address is tried.
    due: Instant,
    start: Instant,
}

impl Dial {
    pub fn new(addresses: Vec<SocketAddr>, greeting: Vec<u8>) -> Self {
        let (now, (attempts, failures)) = (Instant::now(), Default::default());
        Self { greeting, addresses, tried: 0, rounds: 0, attempts, failures, due: now, start: now }
    }

    /// When [`Self::advance`] has something to do, if it is not woken before.
    pub fn due(&self) -> Option<Instant> {
        (self.tried < self.addresses.len() || self.attempts.is_empty()).then_some(self.due)
    }

    /// Whether the other rank may be about to accept.
    pub fn is_calling(&self) -> bool {
        !self.attempts.is_empty()
    }

    pub fn advance(
        &mut self,
        worker: &Worker<Shared>,
        waker: &Waker,
    ) -> Option<Result<Endpoint<Shared>>> {
        let (now, mut index) = (Instant::now(), 0);
        loop {
            while let Some(attempt) = self.attempts.get_mut(index) {
                match attempt.outcome_or_wake(waker) {
                    None => index += 1,
                    Some(Ok(endpoint)) => return Some(Ok(endpoint)),
                    Some(Err(error)) => {
                        drop(self.attempts.remove(index));
                        self.failures.push(error);
                        self.due = now;
                    }
                }
            }
            let Some(address) = self.addresses.get(self.tried).filter(|_| now >= self.due) else {
                break;
            };
            self.attempts.push(worker.start_connect(address, &self.greeting));
            (self.tried, self.due) = (self.tried + 1, now + NEXT_ADDRESS);
        }
        if self.is_calling() || self.tried < self.addresses.len() {
            return None;
        }
        // A rank that turns the call down is alive. Most often its own call has crossed this one.
        let is_alive = self.failures.iter().any(|error| error.kind() == ErrorKind::Rejected);
        self.rounds += 1;
        let has_time = now - self.start < worker.context().config().connect_timeout;
        if !has_time || self.failures.is_empty() || self.rounds >= DIAL_ROUNDS && !is_alive {
            return Some(Err(self.failure()));
        }
        (self.tried, self.due) = (0, now + REDIAL * (1 << (self.rounds.min(DIAL_ROUNDS) - 1)));
        self.failures.clear();
        None
    }

    fn failure(&self) -> Error {
        let Some(first) = self.failures.first() else {
            let text = "it has no address that this host can use (name a common network in FARSIDE_INTERFACES)";
            return Error::new(ErrorKind::Unreachable, text);
        };
        let texts: Vec<_> = self.failures.iter().map(Error::to_string).collect();
        first.with_text(texts.join("; "))
    }
}
