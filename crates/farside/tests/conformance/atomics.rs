//! Atomics, run by the CPU and by an adapter.

use farside::{Access, Atomic, Context, ErrorKind, Region, RemoteRegion, Signal, Transport};

use crate::cases::rounds;
use crate::on_every_transport;
use crate::support::{Test, assert_error, in_lab, on_two_hosts};

on_every_transport!(
    the_cpu_gives_each_atomic_its_result,
    an_owner_and_two_peers_lose_no_addition,
    compare_and_swap_makes_a_lock,
);

/// Each operation with the value that it finds, from a word of zero, and the value at the end.
macro_rules! steps {
    ($word:ty) => {{
        const TOP: $word = 1 << (<$word>::BITS - 1);
        let steps: [(Atomic<$word>, $word); 9] = [
            (Atomic::Swap(<$word>::MAX - 1), 0),
            (Atomic::Add(14), <$word>::MAX - 1),
            (Atomic::Or(TOP | 0b0110), 0b1100),
            (Atomic::And(TOP | 0b1011), TOP | 0b1110),
            (Atomic::Xor(0b0011), TOP | 0b1010),
            (Atomic::CompareSwap { expected: 0b1001, new: 1 }, TOP | 0b1001),
            (Atomic::CompareSwap { expected: TOP | 0b1001, new: 7 }, TOP | 0b1001),
            (Atomic::Add(<$word>::MAX), 7),
            (Atomic::Swap(0), 6),
        ];
        steps
    }};
}

/// Goes through the steps in each form, and checks that the word's neighbours stay zero.
macro_rules! check_steps {
    ($remote:expr, $word:ty, $offset:expr) => {
        let assert_holds = |value: $word| {
            let (mut found, mut expected) = ([0 as $word; 8], [0; 8]);
            expected[$offset / size_of::<$word>()] = value;
            $remote.flush().unwrap();
            $remote.get(0, &mut found).unwrap();
            assert_eq!(found, expected);
        };
        for (atomic, old) in steps!($word) {
            assert_eq!($remote.fetch($offset, atomic).unwrap(), old, "{atomic:?}");
        }
        for (atomic, old) in steps!($word) {
            assert_eq!($remote.start_fetch($offset, atomic).wait().unwrap(), old, "{atomic:?}");
        }
        for (atomic, old) in steps!($word) {
            assert_holds(old);
            $remote.atomic($offset, atomic).unwrap();
        }
        for (atomic, old) in steps!($word) {
            assert_holds(old);
            $remote.start_atomic($offset, atomic).wait().unwrap();
        }
        assert_holds(0);
    };
}

fn check_as_peer(remote: &RemoteRegion) {
    check_steps!(remote, u64, 8);
    check_steps!(remote, u32, 8);
    check_steps!(remote, u32, 12);
    assert_eq!(remote.fetch_add(0, 3).unwrap(), 0);
    assert_eq!(remote.compare_swap(0, 3, 0).unwrap(), 3);
}

fn check_as_owner(region: &Region) {
    for (atomic, old) in steps!(u64) {
        assert_eq!(region.fetch(8, atomic).unwrap(), old, "{atomic:?}");
    }
    for (atomic, old) in steps!(u32) {
        assert_eq!(region.fetch(12, atomic).unwrap(), old, "{atomic:?}");
        assert_eq!(region.fetch(8, Atomic::Or(0u32)).unwrap(), 0);
    }
}

fn the_cpu_gives_each_atomic_its_result(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            owner.offer_each(64).iter().for_each(check_as_owner);
            owner.sync();
        },
        |user| {
            let remotes = user.unpack_each();
            user.sync();
            remotes.iter().for_each(check_as_peer);
        },
    );
}

fn on_adapter(context: &Context) -> Region {
    context.region_builder(Access::ALL).adapter_atomics(true).build(64).unwrap()
}

#[test]
#[ignore = "needs an RDMA device: run it with tools/lab-test"]
fn an_adapter_gives_the_same_results_over_any_transport() {
    for transport in [Transport::Verbs, Transport::Shm, Transport::Tcp] {
        if transport == Transport::Shm && on_two_hosts() {
            continue;
        }
        Test::on(transport).pair(
            |owner| {
                check_as_owner(&owner.offer_region(on_adapter(&owner.context)));
                owner.sync();
            },
            |user| {
                let remote = user.unpack();
                user.sync();
                check_as_peer(&remote);
                let signal = remote.put_signal(0, "", Signal::add(8, 1));
                assert_error(signal, ErrorKind::Unsupported, &["Signal::set"]);
            },
        );
    }
}

