//! Request and reply.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use farside::ErrorKind::{Cancelled, LimitExceeded, PeerLost, Rejected, TimedOut, UnknownHandler};
use farside::{Message, Transport};

use crate::cases::{KIB, LONG, MOMENT, rounds};
use crate::on_every_transport;
use crate::support::{PATIENCE, Side, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    each_call_gets_its_own_reply,
    late_replies_cost_nothing,
    a_call_that_will_get_no_reply_fails_at_once,
    a_call_that_nobody_handles_leaves_at_its_deadline,
);

/// Keeps the messages of handler 1, until `count` have come.
fn collect(server: &Side, count: usize) -> Vec<Message> {
    let kept = Rc::new(RefCell::new(Vec::new()));
    let messages = kept.clone();
    server.worker.on_message(1, move |message| messages.borrow_mut().push(message)).unwrap();
    server.sync();
    while kept.borrow().len() < count {
        server.worker.wait(PATIENCE).unwrap();
    }
    kept.take()
}

fn each_call_gets_its_own_reply(transport: Transport) {
    const LENS: [(usize, usize); 5] =
        [(0, 0), (8, LONG), (LONG, 8), (20 * KIB, 20 * KIB), (LONG, LONG)];
    Test::on(transport).pair(
        |server| {
            for mut message in collect(server, LENS.len()).into_iter().rev() {
                let (seed, responder) =
                    (usize::from(message.header()[0]), message.responder().unwrap());
                assert!(message.responder().is_none());
                assert_eq!((message.envelope().tag, message.envelope().immediate), (1, None));
                assert_same(&message.into_vec().unwrap(), &pattern(seed, LENS[seed].0));
                drop(responder.start_reply(&[seed as u8; 256], pattern(seed + 9, LENS[seed].1)));
            }
            server.sync();
        },
        |client| {
            client.sync();
            let call = |seed: usize| {
                client.endpoint.start_call(
                    1,
                    &[seed as u8],
                    pattern(seed, LENS[seed].0),
                    Duration::MAX,
                )
            };
            for (seed, call) in [0, 1, 2, 3, 4].map(call).into_iter().enumerate() {
                let answered = call.wait().unwrap();
                assert_eq!(
                    (answered.buffer.len(), answered.reply.header()),
                    (LENS[seed].0, &[seed as u8; 256][..])
                );
                assert_same(&answered.reply.into_vec().unwrap(), &pattern(seed + 9, LENS[seed].1));
            }
            client.sync();
        },
    );
}

fn late_replies_cost_nothing(transport: Transport) {
    let count = rounds(2000);
    Test::on(transport).pair(
        |server| {
            let late = collect(server, count + 2);
            server.sync();
            for (index, mut message) in late.into_iter().enumerate() {
                let len = if index % 500 == 0 { LONG } else { KIB };
                message.responder().unwrap().reply(&[], &vec![0u8; len]).unwrap();
            }
            collect(server, 1)[0].responder().unwrap().reply(&[], "in time").unwrap();
            server.sync();
        },
        |client| {
            let call = |timeout| client.endpoint.start_call(1, &[], "ask", timeout);
            client.sync();
            let (dropped, cancelled) = (call(PATIENCE), call(PATIENCE));
            let calls: Vec<_> = (0..count).map(|_| call(PATIENCE)).collect();
            let has_left = |it: &farside::Unfinished| it.to_string().ends_with("its reply");
            eventually("all calls have left", || {
                client.worker.unfinished().unwrap().iter().all(has_left)
            });
            for call in calls.into_iter().map(|it| it.timeout(MOMENT)).collect::<Vec<_>>() {
                assert_error(
                    call.wait(),
                    TimedOut,
                    &["a call of handler 1", &client.endpoint.peer_addr().to_string(), "its reply"],
                );
            }
            drop(dropped);
            cancelled.cancel();
            assert_error(cancelled.wait(), Cancelled, &[]);
            client.sync();
            client.sync();
            // It takes the place of an earlier call, and must not take that one's reply.
            assert_eq!(call(PATIENCE).wait().unwrap().reply.into_vec().unwrap(), b"in time");
            let metrics = client.worker.metrics().unwrap();
            assert_eq!(
                (metrics.unexpected_messages, metrics.unexpected_bytes, metrics.unfinished),
                (0, 0, 0)
            );
            client.sync();
        },
    );
}

fn a_call_that_will_get_no_reply_fails_at_once(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            server.worker.on_message(2, drop::<Message>).unwrap();
            let overlong = |mut message: Message| {
                assert_error(message.responder().unwrap().reply(&[0; 257], ""), LimitExceeded, &[])
            };
            server.worker.on_message(3, overlong).unwrap();
            let mut kept = collect(server, 2);
            assert!(kept[0].responder().is_none());
            server.endpoint.abort();
            assert!(kept[1].responder().unwrap().reply(&[], "").is_err());
        },
        |client| {
            client.sync();
            for len in [0, LONG] {
                let call =
                    |handler| client.endpoint.call(handler, &[], &vec![0u8; len], Duration::MAX);
                assert_error(call(9), UnknownHandler, &["id 9"]);
                assert_error(call(2), Rejected, &["handler 2", "without a reply"]);
                assert_error(call(3), Rejected, &["handler 3"]);
            }
            assert_error(client.endpoint.call(2, &[0; 257], "", PATIENCE), LimitExceeded, &["256"]);
            client.endpoint.flush().unwrap();
            client.endpoint.send_active(1, &[], "").unwrap();
            assert_error(client.endpoint.call(1, &[], "", Duration::MAX), PeerLost, &[]);
        },
    );
}

fn a_call_that_nobody_handles_leaves_at_its_deadline(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            server.worker.on_message(1, |_| panic!("the call was withdrawn")).unwrap();
            server.sync();
            server.sync();
            assert_eq!(server.worker.metrics().unwrap().unexpected_messages, 0);
            server.worker.progress().unwrap();
        },
        |client| {
            client.sync();
            let failed =
                client.endpoint.start_call(1, &[], vec![0u8; LONG], MOMENT).wait().unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffer.len()), (TimedOut, LONG));
            client.endpoint.check().unwrap();
            client.sync();
        },
    );
}
