use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use farside_verbs::{Gid, GidType, PortAddress, Work};

use super::*;

fn candidate(adapter: u16, ip: &str, kind: GidType) -> Candidate {
    let ip: IpAddr = ip.parse().unwrap();
    let mut address = PortAddress::from_bytes(&[1; PortAddress::LEN]);
    address.gid = Gid::from(ip);
    let prefix = if ip.is_ipv4() { 24 } else { 64 };
    Candidate {
        adapter,
        device: format!("mlx5_{adapter}"),
        address,
        kind,
        ip: (kind != GidType::INFINIBAND).then_some((ip, prefix)),
        max_message: 1 << 30,
        gbps: 100,
        has_atomics: true,
        preference: 0,
        carries_tcp: false,
        allowed: true,
        is_named: false,
        is_far: false,
        behind_uplink: 0,
    }
}

/// One port's table as an adapter fills it: each address under RoCE v1, and then under v2.
fn table(adapter: u16, ips: &[&str]) -> Vec<Candidate> {
    let both = |ip: &&str| [GidType::ROCE_V1, GidType::ROCE_V2].map(|k| candidate(adapter, ip, k));
    ips.iter().flat_map(both).collect()
}

fn order(clients: &[Candidate], servers: &[Candidate], source: Option<&str>) -> Vec<String> {
    let pairs = rank::pairs(clients, servers, |_| source?.parse().ok());
    let show = |rank::Ranked { pair: [c, s], .. }| {
        let (from, to) = (clients[c].address.gid.ip(), servers[s].address.gid.ip());
        format!("{from} {to} {}", clients[c].kind)
    };
    pairs.into_iter().map(show).collect()
}

#[test]
fn roce_v2_in_the_peers_subnet_comes_first_and_link_local_last() {
    let clients = table(0, &["fe80::1", "192.0.2.1", "203.0.113.1", "2001:db8::1"]);
    let order = order(&clients, &table(0, &["fe80::2", "203.0.113.2"]), None);
    let expected = [
        "203.0.113.1 203.0.113.2 RoCE v2",
        "203.0.113.1 203.0.113.2 RoCE v1",
        "192.0.2.1 203.0.113.2 RoCE v2",
        "192.0.2.1 203.0.113.2 RoCE v1",
        "fe80::1 fe80::2 RoCE v2",
        "fe80::1 fe80::2 RoCE v1",
    ];
    assert_eq!(order, expected);
}

#[test]
fn across_a_router_the_routing_table_picks_the_source() {
    let clients = [table(0, &["203.0.112.1"]), table(1, &["192.0.2.1"])].concat();
    let order = order(&clients, &table(0, &["203.0.113.2"]), Some("192.0.2.1"));
    assert_eq!(order[0], "192.0.2.1 203.0.113.2 RoCE v2");
}

#[test]
fn the_users_order_beats_infiniband_which_beats_the_tcp_route() {
    let host = |n: u8| {
        let mut ends = vec![
            candidate(0, &format!("192.0.2.{n}"), GidType::ROCE_V2),
            candidate(1, &format!("203.0.113.{n}"), GidType::ROCE_V2),
            candidate(2, &format!("fe80::{n}"), GidType::INFINIBAND),
        ];
        ends[1].carries_tcp = true;
        ends
    };
    let (mut clients, servers) = (host(1), host(2));
    let first = ["fe80::1 fe80::2 InfiniBand", "203.0.113.1 203.0.113.2 RoCE v2"];
    assert_eq!(order(&clients, &servers, None)[..2], first);
    (clients[1].preference, clients[2].preference) = (1, 2);
    assert_eq!(order(&clients, &servers, None)[0], "192.0.2.1 192.0.2.2 RoCE v2");
}

/// The adapters that two hosts with these speeds choose. The first carries TCP, and the rest are far.
fn chosen(gbps: &[u16], near: u16, most: usize) -> Vec<u16> {
    let host = |n: u8| {
        Vec::from_iter((0..).zip(gbps).map(|(adapter, &gbps)| Candidate {
            gbps,
            carries_tcp: adapter == 0,
            is_far: adapter >= near,
            ..candidate(adapter, &format!("10.0.{adapter}.{n}"), GidType::ROCE_V2)
        }))
    };
    let (clients, servers) = (host(1), host(2));
    let wishes = rank::Wishes { most, only_useful: true, turn: 0 };
    let rails = rank::choose(&rank::pairs(&clients, &servers, |_| None), wishes, |_| None);
    assert!(rails.iter().all(|rail| rail.pair[0] == rail.pair[1]));
    rails.iter().map(|rail| clients[rail.pair[0]].adapter).collect()
}

