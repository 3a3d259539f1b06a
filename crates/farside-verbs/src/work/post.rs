//! Posts work that owns its buffers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering;

use super::ledger::{self, Entry, Slots};
use crate::raw::{PostError, ReceiveChain, SendChain};
use crate::{
    Buffer, CompletionQueue, Error, ErrorKind, Operation, ProtectionDomain, QueuePair, Result,
    SharedReceiveQueue, Work,
};

/// Work that was not posted, with its buffers. `?` turns it into an [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// Why it was not posted.
    pub error: Error,
    /// The buffers of the requests that were not posted, in order. Any others will complete.
    pub buffers: Vec<Buffer>,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl QueuePair {
    /// Posts one request. It gives exactly one [`Completion`](crate::Completion).
    pub fn post(&self, work: Work) -> Result<(), Refused> {
        self.post_chain([work])
    }

    /// Posts several requests in one call to the device. If one is invalid, or there is no room
    /// for all, none is posted.
    pub fn post_chain(&self, chain: impl IntoIterator<Item = Work>) -> Result<(), Refused> {
        let works: Vec<Work> = chain.into_iter().collect();
        let (inner, capacities) = (&*self.0, self.capacities());
        let mut posted = inner.send_queue.ledger().posted.lock();
        let max_message = inner.max_message.load(Ordering::Relaxed);
        let checked = works
            .iter()
            .try_for_each(|work| work.check(self, max_message))
            .and_then(|()| {
                check_room("send queue", inner.send_slots.taken() + works.len(), capacities.sends)
            })
            .and_then(|()| check_completion_room(&inner.send_queue, posted.len() + works.len()));

        let first = ledger::tokens(works.len());
        let outcome = checked.map_err(nothing_posted).and_then(|()| {
            let mut chain = SendChain::with_capacity(works.len());
            for (token, work) in (first..).zip(&works) {
                work.add_to(&mut chain, token, capacities.inline);
            }
            // SAFETY: each piece was checked to lie in its buffer, which goes into the ledger below
            // and stays there until its token completes.
            unsafe { self.post_raw(&mut chain) }
        });
        let entries = works.into_iter().map(|work| Entry {
            id: work.id,
            operation: work.operation(),
            range: work.range,
            buffer: work.buffer,
            slot: Some(inner.send_slots.clone()),
        });
        record(&mut posted, first, entries, outcome)
    }

    /// Offers `buffer` for the peer's next message. Its completion carries `id`.
    pub fn post_receive(&self, id: u64, buffer: Buffer) -> Result<(), Refused> {
        let inner = &*self.0;
        let mut posted = inner.receive_queue.ledger().posted.lock();
        let room = if inner.shared.is_some() {
            Err(Error::invalid(
                "cannot post a receive here: post it to the queue pair's shared receive queue",
            ))
        } else {
            check_room("receive queue", inner.receive_slots.taken() + 1, self.capacities().receives)
                .and_then(|()| check_completion_room(&inner.receive_queue, posted.len() + 1))
        };
        let slot = Some(inner.receive_slots.clone());
        receive(&mut posted, self.domain(), id, buffer, slot, |chain| {
            room.map_err(nothing_posted)?;
            // SAFETY: there is no shared queue, and `receive` keeps the buffer until its token completes.
            unsafe { self.post_receive_raw(chain) }
        })
    }
}

impl SharedReceiveQueue {
    /// Offers `buffer` for the next message to any of its queue pairs. Its completion carries `id`.
    pub fn post_receive(&self, id: u64, buffer: Buffer) -> Result<(), Refused> {
        let mut posted = self.posted().lock();
        let room = check_room("shared receive queue", posted.len() + 1, self.capacity());
        receive(&mut posted, self.domain(), id, buffer, None, |chain| {
            room.map_err(nothing_posted)?;
            // SAFETY: `receive` keeps the buffer until its token completes.
            unsafe { self.post_raw(chain) }
        })
    }
}

fn receive(
    posted: &mut BTreeMap<u64, Entry>,
    domain: &ProtectionDomain,
    id: u64,
    buffer: Buffer,
    slot: Option<Slots>,
    post: impl FnOnce(&mut ReceiveChain) -> Result<(), PostError>,
) -> Result<(), Refused> {
    // No message is longer than 2 GiB.
    let len = buffer.len().min(1 << 31);
    let token = ledger::tokens(1);
    let outcome = if buffer.domain() == domain {
        let mut chain = ReceiveChain::with_capacity(1);
        chain.push(token, buffer.piece(0, len as u32));
        post(&mut chain)
    } else {
        let text = "cannot post a receive: its buffer belongs to another protection domain";
        Err(nothing_posted(Error::invalid(text)))
    };
    let entry = Entry { id, operation: Operation::Receive, range: 0..len, buffer, slot };
    record(posted, token, [entry].into_iter(), outcome)
}

/// Keeps the entries that the device took, and hands back the buffers of the rest.
fn record(
    posted: &mut BTreeMap<u64, Entry>,
    first_token: u64,
    mut entries: impl Iterator<Item = Entry>,
    outcome: Result<(), PostError>,
) -> Result<(), Refused> {
    let taken = outcome.as_ref().map_or_else(|failed| failed.posted, |()| usize::MAX);
    posted.extend((first_token..).zip(entries.by_ref().take(taken)));
    outcome.map_err(|failed| Refused {
        error: failed.error,
        buffers: entries.map(|entry| entry.buffer).collect(),
    })
}

fn nothing_posted(error: Error) -> PostError {
    PostError { posted: 0, error }
}

fn check_completion_room(queue: &CompletionQueue, wanted: usize) -> Result<()> {
    check_room("completion queue", wanted, queue.capacity())
}

/// Slots are counted here because devices differ in when they free one, and none guards a completion queue.
fn check_room(queue: &str, wanted: usize, capacity: u32) -> Result<()> {
    if wanted <= capacity as usize {
        return Ok(());
    }
    let text = format!(
        "cannot post: the {queue} holds {capacity} requests and this would make {wanted} (poll for completions first)"
    );
    Err(Error::new(ErrorKind::QueueFull, text))
}
