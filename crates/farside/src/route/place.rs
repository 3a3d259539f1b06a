//! Where a context runs in its host, and its turn among the host's other contexts.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farside_verbs::Device;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::candidate::Candidate;
use crate::config::Config;
use crate::sys::Fd;

/// Contexts beyond this many take their turn from their process id.
const MOST_ORDINALS: usize = 256;

#[derive(Debug)]
pub(super) struct Place {
    /// Those that the thread which made the context could run on.
    cpus: Option<CpuSet>,
    /// A number that no other context with the same near ports has, and the socket that holds it.
    ordinal: OnceLock<(usize, Option<Fd>)>,
    connections: AtomicUsize,
}

impl Place {
    pub(super) fn here() -> Self {
        Self { cpus: sched_getaffinity(None).ok(), ordinal: OnceLock::new(), connections: 0.into() }
    }

    /// Whether the device is known to be on another NUMA node than the context's memory or CPUs.
    pub(super) fn is_far(&self, device: &Device, config: &Config) -> bool {
        if let Some(wanted) = config.numa_node {
            return device.numa_node().is_some_and(|node| node != wanted);
        }
        let (Some(own), local) = (&self.cpus, device.local_cpus()) else { return false };
        !local.is_empty() && !local.iter().any(|&cpu| cpu < CpuSet::MAX_CPU && own.is_set(cpu))
    }

    /// Which of several equal rails the next connection starts with. The contexts of a host begin
    /// at different ones, and each moves on by one at every connection.
    pub(super) fn next_turn(&self, candidates: &[Candidate]) -> usize {
        let near = candidates.iter().filter(|it| !it.is_far);
        let mut ports = Vec::from_iter(near.map(|it| format!("{}:{}", it.device, it.address.port)));
        ports.sort();
        ports.dedup();
        if ports.len() == 1 {
            return 0;
        }
        self.ordinal.get_or_init(|| claim_ordinal(&ports)).0
            + self.connections.fetch_add(1, Relaxed)
    }
}

/// An abstract socket's name needs no file, and is free again when its process ends. Nothing can
/// connect to it, since it does not listen.
fn claim_ordinal(ports: &[String]) -> (usize, Option<Fd>) {
    let group = blake3::hash(ports.join(",").as_bytes()).to_hex();
    let claim = || {
        let flags = SocketFlags::CLOEXEC;
        let socket =
            Fd::new(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?);
        let ordinal = (0..MOST_ORDINALS).find(|ordinal| {
            let name = format!("farside-rails-{}-{ordinal}", &group[..16]);
            SocketAddrUnix::new_abstract_name(name.as_bytes())
                .is_ok_and(|name| bind(&socket, &name).is_ok())
        })?;
        Some((ordinal, Some(socket)))
    };
    claim().unwrap_or((std::process::id() as usize, None))
}
