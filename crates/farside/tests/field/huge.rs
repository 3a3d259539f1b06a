//! Lengths that do not fit 31 and 32 bits. Soft-RoCE cannot register so much, so verbs runs on the stand-in.

use std::time::Duration;

use farside::{Access, Context, RemoteRegion, Transport};

use crate::routine::connect_within;
use crate::support::Test;

const LENS: [usize; 2] = [(2 << 30) + 100, (4 << 30) + 1];
const GUARD: u8 = 0xa5;

/// Each block of this size starts with its own number.
const BLOCK: usize = 4096;

fn block(number: usize, rest: &mut [u8; BLOCK]) -> &[u8] {
    rest[..8].copy_from_slice(&(number as u64 + 1).to_le_bytes());
    rest
}

/// Checks the bytes and the guard after them, and spoils each block for the next transfer.
fn check_and_spoil(bytes: &mut [u8]) {
    let (&mut guard, bytes) = bytes.split_last_mut().unwrap();
    assert_eq!(guard, GUARD);
    let mut rest = [7; BLOCK];
    for (number, found) in bytes.chunks_mut(BLOCK).enumerate() {
        assert!(*found == block(number, &mut rest)[..found.len()], "block {number} is wrong");
        found.fill(0);
    }
}

/// `ask` has the region's owner send its first so many bytes.
fn put_get_and_receive(context: &Context, remote: &RemoteRegion, ask: impl Fn(usize)) {
    // Pooled memory is on huge pages, which are quicker to touch.
    let (mut bytes, mut rest) = (context.buf(LENS[1] + 1).unwrap(), [7; BLOCK]);
    for len in LENS {
        let bytes = &mut bytes[..=len];
        for (number, place) in bytes.chunks_mut(BLOCK).enumerate() {
            place.copy_from_slice(&block(number, &mut rest)[..place.len()]);
        }
        bytes[len] = GUARD;
        remote.put(0, &bytes[..len]).and_then(|()| remote.flush()).unwrap();
        check_and_spoil(bytes);
        remote.get(0, &mut bytes[..len]).unwrap();
        check_and_spoil(bytes);
        ask(len);
        assert_eq!(remote.endpoint().recv(1, bytes).unwrap().len, len);
        check_and_spoil(bytes);
    }
}

fn roomy(transport: Transport) -> Test {
    Test::on(transport).set("pool_limit", "8GiB").limit(Duration::from_secs(600))
}

fn move_whole(transport: Transport) {
    roomy(transport).pair(
        |owner| {
            let region = owner.offer_region(owner.context.region(LENS[1], Access::ALL).unwrap());
            for len in LENS {
                owner.hear();
                owner.endpoint.send(1, &region.range(..len).unwrap()).unwrap();
            }
        },
        |user| put_get_and_receive(&user.context, &user.unpack(), |_| user.tell(&[])),
    );
}

#[test]
#[ignore = "needs 9 GiB"]
fn over_4_gib_are_put_got_and_sent_whole_over_shm() {
    move_whole(Transport::Shm);
}

#[test]
#[ignore = "needs 9 GiB"]
fn over_4_gib_are_put_got_and_sent_whole_over_tcp() {
    move_whole(Transport::Tcp);
}

#[test]
#[ignore = "needs 9 GiB and tools/stand-in"]
fn stand_in_over_4_gib_are_put_got_and_sent_whole() {
    roomy(Transport::Verbs).set("devices", "roce0").run(1, |process| {
        let context = process.context();
        let (user, owner) = (context.worker().unwrap(), context.worker().unwrap());
        let (near, far) = connect_within(process, &user, &owner).unwrap();
        let region = context.region(LENS[1], Access::ALL).unwrap();
        let send = |len| drop(far.start_send(1, region.range(..len).unwrap()));
        put_get_and_receive(&context, &near.unpack(&region.key()).unwrap(), send);
    });
}
