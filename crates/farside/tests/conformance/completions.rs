//! Waiting for many: completion queues, and flushing a whole worker.

use std::rc::Rc;
use std::time::Duration;

use farside::ErrorKind::{Cancelled, InvalidInput, PeerLost, TimedOut, UnknownHandler};
use farside::{Access, Atomic, Transport};

use crate::cases::{LONG, MOMENT, contents, rounds};
use crate::event_loops::block_on;
use crate::on_every_transport;
use crate::support::{PATIENCE, Test, assert_error, assert_same, pattern};

on_every_transport!(
    a_queue_gives_requests_in_the_order_in_which_they_end,
    a_queue_takes_requests_of_any_kind,
    a_watched_request_gives_its_event_once,
    a_handler_adds_to_a_queue_during_its_wait,
    threads_share_a_queue,
    a_worker_flushes_all_its_endpoints,
    a_workers_flush_reports_each_failure_once,
);

fn a_queue_gives_requests_in_the_order_in_which_they_end(transport: Transport) {
    let count = rounds(3000) as u64;
    let order = || (0..count).map(move |index| index * 7919 % count);
    Test::on(transport).pair(
        |receiver| {
            let queue = receiver.worker.completion_queue().unwrap();
            for tag in 0..count {
                let request = receiver.endpoint.start_recv(tag, vec![0u64]);
                queue.push(request, move |outcome| (tag, outcome.unwrap().buffer[0])).unwrap();
            }
            assert_eq!(queue.try_next().unwrap(), None);
            assert_eq!(queue.wait_timeout(MOMENT).unwrap(), None);
            receiver.sync();
            for (taken, tag) in order().enumerate() {
                assert_eq!(queue.len(), count as usize - taken);
                let event = match taken % 4 {
                    0 => queue.wait().unwrap(),
                    1 => queue.wait_timeout(PATIENCE).unwrap(),
                    2 => block_on(queue.next()).unwrap(),
                    _ => std::iter::repeat_with(|| queue.try_next().unwrap()).flatten().next(),
                };
                assert_eq!(event, Some((tag, !tag)));
            }
            assert!(queue.is_empty());
            assert_eq!([queue.wait().unwrap(), block_on(queue.next()).unwrap()], [None; 2]);
        },
        |sender| {
            sender.sync();
            for (index, tag) in order().enumerate() {
                // Each way to wait is found asleep too.
                if index < 4 {
                    std::thread::sleep(MOMENT);
                }
                sender.endpoint.send(tag, &[!tag]).unwrap();
            }
        },
    );
}

fn a_queue_takes_requests_of_any_kind(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            owner.offer(8).write(0, &[5u64]).unwrap();
            owner.sync();
            owner.endpoint.recv(1, &mut vec![0u8; LONG]).unwrap();
        },
        |user| {
            let (remote, queue) = (user.unpack(), user.worker.completion_queue().unwrap());
            user.sync();
            let send = user.endpoint.start_send(1, pattern(1, LONG));
            queue.push(send, |sent| sent.unwrap().len()).unwrap();
            let fetch = remote.start_fetch(0, Atomic::Or(0u64));
            queue.push(fetch, |old| old.unwrap() as usize).unwrap();
            queue
                .push(remote.start_put(8, vec![7u8]), |put| put.unwrap_err().buffer.len())
                .unwrap();
            let late = user.endpoint.start_recv(1, vec![0u8; 9]).timeout(MOMENT);
            queue.push(late, |late| late.unwrap_err().buffer.len()).unwrap();
            let mut events: Vec<_> = std::iter::from_fn(|| queue.wait().unwrap()).collect();
            events.sort();
            assert_eq!(events, [1, 5, 9, LONG]);

            let strange = user.context.worker().unwrap().start_recv(1, vec![0u8]);
            assert_error(queue.watch(&strange, 0), InvalidInput, &["another worker"]);
            assert_error(queue.push(strange, |_| 0), InvalidInput, &["another worker"]);
            assert!(queue.is_empty());
        },
    );
}

fn a_watched_request_gives_its_event_once(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            let new_queue = || receiver.worker.completion_queue().unwrap();
            let [cancelled, dropped, waited] =
                [1, 2, 3].map(|tag| receiver.endpoint.start_recv(tag, vec![0u8]));
            new_queue().watch(&waited, "in a queue that is gone").unwrap();
            let queue = new_queue();
            queue.watch(&cancelled, "cancelled").unwrap();
            queue.watch(&dropped, "dropped").unwrap();
            queue.watch(&waited, "waited").unwrap();
            assert_error(queue.watch(&waited, "twice"), InvalidInput, &["already"]);
            cancelled.cancel();
            drop(dropped);
            receiver.sync();
            waited.wait().unwrap();
            let events: Vec<_> = std::iter::from_fn(|| queue.wait().unwrap()).collect();
            assert_eq!(events, ["cancelled", "dropped", "waited"]);
            assert_error(cancelled.wait(), Cancelled, &[]);

            // A queue that is dropped undoes its receives.
            queue.push(receiver.endpoint.start_recv(4, vec![0u8]), |_| "never").unwrap();
            drop(queue);
            receiver.endpoint.recv(4, &mut [0u8]).unwrap();
        },
        |sender| {
            sender.sync();
            for tag in [3, 4] {
                sender.endpoint.send(tag, "!").unwrap();
            }
        },
    );
}

