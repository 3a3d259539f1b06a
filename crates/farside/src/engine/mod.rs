//! A worker's queues, and the protocol that runs over them.
//!
//! An engine is plain single-threaded code behind a biased lock. A user's thread advances it while it
//! waits, and the service thread at all other times. No code of the user's runs inside it.
//!
//! [`Engine`] only passes events between its parts, which own the state: [`operations`], the [`inbox`],
//! and for each endpoint a [`peer`] with its two lanes. It knows a link only by its interface.

mod accept;
#[cfg(any(test, fuzzing))]
mod by_hand;
mod calls;
pub(crate) mod completions;
mod direct;
mod entry;
mod external;
mod flush;
mod heartbeat;
mod inbound;
mod inbox;
mod lend;
mod lifecycle;
pub(crate) mod mailbox;
mod messages;
pub(crate) mod metrics;
pub(crate) mod operations;
mod outbound;
pub(crate) mod peer;
mod peers;
mod progress;
mod remote_access;
mod requests;
mod sleep;
pub(crate) mod unfinished;
mod watch;

use std::sync::Arc;

pub(crate) use calls::Call;
pub(crate) use entry::{Core, Entered, Owner};
pub(crate) use inbox::Selection;
use mailbox::Mailbox;
use operations::{OperationId, Operations};
pub(crate) use remote_access::Transfer;

use crate::error::{Error, Result};
use crate::memory::store_policy::StorePolicy;
use crate::resources::Resources;
use crate::sys::Interest;
use crate::transport::io::Io;

/// An operation's id, or `None` if it is complete already.
pub(crate) type Started = Result<Option<OperationId>>;

/// What the descriptors in an engine's set stand for.
mod token {
    use super::peer::PeerId;

    pub(super) const MAIL: u64 = 0;
    pub(super) const TIMER: u64 = 1;
    /// And up.
    pub(super) const ADAPTER: u64 = TIMER + 1;
    /// Plus a peer's id.
    pub(super) const PEER: u64 = 1 << 63;

    pub(super) fn of(peer: PeerId) -> u64 {
        PEER + peer.0
    }

    pub(super) fn peer(token: u64) -> PeerId {
        PeerId(token - PEER)
    }
}

pub(crate) struct Engine {
    resources: Arc<Resources>,
    mailbox: Arc<Mailbox>,
    peers: peers::Peers,
    operations: Operations,
    inbox: inbox::Inbox,
    handshakes: accept::Handshakes,
    watches: watch::Watches,
    heartbeat: heartbeat::Heartbeat,
    waiters: sleep::Waiters,
    /// The first loss, since the worker's last flush, of an endpoint that needed one.
    unflushed_loss: Option<Error>,
    scratch: Scratch,
    /// For the payloads that arrive.
    stores: StorePolicy,
    /// The sum of the counters of all endpoints that are gone.
    forgotten: peer::Counters,
    /// Whether the poll at hand has done anything.
    is_busy: bool,
}

/// Lists that are empty between calls, and keep their memory.
#[derive(Default)]
struct Scratch {
    ready: Vec<(u64, Interest)>,
    indices: Vec<usize>,
    bytes: Vec<u8>,
}

impl Engine {
    fn new(resources: Arc<Resources>, mailbox: Arc<Mailbox>) -> Result<Self> {
        let io = Io::new(
            mailbox.descriptors.clone(),
            resources.registrar.clone(),
            &resources.config,
            token::TIMER,
        )?;
        Ok(Self {
            peers: peers::Peers::new(io),
            operations: Operations::default(),
            inbox: inbox::Inbox::new(resources.config.unexpected_limit),
            handshakes: accept::Handshakes::default(),
            watches: watch::Watches::default(),
            heartbeat: heartbeat::Heartbeat::new(resources.config.peer_timeout),
            waiters: sleep::Waiters::default(),
            unflushed_loss: None,
            scratch: Scratch::default(),
            stores: StorePolicy::default(),
            forgotten: peer::Counters::default(),
            is_busy: false,
            resources,
            mailbox,
        })
    }
}
