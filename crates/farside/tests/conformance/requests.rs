//! Requests: testing, callbacks, deadlines, cancelling and dropping.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use farside::ErrorKind::{Cancelled, OutOfRange, TimedOut};
use farside::{Atomic, RemoteRegion, Tag, Transport, Until};

use crate::cases::{KIB, LONG, MOMENT};
use crate::on_every_transport;
use crate::support::{PATIENCE, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    a_callback_runs_once_inside_a_later_call,
    callbacks_can_start_more_operations,
    a_deadline_ends_a_wait_and_hands_the_buffer_back,
    a_deadline_frees_a_buffer_that_a_stopped_peer_holds,
    a_timeout_names_the_operation_and_the_peer,
    a_cancelled_send_or_receive_moves_no_message,
    a_dropped_receive_passes_its_message_on,
    a_forgotten_request_keeps_its_buffer,
);

#[test]
fn a_request_of_any_plain_buffer_is_unpin() {
    fn receive<T: farside::Plain>(worker: &farside::Worker, value: T) -> impl Future + Unpin {
        worker.start_recv(1, vec![value])
    }

    Test::on(Transport::Tcp).run(1, |process| {
        let worker = process.context().worker().unwrap();
        let mut request = receive(&worker, [1.5f32; 3]);
        let task = &mut std::task::Context::from_waker(std::task::Waker::noop());
        assert!(std::pin::Pin::new(&mut request).poll(task).is_pending());
    });
}

fn a_callback_runs_once_inside_a_later_call(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            owner.offer(8).write(0, &[5u64]).unwrap();
            owner.sync();
            owner.endpoint.send(1, &[6u64]).unwrap();
        },
        |user| {
            let (remote, log) = (user.unpack(), Rc::new(RefCell::new(Vec::new())));
            user.sync();
            let note = || {
                let log = log.clone();
                move |value| log.borrow_mut().push(value)
            };
            let (got, received, fetched, failed) = (note(), note(), note(), note());
            remote.start_get(0, vec![0u64]).on_complete(move |buffer| got(buffer.unwrap()[0]));
            user.endpoint
                .start_recv(1, vec![0u64])
                .on_complete(move |r| received(r.unwrap().buffer[0]));
            remote.start_fetch(0, Atomic::Or(0u64)).on_complete(move |old| fetched(old.unwrap()));
            remote.start_put(8, vec![7u64]).on_complete(move |outcome| {
                let outcome = outcome.unwrap_err();
                assert_eq!(outcome.error.kind(), OutOfRange);
                failed(outcome.buffer[0]);
            });
            std::thread::sleep(MOMENT);
            assert!(log.borrow().is_empty(), "a callback ran outside a wait");
            while log.borrow().len() < 4 {
                assert!(user.worker.wait(PATIENCE).unwrap());
            }
            user.worker.wait(MOMENT).unwrap();
            log.borrow_mut().sort();
            assert_eq!(log.take(), [5, 5, 6, 7]);
        },
    );
}

fn callbacks_can_start_more_operations(transport: Transport) {
    fn count_to(last: u64, remote: RemoteRegion) {
        remote.start_fetch(0, Atomic::Add(1u64)).on_complete(move |old| match old.unwrap() + 1 {
            new if new < last => count_to(last, remote),
            new => remote.endpoint().send(1, &[new]).unwrap(),
        });
    }

    // On the host, more than one turn of callbacks.
    let last = crate::cases::rounds(3000) as u64;
    Test::on(transport).pair(
        |owner| {
            let (region, mut told) = (owner.offer(8), [0u64]);
            owner.endpoint.recv(1, &mut told).unwrap();
            assert_eq!([region.load(0).unwrap(), told[0]], [last; 2]);
            owner.endpoint.send(2, "").unwrap();
        },
        |user| {
            count_to(last, user.unpack());
            user.endpoint.recv(2, &mut [0u8; 0]).unwrap();
        },
    );
}

fn a_deadline_ends_a_wait_and_hands_the_buffer_back(transport: Transport) {
    Test::on(transport).pair(
        |idle| {
            idle.sync();
            assert_eq!(idle.endpoint.recv(Tag::ANY, &mut [0u8; 4]).unwrap().tag, 3);
            idle.endpoint.send(1, "late").unwrap();
        },
        |user| {
            let (endpoint, start) = (&user.endpoint, Instant::now());
            let receive = endpoint.start_recv(1, vec![9u8; 4]);
            assert!(!receive.is_done() && !receive.done_within(MOMENT));
            let failed = receive.deadline(start + 2 * MOMENT).wait().unwrap_err();
            assert!(start.elapsed() >= 2 * MOMENT);
            assert_eq!((failed.error.kind(), failed.buffer), (TimedOut, vec![9; 4]));

            endpoint.flush().unwrap();
            let region = user.context.region(8, farside::Access::WRITE).unwrap();
            let watch = endpoint.start_wait_until(&region, 0, Until::Equal(1));
            assert_error(watch.timeout(Duration::ZERO).wait(), TimedOut, &["deadline"]);
            assert_error(endpoint.closed().timeout(MOMENT).wait(), TimedOut, &[]);
            let failed =
                endpoint.start_send(2, pattern(1, LONG)).timeout(MOMENT).wait().unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffer.len()), (TimedOut, LONG));

            user.sync();
            endpoint.start_send(3, &b"next"[..]).timeout(Duration::MAX).wait().unwrap();
            let late = endpoint.start_recv(1, vec![0u8; 4]).timeout(PATIENCE).wait().unwrap();
            assert_eq!(late.buffer, b"late");
        },
    );
}

