//! What an endpoint's handles know of it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use crate::connect::PassedOver;
use crate::protocol::transport::Transport;
use crate::route::Path;

/// A serial number that is never reused, above the peer's index in its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

impl PeerId {
    pub(crate) const NONE: Self = Self(0);
    pub(in crate::engine) const INDEX_BITS: u32 = 20;

    #[inline(always)]
    pub(in crate::engine) fn index(self) -> usize {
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
