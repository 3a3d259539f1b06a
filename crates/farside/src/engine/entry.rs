//! Entering and leaving an engine.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Waker;

use super::Engine;
use super::mailbox::Mailbox;
use crate::error::{Result, contain_panic};
use crate::resources::Resources;
use crate::sys::Creator;
use crate::sys::biased_lock::{self, BiasedLock, Guard, Leave, LeavingGuard};

/// An engine, as the threads that advance it share it.
#[expect(missing_debug_implementations, reason = "public only in name, for sealed traits")]
pub struct Core {
    lock: Arc<BiasedLock<Engine>>,
    pub(crate) mailbox: Arc<Mailbox>,
}

impl Core {
    pub(crate) fn new(resources: Arc<Resources>, mailbox: Mailbox) -> Result<Self> {
        let mailbox = Arc::new(mailbox);
        Ok(Self {
            lock: Arc::new(BiasedLock::new(Engine::new(resources, mailbox.clone())?, true)),
            mailbox,
        })
    }

    /// Makes the calling thread the owner. `None` if another is.
    pub(crate) fn claim(&self) -> Option<Owner> {
        Some(Owner { lock: biased_lock::Owner::claim(&self.lock)?, mailbox: self.mailbox.clone() })
    }

    /// Enters from any thread. One that does so often in a row comes to need no mutex.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        Ok(attend(self.lock.lock_often(|| Ok(()))?, &self.mailbox))
    }

    /// Enters from the service thread, if nobody else is there.
    pub(crate) fn visit(&self) -> Option<Entered<'_>> {
        self.lock.try_lock().map(Entered::new)
    }

    /// Fails if the calling thread is inside.
    pub(crate) fn refuse_reentry(&self) -> Result<()> {
        self.lock.refuse_reentry()
    }

    pub(crate) fn creator(&self) -> Creator {
        self.lock.creator()
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.lock.is_wanted()
    }
}

/// The way into an engine for the one thread that takes no mutex.
#[expect(missing_debug_implementations, reason = "public only in name, for sealed traits")]
pub struct Owner {
    lock: biased_lock::Owner<Engine>,
    mailbox: Arc<Mailbox>,
}

impl Owner {
    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        Ok(attend(self.lock.lock()?, &self.mailbox))
    }

    /// Enters if that takes nothing but stepping in. With no error to carry, the shortest
    /// operations keep all their state in registers.
    #[inline(always)]
    pub(crate) fn step_in(&self) -> Option<Entered<'_>> {
        if self.mailbox.attention.load(Relaxed) != 0 {
            return None;
        }
        self.lock.try_lock().map(Entered::new)
    }
}

/// Sole access to an engine.
pub(crate) type Entered<'a> = LeavingGuard<'a, Engine>;

#[inline(always)]
fn attend<'a>(guard: Guard<'a, Engine>, mailbox: &Mailbox) -> Entered<'a> {
    let mut engine = Entered::new(guard);
    if mailbox.attention.load(Relaxed) != 0 {
        engine.attend(mailbox.attention.swap(0, Acquire));
    }
    engine
}

impl Leave for Engine {
    #[inline(always)]
    fn leave(engine: Guard<'_, Self>) {
        if engine.operations.has_deferred | engine.peers.io.was_disarmed {
            leave_with_care(engine);
        }
    }
}

#[cold]
#[inline(never)]
fn leave_with_care(mut engine: Guard<'_, Engine>) {
    engine.settle();
    engine.alert_others();
    if engine.waiters.leftovers.is_empty() {
        return;
    }
    // Most often there is one, and the list keeps its memory.
    let last = engine.waiters.leftovers.pop();
    let others = if engine.waiters.leftovers.is_empty() {
        Vec::new()
    } else {
        take(&mut engine.waiters.leftovers)
    };
    drop(engine);
    for mut leftover in others.into_iter().chain(last) {
        // One task's panic must not cost the others their wake-ups.
        contain_panic(move || {
            leftover.waker.take().into_iter().for_each(Waker::wake);
            drop(leftover);
        });
    }
}
