//! A peer is killed, stopped, cut off or restarted.

use std::thread::sleep;
use std::time::{Duration, Instant};

use farside::{Access, Atomic, ErrorKind, Transport, Until};

use crate::on_every_transport;
use crate::routine::{LONG, assert_within, exercise, meet, receive_key};
use crate::sandbox::{Firewall, isolate_network};
use crate::support::{Side, Test, assert_error, assert_same, in_lab, on_two_hosts, pattern};

on_every_transport!(
    a_killed_peer_ends_every_wait_at_once,
    a_stopped_peer_ends_every_wait_at_the_timeout,
    a_peer_that_computes_or_pauses_is_not_lost,
    each_side_keeps_to_the_others_timeout,
    a_client_killed_mid_transfer_harms_no_other,
    an_old_key_reaches_nothing_after_a_restart,
    a_dead_clients_announcements_go_with_its_endpoint,
);

fn timeout() -> Duration {
    Duration::from_secs(if in_lab() { 4 } else { 1 })
}

fn impatient(transport: Transport) -> Test {
    Test::on(transport).set("peer_timeout", &format!("{:?}", timeout()))
}

/// The region is one that peers cannot map, so that operations on it depend on its owner.
fn offer_and_wait(owner: &Side) {
    let builder = owner.context.region_builder(Access::ALL).revocable(true);
    owner.offer_region(builder.build(LONG).unwrap());
    owner.hear();
}

/// Starts every kind of wait while `silence` keeps the peer from answering. After `finish` they
/// must all end within `bound`, name the peer and hand their buffers back.
fn lose<T>(user: &Side, silence: impl FnOnce() -> T, finish: impl FnOnce(), bound: Duration) {
    let (endpoint, remote) = (&user.endpoint, user.unpack());
    let word = user.context.region(8, Access::ALL).unwrap();
    let _silence = silence();
    let sending = endpoint.start_send(1, pattern(1, LONG));
    let receiving = endpoint.start_recv(2, pattern(2, 100));
    let (fetching, flushing) = (remote.start_fetch(0, Atomic::Add(1u64)), endpoint.start_flush());
    let (unpacking, ending) = (endpoint.start_unpack(&word.key()), endpoint.closed());
    finish();
    let (start, name) = (Instant::now(), endpoint.peer_addr().to_string());
    let (lost, words) = (ErrorKind::PeerLost, [&*name]);
    assert_error(endpoint.wait_until(&word, 0, Until::Equal(1)), lost, &words);
    assert_within(bound, start);
    assert_same(&sending.wait().unwrap_err().buffer, &pattern(1, LONG));
    assert_same(&receiving.wait().unwrap_err().buffer, &pattern(2, 100));
    assert_error(fetching.wait(), lost, &words);
    assert_error(flushing.wait(), lost, &words);
    assert_error(unpacking.wait(), lost, &words);
    assert_error(ending.wait(), lost, &words);
    assert_error(remote.put(0, "late"), lost, &words);
    assert_error(endpoint.close(), lost, &words);
}

fn a_killed_peer_ends_every_wait_at_once(transport: Transport) {
    Test::on(transport).pair(
        |user| lose(user, || user.stop(), || user.kill(), Duration::from_secs(2)),
        offer_and_wait,
    );
}

fn a_stopped_peer_ends_every_wait_at_the_timeout(transport: Transport) {
    impatient(transport).pair(
        |user| {
            lose(user, || user.stop(), || {}, timeout());
            assert_error(user.endpoint.check(), ErrorKind::PeerLost, &["FARSIDE_PEER_TIMEOUT"]);
            user.resume();
            user.tell(&[]);
        },
        |owner| {
            offer_and_wait(owner);
            assert_error(owner.endpoint.closed().wait(), ErrorKind::PeerLost, &[]);
        },
    );
}

fn cut(transport: Transport, cuts_tcp: bool, bound: Duration) {
    isolate_network();
    impatient(transport).pair(
        |user| {
            let port = user.endpoint.local_addr().port();
            let tcp = [format!("tcp dport {port}"), format!("tcp sport {port}")];
            let rules = ["udp dport 4791", &tcp[0], &tcp[1]];
            lose(user, || Firewall::dropping(&rules[..if cuts_tcp { 3 } else { 1 }]), || {}, bound);
            user.tell(&[]);
        },
        offer_and_wait,
    );
}

#[test]
#[ignore = "needs root"]
fn a_cut_tcp_link_ends_every_wait_at_the_timeout() {
    cut(Transport::Tcp, true, timeout());
}

#[test]
#[ignore = "needs both hosts of the lab"]
fn a_cut_verbs_link_ends_every_wait_even_if_tcp_still_passes() {
    assert!(on_two_hosts(), "set LAB_HOSTS=2: on one host RDMA packets pass no firewall");
    cut(Transport::Verbs, true, timeout());
    cut(Transport::Verbs, false, Duration::from_secs(10));
}

