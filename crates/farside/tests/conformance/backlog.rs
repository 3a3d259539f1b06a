//! Messages that nobody receives take bounded memory, and keep no other message from its receive.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use farside::ErrorKind::{Cancelled, TimedOut};
use farside::{Discard, Endpoint, Message, Request, Tag, Transport};

use crate::cases::{KIB, LONG, MOMENT, rounds};
use crate::on_every_transport;
use crate::support::{PATIENCE, Side, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    a_receive_matches_behind_any_backlog,
    held_messages_keep_their_order,
    probes_claims_and_calls_pass_a_backlog,
    a_held_send_can_be_cancelled,
    departed_clients_do_not_stop_a_new_one,
    messages_are_discarded_by_endpoint_tag_and_age,
    senders_take_turns,
);

const LIMIT: usize = 256 * KIB;
const JUNK: u64 = 1 << 40;

fn limited(transport: Transport) -> Test {
    Test::on(transport).set("unexpected_limit", &LIMIT.to_string())
}

/// Far more messages than the limit can hold, or even index.
fn flood(endpoint: &Endpoint) -> Vec<Request<Vec<u64>>> {
    (0..rounds(40_000) as u64).map(|number| endpoint.start_send(JUNK, vec![number])).collect()
}

fn await_holding(receiver: &Side) {
    let holds = || receiver.worker.metrics().unwrap().endpoints[0].peer_holds_back;
    eventually("the sender holds messages back", holds);
}

fn a_receive_matches_behind_any_backlog(transport: Transport) {
    limited(transport).pair(
        |receiver| {
            let early = receiver.worker.start_recv(1, vec![0u8; 8]);
            assert_same(&early.wait().unwrap().buffer, &pattern(1, 8));
            // Each of these is posted before its message is sent, and the last two after.
            for tag in 2..50 {
                let receive = receiver.endpoint.start_recv(tag, vec![0u8; KIB]);
                receiver.sync();
                assert_same(&receive.wait().unwrap().buffer, &pattern(tag as usize, KIB));
            }
            receiver.sync();
            let mut long = vec![0u8; LONG];
            assert_eq!(
                receiver.worker.recv(Tag::masked(0x100, !0xff), &mut long).unwrap().tag,
                0x107
            );
            assert_same(&long, &pattern(7, LONG));
            assert_eq!(receiver.endpoint.recv(50, &mut [0u8; 0]).unwrap().immediate, Some(9));

            let metrics = receiver.worker.metrics().unwrap();
            assert!(
                metrics.unexpected_bytes <= LIMIT && metrics.unexpected_messages <= LIMIT / 256
            );
            for number in 0..rounds(40_000) as u64 {
                let mut word = [0u64];
                receiver.endpoint.recv(JUNK, &mut word).unwrap();
                assert_eq!(word, [number]);
            }
        },
        |sender| {
            let junk = flood(&sender.endpoint);
            sender.endpoint.send(1, &pattern(1, 8)).unwrap();
            for tag in 2..50 {
                sender.sync();
                sender.endpoint.send(tag, &pattern(tag as usize, KIB)).unwrap();
            }
            let short = sender.endpoint.start_send_with(50, 9, "");
            let long = sender.endpoint.start_send(0x107, pattern(7, LONG));
            sender.sync();
            assert!(short.wait().is_ok() && long.wait().is_ok());
            junk.into_iter().for_each(|send| drop(send.wait().unwrap()));
        },
    );
}

fn held_messages_keep_their_order(transport: Transport) {
    limited(transport).pair(
        |receiver| {
            receiver.sync();
            await_holding(receiver);
            // Receives that were given up leave their patterns with the sender.
            for tag in (1..3000).rev() {
                drop(receiver.endpoint.start_recv(tag + 10, vec![0u64]));
            }
            let (low, endpoint) = (Tag::masked(0, !3), &receiver.endpoint);
            let patterns = [low, 2.into(), 1.into(), low, 2.into(), low];
            let receives = patterns.map(|tag| endpoint.start_recv(tag, vec![0u64]));
            assert_eq!(receives.map(|it| it.wait().unwrap().buffer[0]), [0, 1, 3, 2, 4, 5]);
            receiver.sync();
            receiver.endpoint.abort();
        },
        |sender| {
            let _junk = flood(&sender.endpoint);
            let tags = [1, 2, 2, 1, 2, 3];
            let sends: Vec<_> = (0..)
                .zip(tags)
                .map(|(number, tag)| sender.endpoint.start_send(tag, vec![number as u64]))
                .collect();
            sender.sync();
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            sender.sync();
        },
    );
}

