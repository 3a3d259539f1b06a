//! The addresses that one side could send from, and the offer that lists them to the other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::{fmt, fs};

use farside_verbs::{self as verbs, Gid, GidEntry, GidType, LinkLayer, Port, PortAddress};
use if_addrs::{IfAddr, Interface};

use super::Adapter;
use super::conversation::{Reader, put_option, put_text};
use crate::config::Config;

/// As many as fit one message, with the longest names.
const MOST_CANDIDATES: usize = 40;

/// One GID of one active port.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Candidate {
    pub(super) adapter: u16,
    pub(super) device: String,
    pub(super) address: PortAddress,
    pub(super) kind: GidType,
    /// The address and prefix length under which RDMA-CM and the routing table know it.
    pub(super) ip: Option<(IpAddr, u8)>,
    pub(super) max_message: u32,
    pub(super) gbps: u16,
    pub(super) has_atomics: bool,
    /// Its place in `FARSIDE_DEVICES` and `FARSIDE_INTERFACES`, from 0.
    pub(super) preference: u8,
    /// Whether the TCP connection uses this address too.
    pub(super) carries_tcp: bool,
    /// False if `FARSIDE_GID_INDEX` names another. It is then offered only as advice.
    pub(super) allowed: bool,
    /// Whether `FARSIDE_DEVICES` names it.
    pub(super) is_named: bool,
    /// Whether it is on another NUMA node than its context.
    pub(super) is_far: bool,
    /// How many earlier adapters share its PCIe link to the CPU.
    pub(super) behind_uplink: u8,
}

/// What the settings want on every packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Marks {
    pub(super) traffic_class: Option<u8>,
    service_level: Option<u8>,
    pkey: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Offer {
    pub(super) candidates: Vec<Candidate>,
    pub(super) marks: Marks,
    pub(super) queue_pairs: u8,
    pub(super) rails: Option<u8>,
    /// Why devices and ports gave no candidate.
    pub(super) lacks: Vec<String>,
    pub(super) has_active_port: bool,
}

impl Offer {
    /// Reads the ports and GID tables afresh, since they follow the host's addresses.
    pub(super) fn gather(adapters: &[Arc<Adapter>], config: &Config) -> Self {
        let mut offer =
            Self { queue_pairs: config.queue_pairs, rails: config.rails, ..Self::default() };
        offer.marks.traffic_class = config.traffic_class;
        offer.marks.service_level = config.service_level;
        offer.marks.pkey = config.pkey;
        if adapters.is_empty() {
            return offer;
        }
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        for adapter in adapters {
            for port in 1..=adapter.device.attributes().port_count {
                if let Err(lack) = offer.add_port(adapter, port, config, &interfaces) {
                    offer.lacks.push(lack.to_string());
                }
            }
        }
        offer
    }

    /// Keeps as many candidates as fit a message, the likeliest first, for a connection whose TCP
    /// socket has the address `tcp`. Every port gets one in before any gets another of its class.
    pub(super) fn shortlist(&mut self, tcp: Option<IpAddr>) {
        for candidate in &mut self.candidates {
            candidate.carries_tcp = tcp.is_some() && candidate.ip.map(|ip| ip.0) == tcp;
        }
        self.candidates.sort_by_key(|c| (c.preference, !c.carries_tcp));
        let mut seen = HashMap::new();
        let mut all = Vec::from_iter(self.candidates.drain(..).map(|c| {
            let class = (!c.allowed, c.is_link_local(), c.kind == GidType::ROCE_V1);
            ((class, *seen.entry((class, c.port())).and_modify(|n| *n += 1).or_insert(0)), c)
        }));
        all.sort_by_key(|&(order, _)| order);
        self.candidates.extend(all.into_iter().take(MOST_CANDIDATES).map(|(_, c)| c));
    }