fn a_peer_that_computes_or_pauses_is_not_lost(transport: Transport) {
    impatient(transport).pair(
        |waiter| {
            waiter.endpoint.recv(1, &mut [0u8; 8]).unwrap();
            waiter.stop();
            sleep(timeout() / 5);
            waiter.resume();
            exercise(&waiter.context, &waiter.endpoint);
        },
        |busy| {
            let start = Instant::now();
            while start.elapsed() < timeout() * 3 / 2 {
                std::hint::spin_loop();
            }
            busy.endpoint.send(1, "done").unwrap();
            exercise(&busy.context, &busy.endpoint);
        },
    );
}

fn each_side_keeps_to_the_others_timeout(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let own = [timeout(), Duration::from_secs(3600)][process.rank];
        let context = process.context_with(&[("peer_timeout", &format!("{own:?}"))]);
        let endpoint = meet(process, &context);
        assert!(!endpoint.closed().done_within(timeout() * 3 / 2));
        exercise(&context, &endpoint);
    });
}

fn a_client_killed_mid_transfer_harms_no_other(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let (context, data) = (process.context(), pattern(3, LONG));
        let worker = context.worker().unwrap();
        if process.rank != 0 {
            let address = process.peer(0).hear_text();
            let server = worker.connect_with(address, &[process.rank as u8]).unwrap();
            let remote = receive_key(&server).unwrap();
            for _ in 0..[0, usize::MAX, 8][process.rank] {
                remote.put(0, &data).and_then(|()| server.send(9, &data)).unwrap();
            }
            return exercise(&context, &server);
        }
        let (listener, region) = (process.listen(&worker), context.region(LONG, Access::ALL));
        let mut callers = [(); 2].map(|()| listener.incoming().unwrap());
        callers.sort_by_key(|caller| caller.data()[0]);
        let clients = callers.map(|caller| worker.accept(caller).unwrap());
        let key = region.as_ref().unwrap().key().to_bytes();
        clients.iter().for_each(|client| client.send(0, &key).unwrap());
        let [victim, survivor] = &clients;
        let mut buffer = context.buf(LONG).unwrap();
        for round in 0.. {
            let receiving = victim.start_recv(9, buffer);
            if round < 8 {
                let received = survivor.start_recv(9, vec![0u8; LONG]).wait().unwrap();
                assert_same(&received.buffer, &data);
            }
            if round == 2 {
                process.peer(1).kill();
            }
            buffer = match receiving.wait() {
                Ok(received) => {
                    assert_same(&received.buffer, &data);
                    received.buffer
                }
                Err(failed) => {
                    assert!(round >= 2 && failed.error.kind() == ErrorKind::PeerLost, "{failed}");
                    failed.buffer
                }
            };
            if round >= 8 && victim.check().is_err() {
                break;
            }
        }
        exercise(&context, survivor);
    });
}

fn an_old_key_reaches_nothing_after_a_restart(transport: Transport) {
    // Ranks 1 and 3 share a host, and are the server's two lives.
    Test::on(transport).run(4, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        if process.rank % 2 == 1 {
            let client = process.peer(0);
            let address = std::net::SocketAddr::new(process.ip(), client.hear_number() as u16);
            let (listener, region) = (worker.listen(address), context.region(64, Access::ALL));
            let (listener, region) = (listener.unwrap(), region.unwrap());
            client.tell_text(listener.local_addr());
            client.tell_key(&region.key());
            let _endpoint = listener.accept().unwrap();
            client.sync();
            assert_eq!([region.load(0).unwrap(), region.load(8).unwrap()], [0, 2]);
        } else if process.rank == 0 {
            let live = |rank, port: u16| {
                process.peer(rank).tell_number(port.into());
                let endpoint = worker.connect(process.peer(rank).hear_text()).unwrap();
                let key = process.peer(rank).hear_key();
                (endpoint.unpack(&key).unwrap(), key)
            };
            let (old, old_key) = live(1, 0);
            process.peer(1).kill();
            let (new, _) = live(3, old.endpoint().peer_addr().port());
            assert_error(old.endpoint().closed().wait(), ErrorKind::PeerLost, &[]);
            assert_error(old.put(0, &[1u64]), ErrorKind::PeerLost, &["connect again"]);
            assert_error(new.endpoint().unpack(&old_key), ErrorKind::StaleKey, &["restart"]);
            new.put(8, &[2u64]).and_then(|()| new.flush()).unwrap();
            process.peer(3).sync();
        }
    });
}

fn a_dead_clients_announcements_go_with_its_endpoint(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let (worker, other) = (process.context().worker().unwrap(), process.peer(1 - process.rank));
        if process.rank == 1 {
            let server = process.connect(&worker);
            let _announced = server.start_send(1, pattern(1, LONG));
            server.send(2, "whole").and_then(|()| server.send(3, "last")).unwrap();
            other.hear();
        }
        let client = process.listen(&worker).accept().unwrap();
        client.recv(3, &mut [0u8; 8]).unwrap();
        other.kill();
        assert_error(client.closed().wait(), ErrorKind::PeerLost, &[]);
        assert!(worker.probe(1).unwrap().is_some());
        drop(client);
        assert_eq!(worker.probe(1).unwrap(), None);
        assert_eq!(worker.recv(2, &mut [0u8; 8]).unwrap().len, 5);
    });
}
