//! Listening, connecting, and the choice of a transport.

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc;

use farside::ErrorKind::{
    Authentication, InvalidInput, LimitExceeded, Rejected, TimedOut, Unreachable,
};
use farside::{Endpoint, Mode, Transport};

use crate::cases::{KIB, MOMENT};
use crate::on_every_transport;
use crate::support::{Test, assert_error, on_two_hosts, pattern};

on_every_transport!(
    both_address_families_work,
    a_listener_sees_the_connect_data_and_decides,
    a_caller_is_accepted_on_another_thread,
    a_wrong_secret_is_refused_and_the_listener_goes_on,
    a_worker_connects_to_itself,
);

fn greet<M: Mode>(endpoint: &Endpoint<M>) {
    let mut found = [0u8; 5];
    endpoint.send(1, "hello").unwrap();
    endpoint.recv(1, &mut found).unwrap();
    assert_eq!(&found, b"hello");
}

fn both_address_families_work(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let (worker, line) = (process.context().worker().unwrap(), process.peer(1 - process.rank));
        for ip in [process.ip(), process.ipv6()] {
            let endpoint = if process.rank == 0 {
                let listener = worker.listen(SocketAddr::new(ip, 0)).unwrap();
                line.tell_text(listener.local_addr());
                listener.accept().unwrap()
            } else {
                worker.connect(line.hear_text()).unwrap()
            };
            greet(&endpoint);
            assert_eq!((endpoint.transport(), endpoint.local_addr().ip()), (transport, ip));
            assert_eq!(endpoint.paths().is_empty(), transport != Transport::Verbs);
            line.tell_text(endpoint.local_addr());
            assert_eq!(line.hear_text(), endpoint.peer_addr().to_string());
        }
    });
}

fn a_listener_sees_the_connect_data_and_decides(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 0 {
            let listener = process.listen(&worker);
            let first = listener.incoming().unwrap();
            assert_eq!(first.data(), b"version 1");
            first.reject("too old\x1b[2J");
            drop(listener.start_incoming().wait().unwrap());
            let last = listener.incoming().unwrap();
            let address = last.peer_addr();
            assert_eq!(last.data(), pattern(1, 4 * KIB));
            let endpoint = worker.accept(last).unwrap();
            assert_eq!(endpoint.peer_addr(), address);
            greet(&endpoint);
        } else {
            let address = process.peer(0).hear_text();
            let connect = |data: &[u8]| worker.connect_with(&address, data);
            assert_error(connect(b"version 1"), Rejected, &[&address, r"too old\u{1b}"]);
            assert_error(connect(b""), Rejected, &[&address]);
            assert_error(connect(&pattern(1, 4 * KIB + 1)), LimitExceeded, &["4096", "4097"]);
            greet(&connect(&pattern(1, 4 * KIB)).unwrap());
        }
    });
}

fn a_caller_is_accepted_on_another_thread(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        if process.rank == 0 {
            let (listener, (callers, queue)) = (process.listen(&worker), mpsc::channel());
            let other = std::thread::spawn(move || {
                let endpoint = context.worker().unwrap().accept(queue.recv().unwrap()).unwrap();
                greet(&endpoint);
                endpoint.id()
            });
            // An accept that is given up loses nobody.
            assert_error(listener.start_accept().timeout(MOMENT).wait(), TimedOut, &[]);
            let given_up = listener.start_accept();
            process.barrier();
            while !given_up.done_within(MOMENT) {}
            drop(given_up);
            callers.send(listener.incoming().unwrap()).unwrap();
            let own = listener.accept().unwrap();
            greet(&own);
            assert_ne!(own.id(), other.join().unwrap());
        } else {
            let address = process.peer(0).hear_text();
            process.barrier();
            (0..2).for_each(|_| greet(&worker.connect(&address).unwrap()));
        }
    });
}

