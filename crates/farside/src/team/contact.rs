//! What a rank tells the others about itself, and the addresses at which they then call it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;

use if_addrs::{IfAddr, Interface};

use super::form::taken;
use super::wire::{Reader, Writer, malformed};
use crate::collective::tuning::FINGERPRINT;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::transport::Transport;

/// A host with more addresses advertises its best ones.
const MOST_ADDRESSES: usize = 16;

pub(super) struct Contact {
    rank: usize,
    /// What must be equal on all ranks.
    build: u64,
    algorithms: Vec<u8>,
    /// Rank 0's becomes the job's identity.
    pub nonce: u64,
    /// Ranks with the same one share a loopback interface. Whether they can share memory too is
    /// found out by trying.
    pub network: u64,
    pub allows_shm: bool,
    /// Where it listens: on a loopback address, or on all.
    place: SocketAddr,
    /// Best first.
    addresses: Vec<IpAddr>,
    /// Whether the first address is known to reach another rank, or was chosen by the user.
    trusted: bool,
    /// Of this rank's own host. They are not sent.
    interfaces: Vec<Interface>,
}

impl Contact {
    /// `proven` is this rank's address on the network that the ranks met over.
    pub fn new(
        rank: usize,
        config: &Config,
        place: SocketAddr,
        proven: Option<IpAddr>,
    ) -> Result<Self> {
        let interfaces = interfaces()?;
        let mut addresses = chosen(&interfaces, config)?;
        if let Some(proven) = proven.filter(|proven| {
            config.interfaces.is_empty() || addresses.contains(proven) && is_link_local(*proven)
        }) {
            addresses.retain(|address| *address != proven);
            addresses.insert(0, proven);
        }
        // A caller would have to try any other link-local one through each of its interfaces.
        if addresses.iter().any(|address| !is_link_local(*address)) {
            addresses.retain(|address| !is_link_local(*address) || Some(*address) == proven);
        }
        addresses.truncate(MOST_ADDRESSES);
        Ok(Self {
            rank,
            build: hash((env!("CARGO_PKG_VERSION"), FINGERPRINT, cfg!(target_endian = "big"))),
            algorithms: config.algorithms.to_string().into_bytes(),
            nonce: u64::from_le_bytes(crate::sys::random()?),
            network: network(&interfaces),
            allows_shm: config.transports.contains(&Transport::Shm),
            place,
            addresses,
            trusted: proven.is_some() || !config.interfaces.is_empty(),
            interfaces,
        })
    }

    /// A rank that listens on the port of its number, on a host with one address of each family.
    #[cfg(any(test, fuzzing))]
    pub fn simulated(rank: usize, host: usize) -> Self {
        let v4 = Ipv4Addr::from_bits(0xc612_0000 + host as u32);
        Self {
            rank,
            build: 0,
            algorithms: b"auto".into(),
            nonce: rank as u64,
            network: host as u64,
            allows_shm: true,
            place: (std::net::Ipv6Addr::UNSPECIFIED, rank as u16).into(),
            addresses: vec![v4.into(), [0x2001, 0xdb8, 0, 0, 0, 0, 1, host as u16].into()],
            trusted: true,
            interfaces: Vec::new(),
        }
    }

    /// The `network` of this thread.
    pub fn network() -> Result<u64> {
        Ok(network(&interfaces()?))
    }

    pub fn encode(&self) -> Vec<u8> {
        let flags = u64::from(self.allows_shm) | u64::from(self.trusted) << 1;
        let numbers = [self.build, self.rank as u64, self.nonce, self.network, flags];
        let writer = numbers.into_iter().fold(Writer::default(), Writer::number);
        let writer = writer.bytes(&self.algorithms).bytes(self.place.to_string().as_bytes());
        writer
            .list(&self.addresses, |writer, address| writer.bytes(address.to_string().as_bytes()))
            .0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let r = &mut Reader(bytes);
        let (build, rank, nonce, network, flags) =
            (r.number()?, r.index()?, r.number()?, r.number()?, r.number()?);
        Some(Self {
            build,
            rank,
            nonce,
            network,
            allows_shm: flags & 1 != 0,
            trusted: flags & 2 != 0,
            algorithms: r.bytes()?.to_vec(),
            place: str::from_utf8(r.bytes()?).ok()?.parse().ok()?,
            addresses: r.list(|r| str::from_utf8(r.bytes()?).ok()?.parse().ok())?,
            interfaces: Vec::new(),
        })
    }

