//! How threads wait: many on one worker, for many words, and on a busy host.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::thread;

use farside::ErrorKind::Cancelled;
use farside::{Access, Endpoint, Message, Shared, Signal, Transport, Until, Worker};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use crate::cases::{MOMENT, rounds};
use crate::on_every_transport;
use crate::support::{Process, Test, assert_error, eventually, pattern};

on_every_transport!(
    a_completion_wakes_only_its_own_waiter,
    sleepers_run_handlers_after_others_have_left,
    each_wait_on_a_word_ends_with_its_own_value,
    thirty_thousand_words_can_be_awaited,
    a_wait_on_a_busy_cpu_sleeps,
);

/// How often a thread of this process has gone to sleep.
fn sleeps(thread: impl std::fmt::Display) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

fn connect(process: &Process) -> (Worker<Shared>, Endpoint<Shared>) {
    let worker = process.context().shared_worker().unwrap();
    let endpoint = match process.rank {
        0 => process.listen(&worker).accept().unwrap(),
        _ => process.connect(&worker),
    };
    (worker, endpoint)
}

fn exchange(process: &Process, endpoint: &Endpoint<Shared>, count: usize) {
    for _ in 0..count {
        if process.rank == 0 {
            endpoint.send(0, "").unwrap();
        }
        endpoint.recv(0, &mut [0u8; 0]).unwrap();
        if process.rank == 1 {
            endpoint.send(0, "").unwrap();
        }
    }
}

fn a_completion_wakes_only_its_own_waiter(transport: Transport) {
    const THREADS: u64 = 30;
    let count = rounds(2000);
    Test::on(transport).run(2, |process| {
        let (_worker, endpoint) = connect(process);
        if process.rank == 1 {
            exchange(process, &endpoint, count);
            for _ in 0..THREADS {
                endpoint.send(process.peer(0).hear_number(), "").unwrap();
            }
            return process.barrier();
        }
        thread::scope(|scope| {
            let block = |tag| {
                let (endpoint, (tell, hear)) = (&endpoint, channel());
                let thread = scope.spawn(move || {
                    tell.send(gettid().as_raw_nonzero()).unwrap();
                    endpoint.recv(tag, &mut [0u8; 0]).unwrap();
                });
                (tag, hear.recv().unwrap(), thread)
            };
            let mut blocked: Vec<_> = (1..=THREADS).map(block).collect();
            let ids: Vec<_> = blocked.iter().map(|&(_, id, _)| id).collect();
            let counts = || ids.iter().map(sleeps).collect::<Vec<_>>();
            eventually("all sleep", || {
                let before = counts();
                thread::sleep(MOMENT);
                !before.contains(&0) && before == counts()
            });
            let before = counts();
            exchange(process, &endpoint, count);
            let woken = before.iter().zip(counts()).filter(|&(&then, now)| now > then).count();
            assert!(woken < 10, "{woken} threads woke");

            // Whichever of them was watching the worker, another takes its place.
            fastrand::Rng::with_seed(1).shuffle(&mut blocked);
            for (tag, _, thread) in blocked {
                process.peer(1).tell_number(tag);
                thread.join().unwrap();
            }
        });
        process.barrier();
    });
}

fn sleepers_run_handlers_after_others_have_left(transport: Transport) {
    const THREADS: u64 = 4;
    Test::on(transport).run(2, |process| {
        let (worker, endpoint) = connect(process);
        let answer = |message: Message<Shared>| message.endpoint().unwrap().send(9, "").unwrap();
        worker.on_message(1, answer).unwrap();
        process.barrier();
        if process.rank == 0 {
            thread::scope(|scope| {
                for (tag, endpoint) in (1..=THREADS).zip(std::iter::repeat(&endpoint)) {
                    scope.spawn(move || endpoint.recv(tag, &mut [0u8; 0]).unwrap());
                    thread::sleep(MOMENT / 10);
                }
                exchange(process, &endpoint, rounds(500));
            });
        } else {
            exchange(process, &endpoint, rounds(500));
            for tag in 1..=THREADS {
                thread::sleep(MOMENT);
                endpoint.send_active(1, &[], "").unwrap();
                endpoint.recv(9, &mut [0u8; 0]).unwrap();
                endpoint.send(tag, "").unwrap();
            }
        }
        process.barrier();
    });
}