#[test]
fn nearness_comes_before_speed_and_speed_before_the_tcp_route() {
    assert_eq!(chosen(&[100, 200], 2, 1), [1]);
    assert_eq!(chosen(&[100, 200], 1, 1), [0]);
    assert_eq!(chosen(&[25, 400], 1, 8), [1, 0], "a slow port is only the second rail");
    assert_eq!(chosen(&[25, 400, 200, 400, 400], 4, 8), [1, 3, 2]);
}

#[test]
fn a_port_with_many_addresses_crowds_no_other_out_of_the_offer() {
    let many = (0..100).map(|n| candidate(0, &format!("192.0.2.{n}"), GidType::ROCE_V2));
    let mut offer = Offer { candidates: many.collect(), ..Offer::default() };
    offer.candidates.extend(table(1, &["203.0.113.1"]));
    offer.shortlist("192.0.2.99".parse().ok());
    let first =
        Vec::from_iter(offer.candidates[..2].iter().map(|it| it.address.gid.ip().to_string()));
    assert_eq!(first, ["192.0.2.99", "203.0.113.1"]);
}

#[test]
fn a_failure_is_forgotten_sooner_than_a_proof_and_neither_outlives_a_port_change() {
    let [a, b, c] = [1, 2, 3].map(|n| candidate(0, &format!("192.0.2.{n}"), GidType::ROCE_V2));
    let (history, marks, start) = (history::History::default(), Default::default(), Instant::now());
    let proven = Ok(verbs::Path::between(&a.address, &b.address).unwrap());
    history.add([&a, &b], marks, &proven, start);
    history.add([&a, &c], marks, &Err("lost".into()), start);
    let known = |seconds| {
        let then = Instant::now() + Duration::from_secs(seconds);
        [&b, &c].map(|peer| history.get([&a, peer], marks, then).is_some())
    };
    assert_eq!([0, 60, 600].map(known), [[true, true], [true, false], [false, false]]);
    history.clear();
    history.add([&a, &b], marks, &proven, start);
    assert_eq!(known(0), [false, false]);
}

#[test]
fn the_largest_offer_fits_a_message_and_no_part_of_one_causes_a_panic() {
    let mut longest = candidate(7, "2001:db8::1", GidType::ROCE_V2);
    (longest.device, longest.is_far, longest.behind_uplink) = ("x".repeat(24), true, 3);
    let offer =
        Offer { candidates: vec![longest; 40], lacks: vec!["y".repeat(600)], ..Offer::default() };
    let bytes = offer.encode();
    assert!(bytes.len() < 4096, "{}", bytes.len());
    assert_eq!(Offer::decode(&bytes).as_ref(), Some(&offer));
    for len in 0..bytes.len() {
        assert_ne!(Offer::decode(&bytes[..len]).as_ref(), Some(&offer));
    }
}

struct Line(Sender<Vec<u8>>, Receiver<Vec<u8>>);

impl Talk for Line {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        let _ = self.0.send(message.to_vec());
        Ok(())
    }

    fn recv(&mut self) -> Result<Vec<u8>> {
        let message = self.1.recv_timeout(Duration::from_secs(60));
        message.map_err(|cause| Error::new(ErrorKind::PeerLost, cause.to_string()))
    }
}

/// The client's verdict, then the server's.
fn both(sides: [(&Adapters, &Config); 2]) -> [Result<Result<Route, Unusable>>; 2] {
    negotiate_both(sides)
        .map(|outcome| outcome.map(|routes| routes.map(|mut routes| routes.remove(0))))
}

/// The rails between two contexts with these settings, as each end has them.
pub(crate) fn proven_routes(config: &Config) -> [Vec<Route>; 2] {
    let adapters = [(); 2].map(|()| Adapters::new());
    negotiate_both(adapters.each_ref().map(|it| (it, config))).map(|it| it.unwrap().unwrap())
}

