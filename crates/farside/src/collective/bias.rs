//! A mutex that one frequent user takes with two plain stores.
//!
//! Locking and unlocking would be much of a barrier between two ranks. So the first thread that
//! comes often enough in a row becomes the favourite, for good. It stores `inside` and loads `open`,
//! with no fence between. Any other thread takes the mutex, stores `open`, makes every thread of the
//! process pass a fence (`membarrier`), and waits until `inside` is clear.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, futex, membarrier};

use crate::sys::lock;

/// So many turns in a row repay the fence that the next other thread will need.
const STREAK: u32 = 256;
/// Stands in for the fence if a sandbox has come to deny it. No CPU holds a store back for so long.
const SETTLING: Duration = Duration::from_millis(50);
/// The number of no thread.
const NOBODY: u64 = u64::MAX;

thread_local! {
    /// Never reused, and 0 until the thread first takes a mutex.
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if THREAD.get() == 0 {
        THREAD.set(NEXT.fetch_add(1, Relaxed));
    }
    THREAD.get()
}

pub(super) struct Biased<T> {
    /// The favourite while it may pass without the mutex. Changed only under the mutex.
    open: AtomicU64,
    /// Written by the favourite alone.
    inside: AtomicU32,
    record: Mutex<Record>,
    value: UnsafeCell<T>,
}

struct Record {
    /// False once `membarrier` has failed.
    may_open: bool,
    favourite: u64,
    /// Who held the mutex last, and how many quick turns it has asked for since anyone else did.
    last: u64,
    streak: u32,
}

// SAFETY: only a `Guard` or a `Turn` leads to the value, and there is at most one at a time.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub fn new(value: T) -> Self {
        let may_open = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            open: AtomicU64::new(NOBODY),
            inside: AtomicU32::new(0),
            record: Mutex::new(Record { may_open, favourite: NOBODY, last: NOBODY, streak: 0 }),
            value: UnsafeCell::new(value),
        }
    }

    pub fn lock(&self) -> Guard<'_, T> {
        self.take_over(lock(&self.record))
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let mut record = self.record.try_lock().ok()?;
        self.shut(&mut record);
        (self.inside.load(Acquire) == 0).then(|| Guard { biased: self, record, value: PhantomData })
    }

    /// As [`Self::lock`], for a caller to whom nanoseconds count.
    #[inline(always)]
    pub fn quickly(&self) -> Turn<'_, T> {
        let thread = THREAD.get();
        if self.open.load(Relaxed) == thread && self.inside.load(Relaxed) == 0 {
            self.inside.store(1, Relaxed);
            compiler_fence(SeqCst);
            let turn = Turn { biased: self, guard: ManuallyDrop::new(None) };
            if self.open.load(Acquire) == thread {
                return turn;
            }
        }
        Turn { biased: self, guard: ManuallyDrop::new(Some(self.lock_and_count())) }
    }

    #[inline(never)]
    fn lock_and_count(&self) -> Guard<'_, T> {
        let mut guard = self.lock();
        guard.record.streak = guard.record.streak.saturating_add(1);
        guard
    }

    /// Ends a quick turn that held the mutex.
    #[inline(never)]
    fn unlock_and_favour(&self, mut guard: Guard<'_, T>) {
        let Record { may_open, favourite, last, streak } = &mut *guard.record;
        if *may_open && *streak >= STREAK && [NOBODY, *last].contains(favourite) {
            *favourite = *last;
            self.open.store(*last, Relaxed);
        }
    }

    fn take_over<'a>(&'a self, mut record: MutexGuard<'a, Record>) -> Guard<'a, T> {
        self.shut(&mut record);
        // Pairs with the releasing store of a `Turn` that ends.
        while self.inside.load(Acquire) != 0 {
            _ = futex::wait(&self.inside, futex::Flags::PRIVATE, 1, None);
        }
        Guard { biased: self, record, value: PhantomData }
    }

    /// From now on the favourite is either seen inside, or needs the mutex.
    fn shut(&self, record: &mut Record) {
        let thread = this_thread();
        if std::mem::replace(&mut record.last, thread) != thread {
            record.streak = 0;
        }
        let open = self.open.load(Relaxed);
        if open != NOBODY {
            self.open.store(NOBODY, Relaxed);
            if open != thread && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                record.may_open = false;
                std::thread::sleep(SETTLING);
            }
        }
    }

    #[cold]
    fn wake(&self) {
        _ = futex::wake(&self.inside, futex::Flags::PRIVATE, 1);
    }
}

/// Sole access to the value, by the mutex.
pub(super) struct Guard<'a, T> {
    biased: &'a Biased<T>,
    record: MutexGuard<'a, Record>,
    /// So that it is `Sync` only if the value is.
    value: PhantomData<&'a mut T>,
}

impl<T> Guard<'_, T> {
    /// Lets others in until `signal` is notified, or for `timeout`.
    pub fn wait(self, signal: &Condvar, timeout: Duration) -> Self {
        let waited = signal.wait_timeout(self.record, timeout);
        self.biased.take_over(waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it holds the mutex, and the favourite is shut out: see the module's comment.
        unsafe { &*self.biased.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.biased.value.get() }
    }
}

/// Sole access to the value, by the mutex or as the favourite.
pub(super) struct Turn<'a, T> {
    biased: &'a Biased<T>,
    /// Dropped by hand, which keeps the favourite's way out short enough to inline.
    guard: ManuallyDrop<Option<Guard<'a, T>>>,
}

impl<T> Turn<'_, T> {
    #[inline(always)]
    pub fn get(&mut self) -> &mut T {
        // SAFETY: it has a guard, or else whoever holds the mutex waits for `inside`.
        unsafe { &mut *self.biased.value.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(guard) = self.guard.take() {
            return self.biased.unlock_and_favour(guard);
        }
        self.biased.inside.store(0, Release);
        compiler_fence(SeqCst);
        if self.biased.open.load(Relaxed) == NOBODY {
            self.biased.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    fn become_favourite<T>(biased: &Biased<T>) {
        (0..STREAK).for_each(|_| drop(biased.quickly()));
        assert!(biased.quickly().guard.is_none());
    }

    #[test]
    fn no_update_is_lost_while_others_keep_shutting_the_favourite_out() {
        let (biased, done) = (Biased::new(0_u64), AtomicBool::new(false));
        let add = |count: &mut u64| *count = black_box(*count) + 1;
        become_favourite(&biased);
        let mut own = 0;
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..2000 {
                    while biased.open.load(Relaxed) == NOBODY {
                        thread::yield_now();
                    }
                    add(&mut biased.lock());
                }
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                add(biased.quickly().get());
                own += 1;
            }
        });
        assert_eq!(*biased.lock(), own + 2000);
    }

    #[test]
    fn others_wait_for_the_favourites_turn_and_never_replace_it() {
        let biased = Biased::new(0);
        become_favourite(&biased);
        let mut turn = biased.quickly();
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                assert!(biased.try_lock().is_none());
                assert_eq!(*biased.lock(), 1);
                assert!((0..2 * STREAK).all(|_| biased.quickly().guard.is_some()));
            });
            while biased.open.load(Relaxed) != NOBODY {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(20));
            *turn.get() = 1;
            drop(turn);
            other.join().unwrap();
        });
        become_favourite(&biased);
    }
}
