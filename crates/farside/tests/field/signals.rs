//! Signals that are sent to the process are the program's own business.

use std::mem::MaybeUninit;

use farside::{Team, Transport};
use rustix::process::{Signal, getpid, kill_process};

use crate::gauges::status;
use crate::sandbox::Fork;
use crate::support::Test;

/// Blocks SIGTERM on this thread, sends it to the process, and takes it.
fn await_own_sigterm() {
    let (mut set, mut taken) = (MaybeUninit::zeroed(), 0);
    // SAFETY: the calls are given a set and a number of our own.
    unsafe {
        libc::sigaddset(set.as_mut_ptr(), libc::SIGTERM);
        let mut earlier = MaybeUninit::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), earlier.as_mut_ptr());
        assert_eq!(libc::sigismember(earlier.as_ptr(), libc::SIGTERM), 0, "it was left blocked");
        kill_process(getpid(), Signal::TERM).unwrap();
        libc::sigwait(set.as_ptr(), &mut taken);
    }
    assert_eq!(taken, libc::SIGTERM);
}

#[test]
fn a_signal_that_the_program_blocks_late_reaches_none_of_the_librarys_threads() {
    Test::on(Transport::Tcp).set("transports", "verbs,tcp").run(1, |process| {
        // A forked child has no thread of the test harness, which would take the signal.
        let child = Fork::running(|| {
            let context = process.context();
            let _team = Team::from_env_in(&context).unwrap();
            let worker = context.worker().unwrap();
            let listener = worker.listen("127.0.0.1:0").unwrap();
            let calling =
                worker.start_connect(format!("localhost:{}", listener.local_addr().port()), &[]);
            let _ends = (listener.accept().unwrap(), calling.wait().unwrap());
            assert!(status("self", "Threads") > 1);
            await_own_sigterm();
        });
        child.join();
    });
}
