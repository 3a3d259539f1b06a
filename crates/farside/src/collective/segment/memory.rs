//! The bytes of a segment: a region of this rank's, or the mapping of its leader's.

#![allow(unsafe_code, reason = "keeps a span beside the handle that maps it")]

use std::ptr::NonNull;

use crate::context::Context;
use crate::error::Result;
use crate::memory::access::Access;
use crate::memory::shared::{Span, SpanMut};
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::worker::Shared;

/// Writable memory that starts a page.
pub(crate) struct SharedMemory {
    /// Valid while `_handle` lives.
    span: SpanMut<'static>,
    _handle: Box<dyn Send + Sync>,
}

impl SharedMemory {
    /// A region of `len` bytes that the host's other ranks can map.
    pub fn create(context: &Context, len: usize) -> Result<(Self, Region)> {
        // Huge pages would make every slot resident, and most teams use few.
        let region = context.region_builder(Access::READ_WRITE).huge_pages(false).build(len)?;
        let start = region.as_ptr().expect("the CPU can reach what the library allocates");
        // SAFETY: those are the region's own bytes, and no reference ever covers them.
        Ok((unsafe { Self::new(start, len, Box::new(region.clone())) }, region))
    }

    /// `None` unless it is mapped, and fit for a segment of `len` bytes. Its key came from another
    /// rank, and could be to any grant.
    pub fn map(remote: RemoteRegion<Shared>, len: usize) -> Option<Self> {
        let start = remote.as_ptr().filter(|start| start.addr().get().is_multiple_of(4096))?;
        let is_fit = remote.len() >= len && remote.access().contains(Access::READ_WRITE);
        // SAFETY: with these rights the range is mapped writable, and no reference covers it.
        is_fit.then(|| unsafe { Self::new(start, len, Box::new(remote)) })
    }

    /// # Safety
    /// The bytes must be fit for a [`SpanMut`] for as long as `handle` lives.
    unsafe fn new(start: NonNull<u8>, len: usize, handle: Box<dyn Send + Sync>) -> Self {
        assert!(start.addr().get().is_multiple_of(4096), "a mapping starts a page");
        // SAFETY: the caller's promise.
        Self { span: unsafe { Span::new(start, len) }, _handle: handle }
    }

    #[inline(always)]
    pub(super) fn span(&self) -> SpanMut<'_> {
        // SAFETY: `new` checked it. This spares each word a check of its own.
        unsafe { std::hint::assert_unchecked(self.span.start().addr().get().is_multiple_of(4096)) };
        self.span
    }
}
