//! Started collectives and plans.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::Cell;
use std::future::Future;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use farside::{Collective, ErrorKind, Foreign, Op, Team};
use rustix::time::{ClockId, clock_gettime};

use crate::job::{LAYOUTS, Layout, hold, report, team_job, variable};
use crate::seccomp::deny;

/// Calls end in order, and a detached one drops its buffer when it ends. So this thread can sleep
/// for just as long as the calls so far take, without a call that might do the work itself.
pub fn sleep_until_all_is_done(team: &Team) {
    struct Signal(mpsc::Sender<()>);
    impl Drop for Signal {
        fn drop(&mut self) {
            _ = self.0.send(());
        }
    }
    let (sender, ended) = mpsc::channel();
    // SAFETY: there are no bytes.
    let nothing = unsafe { Foreign::new(std::ptr::null_mut(), 0, Signal(sender)) };
    drop(team.start_in_place(&Collective::barrier(), nothing));
    ended.recv().unwrap();
}

#[test]
fn a_started_16_mib_allreduce_is_done_at_the_first_look() {
    let job = team_job(|team| {
        // Rank 0 is asleep by the time that the other comes, so none of the work is done within its start.
        std::thread::sleep(Duration::from_millis(100 * team.rank() as u64));
        let pending = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1f32; 4 << 20]);
        sleep_until_all_is_done(&team);
        assert!(pending.is_done());
        assert!(pending.wait().unwrap().iter().all(|sum| *sum == 2.0));
    });
    job.on(Layout::Shm).run(2);
    job.on(Layout::Tcp).run(2);
}

#[test]
fn many_collectives_in_flight_can_be_awaited_in_any_order_from_any_thread() {
    let job = team_job(|team| {
        let start = |index: usize| {
            team.start_in_place(&Collective::allreduce(Op::Sum), vec![index as u32; index * 400])
        };
        let all: Vec<_> = (0..60).map(start).collect();
        std::thread::scope(|scope| {
            for (index, pending) in all.into_iter().enumerate().rev() {
                match index % 10 {
                    0 => drop(pending),
                    1 => std::mem::forget(pending),
                    _ => drop(scope.spawn(move || {
                        assert_eq!(pending.wait().unwrap(), vec![4 * index as u32; index * 400])
                    })),
                }
            }
            team.barrier().unwrap();
        });
    });
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(4)));
}

#[test]
fn a_plan_is_made_while_another_thread_waits_in_a_blocking_call() {
    let job = team_job(|team| {
        let other = team.endpoint(1 - team.rank()).unwrap();
        let plan = || team.plan_in_place(&Collective::allreduce(Op::Sum), vec![1u8]).unwrap();
        let mut plan = std::thread::scope(|scope| {
            if team.rank() == 1 {
                other.recv(0, &mut [0u8; 0]).unwrap();
            }
            scope.spawn(|| team.barrier().unwrap());
            std::thread::sleep(Duration::from_millis(100));
            let plan = plan();
            other.send(0, &[0u8; 0]).unwrap();
            plan
        });
        plan.start().unwrap();
        assert_eq!(plan.into_buffers(), [2]);
    });
    job.run(2);
}

#[test]
fn short_calls_of_a_busy_thread_and_of_others_take_turns() {
    let job = team_job(|team| {
        let (team, sum) = (&team, Collective::allreduce(Op::Sum));
        // All calls are alike, so ranks agree in whatever order their threads come.
        let add = || {
            let mut data = [team.rank() as u32 + 1];
            team.allreduce(&mut data, Op::Sum).unwrap();
            assert_eq!(data, [3]);
        };
        (0..1000).for_each(|_| add());
        // A sandbox may close in at any time.
        if variable("FARSIDE_TEST_SANDBOX") {
            deny(&[libc::SYS_membarrier]);
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..100 {
                    std::thread::sleep(Duration::from_micros(500));
                    add();
                    let started = team.start_in_place(&sum, vec![team.rank() as u32 + 1]);
                    assert_eq!(started.wait().unwrap(), [3]);
                }
            });
            (0..50_000).for_each(|_| add());
        });
    });
    for sandbox in [false, true] {
        job.on(Layout::Shm).env("FARSIDE_TEST_SANDBOX", sandbox).run(2);
    }
}

