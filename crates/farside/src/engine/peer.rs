//! All that an engine knows about one endpoint.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use super::inbound::Inbound;
use super::operations::OperationId;
use super::outbound::{Awaited, Work};
use super::send::{Held, Offered};
use super::unpacked_key::UnpackedKey;
use crate::connect::PassedOver;
use crate::memory::grant::Hold;
use crate::protocol::credit::{Credit, Window};
use crate::transport::{Link, Path, Tally};
use crate::{Error, Transport};

/// A serial number that is never reused, above the peer's index in its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

impl PeerId {
    pub(crate) const NONE: Self = Self(0);
    pub(super) const INDEX_BITS: u32 = 20;

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as usize & ((1 << Self::INDEX_BITS) - 1)
    }
}

/// What an endpoint's handles can tell without entering the engine.
#[derive(Debug)]
pub struct Info {
    pub(crate) id: PeerId,
    pub(crate) transport: Transport,
    pub(crate) address: SocketAddr,
    pub(crate) local_address: SocketAddr,
    pub(crate) paths: Vec<Path>,
    pub(crate) passed_over: Vec<PassedOver>,
    pub(crate) name: OnceLock<String>,
    /// Operations on mapped regions, which never enter the engine.
    pub(crate) mapped: MappedCounts,
}

#[derive(Debug, Default)]
pub(crate) struct MappedCounts {
    pub(crate) puts: AtomicU64,
    pub(crate) gets: AtomicU64,
    pub(crate) atomics: AtomicU64,
    pub(crate) bytes_put: AtomicU64,
    pub(crate) bytes_got: AtomicU64,
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.get() {
            Some(name) => write!(f, "{name} ({} over {})", self.address, self.transport),
            None => write!(f, "{} (over {})", self.address, self.transport),
        }
    }
}

/// What an endpoint has done since it was made. Operations count when they start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Puts, and pieces of batches of puts.
    pub puts: u64,
    /// Gets, and pieces of batches of gets.
    pub gets: u64,
    /// Atomics, without signals.
    pub atomics: u64,
    /// Tagged and active messages sent.
    pub messages_sent: u64,
    /// Tagged and active messages that have arrived or been announced.
    pub messages_received: u64,
    /// Bytes of puts and of messages sent.
    pub bytes_sent: u64,
    /// Bytes of gets and of messages that have arrived or been announced.
    pub bytes_received: u64,
    /// Calls that gave work to the adapter or bytes to the socket.
    pub posts: u64,
    /// Verbs send requests posted.
    pub work_requests: u64,
    /// Those that carried their data inline.
    pub inlined: u64,
    /// Those that asked for a completion.
    pub signalled: u64,
}

/// How far a close has come. The link ends when both sides have sent `Close`.
#[derive(Debug, Default)]
pub(super) struct Closing {
    pub(super) sent: bool,
    pub(super) received: bool,
    /// Messages that the peer closed on without taking.
    pub(super) undelivered: usize,
}

#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// Counts frames and pieces in either direction, except pings.
    pub(super) activity: u64,
    /// Whether anything has come since the last heartbeat, and since the last tick.
    pub(super) heard: (bool, bool),
    pub(super) activity_before: u64,
    pub(super) silent: Duration,
    pub(super) stalled: Duration,
    pub(super) since_ping: Duration,
    /// How often the peer wants to hear from us.
    pub(super) ping_every: Duration,
}

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) info: Arc<Info>,
    pub(super) link: Link,
    /// The record stays until the last handle has gone and the link is down.
    pub(super) handles: usize,
    /// Why no new operation may start.
    pub(super) error: Option<Error>,
    /// There is no error and nothing is queued, so an operation may go straight to the link.
    pub(super) clear: bool,
    /// Whether it is in the engine's lists of those names.
    pub(super) dirty: bool,
    pub(super) hot: bool,
    pub(super) unconfirmed: bool,

    /// A frame that is partly sent. Nothing else can go until it has.
    pub(super) current: Option<Work>,
    /// Never waits for anything but room in the link, so two peers cannot block each other.
    pub(super) replies: VecDeque<Work>,
    pub(super) requests: VecDeque<Work>,
    pub(super) awaited: VecDeque<Awaited>,
    pub(super) inbound: Inbound,

    /// Messages that wait for credit, or for room to be announced.
    pub(super) held: VecDeque<Held>,
    pub(super) credit: Credit,
    pub(super) offers: Slab<Offered>,
    pub(super) window: Window,
    /// The peer's open offers: their ids, and their numbers among our waiting messages.
    pub(super) offered: HashMap<u32, u32>,
    /// Receives whose data the peer will send, in this order.
    pub(super) accepted: VecDeque<OperationId>,

    /// Our grants that the peer has unpacked, by handle.
    pub(super) holds: Slab<Hold>,
    pub(super) unpacked: HashMap<u64, Arc<UnpackedKey>>,
    /// Whether the peer's CPU has been given work without a reply since the last flush.
    pub(super) unflushed: bool,
    /// What the next flush reports.
    pub(super) refusal: Option<Error>,
    /// The peer has been told of a refusal since its last flush.
    pub(super) has_refused: bool,

    pub(super) closing: Option<Closing>,
    pub(super) liveness: Liveness,
    pub(super) counters: Counters,
    pub(super) tally: Tally,
}

impl Peer {
    pub(super) fn new(info: Arc<Info>, link: Link, ping_every: Duration) -> Self {
        Self {
            id: info.id,
            info,
            link,
            handles: 1,
            error: None,
            clear: true,
            dirty: false,
            hot: false,
            unconfirmed: false,
            current: None,
            replies: VecDeque::new(),
            requests: VecDeque::new(),
            awaited: VecDeque::new(),
            inbound: Inbound::default(),
            held: VecDeque::new(),
            credit: Credit::default(),
            offers: Slab::new(),
            window: Window::default(),
            offered: HashMap::default(),
            accepted: VecDeque::new(),
            holds: Slab::new(),
            unpacked: HashMap::default(),
            unflushed: false,
            refusal: None,
            has_refused: false,
            closing: None,
            liveness: Liveness { ping_every, ..Liveness::default() },
            counters: Counters::default(),
            tally: Tally::default(),
        }
    }

    #[inline]
    pub(super) fn check(&self) -> crate::Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(self.link, Link::Down)
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.current.is_some() || !self.replies.is_empty() || !self.requests.is_empty()
    }
}
