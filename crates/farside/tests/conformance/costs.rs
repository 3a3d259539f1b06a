//! What an operation or an endpoint may cost, by counting and never by the clock.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use farside::{Atomic, Counters, Endpoint, Piece, RemoteRegion, Signal, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::cases::{KIB, contents, rounds};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_same, eventually, in_lab, pattern};

on_every_transport!(small_operations_do_not_allocate, an_idle_endpoint_takes_at_most_64_kib);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// A queue may still grow now and then, but not once in ten operations.
#[track_caller]
fn assert_no_allocation_each(count: usize, mut operation: impl FnMut()) {
    (0..10).for_each(|_| operation());
    let mut made = 0;
    // A round in the lab is so short that one growth, or one heartbeat, can spoil it.
    let is_frugal = (0..4).any(|_| {
        let before = ALLOCATIONS.get();
        (0..count).for_each(|_| operation());
        made = ALLOCATIONS.get() - before;
        made < count / 10
    });
    assert!(is_frugal, "{count} operations allocated {made} times");
}

fn small_operations_do_not_allocate(transport: Transport) {
    let count = rounds(1000);
    Test::on(transport).pair(
        |owner| {
            owner.offer_each(64);
            let mut word = [0u64];
            while owner.endpoint.recv(1, &mut word).is_ok() {
                std::thread::sleep(Duration::from_millis(word[0]));
                owner.endpoint.send(1, &word).unwrap();
            }
        },
        |user| {
            let (endpoint, buffer) = (&user.endpoint, Cell::new(vec![0u64]));
            for remote in user.unpack_each() {
                assert_no_allocation_each(count, || {
                    remote.put(0, &[1u64]).unwrap();
                    remote.put_signal(0, &[1u64], Signal::add(8, 1)).unwrap();
                    remote.atomic(16, Atomic::Xor(1u32)).unwrap();
                    remote.flush().unwrap();
                    remote.get(0, &mut [0u64]).unwrap();
                    remote.fetch_add(24, 1).unwrap();
                    buffer.set(remote.start_put(0, buffer.take()).wait().unwrap());
                    buffer.set(remote.start_get(0, buffer.take()).wait().unwrap());
                });
                assert_no_allocation_each(count, || {
                    remote.start_put(0, user.context.buf(8).unwrap()).on_complete(drop);
                    user.worker.progress().unwrap();
                });
            }
            // An answer that is late finds this side asleep.
            for (count, delay) in [(count, 0u64), (50, 3)] {
                assert_no_allocation_each(count, || {
                    let reply = endpoint.start_recv(1, buffer.take());
                    endpoint.send(1, &[delay]).unwrap();
                    buffer.set(reply.wait().unwrap().buffer);
                });
            }
            endpoint.close().unwrap();
        },
    );
}

/// From here on, any system call of this thread but its own exit kills the process.
fn forbid_system_calls() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

    let rule = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ, libc::SYS_exit as u32, 1),
        rule(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        rule(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
    ];
    let filter = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the filter.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
}

