//! A process with live endpoints forks, or spawns a command.

use std::process::Command;
use std::time::{Duration, Instant};

use farside::{Access, ErrorKind, Transport};

use crate::on_every_transport;
use crate::routine::{assert_within, exercise, meet, receive_key};
use crate::sandbox::Fork;
use crate::support::{Test, assert_error};

on_every_transport!(
    inherited_handles_give_errors_and_harm_nothing,
    children_keep_no_dead_parent_connected,
);

fn inherited_handles_give_errors_and_harm_nothing(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let context = process.context();
        let (endpoint, region) = (meet(process, &context), context.region(8, Access::ALL).unwrap());
        endpoint.send(0, &region.key().to_bytes()).unwrap();
        let (remote, receiving) =
            (receive_key(&endpoint).unwrap(), endpoint.start_recv(9, vec![0u8]));
        let mut handles = Some((context, endpoint, region, remote, receiving));
        Fork::running(|| {
            let (context, endpoint, region, remote, receiving) = handles.take().unwrap();
            let (forked, words) = (ErrorKind::Forked, ["new Context"]);
            assert_error(context.worker(), forked, &words);
            assert_error(context.buf(8), forked, &words);
            assert_error(region.write(0, &[7u64]), forked, &words);
            assert_error(remote.put(0, &[7u64]), forked, &words);
            assert_error(remote.fetch_add(0, 7), forked, &words);
            assert_error(endpoint.send(9, "c"), forked, &words);
            assert_error(endpoint.close(), forked, &words);
            assert_error(receiving.wait(), forked, &words);
            endpoint.abort();
            process.context().worker().unwrap();
        })
        .join();
        assert!(Command::new("true").status().unwrap().success());
        process.barrier();
        let (context, endpoint, region, remote, receiving) = handles.unwrap();
        endpoint.send(9, "p").unwrap();
        assert_eq!(receiving.wait().unwrap().buffer, b"p");
        assert_eq!((region.load(0).unwrap(), remote.fetch_add(0, 0).unwrap()), (0, 0));
        exercise(&context, &endpoint);
    });
}

fn children_keep_no_dead_parent_connected(transport: Transport) {
    const LONG_ENOUGH: Duration = Duration::from_secs(15);
    Test::on(transport).run(2, |process| {
        let (context, other) = (process.context(), process.peer(1 - process.rank));
        let endpoint = meet(process, &context);
        exercise(&context, &endpoint);
        if process.rank == 0 {
            other.hear();
            other.kill();
            let start = Instant::now();
            assert_error(endpoint.closed().wait(), ErrorKind::PeerLost, &["hung up"]);
            assert_within(Duration::from_secs(2), start);
        } else {
            let _command = Command::new("sleep").arg(LONG_ENOUGH.as_secs().to_string()).spawn();
            let _child = Fork::running(|| std::thread::sleep(LONG_ENOUGH));
            other.sync();
        }
    });
}
