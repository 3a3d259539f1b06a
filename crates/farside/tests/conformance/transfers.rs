//! Puts and gets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farside::{Access, Atomic, Piece, RemoteRegion, Signal, Transport, Until};

use crate::cases::{KIB, MIB, contents, mapped_and_served, rounds, sizes};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_same, pattern};

on_every_transport!(
    a_put_of_any_size_changes_its_bytes_and_no_others,
    a_get_of_any_size_fills_its_buffer_and_no_more,
    started_operations_overlap_and_hand_their_buffers_back,
    a_batch_moves_each_piece_to_its_place,
    both_sides_put_and_get_at_once,
    an_empty_region_has_a_usable_key,
    a_sleeping_target_is_served,
    a_computing_target_is_served,
    only_a_mapped_region_has_a_pointer,
);

fn a_put_of_any_size_changes_its_bytes_and_no_others(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(2 * MIB) {
                for len in sizes() {
                    owner.sync();
                    let mut found = vec![0; len + 6];
                    region.read(0, &mut found).unwrap();
                    assert_same(&found, &[&[0; 3], &pattern(len, len)[..], &[0; 3]].concat());
                    region.write(3, &vec![0u8; len]).unwrap();
                    owner.sync();
                }
            }
        },
        |user| {
            for remote in user.unpack_each() {
                for len in sizes() {
                    let mut data = pattern(len, len);
                    remote.put(3, &data).unwrap();
                    // The source is free as soon as the put returns.
                    data.fill(0);
                    remote.flush().unwrap();
                    user.sync();
                    user.sync();
                }
            }
        },
    );
}

fn a_get_of_any_size_fills_its_buffer_and_no_more(transport: Transport) {
    let all = || pattern(1, 2 * MIB);
    Test::on(transport).pair(
        |owner| {
            owner.offer_each(2 * MIB).iter().for_each(|region| region.write(0, &all()).unwrap());
            owner.sync();
        },
        |user| {
            let (remotes, all) = (user.unpack_each(), all());
            user.sync();
            for remote in remotes {
                for len in sizes() {
                    let (offset, mut buffer) = (len % 13, vec![0; len + 2]);
                    remote.get(offset, &mut buffer[1..=len]).unwrap();
                    assert_same(&buffer, &[&[0], &all[offset..][..len], &[0]].concat());
                }
            }
        },
    );
}

fn started_operations_overlap_and_hand_their_buffers_back(transport: Transport) {
    // More than any queue holds, and one that is registered in several parts.
    let lens: Vec<_> = (0..1200).map(|i| if i == 7 { 5 * MIB + 1 } else { i % 200 }).collect();
    let places =
        || lens.iter().scan(0, |end, &len| Some((std::mem::replace(end, *end + len), len)));
    Test::on(transport).pair(
        |owner| drop(owner.offer(6 * MIB)),
        |user| {
            let remote = user.unpack();
            let puts: Vec<_> =
                places().map(|(at, len)| remote.start_put(at, pattern(at, len))).collect();
            remote.endpoint().start_flush().wait().unwrap();
            let gets: Vec<_> =
                places().map(|(at, len)| remote.start_get(at, vec![0u8; len])).collect();
            for (put, get) in puts.into_iter().zip(gets).rev() {
                assert_same(&get.wait().unwrap(), &put.wait().unwrap());
            }
            let (counters, bytes) = (user.endpoint.counters(), lens.iter().sum::<usize>() as u64);
            assert_eq!((counters.puts, counters.gets), (1200, 1200));
            assert_eq!((counters.bytes_sent, counters.bytes_received), (bytes, bytes));
        },
    );
}

fn a_batch_moves_each_piece_to_its_place(transport: Transport) {
    const COUNT: usize = 300;
    const SLOT: usize = 5 * KIB;
    let piece = |i| {
        let len = [0, 1, 8, 100, SLOT][i % 5];
        Piece { local: i * SLOT, remote: i * 7 % COUNT * SLOT, len }
    };
    let pieces: Vec<_> = (0..COUNT).map(piece).collect();
    // The pieces of a round's data, in zeros, as one of the sides has them.
    let spread = |round, place: fn(&Piece) -> usize| {
        let (data, mut bytes) = (pattern(round, COUNT * SLOT), vec![0; COUNT * SLOT]);
        for piece in &pieces {
            bytes[place(piece)..][..piece.len].copy_from_slice(&data[piece.local..][..piece.len]);
        }
        bytes
    };
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(COUNT * SLOT) {
                owner.sync();
                assert_same(&contents(&region), &spread(2, |piece| piece.remote));
            }
        },
        |user| {
            for remote in user.unpack_each() {
                let mut back = vec![0; COUNT * SLOT];
                remote.put_batch(&pattern(1, COUNT * SLOT), &pieces, None).unwrap();
                remote.put_batch(&back, &[], None).unwrap();
                remote.flush().unwrap();
                remote.get_batch(&mut back, &pieces).unwrap();
                assert_same(&back, &spread(1, |piece| piece.local));

                remote.start_put_batch(pattern(2, COUNT * SLOT), &pieces, None).wait().unwrap();
                remote.flush().unwrap();
                let back = remote.start_get_batch(back, &pieces).wait().unwrap();
                assert_same(&back, &spread(2, |piece| piece.local));
                user.sync();
            }
        },
    );
}

