//! Registrations with adapters. One is kept only beside the memory that it covers, so none goes stale.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use farside_verbs::raw::{Piece, Registration};
use farside_verbs::{Access, RemoteAddress};

use super::owned::{Pinned, View, register};
use super::shared::{Span, SpanMut};
use crate::error::{Result, contain_panic};
use crate::route::{Adapter, from_verbs, locked_memory_limit};
use crate::sys::{Mapping, lock};

/// From this length on, registering memory for one operation costs less than copying it.
pub(crate) const WORTH_REGISTERING: usize = 256 << 10;
/// Memory is registered in parts, as it is used: of this length, or of as much more as keeps them few.
const SHORTEST_PART: usize = 4 << 20;
const MOST_PARTS: usize = 1024;
/// After a failure, this many slices do without before registering is tried again.
const BACKOFF: u32 = 4096;
/// A grant's address for adapters differs from the real one by a multiple of this, below 2^60.
pub(super) const SHIFT_UNIT: u64 = 1 << 30;

/// The registrations of a piece of memory for local use. They give no peer any right.
#[derive(Debug)]
pub(crate) struct Registry {
    /// Only adapters use them through this.
    bytes: Span<'static>,
    /// The logarithm of a part's length.
    part_bits: u32,
    first: OnceLock<Box<Entry>>,
    backoff: AtomicU32,
}

#[derive(Debug)]
struct Entry {
    /// Each with a lock that is held while it is being registered.
    parts: Box<[(OnceLock<Registration>, Mutex<()>)]>,
    /// A packed [`Granted`], or 0.
    granted: AtomicU64,
    adapter: Arc<Adapter>,
    next: OnceLock<Box<Entry>>,
}

/// The registration that a grant of all the memory has. Using that keeps its pages from being counted
/// twice. If the grant ends meanwhile, the request fails with its queue pair, and is repeated.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Granted {
    pub(super) local_key: u32,
    pub(super) shift: u64,
    pub(super) is_writable: bool,
}

impl Granted {
    fn pack(self) -> u64 {
        let high = (self.shift / SHIFT_UNIT) << 2 | u64::from(self.is_writable) << 1 | 1;
        high << 32 | u64::from(self.local_key)
    }

    fn unpack(word: u64) -> Option<Self> {
        let (shift, is_writable) = ((word >> 34) * SHIFT_UNIT, word >> 33 & 1 == 1);
        (word != 0).then_some(Self { local_key: word as u32, shift, is_writable })
    }
}

impl Registry {
    pub(super) fn new(bytes: Span<'static>) -> Self {
        let part = bytes.len().div_ceil(MOST_PARTS).max(SHORTEST_PART).next_power_of_two();
        let (first, backoff) = Default::default();
        Self { bytes, part_bits: part.ilog2(), first, backoff }
    }

