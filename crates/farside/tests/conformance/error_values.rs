//! What an error gives as values, beside its text.

use std::time::Duration;

use farside::{Access, ErrorKind, Transport};

use crate::on_every_transport;
use crate::support::Test;

on_every_transport!(an_error_about_a_peer_gives_its_address);

fn an_error_about_a_peer_gives_its_address(transport: Transport) {
    Test::on(transport).pair(
        |server| {
            server.sync();
            server.endpoint.close().unwrap();
        },
        |client| {
            let endpoint = &client.endpoint;
            let late = endpoint.start_recv(0, vec![0u8]).timeout(Duration::from_millis(1));
            let late = late.wait().unwrap_err().error;
            let own = client.context.region(8, Access::READ).unwrap();
            let stale = endpoint.unpack(&own.key()).unwrap_err();
            client.sync();
            let closed = endpoint.recv(0, &mut [0u8]).unwrap_err();
            let kinds = [ErrorKind::TimedOut, ErrorKind::StaleKey, ErrorKind::Closed];
            for (error, kind) in [late, stale, closed].into_iter().zip(kinds) {
                assert_eq!((error.kind(), error.peer()), (kind, Some(endpoint.peer_addr())));
            }
            assert_eq!(own.load(8).unwrap_err().peer(), None);
        },
    );
}

#[test]
fn a_failed_system_call_gives_its_number() {
    Test::on(Transport::Tcp).run(1, |process| {
        let number = |errno: rustix::io::Errno| Some(errno.raw_os_error());
        let worker = process.context().worker().unwrap();
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let error = worker.listen(taken.local_addr().unwrap()).unwrap_err();
        assert_eq!(error.raw_os_error(), number(rustix::io::Errno::ADDRINUSE));

        // The calling end of a connection holds a port at which nothing listens.
        let caller = std::net::TcpStream::connect(taken.local_addr().unwrap()).unwrap();
        let error = worker.connect(caller.local_addr().unwrap()).unwrap_err();
        assert_eq!(error.raw_os_error(), number(rustix::io::Errno::CONNREFUSED));
        assert_eq!((error.peer(), error.rank()), (caller.local_addr().ok(), None));
    });
}
