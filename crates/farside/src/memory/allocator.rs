//! A global allocator that tells the library how long large allocations live.

#![allow(unsafe_code, reason = "wraps an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::registry::Registry;
use super::shared::Span;
use crate::sys::{Creator, lock};

/// Smaller allocations are not tracked, so the table's own nodes never are.
const LARGE: usize = 64 << 10;

/// By address.
type Table = BTreeMap<usize, Allocation>;

static TABLE: Mutex<Table> = Mutex::new(BTreeMap::new());
/// The process that keeps the table. In a forked child its lock may be held for good.
static KEEPER: OnceLock<Creator> = OnceLock::new();

struct Allocation {
    len: usize,
    registry: Option<Arc<Registry>>,
}

/// Keeps ordinary buffers registered with RDMA adapters from one operation to the next.
///
/// Without it, a `Vec` or a slice is registered anew for each long transfer, because nothing tells
/// farside when it is freed. With it, an allocation of 64 KiB or more stays registered until it is
/// freed or moved. It passes all allocations on to the allocator that it wraps.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: farside::Allocator = farside::Allocator::new(std::alloc::System);
/// # fn main() {}
/// ```
#[derive(Debug)]
pub struct Allocator<A = System>(A);

impl<A> Allocator<A> {
    /// Wraps another allocator.
    pub const fn new(inner: A) -> Self {
        Self(inner)
    }
}

// SAFETY: every block comes from the inner allocator, and goes back to it at most once.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Allocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        track(unsafe { self.0.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        track(unsafe { self.0.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        if untrack(start, layout.size()) {
            // SAFETY: the caller's promise.
            unsafe { self.0.dealloc(start, layout) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller's promise. The old block is valid for the copy, as it is never freed.
        let moved = unsafe {
            if untrack(start, layout.size()) {
                self.0.realloc(start, layout, len)
            } else {
                let moved = self.0.alloc(Layout::from_size_align_unchecked(len, layout.align()));
                if !moved.is_null() {
                    ptr::copy_nonoverlapping(start, moved, len.min(layout.size()));
                }
                moved
            }
        };
        track(moved, len)
    }
}

#[inline]
fn track(start: *mut u8, len: usize) -> *mut u8 {
    if len >= LARGE && !start.is_null() {
        KEEPER.get_or_init(Creator::now);
        if let Some(mut table) = table() {
            table.insert(start.expose_provenance(), Allocation { len, registry: None });
        }
    }
    start
}

/// False if an adapter may still reach the block.
#[inline]
fn untrack(start: *mut u8, len: usize) -> bool {
    // The table is unlocked before deregistering, which may log, and so allocate.
    let registry = || table()?.remove(&start.addr())?.registry;
    len < LARGE || registry().is_none_or(release)
}

/// An operation holds a registry only while it keeps the memory from being freed.
fn release(registry: Arc<Registry>) -> bool {
    Arc::into_inner(registry).is_some_and(|mut registry| registry.release())
}

fn table() -> Option<MutexGuard<'static, Table>> {
    KEEPER.get()?.is_here().then(|| lock(&TABLE))
}

/// The registry of a tracked allocation. An allocation that is freed before this is dropped is leaked.
#[derive(Clone)]
pub(crate) struct Tracked(Arc<Registry>);

impl Tracked {
    /// That of the allocation which `span` lies in.
    pub(crate) fn find(span: Span<'_>) -> Option<Self> {
        let (mut table, address) = (table()?, span.start().addr().get());
        let (&start, allocation) = table.range_mut(..=address).next_back()?;
        let len = Some(allocation.len).filter(|len| address + span.len() <= start + len)?;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(start))?;
        // SAFETY: `untrack` releases the registry before the block is freed, or else leaks the block.
        // Only adapters use these bytes through it, and only those of an operation's own span.
        let new = || Arc::new(Registry::new(unsafe { Span::new(start, len) }));
        Some(Self(allocation.registry.get_or_insert_with(new).clone()))
    }

    /// A span with the registry that was found for it, if one was.
    #[inline]
    pub(crate) fn cover<'a>(found: &'a Option<Self>, span: Span<'a>) -> Span<'a> {
        found.as_ref().map_or(span, |found| span.registered(Some(&found.0)))
    }
}

/// Gives up the registrations that no operation is using. True if there was one.
pub(super) fn trim() -> bool {
    let is_idle = |registry: &mut Arc<Registry>| Arc::strong_count(registry) == 1;
    // One at a time, as a list that grew under the lock could be a large allocation itself.
    let mut from = 0;
    let next = || {
        let mut table = table()?;
        let mut rest = table.range_mut(from..);
        let (start, idle) = rest.find_map(|(at, it)| Some((*at, it.registry.take_if(is_idle)?)))?;
        from = start;
        Some(idle)
    };
    std::iter::from_fn(next).map(release).count() > 0
}
