//! Which rails an endpoint gets, on the stand-in's host of 2 sockets and 8 adapters.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use farside::{Context, Team};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::control::{self, PortState};
use crate::pair::*;

/// In a network namespace of its own, so that the contexts of other tests take no turns.
const HOST: &str = "STAND_IN_DEVICES=rail0,rail1,rail2,rail3,rail4,rail5,rail6,rail7 \
                    unshare --net sh -c 'ip link set lo up && exec \"$@\"' sh";

/// The adapters' numbers, which must be the same at both ends.
fn rails(client: &Context, server: &Context) -> Vec<u8> {
    let sides = connect(client, server).unwrap();
    let [here, there] = [&sides.0, &sides.1].map(|side| {
        Vec::from_iter(side.peer.paths().iter().map(|path| path.device[4..].parse().unwrap()))
    });
    assert_eq!(here, there);
    here
}

fn sorted(mut rails: Vec<u8>) -> Vec<u8> {
    rails.sort();
    rails
}

/// A context made by a thread that may run on one socket only, with that socket's number.
fn pinned(settings: &[(&str, &str)]) -> (Context, u8) {
    let before = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| before.is_set(cpu)).unwrap();
    let mut one = CpuSet::new();
    one.set(cpu);
    sched_setaffinity(None, &one).unwrap();
    let context = context(settings);
    sched_setaffinity(None, &before).unwrap();
    (context, cpu as u8 % 2)
}

