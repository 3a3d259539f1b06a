//! A peer's region, mapped into this process.

use std::sync::Arc;

use rustix::io::Errno;

use super::backing::STATUS;
use super::owned::View;
use super::shared::{Span, SpanMut};
use crate::error::{Error, Result};
use crate::memory::access::Access;
use crate::protocol::frame::Terms;
use crate::protocol::violation;
use crate::sys::{Fd, Mapping};

type Word = View<false, 8, 8>;

/// Each view is the granted range if the grant has that right, and empty if not. So one check of
/// bounds covers rights too.
#[derive(Debug)]
pub(crate) struct Mapped {
    for_put: View,
    live: Word,
    serial: u64,
    for_get: View<false>,
    for_atomics: View,
    sleepers: Word,
    range: View<false>,
}

impl Mapped {
    pub(crate) fn new(fd: Option<Fd>, terms: &Terms) -> Result<Self> {
        let fd = fd.ok_or_else(|| Error::system("receive a descriptor", Errno::MFILE))?;
        let access = Access::from_bits(terms.access);
        let may_change = access.contains(Access::WRITE) || access.contains(Access::ATOMIC);
        let mapping = Arc::new(Mapping::attach(fd, 0, may_change)?);
        let (offset, len) = (terms.address.get() as usize, terms.len.get() as usize);
        let (status, range) = (terms.status.get() as usize, view(&mapping, offset, len));
        let word = |offset| view(&mapping, offset, 8).shaped();
        let is_inside = Span::<false>::of_mapping(&mapping).get(offset, len).is_some();
        let (true, Some(live), Some(sleepers)) =
            (is_inside, word(status), word(status / STATUS * STATUS))
        else {
            return Err(violation("a range outside its memory"));
        };
        let len_with = |has_right| if has_right { len } else { 0 };
        let has_atomics =
            access.contains(Access::ATOMIC) && terms.flags & Terms::ADAPTER_ATOMICS == 0;
        Ok(Self {
            for_put: view(&mapping, offset, len_with(access.contains(Access::WRITE))),
            for_get: view(&mapping, offset, len_with(access.contains(Access::READ))),
            for_atomics: view(&mapping, offset, len_with(has_atomics)),
            live,
            serial: terms.serial.get(),
            sleepers,
            range,
        })
    }

    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.live.span().load_word(0) == Some(self.serial)
    }

    /// Whether the owner sleeps on a word of the region.
    #[inline(always)]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers.span().load_word(0) != Some(0)
    }

    #[inline(always)]
    pub(crate) fn for_put(&self) -> SpanMut<'_> {
        self.for_put.span()
    }

    #[inline(always)]
    pub(crate) fn for_get(&self) -> Span<'_> {
        self.for_get.span()
    }

    #[inline(always)]
    pub(crate) fn for_atomics(&self) -> SpanMut<'_> {
        self.for_atomics.span()
    }

    pub(crate) fn range(&self) -> Span<'_> {
        self.range.span()
    }
}

fn view<const WRITE: bool>(mapping: &Arc<Mapping>, offset: usize, len: usize) -> View<WRITE> {
    View::new(mapping.clone(), |mapping| Span::of_mapping(mapping).skip(offset).first(len))
}
