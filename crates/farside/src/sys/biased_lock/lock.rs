//! The protocol itself, which the model compiles a second time.

#![allow(unsafe_code, reason = "implements a lock")]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::primitives::*;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Creator;

/// Stands in for the fence once a sandbox denies it. No CPU holds a store back for so long.
const SETTLING: Duration = Duration::from_millis(50);
/// So threads that share a lock soon spend no noticeable time on fences.
const LONGEST_STREAK: u32 = 1 << 20;
/// The number of no thread and of no creator.
const NOBODY: u64 = u64::MAX;

/// A thread that asks for a lock which it holds gets an error, and so does a forked child.
pub(crate) struct BiasedLock<T> {
    /// What the owner must show to pass without the mutex: its process's number if it is a fixed
    /// owner, and otherwise its thread's. Changed only under the mutex.
    open: AtomicU64,
    /// Written by the owner alone.
    inside: AtomicBool,
    /// The owner's thread. It is set once, under the mutex.
    owner: AtomicU64,
    /// The thread that holds the mutex. Only that thread relies on it.
    holder: AtomicU64,
    /// Users' threads that wait for the mutex. The service thread gives way to them.
    waiting: AtomicU32,
    bias: Mutex<Bias>,
    /// The guard of `bias`, while a [`Guard`] has come through the mutex. It is kept here so that a
    /// `Guard` is one pointer: copying a wider one waits for all earlier stores to leave the core.
    held: UnsafeCell<Option<ManuallyDrop<MutexGuard<'static, Bias>>>>,
    creator: Creator,
    value: UnsafeCell<T>,
}

struct Bias {
    /// False without `membarrier`.
    may_open: bool,
    /// Whether the owner could be going in unseen.
    needs_fence: bool,
    /// When the fence was denied.
    settling_since: Option<Instant>,
    /// Who called `lock_often` last, and how often it has done so since another thread did.
    last: u64,
    streak: u32,
    /// The streak that wins the bias. It grows whenever another of the user's threads has to revoke that.
    winning: u32,
}