fn probes_claims_and_calls_pass_a_backlog(transport: Transport) {
    limited(transport).pair(
        |receiver| {
            let echo = |mut message: Message| {
                let responder = message.responder().unwrap();
                responder.reply(&[], &message.into_vec().unwrap()).unwrap();
            };
            receiver.worker.on_message(1, echo).unwrap();
            let _junk = flood(&receiver.endpoint);
            receiver.sync();
            await_holding(receiver);
            eventually("a probe finds it", || {
                receiver.worker.probe(1).unwrap().is_some_and(|it| it.len == 5)
            });
            assert_eq!(receiver.endpoint.claim(1).unwrap().into_vec().unwrap(), b"first");
            let mut second = None;
            eventually("it is claimed", || {
                second = receiver.endpoint.try_claim(2).unwrap();
                second.is_some()
            });
            // A message that is claimed and not received holds up no other.
            receiver.endpoint.recv(3, &mut [0u8; 0]).unwrap();
            assert_eq!(second.unwrap().into_vec().unwrap(), b"second");
            receiver.sync();
            receiver.endpoint.abort();
        },
        |sender| {
            let _junk = flood(&sender.endpoint);
            let sends = [(1, "first"), (2, "second")]
                .map(|(tag, text)| sender.endpoint.start_send(tag, text));
            sender.sync();
            let calls: Vec<_> = (0..200)
                .map(|seed| sender.endpoint.start_call(1, &[], pattern(seed, KIB), PATIENCE))
                .collect();
            for (seed, call) in calls.into_iter().enumerate() {
                assert_same(&call.wait().unwrap().reply.into_vec().unwrap(), &pattern(seed, KIB));
            }
            sender.endpoint.send(3, "").unwrap();
            sends.into_iter().for_each(|send| _ = send.wait().unwrap());
            sender.sync();
        },
    );
}

fn a_held_send_can_be_cancelled(transport: Transport) {
    limited(transport).pair(
        |receiver| {
            receiver.sync();
            let mut text = [0u8; 4];
            receiver.endpoint.recv(1, &mut text).unwrap();
            assert_eq!(&text, b"last");
            receiver.sync();
            receiver.endpoint.abort();
        },
        |sender| {
            let _junk = flood(&sender.endpoint);
            let awaiting = || sender.worker.metrics().unwrap().endpoints[0].sends_awaiting_credit;
            let is_held = |it: &farside::Unfinished| it.to_string().contains("room at the peer");
            eventually("sends are held back", || {
                sender.worker.unfinished().unwrap().iter().any(is_held)
            });
            let late = sender.endpoint.start_send(1, "late").timeout(MOMENT);
            assert_error(late.wait(), TimedOut, &["a send of 4 bytes with tag 1"]);
            let (before, gone) = (awaiting(), sender.endpoint.start_send(1, "gone"));
            gone.cancel();
            assert_error(gone.wait(), Cancelled, &[]);
            assert!(awaiting() <= before);
            sender.sync();
            sender.endpoint.send(1, "last").unwrap();
            sender.sync();
        },
    );
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn departed_clients_do_not_stop_a_new_one(transport: Transport) {
    limited(transport).run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 1 {
            let address = process.peer(0).hear_text();
            // Each leaves as much as it gets credit for, until one gets none.
            while let endpoint = worker.connect(&address).unwrap()
                && endpoint.start_send(JUNK, vec![0u8; 16 * KIB]).done_within(10 * MOMENT)
            {
                endpoint.close().unwrap();
            }
            let newcomer = worker.connect(&address).unwrap();
            (0..200).for_each(|seed| newcomer.send(1, &pattern(seed, 16 * KIB)).unwrap());
            return process.barrier();
        }
        let (log, listener) = (Log::default(), process.listen(&worker));
        let writer = log.clone();
        tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
        let (mut buffer, mut endpoints) = (vec![0u8; 16 * KIB], Vec::new());
        while worker.probe(1).unwrap().is_none() {
            endpoints.extend(listener.start_accept().timeout(MOMENT).wait());
        }
        for seed in 0..200 {
            worker.recv(1, &mut buffer).unwrap();
            assert_same(&buffer, &pattern(seed, 16 * KIB));
        }
        let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        let warnings: Vec<_> =
            log.lines().filter(|line| line.contains("nobody has received")).collect();
        assert_eq!(warnings.len(), 1, "{log}");
        for words in ["endpoints that have ended", &format!("tag {JUNK}"), "Worker::discard"] {
            assert!(warnings[0].contains(words), "{log}");
        }
        assert!(worker.metrics().unwrap().unexpected_bytes > LIMIT / 2);
        assert!(worker.discard(Discard::all()).unwrap() >= LIMIT / 2 / (17 * KIB));
        assert_eq!(worker.metrics().unwrap().unexpected_bytes, 0);
        process.barrier();
    });
}

