//! The one way in which the library starts a thread.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, JoinHandle};

use super::calls::BlockedSignals;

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
    let _blocked = BlockedSignals::all_but(&FAULTS);
    Builder::new().name(name.into()).spawn(|| {
        IS_BACKGROUND.set(true);
        work()
    })
}

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Whether the library has started the calling thread.
pub(crate) fn is_background() -> bool {
    IS_BACKGROUND.get()
}
