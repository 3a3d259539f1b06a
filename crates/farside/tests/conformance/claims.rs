//! Taking a message before its buffer is chosen, taking a part of one, and giving one back.

use farside::ErrorKind::{Cancelled, Closed, Truncated};
use farside::{Access, Tag, Transport};

use crate::cases::{KIB, LONG, MIB, contents, rounds};
use crate::on_every_transport;
use crate::support::{PATIENCE, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    a_claimed_message_is_no_other_receives,
    a_truncating_receive_takes_what_fits,
    a_dropped_receive_leaves_its_region_alone,
    dropped_receives_give_their_messages_back_in_order,
);

const LENS: [usize; 5] = [0, 9, 20 * KIB, 200 * KIB, 3 * MIB];

fn a_claimed_message_is_no_other_receives(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            assert!(receiver.worker.try_claim(Tag::ANY).unwrap().is_none());
            let early = receiver.worker.start_claim(Tag::masked(0, !1));
            receiver.sync();
            let mut messages = vec![early.wait().unwrap()];
            while messages.len() < LENS.len() {
                let dropped = receiver.endpoint.start_claim(1);
                assert!(dropped.done_within(PATIENCE));
                drop(dropped);
                messages.push(receiver.endpoint.try_claim(1).unwrap().unwrap());
            }
            let withdrawn = receiver.endpoint.claim(Tag::ANY).unwrap();
            assert_eq!(receiver.worker.probe(Tag::ANY).unwrap(), None);
            receiver.sync();
            for (seed, message) in messages.into_iter().enumerate().rev() {
                let envelope = message.envelope();
                assert_eq!(
                    (envelope.tag, envelope.len, envelope.immediate),
                    (1, LENS[seed], Some(!(seed as u64)))
                );
                assert_eq!(envelope.source, receiver.endpoint.id());
                assert_same(&message.into_vec().unwrap(), &pattern(seed, LENS[seed]));
            }
            receiver.sync();
            assert_error(withdrawn.into_vec(), Cancelled, &[]);
            assert_error(receiver.endpoint.claim(1), Closed, &[]);
        },
        |sender| {
            sender.sync();
            let send = |seed: usize| {
                sender.endpoint.start_send_with(1, !(seed as u64), pattern(seed, LENS[seed]))
            };
            let (sends, last) =
                ([0, 1, 2, 3, 4].map(send), sender.endpoint.start_send(2, vec![0u8; LONG]));
            sender.sync();
            last.cancel();
            assert_error(last.wait(), Cancelled, &[]);
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            sender.sync();
            sender.endpoint.close().unwrap();
        },
    );
}

fn a_truncating_receive_takes_what_fits(transport: Transport) {
    let cases =
        || LENS.into_iter().flat_map(|len| [0, 5, len / 2, len + 1].map(|room| (len, room)));
    Test::on(transport).pair(
        |receiver| {
            for (index, (len, room)) in cases().enumerate() {
                let tag = Tag::from(1).truncating();
                let posted = receiver.endpoint.start_recv(tag, vec![0u8; room]);
                receiver.sync();
                let (posted, claimed) =
                    (posted.wait().unwrap(), receiver.endpoint.claim(1).unwrap());
                let claimed = claimed.truncating().start_recv(vec![0u8; room]).wait().unwrap();
                for received in [posted, claimed] {
                    assert_eq!(
                        (received.envelope.len, received.envelope.immediate),
                        (len, Some(index as u64))
                    );
                    assert_same(&received.buffer[..len.min(room)], &pattern(index, len.min(room)));
                }
            }
            assert_error(receiver.endpoint.claim(2).unwrap().recv(&mut [0u8; 1]), Truncated, &[]);
        },
        |sender| {
            for (index, (len, _)) in cases().enumerate() {
                sender.sync();
                (0..2).for_each(|_| {
                    sender.endpoint.send_with(1, index as u64, &pattern(index, len)).unwrap()
                });
            }
            sender.endpoint.send(2, "long").unwrap();
        },
    );
}

fn a_dropped_receive_leaves_its_region_alone(transport: Transport) {
    const LEN: usize = 24 * MIB;
    Test::on(transport).pair(
        |receiver| {
            let region = receiver.context.region(LEN, Access::ALL).unwrap();
            let own = pattern(9, LEN);
            // The first is dropped before any byte has come, and the second as soon as one has.
            for seed in 0..2 {
                eventually("it is announced", || receiver.endpoint.probe(1).unwrap().is_some());
                let receive = receiver.endpoint.start_recv(1, region.clone());
                while seed > 0 && region.load(0).unwrap().to_ne_bytes() == own[..8] {
                    receiver.worker.progress().unwrap();
                }
                drop(receive);
                region.write(0, &own).unwrap();
                let next = receiver.endpoint.start_recv(1, vec![0u8; LEN]).wait().unwrap();
                assert_same(&next.buffer, &pattern(seed, LEN));
                assert_same(&contents(&region), &own);
            }
        },
        |sender| (0..2).for_each(|seed| sender.endpoint.send(1, &pattern(seed, LEN)).unwrap()),
    );
}

fn dropped_receives_give_their_messages_back_in_order(transport: Transport) {
    let count = rounds(30_000) as u64;
    Test::on(transport).pair(
        |receiver| {
            let mut receives: Vec<_> =
                (0..count).map(|_| receiver.worker.start_recv(1, vec![0u64])).collect();
            receiver.endpoint.recv(2, &mut [0u8; 0]).unwrap();
            fastrand::Rng::with_seed(7).shuffle(&mut receives);
            drop(receives);
            for number in 0..count {
                let (mut word, tag) = ([0u64], if number % 2 == 0 { Tag::ANY } else { 1.into() });
                receiver.worker.recv(tag, &mut word).unwrap();
                assert_eq!(word, [number]);
            }
        },
        |sender| {
            (0..count).for_each(|number| sender.endpoint.send(1, &[number]).unwrap());
            sender.endpoint.send(2, "").unwrap();
        },
    );
}