    /// The start of `span`, as far as one registration covers it.
    pub(crate) fn within_part<'a>(&self, span: Span<'a>) -> Span<'a> {
        span.first(((self.part_of(span) + 1) << self.part_bits) - self.offset_of(span))
    }

    /// The registration of the part that `span` starts in.
    pub(crate) fn part(&self, adapter: &Arc<Adapter>, span: Span<'_>) -> Option<&Registration> {
        self.entry(adapter)?.parts.get(self.part_of(span))?.0.get()
    }

    /// How a request names `span`, which must be within a part, if that needs no new registration.
    pub(crate) fn piece(
        &self,
        adapter: &Arc<Adapter>,
        span: Span<'_>,
        writes: bool,
    ) -> Option<Piece> {
        let (address, len) = (span.address(), span.len() as u32);
        if let Some(registration) = self.part(adapter, span) {
            return Some(Piece { address, len, key: registration.local_key() });
        }
        let granted = Granted::unpack(self.entry(adapter)?.granted.load(Relaxed))?;
        let piece = Piece { address: address + granted.shift, len, key: granted.local_key };
        (granted.is_writable || !writes).then_some(piece)
    }

    /// Whether to register another part. Memory that would take most of the limit is not kept registered.
    pub(crate) fn may_grow(&self) -> bool {
        locked_memory_limit().is_none_or(|limit| self.bytes.len() <= limit / 2)
            && self.backoff.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
    }

    /// Registers the part that `span` starts in. It takes long, and so runs outside any engine.
    pub(crate) fn register_part(&self, adapter: &Arc<Adapter>, span: Span<'_>) -> Result<()> {
        let part = self.part_of(span);
        let (registration, busy) = &self.add_entry(adapter).parts[part];
        let _busy = lock(busy);
        if registration.get().is_none() {
            let bytes = self.within_part(self.bytes.skip(part << self.part_bits));
            let access = Access::LOCAL_WRITE | Access::WINDOW_BIND | Access::RELAXED_ORDERING;
            let made = register(adapter, bytes, bytes.address(), access);
            _ = registration.set(made.inspect_err(|_| self.backoff.store(BACKOFF, Relaxed))?);
        }
        Ok(())
    }

    pub(super) fn share_grant(&self, adapter: &Arc<Adapter>, granted: Granted) {
        _ = self.add_entry(adapter).granted.compare_exchange(0, granted.pack(), Relaxed, Relaxed);
    }

    /// Stops using the registrations of the grant that has this shift.
    pub(super) fn forget_grant(&self, shift: u64) {
        let is_its = |word| Granted::unpack(word).is_some_and(|granted| granted.shift == shift);
        for entry in self.entries() {
            _ = entry.granted.try_update(Relaxed, Relaxed, |word| is_its(word).then_some(0));
        }
    }

    /// Ends all registrations. False if the memory must never be used again.
    pub(super) fn release(&mut self) -> bool {
        let (mut next, mut is_free) = (self.first.take(), true);
        while let Some(mut entry) = next {
            for registration in entry.parts.iter_mut().filter_map(|(part, _)| part.take()) {
                is_free &= deregister(registration).is_ok();
            }
            next = entry.next.take();
        }
        is_free
    }

    fn offset_of(&self, span: Span<'_>) -> usize {
        (span.address() - self.bytes.address()) as usize
    }

    fn part_of(&self, span: Span<'_>) -> usize {
        self.offset_of(span) >> self.part_bits
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.first.get(), |entry| entry.next.get()).map(|entry| &**entry)
    }

    fn entry(&self, adapter: &Arc<Adapter>) -> Option<&Entry> {
        self.entries().find(|entry| Arc::ptr_eq(&entry.adapter, adapter))
    }

    fn add_entry(&self, adapter: &Arc<Adapter>) -> &Entry {
        let new = || {
            let count = self.bytes.len().div_ceil(1 << self.part_bits);
            let (granted, next) = Default::default();
            let parts = std::iter::repeat_with(Default::default).take(count).collect();
            Box::new(Entry { parts, granted, adapter: adapter.clone(), next })
        };
        let mut entry = self.first.get_or_init(new);
        while !Arc::ptr_eq(&entry.adapter, adapter) {
            entry = entry.next.get_or_init(new);
        }
        entry
    }
}

/// Zeroed bytes of the library's own, registered with one adapter.
#[derive(Debug)]
pub(crate) struct RegisteredPages {
    pages: Arc<Mapping>,
    pinned: Pinned,
}

impl RegisteredPages {
    pub(crate) fn new(adapter: &Adapter, len: usize, access: Access) -> Result<Self> {
        let pages = Arc::new(Mapping::private(len, false)?);
        let bytes = View::new(pages.clone(), |pages| SpanMut::of_mapping(pages).first(len));
        Ok(Self { pages, pinned: Pinned::new(adapter, bytes, 0, access)? })
    }

    pub(crate) fn span(&self) -> SpanMut<'_> {
        Span::of_mapping(&self.pages)
    }

    /// The first byte, as a peer names it.
    #[inline]
    pub(crate) fn remote_address(&self) -> RemoteAddress {
        self.pinned.remote_address()
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.pinned.local_key()
    }
}

/// Ends a registration, and warns if the adapter refuses.
pub(crate) fn deregister(registration: Registration) -> Result<()> {
    registration.deregister().map_err(from_verbs).inspect_err(|error| {
        // In a forked child nothing of the parent's may be undone, and no adapter reaches the copy.
        if error.kind() != crate::error::ErrorKind::Forked {
            contain_panic(|| tracing::warn!("{error}; its pages stay locked"));
        }
    })
}
