//! Ranks that die, stop, leave or abort. Time limits are five times what is promised.

use std::time::{Duration, Instant};

use farside::{Collective, ErrorKind, Op, Team};
use rustix::process::Signal;

use crate::job::{LAYOUTS, Layout, Ranks, hold, report, team_job, variable};

pub fn reduce_until_failure(team: Team) {
    let mut data = vec![1u32; variable("FARSIDE_TEST_COUNT")];
    team.barrier().unwrap();
    report("running");
    loop {
        if let Err(error) = team.allreduce(&mut data, Op::Max) {
            report(format_args!("{error:?}"));
            let named = error.rank().map(|rank| format!("rank {rank} "));
            assert!(error.to_string().starts_with(&named.unwrap()));
            assert_eq!(team.barrier().unwrap_err().to_string(), error.to_string());
            return;
        }
    }
}

pub fn strike(mut ranks: Ranks, victim: usize, signal: Signal, limit: Duration) {
    ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "running"));
    let process = ranks.0.remove(victim);
    process.signal(signal);
    let start = Instant::now();
    for rank in &ranks.0 {
        let error = rank.next_report();
        assert!(error.starts_with(&format!("PeerLost: rank {victim} is lost")), "{error}");
    }
    assert!(start.elapsed() < limit, "it took {:?}", start.elapsed());
    ranks.finish();
}

#[test]
fn every_survivor_names_a_killed_rank() {
    let job = team_job(|team| reduce_until_failure(team));
    for layout in LAYOUTS {
        for (victim, count) in [(0, 1), (3, 1), (2, 300_000)] {
            let ranks = job.on(layout).env("FARSIDE_TEST_COUNT", count).start(4, 0..4);
            strike(ranks, victim, Signal::KILL, Duration::from_secs(10));
        }
    }
}

#[test]
fn every_survivor_names_a_stopped_rank_at_the_peer_timeout() {
    let job = team_job(|team| reduce_until_failure(team))
        .env("FARSIDE_TEST_COUNT", 1)
        .env("FARSIDE_PEER_TIMEOUT", "2s");
    for (layout, victim) in [(Layout::Shm, 0), (Layout::Tcp, 3)] {
        strike(job.on(layout).start(4, 0..4), victim, Signal::STOP, Duration::from_secs(10));
    }
}

#[test]
fn a_rank_that_only_computes_past_the_peer_timeout_is_not_lost() {
    let job = team_job(|team| {
        std::thread::sleep(Duration::from_secs(if team.rank() == 3 { 4 } else { 0 }));
        team.barrier().unwrap();
    });
    for ranks in
        LAYOUTS.map(|layout| job.on(layout).env("FARSIDE_PEER_TIMEOUT", "2s").start(4, 0..4))
    {
        ranks.finish();
    }
}

#[test]
fn a_sub_team_outlives_a_rank_outside_it() {
    let job = team_job(|team| {
        let part = team.split((team.rank() == 0).into(), 0).unwrap();
        let reversed = team.split(0, -(team.rank() as i64)).unwrap();
        team.barrier().unwrap();
        if team.rank() == 0 {
            std::process::exit(0);
        }
        assert_eq!(team.barrier().unwrap_err().kind(), ErrorKind::PeerLost);
        let error = reversed.barrier().unwrap_err().to_string();
        assert!(error.starts_with("rank 3 is lost, which is rank 0 of the job"), "{error}");
        crate::reference::check_all(&part, 5, 0..1);
    });
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(4)));
}

#[test]
fn a_rank_that_leaves_early_fails_only_the_calls_that_it_missed() {
    let job = team_job(|team| {
        let mut data = [team.rank() as u8];
        std::thread::sleep(Duration::from_millis(if team.rank() == 2 { 0 } else { 400 }));
        team.broadcast(&mut data, 2).unwrap();
        assert_eq!(data, [2]);
        if team.rank() != 2 {
            let error = team.barrier().unwrap_err();
            assert!(
                error.kind() == ErrorKind::Closed && error.to_string().contains("rank 2 left"),
                "{error:?}"
            );
        }
    });
    for ranks in LAYOUTS.map(|layout| job.on(layout).start(4, 0..4)) {
        ranks.finish();
    }
}

