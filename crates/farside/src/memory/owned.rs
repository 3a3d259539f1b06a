//! Bytes that are kept beside their owner, and so need no lifetime.
//!
//! No span that is given out here outlives the owner. No owner is dropped while an adapter can reach
//! its bytes: if one cannot be made to let go of them, the owner is leaked.

#![allow(unsafe_code, reason = "keeps spans and registrations beside their owners")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use farside_verbs::raw::Registration;
use farside_verbs::{Access, RemoteAddress};

use super::registry::{Registry, deregister};
use super::shared::{Span, SpanMut};
use super::{allocator, buf};
use crate::error::Result;
use crate::route::{Adapter, from_verbs};
use crate::sys::{Mapping, Pages};

/// Bytes of a shared owner, which it keeps alive. They start at a multiple of `ALIGN`, and number
/// `LEN` unless that is 0. The compiler drops the checks that those two settle.
pub(crate) struct View<const WRITE: bool = true, const ALIGN: usize = 1, const LEN: usize = 0> {
    span: Span<'static, WRITE>,
    owner: Arc<dyn Send + Sync>,
}

impl<const WRITE: bool> View<WRITE> {
    pub(crate) fn new<O: Send + Sync + 'static>(
        owner: Arc<O>,
        pick: impl FnOnce(&O) -> Span<'_, WRITE>,
    ) -> Self {
        // SAFETY: the span borrows from the owner alone, which stays where it is, and shared, while
        // the view holds a handle to it.
        Self { span: unsafe { pick(&owner).extend() }, owner }
    }

    /// `None` if it is too short or not so aligned.
    pub(crate) fn shaped<const ALIGN: usize, const LEN: usize>(
        self,
    ) -> Option<View<WRITE, ALIGN, LEN>> {
        let Self { span, owner } = self;
        (span.start().addr().get().is_multiple_of(ALIGN) && span.len() >= LEN)
            .then_some(View { span, owner })
    }
}

impl<const WRITE: bool, const ALIGN: usize, const LEN: usize> View<WRITE, ALIGN, LEN> {
    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_, WRITE> {
        let is_aligned = self.span.start().addr().get().is_multiple_of(ALIGN);
        // SAFETY: `shaped` checked both, and they always hold for what `new` makes.
        unsafe { std::hint::assert_unchecked(is_aligned & (self.span.len() >= LEN)) };
        if LEN == 0 { self.span } else { self.span.first(LEN) }
    }
}

impl<const WRITE: bool, const ALIGN: usize, const LEN: usize> fmt::Debug
    for View<WRITE, ALIGN, LEN>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.span.fmt(f)
    }
}

/// Bytes with their owner, and a registry of them.
pub(super) struct Registered<O: ?Sized> {
    readable: Span<'static>,
    writable: SpanMut<'static>,
    registry: Registry,
    owner: ManuallyDrop<O>,
}

impl<O> Registered<O> {
    /// # Safety
    /// The span must stay valid until `owner` is dropped, wherever that is moved.
    pub(super) unsafe fn new(bytes: SpanMut<'static>, owner: O) -> Self {
        Self::with(bytes.readable(), bytes, owner)
    }

    fn with(readable: Span<'static>, writable: SpanMut<'static>, owner: O) -> Self {
        let (registry, owner) = (Registry::new(readable), ManuallyDrop::new(owner));
        Self { readable, writable, registry, owner }
    }
}

/// Two views of the same bytes, of which the writable one may be empty.
pub(super) type Views = (View<false>, View);

impl Registered<Views> {
    pub(super) fn of_views(views: Views) -> Self {
        Self::with(views.0.span, views.1.span, views)
    }
}

impl<O: ?Sized> Registered<O> {
    #[inline(always)]
    pub(super) fn span(&self) -> Span<'_> {
        self.readable.registered(Some(&self.registry))
    }

    #[inline(always)]
    pub(super) fn span_mut(&self) -> SpanMut<'_> {
        self.writable.registered(Some(&self.registry))
    }

    pub(super) fn registry(&self) -> &Registry {
        &self.registry
    }
}

impl<O: ?Sized> Drop for Registered<O> {
    fn drop(&mut self) {
        if self.registry.release() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.owner) }
        }
    }
}

/// The only handle to some private bytes of a block, which can therefore be a slice.
pub(super) struct Exclusive {
    /// With the block's registry.
    span: SpanMut<'static>,
    block: Option<Arc<Registered<Box<dyn Send + Sync>>>>,
}

impl Exclusive {
    pub(super) const EMPTY: Self = Self { span: Span::EMPTY, block: None };

    /// A block of `len` zeroed bytes.
    pub(super) fn map(len: usize, pages: Pages) -> Result<Self> {
        let mapping = Mapping::private(len, pages)?;
        Ok(Self::block(mapping, |mapping| Span::of_mapping(mapping).first(len)))
    }

    pub(super) fn adopt(bytes: Vec<u8>) -> Self {
        Self::block(bytes, |bytes| Span::of_mut(bytes))
    }

