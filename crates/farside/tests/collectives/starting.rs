//! What goes wrong while a job starts, and what a team costs.

use std::fs::File;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use farside::{Access, Collective, Context, ErrorKind, Op, Team};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::job::{Layout, free_address, job, report, team_job};
use crate::joining::join_and_report;

/// Leaves the process just so many descriptors, until the result is dropped.
fn leave_descriptors(spare: usize) -> Vec<File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - spare);
    taken
}

#[test]
fn all_name_a_rank_that_runs_out_of_descriptors_and_the_cause() {
    const SPARES: [usize; 9] = [2, 3, 5, 7, 8, 9, 10, 12, 14];
    let job = job(|| {
        let context = Context::new().unwrap();
        let spare = std::env::var("FARSIDE_TEST_SPARE").ok();
        let _taken = spare.map(|spare| leave_descriptors(spare.parse().unwrap()));
        match Team::from_env_in(&context) {
            Ok(_) => report("joined"),
            Err(error) => report(format_args!("{error:?}, {:?}", error.rank())),
        }
    });
    // With more and more to spare, it runs out in the meeting, making its worker, and taking calls.
    for rank in [0, 1] {
        let start =
            |spare| job.on(Layout::Tcp).env_of(rank, "FARSIDE_TEST_SPARE", spare).start(6, 0..6);
        for (spare, ranks) in SPARES.into_iter().zip(SPARES.map(start)) {
            let reports = ranks.finish().concat();
            let is_named = |error: &String| {
                error.contains(&format!("rank {rank} could not join"))
                    && error.contains("ulimit -n")
                    && error.ends_with(&format!("Some({rank})"))
            };
            let has_joined = spare > 4 && reports == ["joined"; 6];
            assert!(
                has_joined || reports.iter().all(is_named),
                "{spare} on rank {rank}: {reports:?}"
            );
        }
    }
}

#[test]
fn a_rank_that_dies_while_the_team_forms_is_named_at_once() {
    let job = job(|| {
        report("started");
        join_and_report()
    });
    let job = job.env("FARSIDE_ROOT", free_address()).env("FARSIDE_CONNECT_TIMEOUT", "100s");
    let job = (0..5).fold(job, |job, rank| job.env_of(rank, "FARSIDE_JOB", "one"));
    let mut early = job.start(5, 0..4);
    early.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "started"));
    std::thread::sleep(Duration::from_secs(2));
    drop(early.0.remove(2));
    let (start, late) = (Instant::now(), job.start(5, [4]));
    for reports in [early.finish(), late.finish()].concat() {
        assert!(reports.last().unwrap().contains("rank 2"), "{reports:?}");
    }
    assert!(start.elapsed() < Duration::from_secs(50));
}

#[test]
fn time_that_a_starting_job_spends_stopped_does_not_count() {
    let job = job(|| {
        report("started");
        join_and_report()
    });
    let job = job.env("FARSIDE_CONNECT_TIMEOUT", "3s");
    // Each lacks a rank until it is resumed, or is stopped at some point of forming.
    let plans: [(&[usize], &[usize], u64); 5] = [
        (&[0, 1, 2], &[3], 100),
        (&[1, 2, 3], &[0], 100),
        (&[0, 1, 2, 3], &[], 0),
        (&[0, 1, 2, 3], &[], 3),
        (&[0, 1, 2, 3], &[], 8),
    ];
    let stopped = plans.map(|(early, late, millis)| {
        let id = format!("{} {early:?} {millis}", std::process::id());
        let job = (0..4).fold(job.clone(), |job, rank| job.env_of(rank, "FARSIDE_JOB", &id));
        let ranks = job.start(4, early.iter().copied());
        ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "started"));
        std::thread::sleep(Duration::from_millis(millis));
        ranks.0.iter().for_each(|rank| rank.signal(Signal::STOP));
        (job, ranks, late)
    });
    std::thread::sleep(Duration::from_millis(5500));
    for (job, ranks, late) in stopped {
        ranks.0.iter().for_each(|rank| rank.signal(Signal::CONT));
        let late = job.start(4, late.iter().copied());
        for reports in [ranks.finish(), late.finish()].concat() {
            assert_eq!(reports.last().unwrap(), "joined");
        }
    }
}

