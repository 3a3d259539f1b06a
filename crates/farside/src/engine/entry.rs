//! Entering and leaving an engine.

#![allow(unsafe_code, reason = "an owner enters its engine without a lock")]

use std::mem::{ManuallyDrop, take};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Waker;

use super::Engine;
use super::mailbox::Mailbox;
use crate::error::{Result, contain_panic};
use crate::resources::Resources;
use crate::sys::Creator;
use crate::sys::biased_lock::{BiasedLock, Guard};

/// An engine, as the threads that advance it share it.
pub(crate) struct Core {
    lock: BiasedLock<Engine>,
    pub(crate) mailbox: Arc<Mailbox>,
}

impl Core {
    pub(crate) fn new(
        resources: Arc<Resources>,
        mailbox: Mailbox,
        has_owner: bool,
    ) -> Result<Self> {
        let mailbox = Arc::new(mailbox);
        Ok(Self {
            lock: BiasedLock::new(Engine::new(resources, mailbox.clone())?, has_owner),
            mailbox,
        })
    }

    /// # Safety
    /// `shared` must be the same in every call, and unless it is set, so must the calling thread.
    #[inline(always)]
    pub(crate) unsafe fn enter(&self, shared: bool) -> Result<Entered<'_>> {
        let guard = match shared {
            true => self.lock.lock(),
            // SAFETY: the caller's promise.
            false => unsafe { self.lock.lock_as_owner() },
        };
        let mut engine = Entered(ManuallyDrop::new(guard?));
        if self.mailbox.attention.load(Relaxed) != 0 {
            engine.attend(self.mailbox.attention.swap(0, Acquire));
        }
        Ok(engine)
    }

    /// Enters as the owner, if that takes nothing but stepping in. With no error to carry, the
    /// shortest operations keep all their state in registers.
    ///
    /// # Safety
    /// As for [`Self::enter`], without `shared`.
    #[inline(always)]
    pub(crate) unsafe fn step_in(&self) -> Option<Entered<'_>> {
        if self.mailbox.attention.load(Relaxed) != 0 {
            return None;
        }
        // SAFETY: the caller's promise.
        Some(Entered(ManuallyDrop::new(unsafe { self.lock.try_lock_as_owner() }?)))
    }

    /// Enters from the service thread, if nobody else is there.
    pub(crate) fn visit(&self) -> Option<Entered<'_>> {
        self.lock.try_lock().map(|guard| Entered(ManuallyDrop::new(guard)))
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

/// Sole access to an engine.
pub(crate) struct Entered<'a>(ManuallyDrop<Guard<'a, Engine>>);

impl Deref for Entered<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if guard.operations.has_deferred | guard.peers.io.was_disarmed {
            leave_with_care(guard);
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