#[test]
fn a_long_broadcast_reaches_the_other_of_two_ranks_whose_root_leaves_at_once() {
    let job = team_job(|team| {
        let mut data = vec![team.rank() as u8 + 1; 40 << 10];
        // The first connects the ranks, so that the second need not wait for its reader.
        team.broadcast(&mut data.clone(), 0).unwrap();
        std::thread::sleep(Duration::from_millis(400) * team.rank() as u32);
        team.broadcast(&mut data, 0).unwrap();
        assert!(data.iter().all(|byte| *byte == 1));
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn an_abort_from_another_thread_ends_the_wait_of_every_rank() {
    let job = team_job(|team| {
        team.barrier().unwrap();
        if team.rank() == 0 {
            return hold();
        }
        let failed = std::thread::scope(|scope| {
            if team.rank() == 3 {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(500));
                    team.abort("enough\u{1b}");
                });
            }
            team.start_in_place(&Collective::allreduce(Op::Sum), vec![0u8; 1 << 20])
                .wait()
                .unwrap_err()
        });
        assert_eq!(failed.buffer.len(), 1 << 20);
        assert_eq!(team.check().unwrap_err().kind(), ErrorKind::Cancelled);
        report(format_args!("{:?}", failed.error));
    });
    for ranks in LAYOUTS.map(|layout| job.on(layout).start(4, 0..4)) {
        for rank in &ranks.0[1..] {
            let error = rank.next_report();
            assert!(
                error.starts_with("Cancelled: rank 3 aborted the team: enough")
                    && !error.contains('\u{1b}'),
                "{error}"
            );
        }
        ranks.finish();
    }
}

#[test]
fn a_handler_that_panics_inside_a_collective_fails_the_team_and_frees_its_buffers() {
    let job = team_job(|team| {
        if team.rank() == 0 {
            team.worker().on_message(1, |_| std::panic::resume_unwind(Box::new(()))).unwrap();
        }
        team.barrier().unwrap();
        let other = team.endpoint(1 - team.rank()).unwrap();
        let allreduce = || team.allreduce(&mut vec![1u8; 4 << 20], Op::Sum).unwrap_err();
        let error = if team.rank() == 0 {
            other.send(0, "ready").unwrap();
            let error = allreduce();
            other.send(0, "ended").unwrap();
            error
        } else {
            other.recv(0, &mut [0u8; 5]).unwrap();
            other.send_active(1, &[], "").unwrap();
            // Handlers run only while a call has to wait, so this rank must be late.
            other.recv(0, &mut [0u8; 5]).unwrap();
            allreduce()
        };
        assert!(error.to_string().contains("panicked on rank 0"), "{error}");
    });
    job.on(Layout::Tcp).run(2);
}

#[test]
fn a_forked_child_gets_an_error_and_harms_nothing() {
    let job = team_job(|team| {
        team.start_in_place(&Collective::barrier(), ()).wait().unwrap();
        // SAFETY: the child only calls the library, which is made for that, and then exits at once.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let kind = team.barrier().map_err(|error| error.kind());
                drop(team);
                libc::_exit((kind != Err(ErrorKind::Forked)).into());
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
        }
        crate::reference::check_all(&team, 2, 0..1);
    });
    job.run(2);
}

#[test]
fn an_abort_after_a_timeout_names_the_call_and_the_late_rank() {
    let job = team_job(|team| {
        team.endpoint(1 - team.rank()).unwrap();
        team.barrier().unwrap();
        team.send_recv(0, 1 - team.rank(), "", 1 - team.rank(), &mut [0u8; 0]).unwrap();
        if team.rank() == 0 {
            let pending = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1u8]);
            assert!(!pending.wait_timeout(Duration::from_millis(50)));
            team.abort("too late");
        }
        while team.check().is_ok() {
            std::thread::sleep(Duration::from_millis(5));
        }
        let error = team.check().unwrap_err();
        let words = "too late (in call 2, its allreduce was waiting for rank 1)";
        assert!(error.to_string().ends_with(words) && error.rank() == Some(0), "{error}");
    });
    job.on(Layout::Shm).run(2);
    job.on(Layout::Tcp).run(2);
}