fn messages_are_discarded_by_endpoint_tag_and_age(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            let long = endpoint.start_send(3, vec![0u8; LONG]);
            [1, 2, 2, 0].into_iter().for_each(|tag| endpoint.send(tag, "old").unwrap());
            endpoint.recv(0, &mut [0u8; 0]).unwrap();
            [1, 0].into_iter().for_each(|tag| endpoint.send(tag, "new").unwrap());
            long.wait().unwrap();
            return process.barrier();
        }
        let listener = process.listen(&worker);
        let endpoints = [(); 2].map(|()| listener.accept().unwrap());
        let hear_all = || endpoints.iter().for_each(|it| _ = it.recv(0, &mut [0u8; 3]).unwrap());
        let discard = |which: Discard| worker.discard(which).unwrap();
        hear_all();
        assert_eq!(discard(Discard::all().older_than(PATIENCE * 100)), 0);
        assert_eq!(discard(Discard::all().from(endpoints[0].id()).tag(2)), 2);
        assert_eq!(discard(Discard::all().tag(Tag::masked(2, !1))), 4);

        std::thread::sleep(2 * MOMENT);
        let between = std::time::Instant::now() - MOMENT;
        endpoints.iter().for_each(|it| it.send(0, "").unwrap());
        hear_all();
        assert_eq!(discard(Discard::all().older_than(between.elapsed())), 2);
        for _ in 0..2 {
            assert_eq!(worker.claim(Tag::ANY).unwrap().into_vec().unwrap(), b"new");
        }
        assert_eq!(worker.probe(Tag::ANY).unwrap(), None);
        process.barrier();
    });
}

fn senders_take_turns(transport: Transport) {
    const COUNT: usize = 500;
    Test::on(transport).run(3, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            process.peer(0).sync();
            for _ in 0..if process.rank == 1 { COUNT } else { 1 } {
                endpoint.send(1, &[process.rank as u8]).unwrap();
                endpoint.send_active(1, &[process.rank as u8], "").unwrap();
            }
            endpoint.flush().unwrap();
            process.peer(0).sync();
            return process.barrier();
        }
        let handled = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
        let listener = process.listen(&worker);
        let _endpoints = [(); 2].map(|()| listener.accept().unwrap());
        let senders = handled.clone();
        worker
            .on_message(1, move |message| senders.borrow_mut().push(message.header()[0]))
            .unwrap();
        // All of the first sender's messages are there before the second's.
        [1, 1, 2, 2].into_iter().for_each(|rank| process.peer(rank).sync());
        let received = [(); 3].map(|()| worker.claim(Tag::ANY).unwrap().into_vec().unwrap()[0]);
        assert_eq!(received, [1, 2, 1]);
        while handled.borrow().len() <= COUNT {
            worker.wait(Duration::from_millis(1)).unwrap();
        }
        assert_eq!(handled.borrow()[..3], [1, 2, 1]);
        process.barrier();
    });
}
