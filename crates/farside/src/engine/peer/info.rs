//! What an endpoint's handles know of it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

/// Names an endpoint. No other endpoint of this process ever gets the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(pub(crate) u64);

impl From<EndpointId> for u64 {
    fn from(id: EndpointId) -> Self {
        id.0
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
    /// Times that a send had to ask the peer for credit.
    pub credit_stalls: u64,
    /// The peer's puts that this side's CPU carried out. Those through a mapping or an adapter pass unseen.
    pub puts_served: u64,
    /// The same for its gets.
    pub gets_served: u64,
    /// The same for its atomics.
    pub atomics_served: u64,
    /// Bytes that the served puts wrote here.
    pub bytes_written: u64,
    /// Bytes that the served gets read here.
    pub bytes_read: u64,
}

impl Counters {
    pub(in crate::engine) fn plus(mut self, other: &Self) -> Self {
        macro_rules! add {
            ($($field:ident),*) => {
                let Self { $($field),* } = other;
                $(self.$field = self.$field.wrapping_add(*$field);)*
            };
        }
        add!(
            puts,
            gets,
            atomics,
            messages_sent,
            messages_received,
            bytes_sent,
            bytes_received,
            posts,
            work_requests,
            inlined,
            signalled,
            credit_stalls,
            puts_served,
            gets_served,
            atomics_served,
            bytes_written,
            bytes_read
        );
        self
    }
}

impl MappedCounts {
    pub(in crate::engine) fn load(&self) -> Counters {
        Counters {
            puts: self.puts.load(Relaxed),
            gets: self.gets.load(Relaxed),
            atomics: self.atomics.load(Relaxed),
            bytes_sent: self.bytes_put.load(Relaxed),
            bytes_received: self.bytes_got.load(Relaxed),
            ..Counters::default()
        }
    }
}
