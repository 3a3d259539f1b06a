//! Orders the pairs of a client's and a server's candidates by how likely they are to be the right one.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};

use farside_verbs::{Gid, GidType};

use super::Candidate;

/// The places of a client's and a server's candidate in their offers.
pub(super) type Pair = [usize; 2];

/// The address that the routing table would send from. No packet is sent.
pub(super) fn source_for(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { [0; 4].into() } else { [0_u8; 16].into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 4791)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Every pair that could talk, best first.
pub(super) fn pairs(
    clients: &[Candidate],
    servers: &[Candidate],
    source_for: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Pair> {
    let mut ranked = Vec::new();
    for (s, server) in servers.iter().enumerate() {
        let target = server.ip.filter(|_| !server.is_link_local());
        let source = target.and_then(|(ip, _)| source_for(ip));
        for (c, client) in clients.iter().enumerate().filter(|(_, c)| can_talk(c, server)) {
            let routed = source.is_some() && client.ip.map(|ip| ip.0) == source;
            let tcp_ends = u8::from(client.carries_tcp) + u8::from(server.carries_tcp);
            let likely = routed || tcp_ends == 2 || are_neighbours(client, server);
            let class = (client.is_link_local(), !likely, client.kind == GidType::ROCE_V1);
            let gbps = client.gbps.min(server.gbps);
            let within_class = (
                u16::from(client.preference) + u16::from(server.preference),
                // A host's name nearly always leads to its Ethernet, however fast its InfiniBand.
                Reverse(client.is_infiniband().then_some(gbps)),
                Reverse((tcp_ends, routed, gbps)),
                client.address.gid.ip().is_ipv6(),
                client.device != server.device,
                Reverse(common_bits(client.address.gid, server.address.gid)),
            );
            ranked.push((class, within_class, [c, s]));
        }
    }
    ranked.sort();

    // When two ports cannot talk, their other addresses seldom help, so other ports go first.
    let mut seen = HashMap::new();
    let port = |end: &Candidate| (end.adapter, end.address.port);
    let spread = ranked.into_iter().map(|(class, _, [c, s])| {
        let ports = (port(&clients[c]), port(&servers[s]));
        let usable = clients[c].allowed && servers[s].allowed;
        let earlier = seen.entry((ports, usable)).and_modify(|n| *n += 1).or_insert(0);
        ((class, *earlier), [c, s])
    });
    let mut spread: Vec<_> = spread.collect();
    spread.sort_by_key(|&(order, _)| order);
    spread.into_iter().map(|(_, pair)| pair).collect()
}

fn can_talk(a: &Candidate, b: &Candidate) -> bool {
    let family = |end: &Candidate| (end.address.gid.ip().is_ipv4(), end.is_link_local());
    a.kind == b.kind && (a.is_infiniband() || family(a) == family(b))
}

fn are_neighbours(client: &Candidate, server: &Candidate) -> bool {
    let needed = match client.ip {
        Some((ip, prefix)) if !client.is_infiniband() => {
            u32::from(prefix) + if ip.is_ipv4() { 96 } else { 0 }
        }
        _ => 64,
    };
    common_bits(client.address.gid, server.address.gid) >= needed
}

fn common_bits(a: Gid, b: Gid) -> u32 {
    (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros()
}
