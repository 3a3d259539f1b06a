//! Descriptors to sleep on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::Fd;
use crate::error::{Error, Result};

pub(crate) use rustix::event::epoll::EventFlags as Interest;

/// A set of descriptors, each known by a token.
#[derive(Debug)]
pub(crate) struct Poller(Fd);

impl Poller {
    pub(crate) const BATCH: usize = 64;

    pub(crate) fn new() -> Result<Self> {
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC);
        Ok(Self(Fd::new(fd.map_err(|e| Error::system("create an epoll set", e))?)))
    }

    pub(crate) fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(token), interest)
            .map_err(|e| Error::system("watch a descriptor", e))
    }

    /// Fails only for a descriptor that has left the set, which then needs no watching.
    pub(crate) fn change(&self, fd: impl AsFd, token: u64, interest: Interest) {
        _ = epoll::modify(&self.0, fd, epoll::EventData::new_u64(token), interest);
    }

    /// Closing is not enough: a child between `vfork` and `exec` keeps the descriptor in the set.
    pub(crate) fn remove(&self, fd: impl AsFd) {
        _ = epoll::delete(&self.0, fd);
    }

    /// Calls `each` with the token of every ready descriptor, up to a batch.
    #[inline]
    pub(crate) fn poll(&self, block: bool, mut each: impl FnMut(u64, Interest)) {
        let mut events = [MaybeUninit::uninit(); Self::BATCH];
        let timeout = (!block).then_some(timespec(Duration::ZERO));
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            ready.iter().for_each(|event| each(event.data.u64(), event.flags));
        }
    }
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub(crate) struct EventFd(Fd);

impl EventFd {
    pub(crate) fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Fd::new(fd.map_err(|e| Error::system("create an eventfd", e))?)))
    }

    pub(crate) fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// A descriptor that becomes readable after a while.
#[derive(Debug)]
pub(crate) struct Timer(Fd);

impl Timer {
    pub(crate) fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = timerfd_create(TimerfdClockId::Monotonic, flags);
        Ok(Self(Fd::new(fd.map_err(|e| Error::system("create a timer", e))?)))
    }

    /// Forgets any earlier setting or expiry. `None` stops the timer.
    pub(crate) fn set(&self, after: Option<Duration>) {
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let setting =
            Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(after) };
        _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }
}

macro_rules! as_fd {
    ($($name:ty),*) => {$(
        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }
    )*};
}
as_fd!(Poller, EventFd, Timer);

/// Sleeps until a descriptor is readable, a signal arrives or the time is up. True in the first case.
pub(crate) fn wait_readable<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> bool {
    wait_ready(fds, PollFlags::IN, timeout)
}

pub(crate) fn wait_ready<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    wanted: PollFlags,
    timeout: Option<Duration>,
) -> bool {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, wanted));
    poll(&mut fds, timeout.map(timespec).as_ref()).is_ok_and(|ready| ready > 0)
}

fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}
