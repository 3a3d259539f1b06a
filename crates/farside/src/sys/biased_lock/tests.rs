//! The lock on real threads.

use std::hint::black_box;
use std::sync::Arc;
use std::thread;

use super::primitives::STREAK;
use super::{BiasedLock, Owner};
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
