//! What Soft-RoCE cannot show, on the devices of `tools/stand-in`.

mod controls;

use farside_verbs::cm::{HandshakeNumbers, Reservation};
use farside_verbs::raw::{Piece, SendChain, SendFlags, WorkCompletion};
use farside_verbs::*;

use crate::control;
use crate::link::*;
use crate::windows::*;

fn open(name: &str) -> Context {
    Context::open(name).unwrap()
}

fn linked_on(name: &str) -> (Side, Side) {
    let (a, b) = (Side::new(&open(name)), Side::new(&open(name)));
    join(&a.pair, &b.pair);
    (a, b)
}

/// Posts `count` writes of no bytes in one chain.
fn post_empty_writes(
    pair: &QueuePair,
    count: usize,
    flags: SendFlags,
) -> Result<(), raw::PostError> {
    let mut chain = SendChain::with_capacity(count);
    for id in 0..count as u64 {
        chain.write(id, Piece::default(), RemoteAddress { address: 0, key: 0 }, flags);
    }
    // SAFETY: the requests name no memory, and these tests post no buffer beside them.
    unsafe { pair.post_raw(&mut chain) }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn send_slots_are_freed_only_by_polling() {
    let (a, _b) = linked_on("roce0");
    post_empty_writes(&a.pair, 61, SendFlags::empty()).unwrap();
    let full = post_empty_writes(&a.pair, 5, SendFlags::SIGNALED).unwrap_err();
    assert_eq!(full.posted, 3);
    assert_error(full, ErrorKind::QueueFull, &["queue is full"]);
    assert_eq!(a.completions.poll_raw(&mut [WorkCompletion::default()]).unwrap(), 1);
    assert_eq!(post_empty_writes(&a.pair, 64, SendFlags::empty()).unwrap_err().posted, 62);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn an_overrun_is_reported_by_polling_and_by_an_event() {
    let context = open("roce0");
    let (domain, completions) =
        (context.protection_domain().unwrap(), context.completion_queue(2).unwrap());
    let pair = domain.queue_pair(&completions).build().unwrap();
    pair.connect(&path(&pair, &pair), 0, pair.number(), 0).unwrap();
    post_empty_writes(&pair, 3, SendFlags::SIGNALED).unwrap();
    assert_error(completions.poll().unwrap_err(), ErrorKind::System, &["overrun its 2 entries"]);
    let event = context.next_event().unwrap().unwrap();
    assert_eq!(
        (event.kind, event.cq_id),
        (EventKind::COMPLETION_QUEUE_ERROR, Some(completions.id()))
    );
}

#[test]
#[ignore = "needs tools/stand-in"]
fn small_limits_are_found_and_kept() {
    let (a, b) = linked_on("small0");
    assert_eq!(a.pair.capacities().inline, 48);
    let too_long = a.pair.post(Work::send(a.empty((64 << 10) + 1))).unwrap_err();
    assert_error(too_long, ErrorKind::LimitExceeded, &["65537", "65536"]);
    let too_large = b.domain.buffer(65 << 20).unwrap_err();
    assert_error(too_large, ErrorKind::LimitExceeded, &["65 MiB", "64 MiB"]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn roce_v2_is_chosen_though_v1_comes_first_and_the_table_has_holes() {
    let context = open("roce0");
    let slots: Vec<_> = context.gids(1).unwrap().iter().map(|e| e.index).collect();
    assert_eq!(slots, [0, 1, 4, 5, 6, 7]);
    assert_eq!(context.best_gid(1, None).unwrap().to_string(), "5 (192.0.2.11, RoCE v2)");
    let peer = Gid::from("2001:db8::99".parse::<std::net::IpAddr>().unwrap());
    assert_eq!(context.best_gid(1, Some(peer)).unwrap().index, 7);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn infiniband_connects_by_lid_and_explains_its_idle_ports() {
    let (first, second) = (open("infiniband0"), open("second_port0"));
    assert_error(first.address(2, None).unwrap_err(), ErrorKind::Unavailable, &["subnet manager"]);
    assert_error(second.address(1, None).unwrap_err(), ErrorKind::Unavailable, &["cable"]);
    assert_eq!(first.pkey_index(1, 0x42).unwrap(), 3, "full membership is preferred");

    let (here, there) = (first.address(1, None).unwrap(), second.address(2, None).unwrap());
    let (out, back) =
        (Path::between(&here, &there).unwrap(), Path::between(&there, &here).unwrap());
    assert_eq!((out.global, out.remote_lid, back.port), (false, 0x103, 2));
    let (a, b) = (Side::new(&first), Side::new(&second));
    a.pair.connect(&out, 1, b.pair.number(), 2).unwrap();
    b.pair.connect(&back, 2, a.pair.number(), 1).unwrap();
    b.pair.post_receive(0, b.empty(3)).unwrap();
    a.run(Work::send(a.filled(b"lid")));
    assert_eq!(b.next_success().bytes(), b"lid");

    let mixed = Path::between(&here, &open("roce0").address(1, None).unwrap());
    assert_error(mixed.unwrap_err(), ErrorKind::Unreachable, &["InfiniBand", "Ethernet"]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn without_atomics_they_are_refused_and_the_rest_works() {
    let (a, b) = linked_on("no_atomics0");
    assert_error(
        b.domain.expose(8, Access::REMOTE_ATOMIC).unwrap_err(),
        ErrorKind::Unsupported,
        &["no atomic"],
    );
    let memory = b.domain.expose(8, Access::REMOTE_READ).unwrap();
    let refused = a.pair.post(Work::fetch_add(a.empty(8), memory.remote_address(), 1));
    assert_error(refused.unwrap_err(), ErrorKind::Unsupported, &["no atomic"]);
    a.run(Work::read(a.empty(8), memory.remote_address()));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_write_overtakes_a_read_unless_it_is_fenced() {
    for (fenced, expected) in [(false, b"new"), (true, b"old")] {
        let (a, b) = linked_on("late0");
        let memory = b.domain.expose(3, Access::all()).unwrap();
        memory.write(0, b"old").unwrap();
        let write = Work::write(a.filled(b"new"), memory.remote_address());
        let write = if fenced { write.fence() } else { write };
        a.pair.post_chain([Work::read(a.empty(3), memory.remote_address()), write]).unwrap();
        assert_eq!(a.next_success().bytes(), expected);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn numbers_are_reserved_where_the_device_can_and_given_back() {
    let reserves = |name, policy| HandshakeNumbers::new(&open(name), policy).map(|n| n.reserves());
    assert!(reserves("roce0", Reservation::Try).unwrap());
    assert!(!reserves("roce0", Reservation::No).unwrap());
    assert!(!reserves("small0", Reservation::Try).unwrap());
    assert_error(
        reserves("small0", Reservation::Yes).unwrap_err(),
        ErrorKind::Unsupported,
        &["small0 cannot reserve"],
    );
    // The stand-in has 64 numbers.
    let numbers = HandshakeNumbers::new(&open("roce0"), Reservation::Yes).unwrap();
    for _ in 0..100 {
        let (first, second) = (numbers.take().unwrap(), numbers.take().unwrap());
        assert!(first.get() >= 0xf0_0000 && first.get() != second.get());
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn unknown_codes_keep_their_numbers_and_the_device_stays_usable() {
    let (a, b) = linked_on("future0");
    let context = a.domain.context();
    let port = context.port(1).unwrap();
    assert_eq!(context.device().node_type().to_string(), "unknown (42)");
    assert_eq!(port.link_layer.to_string(), "unknown (9)");
    assert_eq!((port.width_code, port.speed_code, port.rate_gbps()), (64, 3, None));
    assert_eq!(context.next_event().unwrap().unwrap().to_string(), "unknown (77)");

    let memory = b.domain.expose(1, Access::REMOTE_READ).unwrap();
    a.run(Work::read(a.empty(1), memory.remote_address()));
    a.pair.post(Work::read(a.empty(2), memory.remote_address())).unwrap();
    assert_error(
        a.next().check().unwrap_err(),
        ErrorKind::WorkFailed,
        &["a read", "unknown (99)", "0x88"],
    );
    let events = std::iter::from_fn(|| b.domain.context().next_event().unwrap());
    let last = events.last().unwrap();
    assert_eq!(
        (last.kind, last.qp_number),
        (EventKind::QUEUE_PAIR_ACCESS_ERROR, Some(b.pair.number()))
    );
}

#[test]
#[ignore = "needs tools/stand-in"]
fn devices_that_cannot_be_used_say_why() {
    assert_error(
        Context::open("denied0").unwrap_err(),
        ErrorKind::PermissionDenied,
        &["/dev/infiniband/uverbs-denied0"],
    );
    for (name, reason) in [("iwarp0", "iWARP"), ("efa0", "EFA")] {
        let context = open(name);
        let builder =
            context.protection_domain().unwrap().queue_pair(&context.completion_queue(1).unwrap());
        assert_error(builder.build().unwrap_err(), ErrorKind::Unsupported, &[name, reason]);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_write_overtakes_a_write_only_under_relaxed_ordering() {
    for (ordering, last) in [(Access::empty(), b"2"), (Access::RELAXED_ORDERING, b"1")] {
        let (a, b) = linked_on("late0");
        let memory = b.domain.expose(1, Access::REMOTE_READ | Access::REMOTE_WRITE | ordering);
        let memory = memory.unwrap();
        let [first, second] =
            [b"1", b"2"].map(|byte| Work::write(a.filled(byte), memory.remote_address()));
        a.pair
            .post_chain([first, second, Work::read(a.empty(1), memory.remote_address())])
            .unwrap();
        assert_eq!([(); 3].map(|()| a.next_success())[2].bytes(), last);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn without_windows_or_relaxed_ordering_every_right_still_registers() {
    let domain = open("no_windows0").protection_domain().unwrap();
    assert!(!domain.context().attributes().has_windows());
    assert_error(domain.window().unwrap_err(), ErrorKind::Unsupported, &["memory window"]);
    domain.expose(8, Access::all()).unwrap();
}

#[test]
#[ignore = "needs tools/stand-in"]
fn the_exact_inline_limit_is_found_once() {
    if rerun_with("") {
        return;
    }
    let context = open("roce0");
    let inline = |wanted| Side::with(&context, |pair| pair.inline(wanted)).pair.capacities().inline;
    assert_eq!(inline(1024), 220);
    let before = control::total("created_queue_pairs");
    assert_eq!([inline(1024), inline(221), inline(100)], [220, 220, 100]);
    assert_eq!(control::total("created_queue_pairs"), before + 3);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn empty_infiniband_slots_are_holes() {
    for (name, port) in [("infiniband0", 1), ("second_port0", 2)] {
        let context = open(name);
        assert_eq!(Vec::from_iter(context.gids(port).unwrap().iter().map(|e| e.index)), [0]);
        assert_error(context.gid(port, 1).unwrap_err(), ErrorKind::NotFound, &["no GID 1"]);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn the_addresses_of_other_containers_are_not_chosen() {
    let context = open("pod0");
    let (foreign, own): (Vec<_>, _) =
        context.gids(1).unwrap().into_iter().partition(|entry| entry.is_foreign);
    assert!(foreign.len() == 6 && foreign.iter().all(|entry| entry.interface.is_none()));
    assert!(own.iter().all(|entry| entry.interface.as_deref() == Some("lo")));
    assert_eq!(context.best_gid(1, None).unwrap().to_string(), "15 (127.0.0.1, RoCE v2)");
}

/// Soft-RoCE checks only the registration's range.
#[test]
#[ignore = "needs tools/stand-in"]
fn a_window_lends_only_its_range_and_to_one_queue_pair() {
    let (a, b) = linked_on("roce0");
    let (stranger, second) = (Side::new(&open("roce0")), b.domain.queue_pair(&b.completions));
    let second = second.build().unwrap();
    join(&stranger.pair, &second);
    let mut lender = Lender::new(&b, pattern(100), Access::WINDOW_BIND);
    let lent = lender.lend(&b, 10, 20).unwrap();
    assert_eq!(read(&stranger, lent, 20), Err(Status::REMOTE_ACCESS));
    assert_eq!(read(&a, lent, 20).unwrap(), pattern(30)[10..]);
    assert_eq!(read(&a, lent, 21), Err(Status::REMOTE_ACCESS));
}
