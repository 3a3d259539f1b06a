//! That the stand-in's controls do what `control.c` says, since other tests rest on them.

use std::collections::HashSet;
use std::time::Instant;

use farside_verbs::*;

use super::{linked_on, open};
use crate::control::{self, PortState};
use crate::link::*;
use crate::windows::*;

/// Controls act on the whole process.
fn rerun_alone() -> bool {
    rerun_with("STAND_IN_DEVICES=roce0,null0,rail0,rail1,rail5")
}

fn finish(seed: u64) {
    let mut choice = seed;
    while control::step(choice >> 20) {
        choice =
            choice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    }
}

fn contents(memory: &ExposedMemory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

/// Two sides whose requests give up after a few milliseconds.
fn impatient(from: &str, to: &str) -> (Side, Side) {
    let (a, b) = (Side::new(&open(from)), Side::new(&open(to)));
    for (here, there) in [(&a.pair, &b.pair), (&b.pair, &a.pair)] {
        let mut path = path(here, there);
        path.ack_timeout = 8;
        here.connect(&path, 0, there.number(), 0).unwrap();
    }
    (a, b)
}

#[test]
#[ignore = "needs tools/stand-in"]
fn work_and_rights_are_counted() {
    if rerun_alone() {
        return;
    }
    let (a, b) = linked_on("roce0");
    let counts = |names: &[&str]| Vec::from_iter(names.iter().map(|n| control::count("roce0", n)));
    let memory = b.domain.expose(100, Access::REMOTE_WRITE).unwrap();
    let mut lender = Lender::new(&b, pattern(50), Access::WINDOW_BIND);
    let lent = lender.lend(&b, 0, 20).unwrap();
    assert_eq!(counts(&["readable_bytes", "writable_bytes", "registered_bytes"]), [20, 100, 150]);
    let (write, send) = (Work::write(a.empty(7), memory.remote_address()), Work::send(a.empty(3)));
    a.pair.post_chain([write, Work::read(a.empty(5), lent), send]).unwrap();
    assert_eq!(counts(&["written_bytes", "read_bytes", "sent_bytes"]), [7, 5, 0]);
    assert_eq!(counts(&["requests", "doorbells", "receiver_not_ready"]), [4, 2, 1]);
    assert_eq!(lender.registration.deregister().unwrap_err().errno(), Some(libc::EBUSY));
    invalidate(&b, lent.key).unwrap();
    b.pair.post_receive(0, b.empty(3)).unwrap();
    assert_eq!(counts(&["sent_bytes", "readable_bytes", "queue_pairs"]), [3, 0, 2]);
    assert_eq!((control::total("sent_bytes"), control::count("null0", "sent_bytes")), (3, 0));

    control::fail_deregistration(1);
    let deregister = || Lender::new(&b, pattern(1), Access::empty()).registration.deregister();
    assert_eq!(deregister().unwrap_err().errno(), Some(libc::EIO));
    deregister().unwrap();
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_request_waits_for_its_port_until_its_retries_run_out() {
    if rerun_alone() {
        return;
    }
    let (a, b) = linked_on("roce0");
    let memory = b.domain.expose(8, Access::REMOTE_READ).unwrap();
    let events = |side: &Side| {
        let all = std::iter::from_fn(|| side.domain.context().next_event().unwrap());
        Vec::from_iter(all.map(|event| event.kind))
    };
    for (state, seen) in [
        (PortState::Down, &[EventKind::PORT_ERROR, EventKind::PORT_ACTIVE][..]),
        (PortState::Dropping, &[]),
    ] {
        control::set_port("roce0", state);
        assert_eq!(a.domain.context().port(1).unwrap().is_active(), seen.is_empty());
        a.pair.post(Work::read(a.empty(8), memory.remote_address())).unwrap();
        assert!(a.completions.poll().unwrap().is_none());
        control::set_port("roce0", PortState::Up);
        a.next_success();
        assert_eq!([events(&a), events(&b)], [seen, seen]);
    }

    let (c, _d) = impatient("null0", "roce0");
    control::set_port("roce0", PortState::Failed);
    assert_eq!(events(&a), [EventKind::DEVICE_FATAL]);
    assert_eq!(read(&c, memory.remote_address(), 1), Err(Status::RETRIES_EXCEEDED));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_rail_reaches_only_itself_and_has_a_place_in_the_host() {
    if rerun_alone() {
        return;
    }
    for (to, outcome) in [("rail0", Ok(vec![0])), ("rail1", Err(Status::RETRIES_EXCEEDED))] {
        let (a, b) = impatient("rail0", to);
        let memory = b.domain.expose(1, Access::REMOTE_READ).unwrap();
        assert_eq!(read(&a, memory.remote_address(), 1), outcome);
    }
    let nodes = ["rail1", "rail5"].map(|name| open(name).device().numa_node());
    assert_eq!(nodes, [Some(0), Some(1)]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_slow_wire_takes_its_time() {
    if rerun_alone() {
        return;
    }
    let links = [(); 2].map(|()| linked_on("roce0"));
    let targets = links.each_ref().map(|l| l.1.domain.expose(50_000, Access::all()).unwrap());
    control::set_rate("roce0", 1_000_000);
    let start = Instant::now();
    for ((a, _), target) in links.iter().zip(&targets) {
        a.pair.post(Work::write(a.empty(50_000), target.remote_address())).unwrap();
    }
    links.iter().for_each(|(a, _)| drop(a.next_success()));
    assert!(start.elapsed().as_millis() >= 100);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn by_hand_a_write_lands_in_halves_and_its_acknowledgement_can_be_lost() {
    if rerun_alone() {
        return;
    }
    control::set_manual(true);
    let (a, b) = linked_on("roce0");
    let memory = b.domain.expose(1000, Access::all()).unwrap();
    a.pair.post(Work::write(a.filled(&pattern(1000)), memory.remote_address())).unwrap();
    for landed in [500, 1000] {
        assert!(control::step(0));
        assert_eq!(contents(&memory), [&pattern(landed)[..], &vec![0; 1000 - landed]].concat());
        assert!(a.completions.poll().unwrap().is_none());
    }
    control::set_port("roce0", PortState::Dropping);
    assert!(control::step(0) && !control::step(0));
    assert_eq!(a.next().status(), Status::RETRIES_EXCEEDED);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn by_hand_late_packets_land_in_order_and_only_on_a_target_that_lives() {
    if rerun_alone() {
        return;
    }
    control::set_manual(true);
    let outcome = |seed, stops_target: bool| {
        let (a, b) = linked_on("roce0");
        let memory = b.domain.expose(1, Access::all()).unwrap();
        b.pair.post_receive(0, b.empty(1)).unwrap();
        let write = Work::write(a.filled(b"w"), memory.remote_address());
        a.pair.post_chain([write, Work::send(a.filled(b"s"))]).unwrap();
        drop(a);
        if stops_target {
            b.pair.move_to_error().unwrap();
        }
        finish(seed);
        let message = b.completions.poll().unwrap().is_some_and(|done| done.bytes() == b"s");
        (contents(&memory) == b"w", message)
    };
    let outcomes = |stops| HashSet::from_iter((0..64).map(|seed| outcome(seed << 20, stops)));
    assert_eq!(outcomes(false), HashSet::from([(false, false), (true, false), (true, true)]));
    assert_eq!(outcomes(true), HashSet::from([(false, false)]));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn the_null_device_moves_only_short_transfers() {
    let (a, b) = linked_on("null0");
    let memory = b.domain.expose(4097, Access::all()).unwrap();
    memory.write(0, &pattern(4097)).unwrap();
    assert_eq!(read(&a, memory.remote_address(), 4096).unwrap(), pattern(4096));
    assert_eq!(read(&a, memory.remote_address(), 4097).unwrap(), [0; 4097]);
    assert_eq!(read(&a, memory.remote_address(), 4098), Err(Status::REMOTE_ACCESS));
}
