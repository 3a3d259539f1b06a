//! Protection domains.

use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Context, Result};

/// A set of registrations and queues that may be used together. Clones share it.
///
/// The peer of any of its queue pairs can reach any of its exposed memory, given the key.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Handle<sys::ibv_pd>,
    context: Context,
}

impl Context {
    /// Makes a protection domain. See `ibv_alloc_pd(3)`.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        self.creator().check()?;
        // SAFETY: the context is open.
        let raw = sys::created(unsafe { (self.verbs().ibv_alloc_pd)(self.raw()) })
            .map_err(|errno| self.error("create a protection domain", errno))?;
        let context = self.clone();
        Ok(ProtectionDomain(Arc::new(Inner { raw, context })))
    }
}

impl ProtectionDomain {
    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.as_ptr()
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.context.creator().is_current() {
            // SAFETY: everything made in the domain held it alive, so none of that is in use.
            unsafe { (self.context.verbs().ibv_dealloc_pd)(self.raw.as_ptr()) };
        }
    }
}
