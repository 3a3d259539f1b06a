//! RDMA-CM, on the lab's Soft-RoCE devices and with the lab's addresses.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use farside_verbs::cm::*;
use farside_verbs::*;

use crate::link::*;

fn listen(address: &str) -> Listener {
    Listener::bind(address.parse().unwrap()).unwrap()
}

fn resolve(address: SocketAddr) -> Connection {
    Connection::resolve(address, &Options::default()).unwrap()
}

fn numbers() -> HandshakeNumbers {
    HandshakeNumbers::new(&first_device(), Reservation::Try).unwrap()
}

#[track_caller]
fn expect(connection: &mut Connection, event: Event) {
    assert_eq!(connection.wait(PATIENCE).unwrap(), Some(event));
}

#[test]
#[ignore = "needs the lab"]
fn a_connection_connects_its_own_queue_pairs_and_flushes_them_at_the_end() {
    for (address, device) in [("203.0.113.1:0", "rxe0"), ("[2001:db8:1::1]:0", "rxe1")] {
        let mut listener = listen(address);
        let address = listener.local_address();
        let server = std::thread::spawn(move || {
            let request = listener.wait(PATIENCE).unwrap();
            assert_eq!(request.private_data(), pattern(MAX_CONNECT_DATA));
            let side = Side::new(&Context::open(&request.route().device).unwrap());
            let memory = side.domain.expose(4, Access::REMOTE_READ).unwrap();
            memory.write(0, b"read").unwrap();
            let RemoteAddress { address, key } = memory.remote_address();
            side.pair.post_receive(1, side.empty(8)).unwrap();
            side.pair.post_receive(2, side.empty(8)).unwrap();
            let data = [&address.to_le_bytes()[..], &key.to_le_bytes()].concat();
            let mut connection = request.accept(&side.pair, &data).unwrap();
            assert_eq!(side.next_success().bytes(), b"hello");
            expect(&mut connection, Event::Disconnected);
            assert_eq!(side.next().status(), Status::FLUSHED);
        });

        let mut connection = resolve(address);
        let route = connection.route().unwrap();
        assert_eq!((&*route.device, route.port, route.peer), (device, 1, address));
        assert_eq!((route.local_gid.ip(), route.pkey), (address.ip(), 0xffff));
        let side = Side::new(&Context::open(device).unwrap());
        connection.connect(&side.pair, &pattern(MAX_CONNECT_DATA)).unwrap();
        let data = connection.private_data();
        let remote = RemoteAddress {
            address: u64::from_le_bytes(data[..8].try_into().unwrap()),
            key: u32::from_le_bytes(data[8..12].try_into().unwrap()),
        };
        assert_eq!(side.run(Work::read(side.empty(4), remote)).bytes(), b"read");
        side.run(Work::send(side.filled(b"hello")));
        connection.disconnect().unwrap();
        expect(&mut connection, Event::Disconnected);
        server.join().unwrap();
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_handshake_alone_gives_the_path_for_other_queue_pairs() {
    let mut listener = listen("0.0.0.0:0");
    let numbers = numbers();
    let mut options = Options::default();
    options.source = "203.0.113.1".parse().ok();
    options.traffic_class = Some(104);
    options.ack_timeout = Some(15);
    let address = ([203, 0, 113, 1], listener.local_address().port()).into();
    let mut client = Connection::start(address, &options).unwrap();
    expect(&mut client, Event::Resolved);
    assert_error(client.path().unwrap_err(), ErrorKind::InvalidInput, &["once it accepts"]);
    client.start_connect(numbers.take().unwrap(), b"").unwrap();
    let request = listener.wait(PATIENCE).unwrap();
    let mut server =
        request.start_accept(numbers.take().unwrap(), &pattern(MAX_ACCEPT_DATA)).unwrap();
    expect(&mut client, Event::Established);
    expect(&mut server, Event::Established);
    assert_eq!(client.private_data(), pattern(MAX_ACCEPT_DATA));

    let (out, back) = (client.path().unwrap(), server.path().unwrap());
    assert_eq!((out.traffic_class, back.traffic_class, out.ack_timeout), (104, 104, 15));
    assert!(out.initiator_depth > 0 && out.initiator_depth <= back.responder_depth);
    assert!(back.initiator_depth > 0 && back.initiator_depth <= out.responder_depth);
    let (a, b) = (Side::new(&first_device()), Side::new(&first_device()));
    a.pair.connect(&out, 1, b.pair.number(), 2).unwrap();
    b.pair.connect(&back, 2, a.pair.number(), 1).unwrap();
    let memory = a.domain.expose(8, Access::REMOTE_ATOMIC).unwrap();
    assert_eq!(b.run(Work::fetch_add(b.empty(8), memory.remote_address(), 1)).fetched(), Some(0));

    drop(server);
    expect(&mut client, Event::Disconnected);
}

#[test]
#[ignore = "needs the lab"]
fn soft_roce_cannot_reserve_so_yes_fails_and_try_falls_back() {
    let refused = HandshakeNumbers::new(&first_device(), Reservation::Yes).unwrap_err();
    assert_error(refused, ErrorKind::Unsupported, &["rxe0 cannot reserve", "\"try\""]);
    let numbers = numbers();
    assert!(!numbers.reserves());
    let (first, second) = (numbers.take().unwrap(), numbers.take().unwrap());
    assert_ne!(first.get(), second.get());
}

#[test]
#[ignore = "needs the lab"]
fn a_thousand_failed_connects_each_say_why_and_leave_nothing_behind() {
    let numbers = numbers();
    let unused = listen("203.0.113.1:0").local_address();
    let mut listener = listen("203.0.113.1:0");
    let before = Resources::now();
    for round in 0..1000 {
        let mut client = resolve(if round % 2 == 0 { unused } else { listener.local_address() });
        client.start_connect(numbers.take().unwrap(), b"").unwrap();
        match round % 4 {
            1 => listener.wait(PATIENCE).unwrap().reject(b"full").unwrap(),
            3 => drop(listener.wait(PATIENCE).unwrap()),
            _ => {}
        }
        let error = client.wait(PATIENCE).unwrap_err();
        match round % 2 {
            0 => assert_error(error, ErrorKind::Refused, &["nothing listens"]),
            _ => assert_error(error, ErrorKind::Rejected, &["rejected"]),
        }
        assert_eq!(client.private_data().starts_with(b"full"), round % 4 == 1);
    }
    assert_eq!(Resources::now(), before);
}

#[test]
#[ignore = "needs the lab"]
fn an_unanswered_request_ends_at_the_connect_timeout() {
    let listener = listen("203.0.113.1:0");
    let mut options = Options::default();
    options.connect_timeout = Duration::from_millis(200);
    let mut client = Connection::resolve(listener.local_address(), &options).unwrap();
    let start = Instant::now();
    let error = client.connect(numbers().take().unwrap(), b"").unwrap_err();
    assert!((options.connect_timeout..PATIENCE).contains(&start.elapsed()));
    assert_error(error, ErrorKind::TimedOut, &["no answer"]);
    assert_error(client.poll().unwrap_err(), ErrorKind::TimedOut, &["no answer"]);
}

#[test]
#[ignore = "needs the lab"]
fn wrong_addresses_and_arguments_are_explained() {
    let attempt = |source: &str, peer: &str| {
        let mut options = Options::default();
        options.source = source.parse().ok();
        options.resolve_timeout = Duration::from_millis(300);
        Connection::resolve(peer.parse().unwrap(), &options).unwrap_err()
    };
    assert_error(attempt("", "127.0.0.1:7"), ErrorKind::Unreachable, &["no RDMA device"]);
    assert_error(
        attempt("203.0.113.77", "203.0.113.1:7"),
        ErrorKind::Unreachable,
        &["from 203.0.113.77", "source"],
    );
    assert_error(attempt("2001:db8::1", "203.0.113.1:7"), ErrorKind::InvalidInput, &["family"]);
    let error = Listener::bind("203.0.113.77:0".parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("an interface that has an RDMA device"), "{error}");

    let listener = listen("198.51.100.1:0");
    let error = Listener::bind(listener.local_address()).unwrap_err();
    assert_eq!(error.errno(), Some(libc::EADDRINUSE));
    let mut client = resolve(listener.local_address());
    let numbers = numbers();
    let error = client.start_connect(numbers.take().unwrap(), &[0; 57]).unwrap_err();
    assert_error(error, ErrorKind::InvalidInput, &["57", "56"]);
    let error = client.start_connect(numbers.take().unwrap(), b"").unwrap_err();
    assert_error(error, ErrorKind::InvalidInput, &["through rxe1", "on rxe0"]);
}

/// Preloaded, the stand-in's libmlx5 reserves numbers on rxe1.
#[test]
#[ignore = "needs the lab"]
fn the_kernels_handshake_carries_a_reserved_number() {
    if rerun_with("LD_PRELOAD=$(../../tools/stand-in/run --folder)/libmlx5.so.1") {
        return;
    }
    let numbers = HandshakeNumbers::new(&Context::open("rxe1").unwrap(), Reservation::Yes).unwrap();
    let mut listener = listen("198.51.100.1:0");
    let mut client = resolve(listener.local_address());
    client.start_connect(numbers.take().unwrap(), b"").unwrap();
    let request = listener.wait(PATIENCE).unwrap();
    let mut server = request.start_accept(numbers.take().unwrap(), b"").unwrap();
    expect(&mut client, Event::Established);
    expect(&mut server, Event::Established);
    assert!(!shell("rdma resource show qp").contains("type UD"));
    client.disconnect().unwrap();
    expect(&mut server, Event::Disconnected);
}
