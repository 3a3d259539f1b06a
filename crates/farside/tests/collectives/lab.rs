//! Collectives over real verbs devices: `LAB_HOSTS=2 tools/lab-test -p farside --test collectives -- lab::`.
//!
//! Both guests run each test, and start their own share of its ranks.

use std::time::Duration;

use farside::{Collective, Op, Team, Transport};
use rustix::process::Signal;

use crate::background::{repeat_without_allocating, sleep_until_all_is_done};
use crate::failures::{reduce_until_failure, strike};
use crate::hosts::check_two_hosts;
use crate::job::{Job, Layout, Ranks, hold, job, report, team_job, variable};
use crate::reference::check_all;

/// Starts this guest's half of the ranks. Each job of a boot has a `port` of its own.
pub fn start(job: &Job, size: usize, port: u16) -> Ranks {
    assert_eq!(variable::<usize>("LAB_HOSTS"), 2);
    let ranks = if is_first_host() { 0..size / 2 } else { size / 2..size };
    let job = job.env("FARSIDE_ROOT", format!("host1:{port}")).env("FARSIDE_CONNECT_TIMEOUT", "2m");
    (0..size).fold(job, |job, rank| job.env_of(rank, "FARSIDE_JOB", "lab")).start(size, ranks)
}

fn is_first_host() -> bool {
    variable::<usize>("LAB_HOST") == 1
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn four_ranks_on_two_hosts_mix_shm_and_verbs() {
    start(&team_job(|team| check_two_hosts(&team, Transport::Verbs)), 4, 7000).finish();
}

/// A whole job, from its context to its end. The first ranks to finish leave while their blocks are under way.
fn short_job() -> farside::Result<()> {
    let team = Team::from_env()?;
    let mut data = vec![team.rank() as u32; 4 * 2000];
    team.allreduce(&mut data, Op::Sum)?;
    team.run_in_place(&Collective::alltoall(), &mut data)?;
    assert!(data.iter().all(|sum| *sum == 6));
    Ok(())
}

/// `LAB_ENV=FARSIDE_TEST_RUNS=100` makes it thorough. Starting a process is slow here, so each serves all runs.
#[test]
#[ignore = "needs the lab's two hosts"]
fn no_rank_is_taken_for_lost_in_one_short_job_after_another() {
    let job = job(|| {
        for _ in 0..variable("FARSIDE_TEST_RUNS") {
            report(format_args!("{:?}", short_job()));
        }
    });
    let runs = std::env::var("FARSIDE_TEST_RUNS").map_or(2, |runs| runs.parse().unwrap());
    let (ranks, mut failures) = (start(&job.env("FARSIDE_TEST_RUNS", runs), 4, 7006), 0);
    for (run, rank) in (0..runs).flat_map(|run| ranks.0.iter().map(move |rank| (run, rank))) {
        let outcome = rank.next_report();
        println!("run {run}: {outcome}");
        failures += usize::from(outcome != "Ok(())");
    }
    ranks.finish();
    assert_eq!(failures, 0);
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn every_collective_is_right_over_verbs_alone() {
    let job = team_job(|team| {
        for (count, roots) in [(0, 0..1), (1, 0..3), (4, 1..2), (17_011, 2..3)] {
            check_all(&team, count, roots);
        }
    });
    start(&job.on(Layout::Verbs), 3, 7001).finish();
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn plans_allocate_nothing_and_advance_in_the_background_over_verbs() {
    let job = team_job(|team| {
        let pending = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1u32; 100_000]);
        sleep_until_all_is_done(&team);
        assert!(pending.is_done() && pending.wait().unwrap().iter().all(|sum| *sum == 2));
        repeat_without_allocating(team, 70_000);
    });
    start(&job.on(Layout::Verbs), 2, 7002).finish();
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn the_sends_of_a_step_are_posted_as_one_chain() {
    let job = team_job(|team| {
        let other = team.endpoint(1 - team.rank()).unwrap();
        // Its first step sends three pieces.
        let sum = Collective::allreduce(Op::Sum);
        let mut plan = team.plan_in_place(&sum, vec![0u8; 768 << 10]).unwrap();
        let mut costs = Vec::new();
        for _ in 0..16 {
            // Rank 1 starts last, so rank 0 has nothing to answer while it counts.
            if team.rank() == 1 {
                other.recv(0, &mut [0u8; 0]).unwrap();
            }
            let before = other.counters();
            plan.start().unwrap();
            let after = other.counters();
            costs.push((after.work_requests - before.work_requests, after.posts - before.posts));
            if team.rank() == 0 {
                other.send(0, &[0u8; 0]).unwrap();
            }
            plan.wait().unwrap();
        }
        // The first starts set up the queue pair and the registrations, and credit may add to any.
        eprintln!("requests and posts: {costs:?}");
        let is_chain = |&(requests, posts): &(u64, u64)| requests >= 3 && posts == 1;
        assert!(team.rank() == 1 || costs.iter().any(is_chain), "{costs:?}");
    });
    let job = job.on(Layout::Verbs).env("FARSIDE_ALGORITHMS", "allreduce=doubling");
    start(&job, 2, 7005).finish();
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn every_survivor_names_a_killed_rank_over_verbs() {
    let job = team_job(|team| reduce_until_failure(team)).env("FARSIDE_TEST_COUNT", 40_000);
    for (job, port) in [(job.on(Layout::Verbs), 7003), (job, 7004)] {
        let ranks = start(&job, 4, port);
        if is_first_host() {
            strike(ranks, 1, Signal::KILL, Duration::from_secs(10));
        } else {
            for reports in ranks.finish() {
                assert!(
                    reports.last().unwrap().starts_with("PeerLost: rank 1 is lost"),
                    "{reports:?}"
                );
            }
        }
    }
}

/// Two lost packets in a row take over 2 s to repair, which a rank that has finished must wait for.
#[test]
#[ignore = "needs the lab's two hosts"]
fn a_rank_whose_last_packets_are_lost_for_seconds_is_not_taken_for_lost() {
    let cable = |action| {
        let status = std::process::Command::new("lab-cable").args([action, "0"]).status();
        assert!(status.unwrap().success());
    };
    let job = team_job(|team| {
        let mut data = [team.rank() as u8];
        team.barrier().unwrap();
        report("running");
        hold();
        team.broadcast(&mut data, 0).unwrap();
        assert_eq!(data, [0]);
    });
    let mut ranks = start(&job.on(Layout::Verbs), 2, 7007);
    assert_eq!(ranks.0[0].next_report(), "running");
    if is_first_host() {
        cable("drop");
        ranks.0[0].release();
        std::thread::sleep(Duration::from_secs(4));
        cable("mend");
    }
    ranks.finish();
}
