//! How large queues and buffers may be on an adapter, under the locked-memory limit.
//!
//! An adapter's own rings are locked memory too. No call tells their size, so they are counted as
//! mlx5 lays them out.

use std::fs;
use std::sync::OnceLock;

use farside_verbs::DeviceAttributes;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// What a send queue's entry holds before its inline bytes: room for binding a window, and a length.
const SEND_OVERHEAD: usize = 196;
const RECEIVE_ENTRY: usize = 16;
const COMPLETION_ENTRY: usize = 64;
const PAGE: usize = 4096;
/// A worker's first block of buffers, and its probe's page.
const FIRST_BUFFERS: usize = 136 << 10;
/// The receive and staging buffers that a queue pair always has.
const OWN_BUFFERS: usize = 42 << 10;

/// Send depths and inline sizes, largest first. Each after the first fills a ring exactly.
const SEND_QUEUES: [(u32, u32); 7] =
    [(256, 1024), (256, 828), (256, 316), (128, 316), (64, 316), (64, 60), (32, 60)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueSizes {
    pub(crate) send_depth: u32,
    pub(crate) receive_depth: u32,
    /// The inline size to ask for. The adapter may give less.
    pub(crate) inline: u32,
    /// The entries of a completion queue.
    pub(crate) completions: u32,
    /// What a worker may lock for receive and staging buffers, beyond each queue pair's own.
    pub(crate) buffer_bytes: usize,
}

impl QueueSizes {
    pub(super) fn new(device: &DeviceAttributes, limit: Option<usize>) -> Self {
        let limit = limit.unwrap_or(usize::MAX);
        let fits = |&(depth, inline): &(u32, u32)| send_ring(depth, inline) <= limit / 256;
        let (send_depth, inline) =
            SEND_QUEUES.into_iter().find(fits).unwrap_or(SEND_QUEUES[SEND_QUEUES.len() - 1]);
        // A ring has a power of two of entries, of which one stays empty.
        let ring = (limit / 64 / COMPLETION_ENTRY).clamp(512, 8192);
        let completions = ((1 << ring.ilog2()) - 1).min(device.max_cqe).max(2);
        let deepest = device.max_qp_wr.min(completions / 2).max(1);
        Self {
            send_depth: send_depth.min(deepest),
            receive_depth: deepest.min(256),
            inline,
            completions,
            buffer_bytes: (limit / 8).clamp(128 << 10, 8 << 20) / PAGE * PAGE,
        }
    }

    /// What a worker locks for its first queue pair on an adapter.
    pub(super) fn least(&self) -> usize {
        self.completion_ring() + self.queue_pair_rings() + FIRST_BUFFERS
    }

    /// What the adapter locks for one queue pair.
    fn queue_pair_rings(&self) -> usize {
        let receives = (self.receive_depth as usize).next_power_of_two() * RECEIVE_ENTRY;
        (send_ring(self.send_depth, self.inline) + receives).next_multiple_of(PAGE)
    }

    /// What the adapter locks for one completion queue.
    fn completion_ring(&self) -> usize {
        (self.completions as usize + 1).next_power_of_two() * COMPLETION_ENTRY
    }
}

/// The locked-memory limit, the most that a busy worker locks on this device beside its queue pairs,
/// and what each of those locks. It is for `farside doctor`, and no part of the stable interface.
#[doc(hidden)]
pub fn locked_memory_budget(device: &DeviceAttributes) -> Option<[usize; 3]> {
    let limit = locked_memory_limit()?;
    let sizes = QueueSizes::new(device, Some(limit));
    let worker = sizes.completion_ring() + sizes.buffer_bytes + PAGE;
    Some([limit, worker, sizes.queue_pair_rings() + OWN_BUFFERS])
}

fn send_ring(depth: u32, inline: u32) -> usize {
    (depth as usize * (SEND_OVERHEAD + inline as usize).next_multiple_of(64)).next_power_of_two()
}

/// How many bytes this process may lock, as it was when first asked. `None` if there is no limit.
pub(crate) fn locked_memory_limit() -> Option<usize> {
    static LIMIT: OnceLock<Option<usize>> = OnceLock::new();
    *LIMIT.get_or_init(|| {
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())?;
        usize::try_from(limit).ok()
    })
}

/// The kernel honours `CAP_IPC_LOCK` only in the first user namespace, which maps every user.
fn is_exempt() -> bool {
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_all)
}