#[test]
fn small_shm_operations_make_no_system_call() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    Test::on(Transport::Shm).run(2, |process| {
        let (context, line) = (process.context(), process.peer(1 - process.rank));
        if process.rank == 0 {
            let region = context.region(64, farside::Access::ALL).unwrap();
            let _endpoint = process.listen(&context.worker().unwrap()).accept().unwrap();
            line.tell_key(&region.key());
            line.sync();
            return assert_eq!([8, 16].map(|offset| region.load(offset).unwrap()), [10_000; 2]);
        }
        let (address, key) = (line.hear_text(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            let endpoint = context.worker().unwrap().connect(address).unwrap();
            let (remote, mut buffer) =
                (endpoint.unpack(&key.1.recv().unwrap()).unwrap(), vec![0u64]);
            forbid_system_calls();
            for round in 0..10_000 {
                remote.put(0, &[round]).unwrap();
                buffer = remote.start_get(0, buffer).wait().unwrap();
                remote.put_signal(0, &buffer, Signal::add(8, 1)).unwrap();
                assert_eq!(remote.fetch_add(16, 1).unwrap(), buffer[0]);
            }
            IS_DONE.store(true, SeqCst);
            // SAFETY: the thread's stack and all that it owns are leaked, and nobody joins it.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        key.0.send(line.hear_key()).unwrap();
        eventually("the operations are done", || IS_DONE.load(SeqCst));
        line.sync();
    });
}

const PUTS: usize = 2048;

/// Has `put` write the data a word at a time, and returns what that added to the counters.
fn count_puts(user: &Side, put: impl FnOnce(&RemoteRegion, &[u8])) -> [u64; 4] {
    let remote = user.unpack();
    let read = |c: Counters| [c.work_requests, c.inlined, c.posts, c.signalled];
    let before = read(user.endpoint.counters());
    put(&remote, &pattern(1, 8 * PUTS));
    remote.flush().unwrap();
    let after = read(user.endpoint.counters());
    user.sync();
    std::array::from_fn(|i| after[i] - before[i])
}

fn check_puts(owner: &Side, streams: usize) {
    for _ in 0..streams {
        let region = owner.offer(8 * PUTS);
        owner.sync();
        assert_same(&contents(&region), &pattern(1, 8 * PUTS));
    }
}

fn one_by_one(remote: &RemoteRegion, data: &[u8]) {
    data.chunks(8).enumerate().for_each(|(i, word)| remote.put(8 * i, word).unwrap());
}

#[test]
#[ignore = "needs an RDMA device: run it with tools/lab-test"]
fn small_verbs_puts_go_inline_in_chains_and_are_rarely_signalled() {
    Test::on(Transport::Verbs).pair(
        |owner| check_puts(owner, 3),
        |user| {
            let pieces: Vec<_> =
                (0..PUTS).map(|i| Piece { local: 8 * i, remote: 8 * i, len: 8 }).collect();
            let streams = [
                count_puts(user, one_by_one),
                count_puts(user, |remote, data| user.worker.gather(|| one_by_one(remote, data))),
                count_puts(user, |remote, data| remote.put_batch(data, &pieces, None).unwrap()),
            ];
            println!("requests, inlined, posts, signalled: {streams:?}");
            for (index, [requests, inlined, posts, signalled]) in streams.into_iter().enumerate() {
                assert!(inlined >= PUTS as u64 && requests < PUTS as u64 + 8, "{streams:?}");
                assert!((1..=requests / 32).contains(&signalled), "{streams:?}");
                assert!(index == 0 || (1..=requests / 8).contains(&posts), "{streams:?}");
            }
        },
    );
}

#[test]
fn gathered_tcp_puts_share_their_writes() {
    Test::on(Transport::Tcp).pair(
        |owner| check_puts(owner, 1),
        |user| {
            let gathered = |remote: &_, data: &_| user.worker.gather(|| one_by_one(remote, data));
            let [_, _, writes, _] = count_puts(user, gathered);
            assert!((1..=PUTS as u64 / 100).contains(&writes), "{writes} writes");
        },
    );
}

/// Leaves out the queues that an RDMA driver maps, whose size is the driver's choice.
fn resident_bytes() -> usize {
    let (maps, mut total) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), 0);
    let mut is_drivers = false;
    for line in maps.lines() {
        match line.split_whitespace().take(2).collect::<Vec<_>>()[..] {
            ["Rss:", kib] if !is_drivers => total += kib.parse::<usize>().unwrap() * KIB,
            [first, _] if !first.ends_with(':') => is_drivers = line.contains("/dev/infiniband/"),
            _ => {}
        }
    }
    total
}

fn driver_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("/dev/infiniband/").count()
}

fn an_idle_endpoint_takes_at_most_64_kib(transport: Transport) {
    let count = if in_lab() { 64 } else { 1000 };
    // With several rails, each has its queue pair and buffers from the start, to be there for a failover.
    Test::on(transport).set("rails", "1").run(2, |process| {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let worker = process.context().worker().unwrap();
        let listener = (process.rank == 0).then(|| process.listen(&worker));
        let address = (process.rank == 1).then(|| process.peer(0).hear_text());
        let connect = || match &listener {
            Some(listener) => listener.accept().unwrap(),
            None => worker.connect(address.as_ref().unwrap()).unwrap(),
        };
        // Both send first, which works only while every newcomer gets credit.
        let greet = |endpoint: &Endpoint| {
            endpoint.send(1, "hello").unwrap();
            endpoint.recv(1, &mut [0u8; 5]).unwrap();
        };
        // The first brings what a worker needs only once.
        let first = connect();
        greet(&first);
        let (before, queues) = (resident_bytes(), driver_mappings());
        let endpoints: Vec<_> = (0..count).map(|_| connect()).collect();
        let unused = resident_bytes().saturating_sub(before) / count;
        assert_eq!(driver_mappings(), queues, "an unused endpoint has a queue");
        process.barrier();
        endpoints.iter().for_each(greet);
        let used = resident_bytes().saturating_sub(before) / count;
        println!("each of {count} endpoints takes {unused} bytes, and {used} once it was used");
        assert!(unused.max(used) <= 64 * KIB);
        process.barrier();
    });
}
