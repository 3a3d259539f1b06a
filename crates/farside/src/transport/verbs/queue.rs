//! A queue pair's send side: chains, selective signals, and what each request holds until it is done.

use std::collections::VecDeque;

use farside_verbs::QueuePair;
use farside_verbs::raw::{Piece, Registration, SendChain, SendFlags};

use super::route::{Route, from_verbs};
use super::station::{Chunk, Station};
use crate::engine::operations::OperationId;
use crate::error::contain_panic;
use crate::memory::shared::{Span, SpanMut};
use crate::transport::Tally;
use crate::{Error, Result};

const DEPTH: u32 = 256;
const CHAIN: usize = 32;
const SIGNAL_EVERY: u32 = 64;
/// A frame's header and 64 bytes.
const INLINE: usize = 96;

pub(super) struct Queue {
    // Dropped before the registrations in `records`.
    pub(super) pair: QueuePair,
    pub(super) owner: u64,
    chain: SendChain,
    /// Inline data for each place in the chain, where it must outlast the call that brought it.
    copies: Box<[[u8; INLINE]; CHAIN]>,
    pub(super) inline: usize,
    depth: u32,
    /// The numbers of the last request made, of the last signalled, and of the last known to be done.
    made: u64,
    signalled: u64,
    done: u64,
    /// Whether something waits for an unsignalled request of the chain.
    pub(super) wants_signal: bool,
    records: VecDeque<(u64, Record)>,
    chunks: usize,
    pub(super) reads: usize,
    pub(super) registrations: usize,
    failure: Option<Error>,
    pub(super) tally: Tally,
}

/// What a request holds.
pub(super) struct Record {
    /// The operation of which it is a part.
    pub(super) operation: OperationId,
    pub(super) chunk: Option<Chunk>,
    pub(super) registration: Option<Registration>,
    pub(super) result: Fetched,
}

/// What a request brings back.
pub(super) enum Fetched {
    Nothing,
    /// Bytes that land where they belong, or that nobody wants.
    InPlace,
    /// Bytes in the chunk, for this part of the operation's buffer.
    Bytes(SpanMut<'static>),
    /// A word in the chunk.
    Word,
}

impl Record {
    pub(super) fn new(operation: OperationId, chunk: Option<Chunk>, result: Fetched) -> Self {
        Self { operation, chunk, registration: None, result }
    }
}

impl Queue {
    pub(super) fn new(station: &mut Station, route: &Route, owner: u64) -> Result<Self> {
        let depth = DEPTH.min(route.adapter.device.attributes().max_qp_wr);
        let builder = route
            .adapter
            .domain
            .queue_pair(&station.completions)
            .shared_receive_queue(&station.receives);
        let pair = builder
            .sends(depth)
            .inline(INLINE as u32)
            .port(route.port())
            .build()
            .map_err(from_verbs)?;
        station.owners.insert(pair.number(), owner);
        Ok(Self {
            inline: INLINE.min(pair.capacities().inline as usize),
            pair,
            owner,
            chain: SendChain::with_capacity(CHAIN),
            copies: Box::new([[0; INLINE]; CHAIN]),
            depth,
            made: 0,
            signalled: 0,
            done: 0,
            wants_signal: false,
            records: VecDeque::new(),
            chunks: 0,
            reads: 0,
            registrations: 0,
            failure: None,
            tally: Tally::default(),
        })
    }

    /// Whether a completion is due.
    pub(super) fn awaits_completion(&self) -> bool {
        self.signalled > self.done || self.wants_signal
    }

    /// Makes sure of room for one more request. If there is none, a completion will unblock the link.
    ///
    /// A link never has more of something shared than is left for the others, so one whose peer is
    /// stuck does not starve them.
    #[inline(always)]
    pub(super) fn reserve(&mut self, station: &mut Station) -> bool {
        let outstanding = (self.made - self.done) as u32;
        if outstanding >= self.depth.min(station.room) {
            return self.block(station);
        }
        if self.chain.is_full() {
            self.ring_full_chain();
        }
        true
    }

    #[inline(never)]
    fn ring_full_chain(&mut self) {
        self.ring();
    }

    /// As [`Self::reserve`], with a staging buffer that the next request must record.
    pub(super) fn reserve_chunk(&mut self, station: &mut Station) -> Option<Chunk> {
        let has_chunk = self.chunks < station.staging.len() || self.block(station);
        (has_chunk && self.reserve(station)).then(|| station.staging.pop())?
    }

