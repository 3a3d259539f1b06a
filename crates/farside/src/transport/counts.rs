//! What links count.

use crate::route::Path;

/// A link's share of an endpoint's counters.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkCounts {
    pub(crate) posts: u64,
    pub(crate) work_requests: u64,
    pub(crate) inlined: u64,
    pub(crate) signalled: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
}

impl std::ops::Add for LinkCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            posts: self.posts + other.posts,
            work_requests: self.work_requests + other.work_requests,
            inlined: self.inlined + other.inlined,
            signalled: self.signalled + other.signalled,
            bytes_sent: self.bytes_sent + other.bytes_sent,
            bytes_received: self.bytes_received + other.bytes_received,
        }
    }
}

/// The state of one of an endpoint's rails, and what it has carried.
///
/// The peer's own puts and gets are not counted, since they pass without this side's CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailCounters {
    /// Its local end.
    pub path: Path,
    /// Why it is out of use, if it is.
    pub failure: Option<String>,
    /// How often it has been lost.
    pub losses: u64,
    /// Bytes of puts, messages and frame headers that left through it.
    pub bytes_sent: u64,
    /// Bytes of gets, messages and frame headers that came through it.
    pub bytes_received: u64,
    /// Verbs send requests posted.
    pub work_requests: u64,
}