fn each_wait_on_a_word_ends_with_its_own_value(transport: Transport) {
    use Until::{AtLeast, Equal, NotEqual};
    Test::on(transport).pair(
        |owner| {
            for region in owner.offer_each(8) {
                let start = |until| owner.endpoint.start_wait_until(&region, 0, until);
                let mut waits = [NotEqual(0), Equal(3), AtLeast(4), AtLeast(9), Equal(2)]
                    .map(start)
                    .into_iter();
                let cancelled = start(Equal(3));
                cancelled.cancel();
                drop(start(AtLeast(1)));
                for (value, ended) in [(3, 2), (5, 1), (9, 1), (2, 1)] {
                    assert!(!waits.as_slice().iter().any(|wait| wait.is_done()));
                    owner.tell_number(value);
                    waits.by_ref().take(ended).for_each(|it| assert_eq!(it.wait().unwrap(), value));
                }
                assert_error(cancelled.wait(), Cancelled, &[]);
                assert_eq!(start(NotEqual(0)).wait().unwrap(), 2);
            }
        },
        |writer| {
            for remote in writer.unpack_each() {
                for _ in 0..4 {
                    remote.put_signal(0, "", Signal::set(0, writer.hear_number())).unwrap();
                }
            }
        },
    );
}

/// With a look at every word for each wait, this takes far longer than its limit.
fn thirty_thousand_words_can_be_awaited(transport: Transport) {
    let count = rounds(30_000);
    let order = || (0..count).map(move |index| index * 7919 % count);
    Test::on(transport).pair(
        |owner| {
            // The key starts within the region, and the first word is not in it.
            let region = owner.context.region(8 + 8 * count, Access::ALL).unwrap();
            let queue = owner.worker.completion_queue().unwrap();
            for index in 0..count {
                let wait = owner.worker.start_wait_until(&region, 8 + 8 * index, Until::AtLeast(1));
                queue.push(wait, move |value| (index, value.unwrap())).unwrap();
            }
            owner.tell_key(&region.grant(8.., Access::ALL).unwrap());
            let mut ended = vec![false; count];
            while let Some((index, value)) = queue.wait().unwrap() {
                assert!(value == index as u64 + 1 && !std::mem::replace(&mut ended[index], true));
            }
            assert!(!ended.contains(&false));
        },
        |writer| {
            let remote = writer.unpack();
            for (step, index) in order().enumerate() {
                let (offset, value) = (8 * index, index as u64 + 1);
                // A write that is no signal is seen too.
                match step % 100 {
                    99 => remote.atomic(offset, farside::Atomic::Swap(value)).unwrap(),
                    _ => remote.put_signal(0, "", Signal::set(offset, value)).unwrap(),
                }
            }
            remote.flush().unwrap();
        },
    );
}

/// A thread that yields to one that computes loses a time slice, and one that sleeps does not.
fn a_wait_on_a_busy_cpu_sleeps(transport: Transport) {
    let count = rounds(400);
    Test::on(transport).run(2, |process| {
        let (_worker, endpoint) = connect(process);
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
        sched_setaffinity(None, &one).unwrap();
        let (is_over, own) = (AtomicBool::new(false), gettid().as_raw_nonzero());
        let slept = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::black_box(pattern(1, 4096));
                }
            });
            process.barrier();
            let before = sleeps(own);
            exchange(process, &endpoint, count);
            is_over.store(true, Relaxed);
            sleeps(own) - before
        });
        if process.rank == 0 {
            let total = slept + process.peer(1).hear_number();
            assert!(total > count as u64 / 10, "{count} round trips took {total} sleeps");
        } else {
            process.peer(0).tell_number(slept);
        }
        process.barrier();
    });
}
