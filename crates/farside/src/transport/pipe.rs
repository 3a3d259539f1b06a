//! A pipe that hands a socket the pages of a payload, in place of a copy.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::memory::shared::Span;
use crate::sys::Fd;

const CAPACITY: usize = 512 << 10;
/// How many more this process may have. All of a user's pipes share an allowance, by default of 64 MiB.
static PLACES: AtomicUsize = AtomicUsize::new(2);

#[derive(Debug)]
pub(super) struct Pipe {
    ends: (Fd, Fd),
    /// The bytes that are in it.
    held: usize,
    used: bool,
}

impl Pipe {
    /// `None` if the process or the user has enough of them.
    pub(super) fn new() -> Option<Self> {
        if PLACES.load(Relaxed) == 0 {
            return None;
        }
        let (out, into) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let ends = (Fd::new(out), Fd::new(into));
        fcntl_setpipe_size(&ends.1, CAPACITY).ok()?;
        PLACES.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok()?;
        Some(Self { ends, held: 0, used: true })
    }

    /// Whether it is empty, and has not been loaded since the last look.
    pub(super) fn has_idled(&mut self) -> bool {
        !std::mem::take(&mut self.used) && self.held == 0
    }

    /// Takes in the first pages of `bytes`, unless it holds some still. False if it is empty after
    /// that, as where a sandbox denies the call. Whoever gets the pages sees later changes to them.
    pub(super) fn load(&mut self, bytes: Span<'_>) -> bool {
        self.used = true;
        if self.held == 0 {
            let (fd, part) = (self.ends.1.as_fd().as_raw_fd(), bytes.io_vector());
            // SAFETY: this is the end to write to, so the kernel only reads the span. It keeps the
            // pages alive for as long as it refers to them.
            let count = unsafe { libc::vmsplice(fd, &part, 1, libc::SPLICE_F_NONBLOCK) };
            self.held = count.try_into().unwrap_or(0);
        }
        self.held > 0
    }

    /// Gives a non-blocking socket what it will take, and says how many bytes that was.
    pub(super) fn unload(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mute = MutedSigpipe::new();
        let result = splice(&self.ends.0, None, socket, None, self.held, SpliceFlags::NONBLOCK);
        // A call that finds the socket closed midway raises the signal too, and yet succeeds. If the
        // thread blocks it anyway, it may be the program's own, and can wait for the next call to fail.
        let is_short = result.is_ok_and(|count| count < self.held);
        if result == Err(Errno::PIPE) || is_short && !mute.was_blocked() {
            mute.discard();
        }
        Ok(result.inspect(|count| self.held -= count)?)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PLACES.fetch_add(1, Relaxed);
    }
}

/// Holds SIGPIPE back from this thread, since `splice` has no flag like `MSG_NOSIGNAL`.
struct MutedSigpipe {
    only: libc::sigset_t,
    before: libc::sigset_t,
}

impl MutedSigpipe {
    fn new() -> Self {
        // SAFETY: zeros are an empty set, and the calls touch only these two.
        unsafe {
            let mut mute: Self = Self { only: std::mem::zeroed(), before: std::mem::zeroed() };
            libc::sigaddset(&mut mute.only, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &mute.only, &mut mute.before);
            mute
        }
    }

    fn was_blocked(&self) -> bool {
        // SAFETY: the call only reads the set.
        unsafe { libc::sigismember(&self.before, libc::SIGPIPE) == 1 }
    }

    /// Forgets the signal, if it is pending.
    fn discard(&self) {
        // SAFETY: zeros are no time, and the call only reads its arguments.
        unsafe { libc::sigtimedwait(&self.only, null_mut(), &std::mem::zeroed()) };
    }
}

impl Drop for MutedSigpipe {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_closed_socket_gives_an_error_and_no_signal() {
        static RAISED: AtomicBool = AtomicBool::new(false);
        extern "C" fn note(_: libc::c_int) {
            RAISED.store(true, Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(libc::SIGPIPE, note as *const () as usize) };
        let (mut pipe, (socket, _)) = (Pipe::new().unwrap(), UnixStream::pair().unwrap());
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(pipe.load(Span::of(b"lent")));
        assert_eq!(pipe.unload(socket.as_fd()).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert!(!RAISED.load(Relaxed));
        // The bare call does raise it.
        splice(&pipe.ends.0, None, &socket, None, 4, SpliceFlags::NONBLOCK).unwrap_err();
        assert!(RAISED.load(Relaxed));
    }
}
