//! Registrations with adapters. One is kept only beside the memory that it covers, so none goes stale.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use farside_verbs::raw::Registration;
use farside_verbs::{self as verbs};

use super::buf;
use super::shared::{Span, SpanMut};
use crate::Result;
use crate::error::contain_panic;
use crate::transport::verbs::route::{Adapter, from_verbs};

/// After a failure, this many operations copy instead before registering is tried again.
const RESPITE: u32 = 4096;

/// The registrations of a piece of memory for local use, each made when an adapter first needs it.
#[derive(Debug)]
pub(crate) struct Registry {
    bytes: SpanMut<'static>,
    /// Whether receivers may read messages straight out of the memory.
    pub(crate) is_readable: bool,
    first: OnceLock<Box<Entry>>,
    respite: AtomicU32,
}

#[derive(Debug)]
struct Entry {
    registration: Registration,
    adapter: Arc<Adapter>,
    next: OnceLock<Box<Entry>>,
}

impl Registry {
    /// # Safety
    /// The bytes must stay allocated until the registry has been dropped.
    pub(super) unsafe fn new(bytes: SpanMut<'_>, is_readable: bool) -> Self {
        // SAFETY: the caller's promise.
        let bytes = unsafe { bytes.extend() };
        Self { bytes, is_readable, first: OnceLock::new(), respite: AtomicU32::new(0) }
    }

    #[inline(always)]
    pub(super) fn span(&self) -> SpanMut<'_> {
        self.bytes.registered(Some(self))
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether [`Self::on`] would have to ask the adapter.
    pub(crate) fn would_register(&self, adapter: &Arc<Adapter>) -> bool {
        let mut entries = std::iter::successors(self.first.get(), |entry| entry.next.get());
        self.respite.load(Relaxed) == 0 && !entries.any(|it| Arc::ptr_eq(&it.adapter, adapter))
    }

    /// `None` if the memory cannot be registered, and must be copied through memory that is.
    #[inline]
    pub(crate) fn on(&self, adapter: &Arc<Adapter>) -> Option<&Registration> {
        let mut place = &self.first;
        loop {
            let entry = place.get().or_else(|| self.fill(place, adapter))?;
            if Arc::ptr_eq(&entry.adapter, adapter) {
                return Some(&entry.registration);
            }
            place = &entry.next;
        }
    }

    #[cold]
    #[expect(clippy::borrowed_box)]
    fn fill<'a>(
        &self,
        place: &'a OnceLock<Box<Entry>>,
        adapter: &Arc<Adapter>,
    ) -> Option<&'a Box<Entry>> {
        if self.respite.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return None;
        }
        let mut access = verbs::Access::LOCAL_WRITE;
        access.set(verbs::Access::REMOTE_READ, self.is_readable);
        // SAFETY: the bytes outlive the registry, and no peer is given the right to write them.
        match unsafe { register(adapter, self.bytes.readable(), self.bytes.address(), access) } {
            Ok(registration) => Some(place.get_or_init(|| {
                Box::new(Entry { registration, adapter: adapter.clone(), next: OnceLock::new() })
            })),
            Err(error) => {
                contain_panic(|| tracing::info!("a buffer will be copied: {error}"));
                self.respite.store(RESPITE, Relaxed);
                None
            }
        }
    }
}

/// Registers `bytes` under `address`. If a limit is in the way, idle pooled memory makes room.
///
/// # Safety
/// The bytes must stay allocated while the adapter can reach them through the registration. If
/// `access` lets it write, no reference may cover what it writes.
pub(crate) unsafe fn register(
    adapter: &Adapter,
    bytes: Span<'_>,
    address: u64,
    access: verbs::Access,
) -> Result<Registration> {
    // SAFETY: the caller's promise.
    let attempt = || unsafe {
        adapter.domain.register_at(bytes.start().as_ptr(), bytes.len(), address, access)
    };
    match attempt() {
        Err(error) if error.kind() == verbs::ErrorKind::LimitExceeded && buf::trim_all() => {
            attempt()
        }
        result => result,
    }
    .map_err(from_verbs)
}
