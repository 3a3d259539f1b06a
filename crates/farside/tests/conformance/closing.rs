//! The ends of an endpoint: closed, dropped or aborted.

use farside::ErrorKind::{Cancelled, Closed, PeerLost};
use farside::{Access, Atomic, Endpoint, Transport, Until};

use crate::cases::{KIB, LONG, MOMENT, contents};
use crate::on_every_transport;
use crate::support::{Process, Side, Test, assert_error, assert_same, pattern};

on_every_transport!(
    closing_delivers_what_was_sent,
    leaving_without_a_close_delivers_it_too,
    a_closed_endpoint_refuses_everything,
    both_sides_close_at_once_used_or_not,
    a_close_tells_of_messages_that_were_not_taken,
    an_abort_fails_what_is_pending,
);

const LENS: [usize; 5] = [8, 0, 40 * KIB, LONG, 100];

/// The client starts puts and sends, waits for none of them, and ends in its own way.
fn deliver(transport: Transport, end: fn(Endpoint)) {
    let receive_all = |process: &Process| {
        let context = process.context();
        let endpoint = process.listen(&context.worker().unwrap()).accept().unwrap();
        let region = context.region_builder(Access::ALL).revocable(true).build(8 + LONG).unwrap();
        process.peer(1).tell_key(&region.key());
        let long = endpoint.start_recv(3, vec![0u8; LONG]);
        endpoint.closed().wait().unwrap();

        assert_eq!(region.load(0).unwrap(), 1);
        assert_same(&contents(&region)[8..], &pattern(9, LONG));
        assert_same(&long.wait().unwrap().buffer, &pattern(3, LONG));
        for tag in [4, 2, 1, 0] {
            let received = endpoint.start_recv(tag as u64, vec![0u8; LENS[tag]]).wait().unwrap();
            assert_same(&received.buffer, &pattern(tag, LENS[tag]));
        }
        assert_error(endpoint.recv(0, &mut [0u8; 8]), Closed, &["closed"]);
    };
    Test::on(transport).run(2, |process| {
        if process.rank == 0 {
            return receive_all(process);
        }
        let endpoint = process.connect(&process.context().worker().unwrap());
        let remote = endpoint.unpack(&process.peer(0).hear_key()).unwrap();
        for (tag, len) in LENS.into_iter().enumerate() {
            drop(endpoint.start_send(tag as u64, pattern(tag, len)));
        }
        drop(remote.start_put(8, pattern(9, LONG)));
        remote.atomic(0, Atomic::Add(1u64)).unwrap();
        drop(remote);
        end(endpoint);
    });
}

fn closing_delivers_what_was_sent(transport: Transport) {
    deliver(transport, |endpoint| {
        endpoint.close().unwrap();
        // No destructor gets the chance to finish the job.
        std::mem::forget(endpoint);
    });
}

fn leaving_without_a_close_delivers_it_too(transport: Transport) {
    deliver(transport, drop);
}

fn a_closed_endpoint_refuses_everything(transport: Transport) {
    let part = |side: &Side| {
        let (region, remote, endpoint) = (side.offer(8), side.unpack(), &side.endpoint);
        let receive = endpoint.start_recv(1, vec![0u8]);
        let watch = endpoint.start_wait_until(&region, 0, Until::Equal(1));
        let from_any = side.worker.start_recv(1, vec![0u8]);
        side.sync();
        match side.process.rank {
            0 => endpoint.close().unwrap(),
            _ => endpoint.closed().wait().unwrap(),
        }
        assert_error(receive.wait(), Closed, &[]);
        assert_error(watch.wait(), Closed, &[]);
        assert!(!from_any.is_done());
        assert_error(endpoint.check(), Closed, &["connect again"]);
        assert_error(endpoint.send(1, ""), Closed, &[]);
        assert_error(endpoint.send_active(1, &[], ""), Closed, &[]);
        assert_error(endpoint.probe(1), Closed, &[]);
        assert_error(endpoint.unpack(&region.key()), Closed, &[]);
        assert_error(remote.put(0, &[1u64]), Closed, &[]);
        assert_error(remote.get(0, &mut [1u64]), Closed, &[]);
        assert_error(remote.fetch_add(0, 1), Closed, &[]);
        assert_error(remote.flush(), Closed, &[]);
        assert_error(remote.fence(), Closed, &[]);
        endpoint.close().unwrap();
        side.sync();
        assert_eq!(region.load(0).unwrap(), 0);
    };
    Test::on(transport).pair(part, part);
}

fn both_sides_close_at_once_used_or_not(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let (worker, mut ids) = (process.context().worker().unwrap(), Vec::new());
        for round in 0..6 {
            let endpoint = match process.rank {
                0 => process.listen(&worker).accept().unwrap(),
                _ => process.connect(&worker),
            };
            if round % 2 == 1 {
                endpoint.send(1, "").unwrap();
            }
            process.barrier();
            endpoint.close().unwrap();
            assert!(!ids.contains(&endpoint.id()));
            ids.push(endpoint.id());
        }
        assert_error(worker.endpoint(ids[0]), Closed, &[]);
    });
}

fn a_close_tells_of_messages_that_were_not_taken(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            receiver.sync();
            receiver.endpoint.close().unwrap();
        },
        |sender| {
            let send = sender.endpoint.start_send(1, pattern(1, LONG));
            let close = sender.endpoint.start_close();
            assert!(!close.done_within(MOMENT));
            sender.sync();
            assert_error(close.wait(), Closed, &["without receiving 1 "]);
            assert_error(send.wait(), Closed, &[]);
        },
    );
}

fn an_abort_fails_what_is_pending(transport: Transport) {
    let part = |side: &Side| {
        let send = side.endpoint.start_send(1, pattern(1, LONG));
        let (receive, end) = (side.endpoint.start_recv(2, vec![7u8]), side.endpoint.closed());
        side.sync();
        let kind = [Cancelled, PeerLost][side.process.rank];
        if kind == Cancelled {
            side.endpoint.abort();
            assert!(send.is_done() && receive.is_done());
        }
        assert_error(end.wait(), kind, &[&side.endpoint.peer_addr().to_string()]);
        let (send, receive) = (send.wait().unwrap_err(), receive.wait().unwrap_err());
        assert_eq!((send.error.kind(), send.buffer.len()), (kind, LONG));
        assert_eq!((receive.error.kind(), receive.buffer), (kind, vec![7]));
    };
    Test::on(transport).pair(part, part);
}
