//! GIDs and the tables that hold them.

use std::net::{IpAddr, Ipv6Addr};
use std::{fmt, fs};

use crate::{Context, Error, ErrorKind, GidType, LinkLayer, Port, Result, interfaces, sys};

/// A port's global address. On RoCE it is an IP address, with IPv4 mapped into IPv6.
///
/// It displays as an IPv6 address, as in `::ffff:192.0.2.1`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that it stands for on RoCE.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether it is all zeros, which marks an empty slot.
    pub fn is_zero(self) -> bool {
        self.0 == [0; 16]
    }

    /// An InfiniBand port's empty slots read as its subnet's prefix, with an interface id of zero.
    fn is_hole(self, kind: GidType) -> bool {
        self.is_zero() || (kind == GidType::INFINIBAND && self.0[8..] == [0; 8])
    }

    /// Whether no router forwards it.
    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A filled slot of a port's GID table. Slots change when the host's addresses do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// The protocol that it is used with.
    pub kind: GidType,
    /// The network interface that it belongs to, if it has one in this network namespace.
    pub interface: Option<String>,
    /// Whether it belongs to an interface of another network namespace, such as another container's.
    /// Packets from here should not carry it.
    pub is_foreign: bool,
}

impl GidEntry {
    /// The IP address, unless this is an InfiniBand GID.
    pub fn address(&self) -> Option<IpAddr> {
        (self.kind != GidType::INFINIBAND).then(|| self.gid.ip())
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.index, self.gid.ip(), self.kind)
    }
}

impl Context {
    /// The filled slots of a port's GID table, in order.
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let port = self.port(port)?;
        let mut entries = match self.gids_at_once(port.number)? {
            Some(entries) => entries,
            None => self.gids_one_by_one(&port),
        };
        entries.retain(|entry| !entry.gid.is_hole(entry.kind));
        // The kernel gives an interface's number or name without its namespace, so one that exists
        // here may still be another.
        if entries.iter().any(|entry| entry.interface.is_some())
            && let Some(own) = interfaces::gids()
        {
            for GidEntry { gid, interface, is_foreign, .. } in &mut entries {
                let is_own = |name: &String| own.iter().any(|it| it.0 == *name && it.1 == *gid);
                *is_foreign |= interface.take_if(|name| !is_own(name)).is_some();
            }
        }
        entries.sort_by_key(|entry| entry.index);
        Ok(entries)
    }

    /// One slot of a port's GID table. If it is empty, the error lists those that are not.
    pub fn gid(&self, port: u8, index: u32) -> Result<GidEntry> {
        let all = self.gids(port)?;
        let found = all.iter().find(|entry| entry.index == index).cloned();
        found.ok_or_else(|| {
            let all: Vec<_> = all.iter().map(GidEntry::to_string).collect();
            let all = if all.is_empty() { "none".into() } else { all.join(", ") };
            let text = format!("{}:{port} has no GID {index} (it has {all})", self.name());
            Error::new(ErrorKind::NotFound, text)
        })
    }

    /// The GID most likely to reach `peer`, judged without the routing table: RoCE v2 before v1,
    /// then the peer's address family, a routable address, and the longest prefix in common.
    /// With no peer, IPv4 comes before IPv6. It is never a [foreign](GidEntry::is_foreign) one.
    pub fn best_gid(&self, port: u8, peer: Option<Gid>) -> Result<GidEntry> {
        let rank = |entry: &GidEntry| {
            let (gid, bits) = (entry.gid, |gid: Gid| u128::from_be_bytes(gid.0));
            (
                entry.kind == GidType::ROCE_V1,
                peer.is_some_and(|peer| peer.ip().is_ipv4() != gid.ip().is_ipv4()),
                gid.is_link_local() != peer.is_some_and(Gid::is_link_local),
                peer.map(|peer| (bits(peer) ^ bits(gid)).checked_ilog2()),
                gid.ip().is_ipv6(),
            )
        };
        let own = self.gids(port)?.into_iter().filter(|entry| !entry.is_foreign);
        own.min_by_key(rank).ok_or_else(|| {
            let name = self.name();
            let text = format!("{name}:{port} has no GID (give its network interface an address)");
            Error::new(ErrorKind::NotFound, text)
        })
    }

    fn gids_at_once(&self, port: u8) -> Result<Option<Vec<GidEntry>>> {
        let Some(query) = self.verbs()._ibv_query_gid_table else {
            return Ok(None);
        };
        // The call reports all ports together, and fails if the array is too short for them.
        let ports = self.ports()?;
        let slots = ports.iter().map(|port| port.gid_table_len as usize).sum();
        let mut table = vec![sys::ibv_gid_entry::default(); slots];
        let entry_size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and the table has `slots` entries of that size.
        let filled = unsafe { query(self.raw(), table.as_mut_ptr(), slots, 0, entry_size) };
        // One unreadable slot fails the whole call, and the slower way can step over it.
        let Ok(filled) = usize::try_from(filled) else {
            return Ok(None);
        };
        let entries = table.iter().take(filled);
        let entries = entries.filter(|raw| raw.port_num == u32::from(port));
        let entries = entries.map(|raw| {
            let interface = interfaces::name(raw.ndev_ifindex);
            GidEntry {
                index: raw.gid_index,
                gid: Gid(raw.gid.0),
                kind: GidType::from_code(raw.gid_type),
                is_foreign: raw.ndev_ifindex != 0 && interface.is_none(),
                interface,
            }
        });
        Ok(Some(entries.collect()))
    }

    /// The way that works with any libibverbs: types and interfaces come from sysfs.
    fn gids_one_by_one(&self, port: &Port) -> Vec<GidEntry> {
        let folder = format!("ports/{}/gid_attrs", port.number);
        let folder = self.device().sysfs_folder().join(folder);
        let entry = |index: u32| {
            let mut gid = sys::ibv_gid([0; 16]);
            // SAFETY: the context is open, and `gid` is writable.
            let returned = unsafe {
                (self.verbs().ibv_query_gid)(self.raw(), port.number, index as i32, &raw mut gid)
            };
            if returned != 0 || Gid(gid.0).is_zero() {
                return None;
            }
            let read = |kind| {
                let text = fs::read_to_string(folder.join(format!("{kind}/{index}"))).ok()?;
                Some(text.trim().to_owned())
            };
            let kind = match read("types").as_deref() {
                Some("RoCE v2") => GidType::ROCE_V2,
                _ if port.link_layer == LinkLayer::ETHERNET => GidType::ROCE_V1,
                _ => GidType::INFINIBAND,
            };
            let (gid, interface) = (Gid(gid.0), read("ndevs"));
            Some(GidEntry { index, gid, kind, interface, is_foreign: false })
        };
        (0..port.gid_table_len).filter_map(entry).collect()
    }
}
