//! Keys: granting, unpacking, releasing and revoking.

use std::thread::sleep;

use farside::ErrorKind::{self, InvalidKey, StaleKey};
use farside::{Access, Atomic, Key, Region, RemoteRegion, Result, Transport, Until};

use crate::cases::{KIB, MOMENT, contents, mapped_and_served};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_error, assert_same, pattern};

on_every_transport!(
    a_grant_reaches_only_its_range,
    a_key_holds_until_the_last_clone_of_its_remote_region_is_dropped,
    many_keys_are_unpacked_and_released_at_once,
    a_stale_or_foreign_key_cannot_be_unpacked,
    a_revoked_key_stops_working_and_others_go_on,
    dropping_a_region_makes_its_holders_fail,
    no_byte_changes_after_a_revocation,
    no_byte_changes_after_an_abort,
);

#[test]
fn a_truncated_or_altered_key_is_no_key() {
    Test::on(Transport::Shm).run(1, |process| {
        let key = process.context().region(8, Access::READ).unwrap().key();
        let bytes = key.to_bytes();
        assert_eq!(Key::from_bytes(&bytes).unwrap(), key);
        assert_error(Key::from_bytes(&[&bytes[..], &[0]].concat()), InvalidKey, &["bytes"]);
        for len in 0..bytes.len() {
            assert_error(Key::from_bytes(&bytes[..len]), InvalidKey, &[&format!("{len} bytes")]);
        }
        for bit in 0..8 * bytes.len() {
            let mut altered = bytes.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert_error(Key::from_bytes(&altered), InvalidKey, &["not a key"]);
        }
    });
}

fn a_grant_reaches_only_its_range(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in mapped_and_served(&owner.context, 20_000) {
                owner.tell_key(&region.grant(5001..15_001, Access::READ_WRITE).unwrap());
                owner.sync();
                let expected = [vec![0; 5001], pattern(1, 10_000), vec![0; 4999]].concat();
                assert_same(&contents(&region), &expected);
            }
        },
        |user| {
            for _ in 0..2 {
                let (remote, mut last) = (user.unpack(), [0u8]);
                remote.put(0, &pattern(1, 10_000)).unwrap();
                remote.flush().unwrap();
                remote.get(9999, &mut last).unwrap();
                assert_eq!(last[0], pattern(1, 10_000)[9999]);
                user.sync();
            }
        },
    );
}

fn many_keys_are_unpacked_and_released_at_once(transport: Transport) {
    const COUNT: u64 = 70;
    Test::on(transport).pair(
        |owner| {
            let regions: Vec<_> = (0..COUNT).map(|_| owner.offer(8)).collect();
            owner.sync();
            for (region, number) in regions.iter().zip(0..) {
                assert_eq!(region.load(0).unwrap(), 3 * number);
            }
        },
        |user| {
            let keys: Vec<_> = (0..COUNT).map(|_| user.hear_key()).collect();
            for _ in 0..3 {
                let unpacks: Vec<_> =
                    keys.iter().map(|key| user.endpoint.start_unpack(key)).collect();
                drop(user.endpoint.start_unpack(&keys[0]));
                for (unpack, number) in unpacks.into_iter().zip(0u64..) {
                    // The key is released while its operation is still on the way.
                    drop(unpack.wait().unwrap().start_atomic(0, Atomic::Add(number)));
                }
            }
            user.endpoint.flush().unwrap();
            user.sync();
        },
    );
}

fn a_stale_or_foreign_key_cannot_be_unpacked(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let dropped = owner.context.region(8, Access::ALL).unwrap().key();
            owner.tell_key(&dropped);
            let region = owner.context.region(8, Access::ALL).unwrap();
            let revoked = region.grant(.., Access::ALL).unwrap();
            region.revoke(&revoked).unwrap();
            assert_error(region.revoke(&revoked), StaleKey, &["revoked before"]);
            assert_error(region.revoke(&dropped), StaleKey, &["not of this region"]);
            owner.tell_key(&revoked);
            owner.offer_region(region);
        },
        |user| {
            assert_error(user.endpoint.unpack(&user.hear_key()), StaleKey, &["dropped"]);
            assert_error(user.endpoint.unpack(&user.hear_key()), StaleKey, &["revoked"]);
            let own = user.context.region(8, Access::ALL).unwrap();
            assert_error(user.endpoint.unpack(&own.key()), StaleKey, &["another process"]);
            assert_eq!(user.unpack().fetch_add(0, 1).unwrap(), 0);
        },
    );
}