fn a_handler_adds_to_a_queue_during_its_wait(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            let queue = Rc::new(server.worker.completion_queue().unwrap());
            let handlers = queue.clone();
            let handler = move |message: farside::Message| {
                let buffer = vec![0u8; message.len()];
                handlers.push(message.start_recv(buffer), |it| it.unwrap().buffer).unwrap();
            };
            server.worker.on_message(1, handler).unwrap();
            server.sync();
            for len in [8, LONG] {
                assert_same(&queue.wait_timeout(PATIENCE).unwrap().unwrap(), &pattern(1, len));
            }
        },
        |client| {
            client.sync();
            for len in [8, LONG] {
                client.endpoint.send_active(1, &[], &pattern(1, len)).unwrap();
            }
        },
    );
}

fn threads_share_a_queue(transport: Transport) {
    let count = rounds(2000) as u64;
    Test::on(transport).run(2, |process| {
        let worker = process.context().shared_worker().unwrap();
        if process.rank == 1 {
            let endpoint = process.connect(&worker);
            process.barrier();
            (0..count).for_each(|tag| endpoint.send(tag, "").unwrap());
            return process.barrier();
        }
        let endpoint = process.listen(&worker).accept().unwrap();
        let queue = worker.completion_queue().unwrap();
        for tag in 0..count {
            queue.push(endpoint.start_recv(tag, vec![0u8]), move |_| tag).unwrap();
        }
        let mut tags = std::thread::scope(|scope| {
            let drain = || std::iter::from_fn(|| queue.wait().unwrap()).collect::<Vec<_>>();
            let threads = [(); 3].map(|()| scope.spawn(drain));
            std::thread::sleep(MOMENT);
            process.barrier();
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        tags.sort();
        assert!(tags.into_iter().eq(0..count));
        process.barrier();
    });
}

fn a_worker_flushes_all_its_endpoints(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        if process.rank != 0 {
            let _endpoint = process.connect(&worker);
            let region = context.region_builder(Access::ALL).revocable(true).build(LONG).unwrap();
            process.peer(0).tell_key(&region.key());
            for seed in [1, 2] {
                process.barrier();
                assert_same(&contents(&region), &pattern(seed, LONG));
                process.barrier();
            }
            return;
        }
        worker.flush().unwrap();
        let listener = process.listen(&worker);
        let endpoints = [(); 2].map(|()| listener.accept().unwrap());
        let remotes = [1, 2].map(|rank| {
            let key = process.peer(rank).hear_key();
            endpoints.iter().find_map(|endpoint| endpoint.unpack(&key).ok()).unwrap()
        });
        let put = |seed| remotes.iter().for_each(|it| drop(it.start_put(0, pattern(seed, LONG))));
        put(1);
        worker.flush().unwrap();
        process.barrier();
        process.barrier();

        process.peer(2).stop();
        put(2);
        let flush = worker.start_flush();
        // An adapter needs no CPU of the peer's.
        assert!(transport == Transport::Verbs || !flush.done_within(MOMENT));
        process.peer(2).resume();
        block_on(flush).unwrap();
        process.barrier();
        process.barrier();
    });
}

fn a_workers_flush_reports_each_failure_once(transport: Transport) {
    Test::on(transport).pair(
        |user| {
            let second = user.process.listen(&user.worker).accept().unwrap();
            user.endpoint.send_active(11, &[], "").unwrap();
            second.send_active(22, &[], "").unwrap();
            assert_error(user.worker.flush(), UnknownHandler, &["11", "22"]);
            user.worker.flush().unwrap();

            user.stop();
            second.send_active(33, &[], "").unwrap();
            assert_error(user.worker.start_flush().timeout(Duration::ZERO).wait(), TimedOut, &[]);
            user.resume();
            assert_error(user.worker.flush(), UnknownHandler, &["33"]);

            user.stop();
            second.send_active(44, &[], "").unwrap();
            user.kill();
            assert_error(second.closed().wait(), PeerLost, &[]);
            assert_error(user.worker.flush(), PeerLost, &[&second.peer_addr().to_string()]);
            user.worker.flush().unwrap();
        },
        |other| {
            let _second = other.process.connect(&other.worker);
            other.hear();
        },
    );
}
