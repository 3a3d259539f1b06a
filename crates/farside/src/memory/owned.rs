//! Spans that are kept beside the owner of their bytes, and so need no lifetime.

#![allow(unsafe_code, reason = "keeps spans beside their owners")]

use std::fmt;
use std::sync::Arc;

use super::shared::Span;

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
        // the view holds a handle to it. No span that the view gives out outlives the view.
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
