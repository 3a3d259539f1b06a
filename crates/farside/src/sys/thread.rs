//! The one way in which the library starts a thread.

#![allow(unsafe_code, reason = "sets signal masks")]

use std::io;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

/// A thread raises these itself. With one of them blocked, the kernel would skip the program's
/// handler and kill the process.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread that takes none of the signals that are sent to the process.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A thread inherits its mask. If it set its own, a signal could reach it first.
    let _blocked = BlockedSignals::new();
    Builder::new().name(name.into()).spawn(work)
}

/// Holds the calling thread's earlier mask, and restores it when dropped.
struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    fn new() -> Self {
        let (mut all, mut earlier) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both pointers are to sets of our own, and zeros are a valid set.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            for signal in FAULTS {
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
