//! A receiver that is slow holds its senders back, and nothing else.

use farside::ErrorKind::{PeerLost, UnknownHandler};
use farside::{Request, Transport};

use crate::cases::{KIB, MOMENT};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_error, assert_same, pattern};

on_every_transport!(
    senders_wait_at_the_cap_and_lose_nothing,
    a_full_cap_blocks_nothing_else,
    messages_flow_with_no_room_at_all,
);

const CAP: usize = 128 * KIB;
const LEN: usize = 4 * KIB;
const COUNT: usize = 2 * CAP / LEN;

/// Returns once the receiver has seen all of it.
fn flood(sender: &Side) -> Vec<Request<Vec<u8>>> {
    let sends = (0..COUNT).map(|i| sender.endpoint.start_send(1, pattern(i, LEN))).collect();
    sender.endpoint.send(2, "").unwrap();
    sends
}

fn senders_wait_at_the_cap_and_lose_nothing(transport: Transport) {
    Test::on(transport).set("unexpected_limit", &CAP.to_string()).run(4, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            let sends: Vec<_> =
                (0..COUNT).map(|i| endpoint.start_send(1, pattern(i, LEN))).collect();
            endpoint.send(2, "").unwrap();
            assert!(!sends[COUNT - 1].done_within(MOMENT));
            process.peer(0).tell_number(sends.iter().filter(|send| send.is_done()).count() as u64);
            return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        let listener = process.listen(&worker);
        let endpoints = [(); 3].map(|()| listener.accept().unwrap());
        (0..3).for_each(|_| _ = worker.recv(2, &mut [0u8; 0]).unwrap());
        let held: u64 = (1..4).map(|rank| process.peer(rank).hear_number()).sum();
        assert!((1..=CAP / LEN).contains(&(held as usize)), "{held} messages are held");
        let mut buffer = [0; LEN];
        for (i, endpoint) in (0..COUNT).flat_map(|i| endpoints.iter().map(move |e| (i, e))) {
            endpoint.recv(1, &mut buffer).unwrap();
            assert_same(&buffer, &pattern(i, LEN));
        }
    });
}

fn a_full_cap_blocks_nothing_else(transport: Transport) {
    Test::on(transport).set("unexpected_limit", &CAP.to_string()).pair(
        |receiver| {
            receiver.offer_each(LEN);
            receiver.endpoint.recv(2, &mut [0u8; 0]).unwrap();
            let mut buffer = [0; LEN];
            receiver.endpoint.recv(3, &mut buffer).unwrap();
            assert_same(&buffer, &pattern(3, LEN));
            receiver.sync();
            receiver.endpoint.abort();
        },
        |sender| {
            let mut sends = flood(sender);
            sender.endpoint.send(3, &pattern(3, LEN)).unwrap();
            for remote in sender.unpack_each() {
                remote.put(0, &[7u64]).unwrap();
                remote.flush().unwrap();
                assert_eq!(remote.fetch_add(0, 1).unwrap(), 7);
                assert_eq!(remote.start_get(0, vec![0u64]).wait().unwrap(), [8]);
            }
            sender.endpoint.send_active(9, &[], &pattern(1, LEN)).unwrap();
            assert_error(sender.endpoint.flush(), UnknownHandler, &[]);
            let last = sends.pop().unwrap();
            assert!(!last.is_done());
            sender.sync();
            assert_error(last.wait(), PeerLost, &[]);
        },
    );
}

#[test]
fn a_full_cap_does_not_pass_for_a_silent_peer() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let test = Test::on(transport).set("unexpected_limit", "64K").set("peer_timeout", "1s");
        test.pair(
            |receiver| {
                receiver.endpoint.recv(2, &mut [0u8; 0]).unwrap();
                receiver.sync();
                (0..COUNT).for_each(|_| _ = receiver.endpoint.recv(1, &mut [0u8; LEN]).unwrap());
            },
            |sender| {
                let last = flood(sender).pop().unwrap();
                assert!(!last.done_within(std::time::Duration::from_millis(1500)));
                sender.sync();
                last.wait().unwrap();
            },
        );
    }
}

fn messages_flow_with_no_room_at_all(transport: Transport) {
    const LENS: [usize; 4] = [0, 1, LEN, 100 * KIB];
    Test::on(transport).set("unexpected_limit", "0").pair(
        |receiver| {
            for len in LENS {
                let received = receiver.endpoint.start_recv(1, vec![0u8; len]).wait().unwrap();
                assert_same(&received.buffer, &pattern(1, len));
            }
        },
        |sender| {
            LENS.into_iter().for_each(|len| sender.endpoint.send(1, &pattern(1, len)).unwrap())
        },
    );
}