#[test]
fn a_connection_that_fails_is_tried_again() {
    let job = team_job(|team| {
        team.barrier().unwrap();
        if team.rank() == 1 {
            // For as long as the failure lasts, the dialling gives up. That is not final.
            let taken = leave_descriptors(0);
            let error = team.endpoint(2).unwrap_err();
            assert!(error.to_string().contains("ulimit -n"), "{error}");
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(100));
                drop(taken);
            });
            team.endpoint(2).unwrap().send(0, "at last").unwrap();
        } else if team.rank() == 2 {
            team.worker().recv(0, &mut [0u8; 7]).unwrap();
        }
        team.barrier().unwrap();
    });
    job.on(Layout::Shm).run(3);
}

/// The resident shared memory of the whole job, in KiB.
fn shared_memory(team: &Team) -> u64 {
    team.barrier().unwrap();
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let own = text.split_once("Pss_Shmem:").unwrap().1.split_whitespace().next().unwrap();
    let mut all = [own.parse().unwrap()];
    team.allreduce(&mut all, Op::Sum).unwrap();
    all[0]
}

#[test]
fn shared_memory_grows_in_step_with_the_ranks_and_a_split_adds_little_and_no_thread() {
    let job = team_job(|team| {
        let (size, threads) =
            (team.size() as u64, || std::fs::read_dir("/proc/self/task").unwrap().count());
        let counts = vec![30_000; team.size()];
        let mut data = vec![1u8; 30_000 * team.size()];
        team.run_in_place(&Collective::alltoallv(&counts, &counts), &mut data).unwrap();
        team.allreduce(&mut vec![1u8; 1 << 20], Op::Sum).unwrap();
        let (used, threads_before) = (shared_memory(&team), threads());
        assert!(used <= 640 * size, "{size} ranks use {used} KiB");
        let parts = [(); 4].map(|()| team.split(0, 0).unwrap());
        parts
            .iter()
            .for_each(|part| part.start_in_place(&Collective::barrier(), ()).wait().unwrap());
        assert!(shared_memory(&team) <= used + 4 * 16 * size && threads() <= threads_before);
    });
    for size in [4, 32] {
        job.on(Layout::Shm).run(size);
    }
}

#[test]
fn a_log_subscriber_that_calls_the_team_does_not_deadlock() {
    let job = team_job(|team| {
        if team.rank() == 1 {
            let other = team.endpoint(0).unwrap();
            other.recv(0, &mut [0u8; 0]).unwrap();
            other.send_active(7, &[], "nobody handles this").unwrap();
            other.flush().unwrap_err();
            return team.barrier().unwrap();
        }
        let (own, (called, calls)) = (Mutex::new(Some(team.clone())), mpsc::channel());
        let writer = move || {
            let team = own.lock().unwrap().take();
            _ = team
                .map(|team| called.send(team.plan_in_place(&Collective::barrier(), ()).map(drop)));
            std::io::sink()
        };
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(writer).init();
        team.endpoint(1).unwrap().send(0, &[0u8; 0]).unwrap();
        team.barrier().unwrap();
        if let Err(failed) = calls.recv().unwrap() {
            assert!(
                failed.error.to_string().contains("from within one of its own calls"),
                "{failed}"
            );
        }
    });
    job.on(Layout::Tcp).run(2);
}

#[test]
fn more_sub_teams_than_descriptors_work_and_regions_say_what_each_takes() {
    let job = team_job(|team| {
        drop(leave_descriptors(0));
        let parts = Vec::from_iter((0..300).map(|_| team.split(0, 0).unwrap()));
        for part in &parts {
            let mut sums = [1u32; 100];
            part.allreduce(&mut sums, Op::Sum).unwrap();
            assert_eq!(sums, [3; 100]);
        }
        let mut regions = Vec::new();
        let error = loop {
            match team.context().region(8, Access::ALL) {
                Ok(region) => regions.push(region),
                Err(error) => break error,
            }
        };
        assert!(regions.len() > 90, "the sub-teams left room for {} regions", regions.len());
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::LimitExceeded, Some(24)));
        assert!(
            ["takes a descriptor", "ulimit -n"].iter().all(|it| error.to_string().contains(it))
        );
        team.context().region_builder(Access::ALL).revocable(true).build(8).unwrap();
    });
    job.on(Layout::Shm).run(3);
}