#[test]
fn a_pending_collective_is_a_future() {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let job = team_job(|team| {
        std::thread::sleep(Duration::from_millis(50 * team.rank() as u64));
        let mut buffer = team.context().buf(2).unwrap();
        buffer[team.rank()] = 5 + team.rank() as u8;
        let mut future = pin!(team.start_in_place(&Collective::<u8>::allgather(), buffer));
        let waker = Arc::new(Unpark(std::thread::current())).into();
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(buffer) => break assert_eq!(buffer.unwrap()[..], [5, 6]),
                Poll::Pending => std::thread::park(),
            }
        }
    });
    job.run(2);
}

#[test]
fn a_waker_that_panics_stops_no_later_collective() {
    struct Panicking;
    impl Wake for Panicking {
        fn wake(self: Arc<Self>) {
            panic!("as the test wants");
        }
    }
    let job = team_job(|team| {
        // Rank 1 starts only once rank 0's waker is in place.
        let other = team.endpoint(1 - team.rank()).unwrap();
        if team.rank() == 1 {
            other.recv(0, &mut [0u8; 0]).unwrap();
        }
        let mut future = pin!(team.start_in_place(&Collective::barrier(), ()));
        if team.rank() == 0 {
            let waker = Arc::new(Panicking).into();
            assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            other.send(0, &[0u8; 0]).unwrap();
        }
        sleep_until_all_is_done(&team);
    });
    job.run(2);
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Allocation) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Allocation) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

