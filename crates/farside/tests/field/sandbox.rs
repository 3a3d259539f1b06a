//! What containers and administrators do to a process.

use std::io::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::process::{self as os, Pid, Resource, Rlimit, Signal, WaitOptions};

use crate::support::in_lab;

/// Runs a program, with arguments that are separated by spaces.
#[track_caller]
pub fn run(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status();
    assert!(status.unwrap().success(), "{line} failed");
}

/// Gives this thread, and all that it starts, new namespaces.
#[track_caller]
pub fn unshare(flags: i32) {
    // SAFETY: no caller unshares the table of descriptors.
    assert_eq!(unsafe { libc::unshare(flags) }, 0, "unshare: {}", Error::last_os_error());
}

/// Gives a test's ranks a network of their own. A guest of the lab is one already.
pub fn isolate_network() {
    if !in_lab() && std::env::var_os("FARSIDE_TEST_PART").is_none() {
        unshare(libc::CLONE_NEWNET);
        run("ip link set lo up");
    }
}

pub fn limit(resource: Resource, most: u64) {
    os::setrlimit(resource, Rlimit { current: Some(most), ..os::getrlimit(resource) }).unwrap();
}

/// Drops the packets that match any of some nftables rules, for as long as it lives.
pub struct Firewall;

impl Firewall {
    pub fn dropping(rules: &[&str]) -> Self {
        run("nft add table inet field");
        run("nft add chain inet field arriving { type filter hook input priority 0 ; }");
        rules.iter().for_each(|rule| run(&format!("nft add rule inet field arriving {rule} drop")));
        Self
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        run("nft delete table inet field");
    }
}

/// A forked child.
#[must_use]
pub struct Fork(pub Pid);

impl Fork {
    pub fn running(work: impl FnOnce()) -> Self {
        // SAFETY: glibc keeps its allocator usable in the child, and `work` takes no lock that
        // another thread could have held.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", Error::last_os_error());
        let Some(pid) = Pid::from_raw(pid) else {
            let status = catch_unwind(AssertUnwindSafe(work)).is_err().into();
            // SAFETY: it ends the process, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(status) }
        };
        Self(pid)
    }

    #[track_caller]
    pub fn join(self) {
        let (_, status) = os::waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "the forked child failed: {status:?}");
    }

    pub fn kill(self) {
        os::kill_process(self.0, Signal::KILL).unwrap();
        let (_, status) = os::waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.terminating_signal(), Some(libc::SIGKILL), "it had failed: {status:?}");
    }
}
