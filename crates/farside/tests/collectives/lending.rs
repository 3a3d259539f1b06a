//! Long calls over TCP within one machine, whose receivers read the senders' own pages.

use std::time::Duration;

use farside::{Collective, ErrorKind, Team};
use rustix::process::Signal;

use crate::failures::{reduce_until_failure, strike};
use crate::job::{Layout, hold, job, report, team_job, variable};
use crate::reference::check_all;
use crate::seccomp::deny;

const LONG: usize = 600 << 10;

fn pipe_ends() -> usize {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = entries.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count()
}

#[test]
fn results_are_whole_and_idle_ranks_give_their_few_pipes_back() {
    let job = team_job(|team| {
        let before = pipe_ends();
        for count in [140_003, 300_007] {
            check_all(&team, count, 1..2);
        }
        team.run_in_place(&Collective::allgather(), &mut vec![0u8; LONG * team.size()]).unwrap();
        assert!([2, 4].contains(&(pipe_ends() - before)), "{} after {before}", pipe_ends());
        while pipe_ends() > before {
            std::thread::sleep(Duration::from_millis(50));
        }
        team.barrier().unwrap();
    });
    for ranks in [2, 3, 4].map(|size| job.on(Layout::Tcp).start(size, 0..size)) {
        ranks.finish();
    }
}

#[test]
fn a_rank_in_a_sandbox_copies_instead() {
    let job = job(|| {
        deny(&[variable("FARSIDE_TEST_CALL")]);
        check_all(&Team::from_env().unwrap(), 140_003, 0..1);
    });
    for call in [libc::SYS_vmsplice, libc::SYS_splice, libc::SYS_pipe2] {
        job.on(Layout::Tcp).env("FARSIDE_TEST_CALL", call).run(2);
    }
}

#[test]
fn what_a_root_writes_after_its_call_failed_is_never_a_result() {
    let job = team_job(|team| {
        let mut data = vec![1u8; LONG];
        // Credit and the socket's buffers grow, so that the last send need not wait for its reader.
        (0..30).for_each(|_| team.broadcast(&mut data, 0).unwrap());
        if team.rank() == 1 {
            let pending = team.start_in_place(&Collective::broadcast(0), data);
            report("waiting");
            let outcome = pending.wait().map(|data| data.iter().filter(|byte| **byte != 1).count());
            return assert_eq!(outcome.map_err(|it| it.error.kind()), Err(ErrorKind::Cancelled));
        }
        hold();
        let pending = team.start_in_place(&Collective::broadcast(0), data);
        pending.wait_timeout(Duration::from_millis(300));
        team.abort("rank 1 is slow");
        let mut data = pending.wait().unwrap_or_else(|failed| failed.buffer);
        data.fill(2);
        report("overwritten");
        // It must outlive the other's call.
        loop {
            std::hint::black_box(&data);
            std::thread::park();
        }
    });
    let mut ranks = job.on(Layout::Tcp).start(2, 0..2).0;
    let (reader, mut root) = (ranks.remove(1), ranks.remove(0));
    assert_eq!(reader.next_report(), "waiting");
    reader.signal(Signal::STOP);
    root.release();
    assert_eq!(root.next_report(), "overwritten");
    reader.signal(Signal::CONT);
    reader.finish();
}

#[test]
fn a_reader_that_is_killed_in_a_long_call_is_named() {
    let job = team_job(|team| reduce_until_failure(team));
    let job = job.on(Layout::Tcp).env("FARSIDE_TEST_COUNT", 4 << 20);
    strike(job.start(2, 0..2), 1, Signal::KILL, Duration::from_secs(10));
}
