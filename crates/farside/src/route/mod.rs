//! Finds the verbs routes to a peer, and proves them. Each becomes a rail.
//!
//! Both sides list the addresses that their ports could send from. The client ranks the pairs, and
//! the two try them in rounds: RDMA-CM supplies each path if it can, and a transfer on temporary
//! queue pairs decides. All of this blocks, and runs on a handshake thread.

mod adapter;
mod attempt;
mod candidate;
mod cm;
mod conversation;
mod events;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod history;
mod negotiate;
mod place;
mod proof;
mod rank;
mod sizes;
#[cfg(test)]
pub(crate) mod tests;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use farside_verbs::{self as verbs, QueuePair};

pub(crate) use adapter::{Adapter, Adapters};
use candidate::{Candidate, Offer};
pub(crate) use conversation::Talk;
pub(crate) use negotiate::negotiate;
pub use sizes::locked_memory_budget;
pub(crate) use sizes::{QueueSizes, locked_memory_limit};

use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// The local end of an RDMA connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The device's name, as in `mlx5_0`.
    pub device: String,
    /// The device's port, from 1.
    pub port: u8,
    /// The entry of the port's GID table that packets are sent from.
    pub gid_index: u8,
    /// That GID. On RoCE it is an IP address, with IPv4 mapped into IPv6.
    pub gid: Ipv6Addr,
    /// The most payload in one packet, in bytes.
    pub mtu: u32,
}

/// A way to one peer that has carried data. It holds nothing of the kernel's but the adapter.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) adapter: Arc<Adapter>,
    /// The most bytes in one request: the least of both ports.
    pub(crate) max_message: usize,
    pub(crate) peer_has_atomics: bool,
    gbps: u16,
    queue_pairs: u8,
    peer: verbs::PortAddress,
    gid: verbs::Gid,
    gid_kind: verbs::GidType,
    path: verbs::Path,
}

/// Why verbs is passed over for a peer.
#[derive(Clone, Debug)]
pub(crate) struct Unusable {
    pub(crate) reason: String,
    /// Whether this side has an active port, so that its user probably expects RDMA.
    pub(crate) had_active_port: bool,
}

impl Route {
    fn new(
        adapter: &Arc<Adapter>,
        ends: [&Candidate; 2],
        mut path: verbs::Path,
        config: &Config,
    ) -> Self {
        let [local, remote] = ends;
        path.initiator_depth = remote.address.responder_depth;
        path.responder_depth = local.address.responder_depth;
        (path.ack_timeout, path.retries) = retransmission(config.rdma_timeout);
        // A missing receive is waited for without end, in steps of 0.64 ms.
        (path.rnr_retries, path.rnr_timer) = (7, 12);
        Self {
            adapter: adapter.clone(),
            max_message: local.max_message.min(remote.max_message) as usize,
            peer_has_atomics: remote.has_atomics,
            gbps: local.gbps.min(remote.gbps),
            queue_pairs: config.queue_pairs,
            peer: remote.address,
            gid: local.address.gid,
            gid_kind: local.kind,
            path,
        }
    }

    /// A route from an adapter to itself. It is not proved, because it never leaves the adapter.
    pub(crate) fn loopback(adapter: &Arc<Adapter>, config: &Config) -> Result<Self> {
        let mut offer = Offer::gather(std::slice::from_ref(adapter), config);
        offer.shortlist(None);
        let unusable = |why: &str| {
            let text = format!("cannot connect {} to itself: {why}", adapter.name);
            Error::new(ErrorKind::Unreachable, text)
        };
        let end = offer.candidates.first();
        let end = end.ok_or_else(|| unusable(&offer.lacks.join("; ")))?;
        if !end.allowed {
            return Err(config.refuse("gid_index", format!("try {end}")));
        }
        let path = verbs::Path::between(&end.address, &end.address);
        let path = path.and_then(|path| offer.marks.apply(adapter, path));
        Ok(Self::new(adapter, [end, end], path.map_err(from_verbs)?, config))
    }