/// The owner's message comes after the news of the key's end.
fn hear_of_end_and_try(user: &Side, remote: &RemoteRegion) {
    user.endpoint.recv(0, &mut [0u8; 0]).unwrap();
    assert_error(remote.put(0, "data").and_then(|()| remote.flush()), StaleKey, &["stale"]);
    assert_error(remote.get(0, &mut [0u8]), StaleKey, &["stale"]);
    assert_error(remote.fetch_add(0, 1), StaleKey, &["stale"]);
    user.endpoint.flush().unwrap();
}

fn a_revoked_key_stops_working_and_others_go_on(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(16) {
                let key = region.grant(.., Access::ALL).unwrap();
                owner.tell_key(&key);
                owner.sync();
                region.revoke(&key).unwrap();
                owner.endpoint.send(0, "").unwrap();
                owner.sync();
                assert_eq!((region.load(0).unwrap(), region.load(8).unwrap()), (0, 2));
            }
        },
        |user| {
            for lasting in user.unpack_each() {
                let remote = user.unpack();
                assert_eq!(remote.fetch_add(8, 1).unwrap(), 0);
                user.sync();
                hear_of_end_and_try(user, &remote);
                assert_eq!(lasting.fetch_add(8, 1).unwrap(), 1);
                user.sync();
            }
        },
    );
}

fn dropping_a_region_makes_its_holders_fail(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in mapped_and_served(&owner.context, 16) {
                owner.tell_key(&region.key());
                owner.sync();
                drop(region);
                let successor = owner.context.region(16, Access::ALL).unwrap();
                owner.endpoint.send(0, "").unwrap();
                owner.sync();
                assert_same(&contents(&successor), &[0; 16]);
            }
        },
        |user| {
            for _ in 0..2 {
                let remote = user.unpack();
                user.sync();
                hear_of_end_and_try(user, &remote);
                user.sync();
            }
        },
    );
}

/// The owner cuts off a peer in the middle of its puts, and reuses the pages at once.
fn cut_off(transport: Transport, cut: fn(&Side, &Region), expected: &[ErrorKind]) {
    const LEN: usize = 300 * KIB;
    Test::on(transport).pair(
        |owner| {
            let builder = owner.context.region_builder(Access::WRITE).revocable(true);
            let region = owner.offer_region(builder.build(LEN).unwrap());
            owner.worker.wait_until(&region, 0, Until::AtLeast(3)).unwrap();
            cut(owner, &region);
            region.write(0, &pattern(1, LEN)).unwrap();
            owner.sync();
            sleep(MOMENT);
            assert_same(&contents(&region), &pattern(1, LEN));
        },
        |user| {
            let remote = user.unpack();
            let ended: Result<()> = (1u64..).try_for_each(|round| {
                remote.put(0, &vec![round; LEN / 8])?;
                if round % 4 == 0 { remote.flush() } else { Ok(()) }
            });
            let error = ended.unwrap_err();
            assert!(expected.contains(&error.kind()), "{error:?}");
            user.sync();
        },
    );
}

fn no_byte_changes_after_a_revocation(transport: Transport) {
    cut_off(transport, |_, region| region.revoke(&region.key()).unwrap(), &[StaleKey]);
}

fn no_byte_changes_after_an_abort(transport: Transport) {
    cut_off(transport, |owner, _| owner.endpoint.abort(), &[ErrorKind::PeerLost]);
}

fn a_key_holds_until_the_last_clone_of_its_remote_region_is_dropped(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let regions = owner.offer_each(8);
            owner.sync();
            assert_eq!(regions.map(|region| region.load(0).unwrap()), [7, 7]);
        },
        |user| {
            for first in user.unpack_each() {
                let second = first.clone();
                drop(first);
                second.put(0, &[7u64]).unwrap();
                second.flush().unwrap();
            }
            user.sync();
        },
    );
}
