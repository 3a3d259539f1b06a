//! Nonblocking descriptors, and sleeping on them.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Error, Result, sys};

pub(crate) fn make_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    let mut on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and FIONBIO reads one int.
    sys::check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &raw mut on) })
        .map_err(|errno| Error::os("make an event descriptor nonblocking", errno))
}

/// The time `timeout` from now, or `None` if that is as good as never.
pub(crate) fn deadline(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Sleeps until `fd` is readable, the deadline passes or a signal arrives.
pub(crate) fn sleep(fd: BorrowedFd<'_>, deadline: Option<Instant>) -> Result<()> {
    let milliseconds = deadline.map_or(-1, |deadline| {
        let left = deadline.saturating_duration_since(Instant::now());
        i32::try_from(left.as_micros().div_ceil(1000)).unwrap_or(i32::MAX)
    });
    let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: `watched` is one valid entry.
    if unsafe { libc::poll(&raw mut watched, 1, milliseconds) } >= 0 {
        return Ok(());
    }
    match sys::errno() {
        libc::EINTR => Ok(()),
        errno => Err(Error::os("wait for an RDMA event", errno)),
    }
}
