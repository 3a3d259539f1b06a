//! Operations on one endpoint neither wait for each other nor take each other's errors.

use std::time::Duration;

use farside::ErrorKind::{Cancelled, StaleKey, TimedOut};
use farside::{Access, Atomic, Signal, Transport, Until};

use crate::cases::{MIB, contents};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_error, assert_same, in_lab, pattern};

on_every_transport!(
    a_refusal_belongs_to_its_own_key,
    a_short_message_passes_a_long_put_get_or_message,
    a_long_put_or_get_ends_at_its_deadline_and_the_endpoint_goes_on,
    a_get_that_is_revoked_midway_fails_alone,
);

fn long() -> usize {
    if in_lab() { 24 * MIB } else { 256 * MIB }
}

fn a_refusal_belongs_to_its_own_key(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let revocable = || owner.context.region_builder(Access::ALL).revocable(true).build(8);
            let [a, b] = [(); 2].map(|()| owner.offer_region(revocable().unwrap()));
            owner.sync();
            owner.endpoint.wait_until(&a, 0, Until::AtLeast(3)).unwrap();
            a.revoke(&a.key()).unwrap();
            owner.tell_number(a.load(0).unwrap());
            owner.sync();
            assert_eq!(b.load(0).unwrap(), 2);
        },
        |user| {
            let (a, b) = (user.unpack(), user.unpack());
            user.sync();
            let refused = (1u64..).find_map(|round| {
                let put = a.put(0, &[round]);
                b.put(0, &[2u64]).and_then(|()| b.flush()).unwrap();
                Some((round, put.and_then(|()| a.flush()).err()?))
            });
            let (round, error) = refused.unwrap();
            assert!(user.hear_number() >= round - 1, "a flush vouched for a put that never landed");
            assert_error(Err::<(), _>(error), StaleKey, &["stale"]);
            b.flush().and_then(|()| user.endpoint.flush()).unwrap();
            user.sync();
        },
    );
}

/// Has the peer answer a short message.
fn round_trip(side: &Side, word: u64) {
    side.endpoint.send(1, &[word]).unwrap();
    side.endpoint.recv(1, &mut [0u64]).unwrap();
}

fn a_short_message_passes_a_long_put_get_or_message(transport: Transport) {
    const RECEIVE: u64 = 1;
    Test::on(transport).pair(
        |owner| {
            owner.offer_each(long());
            let (mut word, mut receives) = ([0u64], Vec::new());
            while owner.endpoint.recv(1, &mut word).is_ok() {
                if word == [RECEIVE] {
                    receives = vec![owner.endpoint.start_recv(2, vec![0u8; long()])];
                }
                owner.endpoint.send(1, &word).unwrap();
            }
            assert!(receives.remove(0).wait().unwrap().buffer.iter().all(|&byte| byte == 7));
        },
        |user| {
            // The peer may lose its CPU for as long as the transfer takes, but not every time.
            let is_passed = |start: &dyn Fn(Vec<u8>) -> farside::Request<Vec<u8>>| {
                (0..5).any(|_| {
                    let transfer = start(vec![7u8; long()]);
                    round_trip(user, 0);
                    let is_passed = !transfer.is_done();
                    transfer.wait().unwrap();
                    is_passed
                })
            };
            for remote in user.unpack_each() {
                assert!(is_passed(&|data| remote.start_put(0, data)), "a put");
                assert!(is_passed(&|buffer| remote.start_get(0, buffer)), "a get");
            }
            assert!(is_passed(&|data| {
                let send = user.endpoint.start_send(2, data);
                round_trip(user, RECEIVE);
                send
            }));
            user.endpoint.close().unwrap();
        },
    );
}

fn a_long_put_or_get_ends_at_its_deadline_and_the_endpoint_goes_on(transport: Transport) {
    let len = 2 * long();
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(8 + len) {
                owner.sync();
                assert_eq!((region.load(0).unwrap(), region.load(len).unwrap()), (0, 0));
                owner.sync();
                owner.endpoint.wait_until(&region, 0, Until::Equal(2)).unwrap();
                let mut landed = vec![0u8; 3 * MIB];
                region.read(8, &mut landed).unwrap();
                assert_same(&landed, &pattern(1, 3 * MIB));
            }
        },
        |user| {
            let mut data = vec![7u8; len];
            for remote in user.unpack_each() {
                let put = remote.start_put_signal(8, data, Signal::set(0, 1));
                let failed = put.timeout(Duration::ZERO).wait().unwrap_err();
                assert_eq!(failed.error.kind(), TimedOut, "{}", failed.error);
                let get = remote.start_get(8, failed.buffer);
                get.cancel();
                let failed = get.wait().unwrap_err();
                assert_eq!(failed.error.kind(), Cancelled, "{}", failed.error);
                data = failed.buffer;
                remote.flush().unwrap();
                user.sync();
                user.sync();
                remote.start_put_signal(8, pattern(1, 3 * MIB), Signal::set(0, 2)).wait().unwrap();
            }
        },
    );
}

fn a_get_that_is_revoked_midway_fails_alone(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let builder = owner.context.region_builder(Access::ALL).revocable(true);
            let region = owner.offer_region(builder.build(8 * MIB).unwrap());
            region.write(0, &vec![1u8; 8 * MIB]).unwrap();
            let other = owner.offer(8);
            owner.endpoint.wait_until(&other, 0, Until::AtLeast(2)).unwrap();
            region.revoke(&region.key()).unwrap();
            region.write(0, &vec![2u8; 8 * MIB]).unwrap();
            owner.sync();
            assert_eq!(contents(&other)[7], 1);
        },
        |user| {
            let (remote, other, mut buffer) = (user.unpack(), user.unpack(), vec![0u8; 8 * MIB]);
            let error = loop {
                other.atomic(0, Atomic::Add(1u64)).unwrap();
                match remote.get(0, &mut buffer) {
                    Ok(()) => assert!(buffer.iter().all(|&byte| byte == 1), "wrong bytes counted"),
                    Err(error) => break error,
                }
            };
            assert_error(Err::<(), _>(error), StaleKey, &["stale"]);
            other.put(7, &[1u8]).and_then(|()| user.endpoint.flush()).unwrap();
            user.sync();
        },
    );
}
