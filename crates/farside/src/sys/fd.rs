//! Descriptors and handles that a forked child does not inherit.
//!
//! A child that kept its parent's sockets would keep a dead parent's connections alive, and one
//! that ran the parent's destructors would end a live parent's.

#![allow(unsafe_code, reason = "handles descriptors across a fork")]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use crate::error::{Error, ErrorKind, Result};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// A bit for each of the library's descriptors. The fork handler can take no lock.
static OPEN: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// The process in which a handle was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Creator(u32);

impl Creator {
    /// A number that no creator has.
    pub(crate) const NEVER: u32 = u32::MAX;

    pub(crate) fn now() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: `in_child` makes only async-signal-safe calls and touches only atomics.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(Self::current())
    }

    /// The number of handles made here. Hot paths fold this check into a flag of their own.
    #[inline(always)]
    pub(crate) fn current() -> u32 {
        FORKS.load(Relaxed)
    }

    pub(crate) fn number(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn is_here(self) -> bool {
        self.0 == Self::current()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_here() {
            return Ok(());
        }
        let text = "this handle was inherited through fork (make a new Context in the child)";
        Err(Error::new(ErrorKind::Forked, text))
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    let open = OPEN.iter().take(WORDS_USED.load(SeqCst)).enumerate().flat_map(|(index, word)| {
        let bits = word.swap(0, SeqCst);
        (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| (index * 64 + bit) as i32)
    });
    // SAFETY: the path is a C string, the flags need no mode, and nobody else knows `null`. An `Fd`
    // owns each other number, and after a fork it does not close it.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        for fd in open {
            if null < 0 || libc::dup3(null, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        if null >= 0 {
            libc::close(null);
        }
    }
}

/// A descriptor of the library's.
#[derive(Debug)]
pub(crate) struct Fd {
    /// There until it is dropped.
    fd: Option<OwnedFd>,
    creator: Creator,
}

impl Fd {
    /// The bytes written to a TCP socket that its peer has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        super::calls::unacknowledged(self.as_fd())
    }

    pub(crate) fn new(fd: impl Into<OwnedFd>) -> Self {
        let (fd, creator) = (fd.into(), Creator::now());
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = OPEN.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self { fd: Some(fd), creator }
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("only dropping takes it").as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if !self.creator.is_here() {
            return std::mem::forget(self.fd.take());
        }
        let number = self.as_fd().as_raw_fd() as usize;
        if let Some(word) = OPEN.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }
}
