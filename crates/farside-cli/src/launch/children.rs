//! Finds and ends this process's children. Only children are ever signalled, because a child's id
//! cannot pass to another process until its parent has waited for it.

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, WaitOptions, getpid, getppid, waitpid};

use super::signals;
use crate::failure::note;

/// Makes descendants whose parent dies into children of this process.
pub fn adopt_orphans() {
    let _ = rustix::process::set_child_subreaper(Some(getpid()));
}

/// Gives a command its own process group, and has the kernel send it `signal` when this thread
/// ends. `prepare` runs between `fork` and `exec`, so it must not allocate or lock.
pub fn tie(
    command: &mut Command,
    signal: c_int,
    prepare: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) {
    let parent = getpid();
    let in_child = move || {
        // SAFETY: this operation takes a number, and no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) };
        if getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        prepare()
    };
    // SAFETY: `in_child` only makes system calls, and so does each `prepare` in this folder.
    unsafe { command.process_group(0).pre_exec(in_child) };
}

pub fn list() -> Vec<Pid> {
    let me = getpid().as_raw_pid().to_string();
    // A /proc from another pid namespace gives numbers that mean other processes here.
    if !fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*me) {
        return Vec::new();
    }
    let child = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name, in brackets, may hold anything. The state and the parent follow it.
        let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
        Pid::from_raw(pid).filter(|_| parent == me)
    };
    let entries = fs::read_dir("/proc").into_iter().flatten();
    entries.filter_map(child).collect()
}

/// Kills every child but the `spared`, then the orphans that this leaves, until none is left.
pub fn kill_all(spared: &[Pid]) {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        let mut left = list();
        left.retain(|child| !spared.contains(child));
        let Some(first) = left.first() else { return };
        if Instant::now() > deadline {
            return note(format!("process {first} was killed, but has not ended"));
        }
        for &child in &left {
            signals::send(child, libc::SIGKILL);
        }
        thread::sleep(Duration::from_millis(5));
        for child in left {
            let _ = waitpid(Some(child), WaitOptions::NOHANG);
        }
    }
}
