//! Connects in crowds, given up, suspended, and short of ports.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use farside::{Endpoint, ErrorKind, Request, Shared, Team, Transport, Worker};
use rustix::process::{Resource, getrlimit};

use crate::gauges::{Holdings, status};
use crate::on_every_transport;
use crate::sandbox::{isolate_network, limit};
use crate::support::{PATIENCE, Test, assert_error, in_lab};

on_every_transport!(crowds_that_call_each_other_all_connect_on_few_threads);

/// Two pools of 16 for RDMA routes, and one thread for the secret file.
const MOST_POOLED: usize = 33;

fn allow_all_descriptors() {
    limit(Resource::Nofile, getrlimit(Resource::Nofile).maximum.unwrap());
}

/// Each process calls the other and itself, far more often than its pools have threads.
fn crowds_that_call_each_other_all_connect_on_few_threads(transport: Transport) {
    let each = if in_lab() { 20 } else { 200 };
    // Where there is no device, verbs is still negotiated, and then passed over.
    let transports = if transport == Transport::Tcp { "verbs,tcp" } else { transport.name() };
    let test = Test::on(transport).set("transports", transports).set("connect_timeout", "100s");
    test.limit(Duration::from_secs(120)).run(2, |process| {
        allow_all_descriptors();
        let worker = process.context().worker().unwrap();
        let (before, listener) = (status("self", "Threads"), process.listen(&worker));
        let places =
            [process.peer(1 - process.rank).hear_text(), listener.local_addr().to_string()];
        let calls: Vec<_> =
            (0..2 * each).map(|n| worker.start_connect(&places[n % 2], &[])).collect();
        let accept = |_| {
            let threads = status("self", "Threads");
            assert!(threads <= before + MOST_POOLED, "{threads} threads");
            listener.accept().unwrap()
        };
        let accepted: Vec<_> = (0..2 * each).map(accept).collect();
        let called: Vec<_> = calls.into_iter().map(|call| call.wait().unwrap()).collect();
        process.barrier();
        accepted.iter().chain(&called).for_each(Endpoint::abort);
    });
}

#[test]
fn waiting_connects_take_no_thread_and_end_with_their_requests() {
    Test::on(Transport::Tcp).set("connect_timeout", "60s").run(1, |process| {
        allow_all_descriptors();
        let worker = process.context().worker().unwrap();
        let silent = TcpListener::bind((process.ip(), 0)).unwrap();
        let (before, threads) = (Holdings::now(), status("self", "Threads"));
        let call = |_| (worker.start_connect(silent.local_addr().unwrap(), &[]), answer(&silent));
        let calls: Vec<_> = (0..400).map(call).collect();
        assert_eq!(status("self", "Threads"), threads);
        for (number, (request, stream)) in calls.into_iter().enumerate() {
            give_up(request, number);
            await_hang_up(stream);
        }
        before.await_again();
    });
}

#[test]
fn giving_up_a_connect_interrupts_its_search_for_a_route() {
    let test = Test::on(Transport::Verbs).set("auth", "off").set("connect_timeout", "60s");
    test.run(1, |process| {
        let worker = process.context().worker().unwrap();
        let server = TcpListener::bind((process.ip(), 0)).unwrap();
        let call = |number| {
            let request = worker.start_connect(server.local_addr().unwrap(), &[]);
            let mut stream = answer(&server);
            // A server that says back what it hears agrees on everything, up to the negotiation.
            let mut hello = [0; 53];
            stream.read_exact(&mut hello).and_then(|()| stream.write_all(&hello)).unwrap();
            let parameters = read_message(&mut stream);
            stream.write_all(&parameters).unwrap();
            // The first 16 get a thread, and say so. The others are queued.
            if number < 16 {
                read_message(&mut stream);
            }
            (request, stream)
        };
        let threads = status("self", "Threads");
        let calls: Vec<_> = (0..24).map(call).collect();
        assert_eq!(status("self", "Threads"), threads + 16);
        for (number, (request, stream)) in calls.into_iter().enumerate().rev() {
            give_up(request, number);
            await_hang_up(stream.try_clone().unwrap());
            // While this end stays open, nothing but the cancellation can end the job.
            std::mem::forget(stream);
        }
        crate::support::eventually("the threads end", || status("self", "Threads") <= threads);
    });
}