    #[cold]
    fn block(&mut self, station: &mut Station) -> bool {
        if !station.blocked.contains(&self.owner) {
            station.blocked.push(self.owner);
        }
        false
    }

    /// Inline bytes that stay valid until the chain is posted. Room must be reserved, and they must fit.
    #[inline]
    pub(super) fn copy(&mut self, head: &[u8], rest: Span<'_>) -> Piece {
        let copy = SpanMut::of_mut(&mut self.copies[self.chain.len()]);
        copy.copy_from(Span::of(head));
        copy.skip(head.len()).copy_from(rest);
        Piece { address: copy.address(), len: (head.len() + rest.len()) as u32, key: 0 }
    }

    /// The id and flags of one request, which the caller must add to the chain. Room must be reserved.
    /// Its memory must stay valid until the chain is posted
    /// if it is inline, and otherwise until it is done or the queue is stopped.
    #[inline(always)]
    pub(super) fn next(
        &mut self,
        station: &mut Station,
        record: Option<Record>,
    ) -> (&mut SendChain, u64, SendFlags) {
        self.made += 1;
        station.room -= 1;
        let mut flags = SendFlags::empty();
        match record {
            None => (flags, self.tally.inlined) = (SendFlags::INLINE, self.tally.inlined + 1),
            Some(record) => self.record(record),
        }
        // Unsignalled requests hold their room until a later one is signalled, so they may not use up a queue.
        if (self.made - self.signalled) as u32 >= SIGNAL_EVERY.min(self.depth / 2)
            || station.room < station.full_room / 4 * 3
        {
            flags |= SendFlags::SIGNALED;
            self.count_signal();
        }
        (&mut self.chain, self.made, flags)
    }

    fn record(&mut self, record: Record) {
        self.chunks += usize::from(record.chunk.is_some());
        self.reads += usize::from(!matches!(record.result, Fetched::Nothing));
        self.registrations += usize::from(record.registration.is_some());
        self.records.push_back((self.made, record));
        self.wants_signal = true;
    }

    fn count_signal(&mut self) {
        (self.signalled, self.wants_signal) = (self.made, false);
        self.tally.signalled += 1;
    }

    /// Posts the chain. A failure is kept for [`Self::post`].
    #[inline(always)]
    fn ring(&mut self) {
        if self.wants_signal && self.signalled < self.made {
            self.chain.signal_last();
            self.count_signal();
        }
        self.wants_signal = false;
        self.tally.posts += 1;
        self.tally.work_requests += self.chain.len() as u64;
        if self.failure.is_none() {
            // SAFETY: `next` demands that the memory is valid, and none of it is under a reference
            // meanwhile: it is a chunk, or a buffer that its operation owns or borrows.
            self.failure = unsafe { self.pair.post_raw(&mut self.chain) }
                .err()
                .map(|failure| from_verbs(failure.into()));
        }
        self.chain.clear();
    }

    #[inline(always)]
    pub(super) fn post(&mut self) -> Result<()> {
        if !self.chain.is_empty() {
            self.ring();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Frees what requests up to `number` held, and reports each that is part of an operation.
    pub(super) fn complete(
        &mut self,
        station: &mut Station,
        number: u64,
        mut report: impl FnMut(OperationId, Option<u64>),
    ) {
        let number = number.clamp(self.done, self.made - self.chain.len() as u64);
        station.room += (number - self.done) as u32;
        self.done = number;
        while let Some((_, record)) = self.records.pop_front_if(|(made, _)| *made <= number) {
            let staged = record.chunk.map_or(Span::EMPTY, |chunk| station.span(chunk).readable());
            let word = match record.result {
                Fetched::Bytes(sink) => {
                    sink.copy_from(staged);
                    None
                }
                Fetched::Word => staged.read(),
                Fetched::Nothing | Fetched::InPlace => None,
            };
            self.chunks -= usize::from(record.chunk.is_some());
            self.reads -= usize::from(!matches!(record.result, Fetched::Nothing));
            self.registrations -= usize::from(record.registration.is_some());
            station.staging.extend(record.chunk);
            drop(record.registration);
            report(record.operation, word);
        }
    }

    /// Destroys the queue pair, and gives back all that it held.
    pub(super) fn stop(self, station: &mut Station) {
        if let Err(error) = self.pair.destroy() {
            // The adapter may still know the staging buffers, so they are not used again.
            return contain_panic(|| tracing::warn!("{error}"));
        }
        station.room += (self.made - self.done) as u32;
        station.staging.extend(self.records.iter().filter_map(|(_, record)| record.chunk));
    }
}