// SAFETY: a `Guard` is the only way to the value and to `held`, and there is at most one at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}
// SAFETY: only the `Guard` that has filled `held` uses it, and that stays on its thread.
unsafe impl<T: Send> Send for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// Without `is_biased` it is a plain mutex.
    pub(crate) fn new(value: T, is_biased: bool) -> Self {
        let may_open = is_biased && has_process_fence();
        let bias = Bias {
            may_open,
            needs_fence: false,
            settling_since: None,
            last: NOBODY,
            streak: 0,
            winning: STREAK,
        };
        Self {
            open: AtomicU64::new(NOBODY),
            inside: AtomicBool::new(false),
            owner: AtomicU64::new(NOBODY),
            holder: AtomicU64::new(NOBODY),
            waiting: AtomicU32::new(0),
            bias: Mutex::new(bias),
            held: UnsafeCell::new(None),
            creator: Creator::now(),
            value: UnsafeCell::new(value),
        }
    }

    pub(crate) fn creator(&self) -> Creator {
        self.creator
    }

    /// Only the owner may call this.
    #[inline(always)]
    fn pass(&self, number: u64) -> Option<Guard<'_, T>> {
        if self.inside.load(Relaxed) {
            return None;
        }
        self.inside.store(true, Relaxed);
        owner_fence();
        if self.open.load(Acquire) == number {
            return Some(Guard::new(self));
        }
        self.inside.store(false, Release);
        None
    }

    #[cold]
    fn come_back(&self) -> Result<()> {
        let mut bias = self.wait_for_mutex()?;
        self.go_in_as_owner(&mut bias, self.creator.number().into());
        Ok(())
    }

    /// The owner then holds the lock without the mutex.
    fn go_in_as_owner(&self, bias: &mut Bias, number: u64) {
        self.owner.store(this_thread(), Relaxed);
        self.inside.store(true, Relaxed);
        bias.needs_fence = bias.may_open;
        if bias.may_open {
            self.open.store(number, Relaxed);
        }
    }

    /// Locks for any thread. The first of the user's that comes often enough in a row becomes the
    /// owner, for good. `may_wait` is asked before the mutex is taken.
    #[inline(always)]
    pub(crate) fn lock_often(&self, may_wait: impl FnOnce() -> Result<()>) -> Result<Guard<'_, T>> {
        if let Some(guard) = self.lock_if_biased() {
            return Ok(guard);
        }
        may_wait()?;
        self.lock_and_count()
    }

    /// `None` unless the calling thread has won the bias, and has it still.
    #[inline(always)]
    pub(super) fn lock_if_biased(&self) -> Option<Guard<'_, T>> {
        let thread = this_thread();
        let is_owner = self.open.load(Relaxed) == thread && self.creator.is_here();
        if is_owner { self.pass(thread) } else { None }
    }

    /// Makes a user's thread the owner at once, if there has never been one.
    pub(super) fn take_bias_if_free(&self) {
        let is_free = || self.owner.load(Relaxed) == NOBODY;
        if is_free()
            && !is_background()
            && let Ok(bias) = &mut self.exclude()
            && is_free()
        {
            self.go_in_as_owner(bias, this_thread());
            drop(Guard::new(self));
        }
    }

    #[inline(never)]
    fn lock_and_count(&self) -> Result<Guard<'_, T>> {
        let (thread, open) = (this_thread(), self.open.load(Relaxed));
        let mut bias = self.exclude()?;
        if is_background() {
            // The owner would otherwise come back at once, and cost the next visit another fence.
            bias.streak = 0;
            return Ok(self.hold(bias));
        }
        if open != NOBODY {
            bias.winning = (bias.winning * 4).min(LONGEST_STREAK);
        }
        let before =
            if std::mem::replace(&mut bias.last, thread) == thread { bias.streak } else { 0 };
        bias.streak = before.saturating_add(1);
        if bias.may_open && bias.streak >= bias.winning && self.may_own(thread) {
            self.go_in_as_owner(&mut bias, thread);
            return Ok(Guard::new(self));
        }
        Ok(self.hold(bias))
    }

    /// The caller holds the mutex.
    fn may_own(&self, thread: u64) -> bool {
        [NOBODY, thread].contains(&self.owner.load(Relaxed))
    }

    /// Locks for any thread, through the mutex.
    #[inline]
    pub(crate) fn lock(&self) -> Result<Guard<'_, T>> {
        self.exclude().map(|bias| self.hold(bias))
    }

    /// Takes the mutex, and waits until the owner is outside.
    #[inline]
    fn exclude(&self) -> Result<MutexGuard<'_, Bias>> {
        // The error of a poisoned mutex holds the lock, and must be gone before waiting for it.
        let at_once = self.bias.try_lock().ok().filter(|_| self.creator.is_here());
        let mut bias = at_once.map_or_else(|| self.wait_for_mutex(), Ok)?;
        if bias.needs_fence || self.inside.load(Acquire) {
            self.wait_for_owner(&mut bias)?;
        }
        Ok(bias)
    }

    #[cold]
    fn wait_for_mutex(&self) -> Result<MutexGuard<'_, Bias>> {
        self.creator.check()?;
        self.refuse_reentry()?;
        self.waiting.fetch_add(1, Relaxed);
        let bias = self.bias.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Relaxed);
        Ok(bias)
    }

    #[cold]
    fn wait_for_owner(&self, bias: &mut Bias) -> Result<()> {
        self.refuse_reentry()?;
        let mut tries = 0_u32;
        while !self.revoke(bias) {
            pause(tries);
            tries = tries.saturating_add(1);
        }
        Ok(())
    }

    /// Locks for the service thread, unless someone holds the lock or wants it.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.inside.load(Relaxed) || self.is_wanted() {
            return None;
        }
        let mut bias = match self.bias.try_lock() {
            Ok(bias) => bias,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        self.revoke(&mut bias).then(|| self.hold(bias))
    }

    /// True once the owner is outside, and needs the mutex to go in.
    fn revoke(&self, bias: &mut Bias) -> bool {
        if bias.needs_fence {
            self.open.store(NOBODY, Relaxed);
            let is_own = self.owner.load(Relaxed) == this_thread();
            let is_fenced = is_own || bias.may_open && process_fence();
            if !is_fenced {
                bias.may_open = false;
                if bias.settling_since.get_or_insert_with(Instant::now).elapsed() < SETTLING {
                    return false;
                }
            }
            bias.needs_fence = false;
        }
        // Pairs with the releasing store of the owner's `Guard`.
        !self.inside.load(Acquire)
    }

    /// `bias` must be this lock's, and the owner outside.
    #[inline(always)]
    fn hold<'a>(&'a self, bias: MutexGuard<'a, Bias>) -> Guard<'a, T> {
        self.holder.store(this_thread(), Relaxed);
        // SAFETY: no `Guard` exists. The new one borrows the lock, and takes `bias` out when it ends.
        // If it is forgotten instead, no other can be made, and `bias` is never used or dropped.
        unsafe {
            let bias = transmute::<MutexGuard<'a, Bias>, MutexGuard<'static, Bias>>(bias);
            *self.held.get() = Some(ManuallyDrop::new(bias));
        }
        Guard::new(self)
    }

    /// Whether a thread is waiting for the lock.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// Fails if the calling thread holds the lock.
    pub(crate) fn refuse_reentry(&self) -> Result<()> {
        let thread = this_thread();
        let is_owner_inside = self.inside.load(Relaxed) && self.owner.load(Relaxed) == thread;
        if !is_owner_inside && self.holder.load(Relaxed) != thread {
            return Ok(());
        }
        let text = "a worker or team was used from within one of its own calls (a log subscriber, allocator or operator must not use it)";
        Err(Error::new(ErrorKind::InvalidInput, text))
    }
}