    pub(crate) fn path(&self) -> Path {
        Path {
            device: self.adapter.name.clone(),
            port: self.path.port,
            gid_index: self.path.gid_index,
            gid: self.gid.0.into(),
            mtu: self.path.mtu.bytes().unwrap_or(0),
        }
    }

    /// The nominal bytes a second of the slower port. One that does not tell counts as 1 Gb/s.
    pub(crate) fn speed(&self) -> u64 {
        u64::from(self.gbps.max(1)) * 125_000_000
    }

    /// How many queue pairs both ends make on it.
    pub(crate) fn queue_pairs(&self) -> usize {
        self.queue_pairs.into()
    }

    /// Has the next connection prove this route again. A cable can fail without an event.
    pub(crate) fn forget_proof(&self) {
        self.adapter.history.forget(&self.peer);
    }

    /// The port to build a queue pair on.
    pub(crate) fn port(&self) -> u8 {
        self.path.port
    }

    /// Makes a fresh queue pair ready to send to the peer's.
    pub(crate) fn connect(
        &self,
        pair: &QueuePair,
        local_psn: u32,
        remote_qpn: u32,
        remote_psn: u32,
    ) -> Result<()> {
        let mut path = self.path;
        if path.global {
            path.gid_index = self.gid_slot()?;
        }
        if self.gid_kind == verbs::GidType::ROCE_V2 {
            path.flow_label = flow_label(path.flow_label, pair.number());
        }
        pair.connect(&path, local_psn, remote_qpn, remote_psn).map_err(from_verbs)
    }

    /// Where the GID is now. An address that was removed and came back may have another index.
    fn gid_slot(&self) -> Result<u8> {
        let (name, port, chosen) = (&self.adapter.name, self.path.port, self.path.gid_index);
        let entries = self.adapter.device.gids(port).map_err(from_verbs)?;
        let is_v2 = |kind| kind == verbs::GidType::ROCE_V2;
        let same = entries
            .iter()
            .filter(|it| it.gid == self.gid && is_v2(it.kind) == is_v2(self.gid_kind));
        let indices = same.filter_map(|entry| u8::try_from(entry.index).ok());
        indices.min_by_key(|&index| index != chosen).ok_or_else(|| {
            let text = format!(
                "{name}:{port} no longer has the address {} (connect again)",
                self.gid.ip()
            );
            Error::new(ErrorKind::Unreachable, text)
        })
    }
}

/// The ACK timeout and retry count with which an adapter gives up after about `total`.
fn retransmission(total: Duration) -> (u8, u8) {
    let tries = |exponent: u8| (total.as_nanos() + (2048 << exponent)) / (4096 << exponent);
    // Seven retries would be endless on Soft-RoCE.
    let exponent = (1..31).find(|&exponent| tries(exponent) <= 7).unwrap_or(31);
    (exponent, tries(exponent).clamp(1, 7) as u8 - 1)
}

/// RoCE v2 folds the label into the 14 free bits of the UDP source port, by which switches tell
/// flows apart. RDMA-CM gives one label for the whole route, so the queue pair's number is added.
fn flow_label(of_route: u32, queue_pair: u32) -> u32 {
    1 << 14 | of_route.wrapping_add(queue_pair) & 0x3fff
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (device, port, index, mtu) = (&self.device, self.port, self.gid_index, self.mtu);
        let gid: IpAddr = self.gid.to_canonical();
        write!(f, "{device}:{port}, GID {index} ({gid}), MTU {mtu}")
    }
}

/// The library's error for one of the verbs crate's.
pub(crate) fn from_verbs(error: verbs::Error) -> Error {
    let kind = match error.kind() {
        verbs::ErrorKind::LimitExceeded => ErrorKind::LimitExceeded,
        verbs::ErrorKind::Unsupported => ErrorKind::Unsupported,
        verbs::ErrorKind::Unreachable => ErrorKind::Unreachable,
        verbs::ErrorKind::TimedOut => ErrorKind::TimedOut,
        verbs::ErrorKind::Forked => ErrorKind::Forked,
        _ => ErrorKind::System,
    };
    Error::new(kind, error.to_string()).with_os_error(error.errno())
}