    fn add_port(
        &mut self,
        adapter: &Adapter,
        number: u8,
        config: &Config,
        interfaces: &[Interface],
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (device, name) = (&adapter.device, &adapter.name);
        let place = config.devices.iter().position(|wanted| {
            wanted.name.eq_ignore_ascii_case(name) && wanted.port.is_none_or(|p| p == number)
        });
        if place.is_none() && !config.devices.is_empty() {
            return Ok(());
        }
        let port = device.port(number)?;
        self.has_active_port |= port.is_active();
        let mut address = device.address(number, None)?;
        if let Some(pkey) = config.pkey {
            device.pkey_index(number, pkey)?;
        }
        let mut entries = device.gids(number)?;
        entries.retain(|entry| !entry.is_foreign);
        let listed = |interface: Option<&str>| {
            let mut wanted = config.interfaces.iter();
            wanted.position(|wanted| interface.is_some_and(|i| i.eq_ignore_ascii_case(wanted)))
        };
        let on_list = |entry: &GidEntry| listed(entry.interface.as_deref()).is_some();
        // A named device counts even so: the interfaces may be meant for TCP alone.
        if entries.iter().any(on_list) {
            entries.retain(on_list);
        } else if !config.interfaces.is_empty() && place.is_none() && is_ethernet(&port) {
            let why = format!("{name}:{number} has no address on one of FARSIDE_INTERFACES");
            return Err(why.into());
        }
        for entry in entries {
            let Ok(index) = u8::try_from(entry.index) else {
                continue;
            };
            (address.gid, address.gid_index) = (entry.gid, index);
            let kind = match entry.kind {
                GidType::INFINIBAND if is_ethernet(&port) => GidType::ROCE_V1,
                kind => kind,
            };
            let (ip, interface) = if kind == GidType::INFINIBAND {
                let all = interfaces.iter().filter(|i| is_ipoib_of(i, entry.gid));
                let best = all.min_by_key(|i| listed(Some(&i.name)).unwrap_or(usize::MAX));
                (best.map(subnet), best.map(|i| i.name.as_str()))
            } else {
                let ip = entry.gid.ip();
                let known = interfaces.iter().find(|i| i.ip() == ip).map(subnet);
                let usual = (ip, if ip.is_ipv4() { 24 } else { 64 });
                (Some(known.unwrap_or(usual)), entry.interface.as_deref())
            };
            let preference =
                place.unwrap_or(0) + listed(interface).unwrap_or(config.interfaces.len());
            self.candidates.push(Candidate {
                adapter: adapter.index.try_into()?,
                device: name.clone(),
                address,
                kind,
                ip,
                max_message: port.max_msg_size,
                gbps: port.rate_gbps().unwrap_or(0.0) as u16,
                has_atomics: adapter.has_atomics,
                preference: preference.try_into().unwrap_or(u8::MAX),
                carries_tcp: false,
                allowed: config.gid_index.is_none_or(|wanted| wanted == index),
                is_named: place.is_some(),
                is_far: false,
                behind_uplink: 0,
            });
        }
        Ok(())
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![self.has_active_port.into(), self.queue_pairs, self.rails.unwrap_or(0)];
        put_option(&mut out, self.marks.traffic_class.map(|class| [class]));
        put_option(&mut out, self.marks.service_level.map(|level| [level]));
        put_option(&mut out, self.marks.pkey.map(u16::to_le_bytes));
        put_text(&mut out, &self.lacks.join("; "), 600);
        for c in &self.candidates {
            let flags = [c.has_atomics, c.carries_tcp, c.allowed, c.is_named, c.is_far];
            let flags = flags.into_iter().rfold(0, |bits, flag| bits << 1 | u8::from(flag));
            out.extend([c.preference, c.behind_uplink, flags]);
            out.extend(c.adapter.to_le_bytes());
            put_text(&mut out, &c.device, 24);
            out.extend(c.address.to_bytes());
            out.extend(c.kind.code().to_le_bytes());
            put_option(&mut out, c.ip.map(|ip| Gid::from(ip.0).0));
            out.push(c.ip.map_or(0, |ip| ip.1));
            out.extend(c.max_message.to_le_bytes());
            out.extend(c.gbps.to_le_bytes());
        }
        out
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut from = Reader(bytes);
        let has_active_port = from.flag()?;
        let queue_pairs = from.byte().filter(|&count| count <= 8)?;
        let rails = Some(from.byte()?).filter(|&most| most > 0);
        let marks = Marks {
            traffic_class: from.option()?.map(u8::from_le_bytes),
            service_level: from.option()?.map(u8::from_le_bytes),
            pkey: from.option()?.map(u16::from_le_bytes),
        };
        let lacks = Vec::from_iter(Some(from.text()?).filter(|text| !text.is_empty()));
        let mut candidates = Vec::new();
        while !from.0.is_empty() && candidates.len() < MOST_CANDIDATES {
            let [preference, behind_uplink, flags] = from.take()?;
            let [has_atomics, carries_tcp, allowed, is_named, is_far] =
                std::array::from_fn(|bit| flags >> bit & 1 != 0);
            candidates.push(Candidate {
                adapter: u16::from_le_bytes(from.take()?),
                device: from.text()?,
                address: PortAddress::from_bytes(&from.take()?),
                kind: GidType::from_code(u32::from_le_bytes(from.take()?)),
                ip: (from.option()?.map(|ip| Gid(ip).ip())).zip(Some(from.byte()?)),
                // The data path divides by this.
                max_message: Some(u32::from_le_bytes(from.take()?)).filter(|&most| most > 0)?,
                gbps: u16::from_le_bytes(from.take()?),
                has_atomics,
                preference,
                carries_tcp,
                allowed,
                is_named,
                is_far,
                behind_uplink,
            });
        }
        Some(Self { candidates, marks, queue_pairs, rails, lacks, has_active_port })
    }
}