fn a_wrong_secret_is_refused_and_the_listener_goes_on(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 0 {
            let incoming = process.listen(&worker).incoming().unwrap();
            assert_eq!(incoming.data(), b"friend");
            return greet(&worker.accept(incoming).unwrap());
        }
        let address = process.peer(0).hear_text();
        let connect =
            |setting| process.context_with(&[setting]).worker().unwrap().connect(&address);
        assert_error(connect(("secret", "a guess")), Authentication, &["FARSIDE_SECRET"]);
        assert_error(connect(("auth", "off")), Authentication, &["FARSIDE_AUTH"]);
        greet(&worker.connect_with(&address, b"friend").unwrap());
    });
}

fn a_worker_connects_to_itself(transport: Transport) {
    Test::on(transport).run(1, |process| {
        let worker = process.context().worker().unwrap();
        let listener = process.listen(&worker);
        let connecting = worker.start_connect(listener.local_addr(), &[]);
        let (near, far) = (listener.accept().unwrap(), connecting.wait().unwrap());
        let receive = far.start_recv(1, vec![0u8; 2048 * KIB]);
        near.send(1, &pattern(1, 2048 * KIB)).unwrap();
        assert!(receive.wait().unwrap().buffer == pattern(1, 2048 * KIB));
    });
}

#[test]
fn an_unreachable_address_is_named() {
    Test::on(Transport::Tcp).set("connect_timeout", "300ms").run(1, |process| {
        let worker = process.context().worker().unwrap();
        let silent = TcpListener::bind((process.ip(), 0)).unwrap();
        let address = silent.local_addr().unwrap().to_string();
        assert_error(worker.connect(&address), TimedOut, &[&address, "FARSIDE_CONNECT_TIMEOUT"]);
        assert_error(worker.listen(&address), farside::ErrorKind::System, &["another port"]);

        // A connection's own port stays taken, and nobody listens on it.
        let holder = std::net::TcpStream::connect(&address).unwrap();
        let closed = holder.local_addr().unwrap().to_string();
        assert_error(worker.connect(&closed), Unreachable, &[&closed, "refused"]);
        for malformed in ["", "127.0.0.1:port", "127.0.0.1:65536", "[::1"] {
            assert_error(worker.connect(malformed), InvalidInput, &[]);
        }
    });
}

/// Connects a pair that allows these transports, and shows the client's outcome to `check`.
fn choose(server: &str, client: &str, check: impl Fn(farside::Result<Endpoint>)) {
    Test::on(Transport::Tcp).run(2, |process| {
        let allowed = [server, client][process.rank];
        let worker = process.context_with(&[("transports", allowed)]).worker().unwrap();
        if process.rank == 0 {
            let listener = process.listen(&worker);
            listener.start_accept().on_complete(|endpoint| greet(&endpoint.unwrap()));
            while !process.folder().join("checked").exists() {
                worker.wait(MOMENT).unwrap();
            }
        } else {
            check(worker.connect(process.peer(0).hear_text()).inspect(greet));
            std::fs::write(process.folder().join("checked"), "").unwrap();
        }
    });
}

#[test]
fn the_best_transport_that_both_allow_is_chosen() {
    choose("", "", |endpoint| assert_eq!(endpoint.unwrap().transport(), Transport::Shm));
    choose("tcp", "", |endpoint| {
        let endpoint = endpoint.unwrap();
        let passed_over: Vec<_> = endpoint.passed_over().iter().map(|p| p.transport).collect();
        assert_eq!(passed_over, [Transport::Shm, Transport::Verbs]);
        assert!(endpoint.passed_over()[0].reason.contains("the peer's FARSIDE_TRANSPORTS"));
    });
    choose("tcp", "shm", |endpoint| assert_error(endpoint, Unreachable, &["shm: ", "tcp: "]));
}

#[test]
#[ignore = "needs an RDMA device: run it with tools/lab-test"]
fn verbs_comes_after_shm_and_before_tcp() {
    let best = if on_two_hosts() { Transport::Verbs } else { Transport::Shm };
    choose("", "", |endpoint| assert_eq!(endpoint.unwrap().transport(), best));
    choose("verbs,tcp", "", |endpoint| assert_eq!(endpoint.unwrap().transport(), Transport::Verbs));
}
