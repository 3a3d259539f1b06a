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
    Test::on(transport).pair(
        |survivor| {
            exercise(&survivor.context, &survivor.endpoint);
            survivor.hear();
            survivor.kill();
            let start = Instant::now();
            assert_error(survivor.endpoint.closed().wait(), ErrorKind::PeerLost, &["hung up"]);
            assert_within(Duration::from_secs(2), start);
        },
        |parent| {
            exercise(&parent.context, &parent.endpoint);
            // Both children last until the test's folder has gone, or for half a minute.
            let script = r#"for _ in $(seq 150); do [ -d "$0" ] && sleep 0.2; done"#;
            let folder = parent.process.folder();
            let _command = Command::new("sh").args(["-c", script]).arg(folder).spawn();
            let _child = Fork::running(|| {
                for _ in (0..150).take_while(|_| folder.exists()) {
                    std::thread::sleep(Duration::from_millis(200));
                }
            });
            parent.sync();
        },
    );
}
