//! What the lab's guest does to a program: addresses and devices come and go, and it forks.

use farside_verbs::cm::{Connection, Listener, Options};
use farside_verbs::*;

use crate::link::*;

#[test]
#[ignore = "needs the lab"]
fn a_new_address_raises_an_event_and_takes_a_gid_slot() {
    let context = Context::open("rxe1").unwrap();
    shell("ip address add 192.0.2.9/24 dev lab1");
    let event = context.wait_event(PATIENCE).unwrap().unwrap();
    assert_eq!((event.kind, event.port), (EventKind::GID_CHANGED, Some(1)));
    let peer = Gid::from("192.0.2.200".parse::<std::net::IpAddr>().unwrap());
    let best = context.best_gid(1, Some(peer)).unwrap();
    assert_eq!(best.to_string(), "3 (192.0.2.9, RoCE v2)");
    assert_eq!(best.interface.as_deref(), Some("lab1"));
    shell("ip address delete 192.0.2.9/24 dev lab1");
}

#[test]
#[ignore = "needs the lab"]
fn a_removed_device_is_reported_and_its_objects_still_drop() {
    // Soft-RoCE's removal waits for every open context, and librdmacm keeps one until the process ends.
    if rerun_with("") {
        return eventually(|| (devices().len() == 2).then_some(()));
    }
    shell(
        "ip link add doomed type dummy; ip address add 192.0.2.1/24 dev doomed
         ip link set doomed up; rdma link add rxe9 type rxe netdev doomed",
    );
    let side = Side::new(&Context::open("rxe9").unwrap());
    side.pair.post_receive(0, side.empty(1)).unwrap();
    let mut listener = eventually(|| Listener::bind("192.0.2.1:0".parse().unwrap()).ok());
    let client = Connection::resolve(listener.local_address(), &Options::default());
    let mut client = client.unwrap();

    shell("(rdma link delete rxe9; ip link delete doomed) > /dev/null 2>&1 &");
    let removed = ErrorKind::DeviceRemoved;
    assert_error(listener.wait(PATIENCE).unwrap_err(), removed, &["192.0.2.1"]);
    assert_error(client.wait(PATIENCE).unwrap_err(), removed, &["removed"]);
    drop((side, listener, client));
}

#[test]
#[ignore = "needs the lab"]
fn a_forked_child_gets_errors_and_its_drops_spare_the_parent() {
    let (a, b) = linked();
    b.pair.post_receive(0, b.empty(5)).unwrap();
    // SAFETY: no other thread holds a lock that the child needs.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = a.domain.buffer(1).is_err_and(|e| e.kind() == ErrorKind::Forked);
        drop((a, b));
        // SAFETY: this ends the child without running the test harness's code.
        unsafe { libc::_exit((!refused).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
    a.run(Work::send(a.filled(b"alive")));
    assert_eq!(b.next_success().bytes(), b"alive");
}
