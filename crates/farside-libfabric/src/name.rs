//! The 64 bytes by which an endpoint is known, and the addresses at which it is called.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;

use farside::Config;
use if_addrs::{IfAddr, Interface};

use crate::error::{Result, system};
use crate::sys::constants::{FI_EINVAL, FI_ENODATA};

/// The most that MPIs make room for.
pub const LEN: usize = 64;
const VERSION: u8 = 1;
/// Of an id. The bits above them hold one more than the launcher's rank, for messages.
const RANDOM_BITS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    /// A name that was made of a node and a service has 0, and means whoever listens there.
    pub id: u64,
    /// Endpoints with the same one share a loopback interface.
    network: [u8; 5],
    port: u16,
    /// Best first. The unspecified address fills the rest.
    addresses: [Ipv6Addr; 3],
}

impl Name {
    pub fn resolve(node: Option<&str>, service: Option<&str>) -> Result<Self> {
        let port = service.map_or(Ok(0), str::parse).or(Err(FI_ENODATA))?;
        let found = node.map(|node| (node, port).to_socket_addrs()).transpose();
        let found = found.or(Err(FI_ENODATA))?.into_iter().flatten().map(|found| found.ip());
        Ok(Self { id: 0, network: [0; 5], port, addresses: first_few(found) })
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION], bytes) = bytes.split_first_chunk()? else { return None };
        let (id, bytes) = bytes.split_first_chunk()?;
        let (network, bytes) = bytes.split_first_chunk()?;
        let (port, bytes) = bytes.split_first_chunk()?;
        let (addresses, []) = bytes.as_chunks::<16>() else { return None };
        Some(Self {
            id: u64::from_le_bytes(*id),
            network: *network,
            port: u16::from_le_bytes(*port),
            addresses: <[_; 3]>::try_from(addresses).ok()?.map(Ipv6Addr::from),
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let (id, port) = (self.id.to_le_bytes(), self.port.to_le_bytes());
        let addresses = self.addresses.map(|address| address.octets());
        [&[VERSION][..], &id, &self.network, &port, addresses.as_flattened()].concat()
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.into_iter().filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_canonical())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ip = self.addresses().next().unwrap_or(Ipv4Addr::LOCALHOST.into());
        write!(f, "farside://{}", SocketAddr::new(ip, self.port))?;
        (self.id >> RANDOM_BITS).checked_sub(1).map_or(Ok(()), |rank| write!(f, " (rank {rank})"))
    }
}

fn first_few(mut all: impl Iterator<Item = IpAddr>) -> [Ipv6Addr; 3] {
    std::array::from_fn(|_| match all.next() {
        Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped(),
        Some(IpAddr::V6(ip)) => ip,
        None => Ipv6Addr::UNSPECIFIED,
    })
}

/// This host's network.
pub struct Host {
    interfaces: Vec<Interface>,
    network: [u8; 5],
    /// Those that it advertises, best first.
    addresses: Vec<IpAddr>,
}

impl Host {
    pub fn new(config: &Config) -> Result<Self> {
        // A sandbox may hide them, and then loopback still works.
        let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        interfaces.retain(|it| !matches!(it.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let mut hasher = DefaultHasher::new();
        std::fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
        std::fs::metadata("/proc/thread-self/ns/net").map(|it| it.ino()).ok().hash(&mut hasher);
        // Machines restored from one snapshot differ only in their addresses.
        interfaces.iter().for_each(|it| it.ip().hash(&mut hasher));
        let hash = hasher.finish().to_le_bytes();

        interfaces.sort_by_key(|it| (!it.is_oper_up(), it.ip().is_ipv6()));
        let setting = config.get("interfaces").map_err(crate::error::logged)?;
        let mut addresses = Vec::new();
        for name in setting.value().split(',') {
            let is_auto = name == setting.default();
            let is_chosen =
                |it: &&Interface| if is_auto { !it.is_loopback() } else { it.name == name };
            let count = addresses.len();
            addresses.extend(interfaces.iter().filter(is_chosen).map(Interface::ip));
            if addresses.len() == count && !is_auto {
                tracing::error!(
                    "FARSIDE_INTERFACES names {name:?}, which has no routable address here"
                );
                return Err(FI_EINVAL);
            }
        }
        Ok(Self { interfaces, network: std::array::from_fn(|index| hash[index]), addresses })
    }

    /// Where an endpoint should try to listen, in turn.
    pub fn places(&self, source: Option<Name>) -> Vec<SocketAddr> {
        let mut ips: Vec<_> = source.iter().flat_map(Name::addresses).collect();
        if ips.is_empty() {
            ips = match self.addresses.iter().all(IpAddr::is_loopback) {
                true => vec![Ipv4Addr::LOCALHOST.into()],
                false => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
            };
        }
        let port = source.map_or(0, |source| source.port);
        ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect()
    }

    /// A new name for an endpoint that listens at `place`.
    pub fn name(&self, place: SocketAddr) -> Result<Name> {
        let random = getrandom::u64().map_err(|cause| {
            system("get random bytes", std::io::Error::other(cause.to_string()))
        })?;
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"].into_iter().find_map(number);
        let id = rank.map_or(0, |rank| u64::from(rank) + 1) << RANDOM_BITS
            | (random >> (64 - RANDOM_BITS)).max(1);
        let fits = |ip: &IpAddr| place.is_ipv6() || ip.is_ipv4();
        let (network, addresses) = match place.ip().is_unspecified() {
            true => (self.network, first_few(self.addresses.iter().copied().filter(fits))),
            false => ([0; 5], first_few([place.ip()].into_iter())),
        };
        Ok(Name { id, network, port: place.port(), addresses })
    }

    /// The addresses at which to call `name`, most promising first. There is at least one.
    pub fn routes(&self, name: &Name) -> Vec<SocketAddr> {
        let mut ips: Vec<_> = name.addresses().collect();
        if name.network == self.network || ips.is_empty() {
            ips = vec![Ipv4Addr::LOCALHOST.into()];
        }
        // An address that this host has too, such as a container bridge's, leads back here.
        let has = |ip: IpAddr| self.interfaces.iter().any(|own| own.ip() == ip);
        ips.sort_by_key(|ip| (has(*ip), !self.interfaces.iter().any(|own| is_neighbour(own, *ip))));
        ips.into_iter().map(|ip| SocketAddr::new(ip, name.port)).collect()
    }
}

fn is_neighbour(own: &Interface, ip: IpAddr) -> bool {
    match (&own.addr, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_a_name_only_with_its_length_and_version_and_then_come_back_unchanged() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..2 * LEN).cycle().take(20_000) {
            let mut bytes: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
            bytes.iter_mut().take(1).for_each(|version| *version %= 3);
            let is_name = len == LEN && bytes[0] == VERSION;
            assert_eq!(Name::from_bytes(&bytes).map(Name::to_bytes), is_name.then_some(bytes));
        }
    }
}
