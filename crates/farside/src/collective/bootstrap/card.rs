//! What a rank tells the others about itself, and what they make of it.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use if_addrs::{IfAddr, Interface};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::collective::tuning::FINGERPRINT;
use crate::collective::wire::{Reader, Writer, malformed};
use crate::{Config, Error, ErrorKind, Result, Transport};

/// A host with more addresses advertises its best ones.
const MOST_ADDRESSES: usize = 16;

pub(super) struct Card {
    rank: usize,
    /// What must be equal on all ranks.
    build: u64,
    algorithms: Vec<u8>,
    /// Rank 0's becomes the job's identity.
    pub nonce: u64,
    kernel: u64,
    /// Ranks with the same one share a loopback interface. Whether they can share memory too is
    /// found out by trying.
    pub network: u64,
    pub allows_shm: bool,
    cpus: Vec<usize>,
    /// Best first.
    addresses: Vec<IpAddr>,
    /// Whether the first address is known to reach another rank, or was chosen by the user.
    trusted: bool,
}

impl Card {
    /// `proven` is this rank's address on the network that the ranks met over.
    pub fn new(rank: usize, config: &Config, proven: Option<IpAddr>) -> Result<Self> {
        let interfaces = interfaces();
        let mut addresses = chosen(&interfaces, config)?;
        let proven =
            proven.and_then(|proven| addresses.iter().position(|address| *address == proven));
        if let Some(index) = proven.filter(|_| config.interfaces.is_empty()) {
            addresses[..=index].rotate_right(1);
        }
        addresses.truncate(MOST_ADDRESSES);
        let kernel = hash(std::fs::read("/proc/sys/kernel/random/boot_id").ok());
        let namespace =
            std::fs::metadata("/proc/thread-self/ns/net").map(|namespace| namespace.ino()).ok();
        // Machines restored from one snapshot differ only in their addresses.
        let all: Vec<_> = interfaces.iter().map(Interface::ip).collect();
        let allowed = sched_getaffinity(None).unwrap_or_default();
        Ok(Self {
            rank,
            build: hash((env!("CARGO_PKG_VERSION"), FINGERPRINT, cfg!(target_endian = "big"))),
            algorithms: config.algorithms.to_string().into_bytes(),
            nonce: u64::from_le_bytes(crate::sys::random()?),
            kernel,
            network: hash((kernel, namespace, all)),
            allows_shm: config.transports.contains(&Transport::Shm),
            cpus: (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect(),
            addresses,
            trusted: proven.is_some() || !config.interfaces.is_empty(),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let numbers = [
            self.build,
            self.rank as u64,
            self.nonce,
            self.kernel,
            self.network,
            self.allows_shm.into(),
            self.trusted.into(),
        ];
        let mut mask = vec![0u8; self.cpus.last().map_or(0, |last| last / 8 + 1)];
        self.cpus.iter().for_each(|cpu| mask[cpu / 8] |= 1 << (cpu % 8));
        let writer = numbers
            .into_iter()
            .fold(Writer::default(), Writer::number)
            .bytes(&self.algorithms)
            .bytes(&mask);
        writer
            .list(&self.addresses, |writer, address| writer.bytes(address.to_string().as_bytes()))
            .0
    }

    /// Reads the card of `rank`, and checks that it can work with this one.
    pub fn decode_peer(&self, rank: usize, bytes: &[u8]) -> Result<Self> {
        let card = Self::decode(&mut Reader(bytes))
            .filter(|card| card.build == self.build)
            .ok_or_else(|| malformed(rank))?;
        if card.rank != rank {
            let text = format!(
                "rank {} was found in the place of rank {rank} (give each process its own rank)",
                card.rank
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if card.algorithms != self.algorithms {
            let text = format!(
                "FARSIDE_ALGORITHMS differs between ranks {} and {rank} (give all ranks the same)",
                self.rank
            );
            return Err(Error::new(ErrorKind::InvalidSetting, text));
        }
        Ok(card)
    }

    pub(super) fn decode(r: &mut Reader) -> Option<Self> {
        let set = |mask: &[u8]| {
            (0..mask.len() * 8).filter(|cpu| mask[cpu / 8] >> (cpu % 8) & 1 == 1).collect()
        };
        Some(Self {
            build: r.number()?,
            rank: r.index()?,
            nonce: r.number()?,
            kernel: r.number()?,
            network: r.number()?,
            allows_shm: r.number()? != 0,
            trusted: r.number()? != 0,
            algorithms: r.bytes()?.to_vec(),
            cpus: set(r.bytes()?),
            addresses: r.list(|r| str::from_utf8(r.bytes()?).ok()?.parse().ok())?,
        })
    }

    /// Whether the ranks under this one's kernel outnumber the CPUs that they may use between them.
    pub fn is_crowded(&self, all: &[Self]) -> bool {
        let here = || all.iter().filter(|card| card.kernel == self.kernel);
        here().count() > here().flat_map(|card| &card.cpus).collect::<HashSet<_>>().len()
    }
}

fn hash(value: impl std::fmt::Debug) -> u64 {
    Reader(blake3::hash(format!("{value:?}").as_bytes()).as_bytes()).number().unwrap_or(0)
}

/// Link-local IPv6 addresses mean nothing without the caller's own interface.
fn interfaces() -> Vec<Interface> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|interface| !matches!(interface.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all
}

fn chosen(interfaces: &[Interface], config: &Config) -> Result<Vec<IpAddr>> {
    if config.interfaces.is_empty() {
        let mut outside: Vec<_> =
            interfaces.iter().filter(|interface| !interface.is_loopback()).collect();
        outside.sort_by_key(|interface| (!interface.is_oper_up(), interface.is_link_local()));
        return Ok(outside.into_iter().map(Interface::ip).collect());
    }
    let mut addresses = Vec::new();
    for name in &config.interfaces {
        let count = addresses.len();
        addresses.extend(
            interfaces.iter().filter(|interface| interface.name == *name).map(Interface::ip),
        );
        if addresses.len() == count {
            let names: std::collections::BTreeSet<_> =
                interfaces.iter().map(|interface| &*interface.name).collect();
            let names = Vec::from_iter(names).join(", ");
            return Err(config.refuse(
                "interfaces",
                format!("no interface named {name:?} has an address (these do: {names})"),
            ));
        }
    }
    Ok(addresses)
}

/// Where to call each rank of the job.
pub(in crate::collective) struct Directory {
    cards: Vec<Card>,
    /// Where each listens: on a loopback address, or on all.
    places: Vec<SocketAddr>,
    rank: usize,
    interfaces: Vec<Interface>,
}

impl Directory {
    pub(super) fn new(rank: usize, cards: Vec<Card>, places: Vec<SocketAddr>) -> Self {
        Self { cards, places, rank, interfaces: interfaces() }
    }

    pub fn size(&self) -> usize {
        self.cards.len()
    }

    /// The addresses to try, most promising first.
    pub fn addresses(&self, rank: usize) -> Vec<SocketAddr> {
        let (card, place) = (&self.cards[rank], self.places[rank]);
        if place.ip().is_loopback() {
            return vec![place];
        }
        let mut addresses = card.addresses.clone();
        addresses.retain(|address| place.is_ipv6() || address.is_ipv4());
        if card.network == self.cards[self.rank].network {
            addresses.insert(0, Ipv4Addr::LOCALHOST.into());
        } else {
            // An address that this host has too, such as a container bridge's, leads back here.
            addresses.retain(|address| self.interfaces.iter().all(|own| own.ip() != *address));
            let unproven = usize::from(card.trusted && addresses.first() == card.addresses.first())
                .min(addresses.len());
            addresses[unproven..].sort_by_key(|address| {
                !self.interfaces.iter().any(|own| is_neighbour(own, *address))
            });
        }
        addresses.into_iter().map(|address| SocketAddr::new(address, place.port())).collect()
    }
}

fn is_neighbour(own: &Interface, address: IpAddr) -> bool {
    match (&own.addr, address) {
        (IfAddr::V4(own), IpAddr::V4(address)) => own.ip & own.netmask == address & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(address)) => own.ip & own.netmask == address & own.netmask,
        _ => false,
    }
}
