//! What a worker's queue pairs on one adapter share: a completion queue, receives and staging memory.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use farside_verbs::raw::{Piece, ReceiveChain, Registration};
use farside_verbs::{self as verbs, CompletionChannel, CompletionQueue, SharedReceiveQueue};
use foldhash::HashMap;

use super::Remote;
use super::route::{Adapter, from_verbs};
use crate::Result;
use crate::memory::registry::register;
use crate::memory::shared::{SpanMut, Window};
use crate::sys::{Interest, Mapping, Poller};

/// The size of a receive buffer and of a staging buffer. Peers must agree on it.
pub(super) const CHUNK: usize = 4096;
/// How many there are of each, so that a station locks 2 MiB.
const CHUNKS: u32 = 256;
pub(super) const LOCKED_BYTES: usize = 2 * CHUNKS as usize * CHUNK;
const REFILL: usize = 32;
/// Send requests that all links together may have outstanding.
const SENDS: u32 = 4096;
/// Marks the ids of receives, which hold a chunk's number.
pub(super) const RECEIVE: u64 = 1 << 63;

/// The number of a buffer in a station's memory.
pub(super) type Chunk = u16;

pub(super) struct Station {
    // Fields are dropped in this order, so the adapter stops before its memory goes.
    pub(super) receives: SharedReceiveQueue,
    pub(super) completions: CompletionQueue,
    pub(super) channel: CompletionChannel,
    registration: Registration,
    /// A word that peers read to learn that their writes have landed.
    probe: Registration,
    memory: Window,
    pub(super) adapter: Arc<Adapter>,

    refill: ReceiveChain,
    /// Free staging buffers.
    pub(super) staging: Vec<Chunk>,
    /// Entries of the completion queue that no request could need. After a failure every request takes one.
    pub(super) room: u32,
    pub(super) full_room: u32,
    /// The owners of links, by their queue pairs' numbers.
    pub(super) owners: HashMap<u32, u64>,
    /// The owners of links that wait for staging buffers or room.
    pub(super) blocked: Vec<u64>,
    pub(super) is_armed: bool,
}

impl Station {
    pub(super) fn new(adapter: &Arc<Adapter>, poller: &Poller, token: u64) -> Result<Self> {
        let limits = adapter.device.attributes();
        let receive_count = CHUNKS.min(limits.max_srq_wr).min(limits.max_cqe / 2).max(1);
        let room = SENDS.min(limits.max_cqe.saturating_sub(receive_count)).max(1);
        let memory = Window::new(Mapping::private(LOCKED_BYTES, true)?);
        let all = memory.span().readable();
        let word = all.skip(all.len() - CHUNK).first(8);
        // SAFETY: the memory outlives its registrations, and is reached only through spans.
        let (registration, probe) = unsafe {
            let registration = register(adapter, all, all.address(), verbs::Access::LOCAL_WRITE)?;
            (registration, register(adapter, word, word.address(), verbs::Access::REMOTE_READ)?)
        };
        let channel = adapter.device.completion_channel().map_err(from_verbs)?;
        let mut station = Self {
            receives: adapter.domain.shared_receive_queue(receive_count).map_err(from_verbs)?,
            completions: channel.completion_queue(receive_count + room).map_err(from_verbs)?,
            channel,
            registration,
            probe,
            memory,
            adapter: adapter.clone(),
            refill: ReceiveChain::with_capacity(REFILL.min(receive_count.div_ceil(4) as usize)),
            // The last chunk holds the probe's word.
            staging: (CHUNKS as Chunk..2 * CHUNKS as Chunk - 1).collect(),
            room,
            full_room: room,
            owners: HashMap::default(),
            blocked: Vec::new(),
            is_armed: false,
        };
        (0..receive_count).try_for_each(|chunk| station.repost(chunk as Chunk))?;
        let interests = [Interest::IN, Interest::IN | Interest::ET, Interest::IN];
        let watched =
            station.descriptors().zip(interests).try_for_each(|(fd, on)| poller.add(fd, token, on));
        watched.inspect_err(|_| station.descriptors().for_each(|fd| poller.remove(fd)))?;
        Ok(station)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.adapter.descriptors().into_iter().chain([self.channel.as_fd()])
    }

    pub(super) fn probe(&self) -> Remote {
        let verbs::RemoteAddress { address, key } = self.probe.remote_address();
        Remote { address, rkey: key }
    }

    #[inline]
    pub(super) fn span(&self, chunk: Chunk) -> SpanMut<'_> {
        self.memory.span().skip(usize::from(chunk) * CHUNK).first(CHUNK)
    }

    /// The first `len` bytes of a chunk, as the adapter knows them.
    #[inline]
    pub(super) fn piece(&self, chunk: Chunk, len: usize) -> Piece {
        let span = self.span(chunk).first(len);
        Piece {
            address: span.address(),
            len: span.len() as u32,
            key: self.registration.local_key(),
        }
    }

    /// Gives a receive buffer back to the adapter, several at a time.
    #[inline]
    pub(super) fn repost(&mut self, chunk: Chunk) -> Result<()> {
        self.refill.push(RECEIVE | u64::from(chunk), self.piece(chunk, CHUNK));
        if !self.refill.is_full() {
            return Ok(());
        }
        // SAFETY: the chunks outlive the queue, and no reference ever covers them.
        let posted = unsafe { self.receives.post_raw(&mut self.refill) };
        self.refill.clear();
        posted.map_err(|failure| from_verbs(failure.into()))
    }
}