    /// Reads the contact of `rank`, which must come from the same build.
    pub fn read(&self, rank: usize, bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).filter(|other| other.build == self.build).ok_or_else(|| malformed(rank))
    }

    /// Reads every rank's contact, and checks that each can work with this one.
    pub fn directory(self, contacts: &[Vec<u8>], zone: Option<u32>) -> Result<Directory> {
        let check = |(rank, bytes): (usize, &Vec<u8>)| {
            let other = self.read(rank, bytes)?;
            if other.rank != rank {
                let text = format!(
                    "rank {} was found in the place of rank {rank} (give each process its own rank)",
                    other.rank
                );
                return Err(Error::new(ErrorKind::InvalidInput, text));
            } else if other.algorithms != self.algorithms {
                let text = format!(
                    "FARSIDE_ALGORITHMS differs between ranks {} and {rank} (give all ranks the same)",
                    self.rank
                );
                return Err(Error::new(ErrorKind::InvalidSetting, text));
            } else if rank == self.rank && other.nonce != self.nonce {
                return Err(taken(rank));
            }
            Ok(other)
        };
        let contacts = contacts.iter().enumerate().map(check).collect::<Result<_>>()?;
        Ok(Directory { own: self, contacts, zone })
    }

    /// The addresses at which this rank calls `other`, most promising first. `zone` is the interface
    /// for link-local ones, if the meeting has shown that.
    pub fn routes_to(&self, other: &Self, zone: Option<u32>) -> Vec<SocketAddr> {
        let (place, own) = (other.place, &self.interfaces);
        if place.ip().is_loopback() {
            return vec![place];
        }
        let mut addresses = other.addresses.clone();
        addresses.retain(|address| place.is_ipv6() || address.is_ipv4());
        if other.network == self.network {
            addresses.insert(0, Ipv4Addr::LOCALHOST.into());
        } else {
            // An address that this host has too, such as a container bridge's, leads back here.
            let is_elsewhere = |own: &Interface, address| {
                is_link_local(address) && zone.is_some_and(|_| own.index != zone)
            };
            addresses.retain(|address| {
                own.iter().all(|own| own.ip() != *address || is_elsewhere(own, *address))
            });
            let unproven =
                usize::from(other.trusted && addresses.first() == other.addresses.first())
                    .min(addresses.len());
            addresses[unproven..]
                .sort_by_key(|address| !own.iter().any(|own| is_neighbour(own, *address)));
        }
        let linked = || {
            own.iter().filter(|own| is_link_local(own.ip())).filter_map(|own| own.index).collect()
        };
        let zones: std::collections::BTreeSet<u32> = zone.map_or_else(linked, |zone| [zone].into());
        let routes = |address| match address {
            IpAddr::V6(ip) if is_link_local(address) => zones
                .iter()
                .map(|zone| SocketAddrV6::new(ip, place.port(), 0, *zone).into())
                .collect(),
            _ => vec![SocketAddr::new(address, place.port())],
        };
        addresses.into_iter().flat_map(routes).collect()
    }
}

/// Every rank's contact.
pub(super) struct Directory {
    own: Contact,
    contacts: Vec<Contact>,
    zone: Option<u32>,
}

impl Directory {
    pub fn rank(&self) -> usize {
        self.own.rank
    }

    pub fn size(&self) -> usize {
        self.contacts.len()
    }

    pub fn contacts(&self) -> &[Contact] {
        &self.contacts
    }

    pub fn addresses(&self, rank: usize) -> Vec<SocketAddr> {
        self.own.routes_to(&self.contacts[rank], self.zone)
    }
}

fn network(interfaces: &[Interface]) -> u64 {
    let kernel = std::fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace =
        std::fs::metadata("/proc/thread-self/ns/net").map(|namespace| namespace.ino()).ok();
    // Machines restored from one snapshot differ only in their addresses. Link-local ones come and
    // go with containers.
    let addresses: Vec<_> =
        interfaces.iter().map(Interface::ip).filter(|ip| !is_link_local(*ip)).collect();
    hash((kernel, namespace, addresses))
}

fn hash(value: impl std::fmt::Debug) -> u64 {
    Reader(blake3::hash(format!("{value:?}").as_bytes()).as_bytes()).number().unwrap_or(0)
}

/// A sandbox may hide them, and then loopback still works.
fn interfaces() -> Result<Vec<Interface>> {
    if_addrs::get_if_addrs().or_else(|cause| match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => {
            Err(Error::system("list the network interfaces", cause))
        }
        _ => Ok(Vec::new()),
    })
}

/// Whether it means nothing without an interface of the caller's own.
fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(ip) if ip.is_unicast_link_local())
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

fn is_neighbour(own: &Interface, address: IpAddr) -> bool {
    match (&own.addr, address) {
        (IfAddr::V4(own), IpAddr::V4(address)) => own.ip & own.netmask == address & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(address)) => own.ip & own.netmask == address & own.netmask,
        _ => false,
    }
}
