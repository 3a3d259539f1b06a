//! What flush, fence and signals promise.

use std::thread::sleep;

use farside::{Atomic, Piece, Signal, Transport, Until};

use crate::cases::{KIB, MOMENT, contents, rounds};
use crate::on_every_transport;
use crate::support::{Test, assert_same, eventually, pattern};

on_every_transport!(
    whoever_sees_a_signal_sees_its_data,
    a_fence_orders_puts_gets_atomics_and_messages,
    a_flush_covers_operations_that_nobody_waited_for,
    a_sleeping_waiter_wakes_for_any_kind_of_write,
    operations_leave_without_a_further_call,
    signals_that_add_count_every_sender,
);

const LENS: [usize; 5] = [8, 100, 5 * KIB, 70 * KIB, 300 * KIB];
const DATA: usize = 64;

fn whoever_sees_a_signal_sees_its_data(transport: Transport) {
    let rounds = || (1..=rounds(400)).map(|round| (round, LENS[round % LENS.len()]));
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(DATA + LENS[4]) {
                for (round, len) in rounds() {
                    let (until, mut found) = (Until::Equal(round as u64), vec![0; len]);
                    owner.endpoint.wait_until(&region, 0, until).unwrap();
                    region.read(DATA, &mut found).unwrap();
                    assert_same(&found, &pattern(round, len));
                    owner.endpoint.send(0, "").unwrap();
                }
            }
        },
        |user| {
            for remote in user.unpack_each() {
                for (round, len) in rounds() {
                    let (data, signal) = (pattern(round, len), Signal::set(0, round as u64));
                    let quarter =
                        |i| Piece { local: i * len / 4, remote: DATA + i * len / 4, len: len / 4 };
                    let pieces = [3, 1, 0, 2].map(quarter);
                    match round % 4 {
                        0 => remote.put_signal(DATA, &data, signal).unwrap(),
                        1 => drop(remote.start_put_signal(DATA, data, signal)),
                        2 => remote.put_batch(&data, &pieces, Some(signal)).unwrap(),
                        _ => drop(remote.start_put_batch(data, &pieces, Some(signal))),
                    }
                    user.endpoint.recv(0, &mut [0u8; 0]).unwrap();
                }
            }
        },
    );
}

fn a_fence_orders_puts_gets_atomics_and_messages(transport: Transport) {
    let rounds = || (1..=rounds(100)).map(|round| (round, LENS[round % LENS.len()]));
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(DATA + LENS[4]) {
                for (round, len) in rounds() {
                    owner.endpoint.recv(0, &mut [0u8; 0]).unwrap();
                    assert_eq!(region.load(0).unwrap(), round as u64 + 1);
                    assert_same(&contents(&region)[DATA..][..len], &pattern(round, len));
                    owner.sync();
                }
            }
        },
        |user| {
            for remote in user.unpack_each() {
                for (round, len) in rounds() {
                    let fence = || match round % 2 {
                        0 => remote.fence().unwrap(),
                        _ => user.endpoint.start_fence().wait().unwrap(),
                    };
                    drop(remote.start_put(DATA, pattern(0, len)));
                    remote.atomic(0, Atomic::Swap(99u64)).unwrap();
                    fence();
                    let between = remote.start_get(DATA, vec![0u8; len]);
                    remote.put(0, &[round as u64]).unwrap();
                    fence();
                    drop(remote.start_put(DATA, pattern(round, len)));
                    remote.atomic(0, Atomic::Add(1u64)).unwrap();
                    fence();
                    user.endpoint.send(0, "").unwrap();
                    assert_same(&between.wait().unwrap(), &pattern(0, len));
                    user.sync();
                }
            }
        },
    );
}

fn a_flush_covers_operations_that_nobody_waited_for(transport: Transport) {
    const COUNT: usize = 400;
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(DATA + COUNT * KIB) {
                owner.sync();
                assert_eq!(region.load(0).unwrap(), COUNT as u64);
                assert_same(&contents(&region)[DATA..], &pattern(1, COUNT * KIB));
            }
        },
        |user| {
            for remote in user.unpack_each() {
                for (index, part) in pattern(1, COUNT * KIB).chunks(KIB).enumerate() {
                    drop(remote.start_put(DATA + index * KIB, part.to_vec()));
                    drop(remote.start_atomic(0, Atomic::Add(1u64)));
                }
                // A flush that is given up must not pass for one that was done.
                user.endpoint.start_flush().cancel();
                remote.flush().unwrap();
                user.sync();
            }
        },
    );
}

fn a_sleeping_waiter_wakes_for_any_kind_of_write(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(8) {
                let (worker, endpoint) = (&owner.worker, &owner.endpoint);
                owner.sync();
                assert_eq!(worker.wait_until(&region, 0, Until::NotEqual(0)).unwrap(), 1);
                owner.sync();
                assert_eq!(endpoint.wait_until(&region, 0, Until::AtLeast(2)).unwrap(), 3);
                let last = worker.start_wait_until(&region, 0, Until::Equal(5));
                let first = endpoint.start_wait_until(&region, 0, Until::AtLeast(4));
                owner.sync();
                assert_eq!(first.wait().unwrap(), 4);
                assert!(!last.is_done());
                std::thread::scope(|scope| {
                    scope.spawn(|| (sleep(MOMENT), region.write(0, &[5u64]).unwrap()));
                    assert_eq!(last.wait().unwrap(), 5);
                });
            }
        },
        |user| {
            for remote in user.unpack_each() {
                let let_it_sleep = || (user.sync(), sleep(MOMENT));
                let_it_sleep();
                remote.put_signal(0, "", Signal::set(0, 1)).unwrap();
                let_it_sleep();
                remote.put(0, &[3u64]).unwrap();
                let_it_sleep();
                remote.atomic(0, Atomic::Add(1u64)).unwrap();
            }
        },
    );
}

fn operations_leave_without_a_further_call(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(DATA + LENS[4]) {
                let expected = [pattern(1, DATA), pattern(2, LENS[4])].concat();
                eventually("all has arrived", || contents(&region) == expected);
                (0..3).for_each(|tag| _ = owner.endpoint.recv(tag, &mut [0u8; 0]).unwrap());
                owner.sync();
            }
        },
        |user| {
            for remote in user.unpack_each() {
                let _long = remote.start_put(DATA, pattern(2, LENS[4]));
                for (offset, byte) in pattern(1, DATA).into_iter().enumerate() {
                    remote.put(offset, &[byte]).unwrap();
                }
                (0..3).for_each(|tag| user.endpoint.send(tag, "").unwrap());
                user.sync();
            }
        },
    );
}

fn signals_that_add_count_every_sender(transport: Transport) {
    let count = rounds(2000);
    Test::on(transport).run(3, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        if process.rank == 0 {
            let region = context.region(8 + 16 * count, farside::Access::WRITE).unwrap();
            let listener = process.listen(&worker);
            let _endpoints = [listener.accept().unwrap(), listener.accept().unwrap()];
            (1..3).for_each(|rank| process.peer(rank).tell_key(&region.key()));
            worker.wait_until(&region, 0, Until::AtLeast(2 * count as u64)).unwrap();
            assert_same(&contents(&region)[8..], &pattern(1, 16 * count));
            process.barrier();
        } else {
            let remote = process.connect(&worker).unpack(&process.peer(0).hear_key()).unwrap();
            let data = pattern(1, 16 * count);
            for (index, word) in data.chunks(8).enumerate().skip(process.rank - 1).step_by(2) {
                remote.put_signal(8 + 8 * index, word, Signal::add(0, 1)).unwrap();
            }
            process.barrier();
        }
    });
}