/// Neither may wait for the other to empty a full link.
fn both_sides_put_and_get_at_once(transport: Transport) {
    let len = rounds(40 * MIB);
    let part = |side: &Side| {
        let (rank, builder) = (side.process.rank, side.context.region_builder(Access::ALL));
        let region = side.offer_region(builder.revocable(true).build(2 * len).unwrap());
        region.write(len, &pattern(rank + 2, len)).unwrap();
        let remote = side.unpack();
        side.sync();
        let get = remote.start_get(len, vec![0u8; len]);
        remote.put(0, &pattern(rank, len)).unwrap();
        remote.flush().unwrap();
        assert_same(&get.wait().unwrap(), &pattern(3 - rank, len));
        side.sync();
        assert_same(&contents(&region)[..len], &pattern(1 - rank, len));
    };
    Test::on(transport).pair(part, part);
}

fn an_empty_region_has_a_usable_key(transport: Transport) {
    Test::on(transport).pair(
        |owner| assert!(owner.offer_each(0).iter().all(|region| region.is_empty())),
        |user| {
            for remote in user.unpack_each() {
                assert!(remote.is_empty());
                remote.put(0, &[0u8; 0]).unwrap();
                remote.get(0, &mut [0u8; 0]).unwrap();
                remote.flush().unwrap();
            }
        },
    );
}

fn use_in_every_way(remote: &RemoteRegion) {
    let mut back = vec![0; 100 * KIB];
    remote.put_signal(16, &pattern(1, back.len()), Signal::set(8, 1)).unwrap();
    remote.flush().unwrap();
    remote.get(16, &mut back).unwrap();
    assert_same(&back, &pattern(1, back.len()));
    remote.atomic(0, Atomic::Add(5u64)).unwrap();
    remote.fence().unwrap();
    assert_eq!(remote.fetch_add(0, 1).unwrap(), 5);
}

fn a_sleeping_target_is_served(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let regions = owner.offer_each(MIB);
            // The worker was polling a moment ago, and must be relieved all the same.
            owner.endpoint.recv(0, &mut [0u8; 0]).unwrap();
            owner.sync();
            assert!(regions.iter().all(|region| region.load(0).unwrap() == 6));
        },
        |user| {
            user.endpoint.send(0, "").unwrap();
            user.unpack_each().iter().for_each(use_in_every_way);
            user.sync();
        },
    );
}

fn a_computing_target_is_served(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let (regions, is_done) = (owner.offer_each(MIB), AtomicBool::new(false));
            let line = &**owner;
            std::thread::scope(|scope| {
                scope.spawn(|| is_done.store(line.hear().is_empty(), Relaxed));
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
            for region in regions {
                assert_eq!(owner.worker.wait_until(&region, 8, Until::Equal(1)).unwrap(), 1);
            }
        },
        |user| {
            user.unpack_each().iter().for_each(use_in_every_way);
            user.tell(&[]);
        },
    );
}

fn only_a_mapped_region_has_a_pointer(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let regions = mapped_and_served(&owner.context, 64);
            for region in &regions {
                // SAFETY: the region has 64 aligned bytes, and no peer has its key yet.
                unsafe { region.as_ptr().unwrap().add(16).cast::<u64>().write(42) };
                owner.tell_key(&region.grant(16.., Access::READ).unwrap());
            }
            owner.sync();
        },
        |user| {
            let [mapped, served] = user.unpack_each();
            // SAFETY: the range starts with an aligned word that nobody writes any more.
            let word = mapped.as_ptr().map(|start| unsafe { start.cast::<u64>().read() });
            assert_eq!(word, (transport == Transport::Shm).then_some(42));
            assert_eq!(served.as_ptr(), None);
            user.sync();
        },
    );
}
