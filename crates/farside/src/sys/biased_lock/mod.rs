//! The lock of an engine and of a team: a mutex that one thread, its owner, takes with plain stores.
//!
//! This is Dekker's protocol with all the cost on one side. The owner stores `inside` and loads
//! `open`, with no fence between. Any other thread takes the mutex and revokes the bias: it stores
//! `open`, makes every thread of the process pass a fence (`membarrier`), and loads `inside`. The
//! bias stays revoked until the owner comes back through the mutex, so further visits are cheap too.

mod arc;
mod lock;
#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

pub(crate) use arc::BiasedArc;
pub(crate) use lock::{BiasedLock, Guard, Leave, LeavingGuard, Owner};

/// What the lock is made of. The model puts loom's in their place.
mod primitives {
    use std::cell::Cell;
    pub(super) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
    use std::sync::atomic::{Ordering, compiler_fence};
    pub(super) use std::sync::{Mutex, MutexGuard};
    use std::time::Duration;

    use rustix::thread::{MembarrierCommand, membarrier};

    pub(super) use crate::sys::thread::is_background;

    /// So many turns in a row repay the fence that the next other thread will need.
    pub(super) const STREAK: u32 = 256;

    pub(super) fn has_process_fence() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    /// Turns every [`owner_fence`] into a full fence. False if a sandbox has come to deny it.
    pub(super) fn process_fence() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }

    #[inline(always)]
    pub(super) fn owner_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Lets the owner finish its turn, which is short unless it runs a long reduction.
    pub(super) fn pause(tries: u32) {
        match tries {
            ..100 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(100)),
        }
    }

    /// A number above `u32::MAX` that no other thread ever gets.
    #[inline(always)]
    pub(super) fn this_thread() -> u64 {
        thread_local!(static THREAD: Cell<u64> = const { Cell::new(0) });
        static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
        if THREAD.get() == 0 {
            THREAD.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        THREAD.get()
    }
}
