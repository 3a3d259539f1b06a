//! An `Arc` that one thread clones and releases with no atomic instruction.
//!
//! Such an instruction waits until all earlier stores have left the core, and after a message those go
//! to another core. So that thread counts the references which it is done with, and uses them again.

#![allow(unsafe_code, reason = "keeps references as a count")]

use std::ops::Deref;
use std::sync::Arc;

use super::BiasedLock;

/// Its value is dropped only after [`Self::end_reuse`].
#[expect(missing_debug_implementations, reason = "public only in name, for sealed traits")]
pub struct BiasedArc<T>(Arc<Inner<T>>);

struct Inner<T> {
    /// How many of the `Arc`'s references belong to nobody. `None` once no more are kept.
    spare: BiasedLock<Option<usize>>,
    value: T,
}

impl<T> BiasedArc<T> {
    /// A clone that is meant for [`Self::release`].
    #[inline(always)]
    pub(crate) fn reuse(&self) -> Self {
        let take_one = |spare: &mut usize| spare.checked_sub(1).map(|rest| *spare = rest);
        match self.0.spare.lock_if_biased().and_then(|mut spare| take_one(spare.as_mut()?)) {
            // SAFETY: one has just been taken off the count.
            Some(()) => unsafe { self.revive() },
            None => self.clone(),
        }
    }

    /// Drops it, or keeps it for [`Self::reuse`]. The first of the user's threads to call this is the one that can.
    #[inline(always)]
    pub(crate) fn release(self) {
        let is_kept = match self.0.spare.lock_if_biased() {
            Some(mut spare) => spare.as_mut().map(|spare| *spare += 1).is_some(),
            None => false,
        };
        if is_kept { std::mem::forget(self) } else { self.drop_slowly() }
    }

    #[inline(never)]
    fn drop_slowly(self) {
        self.0.spare.take_bias_if_free();
    }

    /// A function that gives a clone for as long as the value lives, and does not keep that alive.
    #[cfg(feature = "tokio")]
    pub(crate) fn downgrade(&self) -> impl Fn() -> Option<Self> + use<T> {
        let weak = Arc::downgrade(&self.0);
        move || weak.upgrade().map(Self)
    }

    /// Drops the references that are kept, and keeps no more.
    pub(crate) fn end_reuse(&self) {
        let spare = self.0.spare.lock().ok().and_then(|mut spare| spare.take());
        // SAFETY: all of them have just been taken off the count.
        (0..spare.unwrap_or(0)).for_each(|_| drop(unsafe { self.revive() }));
    }

    /// # Safety
    /// The caller must have taken a reference off the count, which stands for one that was forgotten.
    #[inline(always)]
    unsafe fn revive(&self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::read(self) }
    }
}

impl<T> From<T> for BiasedArc<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(Inner { spare: BiasedLock::new(Some(0), true), value }))
    }
}

impl<T> Clone for BiasedArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for BiasedArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0.value
    }
}
