//! A call to one rank, at each of its addresses in turn until one answers.

use std::net::SocketAddr;
use std::task::Waker;
use std::time::Instant;

use crate::collective::tuning::NEXT_ADDRESS;
use crate::{Endpoint, Error, ErrorKind, Request, Result, Shared, Worker};

/// Why a rank turns a call down when the pair's endpoint is another one.
pub(super) const CROSSED: &str = "another call joins these two ranks";

pub(super) struct Dial {
    /// What the callee is shown.
    greeting: Vec<u8>,
    untried: std::vec::IntoIter<SocketAddr>,
    attempts: Vec<Request<Endpoint<Shared>, Shared>>,
    failures: Vec<Error>,
    /// When the next address is tried as well; once the call has crossed, when the wait for the other ends.
    due: Instant,
    has_crossed: bool,
}

impl Dial {
    pub fn new(addresses: Vec<SocketAddr>, greeting: Vec<u8>) -> Self {
        let (untried, due) = (addresses.into_iter(), Instant::now());
        Self {
            greeting,
            untried,
            attempts: Vec::new(),
            failures: Vec::new(),
            due,
            has_crossed: false,
        }
    }

    /// When [`Self::advance`] has something to do, if it is not woken before.
    pub fn due(&self) -> Option<Instant> {
        (self.attempts.is_empty() || !self.has_crossed && self.untried.len() > 0)
            .then_some(self.due)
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
                        if error.kind() == ErrorKind::Rejected
                            && error.to_string().contains(CROSSED)
                        {
                            self.has_crossed = true;
                            self.due = now + worker.context().config().connect_timeout;
                        }
                        self.failures.push(error);
                    }
                }
            }
            let is_due = !self.has_crossed && (self.attempts.is_empty() || now >= self.due);
            let Some(address) = is_due.then(|| self.untried.next()).flatten() else { break };
            self.attempts.push(worker.start_connect(address, &self.greeting));
            self.due = now + NEXT_ADDRESS;
        }
        let is_hopeless = self.attempts.is_empty() && (!self.has_crossed || now >= self.due);
        is_hopeless.then(|| Err(self.failure()))
    }

    fn failure(&self) -> Error {
        let Some(first) = self.failures.first() else {
            let text = "it has no address that this host can use (name a common network in FARSIDE_INTERFACES)";
            return Error::new(ErrorKind::Unreachable, text);
        };
        let texts: Vec<_> = self.failures.iter().map(Error::to_string).collect();
        Error::new(first.kind(), texts.join("; "))
    }
}
