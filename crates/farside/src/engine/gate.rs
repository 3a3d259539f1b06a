//! Lets a worker's own thread enter its engine with no lock, and the service thread visit meanwhile.
//!
//! This is Dekker's protocol with all the cost on one side. The owner stores `inside` and loads
//! `open`, with no fence between. A visitor stores `open`, makes every thread of the process pass a
//! fence (`membarrier`), and loads `inside`. The gate then stays shut until the owner comes back
//! through the mutex, so further visits are cheap too.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::sync::{Mutex, MutexGuard, TryLockError};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::sys::{Creator, lock};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Gate<T> {
    /// The number of this process's [`Creator`] while the owner may pass without the mutex. Changed
    /// only under the mutex.
    open: AtomicU32,
    /// Written by the owner alone.
    inside: AtomicBool,
    /// Users' threads that wait for the mutex. A visitor gives way to them.
    waiting: AtomicU32,
    /// Whether a fence has been forced since the gate was last open.
    fenced: Mutex<bool>,
    /// Without `membarrier` the gate never opens.
    may_open: bool,
    creator: Creator,
    value: UnsafeCell<T>,
}

// SAFETY: a `Pass` is the only way to the value, and there is at most one at a time.
unsafe impl<T: Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    pub(crate) fn new(value: T, has_owner: bool) -> Self {
        Self {
            open: AtomicU32::new(Creator::NEVER),
            inside: AtomicBool::new(false),
            waiting: AtomicU32::new(0),
            fenced: Mutex::new(true),
            may_open: has_owner && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(),
            creator: Creator::now(),
            value: UnsafeCell::new(value),
        }
    }

    pub(crate) fn creator(&self) -> Creator {
        self.creator
    }

    /// # Safety
    /// Only one thread may ever call this, and nobody may call [`Self::enter_shared`].
    #[inline(always)]
    pub(crate) unsafe fn enter_as_owner(&self) -> Result<Pass<'_, T>> {
        // SAFETY: the caller's promise.
        if let Some(pass) = unsafe { self.enter_if_open() } {
            return Ok(pass);
        }
        self.come_back().map(|()| Pass { gate: self, held: None })
    }

    /// # Safety
    /// As for [`Self::enter_as_owner`].
    #[inline(always)]
    pub(crate) unsafe fn enter_if_open(&self) -> Option<Pass<'_, T>> {
        if self.inside.load(Relaxed) {
            return None;
        }
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        let pass = Pass { gate: self, held: None };
        (self.open.load(Acquire) == Creator::current()).then_some(pass)
    }

    #[cold]
    fn come_back(&self) -> Result<()> {
        if self.inside.load(Relaxed) {
            return Err(reentered());
        }
        let mut fenced = self.wait_for_mutex()?;
        self.inside.store(true, Relaxed);
        if self.may_open {
            *fenced = false;
            self.open.store(self.creator.number(), Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn enter_shared(&self) -> Result<Pass<'_, T>> {
        // The error of a poisoned mutex holds the lock, and must be gone before waiting for it.
        let at_once = self.fenced.try_lock().ok().filter(|_| self.creator.is_here());
        let held = at_once.map_or_else(|| self.wait_for_mutex(), Ok)?;
        Ok(Pass { gate: self, held: Some(held) })
    }

    #[cold]
    fn wait_for_mutex(&self) -> Result<MutexGuard<'_, bool>> {
        self.creator.check()?;
        self.waiting.fetch_add(1, Relaxed);
        let held = lock(&self.fenced);
        self.waiting.fetch_sub(1, Relaxed);
        Ok(held)
    }

    /// Whether a thread is waiting to get in.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// Enters from the service thread, unless someone is inside or wants to be.
    pub(crate) fn visit(&self) -> Option<Pass<'_, T>> {
        if self.inside.load(Relaxed) || self.is_wanted() {
            return None;
        }
        let mut fenced = match self.fenced.try_lock() {
            Ok(held) => held,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        if !*fenced {
            self.open.store(Creator::NEVER, SeqCst);
            membarrier(MembarrierCommand::PrivateExpedited).ok()?;
            *fenced = true;
        }
        // Pairs with the releasing store of a `Pass` that ends.
        (!self.inside.load(Acquire)).then(|| Pass { gate: self, held: Some(fenced) })
    }
}

#[cold]
fn reentered() -> Error {
    let text = "a worker was used from within one of its own calls (a log subscriber or allocator must not use it)";
    Error::new(ErrorKind::InvalidInput, text)
}

/// Sole access to a gate's value.
pub(crate) struct Pass<'a, T> {
    gate: &'a Gate<T>,
    held: Option<MutexGuard<'a, bool>>,
}

impl<T> Deref for Pass<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other pass exists: see the module's comment.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Pass<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.gate.value.get() }
    }
}

impl<T> Drop for Pass<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.held.is_none() {
            self.gate.inside.store(false, Release);
        }
    }
}
