//! Active messages.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use farside::ErrorKind::{LimitExceeded, PeerLost, Truncated, UnknownHandler};
use farside::{Message, Tag, Transport, Worker};

use crate::cases::{KIB, LONG};
use crate::on_every_transport;
use crate::support::{PATIENCE, Test, assert_error, assert_same, pattern};

on_every_transport!(
    a_handler_gets_header_and_payload_in_order,
    a_message_is_kept_and_answered_later,
    an_unknown_handler_is_reported_by_the_next_flush,
    a_payload_that_is_dropped_or_too_long_frees_its_sender,
    a_handler_that_panics_leaves_the_worker_usable,
    a_server_learns_which_client_has_gone,
);

fn serve_until(worker: &Worker, is_done: impl Fn() -> bool) {
    while !is_done() {
        assert!(worker.wait(PATIENCE).unwrap(), "nothing came");
    }
}

fn keep_all(worker: &Worker, id: u16) -> Rc<RefCell<Vec<Message>>> {
    let kept = Rc::new(RefCell::new(Vec::new()));
    let inbox = kept.clone();
    worker.on_message(id, move |message| inbox.borrow_mut().push(message)).unwrap();
    kept
}

fn a_handler_gets_header_and_payload_in_order(transport: Transport) {
    const JOINED: usize = 16 * KIB;
    let payloads = [0, 1, KIB, JOINED - 256, JOINED - 255, JOINED, JOINED + 1, 70 * KIB, LONG];
    let cases = move || payloads.into_iter().flat_map(|len| [(0, len), (5, len), (256, len)]);
    Test::on(transport).pair(
        |server| {
            let (seen, source) = (Rc::new(Cell::new(0)), server.endpoint.id());
            let (mut expected, count) = (cases(), seen.clone());
            server.worker.on_message(u16::MAX, |_| panic!("this handler was replaced")).unwrap();
            let handler = move |message: Message| {
                let (header, len) = expected.next().unwrap();
                assert_eq!((message.source(), message.len()), (source, len));
                assert_same(message.header(), &pattern(1, header));
                assert_same(&message.into_vec().unwrap(), &pattern(2, len));
                count.set(count.get() + 1);
            };
            server.worker.on_message(u16::MAX, handler).unwrap();
            server.sync();
            serve_until(&server.worker, || seen.get() == cases().count());
            assert_eq!(server.worker.probe(Tag::ANY).unwrap(), None);
        },
        |client| {
            client.sync();
            let overlong = client.endpoint.send_active(u16::MAX, &[0; 257], "");
            assert_error(overlong, LimitExceeded, &["256", "257"]);
            for (index, (header, len)) in cases().enumerate() {
                let (header, payload) = (pattern(1, header), pattern(2, len));
                match index % 2 {
                    0 => client.endpoint.send_active(u16::MAX, &header, &payload).unwrap(),
                    _ => drop(client.endpoint.start_send_active(u16::MAX, &header, payload)),
                }
            }
            client.endpoint.flush().unwrap();
        },
    );
}

fn a_message_is_kept_and_answered_later(transport: Transport) {
    const LENS: [usize; 4] = [10, LONG, 20 * KIB, 0];
    Test::on(transport).pair(
        |server| {
            let kept = keep_all(&server.worker, 1);
            server.sync();
            serve_until(&server.worker, || kept.borrow().len() == LENS.len());
            for message in kept.take().into_iter().rev() {
                let (client, tag) = (message.endpoint().unwrap(), message.header()[0]);
                let buffer = server.context.buf(message.len()).unwrap();
                let mut payload = message.start_recv(buffer).wait().unwrap().buffer;
                payload.reverse();
                client.send(tag.into(), &payload).unwrap();
            }
        },
        |client| {
            client.sync();
            let call = |tag: usize| {
                drop(client.endpoint.start_send_active(1, &[tag as u8], pattern(tag, LENS[tag])));
                client.endpoint.start_recv(tag as u64, vec![0u8; LENS[tag]])
            };
            for (tag, reply) in [0, 1, 2, 3].map(call).into_iter().enumerate() {
                let mut reply = reply.wait().unwrap().buffer;
                reply.reverse();
                assert_same(&reply, &pattern(tag, LENS[tag]));
            }
        },
    );
}