fn a_deadline_frees_a_buffer_that_a_stopped_peer_holds(transport: Transport) {
    Test::on(transport).pair(
        |user| {
            let [_, served] = user.unpack_each();
            user.stop();
            let fetch = served.start_fetch(0, Atomic::Add(1u64)).timeout(MOMENT);
            assert_error(fetch.wait(), TimedOut, &[]);
            let send = user.endpoint.start_send(1, pattern(1, LONG)).timeout(MOMENT);
            assert!(send.done_within(PATIENCE));
            assert_error(send.wait(), TimedOut, &[]);
            user.kill();
        },
        |owner| drop(owner.offer_each(8)),
    );
}

fn a_timeout_names_the_operation_and_the_peer(transport: Transport) {
    Test::on(transport).pair(
        |user| {
            let (endpoint, [_, served]) = (&user.endpoint, user.unpack_each());
            let (address, peer) = (user.hear_text(), endpoint.peer_addr());
            let check = |error: farside::Error, words| {
                assert_eq!(error.peer(), Some(peer), "{error}");
                assert_error(Err::<(), _>(error), TimedOut, &[words, &peer.to_string()]);
            };
            let receive = endpoint.start_recv(7, vec![0u8]).timeout(MOMENT);
            check(receive.wait().unwrap_err().error, "receive of tag 7");
            let send = endpoint.start_send(8, pattern(1, LONG)).timeout(MOMENT);
            check(send.wait().unwrap_err().error, "with tag 8");
            let connect = user.worker.start_connect(&address, &[]).timeout(MOMENT);
            assert_error(connect.wait(), TimedOut, &["a connect", &address]);

            user.stop();
            served.atomic(0, Atomic::Add(1u32)).unwrap();
            check(user.worker.start_flush().timeout(MOMENT).wait().unwrap_err(), "a flush");
            let fetch = served.start_fetch(0, Atomic::Add(1u32)).timeout(MOMENT);
            check(fetch.wait().unwrap_err(), "an atomic");
            user.kill();
        },
        |owner| {
            owner.offer_each(8);
            let _never_accepts = owner.process.listen(&owner.worker);
            owner.hear();
        },
    );
}

fn a_cancelled_send_or_receive_moves_no_message(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            let receive = receiver.worker.start_recv(1, vec![0u8; LONG]);
            receive.cancel();
            let failed = receive.wait().unwrap_err();
            assert_eq!(failed.error.kind(), Cancelled);
            receiver.sync();
            eventually("it is announced", || receiver.endpoint.probe(1).unwrap().is_some());
            receiver.sync();
            receiver.sync();

            let receive = receiver.endpoint.start_recv(1, failed.buffer);
            assert!(receive.done_within(PATIENCE));
            // It is too late for this.
            receive.cancel();
            assert_same(&receive.wait().unwrap().buffer, &pattern(2, LONG));
        },
        |sender| {
            sender.sync();
            let send = sender.endpoint.start_send(1, pattern(1, LONG));
            sender.sync();
            send.cancel();
            assert_error(send.wait(), Cancelled, &[]);
            sender.sync();
            sender.endpoint.send(1, &pattern(2, LONG)).unwrap();
        },
    );
}

/// The receive is dropped before its message has come, while it is coming, or after.
fn a_dropped_receive_passes_its_message_on(transport: Transport) {
    let patience = [None, Some(Duration::ZERO), Some(Duration::from_micros(300)), Some(PATIENCE)];
    let cases = || [8, 50 * KIB, LONG].into_iter().flat_map(|len| patience.map(|p| (len, p)));
    Test::on(transport).pair(
        |receiver| {
            for (seed, (len, patience)) in cases().enumerate() {
                let dropped = [(); 2].map(|()| receiver.endpoint.start_recv(1, vec![0u8; len]));
                receiver.sync();
                patience.map(|patience| dropped[1].done_within(patience));
                // The later one goes first, and the messages must still keep their order.
                dropped.into_iter().rev().for_each(drop);
                for seed in [seed, seed + 100] {
                    let mut buffer = vec![0; len];
                    receiver.worker.recv(1, &mut buffer).unwrap();
                    assert_same(&buffer, &pattern(seed, len));
                }
            }
        },
        |sender| {
            for (seed, (len, _)) in cases().enumerate() {
                let messages = [pattern(seed, len), pattern(seed + 100, len)];
                sender.sync();
                messages.iter().for_each(|message| sender.endpoint.send(1, message).unwrap());
            }
        },
    );
}

fn a_forgotten_request_keeps_its_buffer(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            std::mem::forget(receiver.endpoint.start_recv(1, receiver.context.buf(KIB).unwrap()));
            let mut next = receiver.context.buf(KIB).unwrap();
            next.fill(0);
            receiver.sync();
            receiver.endpoint.recv(2, &mut [0u8; 0]).unwrap();
            assert_same(&next, &[0; KIB]);
            assert_eq!(receiver.endpoint.probe(1).unwrap(), None);
        },
        |sender| {
            sender.sync();
            sender.endpoint.send(1, &pattern(1, KIB)).unwrap();
            sender.endpoint.send(2, "").unwrap();
        },
    );
}
