//! A snapshot of a worker, for an operator.

use std::net::SocketAddr;

use super::Engine;
use super::peer::{Counters, EndpointId};
use crate::protocol::transport::Transport;
use crate::transport::counts::RailCounters;

/// What a worker has done, and what it holds now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metrics {
    /// The sum over all endpoints that it has ever had.
    pub counters: Counters,
    /// Operations that have not ended.
    pub unfinished: usize,
    /// Those of them that are receives without a message.
    pub posted_receives: usize,
    /// Messages that have come or been announced, and that nobody has received. Some may be from endpoints that are gone.
    pub unexpected_messages: usize,
    /// What they count for against the limit.
    pub unexpected_bytes: usize,
    /// That limit: `FARSIDE_UNEXPECTED_LIMIT`.
    pub unexpected_limit: usize,
    /// The memory of the whole process that is pinned for adapters, by the kernel's count.
    pub pinned_bytes: u64,
    /// Its endpoints that have not ended.
    pub endpoints: Vec<EndpointMetrics>,
}

/// What one endpoint has done, and what it holds now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointMetrics {
    /// Its id.
    pub id: EndpointId,
    /// The peer's address.
    pub peer_addr: SocketAddr,
    /// The transport that it uses.
    pub transport: Transport,
    /// What it has done so far.
    pub counters: Counters,
    /// The state of each of its rails, and what that has carried.
    pub rails: Vec<RailCounters>,
    /// Its share of [`Metrics::unexpected_messages`].
    pub unexpected_messages: usize,
    /// Its share of [`Metrics::unexpected_bytes`].
    pub unexpected_bytes: usize,
    /// Whether the peer holds further messages back, because this worker has no room for them.
    pub peer_holds_back: bool,
    /// Sends that wait for credit from the peer.
    pub sends_awaiting_credit: usize,
    /// Sends that have been announced, and wait for their receives or are moving.
    pub sends_announced: usize,
    /// Short frames that wait for room in the link.
    pub queued_frames: usize,
    /// Bytes of long transfers that wait for their turn.
    pub queued_bytes: usize,
}

impl Engine {
    pub(crate) fn metrics(&self, pinned_bytes: u64) -> Metrics {
        let (shares, mut counters, mut endpoints) =
            (self.inbox.shares(), self.forgotten, Vec::new());
        for (_, peer) in &self.peers.slab {
            let (own, share) =
                (self.counters(peer.id), shares.get(&peer.id).copied().unwrap_or_default());
            counters = counters.plus(&own);
            endpoints.extend((!peer.is_down()).then(|| EndpointMetrics {
                id: EndpointId(peer.id.0),
                peer_addr: peer.info.address,
                transport: peer.info.transport,
                counters: own,
                rails: peer.link.rails(),
                unexpected_messages: share.messages,
                unexpected_bytes: share.bytes,
                peer_holds_back: self.inbox.is_holding(peer.id),
                sends_awaiting_credit: peer.outbox.queued(),
                sends_announced: peer.outbox.undelivered() - peer.outbox.queued(),
                queued_frames: peer.control.len(),
                queued_bytes: peer.bulk.backlog,
            }));
        }
        Metrics {
            counters,
            unfinished: self.operations.unfinished().count(),
            posted_receives: self.inbox.receives.len(),
            unexpected_messages: shares.values().map(|share| share.messages).sum(),
            unexpected_bytes: shares.values().map(|share| share.bytes).sum(),
            unexpected_limit: self.inbox.budget.cap(),
            pinned_bytes,
            endpoints,
        }
    }
}