fn negotiate_both(sides: [(&Adapters, &Config); 2]) -> [Result<Result<Vec<Route>, Unusable>>; 2] {
    let ((to_server, from_client), (to_client, from_server)) = (channel(), channel());
    let side = |is_client: bool, mut line: Line| {
        let (adapters, config) = sides[usize::from(!is_client)];
        let address = "127.0.0.1:1".parse().unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        negotiate(adapters, config, is_client, &mut line, address, address, deadline)
    };
    thread::scope(|scope| {
        let server = scope.spawn(|| side(false, Line(to_client, from_client)));
        [side(true, Line(to_server, from_server)), server.join().unwrap()]
    })
}

#[test]
fn both_sides_hear_of_one_sides_wrong_setting() {
    let (adapters, right, mut wrong) = (Adapters::new(), Config::default(), Config::default());
    wrong.set("devices", "nonexistent0").unwrap();
    let errors = both([(&adapters, &right), (&Adapters::new(), &wrong)]).map(Result::unwrap_err);
    let kinds = errors.each_ref().map(Error::kind);
    assert_eq!(kinds, [ErrorKind::Unreachable, ErrorKind::InvalidSetting]);
    assert!(errors.iter().all(|e| e.to_string().contains("nonexistent0")));
}

#[test]
fn an_interface_is_matched_by_its_whole_name() {
    let mut config = Config::default();
    config.set("interfaces", "lo").unwrap();
    Adapters::check(&config).unwrap();
    config.set("interfaces", "l").unwrap();
    let error = Adapters::check(&config).unwrap_err().to_string();
    let (_, listed) = error.split_once("no interface is named l; this host has").unwrap();
    assert!(listed.contains(" lo"), "{error}");
}

fn carry_a_message(routes: [&Route; 2]) {
    let [(sender, _), (receiver, completions)] = routes.map(|route| {
        let completions = route.adapter.device.completion_queue(128).unwrap();
        let builder = route.adapter.domain.queue_pair(&completions);
        (builder.port(route.port()).build().unwrap(), completions)
    });
    routes[0].connect(&sender, 1, receiver.number(), 2).unwrap();
    routes[1].connect(&receiver, 2, sender.number(), 1).unwrap();
    let mut message = sender.domain().buffer(5).unwrap();
    message.copy_from_slice(b"hello");
    receiver.post_receive(0, receiver.domain().buffer(5).unwrap()).unwrap();
    sender.post(Work::send(message)).unwrap();
    assert_eq!(completions.wait(Duration::from_secs(30)).unwrap().bytes(), b"hello");
}

#[test]
#[ignore = "needs an RDMA device"]
fn concurrent_handshakes_give_working_routes_and_keep_no_descriptor() {
    let (client, server, config) = (Adapters::new(), Adapters::new(), Config::default());
    let connect = || {
        // Otherwise only the first would prove anything.
        client.usable(&config).unwrap().iter().for_each(|adapter| adapter.history.clear());
        let routes = both([(&client, &config), (&server, &config)]).map(|r| r.unwrap().unwrap());
        carry_a_message(routes.each_ref());
        routes
    };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let first = connect();
    let before = descriptors();
    let kept = thread::scope(|scope| {
        let threads = [(); 16].map(|()| scope.spawn(|| [(); 3].map(|()| connect())));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(descriptors(), before);
    assert!(kept.iter().flatten().all(|[client, server]| client.path() == server.path()));

    let own = Route::loopback(&first[0].adapter, &config).unwrap();
    carry_a_message([&own, &own]);
}

#[test]
fn an_adapter_gives_up_near_the_timeout_and_never_retries_without_end() {
    assert_eq!(retransmission(Duration::from_secs(8)), (18, 6));
    for millis in (0..24).flat_map(|power| [2, 3].map(|half| (half << power) / 2)) {
        let (exponent, retries) = retransmission(Duration::from_millis(millis));
        let total = 4.096e-3 * f64::from(exponent).exp2() * f64::from(retries + 1);
        assert!(retries <= 6 && (0.85..1.15).contains(&(total / millis as f64)), "{millis} ms");
    }
    assert_eq!(retransmission(Duration::from_hours(168)), (31, 6));
}
