//! Teams that lose ranks and go on.

use std::time::Duration;

use farside::{ErrorKind, Op, Team};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};

use crate::job::{Job, LAYOUTS, Layout, hold, report, team_job, variable};
use crate::reference::check_all;

const SIZE: usize = 8;

/// Sums a bit for each rank, and shrinks after each error, until only the survivors are left. Reports
/// each list of lost ranks, by their first numbers.
fn sum_and_shrink(mut team: Team) {
    let (own, mut members) = (1u32 << team.rank(), Vec::from_iter(0..SIZE));
    let survivors: usize = variable("FARSIDE_TEST_SURVIVORS");
    let fuse = std::env::var("FARSIDE_TEST_FUSE").ok().map(|micros| micros.parse().unwrap());
    report("running");
    let mut counts = [1, 5000, 100_000].into_iter().cycle();
    let mut left = 3;
    while left > 0 {
        let mut data = vec![own; counts.next().unwrap()];
        if team.allreduce(&mut data, Op::Sum).is_ok() {
            let expected = members.iter().map(|rank| 1 << rank).sum();
            assert!(data.iter().all(|sum| *sum == expected));
            left -= usize::from(team.size() == survivors);
            continue;
        }
        if let Some(micros) = fuse {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(micros));
                kill_process(getpid(), Signal::KILL)
            });
        }
        let (smaller, lost) = team.shrink().unwrap();
        report(format_args!("{:?}", Vec::from_iter(lost.iter().map(|rank| members[*rank]))));
        lost.iter().rev().for_each(|rank| _ = members.remove(*rank));
        assert_eq!((1 << members[smaller.rank()], members.len()), (own, smaller.size()));
        (team, counts) = (smaller, [1, 5000, 100_000].into_iter().cycle());
    }
    report(format_args!("{members:?}"));
}

fn kill_one_or_two(job: &Job, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut ranks = Vec::from_iter(0..SIZE);
    // The lowest ranks lead and coordinate, so half of the runs pick from them.
    random.shuffle(&mut ranks[..if seed % 4 < 2 { 2 } else { SIZE }]);
    let (victims, survivors) = ranks.split_at_mut(if seed.is_multiple_of(3) { 1 } else { 2 });
    let mut job =
        job.on(random.choice(LAYOUTS).unwrap()).env("FARSIDE_TEST_SURVIVORS", survivors.len());
    // A second victim dies at any time, or else just as the ranks shrink.
    let has_fuse = victims.len() == 2 && seed % 2 == 1;
    if has_fuse {
        job = job.env_of(victims[1], "FARSIDE_TEST_FUSE", random.u64(..20_000));
    }
    let processes = job.start(SIZE, 0..SIZE).0;
    processes.iter().for_each(|rank| assert_eq!(rank.next_report(), "running"));
    for (victim, most) in victims.iter().zip([50, 400]).take(if has_fuse { 1 } else { 2 }) {
        std::thread::sleep(Duration::from_micros(random.u64(..most * 1000)));
        processes[*victim].signal(Signal::KILL);
    }
    survivors.sort_unstable();
    let mut processes: Vec<_> = processes.into_iter().map(Some).collect();
    let reports: Vec<_> =
        survivors.iter().map(|rank| processes[*rank].take().unwrap().finish()).collect();
    assert!(reports.iter().all(|own| *own == reports[0]), "seed {seed}: {reports:?}");
    assert_eq!(*reports[0].last().unwrap(), format!("{survivors:?}"), "seed {seed}");
}

/// `FARSIDE_TEST_RUNS=200` makes it thorough.
#[test]
fn survivors_agree_shrink_and_get_the_right_sum_whenever_ranks_are_killed() {
    let job = team_job(|team| sum_and_shrink(team));
    let runs = std::env::var("FARSIDE_TEST_RUNS").map_or(6, |runs| runs.parse().unwrap());
    (0..runs).for_each(|seed| kill_one_or_two(&job, seed));
}

#[test]
fn a_rank_that_has_dropped_the_team_is_lost_and_a_team_shrinks_only_once() {
    let job = team_job(|whole| {
        let team = whole.split(0, -(whole.rank() as i64)).unwrap();
        if whole.rank() == 0 {
            drop(team);
        } else {
            let (smaller, lost) = team.shrink().unwrap();
            assert_eq!((lost, smaller.rank()), (vec![3], team.rank()));
            assert_eq!(team.shrink().unwrap_err().kind(), ErrorKind::InvalidInput);
            team.barrier().unwrap_err();
            let (same, lost) = smaller.shrink().unwrap();
            assert!(lost.is_empty());
            check_all(&same, 5, 0..3);
        }
        whole.barrier().unwrap();
    });
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(4)));
}

#[test]
fn survivors_go_on_without_a_stopped_rank_which_cannot_harm_them_when_it_resumes() {
    let job = team_job(|team| {
        report("running");
        while team.barrier().is_ok() {}
        let shrunk = team.shrink();
        if team.rank() == 2 {
            return report(shrunk.map_or(0, |(team, _)| team.size()));
        }
        let (smaller, lost) = shrunk.unwrap();
        report(format_args!("{lost:?}"));
        hold();
        check_all(&smaller, 5, 0..3);
    });
    let mut ranks = job.on(Layout::Shm).env("FARSIDE_PEER_TIMEOUT", "2s").start(4, 0..4);
    ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "running"));
    let stopped = ranks.0.remove(2);
    stopped.signal(Signal::STOP);
    ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "[2]"));
    stopped.signal(Signal::CONT);
    assert!(["0", "1"].contains(&&*stopped.finish().concat()));
    ranks.0.iter_mut().for_each(|rank| rank.release());
    ranks.finish();
}
