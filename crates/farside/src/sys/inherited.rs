//! A socket that a launcher has left open for this process.

#![allow(unsafe_code, reason = "takes over a launcher's descriptor")]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

/// A duplicate of the connected Unix socket with this number, if it is one.
pub(crate) fn socket(number: RawFd) -> Option<UnixStream> {
    // SAFETY: the launcher gave this process the descriptor, and it is only duplicated.
    let fd = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    Some(UnixStream::from(fd.try_clone_to_owned().ok()?))
        .filter(|socket| socket.peer_addr().is_ok())
}

/// The process that made a socket pair, if this pid namespace can see it.
pub(crate) fn maker(socket: &UnixStream) -> Option<i32> {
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
    (peer.pid > 0).then_some(peer.pid)
}