#[test]
fn adapter_atomics_need_a_device() {
    Test::on(Transport::Shm).run(1, |process| {
        let builder = process.context().region_builder(Access::ALL);
        let has_device = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|d| d.count() > 0);
        match builder.adapter_atomics(true).build(8) {
            Ok(_) => assert!(has_device),
            refused => assert_error(refused, ErrorKind::Unsupported, &["RDMA"]),
        }
    });
}

/// Rank 0 owns a word of each width, and every rank adds to them, each peer over its transport.
fn add_together(test: Test, peers: [Transport; 2], region: impl Fn(&Context) -> Region) {
    let count = if in_lab() { 200 } else { 10_000 };
    test.run(3, |process| {
        let transports = peers.get(process.rank.wrapping_sub(1));
        let context = process
            .context_with(&[("transports", transports.map_or("shm,verbs,tcp", |t| t.name()))]);
        let worker = context.worker().unwrap();
        if process.rank == 0 {
            let (region, listener) = (region(&context), process.listen(&worker));
            let _endpoints = [listener.accept().unwrap(), listener.accept().unwrap()];
            (1..3).for_each(|rank| process.peer(rank).tell_key(&region.key()));
            process.barrier();
            for _ in 0..count {
                // Otherwise the owner would finish before the peers have started.
                std::thread::yield_now();
                region.fetch(0, Atomic::Add(1u64)).unwrap();
                region.fetch(12, Atomic::Add(1u32)).unwrap();
            }
            process.barrier();
            assert_eq!(region.load(0).unwrap(), 3 * count);
            assert_eq!(u64::from(region.fetch(12, Atomic::Or(0u32)).unwrap()), 3 * count);
        } else {
            let remote = process.connect(&worker).unpack(&process.peer(0).hear_key()).unwrap();
            process.barrier();
            let mut least = 0;
            for _ in 0..count {
                remote.atomic(12, Atomic::Add(1u32)).unwrap();
                let old = remote.fetch_add(0, 1).unwrap();
                assert!(old >= least, "the word went back to {old}");
                least = old + 1;
            }
            remote.flush().unwrap();
            process.barrier();
        }
    });
}

/// Rank 2 shares the owner's host, in the lab too.
fn an_owner_and_two_peers_lose_no_addition(transport: Transport) {
    let region = |context: &Context| context.region(64, Access::ATOMIC).unwrap();
    add_together(Test::on(transport), [transport, Transport::Shm], region);
}

#[test]
#[ignore = "needs an RDMA device: run it with tools/lab-test"]
fn an_adapter_loses_no_addition_of_an_owner_a_verbs_peer_and_a_shm_peer() {
    add_together(Test::on(Transport::Verbs), [Transport::Verbs, Transport::Shm], on_adapter);
}

#[test]
fn atomics_of_both_widths_on_one_word_exclude_each_other() {
    const COUNT: u32 = 200_000;
    let region = Context::new().unwrap().region(8, Access::ATOMIC).unwrap();
    std::thread::scope(|scope| {
        // The top bit of the low half, which the other thread's counts never reach.
        let flip = || region.fetch(0, Atomic::Xor(1u32 << 31)).unwrap() >> 31;
        scope.spawn(|| (0..COUNT).for_each(|_| _ = region.fetch(0, Atomic::Add(1u64 << 32 | 1))));
        for round in 0..COUNT {
            region.fetch(4, Atomic::Add(1u32)).unwrap();
            assert_eq!(flip(), round % 2);
        }
    });
    assert_eq!(region.load(0).unwrap(), u64::from(2 * COUNT) << 32 | u64::from(COUNT));
}

fn compare_and_swap_makes_a_lock(transport: Transport) {
    let (count, take) = (rounds(1000) as u64, Atomic::CompareSwap { expected: 0u64, new: 1 });
    Test::on(transport).pair(
        |owner| {
            let region = owner.offer(16);
            owner.sync();
            for _ in 0..count {
                while region.fetch(0, take).unwrap() != 0 {
                    std::thread::yield_now();
                }
                region.write(8, &[region.load(8).unwrap() + 1]).unwrap();
                region.fetch(0, Atomic::Swap(0u64)).unwrap();
                std::thread::yield_now();
            }
            owner.sync();
            assert_eq!(region.load(8).unwrap(), 2 * count);
        },
        |user| {
            let (remote, mut value) = (user.unpack(), [0u64]);
            user.sync();
            for _ in 0..count {
                while remote.fetch(0, take).unwrap() != 0 {}
                remote.get(8, &mut value).unwrap();
                remote.put(8, &[value[0] + 1]).unwrap();
                remote.fence().unwrap();
                remote.atomic(0, Atomic::Swap(0u64)).unwrap();
                remote.fence().unwrap();
            }
            remote.flush().unwrap();
            user.sync();
        },
    );
}
