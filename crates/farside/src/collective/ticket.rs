//! Where a started call's outcome waits for its owner.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use crate::sys::lock;
use crate::{Error, Result};

/// A new ticket is done, with no error.
#[derive(Default)]
pub(super) struct Ticket {
    running: AtomicBool,
    state: Mutex<(Option<Error>, Leftovers)>,
}

/// What belongs to the user, and is dealt with outside every lock.
#[derive(Default)]
pub(super) struct Leftovers {
    waker: Option<Waker>,
    /// The buffers of an owner that was dropped early.
    orphan: Option<Box<dyn Send>>,
}

impl Leftovers {
    pub fn dispose(self) {
        drop(self.orphan);
        self.waker.into_iter().for_each(Waker::wake);
    }
}

impl Ticket {
    pub fn begin(&self) {
        self.running.store(true, Relaxed);
    }

    /// From here on, the call does not touch its buffers.
    pub fn end(&self, outcome: Result<()>) -> Leftovers {
        let mut state = lock(&self.state);
        state.0 = outcome.err();
        // Pairs with the load in `is_done`.
        self.running.store(false, Release);
        std::mem::take(&mut state.1)
    }

    pub fn is_done(&self) -> bool {
        !self.running.load(Acquire)
    }

    pub fn outcome(&self) -> Result<()> {
        lock(&self.state).0.clone().map_or(Ok(()), Err)
    }

    /// Returns false if the call is done already.
    pub fn wake_when_done(&self, waker: &Waker) -> bool {
        self.leave(Leftovers { waker: Some(waker.clone()), orphan: None })
    }

    pub fn keep_until_done(&self, buffers: Box<dyn Send>) {
        self.leave(Leftovers { waker: None, orphan: Some(buffers) });
    }

    fn leave(&self, mut leftovers: Leftovers) -> bool {
        let mut state = lock(&self.state);
        let running = !self.is_done();
        if running {
            std::mem::swap(&mut state.1, &mut leftovers);
        }
        running
    }
}
