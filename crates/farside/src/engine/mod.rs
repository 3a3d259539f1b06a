//! A worker's queues, and the protocol that runs over them. A file for each step of it.
//!
//! An engine is plain single-threaded code behind a biased lock. A user's thread advances it while it
//! waits, and the service thread at all other times. No code of the user's runs inside it.

mod accept;
#[cfg(any(test, fuzzing))]
mod by_hand;
mod direct;
mod entry;
mod external;
mod inbound;
mod lifecycle;
mod liveness;
pub(crate) mod mailbox;
mod one_sided;
pub(crate) mod operations;
mod outbound;
pub(crate) mod peer;
mod pinning;
mod progress;
mod receive;
mod requests;
mod send;
mod serve;
mod spare;
mod speaker;
pub(crate) mod unpacked_key;
mod watch;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use slab::Slab;

pub(crate) use entry::{Core, Entered};
use mailbox::Mailbox;
pub(crate) use one_sided::Transfer;
use operations::{OperationId, Operations};
use peer::{Peer, PeerId};
pub(crate) use receive::Call;

use crate::Result;
use crate::protocol::credit::Budget;
use crate::protocol::matching::{Messages, Receives};
use crate::resources::Resources;
use crate::sys::{Interest, Timer};
use crate::transport::shm::Doorbell;
use crate::transport::verbs::Fabric;

/// An operation's operation, or `None` if it is complete already.
pub(crate) type Started = Result<Option<OperationId>>;

/// What the descriptors in an engine's set stand for.
mod token {
    pub(super) const MAIL: u64 = 0;
    pub(super) const TIMER: u64 = 1;
    /// Plus a station's place in the fabric.
    pub(super) const ADAPTER: u64 = 2;
    /// Plus a peer's id.
    pub(super) const PEER: u64 = 1 << 63;
}

pub(crate) struct Engine {
    resources: Arc<Resources>,
    mailbox: Arc<Mailbox>,
    peers: Slab<Peer>,
    operations: Operations,

    /// Peers with something to send.
    dirty: Vec<PeerId>,
    /// Peers whose rings are polled, or whose streams have frames buffered.
    hot: Vec<PeerId>,
    /// Peers whose rings were written with no fence since.
    unconfirmed: Vec<PeerId>,
    /// How many links are TCP streams.
    streams: usize,
    speaker: speaker::Speaker,
    doorbell: Option<Doorbell>,
    fabric: Fabric,
    /// Room for the descriptors that one poll finds ready.
    ready: Vec<(u64, Interest)>,
    /// Room for the numbers that have knocked at the doorbell.
    knocked: Vec<usize>,
    /// Room to join an active message's header and payload.
    scratch: Vec<u8>,
    /// Counts polls.
    waits: u64,
    /// Whether the poll at hand has done anything.
    busy: bool,
    /// While above zero, operations leave their links to be flushed later.
    gathering: u32,

    receives: Receives,
    messages: Messages,
    waiting: Slab<receive::Waiting>,
    spare: spare::Spare,
    arrivals: u64,
    budget: Budget,
    handlers: HashSet<u16>,
    /// What a user's thread should run.
    calls: VecDeque<Call>,
    /// Whether a thread is running them.
    is_calling: bool,

    handshakes: accept::Handshakes,
    watches: watch::Watches,
    deadlines: BTreeSet<(Instant, OperationId)>,
    timer: Timer,
    timer_at: Option<Instant>,
    heart: liveness::Heart,
    rest: entry::Rest,
}

impl Engine {
    fn new(resources: Arc<Resources>, mailbox: Arc<Mailbox>) -> Result<Self> {
        let timer = Timer::new()?;
        mailbox.descriptors.add(&timer, token::TIMER, Interest::IN)?;
        Ok(Self {
            budget: Budget::new(resources.config.unexpected_limit),
            heart: liveness::Heart::new(resources.config.peer_timeout),
            resources,
            mailbox,
            peers: Slab::new(),
            operations: Operations::default(),
            dirty: Vec::new(),
            hot: Vec::new(),
            unconfirmed: Vec::new(),
            streams: 0,
            speaker: speaker::Speaker::NONE,
            doorbell: None,
            fabric: Fabric::default(),
            ready: Vec::new(),
            knocked: Vec::new(),
            scratch: Vec::new(),
            waits: 0,
            busy: false,
            gathering: 0,
            receives: Receives::default(),
            messages: Messages::default(),
            waiting: Slab::new(),
            spare: spare::Spare::default(),
            arrivals: 0,
            handlers: HashSet::default(),
            calls: VecDeque::new(),
            is_calling: false,
            handshakes: accept::Handshakes::default(),
            watches: watch::Watches::default(),
            deadlines: BTreeSet::new(),
            timer,
            timer_at: None,
            rest: entry::Rest::default(),
        })
    }
}

/// Finds the peers that ids still stand for. Whoever has a handle may index instead.
trait Peers {
    fn live(&mut self, id: PeerId) -> Option<&mut Peer>;
}

impl Peers for Slab<Peer> {
    /// The peer, if its link is up.
    #[inline(always)]
    fn live(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.get_mut(id.index()).filter(|peer| peer.id == id && !peer.is_down())
    }
}
