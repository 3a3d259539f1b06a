//! System calls that neither `std` nor `rustix` offers safely.

#![allow(unsafe_code, reason = "calls the C library")]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

/// A duplicate of the connected Unix socket with this number, which a launcher has left open, if it is one.
pub(crate) fn inherited_socket(number: RawFd) -> Option<UnixStream> {
    // SAFETY: the launcher gave this process the descriptor, and it is only duplicated.
    let fd = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    Some(UnixStream::from(fd.try_clone_to_owned().ok()?))
        .filter(|socket| socket.peer_addr().is_ok())
}

/// How often the calling thread has lost its CPU while it could have run on, which a yield can cause.
pub(crate) fn involuntary_switches() -> u32 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: `usage` has room for the answer, and is valid as zeros too.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw as u32
    }
}

/// The process and the user that made a Unix socket's other end, if this pid namespace can see the process.
pub(crate) fn socket_peer(socket: BorrowedFd<'_>) -> Option<(i32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` has room for `len` bytes. On failure it stays zero.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (peer.pid > 0).then_some((peer.pid, peer.uid))
}

/// The bytes written to a TCP socket that its peer has not acknowledged.
pub(super) fn unacknowledged(socket: BorrowedFd<'_>) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the call writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count.try_into().unwrap_or(0)
}

/// Holds the calling thread's earlier mask, and restores it when dropped.
pub(super) struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    pub(super) fn all_but(signals: &[libc::c_int]) -> Self {
        let (mut all, mut earlier) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both pointers are to sets of our own, and zeros are a valid set.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            for &signal in signals {
                libc::sigdelset(all.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), earlier.as_mut_ptr());
            Self(earlier.assume_init())
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is valid, and the old mask is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}
