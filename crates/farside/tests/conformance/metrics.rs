//! What an operator can learn of a worker.

use farside::ErrorKind::TimedOut;
use farside::{Access, Tag, Transport, Until};

use crate::cases::{LONG, MIB, MOMENT};
use crate::on_every_transport;
use crate::support::{Test, assert_error, eventually};

on_every_transport!(
    what_is_served_and_what_waits_is_counted,
    each_unfinished_operation_says_what_it_waits_for
);

fn what_is_served_and_what_waits_is_counted(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            let builder = server.context.region_builder(Access::ALL).revocable(true);
            server.offer_region(builder.build(3 * MIB).unwrap());
            let _posted = server.worker.start_recv(9, vec![0u8]);
            server.endpoint.recv(2, &mut [0u8; 0]).unwrap();
            let metrics = server.worker.metrics().unwrap();
            let (counters, [endpoint]) = (metrics.counters, &metrics.endpoints[..]) else {
                panic!("{metrics:?}")
            };
            assert_eq!(
                (endpoint.id, endpoint.counters, endpoint.rails.len()),
                (server.endpoint.id(), counters, server.endpoint.paths().len())
            );
            assert_eq!((counters.messages_received, counters.atomics_served), (3, 1));
            // An adapter puts and gets by itself.
            if transport != Transport::Verbs {
                assert_eq!((counters.puts_served, counters.bytes_written), (2, 3 * MIB as u64 + 8));
                assert_eq!((counters.gets_served, counters.bytes_read), (1, 100));
            }
            assert_eq!((metrics.unfinished, metrics.posted_receives), (1, 1));
            assert_eq!((metrics.unexpected_messages, endpoint.unexpected_messages), (2, 2));
            assert!((1000..2000).contains(&metrics.unexpected_bytes), "{metrics:?}");
            assert_eq!(metrics.unexpected_limit, 64 * MIB);
            server.sync();

            eventually("the endpoint ends", || {
                server.worker.metrics().unwrap().endpoints.is_empty()
            });
            assert_eq!(server.worker.metrics().unwrap().counters.messages_received, 3);
        },
        |client| {
            let remote = client.unpack();
            remote.put(0, &vec![0u8; 3 * MIB]).unwrap();
            remote.put(0, &[1u64]).unwrap();
            remote.flush().unwrap();
            remote.get(0, &mut [0u8; 100]).unwrap();
            remote.fetch_add(0, 1).unwrap();
            let _long = client.endpoint.start_send(1, vec![0u8; LONG]);
            client.endpoint.send(1, &[0u8; 1000]).unwrap();
            client.endpoint.send(2, "").unwrap();
            let metrics = client.worker.metrics().unwrap();
            assert_eq!(
                (metrics.counters.credit_stalls, metrics.endpoints[0].sends_announced),
                (1, 1)
            );
            client.sync();
            client.endpoint.abort();
        },
    );
}

fn each_unfinished_operation_says_what_it_waits_for(transport: Transport) {
    Test::on(transport).pair(
        |idle| idle.sync(),
        |user| {
            let (worker, endpoint, peer) =
                (&user.worker, &user.endpoint, user.endpoint.peer_addr());
            let region = user.context.region(8, Access::ALL).unwrap();
            let send = endpoint.start_send(3, vec![0u8; LONG]);
            let receive = endpoint.start_recv(7, vec![0u8]);
            let _others = (
                worker.start_claim(Tag::ANY),
                worker.start_wait_until(&region, 0, Until::Equal(1)),
            );
            let unfinished = worker.unfinished().unwrap();
            let has = |id, words: &[&str]| {
                unfinished.iter().any(|it| {
                    it.endpoint == id && words.iter().all(|word| it.to_string().contains(word))
                })
            };
            let (sending, receiving) = (
                format!("a send of {LONG} bytes with tag 3 to {peer}"),
                format!("a receive of tag 7 from {peer}"),
            );
            assert!(
                has(Some(endpoint.id()), &[&sending, "the peer to receive it"]),
                "{unfinished:?}"
            );
            assert!(has(Some(endpoint.id()), &[&receiving, "a message"]), "{unfinished:?}");
            assert!(
                has(None, &["a claim of any tag"]) && has(None, &["wait_until"]),
                "{unfinished:?}"
            );
            assert_eq!(unfinished.len(), 4);
            assert_error(send.timeout(MOMENT).wait(), TimedOut, &[&sending]);
            assert_error(receive.timeout(MOMENT).wait(), TimedOut, &[&receiving]);
            user.sync();
        },
    );
}