fn an_unknown_handler_is_reported_by_the_next_flush(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            let kept = keep_all(&server.worker, 1);
            server.sync();
            serve_until(&server.worker, || !kept.borrow().is_empty());
            assert_eq!(kept.take().pop().unwrap().into_vec().unwrap(), b"known");
        },
        |client| {
            client.sync();
            for len in [0, 100, LONG] {
                client.endpoint.send_active(4321, b"header", &pattern(1, len)).unwrap();
                assert_error(client.endpoint.flush(), UnknownHandler, &["4321"]);
                client.endpoint.flush().unwrap();
            }
            client.endpoint.send_active(1, &[], "known").unwrap();
            client.endpoint.flush().unwrap();
        },
    );
}

fn a_payload_that_is_dropped_or_too_long_frees_its_sender(transport: Transport) {
    // Together the short ones are many times the cap.
    let lens = || [10 * KIB; 40].into_iter().chain([LONG]);
    Test::on(transport).set("unexpected_limit", "128K").pair(
        |server| {
            server.worker.on_message(1, drop).unwrap();
            let too_short = |message: Message| {
                let len = message.len().to_string();
                assert_error(message.recv(&mut [0u8; 7]), Truncated, &[&len, "only 7"]);
            };
            server.worker.on_message(2, too_short).unwrap();
            server.sync();
            server.endpoint.recv(0, &mut [0u8; 0]).unwrap();
        },
        |client| {
            client.sync();
            for (len, handler) in lens().flat_map(|len| [(len, 1), (len, 2)]) {
                client.endpoint.send_active(handler, &[], &pattern(1, len)).unwrap();
            }
            client.endpoint.send(0, "").unwrap();
        },
    );
}

fn a_handler_that_panics_leaves_the_worker_usable(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            server.worker.on_message(1, |_| panic!("a bug in the handler")).unwrap();
            let (kept, mut buffer) = (keep_all(&server.worker, 2), [0u8; 4]);
            server.sync();
            let interrupted = std::panic::AssertUnwindSafe(|| server.endpoint.recv(0, &mut buffer));
            assert!(std::panic::catch_unwind(interrupted).is_err());
            server.sync();
            serve_until(&server.worker, || !kept.borrow().is_empty());
            // The receive that the panic cut short has let go of its buffer.
            assert_eq!(server.endpoint.recv(0, &mut [0u8; 4]).unwrap().len, 4);
            assert_eq!(buffer, [0; 4]);
        },
        |client| {
            client.sync();
            client.endpoint.send_active(1, &[], "").unwrap();
            client.sync();
            client.endpoint.send(0, "late").unwrap();
            client.endpoint.send_active(2, &[], "").unwrap();
        },
    );
}

fn a_server_learns_which_client_has_gone(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            let _call = endpoint.start_send_active(1, &[process.rank as u8], pattern(1, LONG));
            process.peer(0).hear();
            return endpoint.close().unwrap();
        }
        let (kept, listener) = (keep_all(&worker, 1), process.listen(&worker));
        let (endpoints, gone) =
            ([(); 2].map(|()| listener.accept().unwrap()), Rc::new(RefCell::new(Vec::new())));
        for endpoint in &endpoints {
            let (id, gone) = (endpoint.id(), gone.clone());
            let note = move |end: farside::Result<()>| {
                gone.borrow_mut().push((id, end.map_err(|e| e.kind())))
            };
            endpoint.closed().on_complete(note);
        }
        serve_until(&worker, || kept.borrow().len() == 2);
        let mut calls = kept.take();
        calls.sort_by_key(|call| call.header()[0]);
        let [first, second] = calls.try_into().unwrap();
        let ids = [first.source(), second.source()];

        process.peer(1).kill();
        serve_until(&worker, || !gone.borrow().is_empty());
        assert_error(first.into_vec(), PeerLost, &[]);
        assert_same(&second.into_vec().unwrap(), &pattern(1, LONG));
        process.peer(2).tell(&[]);
        serve_until(&worker, || gone.borrow().len() == 2);
        assert_eq!(gone.take(), [(ids[0], Err(PeerLost)), (ids[1], Ok(()))]);
    });
}
