//! Runs the real lock under loom. The value is a cell of loom's, which notices any two accesses
//! that the lock has not ordered.

#![allow(unsafe_code, reason = "uses loom's cell")]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

#[allow(dead_code, clippy::duplicate_mod, reason = "it is compiled against loom's types")]
#[path = "lock.rs"]
mod lock;

/// `membarrier` makes the owner's compiler fence a full one, so both are full fences here.
mod primitives {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};

    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
    pub(super) use loom::sync::{Mutex, MutexGuard};

    pub(super) use crate::sys::thread::is_background;

    pub(super) const STREAK: u32 = 1;

    thread_local!(pub(super) static HAS_FENCES: Cell<bool> = const { Cell::new(true) });

    pub(super) fn has_process_fence() -> bool {
        true
    }

    pub(super) fn process_fence() -> bool {
        owner_fence();
        true
    }

    pub(super) fn owner_fence() {
        if HAS_FENCES.get() {
            loom::sync::atomic::fence(SeqCst);
        }
    }

    pub(super) fn pause(_: u32) {
        loom::thread::yield_now();
    }

    pub(super) fn this_thread() -> u64 {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1 << 32);
        loom::thread_local!(static THREAD: u64 = NEXT.fetch_add(1, Relaxed));
        THREAD.with(|number| *number)
    }
}

type Lock = lock::BiasedLock<UnsafeCell<u32>>;
type Owner = lock::Owner<UnsafeCell<u32>>;
type Guard<'a> = lock::Guard<'a, UnsafeCell<u32>>;
/// Takes the lock in some way, and says how many it has added.
type Way = fn(&Lock, Option<&Owner>) -> u32;

const AS_OWNER: Way = |_, owner| add(Some(owner.unwrap().lock().unwrap()));
const OFTEN: Way = |lock, _| add(Some(lock.lock_often(|| Ok(())).unwrap()));
const WAITING: Way = |lock, _| add(Some(lock.lock().unwrap()));
const TRYING: Way = |lock, _| add(lock.try_lock());

fn add(guard: Option<Guard<'_>>) -> u32 {
    // SAFETY: loom checks that nobody else is using the cell.
    guard.map(|guard| guard.with_mut(|count| unsafe { *count += 1 })).is_some().into()
}

/// The first thread has the bias when the second starts.
fn race(first: Way, second: Way, has_fences: bool) {
    primitives::HAS_FENCES.set(has_fences);
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(3);
    checker.check(move || {
        let lock = Arc::new(Lock::new(UnsafeCell::new(0), true));
        let owner = Owner::claim(&lock);
        let turn = || first(&lock, owner.as_ref());
        let (mut added, shared) = (turn(), lock.clone());
        let other = thread::spawn(move || second(&shared, None));
        added += turn() + turn() + other.join().unwrap();
        // SAFETY: as in `add`.
        assert_eq!(lock.lock().unwrap().with(|count| unsafe { *count }), added);
    });
}

#[test]
fn a_fixed_owner_and_any_other_thread_exclude_each_other() {
    for second in [TRYING, OFTEN] {
        race(AS_OWNER, second, true);
    }
}

#[test]
fn a_thread_that_has_won_the_bias_and_any_other_exclude_each_other() {
    for second in [TRYING, WAITING, OFTEN] {
        race(OFTEN, second, true);
    }
}

#[test]
#[should_panic = "Causality violation"]
fn the_model_notices_a_lock_without_fences() {
    race(AS_OWNER, TRYING, false);
}
