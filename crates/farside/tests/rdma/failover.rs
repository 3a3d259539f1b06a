//! Rails that fail and return, on the stand-in. Each test has a process to itself.

use std::time::{Duration, Instant};

use farside::{Access, Atomic, ErrorKind, Op};

use crate::control::{self, PortState};
use crate::log::Warnings;
use crate::pair::*;
use crate::workout;

const TWO: (&str, &str) = ("devices", "rail0,rail1");

fn needs_own_process() -> bool {
    rerun_with("STAND_IN_DEVICES=rail0,rail1")
}

fn works(side: &Side, rail: usize) -> bool {
    side.peer.rails()[rail].failure.is_none()
}

fn carried(side: &Side, rail: usize) -> u64 {
    side.peer.rails()[rail].bytes_sent
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_port_event_moves_traffic_at_once_and_the_rail_rejoins() {
    if needs_own_process() {
        return;
    }
    // No request ever times out, so only the event can do it.
    let (warnings, (client, server)) = (Warnings::collect(), pair(&[TWO, ("rdma_timeout", "1h")]));
    let (_region, remote) = share(&client, &server, 8);
    for (round, rail) in (0..).zip([0, 1, 0, 1]) {
        let (device, start) = (format!("rail{rail}"), Instant::now());
        control::set_port(&device, PortState::Down);
        assert_eq!(remote.fetch_add(0, 1).unwrap(), round);
        println!("traffic moved again after {:?}", start.elapsed());
        workout::run(&client, &server);
        assert_has(client.peer.rails()[rail].failure.clone().unwrap(), &["port is down"]);

        let before = carried(&client, rail);
        control::set_port(&device, PortState::Up);
        eventually(|| works(&client, rail) && works(&server, rail));
        share(&client, &server, 8 << 20).1.put(0, &vec![1u8; 8 << 20]).unwrap();
        assert!(carried(&client, rail) > before + (1 << 20), "the rail is not used again");
    }
    assert_eq!(Vec::from_iter(client.peer.rails().iter().map(|rail| rail.losses)), [2, 2]);
    // Each end says so once.
    let lines = [["lost the rail rail0:1", "port is down"], ["the rail rail0:1", "works again"]];
    assert_eq!((lines.map(|parts| warnings.count(&parts)), warnings.count(&[])), ([4, 4], 16));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_tcp_is_the_last_rail_and_is_left_when_one_returns() {
    if needs_own_process() {
        return;
    }
    let (client, server) = pair(&[TWO, ("transports", "verbs,tcp"), ("rdma_timeout", "100ms")]);
    workout::atomics(&client, &server, false);
    control::set_port("rail0", PortState::Dropping);
    control::set_port("rail1", PortState::Failed);
    workout::run(&client, &server);
    assert_has(client.peer.rails()[1].failure.clone().unwrap(), &["rail1 failed"]);

    let before = carried(&client, 0);
    control::set_port("rail0", PortState::Up);
    eventually(|| {
        workout::atomics(&client, &server, false);
        carried(&client, 0) > before + 10_000
    });
    control::set_port("rail0", PortState::Down);
    client.peer.send(1, "last").and_then(|()| client.peer.close()).unwrap();
    assert_eq!(server.peer.recv(1, &mut [0u8; 4]).unwrap().len, 4);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_with_every_path_cut_the_error_comes_at_the_peer_timeout_and_names_each_rail() {
    if needs_own_process() {
        return;
    }
    let patient = context(&[TWO, ("rdma_timeout", "100ms")]);
    let hasty = context(&[TWO, ("rdma_timeout", "100ms"), ("peer_timeout", "2s")]);
    let (client, server) = connect(&hasty, &patient).unwrap();
    let (_region, remote) = share(&client, &server, 8);
    let start = Instant::now();
    remote.fetch_add(0, 1).unwrap();
    control::set_port("rail0", PortState::Down);
    control::set_port("rail1", PortState::Dropping);
    let error = remote.fetch_add(0, 1).unwrap_err();
    assert!(start.elapsed() >= Duration::from_millis(1500) && error.kind() == ErrorKind::PeerLost);
    assert_has(
        &error,
        &["for 2s", "rail0:1", "port is down", "rail1:1", "retries exceeded", "FARSIDE_TRANSPORTS"],
    );
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_an_adapters_atomic_whose_outcome_is_unknown_says_so_and_later_ones_are_served() {
    if needs_own_process() {
        return;
    }
    let (client, server) = pair(&[TWO, ("rdma_timeout", "100ms")]);
    let builder = server.context.region_builder(Access::ATOMIC).devices(["rail1"]);
    let region = builder.adapter_atomics(true).build(8).unwrap();
    let remote = client.peer.unpack(&region.key()).unwrap();
    remote.fetch_add(0, 1).unwrap();
    control::set_port("rail1", PortState::Dropping);
    let error = remote.start_fetch(0, Atomic::Add(1u64)).wait().unwrap_err();
    assert_has(error, &["ran once or not at all"]);
    control::set_port("rail1", PortState::Up);
    assert_eq!(remote.fetch_add(0, 1).unwrap(), 1);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_team_survives_the_loss_of_either_rail() {
    if needs_own_process() {
        return;
    }
    as_two_ranks(&[TWO, ("rdma_timeout", "100ms")], |team| {
        for round in 0..24u32 {
            let pending =
                team.start_in_place(&farside::Collective::allreduce(Op::Sum), vec![round; 1 << 19]);
            let device = ["rail0", "rail1"][round as usize / 2 % 2];
            let state = [PortState::Down, PortState::Up, PortState::Dropping, PortState::Up];
            if team.rank() == 0 {
                control::set_port(device, state[round as usize % 2 + round as usize / 12 * 2]);
            }
            assert!(pending.wait().unwrap().iter().all(|&sum| sum == 2 * round));
        }
        let rails = team.endpoint(1 - team.rank()).unwrap().rails();
        assert!(rails.iter().all(|rail| rail.losses > 0), "{rails:?}");
        team.barrier().unwrap();
    });
}
