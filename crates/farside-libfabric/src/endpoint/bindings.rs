//! The queues, counters and address vector that an endpoint is bound to.

use std::sync::Arc;

use crate::address_vector::AddressVector;
use crate::completion::{Completion, Counter, Queue};
use crate::error::Result;
use crate::sys::constants::*;
use crate::wait::Bound;

#[derive(Clone)]
pub enum Binding {
    Addresses(Arc<AddressVector>),
    Queue(Arc<Queue>),
    Counter(Arc<Counter>),
}

impl Binding {
    pub fn endpoints(&self) -> &Bound {
        match self {
            Self::Addresses(addresses) => &addresses.endpoints,
            Self::Queue(queue) => &queue.waiters.endpoints,
            Self::Counter(counter) => &counter.waiters.endpoints,
        }
    }
}

/// How an operation's end is made known.
#[derive(Clone, Copy)]
pub struct Report {
    pub context: usize,
    /// The completion's flags, as in `FI_TAGGED | FI_SEND`.
    pub kind: u64,
    /// Whether it was posted with `FI_COMPLETION`. `None` for an inject, whose success is only
    /// counted.
    pub is_asked_for: Option<bool>,
}

#[derive(Default)]
pub struct Bindings {
    pub addresses: Option<Arc<AddressVector>>,
    /// Each with the flags that it was bound with.
    queues: Vec<(u64, Arc<Queue>)>,
    counters: Vec<(u64, Arc<Counter>)>,
}

impl Bindings {
    pub fn add(&mut self, binding: &Binding, flags: u64) -> Result {
        let check = |sides: u64, more: u64, taken: u64| match flags {
            _ if flags & !(sides | more) != 0 || flags & sides == 0 => Err(FI_EBADFLAGS),
            _ if flags & sides & taken != 0 => Err(FI_EINVAL),
            _ => Ok(()),
        };
        match binding {
            Binding::Addresses(_) if self.addresses.is_some() => return Err(FI_EINVAL),
            Binding::Addresses(addresses) => self.addresses = Some(addresses.clone()),
            Binding::Queue(queue) => {
                let taken = self.queues.iter().fold(0, |all, (flags, _)| all | flags);
                check(FI_SEND | FI_RECV, FI_SELECTIVE_COMPLETION, taken)?;
                self.queues.push((flags, queue.clone()));
            }
            Binding::Counter(counter) => {
                let taken = self.counters.iter().fold(0, |all, (flags, _)| all | flags);
                let remote = FI_REMOTE_READ | FI_REMOTE_WRITE;
                check(FI_SEND | FI_RECV | FI_READ | FI_WRITE | remote, 0, taken)?;
                self.counters.push((flags, counter.clone()));
            }
        }
        Ok(())
    }

    pub fn check(&self) -> Result {
        self.addresses.as_ref().ok_or(FI_ENOAV)?;
        if self.queues.is_empty() && self.counters.is_empty() { Err(FI_ENOCQ) } else { Ok(()) }
    }

    pub fn all(&self) -> impl Iterator<Item = Binding> {
        let queues = self.queues.iter().map(|(_, queue)| Binding::Queue(queue.clone()));
        let counters = self.counters.iter().map(|(_, counter)| Binding::Counter(counter.clone()));
        queues.chain(counters).chain(self.addresses.clone().map(Binding::Addresses))
    }

    pub fn complete(&self, report: Report, completion: Completion) {
        let has_failed = completion.failure.is_some();
        self.queue(report, completion);
        self.counter(report.kind).inspect(|counter| counter.add(has_failed, 1));
    }

    /// The counter for operations with these flags.
    pub fn counter(&self, kind: u64) -> Option<&Arc<Counter>> {
        self.counters.iter().find(|(flags, _)| flags & kind != 0).map(|(_, counter)| counter)
    }

    /// Reports what no counter counts.
    pub fn queue(&self, report: Report, mut completion: Completion) {
        let side =
            if report.kind & (FI_SEND | FI_READ | FI_WRITE) != 0 { FI_SEND } else { FI_RECV };
        let Some((flags, queue)) = self.queues.iter().find(|(flags, _)| flags & side != 0) else {
            return;
        };
        let is_wanted = |is_asked_for| is_asked_for || flags & FI_SELECTIVE_COMPLETION == 0;
        if completion.failure.is_some() || report.is_asked_for.is_some_and(is_wanted) {
            completion.context = report.context;
            completion.flags |= report.kind;
            queue.push(completion);
        }
    }
}
