//! Every kind of local buffer, on either side of puts, gets and messages.

use std::sync::Arc;

use farside::{Access, Foreign, Owned, Region, RemoteRegion, Sink, Source, Transport};

use crate::cases::{KIB, contents, foreign};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_same, eventually, pattern};

on_every_transport!(
    every_source_can_be_put_and_sent,
    every_sink_can_be_got_and_received_into,
    many_operations_share_one_range,
    exposed_memory_is_used_in_place_and_then_released,
);

/// Inline, staged, and long enough to be registered or pulled.
const LENS: [usize; 3] = [16, 5 * KIB, 300 * KIB];

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
}

fn region_of(side: &Side, bytes: &[u8]) -> Region {
    let region = side.context.region(bytes.len(), Access::NONE).unwrap();
    region.write(0, bytes).unwrap();
    region
}

/// Has the peer check that a put and a message brought `expected`.
struct Witness<'a>(&'a Side<'a>, RemoteRegion);

impl Witness<'_> {
    fn borrowed(&self, source: &(impl Source + ?Sized), expected: &[u8]) {
        self.0.tell(expected);
        self.1.put(0, source).unwrap();
        self.1.flush().unwrap();
        self.0.endpoint.send(1, source).unwrap();
        self.0.sync();
    }

    fn owned(&self, source: impl Owned, expected: &[u8]) {
        self.0.tell(expected);
        let source = self.1.start_put(0, source).wait().unwrap();
        self.1.flush().unwrap();
        let source = self.0.endpoint.start_send(1, source).wait().unwrap();
        self.0.sync();
        self.borrowed(&source, expected);
    }
}

fn every_source_can_be_put_and_sent(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let region = owner.offer(LENS[2]);
            for expected in std::iter::repeat_with(|| owner.hear()).take_while(|e| !e.is_empty()) {
                let mut found = vec![0; expected.len()];
                assert_eq!(owner.endpoint.recv(1, &mut found).unwrap().len, expected.len());
                assert_same(&found, &expected);
                region.read(0, &mut found).unwrap();
                assert_same(&found, &expected);
                region.write(0, &vec![0u8; found.len()]).unwrap();
                owner.sync();
            }
        },
        |user| {
            let witness = Witness(user, user.unpack());
            witness.borrowed("text", b"text");
            witness.borrowed(&[1.5f64], &1.5f64.to_ne_bytes());
            witness.borrowed(&[[-1i16; 2]; 3], &[255; 12]);
            for len in LENS {
                let bytes = pattern(len, len);
                let mut buf = user.context.buf(len).unwrap();
                buf.copy_from_slice(&bytes);
                witness.borrowed(&bytes[1..], &bytes[1..]);
                witness.owned(words(&bytes), &bytes);
                witness.owned(Arc::<[u8]>::from(&bytes[..]), &bytes);
                witness.owned(&*bytes.clone().leak(), &bytes);
                witness.owned(buf, &bytes);
                witness.owned(user.context.register(bytes.clone()), &bytes);
                witness.owned(region_of(user, &bytes), &bytes);
                witness.owned(region_of(user, &bytes).range(3..).unwrap(), &bytes[3..]);
                witness.owned(foreign(bytes.clone()), &bytes);
            }
            user.tell(&[]);
        },
    );
}

/// Fills a new sink in each way, and reads it back by copying it into a region.
fn fill<B: Owned + Sink>(user: &Side, remote: &RemoteRegion, len: usize, new: impl Fn() -> B) {
    let (mut got, mut received) = (new(), new());
    remote.get(0, &mut got).unwrap();
    user.tell_number(len as u64);
    user.endpoint.recv(1, &mut received).unwrap();
    let receive = user.endpoint.start_recv(1, new());
    let started = [remote.start_get(0, new()).wait().unwrap(), receive.wait().unwrap().buffer];
    for sink in [got, received].into_iter().chain(started) {
        let copy = region_of(user, &vec![0; len]);
        copy.write(0, &sink).unwrap();
        assert_same(&contents(&copy), &pattern(1, len));
    }
}

fn every_sink_can_be_got_and_received_into(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let region = owner.offer(LENS[2]);
            region.write(0, &pattern(1, LENS[2])).unwrap();
            owner.sync();
            while let len @ 1.. = owner.hear_number() as usize {
                // On verbs the first is pushed, and the second pulled.
                owner.endpoint.send(1, &pattern(1, len)).unwrap();
                owner.endpoint.send(1, &region.range(..len).unwrap()).unwrap();
            }
        },
        |user| {
            let remote = user.unpack();
            user.sync();
            for len in LENS {
                fill(user, &remote, len, || vec![0u32; len / 4]);
                fill(user, &remote, len, || user.context.buf(len).unwrap());
                fill(user, &remote, len, || user.context.register(vec![0; len]));
                fill(user, &remote, len, || region_of(user, &vec![0; len]));
                fill(user, &remote, len, || region_of(user, &vec![0; len + 5]).range(5..).unwrap());
                fill(user, &remote, len, || foreign(vec![0; len]));
            }
            user.tell_number(0);
        },
    );
}

fn many_operations_share_one_range(transport: Transport) {
    const LEN: usize = 10 * KIB;
    Test::on(transport).pair(
        |owner| {
            let region = owner.offer(20 * LEN);
            owner.sync();
            assert_same(&contents(&region), &pattern(1, LEN).repeat(20));
        },
        |user| {
            let remote = user.unpack();
            // The range alone keeps the region's memory.
            let range = region_of(user, &pattern(1, LEN)).range(..).unwrap();
            (0..20).for_each(|i| drop(remote.start_put(i * LEN, range.clone())));
            drop(range);
            remote.flush().unwrap();
            user.sync();
        },
    );
}

fn exposed_memory_is_used_in_place_and_then_released(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let (mut bytes, token) = (vec![0u8; 100], Arc::new(()));
            // SAFETY: the vector is not touched until the token shows that the library has let go.
            let memory = unsafe { Foreign::new(bytes.as_mut_ptr().add(1), 98, token.clone()) };
            let region = owner.context.region_builder(Access::WRITE).expose(memory).unwrap();
            owner.tell_key(&region.key());
            owner.sync();
            assert_eq!(Arc::strong_count(&token), 2);
            drop(region);
            eventually("the memory is released", || Arc::strong_count(&token) == 1);
            assert_same(&bytes, &[&[0], &pattern(1, 98)[..], &[0]].concat());
            owner.sync();
        },
        |user| {
            let remote = user.unpack();
            remote.put(0, &pattern(1, 98)).unwrap();
            remote.flush().unwrap();
            user.sync();
            user.sync();
        },
    );
}
