//! Long messages on one host, where the receiver reads the sender's memory, and where it must not.
//!
//! Only a read can finish a message while its sender stands still, which is how these tests tell.

use std::time::Duration;

use farside::{ErrorKind, Transport};

use crate::routine::{exercise, meet};
use crate::seccomp::deny;
use crate::support::{Side, Test, assert_error, assert_same, eventually, pattern};

const LEN: usize = 700_001;

/// `prepare` runs in each rank before it connects, and gives its setting.
fn check(is_read: bool, prepare: impl FnOnce(usize) -> &'static str) {
    Test::on(Transport::Shm).run(2, |process| {
        let context = process.context_with(&[("single_copy", prepare(process.rank))]);
        let (endpoint, other) = (meet(process, &context), process.peer(1 - process.rank));
        exercise(&context, &endpoint);
        if process.rank == 0 {
            let sending = endpoint.start_send(7, pattern(7, LEN));
            other.sync();
            sending.wait().unwrap();
        } else {
            other.sync();
            eventually("it is announced", || endpoint.probe(7).unwrap().is_some());
            other.stop();
            let receiving = endpoint.start_recv(7, vec![0u8; LEN]);
            let patience = Duration::from_millis(if is_read { 20_000 } else { 200 });
            assert_eq!(receiving.done_within(patience), is_read);
            other.resume();
            assert_same(&receiving.wait().unwrap().buffer, &pattern(7, LEN));
        }
        other.sync();
    });
}

#[test]
#[ignore = "needs root"]
fn a_message_is_read_unless_either_side_is_set_against_it() {
    check(true, |_| "on");
    check(true, |rank| ["auto", "on"][rank]);
    check(false, |rank| ["off", "on"][rank]);
    check(false, |rank| ["on", "off"][rank]);
}

#[test]
fn a_receiver_that_may_not_read_gets_its_messages_through_the_ring() {
    check(false, |_| {
        deny(&[libc::SYS_process_vm_readv]);
        "on"
    });
}

#[test]
#[ignore = "needs root"]
fn root_does_not_read_another_users_memory() {
    check(false, |rank| {
        if rank == 0 {
            // Files stay root's, so that the rank can still talk to its supervisor.
            // SAFETY: neither call touches memory.
            unsafe {
                assert_eq!(libc::seteuid(65534), 0);
                libc::setfsuid(0);
            }
        }
        "on"
    });
}

#[test]
fn a_send_waits_for_its_receive_only_above_the_eager_limit() {
    for (limit, len, waits) in [("", 256 << 10, false), ("16K", 16384, false), ("16K", 16385, true)]
    {
        Test::on(Transport::Shm).set("shm_eager_limit", limit).pair(
            |sender| {
                let sending = sender.endpoint.start_send(7, pattern(7, len));
                let patience = Duration::from_millis(if waits { 200 } else { 20_000 });
                assert_eq!(sending.done_within(patience), !waits);
                sender.sync();
                sending.wait().unwrap();
            },
            |receiver| {
                receiver.sync();
                let received = receiver.endpoint.start_recv(7, vec![0u8; len]).wait().unwrap();
                assert_same(&received.buffer, &pattern(7, len));
            },
        );
    }
}

fn reading() -> Test {
    Test::on(Transport::Shm).set("single_copy", "on")
}

/// Receives the message while its sender stands still.
fn read_unnoticed(receiver: &Side) {
    eventually("it is announced", || receiver.endpoint.probe(7).unwrap().is_some());
    receiver.stop();
    receiver.endpoint.recv(7, &mut vec![0u8; LEN]).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_send_that_was_read_succeeds_even_if_the_receiver_has_gone() {
    reading().pair(
        |sender| {
            exercise(&sender.context, &sender.endpoint);
            let sending = sender.endpoint.start_send(7, pattern(7, LEN));
            sender.sync();
            sending.wait().unwrap();
        },
        |receiver| {
            exercise(&receiver.context, &receiver.endpoint);
            read_unnoticed(receiver);
            receiver.endpoint.abort();
            receiver.resume();
            receiver.sync();
        },
    );
}

#[test]
#[ignore = "needs root"]
fn an_aborted_send_is_cancelled_only_if_it_was_not_read() {
    for is_read in [false, true] {
        reading().pair(
            |sender| {
                exercise(&sender.context, &sender.endpoint);
                let sending = sender.endpoint.start_send(7, pattern(7, LEN));
                sender.sync();
                if !is_read {
                    // Nothing of the exercise may be left in the ring.
                    assert!(!sending.done_within(Duration::from_millis(50)));
                }
                sender.endpoint.abort();
                match sending.wait() {
                    // The service thread may have seen the receiver's answer first.
                    Ok(_) => assert!(is_read),
                    failed if is_read => assert_error(failed, ErrorKind::Closed, &["may just"]),
                    failed => assert_error(failed, ErrorKind::Cancelled, &["aborted"]),
                }
            },
            |receiver| {
                exercise(&receiver.context, &receiver.endpoint);
                if is_read {
                    read_unnoticed(receiver);
                    receiver.resume();
                }
                receiver.sync();
            },
        );
    }
}