/// A message of `long` bytes must be one that waits for its receive.
pub fn repeat_without_allocating(team: Team, long: usize) {
    let sum = Collective::allreduce(Op::Sum);
    let mut plan = team.plan(&sum, vec![0u64; long / 50], vec![0; long / 50]).unwrap();
    let mut spread = team.plan_in_place(&Collective::broadcast(1), vec![0u8; long]).unwrap();
    let mut large = vec![0u8; long / 20];
    // Queues grow to their size at first, and a long stall is looked into, so one clean batch counts.
    let mut batches = (0..20).map(|_| {
        let before = ALLOCATIONS.get();
        for step in 0..5 {
            plan.buffers().0.fill(step);
            plan.start().unwrap();
            spread.start().unwrap();
            plan.wait().unwrap();
            spread.wait().unwrap();
            assert!(plan.buffers().1.iter().all(|sum| *sum == 2 * step));
            team.allreduce(&mut [1.0], Op::Sum).unwrap();
            team.allreduce(&mut large, Op::Max).unwrap();
        }
        ALLOCATIONS.get() - before
    });
    let is_free = |allocations: usize| {
        let mut most = [allocations as u64];
        team.allreduce(&mut most, Op::Max).unwrap();
        most == [0]
    };
    assert!(batches.any(is_free), "every batch allocated");
    plan.buffers().1.pop();
    assert_eq!(plan.start().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(plan.wait().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_plan_and_a_repeated_blocking_call_allocate_nothing() {
    let job = team_job(|team| repeat_without_allocating(team, 1_100_000));
    job.on(Layout::Shm).run(2);
    job.on(Layout::Tcp).run(2);
}

#[test]
fn started_messages_on_a_teams_worker_allocate_nothing() {
    let job = team_job(|team| {
        let other = team.endpoint(1 - team.rank()).unwrap();
        let mut buffers = [(); 4].map(|()| vec![7u8; 24]);
        let mut exchange = || {
            let [first, second, third, fourth] = std::mem::take(&mut buffers);
            let receives = [other.start_recv(1, first), other.start_recv(2, second)];
            team.barrier().unwrap();
            let sends = [other.start_send(2, third), other.start_send(1, fourth)];
            let [first, second] = receives.map(|it| it.wait().unwrap().buffer);
            let [third, fourth] = sends.map(|it| it.wait().unwrap());
            buffers = [first, second, third, fourth];
        };
        (0..500).for_each(|_| exchange());
        let before = ALLOCATIONS.get();
        (0..1000).for_each(|_| exchange());
        let made = ALLOCATIONS.get() - before;
        assert!(made < 100, "1000 exchanges allocated {made} times");
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn a_plan_that_a_failed_team_refuses_does_not_report_its_last_success() {
    let job = team_job(|team| {
        let sum = Collective::allreduce(Op::Sum);
        let mut plans = [1, 100_000].map(|len| team.plan_in_place(&sum, vec![1u8; len]).unwrap());
        for plan in &mut plans {
            plan.start().and_then(|()| plan.wait()).unwrap();
        }
        let other = team.endpoint(1 - team.rank()).unwrap();
        other.send(0, &[0u8; 0]).and_then(|()| other.recv(0, &mut [0u8; 0])).unwrap();
        team.abort("a test");
        for plan in &mut plans {
            assert!(plan.start().is_err() && plan.wait().is_err());
        }
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn started_calls_and_counts_that_keep_changing_allocate_nothing() {
    let job = team_job(|team| {
        let (me, mut step) = (team.rank(), 0);
        let (input, mut output) = (vec![1u8; 400_000], vec![0u8; 400_000]);
        let mut owned = [vec![0u64], vec![0; 3], vec![0; 3]];
        let mut calls = || {
            step += 1;
            let [one, from, to] = std::mem::take(&mut owned);
            let first = team.start_in_place(&Collective::allreduce(Op::Sum), one);
            let second = team.start(&Collective::alltoallv(&[1; 3], &[1; 3]), from, to);
            let (from, to) = second.wait().unwrap();
            owned = [first.wait().unwrap(), from, to];

            let counts = [step, 2 * step, 5];
            let (own, all) = (counts[me], counts.iter().sum());
            for gather in [Collective::allgatherv(&counts), Collective::gatherv(&counts, 1)] {
                team.run(&gather, &input[..own], &mut output[..all]).unwrap();
            }
            team.run(&Collective::scatterv(&counts, 2), &input[..all], &mut output[..own]).unwrap();
            for least in [0, 100_000] {
                let (counts, starts) = ([least + step; 3], [260_000, 130_000, 0]);
                let alltoallv = Collective::alltoallv(&counts, &counts);
                let displaced =
                    alltoallv.input_displacements(&starts).output_displacements(&starts);
                team.run(&displaced, &input, &mut output).unwrap();
            }
        };
        // Queues grow to their size at first, and a long stall is looked into, so one clean batch counts.
        let is_clean = |_| {
            let before = ALLOCATIONS.get();
            (0..10).for_each(|_| calls());
            let mut most = [ALLOCATIONS.get() - before];
            team.allreduce(&mut most, Op::Max).unwrap();
            most == [0]
        };
        assert!((0..40).any(is_clean), "every batch allocated");
    });
    job.on(Layout::Shm).run(3);
}

#[test]
fn a_short_call_that_nobody_waits_for_ends_after_a_run_of_those_awaited() {
    let job = team_job(|team| {
        for run in [0, 1, 300, 3000] {
            for _ in 0..run {
                team.start_in_place(&Collective::barrier(), ()).wait().unwrap();
            }
            std::thread::sleep(Duration::from_millis(5 * team.rank() as u64));
            // The second is posted only once the first has ended.
            let unawaited = [(); 2].map(|()| team.start_in_place(&Collective::barrier(), ()));
            let (other, mut word) = (team.endpoint(1 - team.rank()).unwrap(), [0u8; 0]);
            if team.rank() == 0 {
                other.recv(0, &mut word).unwrap();
            }
            unawaited.into_iter().for_each(|pending| pending.wait().unwrap());
            if team.rank() == 1 {
                other.send(0, &word).unwrap();
            }
        }
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn a_wait_that_times_out_cancels_nothing_and_an_idle_waiter_sleeps() {
    let job = team_job(|team| {
        team.barrier().unwrap();
        if team.rank() == 1 {
            hold();
            return team.allreduce(&mut [2u8], Op::Sum).unwrap();
        }
        let pending = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1u8]);
        assert!(!pending.wait_timeout(Duration::from_millis(100)));
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = used();
        assert!(!pending.wait_timeout(Duration::from_millis(1500)));
        report((used() - before).as_micros());
        assert_eq!(pending.wait().unwrap(), [3]);
    });
    for mut ranks in [Layout::Shm, Layout::Tcp].map(|layout| job.on(layout).start(2, 0..2)) {
        let micros: u64 = ranks.0[0].next_report().parse().unwrap();
        // Five times the 1% that is promised.
        assert!(micros < 75_000, "an idle waiter used {micros} us in 1.5 s");
        ranks.0[1].release();
        ranks.finish();
    }
}

#[test]
fn a_waiting_call_polls_the_hook_that_another_rank_depends_on() {
    let job = team_job(|team| {
        let other = team.endpoint(1 - team.rank()).unwrap();
        if team.rank() == 0 {
            let calls = std::sync::atomic::AtomicUsize::new(0);
            let hook = move || {
                if calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 20 {
                    other.send(0, "go").unwrap();
                }
            };
            team.while_waiting(hook).unwrap();
            team.while_waiting(|| {}).unwrap_err();
        } else {
            other.recv(0, &mut [0u8; 2]).unwrap();
        }
        team.barrier().unwrap();
    });
    job.on(Layout::Shm).run(2);
    job.on(Layout::Tcp).run(2);
}
