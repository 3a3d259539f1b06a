//! The lock on real threads.

use std::hint::black_box;
use std::sync::Arc;
use std::thread;

use super::primitives::STREAK;
use super::{BiasedArc, BiasedLock, Owner};
use crate::error::ErrorKind;

#[test]
fn no_update_is_lost_while_another_thread_keeps_revoking_the_bias() {
    let lock = BiasedLock::new(0_u64, true);
    let add = |count: &mut u64| *count = black_box(*count) + 1;
    let mut own = 0;
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            for _ in 0..2000 {
                thread::sleep(std::time::Duration::from_micros(10));
                add(&mut lock.lock().unwrap());
            }
        });
        while !other.is_finished() {
            add(&mut lock.lock_often(|| Ok(())).unwrap());
            own += 1;
        }
    });
    assert_eq!(*lock.lock().unwrap(), own + 2000);
}

#[test]
fn a_thread_that_holds_the_lock_is_refused_with_the_bias_and_without() {
    let lock = BiasedLock::new((), true);
    for _ in 0..2 * STREAK {
        let _held = lock.lock_often(|| Ok(())).unwrap();
        for again in [lock.lock(), lock.lock_often(|| Ok(()))] {
            assert_eq!(again.err().map(|error| error.kind()), Some(ErrorKind::InvalidInput));
        }
        assert!(lock.try_lock().is_none());
    }
}

#[test]
fn a_lock_has_one_owner_for_good() {
    let lock = Arc::new(BiasedLock::new((), true));
    drop(Owner::claim(&lock).unwrap());
    assert!(thread::spawn(move || Owner::claim(&lock).is_none()).join().unwrap());
}

#[test]
fn the_librarys_own_threads_leave_the_bias_to_the_users() {
    let lock = Arc::new(BiasedLock::new((), true));
    let shared = lock.clone();
    let wins = |lock: &BiasedLock<()>| {
        (0..STREAK).for_each(|_| drop(lock.lock_often(|| Ok(()))));
        lock.lock_if_biased().is_some()
    };
    let own = crate::sys::thread::spawn("farside-test", move || wins(&shared));
    assert!(!own.unwrap().join().unwrap());
    assert_eq!(wins(&lock), super::primitives::has_process_fence());
}

#[test]
fn a_value_is_dropped_once_when_reuse_ends_amid_traffic() {
    for _ in 0..200 {
        let witness = Arc::new(());
        let arc = BiasedArc::from(witness.clone());
        thread::scope(|scope| {
            let ending = scope.spawn(|| arc.end_reuse());
            while !ending.is_finished() {
                [arc.reuse(), arc.reuse()].into_iter().for_each(BiasedArc::release);
            }
        });
        arc.reuse().release();
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(arc);
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
