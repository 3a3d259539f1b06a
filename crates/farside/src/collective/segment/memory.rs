//! The bytes of a segment: a region of this rank's, or the mapping of its leader's.

use std::sync::Arc;

use crate::context::Context;
use crate::error::Result;
use crate::memory::access::Access;
use crate::memory::mapped::Mapped;
use crate::memory::owned::View;
use crate::memory::shared::{Span, SpanMut};
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::worker::Shared;

/// Writable memory that starts a page.
pub(crate) struct SharedMemory(View<true, 4096>);

impl SharedMemory {
    /// A region of `len` bytes that the host's other ranks can map.
    pub fn create(context: &Context, len: usize) -> Result<(Self, Region)> {
        // Huge pages would make every slot resident, and most teams use few.
        let region = context.region_builder(Access::READ_WRITE).huge_pages(false).build(len)?;
        let view = View::new(Arc::new(region.clone()), |region| region.memory.span_mut());
        Ok((Self(view.shaped().expect("a mapping starts a page")), region))
    }

    /// `None` unless it is mapped, and fit for a segment of `len` bytes. Its key came from another
    /// rank, and could be to any grant.
    pub fn map(remote: RemoteRegion<Shared>, len: usize) -> Option<Self> {
        let may_use = remote.access().contains(Access::READ_WRITE);
        let view = View::new(Arc::new(remote), |remote| {
            remote.mapped().map_or(Span::EMPTY, Mapped::for_put).first(len)
        });
        (may_use && view.span().len() == len).then_some(Self(view.shaped()?))
    }

    #[inline(always)]
    pub(super) fn span(&self) -> SpanMut<'_> {
        self.0.span()
    }
}
