//! The boundary with C. Its functions read arguments and write results, and leave all else to safe
//! code.
//!
//! Each trusts its caller for what libfabric's manual asks: that an object is open and of the right
//! class, and that a pointer leads to as much as the call says.

pub mod abi;
pub mod constants;
mod domain;
mod endpoint;
#[cfg(test)]
mod headers;
mod memory;
mod messages;
mod object;
mod provider;
mod queues;
mod rma;

pub use memory::Memory;

/// A thread that `spawn` starts takes none of the program's signals.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a signal set, and both sets outlive the calls.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}
