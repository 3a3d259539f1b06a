//! Every kind of operation, at the sizes where the transport changes its method and in numbers
//! that fill its queues.

use farside::{Access, Atomic, ErrorKind, Signal, Transport, Until};

use crate::pair::*;

const SIZES: [usize; 14] =
    [0, 1, 16, 17, 48, 49, 96, 97, 4064, 4097, 65_537, 300_000, (1 << 20) + 1, LONGEST];
const LONGEST: usize = (5 << 20) + 3;
const MANY: usize = 1500;

pub fn run(client: &Side, server: &Side) {
    assert_eq!(client.peer.transport(), Transport::Verbs);
    puts_and_gets(client, server);
    floods(client, server);
    messages(client, server);
    order(client, server);
    atomics(client, server, false);
}

fn puts_and_gets(client: &Side, server: &Side) {
    let (region, remote) = share(client, server, LONGEST);
    for len in SIZES {
        remote.put(0, &pattern(len, 1)).unwrap();
        remote.flush().unwrap();
        assert!(contents(&region, len) == pattern(len, 1), "a put of {len} bytes");
        remote.put(0, &client.context.register(pattern(len, 2))).unwrap();
        remote.fence().unwrap();
        let (mut plain, mut registered) = (vec![0u8; len], client.context.register(vec![0; len]));
        remote.get(0, &mut plain).unwrap();
        remote.get(0, &mut registered).unwrap();
        assert!(plain == pattern(len, 2) && *registered == plain, "a get of {len} bytes");
    }
}

fn floods(client: &Side, server: &Side) {
    for len in [8, 200] {
        let (region, remote) = share(client, server, MANY * len);
        let expected = pattern(MANY * len, len);
        for (index, piece) in expected.chunks(len).enumerate() {
            remote.put(index * len, piece).unwrap();
        }
        remote.flush().unwrap();
        assert!(contents(&region, MANY * len) == expected);
        let gets =
            Vec::from_iter((0..MANY).map(|index| remote.start_get(index * len, vec![0u8; len])));
        assert!(Vec::from_iter(gets.into_iter().flat_map(|get| get.wait().unwrap())) == expected);
    }
}

fn messages(client: &Side, server: &Side) {
    for len in SIZES {
        let plain = client.peer.start_send(1, pattern(len, 3));
        let registered = client.peer.start_send(1, client.context.register(pattern(len, 4)));
        for seed in [3, 4] {
            let mut message = vec![0u8; len];
            assert_eq!(server.peer.recv(1, &mut message).unwrap().len, len);
            assert!(message == pattern(len, seed), "a message of {len} bytes");
        }
        plain.wait().unwrap();
        registered.wait().unwrap();
    }
    let sends =
        Vec::from_iter((0..MANY as u64).map(|number| server.peer.start_send(2, vec![number])));
    for number in 0..MANY as u64 {
        let mut message = [0u64];
        client.peer.recv(2, &mut message).unwrap();
        assert_eq!(message, [number]);
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn order(client: &Side, server: &Side) {
    let (region, remote) = share(client, server, 100_008);
    for round in 1..20 {
        let before = contents(&region, 100_000);
        let get = remote.start_get(0, vec![0u8; 100_000]);
        remote.fence().unwrap();
        remote.put_signal(0, &pattern(100_000, round), Signal::add(100_000, 1)).unwrap();
        server.peer.wait_until(&region, 100_000, Until::AtLeast(round as u64)).unwrap();
        assert!(
            contents(&region, 100_000) == pattern(100_000, round),
            "a signal came before its data"
        );
        assert!(get.wait().unwrap() == before, "a put passed a fence");
    }

    // The release of a key must not overtake a get that uses it.
    let key = region.grant(.., Access::READ).unwrap();
    let get = client.peer.unpack(&key).unwrap().start_get(0, vec![0u8; 100_000]);
    assert!(get.wait().unwrap() == pattern(100_000, 19));
}

pub fn atomics(client: &Side, server: &Side, by_adapter: bool) {
    // The last word is half of one that the region does not cover.
    let region = server
        .context
        .region_builder(Access::ATOMIC)
        .adapter_atomics(by_adapter)
        .build(20)
        .unwrap();
    let remote = client.peer.unpack(&region.key()).unwrap();
    for _ in 0..300 {
        remote.atomic(0, Atomic::Add(1u64)).unwrap();
        region.fetch(0, Atomic::Add(1u64)).unwrap();
    }
    remote.flush().unwrap();
    assert_eq!(remote.fetch_add(0, 1).unwrap(), 600);
    assert_eq!(remote.compare_swap(0, 601, 7).unwrap(), 601);
    assert_eq!(remote.fetch(0, Atomic::Swap(0u64)).unwrap(), 7);
    for offset in [8, 12, 16] {
        assert_eq!(remote.fetch(offset, Atomic::Add(u32::MAX)).unwrap(), 0);
        assert_eq!(region.fetch(offset, Atomic::Add(2u32)).unwrap(), u32::MAX);
    }
    assert_eq!(region.load(8).unwrap(), 1 << 32 | 1);
}

/// A get whose key is revoked under it fails alone, and gives its buffer back.
pub fn failure(client: &Side, server: &Side) -> farside::Error {
    let attempt = |_| {
        let builder = server.context.region_builder(Access::READ).revocable(true);
        let region = builder.build(4096).unwrap();
        let remote = client.peer.unpack(&region.key()).unwrap();
        let get = client.worker.gather(|| {
            let get = remote.start_get(0, vec![7u8; 4096]);
            region.revoke(&region.key()).unwrap();
            region.write(0, &[1u8; 4096]).unwrap();
            get
        });
        // If this thread loses its CPU, the gathering is sent without it and the get comes first.
        get.wait().inspect(|bytes| assert_eq!(*bytes, [0; 4096], "a revoked key read")).err()
    };
    let failed = (0..50).find_map(attempt).expect("no get was refused");
    assert_eq!(failed.buffer, [7; 4096]);
    assert_eq!(failed.error.kind(), ErrorKind::StaleKey, "{}", failed.error);
    atomics(client, server, false);
    failed.error
}