    /// The bytes of either kind of owner lie outside it.
    fn block<O: Send + Sync + 'static>(
        mut owner: O,
        pick: impl FnOnce(&mut O) -> SpanMut<'_>,
    ) -> Self {
        // SAFETY: nothing touches the owner until the block is dropped, and each handle keeps that.
        unsafe {
            let bytes = pick(&mut owner).extend();
            let block = Arc::new(Registered::new(bytes, Box::new(owner) as _));
            Self { span: block.span_mut().extend(), block: Some(block) }
        }
    }

    /// Keeps at most `len` bytes, and gives the rest.
    pub(super) fn split_off(&mut self, len: usize) -> Self {
        let rest = Self { span: self.span.skip(len), block: self.block.clone() };
        self.span = self.span.first(len);
        rest
    }

    /// All that it was cut from: an address to tell that by, and its length.
    pub(super) fn whole(&self) -> (u64, usize) {
        self.block.as_ref().map_or((0, 0), |block| (block.span().address(), block.span().len()))
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Span<'_> {
        self.span.readable()
    }

    #[inline(always)]
    pub(super) fn span_mut(&mut self) -> SpanMut<'_> {
        self.span
    }
}

impl Deref for Exclusive {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: no other handle has these bytes, and a span that can write them borrows this one mutably.
        unsafe { std::slice::from_raw_parts(self.span.start().as_ptr(), self.span.len()) }
    }
}

impl DerefMut for Exclusive {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: no other handle has these bytes, and every span of them borrows this one.
        unsafe { std::slice::from_raw_parts_mut(self.span.start().as_ptr(), self.span.len()) }
    }
}

/// A view that is registered with one adapter.
pub(super) struct Pinned {
    /// There until the registration ends.
    held: Option<(Registration, Arc<dyn Send + Sync>)>,
    start: RemoteAddress,
    local_key: u32,
}

impl Pinned {
    /// Adapters name the bytes by their address plus `shift`.
    pub(super) fn new<const WRITE: bool>(
        adapter: &Adapter,
        View { span, owner }: View<WRITE>,
        shift: u64,
        access: Access,
    ) -> Result<Self> {
        let made = register(adapter, span, span.address() + shift, access)?;
        let (start, local_key) = (made.remote_address(), made.local_key());
        Ok(Self { held: Some((made, owner)), start, local_key })
    }

    /// The first byte, as a peer names it.
    #[inline]
    pub(super) fn remote_address(&self) -> RemoteAddress {
        self.start
    }

    #[inline]
    pub(super) fn local_key(&self) -> u32 {
        self.local_key
    }

    /// Does what dropping does, and says whether it worked.
    pub(super) fn release(&mut self) -> Result<()> {
        let Some((registration, owner)) = self.held.take() else { return Ok(()) };
        deregister(registration).inspect_err(|_| std::mem::forget(owner))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.release();
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pinned").field(&self.start).finish()
    }
}

/// Registers `bytes` under `address`. Peers get a right to change them only if the span is writable.
/// If a limit is in the way, what is only kept for speed makes room.
pub(crate) fn register<const WRITE: bool>(
    adapter: &Adapter,
    bytes: Span<'static, WRITE>,
    address: u64,
    access: Access,
) -> Result<Registration> {
    let access = if WRITE { access } else { access - Access::REMOTE_WRITE - Access::REMOTE_ATOMIC };
    // SAFETY: a span with no lifetime stays valid while it is registered, and peers can do no more
    // with the bytes than the span allows.
    let attempt = || unsafe {
        adapter.domain.register_at(bytes.start().as_ptr(), bytes.len(), address, access)
    };
    let is_at_limit =
        |error: &farside_verbs::Error| error.kind() == farside_verbs::ErrorKind::LimitExceeded;
    match attempt() {
        Err(error) if is_at_limit(&error) && buf::trim_all() | allocator::trim() => attempt(),
        result => result,
    }
    .map_err(from_verbs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_keeps_its_owner_and_takes_no_shape_that_it_lacks() {
        let owner = Arc::new(Mapping::private(4096, false).unwrap());
        let view = |offset| View::new(owner.clone(), |it| SpanMut::of_mapping(it).skip(offset));
        assert!(view(4).shaped::<8, 8>().is_none() && view(4088).shaped::<8, 16>().is_none());
        let (last, weak) = (view(4088).shaped::<8, 8>().unwrap(), Arc::downgrade(&owner));
        drop(owner);
        last.span().store(0, 7);
        assert_eq!((last.span().load_word(0), weak.strong_count()), (Some(7), 1));
    }

    #[test]
    fn read_only_pages_give_no_writable_span() {
        let (_, fd) = Mapping::shared("farside-test", 4096, false).unwrap();
        let mapping = Mapping::attach(fd, 4096, false).unwrap();
        assert_eq!(Span::<false>::of_mapping(&mapping).load_word(8), Some(0));
        assert!(SpanMut::of_mapping(&mapping).is_empty());
    }
}
