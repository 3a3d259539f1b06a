//! The operating system, as far as the library needs more of it than `std` and `rustix` give.

pub(crate) mod biased_lock;
pub(crate) mod calls;
pub(crate) mod deadline;
mod events;
mod fd;
pub(crate) mod future;
mod mapping;
pub(crate) mod pool;
pub(crate) mod tasks;
pub(crate) mod thread;
mod timings;

pub(crate) use events::{EventFd, Interest, Poller, Timer, wait_readable, wait_ready};
pub(crate) use fd::{Creator, Fd};
pub(crate) use mapping::{HUGE_PAGE, Mapping, Pages};
pub(crate) use timings::Timings;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};

/// Locks a mutex whose contents stay consistent even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::system("get random bytes", std::io::Error::other(cause.to_string()))
    })?;
    Ok(bytes)
}