impl Marks {
    /// What one side leaves open follows the other, so that both directions share a queue.
    pub(super) fn or(self, peer: Self) -> Self {
        Self {
            traffic_class: self.traffic_class.or(peer.traffic_class),
            service_level: self.service_level.or(peer.service_level),
            pkey: self.pkey.or(peer.pkey),
        }
    }

    /// What these marks leave to the fabric on a port, and the settings that would fix it.
    pub(super) fn left_to_fabric(self, end: &Candidate) -> Option<(&'static str, &'static str)> {
        match (end.is_infiniband(), self.service_level, self.pkey) {
            (true, None, None) => {
                Some(("service level and partition", "FARSIDE_SERVICE_LEVEL and FARSIDE_PKEY"))
            }
            (true, None, _) => Some(("service level", "FARSIDE_SERVICE_LEVEL")),
            (true, _, None) => Some(("partition", "FARSIDE_PKEY")),
            (false, ..) if self.traffic_class.is_none() => {
                Some(("traffic class", "FARSIDE_TRAFFIC_CLASS"))
            }
            _ => None,
        }
    }

    pub(super) fn apply(
        self,
        adapter: &Adapter,
        mut path: verbs::Path,
    ) -> verbs::Result<verbs::Path> {
        path.traffic_class = self.traffic_class.unwrap_or(path.traffic_class);
        path.service_level = self.service_level.unwrap_or(path.service_level);
        if let Some(pkey) = self.pkey {
            path.pkey_index = adapter.device.pkey_index(path.port, pkey)?;
        }
        Ok(path)
    }
}

impl Candidate {
    /// The adapter and the port's number.
    pub(super) fn port(&self) -> (u16, u8) {
        (self.adapter, self.address.port)
    }

    pub(super) fn is_infiniband(&self) -> bool {
        self.kind == GidType::INFINIBAND
    }

    /// InfiniBand's default prefix looks link-local, and is not.
    pub(super) fn is_link_local(&self) -> bool {
        !self.is_infiniband() && self.address.gid.is_link_local()
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PortAddress { port, gid, gid_index, lid, .. } = self.address;
        write!(f, "{}:{port} GID {gid_index} ({}, {}", self.device, gid.ip(), self.kind)?;
        if self.is_infiniband() {
            write!(f, ", LID {lid}")?;
        }
        f.write_str(")")
    }
}

fn is_ethernet(port: &Port) -> bool {
    port.link_layer == LinkLayer::ETHERNET
}

fn subnet(interface: &Interface) -> (IpAddr, u8) {
    match &interface.addr {
        IfAddr::V4(address) => (address.ip.into(), address.prefixlen),
        IfAddr::V6(address) => (address.ip.into(), address.prefixlen),
    }
}

/// An IPoIB interface's hardware address has 20 bytes, and ends in its port's GID.
fn is_ipoib_of(interface: &Interface, gid: Gid) -> bool {
    let address = fs::read_to_string(format!("/sys/class/net/{}/address", interface.name));
    let digits = address.unwrap_or_default().trim().replace(':', "");
    let gid = format!("{:032x}", u128::from_be_bytes(gid.0));
    !interface.is_link_local() && digits.len() == 40 && digits.ends_with(&gid)
}