/// The right to pass without the mutex, which stays on the thread that has claimed it.
pub(crate) struct Owner<T> {
    lock: Arc<BiasedLock<T>>,
    one_thread: PhantomData<*const ()>,
}

impl<T> Owner<T> {
    /// Makes the calling thread the owner for good. `None` if another is, or it cannot have the lock.
    pub(crate) fn claim(lock: &Arc<BiasedLock<T>>) -> Option<Self> {
        let (_guard, thread) = (lock.lock().ok()?, this_thread());
        lock.may_own(thread).then(|| {
            lock.owner.store(thread, Relaxed);
            Self { lock: lock.clone(), one_thread: PhantomData }
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_, T>> {
        if let Some(guard) = self.try_lock() {
            return Ok(guard);
        }
        self.lock.come_back().map(|()| Guard::new(&self.lock))
    }

    /// `None` if it would take the mutex.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock.pass(Creator::current().into())
    }
}

/// Sole access to a lock's value.
pub(crate) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// Makes it `Sync` only if the value is, and never `Send`.
    value: PhantomData<(&'a mut T, MutexGuard<'a, Bias>)>,
}

impl<'a, T> Guard<'a, T> {
    #[inline(always)]
    fn new(lock: &'a BiasedLock<T>) -> Self {
        Self { lock, value: PhantomData }
    }

    #[inline(never)]
    fn release_mutex(lock: &BiasedLock<T>) {
        lock.holder.store(NOBODY, Relaxed);
        // SAFETY: the guard that is ending still has sole access, until what is taken here is dropped.
        let bias = unsafe { (*lock.held.get()).take() };
        drop(bias.map(ManuallyDrop::into_inner));
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists: see the module's comment.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as in `deref`.
        if unsafe { (*self.lock.held.get()).is_none() } {
            self.lock.inside.store(false, Release);
        } else {
            Self::release_mutex(self.lock);
        }
    }
}

/// A value with work to do when its lock is let go, some of it afterwards.
pub(crate) trait Leave: Sized {
    fn leave(guard: Guard<'_, Self>);
}

/// A guard that goes to [`Leave::leave`] when it is dropped.
pub(crate) struct LeavingGuard<'a, T: Leave>(ManuallyDrop<Guard<'a, T>>);

impl<'a, T: Leave> LeavingGuard<'a, T> {
    #[inline(always)]
    pub(crate) fn new(guard: Guard<'a, T>) -> Self {
        Self(ManuallyDrop::new(guard))
    }
}

impl<T: Leave> Deref for LeavingGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Leave> DerefMut for LeavingGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Leave> Drop for LeavingGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        T::leave(Guard::new(self.0.lock));
    }
}