/// A context to which every adapter is near, whichever CPUs this test has.
fn anywhere(rails: &str) -> Context {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    sched_setaffinity(None, &all).unwrap();
    context(&[("rails", rails)])
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_rails_are_the_near_ones_unless_a_number_or_names_ask_for_others() {
    if rerun_with(HOST) {
        return;
    }
    let near = |settings: &[(&str, &str)]| rails(&pinned(settings).0, &pinned(settings).0);
    let socket = pinned(&[]).1;
    assert_eq!(sorted(near(&[])), Vec::from_iter(4 * socket..4 * socket + 4));
    let six = near(&[("rails", "6")]);
    assert_eq!(
        Vec::from_iter(six.iter().map(|rail| rail / 4 == socket)),
        [[true; 4].as_slice(), &[false; 2]].concat()
    );
    assert_eq!(near(&[("devices", "rail6,rail0,rail5,rail1")]), [6, 0, 5, 1]);
    assert_eq!(rails(&pinned(&[("rails", "3")]).0, &pinned(&[("rails", "2")]).0).len(), 2);

    let two = near(&[("rails", "2")]);
    assert_ne!(two[0] / 2, two[1] / 2, "they share a PCIe switch");
    let on_first = || context(&[("numa_node", "0")]);
    assert_eq!(sorted(rails(&on_first(), &on_first())), [0, 1, 2, 3]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_second_rail_is_taken_from_the_far_socket() {
    if rerun_with("STAND_IN_DEVICES=rail1,rail5") {
        return;
    }
    let ((client, socket), (server, _)) = (pinned(&[]), pinned(&[]));
    assert_eq!(rails(&client, &server), [[1, 5], [5, 1]][usize::from(socket)]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_eight_ranks_with_one_rail_each_use_all_eight_adapters() {
    if rerun_with(HOST) {
        return;
    }
    let (server, clients) = (anywhere("1"), [(); 8].map(|()| anywhere("1")));
    let used = BTreeSet::from_iter(clients.iter().flat_map(|client| rails(client, &server)));
    assert_eq!(Vec::from_iter(used), Vec::from_iter(0..8));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_rails_are_found_where_the_likeliest_pairs_lead_nowhere() {
    if rerun_with("STAND_IN_DEVICES=rail0,rail1,rail2") {
        return;
    }
    let named = |devices| context(&[("devices", devices), ("connect_timeout", "4s")]);
    assert_eq!(sorted(rails(&named("rail0,rail1"), &named("rail1,rail0"))), [0, 1]);
    control::set_port("rail0", PortState::Dropping);
    control::set_port("rail1", PortState::Down);
    assert_eq!(rails(&anywhere("1"), &anywhere("1")), [2]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_proofs_and_failures_are_remembered_until_a_port_changes() {
    if rerun_with("STAND_IN_DEVICES=rail0,rail1,rail2") {
        return;
    }
    let (client, server) = (anywhere("auto"), anywhere("auto"));
    let proofs = |client, expected: &[u8]| {
        let count = || ["rail0", "rail1", "rail2"].map(|name| control::count(name, "sent_bytes"));
        let before = count();
        assert_eq!(sorted(rails(client, &server)), expected);
        Vec::from_iter(count().into_iter().zip(before).map(|(now, before)| now - before > 8000))
    };
    control::set_port("rail2", PortState::Dropping);
    assert_eq!(proofs(&client, &[0, 1]), [true, true, false]);
    control::set_port("rail2", PortState::Up);
    assert_eq!(proofs(&client, &[0, 1]), [false; 3]);

    control::set_port("rail1", PortState::Down);
    assert_eq!(proofs(&client, &[0]), [false; 3]);
    control::set_port("rail2", PortState::Down);
    ["rail1", "rail2"].into_iter().for_each(|name| control::set_port(name, PortState::Up));
    assert_eq!(proofs(&client, &[0, 1, 2]), [false, true, true]);
    assert_eq!(proofs(&anywhere("auto"), &[0, 1, 2]), [true; 3], "both ends must know");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_only_this_containers_address_is_offered() {
    let (client, _server) = pair(&[("devices", "pod0")]);
    assert_eq!(client.peer.paths()[0].to_string(), "pod0:1, GID 15 (127.0.0.1), MTU 1024");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_team_of_eight_moves_data_on_all_eight_adapters() {
    if rerun_with(HOST) {
        return;
    }
    const PART: usize = 1 << 20;
    let moved = || {
        let bytes = |rail| {
            ["read_bytes", "written_bytes"].map(|n| control::count(&format!("rail{rail}"), n))
        };
        Vec::from_iter((0..8).map(|rail| bytes(rail).iter().sum::<u64>()))
    };
    for rails in ["1", "auto"] {
        let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let run = |rank| {
            let team = Team::join(&anywhere(rails), rank, 8, &root).unwrap();
            let mut parts = vec![0u8; 8 * PART];
            team.alltoall(&vec![rank as u8; 8 * PART], &mut parts).unwrap();
            assert!(parts.chunks(PART).zip(0..).all(|(part, from)| part == vec![from; PART]));
            team.barrier().unwrap();
        };
        let before = moved();
        thread::scope(|scope| (0..8).for_each(|rank| drop(scope.spawn(move || run(rank)))));
        let grown = Vec::from_iter(moved().into_iter().zip(before).map(|(now, then)| now - then));
        assert!(grown.iter().all(|&bytes| bytes >= PART as u64), "with {rails}: {grown:?}");
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_each_queue_pair_of_a_rail_is_a_flow_of_its_own() {
    if rerun_with("STAND_IN_DEVICES=roce0") {
        return;
    }
    let (client, server) = connect(&context(&[]), &context(&[("queue_pairs", "4")])).unwrap();
    let (_region, remote) = share(&client, &server, 8);
    eventually(|| {
        remote.fetch_add(0, 1).unwrap();
        control::count("roce0", "flows") == 8
    });
    assert_eq!(control::count("roce0", "queue_pairs"), 8);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_rail_that_was_lost_in_silence_is_proven_again() {
    if rerun_with("STAND_IN_DEVICES=rail0,rail1") {
        return;
    }
    let [here, there] = [(); 2].map(|()| context(&[("rdma_timeout", "20ms")]));
    let (client, server) = connect(&here, &there).unwrap();
    let (_region, remote) = share(&client, &server, 8);
    remote.fetch_add(0, 1).unwrap();
    let first = client.peer.paths()[0].device.clone();
    control::set_port(&first, PortState::Dropping);
    eventually(|| {
        remote.put(0, &[1u64][..]).and_then(|()| remote.flush()).unwrap();
        client.peer.rails()[0].losses > 0
    });
    let (again, _server) = connect(&here, &there).unwrap();
    assert!(again.peer.paths().iter().all(|path| path.device != first));
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}
