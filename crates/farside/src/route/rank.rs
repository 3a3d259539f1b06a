//! Orders the pairs of a client's and a server's candidates, and chooses the rails among them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};

use farside_verbs::{Gid, GidType};

use super::candidate::Candidate;

pub(super) const MOST_RAILS: usize = 8;

/// The places of a client's and a server's candidate in their offers.
pub(super) type Pair = [usize; 2];

/// A pair that could talk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ranked {
    pub(super) pair: Pair,
    /// See [`Attempt::tier`](super::attempt::Attempt::tier).
    pub(super) tier: u8,
    pub(super) is_allowed: bool,
    ports: [(u16, u8); 2],
    class: Class,
    worth: Worth,
    has_one_name: bool,
    is_named: bool,
    behind_uplink: u8,
}

/// How doubtful it is that a pair is the way to the peer. The least is best, as in [`Worth`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    is_link_local: bool,
    /// Neither the subnets, the routing table nor the TCP connection speak for it.
    is_unlikely: bool,
    is_roce_v1: bool,
}

/// How good a rail the pair would be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Worth {
    preference: u16,
    /// Under a quarter of the fastest, as a management port is. Nearness does not make up for that.
    is_slow: bool,
    far_ends: u8,
    gbps: Reverse<u16>,
    is_ethernet: bool,
    is_far_from_client: bool,
}

/// What both sides' settings and the client's turn ask of the choice.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wishes {
    pub(super) most: usize,
    /// Whether rails beyond the second must be as near as the first, and not slow.
    pub(super) only_useful: bool,
    pub(super) turn: usize,
}

/// The address that the routing table would send from. No packet is sent.
pub(super) fn source_for(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { [0; 4].into() } else { [0_u8; 16].into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 4791)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Every pair that could talk, in the order in which to try them.
pub(super) fn pairs(
    clients: &[Candidate],
    servers: &[Candidate],
    source_for: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Ranked> {
    let mut ranked = Vec::new();
    let mut sources = HashMap::new();
    for (s, server) in servers.iter().enumerate() {
        let target = server.ip.filter(|_| !server.is_link_local());
        let source =
            target.and_then(|(ip, _)| *sources.entry(ip).or_insert_with(|| source_for(ip)));
        for (c, client) in clients.iter().enumerate().filter(|(_, c)| can_talk(c, server)) {
            let routed = source.is_some() && client.ip.map(|ip| ip.0) == source;
            let tcp_ends = u8::from(client.carries_tcp) + u8::from(server.carries_tcp);
            let is_likely = routed || tcp_ends == 2 || are_neighbours(client, server);
            let among_equals = (
                Reverse((tcp_ends, routed)),
                client.address.gid.ip().is_ipv6(),
                Reverse(common_bits(client.address.gid, server.address.gid)),
            );
            ranked.push((Ranked::new([c, s], client, server, is_likely), among_equals));
        }
    }
    let fastest = ranked.iter().map(|(it, _)| (it.class, it.worth.gbps)).min();
    let fastest = fastest.map_or(0, |(_, gbps)| gbps.0);
    ranked.iter_mut().for_each(|(it, _)| it.worth.is_slow = it.worth.gbps.0 < fastest.div_ceil(4));
    // Adapters of one name go together, since many fabrics join no others.
    ranked.sort_by_key(|&(Ranked { class, worth, has_one_name, .. }, among_equals)| {
        (class, worth.preference, worth.is_slow, !has_one_name, worth, among_equals)
    });

    let tier = |it: &Ranked| (it.class, it.worth.preference, it.worth.gbps);
    let mut tiers = Vec::from_iter(ranked.iter().map(|(it, _)| tier(it)));
    tiers.sort();
    tiers.dedup();
    // When two ports cannot talk, their other addresses seldom help, so other ports go first.
    let mut seen = HashMap::new();
    let spread = ranked.into_iter().map(|(mut it, _)| {
        it.tier = tiers.partition_point(|&other| other < tier(&it)).try_into().unwrap_or(u8::MAX);
        (*seen.entry((it.ports, it.is_allowed)).and_modify(|n| *n += 1).or_insert(0), it)
    });
    let mut spread: Vec<_> = spread.collect();
    spread.sort_by_key(|&(earlier, it)| (it.class, earlier));
    spread.into_iter().map(|(_, it)| it).collect()
}

/// The rails, best first, if every pair that has not been tried would work. No port is in two.
/// `works` tells how a pair has fared.
pub(super) fn choose(
    ranked: &[Ranked],
    wishes: Wishes,
    works: impl Fn(Pair) -> Option<bool>,
) -> Vec<Ranked> {
    let that = |outcome| {
        ranked.iter().filter(|it| it.is_allowed && works(it.pair) == outcome).collect::<Vec<_>>()
    };
    let (proven, failed) = (that(Some(true)), that(Some(false)));
    let is_worth_a_try =
        |it: &&Ranked| proven.is_empty() || failed.iter().all(|f| f.ports != it.ports);
    let mut rails: Vec<Ranked> = Vec::new();
    for &it in proven.iter().copied().chain(that(None).into_iter().filter(is_worth_a_try)) {
        let is_free = rails.iter().all(|r| r.ports[0] != it.ports[0] && r.ports[1] != it.ports[1]);
        let is_plausible = rails.first().is_none_or(|first| {
            it.class.is_link_local <= first.class.is_link_local
                && (!it.class.is_unlikely || it.has_one_name || it.is_named)
        });
        if is_free && (is_plausible || works(it.pair).is_some()) {
            rails.push(it);
        }
    }
    let place = |it: &Ranked| ranked.iter().position(|other| other.pair == it.pair);
    // Neighbours in this order share no PCIe link where that can be helped.
    rails.sort_by_cached_key(|it| (it.worth, it.behind_uplink, place(it)));
    for equals in rails.chunk_by_mut(|a, b| a.worth == b.worth) {
        equals.rotate_left(wishes.turn % equals.len());
    }
    let Some(best) = rails.first().map(|it| it.worth) else { return rails };
    let is_useful = |it: &Ranked| {
        it.is_named
            || (it.worth.far_ends <= best.far_ends && it.worth.gbps.0 >= best.gbps.0.div_ceil(4))
    };
    // Any second rail is of use, since it survives the first.
    let wanted = rails.into_iter().enumerate();
    let wanted = wanted.filter(|(index, it)| *index < 2 || !wishes.only_useful || is_useful(it));
    wanted.map(|(_, it)| it).take(wishes.most).collect()
}

impl Ranked {
    fn new(pair: Pair, client: &Candidate, server: &Candidate, is_likely: bool) -> Self {
        Self {
            pair,
            tier: 0,
            is_allowed: client.allowed && server.allowed,
            ports: [client.port(), server.port()],
            class: Class {
                is_link_local: client.is_link_local(),
                is_unlikely: !is_likely,
                is_roce_v1: client.kind == GidType::ROCE_V1,
            },
            worth: Worth {
                preference: u16::from(client.preference) + u16::from(server.preference),
                is_slow: false,
                far_ends: u8::from(client.is_far) + u8::from(server.is_far),
                gbps: Reverse(client.gbps.min(server.gbps)),
                is_ethernet: !client.is_infiniband(),
                is_far_from_client: client.is_far,
            },
            has_one_name: client.device == server.device,
            is_named: client.is_named || server.is_named,
            behind_uplink: client.behind_uplink,
        }
    }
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