fn answer(listener: &TcpListener) -> TcpStream {
    let (stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// With its length.
fn read_message(stream: &mut TcpStream) -> Vec<u8> {
    let mut len = [0; 2];
    stream.read_exact(&mut len).unwrap();
    let mut message = vec![0; u16::from_le_bytes(len).into()];
    stream.read_exact(&mut message).unwrap();
    [&len[..], &message].concat()
}

/// In one of the three ways.
fn give_up(request: Request<Endpoint>, way: usize) {
    match way % 3 {
        0 => drop(request),
        1 => {
            request.cancel();
            assert_error(request.wait(), ErrorKind::Cancelled, &[]);
        }
        _ => assert_error(request.timeout(Duration::ZERO).wait(), ErrorKind::TimedOut, &[]),
    }
}

fn await_hang_up(mut stream: TcpStream) {
    if let Err(cause) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(cause.kind(), std::io::ErrorKind::ConnectionReset, "the socket stayed open");
    }
}

#[test]
fn a_listener_that_is_dropped_frees_its_port_at_once() {
    Test::on(Transport::Tcp).run(1, |process| {
        let worker = process.context().worker().unwrap();
        let mut address = SocketAddr::new(process.ip(), 0);
        for _ in 0..300 {
            let listener = worker.listen(address).unwrap();
            address = listener.local_addr();
            drop(TcpStream::connect(address).unwrap());
        }
    });
}

#[test]
fn a_waker_can_connect_although_it_runs_on_the_thread_of_the_handshakes() {
    struct Caller(Worker<Shared>, SocketAddr);

    impl Wake for Caller {
        fn wake(self: Arc<Self>) {
            let thread = std::thread::current();
            self.0.connect(self.1).unwrap().send(1, thread.name().unwrap()).unwrap();
        }
    }

    Test::on(Transport::Tcp).run(1, |process| {
        let server = process.context().worker().unwrap();
        let (listener, client) =
            (process.listen(&server), process.context().shared_worker().unwrap());
        let waker = Waker::from(Arc::new(Caller(client.clone(), listener.local_addr())));
        // Nobody polls the client from now on, so its service thread is the one to notice the hang-up.
        let silent = TcpListener::bind((process.ip(), 0)).unwrap();
        let mut request = pin!(client.start_connect(silent.local_addr().unwrap(), &[]));
        assert!(request.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(answer(&silent));
        let mut name = [0u8; 15];
        listener.start_accept().timeout(PATIENCE).wait().unwrap().recv(1, &mut name).unwrap();
        assert_eq!(&name, b"farside-service");
    });
}

#[test]
fn time_spent_stopped_does_not_count_against_the_connect_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    Test::on(Transport::Tcp).set("connect_timeout", "2s").run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 0 {
            let incoming = process.listen(&worker).incoming().unwrap();
            process.peer(1).stop();
            std::thread::sleep(TIMEOUT);
            process.peer(1).resume();
            // The caller wakes with nothing to read, and looks at its clock.
            std::thread::sleep(TIMEOUT / 10);
            worker.accept(incoming).unwrap().send(1, "late").unwrap();
        } else {
            assert_eq!(process.connect(&worker).recv(1, &mut [0u8; 4]).unwrap().len, 4);
        }
    });
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn running_out_of_ephemeral_ports_names_the_ports() {
    isolate_network();
    let rank = Test::on(Transport::Tcp).set("rank", "1").set("size", "2").set("job", "ports");
    rank.set("root", "127.0.0.1:7001").set("connect_timeout", "300ms").run(1, |process| {
        let worker = process.context().worker().unwrap();
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "61000 61001").unwrap();
        let listener = worker.listen("127.0.0.1:7000").unwrap();
        let holders = [61000, 61001].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap());
        let words = ["ephemeral ports, 61000 to 61001,", "net.ipv4.ip_local_port_range"];
        assert_error(worker.connect(listener.local_addr()), ErrorKind::LimitExceeded, &words);
        assert_error(worker.listen("127.0.0.1:0"), ErrorKind::LimitExceeded, &words);
        assert_error(Team::from_env(), ErrorKind::TimedOut, &words);
        drop(holders);

        // The kernel gives the same error where there is no address to send from.
        std::fs::write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", "1").unwrap();
        assert_error(worker.connect("[::1]:7000"), ErrorKind::Unreachable, &["the routes"]);
    });
}
